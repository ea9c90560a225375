"""Started by test_distributed.py: several short runs under one launch, to start torch only once."""

import math
import sys

from helpers import CPU, run_training

import distributed
import episodes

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
    "idle": ["rollout.prompts=1", "eval.size=1", "rollout.backend=hf"],  # no work but on rank 0
}


def main(folder, *job):
    with distributed.process_group(CPU):
        for name, args in VARIANTS.items():
            run_training(*job, *args, "steps=1", f"out={folder}/{name}-first")
            run_training(*job, *args, f"out={folder}/{name}")
        run_training(*job, *VARIANTS["full"], "steps=2", f"out={folder}/resumed")
        run_training(*job, *VARIANTS["full"], f"out={folder}/resumed")

        assign = episodes.assign_advantages

        def poison_last_rank(groups, config, step):
            assign(groups, config, step)
            if distributed.rank() == distributed.world_size() - 1:
                groups[0][0].advantage = math.nan

        episodes.assign_advantages = poison_last_rank
        run_training(*job, f"out={folder}/nan")


if __name__ == "__main__":
    main(*sys.argv[1:])
