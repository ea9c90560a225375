"""Started by test_layer_kinds.py: short runs of several families in each layout of two ranks."""

import sys
from pathlib import Path

from helpers import ROOT, SMALL_TINY, run_training, steady_adam
from rank_worker import TURNS

JOB = [*SMALL_TINY, "eval.every=0"]
JOB += ["rollout.prompts=3", "rollout.samples=3", "rollout.max_tokens=10", "rollout.backend=shared"]
JOB += ["model.attention=sdpa", "optim.micro_batch_tokens=40", "algo.minibatches=1", "steps=1"]
PPO = ["algo/ppo", "algo.epochs=2", f"reward.function={ROOT}/tests/cases/noise.py:grade"]
LAYOUTS = {  # the job, and what two ranks add to it
    "sharded": (PPO, ["parallel.shard=full", "model.recompute=true"]),
    "apart": ([*TURNS, "rollout.lag=1", "steps=3"], ["parallel.sampler_ranks=1"]),
    "tensor": (PPO, ["parallel.tensor=2"]),
}
CASES = [(family, "sharded") for family in ("qwen3_5_moe_text", "lfm2", "gemma4_text", "gpt_oss")]
CASES += [(family, "apart") for family in ("qwen3_next", "lfm2", "gemma4_text", "gpt_oss")]
CASES += [(family, "tensor") for family in ("qwen3_5_text", "gemma4_text", "gemma2")]


def run(folder, family, layout, ranks):
    job, split = LAYOUTS[layout]
    places = f"model.path={folder}/{family}", f"out={folder}/{family}-{layout}-{ranks}"
    with steady_adam():
        return run_training(*JOB, *job, *places, *(split if ranks == 2 else []))


if __name__ == "__main__":
    for family, layout in CASES:
        run(Path(sys.argv[1]), family, layout, ranks=2)
