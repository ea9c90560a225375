"""Score a model or a checkpoint on any task. train.py calls `evaluate` for its held-out curve.

python evaluate.py model.path=runs/mine/final                   # with that run's settings
python evaluate.py model.path=runs/mine/checkpoints/step-200 data.eval=[a.jsonl,b.jsonl]
torchrun --nproc-per-node=2 evaluate.py gsm8k model.path=NAME eval.samples=16
python evaluate.py model.path=runs/mine/final "eval.problem=3 7 12 = 16"
"""

import sys
from pathlib import Path

from support import cli

if __name__ == "__main__":
    # Ahead of the other imports, so that --help and a mistyped key do not wait for torch.
    import ranks
    from harness.identity import with_moved_inputs
    from tasks import TASKS

    ranks.follow_launcher()
    command_line_config = cli.read_command_line(
        sys.argv[1:],
        "evaluate.py",
        TASKS,
        lambda words: with_moved_inputs(cli.evaluation_arguments(words)),
    )

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import data
import distributed
import tasks
from config import IN_MEMORY, Config, ParallelConfig, require
from episodes import Acting, Actor, Episode, Group, demonstrate, flatten
from harness import checkpoint, identity, metrics, records, startup
from harness.records import Record
from harness.startup import Inputs
from model import Policy
from reading.rows import Row, source_of
from reward import equivalent, grade_countdown
from rollout import Sampling
from support import answers
from support.console import quoted, say, transcript
from support.worker import WorkerError
from update import as_examples, column, filled, logprobs_under, mean_over_ranks

RESULTS = ("greedy.jsonl", "sampled.jsonl", "summary.json")
GREEDY = Sampling(temperature=0.0)
Z_95 = 1.959964

Figures = dict[str, dict[str, float]]  # by name, a mean and its interval
Outcome = tuple[int, dict[str, float]]  # a row's problem, which others may pose too, and its scores


def my_rows(rows: list[Row]) -> dict[int, Row]:
    return {index: rows[index] for index in distributed.my_share(len(rows))}


def write_replies(groups: list[Group], path: Path) -> list[bool | None]:
    """Returns the verdicts of all ranks."""
    lines = metrics.reply_records(flatten(groups), lambda episode: {})
    if distributed.rank() == 0:
        path.parent.mkdir(exist_ok=True)
        with records.replacing(path) as new:
            records.write_lines(new, lines)
    return [line["correct"] for line in lines]


def measure(
    inputs: Inputs, actor: Acting, greedy_file: Path, sampled_file: Path
) -> tuple[list[Group], list[Group], dict[str, Figures]]:
    """This rank's greedy and sampled groups, and each source's figures, with all pooled as ""."""
    config, settings = inputs.config, inputs.config.eval
    rows, k = my_rows(inputs.dataset.held_out), settings.samples
    greedy = actor.play(rows, step=0, samples=1, sampling=GREEDY)
    verdicts = write_replies(greedy, greedy_file)
    sampled, tries, votes = [], [], {}
    if k:
        temperature = settings.temperature or config.rollout.temperature
        sampling = Sampling(temperature, settings.top_k, settings.top_p)
        sampled = actor.play(rows, step=0, samples=k, sampling=sampling)
        tries = write_replies(sampled, sampled_file)
        mine = [(group[0].index, majority(group, config.reward.timeout)) for group in sampled]
        votes = dict(distributed.gather(mine))
    parts: dict[str, list[Outcome]] = {}
    for index, (row, verdict) in enumerate(zip(inputs.dataset.held_out, verdicts, strict=True)):
        own = tries[index * k : (index + 1) * k]
        if verdict is not None and None not in own:  # else there is a score at most
            scores = {"accuracy": float(verdict)}
            scores |= sampled_scores(sum(map(bool, own)), k, votes[index]) if k else {}
            for name in ("", source_of(row)):
                parts.setdefault(name, []).append((tasks.identity(row), scores))
    return greedy, sampled, {name: figures_of(part, k) for name, part in parts.items()}


