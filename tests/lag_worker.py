"""Started by test_lag.py: short runs with sampler ranks, under one launch."""

import sys
from pathlib import Path

import pytest
from helpers import ROOT, run_training
from rank_worker import VARIANTS

import distributed
import update
from config import UserError
from harness import loading

FULL, PARTIAL = "parallel.shard=full", "rollout.partial=true"
JOBS = {f"lag-{lag}": [*VARIANTS["full"], f"rollout.lag={lag}"] for lag in (0, 1, 2)}
JOBS |= {name: [*VARIANTS[name], "rollout.lag=2"] for name in ("ppo", "dapo", "turns")}
JOBS |= {name: [*VARIANTS[name], "rollout.lag=1"] for name in ("scalerl", "turns-ppo", "idle")}
JOBS["scalerl"] += ["eval.top_k=2", "rollout.static=on"]
JOBS["sharded"] = [*JOBS["ppo"], FULL, "parallel.bucket_mb=0.01"]
JOBS["lora"] = [*JOBS["lag-1"], "lora.rank=2", FULL]
JOBS["tools"] = [*JOBS["lag-1"], f"rollout.tools={ROOT}/tests/cases/turns.py:add"]
JOBS["partial"] = [*JOBS["lag-2"], PARTIAL]
JOBS["partial-dapo"] = [*JOBS["dapo"], "rollout.lag=1", PARTIAL, FULL]
JOBS["partial-turns"] = [*JOBS["turns"], "rollout.lag=1", PARTIAL]
JOBS["partial-trl"] = [*JOBS["partial"], f"rollout.env={ROOT}/tests/cases/trl_envs.py:Dice"]
JOBS["partial-trl"] += ["reward.format=0", "rollout.prompts=1"]
JOBS = {name: [*args, "steps=5", "eval.every=3"] for name, args in JOBS.items()}
RESUMED = ("lag-2", "dapo", "turns", "sharded", "partial-dapo", "partial-turns")


def main(folder, apart, *job):
    job = [*job, f"parallel.sampler_ranks={apart}"]
    load_policy, make_learner = loading.load_policy, update.make_learner

    def frozen_on_samplers(*args, **named):
        policy = load_policy(*args, **named)
        assert not distributed.is_sampler_rank() or named == {"stored": policy.dtype}
        return policy

    def only_on_trainers(*args):
        assert not distributed.is_sampler_rank()
        return make_learner(*args)

    loading.load_policy, update.make_learner = frozen_on_samplers, only_on_trainers
    # Either side's error reaches the other, and the process can train again, on any split.
    no_data, no_model = "data.train=missing.jsonl", "reward.model=missing/model"
    for fault in [no_data, "parallel.sampler_ranks=0"], [no_data], [no_model]:
        with pytest.raises(UserError, match="missing"):
            run_training(*job, "algo/rloo", *fault, f"out={folder}/failed")
    for name, args in JOBS.items():
        assert run_training(*job, *args, f"out={folder}/{name}") == Path(folder, name)
    for name in RESUMED:
        for run, steps in ("paused", 3), ("resumed", 1), ("resumed", 3), *[("resumed", 5)] * 2:
            run_training(*job, *JOBS[name], f"steps={steps}", f"out={folder}/{name}-{run}")
    run_training(*job, *JOBS["lag-2"], "steps=5", f"out={folder}/from-one")


if __name__ == "__main__":
    main(*sys.argv[1:])
