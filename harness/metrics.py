"""A run's measurements and replies, gathered from all ranks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable

import distributed
import tasks
from config import Config
from curriculum import PLACE
from episodes import Episode, Group, flatten, is_mixed, is_tied
from harness.records import Record
from reading.rows import SOURCE, source_of
from reward import DOES_NOT_APPLY
from support.console import Clock
from update import Examples


def figures(e: Episode, is_sum: bool) -> dict[str, float | None]:
    """What is logged as a mean over the replies. None: this one does not count."""
    score, reply = e.score, e.reply
    found: dict[str, float | None] = {"reply/length": reply.length}
    found |= {"reply/cut_off": not reply.stopped, **e.counts}
    if e.row.get("task") == tasks.UNGRADED and not score.applies:
        return found
    found |= {"reward/mean": score.reward if score.applies else None}
    found |= {"reward/accuracy": score.correct, "reward/format": score.formatted}
    found |= {f"reward/term/{k}": v for k, v in score.terms.items() if is_sum or "/" in k}
    return found | {"reward/unscored": not score.applies}


def summarize(groups: list[Group], config: Config) -> dict[str, dict[str, float]]:
    """Means over the groups of all ranks: for each source, and for all together as ""."""
    mine: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    is_sum = len(config.terms) > 1 or bool(config.reward.terms)  # else its term is the reward
    for group in groups:
        source = source_of(group[0].row)
        mine[source, "tied"].append(is_tied(group))
        for e in group:
            mine[source, "surprise"].append(-sum(e.reply.logprobs))
            mine[source, str(e.score.failure)].append(1)
            for name, value in figures(e, is_sum).items():
                if value is not None:
                    mine[source, name].append(value)
    values: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (source, name), own in sorted(distributed.gather(list(mine.items()))):
        values[""][name] += own
        values[source][name] += own
    return {source: means_of(own, len(values[""]["tied"])) for source, own in values.items()}


def means_of(values: defaultdict[str, list[float]], all_groups: int) -> dict[str, float]:
    means = {name: statistics.fmean(own) for name, own in values.items() if "/" in name}
    if "reward/unscored" in means:  # some reply was there to be graded
        rewards, mean = values["reward/mean"] or [0.0], means.setdefault("reward/mean", 0.0)
        means["reward/std"] = math.sqrt(statistics.fmean((r - mean) ** 2 for r in rewards))
        means["reward/timeouts"] = len(values["timeout"])
        means["reward/errors"] = len(values["error"])
        means["reward/tied_groups"] = statistics.fmean(values["tied"])
        if not means["reward/unscored"]:
            del means["reward/unscored"]
    # The mean of -log p over sampled tokens estimates the entropy, and costs nothing.
    means["entropy"] = math.fsum(values["surprise"]) / sum(values["reply/length"])
    return dict(sorted(means.items())) | {"share": len(values["tied"]) / all_groups}


def in_short(means: dict[str, float], names: Iterable[str]) -> dict[str, float]:
    """These means and the terms, under the names that they have below eval/ and source/."""
    short = {key.removeprefix("reward/").removeprefix("reply/"): own for key, own in means.items()}
    short = {"reward" if key == "mean" else key: own for key, own in short.items()}
    return {key: own for key, own in short.items() if key in names or key.startswith("term/")}


def summarize_step(drawn: list[Group], clock: Clock, config: Config) -> Record:
    """The times are this rank's, and the tokens are the reply tokens of all ranks."""
    seconds, work = clock.read(), distributed.gather([clock.work])
    tokens = sum(distributed.gather([sum(e.reply.length for e in flatten(drawn))]))
    by_source = summarize(drawn, config)
    if config.algo.is_supervised:  # nothing was sampled or graded
        kept = ("reply/length", "share")
        by_source = {name: {key: own[key] for key in kept} for name, own in by_source.items()}
    metrics = by_source.pop("")
    del metrics["share"]
    if len(config.data.train) > 1:
        for source, own in by_source.items():
            short = in_short(own, ("reward", "accuracy", "length", "tied_groups", "share"))
            metrics |= {f"source/{source}/{name}": mean for name, mean in short.items()}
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
        row = {key: value for key, value in e.row.items() if key not in (SOURCE, PLACE)}
        text: Record = {"source": source_of(e.row), "row": row, "prompt": e.prompt, "reply": e.text}
        if e.turns:
            text["turns"] = e.turns
        verdict: Record = {"reward": e.score.reward, "correct": e.score.correct}
        if e.score == DOES_NOT_APPLY:  # it was not there to be graded
            verdict["reward"] = None
        records.append((e.index, text | verdict | {"terms": e.score.terms} | more(e)))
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
        return record | {"advantage": advantage, "length": e.reply.length, "ended": ended}

    return reply_records(flatten(g for g in drawn if g[0].index < config.log.samples), more)