def evaluate(inputs: Inputs, actor: Acting, policy: Policy, step: int) -> dict[str, float]:
    """The `eval/` metrics. Every reply is written to eval/step-N.jsonl or eval/sampled-N.jsonl."""
    config, folder, rows = inputs.config, inputs.session.folder / "eval", inputs.dataset.held_out
    files = folder / f"step-{step}.jsonl", folder / f"sampled-{step}.jsonl"
    greedy, _, results = measure(inputs, actor, *files)
    summaries, found = metrics.summarize(greedy, config), dict[str, float]()
    for source, summary in summaries.items():
        names = ["accuracy", "reward", "length"]
        if not source:
            names += ["format", "timeouts", "errors", "turns"]
            names += [key for key in summary if key.startswith("tool/")]
        own, figures = metrics.in_short(summary, names), results.get(source, {})
        own |= {n: figures[n]["mean"] for n in figures if n.endswith(f"@{config.eval.samples}")}
        if not source and any(tasks.OWN_REPLY in row for row in rows):
            own["loss"] = loss_on_own_replies(inputs, policy)
        if not source:
            say(f"step {step} held-out: {in_words(own)}, on {len(rows)} problems")
        elif len(summaries) > 2:
            say(f"  {source}: {in_words(own)}")
        if not source or data.has_sources(config):
            found |= {"/".join(filter(None, ["eval", source, name])): own[name] for name in own}
    return found


def in_words(means: dict[str, float]) -> str:
    """Reward stands in for accuracy where there are no verdicts."""
    forms = {"accuracy": ".1%"} if "accuracy" in means else {"reward": ".3f"}
    forms |= {name: ".1%" for name in means if "@" in name and "/" not in name}
    forms |= {"format": ".1%", "length": ".0f", "loss": ".3f"}
    return ", ".join(f"{name} {means[name]:{forms[name]}}" for name in forms if name in means)


def loss_on_own_replies(inputs: Inputs, policy: Policy) -> float:
    rows = [data.as_taught(row) for row in inputs.dataset.held_out if tasks.OWN_REPLY in row]
    groups = as_examples(demonstrate(my_rows(rows), inputs.chat))
    groups = filled(groups, "old_logprobs", logprobs_under(policy, groups, inputs.config))
    return -mean_over_ranks(column(flatten(groups), "old_logprobs"))


def majority(group: Group, timeout: float) -> float:
    """Whether the commonest answer is right; of several, the share that are. No answer, no vote."""
    if not any(episode.score.correct for episode in group):
        return 0.0
    is_numeric = group[0].row["task"] in ("math", "multiply")

    def agree(answer: str, other: str) -> bool:
        with suppress(TimeoutError, WorkerError):
            return answer == other or (is_numeric and equivalent(answer, other, timeout))
        return False

    votes: Counter[tuple[str, bool]] = Counter()
    for episode in group:
        if episode.score.formatted is False and not episode.score.correct:
            continue
        answer, is_right = stated_answer(episode), bool(episode.score.correct)
        if is_right and is_numeric and not isinstance(episode.row.get("answer"), list):
            answer = ""  # there is one right answer, be it given as a letter or as its text
        alike = (other for other, verdict in votes if verdict == is_right and agree(other, answer))
        votes[next(alike, answer), is_right] += 1
    most = max(votes.values())
    return statistics.fmean(is_right for (_, is_right), count in votes.items() if count == most)


def stated_answer(episode: Episode) -> str:
    """A reply that marks none, for a user's grader, is its own answer."""
    text, task = answers.after_thinking(episode.text), episode.row["task"]
    if tasks.task_named(task).runs_programs:
        return answers.last_code(text) or text.strip()
    answer = answers.final_answer(text, "offered") or text.strip()
    return "".join(answer.split()) if task == "countdown" else answer


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the replies, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)  # Chen et al., 2107.03374


def interval(scores: list[float], samples: int, problems: Sequence[int]) -> dict[str, float]:
    """The mean over rows, with Wilson's 95% interval over the `problems` that they pose.

    A problem's replies are not independent, be they to one row or to several. So the count is that
    of the coin flips whose mean would vary as much: for scores of 0 and 1, the number of problems.
    """
    by_problem = defaultdict(list)
    for problem, score in zip(problems, scores, strict=True):
        by_problem[problem].append(score)
    means = {problem: statistics.mean(own) for problem, own in by_problem.items()}
    mean, variance = statistics.fmean(scores), statistics.pvariance([means[p] for p in problems])
    squares = sum(len(own) ** 2 for own in by_problem.values())
    n = len(scores) ** 2 / squares  # Kish's count of problems, which allows for uneven repeats
    flips = min(n * mean * (1 - mean) / variance, len(scores) * samples) if variance else n
    pull = Z_95**2 / flips
    centre = (mean + pull / 2) / (1 + pull)
    half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return {"mean": mean, "low": max(centre - half, 0.0), "high": min(centre + half, 1.0)}


