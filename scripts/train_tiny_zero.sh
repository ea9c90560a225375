#!/usr/bin/env bash
# TinyZero's PPO recipe, with TinyZero's variables or with options. All else goes to train.py.
#
#   scripts/train_tiny_zero.sh [--model BASE_MODEL] [--data-dir DATA_DIR] [--gpus N_GPUS]
#       [--tensor-parallel ROLLOUT_TP_SIZE] [--name EXPERIMENT_NAME] [CONFIG ...] [key=value ...]
#
# DATA_DIR holds train.parquet and test.parquet; without it, puzzles are generated. The run is in
# runs/EXPERIMENT_NAME, so the same command resumes it. PYTHON names the interpreter.
set -euo pipefail

extra=()
while (($#)); do
    case $1 in
    --model) BASE_MODEL=${2:?$1 needs a value} && shift ;;
    --data-dir) DATA_DIR=${2:?$1 needs a value} && shift ;;
    --gpus) N_GPUS=${2:?$1 needs a value} && shift ;;
    --tensor-parallel) ROLLOUT_TP_SIZE=${2:?$1 needs a value} && shift ;;
    --name) EXPERIMENT_NAME=${2:?$1 needs a value} && shift ;;
    *) extra+=("$1") ;;
    esac
    shift
done

args=(tinyzero "out=runs/${EXPERIMENT_NAME:-tinyzero}")
args+=("rollout.tensor_parallel_size=${ROLLOUT_TP_SIZE:-1}")
[[ -z ${BASE_MODEL:-} ]] || args+=("model.path=$BASE_MODEL")
[[ -z ${DATA_DIR:-} ]] || args+=("data.train=$DATA_DIR/train.parquet" "data.eval=$DATA_DIR/test.parquet")

exec "${PYTHON:-python3}" -m torch.distributed.run --standalone --local-addr=127.0.0.1 \
    "--nproc-per-node=${N_GPUS:-1}" "$(dirname "$0")/../train.py" "${args[@]}" ${extra[@]+"${extra[@]}"}
