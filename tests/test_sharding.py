import shutil
import socket
import sys

import pytest
import torch
from helpers import (
    SMALL_TINY,
    TORCHRUN,
    assert_close_in_norm,
    assert_same_gradients,
    assert_same_run,
    metrics_of,
    momenta,
    names,
    run_training,
    started,
    torchrun,
    weights_of,
)
from shard_worker import FULL, MODES, OBJECTIVES, load_with_a_rarely_used_weight, one_step

import pretrained


@pytest.fixture(scope="module")
def base(warm_model):
    return [*SMALL_TINY, f"model.path={warm_model}"]


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    """Under 1/, 2/ and 3/, by the number of ranks."""
    folder = tmp_path_factory.mktemp("shards")
    for name, args in OBJECTIVES.items():
        one_step(base, folder / "1" / name, *args)
    for name in ("ppo", "lora"):
        run_training(*base, *OBJECTIVES[name], f"out={folder}/1/{name}-whole")
    run_training(*base, *OBJECTIVES["ppo"], "eval.every=1", f"out={folder}/1/evaluated")
    return folder


@pytest.fixture(scope="module", params=["2", pytest.param("3", marks=pytest.mark.slow)])
def ranks(request, runs, base):
    for count in {"2": "2", "3": "23"}[request.param]:  # three ranks resume what two have saved
        if not (runs / count).exists():
            result = torchrun(count, "tests/shard_worker.py", "modes", runs / count, *base)
            assert result.returncode == 0, result.stderr
    return request.param


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_mode_gives_one_process_s_gradient(objective, mode, ranks, runs):
    sharded = runs / ranks / f"{mode}-{objective}"
    assert_same_gradients(sharded, runs / "1" / objective)
    assert len(list(sharded.glob("checkpoints/step-1/rank-*"))) == int(ranks)


@pytest.mark.parametrize(("name", "alone"), [("zero1", "ppo"), ("zero3", "ppo"), ("lora", "lora")])
def test_a_sharded_run_has_one_process_s_logs_and_final_model(name, alone, ranks, runs, warm_model):
    found, expected = runs / ranks / f"{name}-whole", runs / "1" / f"{alone}-whole"
    assert_same_run(found, expected)
    changes = [weights_of(run / "final") - weights_of(warm_model) for run in (found, expected)]
    assert_close_in_norm(*changes, 1e-3)


@pytest.mark.parametrize("mode", ["zero1", "zero3"])
def test_resuming_is_exact(mode, ranks, runs):
    resumed, whole = (runs / ranks / f"{mode}-{name}/final" for name in ("resumed", "whole"))
    assert torch.equal(weights_of(resumed), weights_of(whole))


@pytest.mark.parametrize("mode", ["zero1", "zero3"])
def test_what_two_ranks_save_resumes_on_one_and_on_three(mode, ranks, runs, job, tmp_path):
    shutil.copytree(runs / f"2/{mode}-paused", tmp_path / "run")
    alone = run_training(*job, *OBJECTIVES["ppo"], "eval.every=1")
    for run in [alone, runs / f"3/{mode}-moved"] if ranks == "3" else [alone]:
        assert_same_run(run, runs / "1/evaluated")
        for found, expected in zip(momenta(run, 3), momenta(runs / "1/evaluated", 3), strict=True):
            assert_close_in_norm(found, expected, 1e-3)


def test_bf16_communication_and_compute_differ_by_their_rounding(ranks, runs):
    (found,), (exact,) = momenta(runs / ranks / "bf16"), momenta(runs / "1/plain")
    assert 1e-4 < (found - exact).norm() / exact.norm() < 1e-2
    (step,) = metrics_of(runs / ranks / "bf16-full")
    assert step["logprob_gap"] < 0.05
    assert step["grad_norm"] > 0


def test_a_weight_that_only_some_ranks_use_causes_no_hang(ranks, runs, base, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "load_policy", load_with_a_rarely_used_weight)
    one_step(base, tmp_path, *OBJECTIVES["idle-ppo"])
    assert_same_gradients(runs / ranks / "rare", tmp_path)


def test_one_process_can_offload(runs, base, tmp_path):
    one_step(base, tmp_path, *OBJECTIVES["ppo"], FULL, "parallel.offload=true")
    assert_same_gradients(tmp_path, runs / "1/ppo")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it needs torchrun's rendezvous")
def test_two_nodes_of_two_ranks_equal_one_process(runs, base, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    work = ["tests/shard_worker.py", "nodes", tmp_path, *base]
    for node in [started(*TORCHRUN, *flags, f"--node-rank={n}", *work) for n in range(2)]:
        output, _ = node.communicate(timeout=300)
        assert node.returncode == 0, output
    for name in ("none", "hybrid"):
        assert_same_gradients(tmp_path / name, runs / "1/ppo")
    shards = ["flatzero.json", "rank-0.safetensors", "rank-1.safetensors"]  # one node's
    assert names(tmp_path / "hybrid/checkpoints/step-1") == shards


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["zero3", "offload"])
def test_sharding_on_a_gpu(mode, base, tmp_path):
    args = [*OBJECTIVES["ppo"], "model.device=auto", "model.dtype=fp32", "rollout.backend=shared"]
    one_step(base, tmp_path / "plain", *args)
    one_step(base, tmp_path / mode, *args, *MODES[mode])
    assert_same_gradients(tmp_path / mode, tmp_path / "plain", 1e-3)
