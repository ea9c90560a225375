"""Started by test_simulated_gpu.py on the simulated card: a short run in each layout."""

import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from helpers import run_training
from rank_worker import TURNS

from episodes import Actor

FULL = "parallel.shard=full"
LAYOUTS = {  # with their numbers of ranks
    "default": (1, []),
    "ppo": (1, ["algo/ppo", "rollout.prompts=8", "rollout.samples=4"]),
    "lora": (1, ["lora.rank=2"]),
    "offload": (1, [FULL, "parallel.offload=true"]),
    "turns": (1, TURNS),
    "partial": (1, [*TURNS, "rollout.lag=1", "rollout.partial=true"]),
    "compiled": (1, ["model.compile=on"]),
    "compiled-full": (1, [FULL, "model.compile=on"]),
    "zero1": (2, ["parallel.shard=optimizer"]),
    "full": (2, [FULL]),
    "tensor": (2, ["parallel.tensor=2"]),
    "pipeline": (2, ["parallel.pipeline=2"]),
    "sampler-rank": (2, ["parallel.sampler_ranks=1", "rollout.lag=1"]),
}


def run(folder, args):
    """Each rank leaves what it printed, and what the card counted up to each step's batch."""
    from simulated_gpu import card

    counts, collect = {}, Actor.collect

    def counted(actor, step, *rest):
        batch = collect(actor, step, *rest)
        counts[step] = dict(card.counts)
        return batch

    card.counts.clear()
    stem = f"{folder}-{os.environ.get('RANK', 0)}"
    with (
        open(f"{stem}.txt", "w", encoding="utf-8") as shown,
        redirect_stdout(shown),
        redirect_stderr(shown),
        mock.patch.object(Actor, "collect", counted),
    ):
        run_training(*args, f"out={folder}")
    Path(f"{stem}.json").write_text(json.dumps(counts), "utf-8")


def main(folder, *job):
    for name, (ranks, settings) in LAYOUTS.items():
        if ranks == int(os.environ.get("WORLD_SIZE", 1)):
            run(Path(folder, name), [*job, *settings])


if __name__ == "__main__":
    main(*sys.argv[1:])