def sampled_scores(right: int, samples: int, vote: float) -> dict[str, float]:
    """A row's avg@k, its pass@k at powers of two, and its maj@k."""
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    passes = {f"pass@{k}": pass_at(k, right, samples) for k in sizes}
    return {f"avg@{samples}": right / samples, **passes, f"maj@{samples}": vote}


def figures_of(outcomes: list[Outcome], samples: int) -> Figures:
    problems, rows = zip(*outcomes, strict=True)
    return {
        name: interval([row[name] for row in rows], 1 if name == "accuracy" else samples, problems)
        for name in rows[0]
    }


def report(inputs: Inputs, actor: Actor, config: Config, trained_on: int | None) -> None:
    rows, folder = inputs.dataset.held_out, inputs.session.folder
    graded = [row for row in rows if row["task"] != tasks.UNGRADED]
    require(graded, "no held-out row has an answer to grade by: set data.eval or reward.function")
    header = "# Pass this file to evaluate.py."
    distributed.main_only(checkpoint.write_config)(config, folder / "evaluation.yaml", header)
    files = folder / "greedy.jsonl", folder / "sampled.jsonl"
    greedy, sampled, results = measure(inputs, actor, *files)
    summary = metrics.summarize(greedy + sampled, config)[""]
    means = metrics.summarize(greedy, config)
    scores = {name: metrics.in_short(own, ["reward", "length"]) for name, own in means.items()}
    counts = {name: summary[f"reward/{name}"] for name in ("timeouts", "errors")}
    acted = {key: summary[key] for key in summary if key.startswith(("reply/turns", "tool/"))}
    posed = dict.fromkeys((source_of(row), tasks.identity(row)) for row in graded)
    sizes, count = Counter(name for name, _ in posed), len({own for _, own in posed})
    if distributed.rank() == 0:
        record: Record = {
            "model": config.model.path,
            "problems": count,
            "rows": len(graded),
            "trained_on": trained_on,
            **results.get("", {}),
            **scores[""],
            **counts,
            **acted,
        }
        if data.has_sources(config):
            record["sources"] = {
                name: {"problems": n, **results.get(name, {}), **scores[name]}
                for name, n in sizes.items()
            }
        records.write_json(folder / "summary.json", record, indent=2)
    repeats = f" in {len(graded)} rows" if count < len(graded) else ""
    headings = {"": f"\n{count} problems{repeats}, with 95% intervals"}
    headings |= {name: f"{name}: {n} problems" for name, n in sizes.items() if len(sizes) > 1}
    for source, heading in headings.items():
        say(heading)
        if source not in results:
            say(f"  greedy reward    {scores[source]['reward']:6.3f}")
        for name, figure in results.get(source, {}).items():
            label = "greedy accuracy" if name == "accuracy" else name
            say("  {:16} {mean:6.1%}  ({low:.1%} to {high:.1%})".format(label, **figure))
    faults = "cut off: {reply/cut_off:.1%}; grader timeouts: {timeouts}, errors: {errors}"
    say("  " + faults.format_map(summary | counts))
    if acted:
        say(f"  a reply has: {', '.join(f'{key} {mean:.2f}' for key, mean in acted.items())}")
    say(f"  replies and summary: {folder}")
    if trained_on:
        say(f"warning: {trained_on} of these problems are among its run's own training rows")
    if was_chosen_on(rows, Path(str(config.model.path)).expanduser().resolve()):
        say(f"warning: this is its run's best checkpoint, so {checkpoint.OPTIMISTIC}")


def was_chosen_on(rows: list[Row], folder: Path) -> bool:
    run = folder.parent.parent
    best = records.read_json(run / records.BEST)
    if not best or folder != run / best["checkpoint"]:
        return False
    lines = records.read_lines(run / "eval" / f"step-{best['step']}.jsonl")
    return not {tasks.identity(line["row"]) for line in lines}.isdisjoint(map(tasks.identity, rows))


