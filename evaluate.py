"""Score a saved or hub model on any task. train.py calls `evaluate` for its held-out curve.

python evaluate.py model.path=runs/mine/final                   # with that run's settings
torchrun --nproc-per-node=2 evaluate.py gsm8k model.path=NAME eval.samples=16
python evaluate.py model.path=runs/mine/final "eval.problem=3 7 12 = 16"
"""

import sys
from pathlib import Path

from support import cli

if __name__ == "__main__":
    # Ahead of the other imports, so that --help and a mistyped key do not wait for torch.
    import ranks
    from data import TASKS

    ranks.follow_launcher()
    words = cli.evaluation_arguments(sys.argv[1:])
    command_line_config = cli.read_command_line(words, "evaluate.py", TASKS)

import json
import math
import re
import statistics
from dataclasses import replace

import data
import distributed
from config import IN_MEMORY, Config, require
from episodes import Actor, Group, flatten
from harness import checkpoint, metrics, startup
from harness.metrics import Record
from reward import grade_countdown
from support.console import quoted, say
from support.rows import Row

RESULTS = ("greedy.jsonl", "sampled.jsonl", "summary.json")
Z_95 = 1.959964


def play_all(actor: Actor, rows: list[Row], samples: int, temperature: float) -> list[Group]:
    mine = {index: rows[index] for index in distributed.my_share(len(rows))}
    return actor.play(mine, step=0, samples=samples, temperature=temperature)


def write_replies(groups: list[Group], path: Path) -> list[Record]:
    records = metrics.reply_records(flatten(groups))
    if distributed.rank() == 0:
        path.parent.mkdir(exist_ok=True)
        with checkpoint.replacing(path) as partial:
            metrics.write_lines(partial, records)
    return records


def evaluate(actor: Actor, run: Path, step: int) -> dict[str, float]:
    """The `eval/` metrics of greedy replies. Every reply is written to eval/step-N.jsonl."""
    rows = actor.data.held_out
    with actor.signals.stopping_point(break_off=not actor.sampler.waits_for_ranks):
        groups = play_all(actor, rows, samples=1, temperature=0.0)
    summary = metrics.summarize(groups)
    write_replies(groups, run / "eval" / f"step-{step}.jsonl")
    say(
        f"step {step} held-out: accuracy {summary['reward/accuracy']:.1%}, "
        f"format {summary['reward/format']:.1%}, on {len(rows)} problems"
    )
    names = {name: f"reward/{name}" for name in ("accuracy", "format", "timeouts", "errors")}
    names |= {"reward": "reward/mean", "length": "reply/length"}
    names |= {key.removeprefix("reward/"): key for key in summary if key.startswith("reward/term/")}
    return {f"eval/{name}": summary[key] for name, key in names.items()}


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the replies, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)  # Chen et al., 2107.03374


def interval(scores: list[float], samples: int) -> dict[str, float]:
    """The mean over problems, with Wilson's 95% interval.

    A problem's replies are not independent, so the count is that of the coin flips whose mean
    would vary as much. For scores of 0 and 1, that is the number of problems.
    """
    mean, variance, n = statistics.fmean(scores), statistics.pvariance(scores), len(scores)
    flips = n * min(mean * (1 - mean) / variance, samples) if variance else n
    pull = Z_95**2 / flips
    centre = (mean + pull / 2) / (1 + pull)
    half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return {"mean": mean, "low": max(centre - half, 0.0), "high": min(centre + half, 1.0)}


def figures(correct: list[bool], samples: int) -> dict[str, dict[str, float]]:
    """avg@k, and pass@k at powers of two, from each problem's `samples` verdicts in a row."""
    right = [sum(correct[start : start + samples]) for start in range(0, len(correct), samples)]
    scores = {f"avg@{samples}": [count / samples for count in right]}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        scores[f"pass@{k}"] = [pass_at(k, count, samples) for count in right]
    return {name: interval(values, samples) for name, values in scores.items()}


