"""Does a recipe learn? Held-out accuracy and wall time over seeds, beside two controls.

    python benchmarks/learning.py tiny --seeds 0 1 2 --shuffled 0

Each run is `torchrun train.py`, timed from launch to exit, so keep the machine otherwise idle.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import data
import tasks
from config import DataConfig
from reading.rows import Row
from support import cli


def guessing_accuracy(config: DataConfig, rows: list[Row]) -> float:
    """The generator picks evenly among the targets in reach, so no guess at one beats another."""
    return statistics.mean(1 / len(tasks.possible_targets(config, row["nums"])) for row in rows)


def best_fixed_signs(rows: list[Row]) -> float:
    """The best rule like "add all" or "subtract the smallest", chosen with hindsight on `rows`."""

    def is_right(signs: tuple[int, ...], row: Row) -> bool:
        total = sum(sign * n for sign, n in zip(signs, sorted(row["nums"]), strict=False))
        return abs(total) == row["target"]

    rules = itertools.product((1, -1), repeat=max(len(row["nums"]) for row in rows))
    return max(sum(is_right(signs, row) for row in rows) for signs in rules) / len(rows)


def measure(label: str, args: list[str], out: Path) -> str:
    """Run one job, and return its row of the table."""
    command = [sys.executable, "-m", "torch.distributed.run", str(ROOT / "train.py")]
    began = time.monotonic()
    subprocess.run([*command, *args, f"out={out}"], stdout=sys.stderr, check=True)
    seconds = time.monotonic() - began
    lines = (out / "metrics.jsonl").read_text("utf-8").splitlines()
    before, after = (json.loads(line)["eval/accuracy"] for line in (lines[0], lines[-1]))
    return f"| {label} | {before:.1%} | {after:.1%} | {seconds:.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", nargs="*", help="recipes and key=value, as for train.py")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0])
    parser.add_argument("--shuffled", nargs="*", type=int, default=[], help="control runs' seeds")
    args = parser.parse_args()
    config = cli.read_command_line(args.config)
    if not config.eval.every:
        parser.error("eval.every must be above 0")
    folder = Path("runs") / time.strftime("learning-%Y%m%d-%H%M%S")
    rows = data.held_out_puzzles(config.data, config.eval.size or data.DEFAULT_EVAL_SIZE)

    table = [
        f"| Accuracy on {len(rows)} held-out puzzles | Before | After | Time |",
        "|---" * 4 + "|",
    ]
    for seed in args.seeds:
        job = [*args.config, f"seed={seed}"]
        table.append(measure(f"Seed {seed}", job, folder / f"seed-{seed}"))
    for seed in args.shuffled:
        job = [*args.config, f"seed={seed}", "reward.shuffle=true"]
        table.append(measure(f"Shuffled rewards, seed {seed}", job, folder / f"shuffled-{seed}"))
    if rows[0]["task"] == "countdown":
        guess, signs = guessing_accuracy(config.data, rows), best_fixed_signs(rows)
        table.append(f"| Target-blind: best guess | | {guess:.1%} | |")
        table.append(f"| Target-blind: best fixed signs | | {signs:.1%} | |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
