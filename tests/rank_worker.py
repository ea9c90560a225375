"""Started by test_distributed.py: several short runs under one launch, to start torch only once."""

import math
import sys
from pathlib import Path

from helpers import CPU, ROOT, run_training, steady_adam, write_jsonl

import distributed
import train

TURNS = [f"rollout.env={ROOT}/tests/cases/turns.py:Echo", "rollout.max_tokens=20"]
TURNS += ["rollout.max_turns=3", "rollout.temperature=1.5"]
VARIANTS = {
    "plain": ["rollout.prompts=7", "algo.advantage=grpo", "algo.entropy_coef=0"],
    "full": [
        "rollout.prompts=7",
        "rollout.max_tokens=12",
        "rollout.temperature=1.5",  # for uneven lengths
        "reward.format=0.1",
        "algo.average=reply",
        "algo.minibatches=3",
        "algo.kl_coef=0.1",
        "optim.micro_batch_tokens=50",
    ],
    "ppo": [
        "algo/ppo",
        "rollout.prompts=5",
        "rollout.samples=3",
        "rollout.max_tokens=12",
        "rollout.temperature=1.5",
        "reward.format=0.1",
        "algo.gae_lambda=0.9",
        "algo.kl_target=0.1",
        "algo.kl_horizon=20",
        "algo.kl_stop=0.02",
    ],
    "dapo": ["algo/dapo", "rollout.prompts=5", "algo.mask_cut_off=true", "algo.entropy_coef=0"],
    "scalerl": ["algo/scalerl", "rollout.prompts=7", "algo.minibatches=2", "eval.samples=3"],
    "sft": [
        "algo/sft",
        "rollout.prompts=7",
        "data.numbers=[2,3,4]",
        "eval.size=2",
        "algo.entropy_coef=0",
    ],
    "turns": [*TURNS, "rollout.prompts=7", "algo.kl_coef=0.1", "eval.samples=2"],
    "turns-ppo": ["algo/ppo", *TURNS, "rollout.prompts=2", "rollout.backend=hf"],
    "idle-ppo": ["algo/ppo", "rollout.prompts=1", "reward.format=0.1", "algo.epochs=2"],
    "idle": ["rollout.prompts=1", "eval.size=1", "rollout.backend=hf"],  # no work but on rank 0
}


def main(folder, *job):
    with distributed.process_group(CPU, False, 0):
        for name, args in VARIANTS.items():
            run_training(*job, *args, "steps=1", f"out={folder}/{name}-first")
            run_training(*job, *args, f"out={folder}/{name}")
        for name in ("full", "ppo", "dapo", "turns"):
            for steps in (2, 3):
                run_training(
                    *job, *VARIANTS[name], f"steps={steps}", f"out={folder}/{name}-resumed"
                )

        mine = distributed.balance([1, 2, 3, 4, 5, 9] * (distributed.rank() == 0), cost=int)
        distributed.main_only(write_jsonl)(
            Path(folder, "balanced.jsonl"), distributed.gather([mine])
        )

        assign = train.assign_advantages

        def poison_last_rank(*args):
            groups = assign(*args)
            if distributed.rank() == distributed.world_size() - 1:
                groups[0][0].advantages[0] = math.nan
            return groups

        train.assign_advantages = poison_last_rank
        run_training(*job, f"out={folder}/nan")


if __name__ == "__main__":
    with steady_adam():
        main(*sys.argv[1:])
