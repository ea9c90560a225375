"""What data.curriculum saves, on a file in which most rows are too easy or too hard.

    python benchmarks/tied_groups.py runs/tied --seeds 0 1 2 3 4 5

Of the file's puzzles, 20% are the default job's. 40% have only two numbers, which the tiny model
soon solves, and 40% need a product, which it was never shown. It is scored on the default job's
held-out puzzles.
"""

import argparse
import itertools
import random
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import compare
import data
import tasks
import train
from config import DataConfig
from harness.records import write_lines
from reading.rows import Row
from support import cli


def puzzle(kind: str, config: DataConfig, rng: random.Random) -> Row:
    while True:
        count = 2 if kind == "easy" else 3
        nums = [rng.randint(config.min_number, config.max_number) for _ in range(count)]
        targets = tasks.possible_targets(config, nums)
        if kind == "hard":
            with_products = tasks.possible_targets(replace(config, operators="+-*"), nums)
            targets = [target for target in with_products if target not in targets]
        if targets and not data.is_held_out(row := tasks.countdown_row(nums, rng.choice(targets))):
            return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", help="key=value, as for train.py")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--reach", default="0.6", help="the held-out accuracy to count tokens to")
    args = parser.parse_args()
    config, rng = cli.load_config(["tiny"]).data, random.Random(0)
    kinds = itertools.islice(itertools.cycle(["usual", "easy", "hard", "easy", "hard"]), args.rows)
    args.out.mkdir(parents=True, exist_ok=True)
    write_lines(args.out / "mixed.jsonl", [puzzle(kind, config, rng) for kind in kinds])
    write_lines(args.out / "usual.jsonl", data.held_out_puzzles(config, 500))

    job = [
        "tiny",
        f"data.train={args.out / 'mixed.jsonl'}",
        f"data.eval={args.out / 'usual.jsonl'}",
    ]
    job += ["data.numbers=[2,3]"]  # for the warm-up
    job += ["steps=1600", "eval.every=50", "log.show_every=0", *args.settings]
    runs = []
    for seed, is_on in itertools.product(args.seeds, ["false", "true"]):
        runs.append(str(args.out / f"curriculum-{is_on}-{seed}"))
        train.train([*job, f"seed={seed}", f"data.curriculum={is_on}", f"out={runs[-1]}"])
    runs.append("labels=[Uniform,Curriculum]")
    compare.main([*runs, "metric=reward/tied_groups", "after=0", f"out={args.out / 'tied'}"])
    compare.main([*runs, f"reach={args.reach}", f"out={args.out / 'accuracy'}"])


if __name__ == "__main__":
    main()