def report(actor: Actor, config: Config, folder: Path) -> None:
    rows, settings = actor.data.held_out, config.eval
    header = "# Pass this file to evaluate.py."
    distributed.main_only(checkpoint.write_config)(config, folder / "evaluation.yaml", header)
    groups = play_all(actor, rows, samples=1, temperature=0.0)
    greedy = write_replies(groups, folder / "greedy.jsonl")
    results = {"accuracy": interval([float(record["correct"]) for record in greedy], samples=1)}
    if settings.samples:
        actor = replace(actor, sampler=actor.sampler.with_settings(settings.top_k, settings.top_p))
        temperature = settings.temperature or config.rollout.temperature
        sampled = play_all(actor, rows, settings.samples, temperature)
        records = write_replies(sampled, folder / "sampled.jsonl")
        results |= figures([record["correct"] for record in records], settings.samples)
        groups += sampled
    summary = metrics.summarize(groups)
    counts = {name: summary[f"reward/{name}"] for name in ("timeouts", "errors")}
    if distributed.rank() == 0:
        record = {"model": config.model.path, "problems": len(rows), **results, **counts}
        (folder / "summary.json").write_text(json.dumps(record, indent=2) + "\n", "utf-8")
    say(f"\n{len(rows)} problems, with 95% intervals")
    for name, figure in results.items():
        label = "greedy accuracy" if name == "accuracy" else name
        say("  {:16} {mean:6.1%}  ({low:.1%} to {high:.1%})".format(label, **figure))
    faults = "cut off: {reply/cut_off:.1%}; grader timeouts: {timeouts}, errors: {errors}"
    say("  " + faults.format_map(summary | counts))
    say(f"  replies and summary: {folder}")


def typed_row(text: str, config: Config) -> Row:
    """Bare numbers are a countdown puzzle, with the target last. Other text is a question."""
    numbers = [int(number) for number in re.findall(r"[0-9]{1,100}", text)]
    is_puzzle = len(numbers) > 2 and re.fullmatch(r"([0-9\s,;:=\[\]]|->)+", text)
    if is_puzzle and config.data.task in (None, "countdown"):
        return {"task": "countdown", "nums": numbers[:-1], "target": numbers[-1]}
    task = config.data.task if config.data.task not in (None, "countdown") else "custom"
    return {"task": task, "question": text}


def answer(actor: Actor, row: Row, config: Config) -> None:
    ids = startup.show_prompt(config, actor.sampler.tokenizer, row)
    ((reply,),) = actor.sampler.sample([ids], [0], samples=1, temperature=0.0)
    text = actor.sampler.text(reply)
    say("The reply:" if reply.stopped else "The reply, cut off at rollout.max_tokens:")
    say(quoted(text))
    if row["task"] == "countdown":
        say("It is right." if grade_countdown(text, row).correct else "It is wrong.")


def check_held_out(config: Config) -> None:
    """The rows held out of data.train now must not be among those that the model trained on."""
    saved = cli.run_config_of(str(config.model.path))
    if not saved or not config.data.train or config.data.eval:
        return
    run = checkpoint.config_as_trained(saved.parent)
    if not run.data.train:
        return
    if not checkpoint.has_its_files(saved.parent, run):
        is_in_memory = run.data.train[0].startswith(IN_MEMORY)
        run.data.train = config.data.train
        require(
            is_in_memory or checkpoint.has_its_files(saved.parent, run),
            f"the files that {saved.parent} was trained on have moved or changed, so its held-out "
            "rows are unknown: name the originals as data.train, or any file as data.eval",
        )
    if (run.data, run.eval.size) == (config.data, config.eval.size):
        return
    trained, kept_back = data.split_problems(run)
    require(
        trained.isdisjoint(data.split_problems(config)[1]),
        f"this model was trained on all of data.train but {len(kept_back)} problems: lower "
        "eval.size, or name the file as data.eval to score it all the same",
    )


def main(config: Config) -> None:
    require(config.model.path, "set model.path to a hub name or a folder, such as runs/NAME/final")
    with startup.session(config, prefix="eval-") as (device, folder):
        if config.eval.problem is None:
            taken = ", ".join(name for name in RESULTS if (folder / name).exists())
            require(not taken, f"out: {folder} holds {taken} already: choose another")
            check_held_out(config)
        actor = startup.prepare_evaluation(config, device)
        if config.eval.problem is None:
            report(actor, config, folder)
        else:
            answer(actor, typed_row(config.eval.problem, config), config)


if __name__ == "__main__":
    with cli.plain_errors():
        main(command_line_config)