def typed_row(text: str, config: Config) -> Row:
    """Bare numbers are a countdown puzzle, with the target last. Other text is a question."""
    numbers = [int(number) for number in re.findall(r"[0-9]{1,100}", text)]
    is_puzzle = len(numbers) > 2 and re.fullmatch(r"([0-9\s,;:=\[\]]|->)+", text)
    if is_puzzle and config.data.task in (None, "countdown"):
        return {"task": "countdown", "nums": numbers[:-1], "target": numbers[-1]}
    task = config.data.task if config.data.task not in (None, "countdown") else "custom"
    return {"task": task, "question": text}


def answer(actor: Actor, row: Row, config: Config) -> None:
    startup.show_prompt(config, actor.chat, row)
    ((episode,),) = actor.generate(actor.begin({0: row}, step=0, samples=1), GREEDY, limits={})
    say("The reply:" if episode.reply.stopped else "The reply, cut off at rollout.max_tokens:")
    say(transcript(episode.turns) or quoted(episode.text))
    if row["task"] == "countdown":
        (final,) = actor.context([episode], step=0).answers
        say("It is right." if grade_countdown(final, row).correct else "It is wrong.")


@distributed.main_only
def count_trained(config: Config, rows: list[Row]) -> int | None:
    """How many of these problems the model's run trained on. None if there is no telling."""
    saved = cli.run_config_of(str(config.model.path))
    if saved is None:
        return None
    folder, problems = saved.parent, set(map(tasks.identity, rows))
    run = records.config_as_trained(folder)
    marks = identity.recorded(folder, records.newest_marker(folder))
    files = {k: identity.find(run, k, marks, cli.value_of(config, k)) for k in cli.DATA_KEYS}
    # Rows that are held out of data.train now must not be among those that it trained on then.
    holds_out = config.data.train and run.data.train and not config.data.eval
    if holds_out and run.data.train[0].startswith(IN_MEMORY):
        files["data.train"] = config.data.train
    require(
        files["data.train"] is not None or not holds_out,
        f"the files that {folder} was trained on have moved or changed, so its held-out rows are "
        "unknown: name the originals as data.train, or any file as data.eval",
    )
    trained = records.logged_problems(folder)
    if None in files.values() or str(files["data.train"]).count(IN_MEMORY):
        say(f"warning: the rows of {folder} are not at hand, so only its samples.jsonl is compared")
        return len(problems & trained) or None
    steps = 0  # generated held-out puzzles are never among the generated training ones
    if config.data.eval or config.data.train:
        steps = records.read_marker(Path(str(config.model.path)).expanduser()).get("step", 0)
    count = len(problems & (trained | data.trained_problems(cli.with_values(run, files), steps)))
    require(
        not (count and holds_out),
        f"this model was trained on {count} of the problems that these settings hold out of "
        "data.train: lower eval.size, or name the file as data.eval to score it all the same",
    )
    return count


def main(config: Config) -> None:
    require(config.model.path, "set model.path to a hub name or a folder, such as runs/NAME/final")
    all_sample = ParallelConfig(data_parallel_size=config.parallel.data_parallel_size)
    config = replace(config, parallel=all_sample)  # however the run's trainers were split
    with startup.session(config, prefix="eval-") as session:
        folder = session.folder
        if config.eval.problem is None:
            taken = ", ".join(name for name in RESULTS if (folder / name).exists())
            require(not taken, f"out: {folder} holds {taken} already: choose another")
        saved = checkpoint.Saved.at(str(config.model.path), config.model.trust_remote_code)
        inputs = startup.inputs_to_evaluate(config, session, saved)
        if config.eval.problem is None:
            trained_on = count_trained(config, inputs.dataset.held_out)
            report(inputs, startup.actor_to_evaluate(inputs, saved), config, trained_on)
        else:
            row = typed_row(config.eval.problem, config)
            startup.check_long_rope(inputs.config, inputs.chat, [row])
            answer(startup.actor_to_evaluate(inputs, saved), row, config)


if __name__ == "__main__":
    with cli.plain_errors():
        main(command_line_config)
