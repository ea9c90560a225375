"""A run's measurements: summed over ranks, and written as JSON Lines."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import distributed
from config import Config
from episodes import Episode, Group, flatten, is_mixed

Record = dict[str, Any]


def summarize(groups: list[Group]) -> dict[str, float]:
    """Means over the groups of all ranks."""
    episodes = flatten(groups)
    sums = {
        "groups": len(groups),
        "tied": sum(len({e.score.reward for e in g if e.score.applies}) <= 1 for g in groups),
        "replies": len(episodes),
        "scored": sum(e.score.applies for e in episodes),
        "reward": math.fsum(e.score.reward for e in episodes),
        "squares": math.fsum(e.score.reward**2 for e in episodes),
        "correct": sum(e.score.correct for e in episodes),
        "formatted": sum(e.score.formatted for e in episodes),
        "timeouts": sum(e.score.failure == "timeout" for e in episodes),
        "errors": sum(e.score.failure == "error" for e in episodes),
        "cut_off": sum(not e.reply.stopped for e in episodes),
        "tokens": sum(e.reply.length for e in episodes),
        "surprise": -sum(sum(e.reply.logprobs) for e in episodes),
    }
    for name, value in (term for e in episodes for term in e.score.terms.items()):
        sums[f"sum/{name}"] = sums.get(f"sum/{name}", 0) + value
        sums[f"count/{name}"] = sums.get(f"count/{name}", 0) + 1
    total = distributed.sum_over_ranks(sums, "samplers")
    names = sorted(key.removeprefix("sum/") for key in total if key.startswith("sum/"))
    scored = max(total["scored"], 1)
    mean = total["reward"] / scored
    return {
        "reward/mean": mean,
        "reward/std": max(total["squares"] / scored - mean**2, 0) ** 0.5,
        **{f"reward/term/{name}": total[f"sum/{name}"] / total[f"count/{name}"] for name in names},
        "reward/accuracy": total["correct"] / total["replies"],
        "reward/format": total["formatted"] / total["replies"],
        "reward/timeouts": total["timeouts"],
        "reward/errors": total["errors"],
        "reward/tied_groups": total["tied"] / total["groups"],
        "reply/length": total["tokens"] / total["replies"],
        "reply/cut_off": total["cut_off"] / total["replies"],
        # The mean of -log p over sampled tokens estimates the entropy, and costs nothing.
        "entropy": total["surprise"] / total["tokens"],
    }


def summarize_step(drawn: list[Group], seconds: dict[str, float], config: Config) -> Record:
    """The times are this rank's, and the tokens are the reply tokens of all ranks."""
    tokens = sum(distributed.gather([sum(e.reply.length for e in flatten(drawn))], "samplers"))
    metrics = summarize(drawn)
    if config.algo.dynamic_sampling:
        mixed = distributed.gather([is_mixed(group) for group in drawn], "samplers")
        metrics["sampling/rounds"] = len(mixed) // config.rollout.prompts
        metrics["sampling/dropped_groups"] = 1 - sum(mixed) / len(mixed)
        metrics["sampling/kept_groups"] = min(sum(mixed), config.rollout.prompts)
    metrics |= {f"time/{phase}": value for phase, value in seconds.items()}
    return metrics | {"time/tokens_per_second": tokens / seconds["step"]}


def reply_records(episodes: Iterable[Episode]) -> list[Record]:
    """The episodes of all ranks, in the order of their prompts."""
    records = []
    for e in episodes:
        text = {"row": e.row, "prompt": e.prompt, "reply": e.text}
        records.append((e.index, text | {"reward": e.score.reward, "correct": e.score.correct}))
    records = sorted(distributed.gather(records, "samplers"), key=lambda item: item[0])
    return [record for _, record in records]


def write_lines(path: Path, records: Iterable[Record], mode: str = "w") -> None:
    with path.open(mode, encoding="utf-8", newline="\n") as file:
        for record in records:
            # JSON has no NaN. Its ASCII escapes keep a reply on one line for any reader.
            valid = json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)
            file.write(json.dumps(valid) + "\n")


def read_lines(path: Path) -> list[Record]:
    """The intact lines of a log. A crash may have torn one, and a disk or an editor another."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return [record for record in map(read_line, lines) if record is not None]


def read_line(line: bytes) -> Record | None:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict) and type(record.get("step", 0)) is int:
            return record
    return None
