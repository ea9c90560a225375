"""A run's measurements and replies, gathered from all ranks."""

import math
import statistics
from collections.abc import Callable, Iterable

import distributed
import tasks
from config import TASK_TERM, Config
from episodes import Episode, Group, flatten, is_mixed, is_tied
from harness.records import Record
from reward import term_names
from support.console import Clock
from update import Examples


def summarize(groups: list[Group]) -> dict[str, float]:
    """Means over the groups of all ranks."""
    episodes = flatten(groups)
    sums = {
        "groups": len(groups),
        "tied": sum(map(is_tied, groups)),
        "replies": len(episodes),
        "graded": sum(e.row.get("task") != tasks.UNGRADED for e in episodes),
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
    for name, value in (count for e in episodes for count in e.counts.items()):
        sums[f"each/{name}"] = sums.get(f"each/{name}", 0) + value
    total = distributed.sum_over_ranks(sums)
    names = sorted(key.removeprefix("sum/") for key in total if key.startswith("sum/"))
    scored, graded = max(total["scored"], 1), max(total["graded"], 1)
    mean = total["reward"] / scored
    rewards = {
        "reward/mean": mean,
        "reward/std": max(total["squares"] / scored - mean**2, 0) ** 0.5,
        **{f"reward/term/{name}": total[f"sum/{name}"] / total[f"count/{name}"] for name in names},
        "reward/accuracy": total["correct"] / graded,
        "reward/format": total["formatted"] / graded,
        "reward/timeouts": total["timeouts"],
        "reward/errors": total["errors"],
        "reward/tied_groups": total["tied"] / total["groups"],
    }
    if total["scored"] < total["graded"]:
        rewards["reward/unscored"] = 1 - total["scored"] / graded
    counted = sorted(key.removeprefix("each/") for key in total if key.startswith("each/"))
    return (rewards if total["graded"] else {}) | {
        "reply/length": total["tokens"] / total["replies"],
        "reply/cut_off": total["cut_off"] / total["replies"],
        **{name: total[f"each/{name}"] / total["replies"] for name in counted},
        # The mean of -log p over sampled tokens estimates the entropy, and costs nothing.
        "entropy": total["surprise"] / total["tokens"],
    }


def summarize_step(drawn: list[Group], clock: Clock, config: Config) -> Record:
    """The times are this rank's, and the tokens are the reply tokens of all ranks."""
    seconds, work = clock.read(), distributed.gather([clock.work])
    tokens = sum(distributed.gather([sum(e.reply.length for e in flatten(drawn))]))
    metrics = summarize(drawn)
    if config.algo.is_supervised:  # nothing was sampled or graded
        metrics = {"reply/length": metrics["reply/length"]}
    if config.algo.dynamic_sampling:
        mixed = distributed.gather([is_mixed(group) for group in drawn])
        metrics["sampling/rounds"] = len(mixed) // config.rollout.prompts
        metrics["sampling/dropped_groups"] = 1 - sum(mixed) / len(mixed)
        metrics["sampling/kept_groups"] = min(sum(mixed), config.rollout.prompts)
    if rows := sum(own["rows"] for own in work):  # vLLM does not tell
        metrics["rollout/passes"] = max(own["passes"] for own in work)
        metrics["rollout/slot_use"] = sum(own["tokens"] for own in work) / rows
    metrics |= {f"time/{phase}": value for phase, value in seconds.items()}
    return metrics | {"time/tokens_per_second": tokens / seconds["step"]}


def reply_records(episodes: Iterable[Episode], more: Callable[[Episode], Record]) -> list[Record]:
    """The episodes of all ranks, in the order of their prompts."""
    records = []
    for e in episodes:
        text: Record = {"row": e.row, "prompt": e.prompt, "reply": e.text}
        if e.turns:
            text["turns"] = e.turns
        verdict: Record = {"reward": e.score.reward, "correct": e.score.correct}
        if e.row.get("task") == tasks.UNGRADED:
            verdict = dict.fromkeys(verdict)
        records.append((e.index, text | verdict | more(e)))
    records = sorted(distributed.gather(records), key=lambda item: item[0])
    return [record for _, record in records]


def sample_records(drawn: list[Group], learned: Examples, config: Config) -> list[Record]:
    """The step's first log.samples groups, whole, with what the update made of each reply."""
    advantages = {example.key: example.advantages for example in flatten(learned)}

    def more(e: Episode) -> Record:
        has_stop = any(stop in e.text for stop in config.rollout.stop)
        ended = "length" if not e.reply.stopped else "stop" if has_stop else "eos"
        ended = "turns" if e.counts.get("reply/out_of_turns") else ended
        advantage = None  # it was left out of the losses
        tokens = advantages.get((e.index, e.sample))
        if tokens is not None:
            values = tokens.tolist()
            advantage = round(statistics.fmean(values), 3 if len(set(values)) > 1 else 6)
        record = {"problem": f"{tasks.identity(e.row):016x}", "group": e.index, "sample": e.sample}
        record |= {"advantage": advantage, "length": e.reply.length, "ended": ended}
        if config.algo.is_supervised or e.row["task"] == tasks.UNGRADED:
            return record | {"reward": None, "correct": None, "terms": {}}
        is_plain = not (config.reward.terms or config.reward.model)
        alone = term_names(config.reward.functions or [config.rollout.env or TASK_TERM])[0]
        return record | {"terms": ({alone: e.score.reward} if is_plain else {}) | e.score.terms}

    return reply_records(flatten(g for g in drawn if g[0].index < config.log.samples), more)
