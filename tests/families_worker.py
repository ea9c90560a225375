"""Started by test_layer_kinds.py: short runs of several families in each layout of two ranks."""

import sys
from pathlib import Path

from helpers import ROOT, SMALL_TINY, run_training, steady_adam
from rank_worker import TURNS

JOB = [*SMALL_TINY, f"reward.function={ROOT}/tests/cases/noise.py:grade", "eval.every=0"]
JOB += ["rollout.prompts=3", "rollout.samples=3", "rollout.max_tokens=10", "rollout.backend=shared"]
JOB += ["model.attention=sdpa", "optim.micro_batch_tokens=40", "algo.minibatches=1", "steps=1"]
LAYOUTS = {  # the job, and what two ranks add to it
    "sharded": (["algo/ppo", "algo.epochs=2"], ["parallel.shard=full", "model.recompute=true"]),
    "apart": ([*TURNS, "rollout.lag=1", "steps=3"], ["parallel.sampler_ranks=1"]),
}


def run(folder, family, layout, ranks):
    job, split = LAYOUTS[layout]
    places = f"model.path={folder}/{family}", f"out={folder}/{family}-{layout}-{ranks}"
    with steady_adam():
        return run_training(*JOB, *job, *places, *(split if ranks == 2 else []))


if __name__ == "__main__":
    for family in sys.argv[2:]:
        for layout in LAYOUTS:
            run(Path(sys.argv[1]), family, layout, ranks=2)
