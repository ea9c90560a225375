"""Greedy evaluation on the held-out rows, shared among the ranks."""

from pathlib import Path

import distributed
import metrics
from console import say
from data import Row
from episodes import Actor
from run_folder import replacing


def evaluate(actor: Actor, rows: list[Row], run: Path, step: int) -> dict[str, float]:
    """The `eval/` metrics. Every reply is written to eval/step-N.jsonl."""
    mine = {index: rows[index] for index in distributed.my_share(len(rows))}
    groups = actor.play(mine, step, samples=1, temperature=0.0)
    summary = metrics.summarize(groups)
    records = metrics.reply_records(group[0] for group in groups)
    if distributed.rank() == 0:
        (run / "eval").mkdir(exist_ok=True)
        with replacing(run / "eval" / f"step-{step}.jsonl") as path:
            metrics.write_lines(path, records)
    say(
        f"step {step} held-out: accuracy {summary['reward/accuracy']:.1%}, "
        f"format {summary['reward/format']:.1%}, on {len(rows)} puzzles"
    )
    return {
        "eval/accuracy": summary["reward/accuracy"],
        "eval/reward": summary["reward/mean"],
        "eval/format": summary["reward/format"],
        "eval/length": summary["reply/length"],
    }
