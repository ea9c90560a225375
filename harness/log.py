"""A run's log: written to its folder, TensorBoard and W&B; plotted; and watched for trouble."""

import importlib.util
import math
import mmap
import re
import secrets
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

import distributed
from config import Config, UserError, require
from episodes import Group
from harness import memory
from harness.checkpoint import OPTIMISTIC
from harness.records import (
    ATTEMPTS,
    BEST,
    LOGS,
    Record,
    add_to_line,
    check_lock,
    first_unused,
    read_json,
    read_line,
    read_lines,
    replacing,
    series,
    write_lines,
)
from support.console import Interrupted, Progress, quoted, say, transcript
from tasks import task_named

STEPS_WITHOUT_SIGNAL = 5
WINDOW = 20  # a collapse is found by comparing means over this many steps
WATCHED = ("reward/accuracy", "reward/format", "reward/mean", "reward/tied_groups", "entropy")
MAX_NON_FINITE_STEPS = 5
MAX_HEALTHY_GAP = 0.05  # bf16 rounding gives about 0.01; dropout or stale weights, 0.3 and more
SECONDS_BETWEEN_PLOTS = 60
STATUS = {
    "sft/loss": "loss {:.3f}",
    "teacher/kl": "KL to the teacher {:.3f}",
    "reward/accuracy": "accuracy {:.0%}",
    "reward/mean": "reward {:.2f}",
    "reply/length": "length {:.0f}",
    "reply/turns": "turns {:.1f}",
}
SUMMARY = {
    "eval/accuracy": "held-out accuracy",
    "reward/accuracy": "training accuracy",
    "eval/loss": "held-out loss",
    "sft/loss": "training loss",
    "teacher/kl": "KL to the teacher",
}
PANELS = {
    "reward/accuracy": "Accuracy",
    "reward/mean": "Reward",
    "reply/length": "Reply length (tokens)",
    "entropy": "Entropy (nats a token)",
}
# A run that logs one of these plots it in place of the reward.
TAUGHT = {"sft/loss": "Loss (nats a token)", "teacher/kl": "KL to the teacher (nats a token)"}


@distributed.main_only
def keep_attempt(run: Path) -> None:
    """A run that left no checkpoint starts anew. Its logs are all that it leaves, so they stay."""
    if not any(line.get("step") for line in read_lines(run / "metrics.jsonl")):
        return
    check_lock(run)
    aside = first_unused(run / ATTEMPTS)
    aside.mkdir(parents=True)
    shutil.copy(run / "config.yaml", aside)
    for name in reversed(LOGS):  # metrics.jsonl last, so that a crash here loses none of them
        if (run / name).exists():
            (run / name).rename(aside / name)
    say(f"warning: {run} has no checkpoint, so it starts anew. Its logs are now in {aside}")


@distributed.main_only
def rewind(run: Path, step: int) -> Record:
    """Drop what was logged after the checkpoint at `step`, and return the line of that step."""
    last_kept = step if step > 0 else -1  # without a checkpoint, step 0's evaluation goes too
    metrics = run / "metrics.jsonl"
    lines = metrics.read_bytes().splitlines(keepends=True) if metrics.exists() else []
    kept, damaged = [], []
    for line in lines:
        record = read_line(line)
        if record and is_metrics(record):
            if record["step"] <= last_kept:
                kept.append(record)
        elif line.strip() and line.endswith(b"\n"):  # a last line that a crash cut off is dropped
            damaged.append(line)
    if damaged:
        aside = run / "metrics.jsonl.damaged"
        with aside.open("ab") as file:
            file.writelines(damaged)
        say(f"warning: {len(damaged)} damaged line(s) of {metrics} were moved to {aside.name}")
    with replacing(metrics) as path:
        write_lines(path, kept)
    cut_after(run / "samples.jsonl", last_kept)
    for path in run.glob("eval/*.jsonl"):
        named = re.fullmatch(r"(?:step|sampled)-([0-9]+)", path.stem)
        if named and int(named[1]) > last_kept:
            path.unlink()
    if read_json(run / BEST).get("step", 0) > step:
        (run / BEST).unlink()
    return next((record for record in kept if record["step"] == step), {"step": step})


def is_metrics(record: Record) -> bool:
    """Whether it has a step, and numbers in all that is plotted. Other keys may hold anything."""
    keys = (*PANELS, *TAUGHT, *WATCHED, "eval/accuracy", "eval/loss", "grad_norm")
    return "step" in record and all(isinstance(record.get(key), int | float | None) for key in keys)


def cut_after(path: Path, step: int) -> None:
    """Drop the lines after `step`. Reads from the end, since the file can be larger than memory."""
    with path.open("a+b") as file:
        end = file.tell()
        if end == 0:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            while end > 0:
                start = text.rfind(b"\n", 0, end - 1) + 1
                line = text[start:end]
                record = read_line(line) or {}
                if record.get("step", math.inf) <= step:
                    break
                end = start
        file.truncate(end)
        if end > 0 and not line.endswith(b"\n"):
            file.write(b"\n")


def has_signal(metrics: Record, config: Config) -> bool:
    """Whether the step's rewards could tell one reply from another."""
    if not config.algo.uses_rewards or config.teacher.path:  # these learn without rewards
        return True
    if metrics.get("sampling/kept_groups") == 0:
        return False
    if config.algo.mask_cut_off and metrics["reply/cut_off"] == 1:
        return False
    if config.algo.compares_replies:
        return metrics["reward/tied_groups"] < 1
    return metrics["reward/std"] > 1e-6


def no_signal_cause(metrics: Record) -> str:
    if metrics.get("reward/unscored") == 1:
        return "no reward applies to any reply: each reward function returns None or NaN"
    if metrics["reward/accuracy"] == 0 and metrics["reward/errors"]:
        return "the grader fails on some replies: see reward/errors, and check the rows' answers"
    if metrics["reward/accuracy"] == 0 and metrics["reply/cut_off"] > 0.5:
        return "replies are cut off before they answer. Raise rollout.max_tokens"
    if metrics["reward/accuracy"] == 0 and metrics.get("reply/out_of_turns", 0) > 0.5:
        return "replies run out of turns. Raise rollout.max_turns"
    if metrics["reward/format"] == 0:
        return "no reply marks its answer. Show how in data.prompt, or take a stronger model"
    if metrics["reward/accuracy"] == 1:
        return "every reply is right. Make the problems harder"
    if metrics["reward/accuracy"] == 0:
        return "every reply is wrong. Make the problems easier, or raise rollout.samples"
    return "a prompt's replies are all alike. Raise algo.entropy_coef or lower optim.lr"


def mean_of(steps: list[Record], key: str) -> float:
    return float(np.mean([record[key] for record in steps]))


def span_of(steps: list[Record]) -> str:
    first, last = steps[0]["step"], steps[-1]["step"]
    return f"at step {first}" if first == last else f"in steps {first}-{last}"


def fall(key: str, form: str, earlier: list[Record], recent: list[Record]) -> str:
    """For example, "entropy fell from 0.50 at step 1 to 0.20 in steps 21-40"."""
    before = f"{mean_of(earlier, key):{form}} {span_of(earlier)}"
    now = f"{mean_of(recent, key):{form}} {span_of(recent)}"
    return f"{key} fell from {before} to {now}"


def signs_of_collapse(history: list[Record], config: Config, is_stuck: bool) -> list[str]:
    """What has halved in the latest steps, in words.

    `is_stuck` says that their rewards taught nothing, and then less evidence is enough.
    """
    count = STEPS_WITHOUT_SIGNAL if is_stuck else WINDOW
    if len(history) <= count:
        return []
    earlier, recent = history[:-count], history[-count:]
    first = history[0]
    # The first step is also a window of its own, since a single update can do all the harm.
    windows = [[first]]
    for start in range(0, len(earlier), WINDOW):
        windows.append(earlier[start : start + WINDOW])

    # A window with few successes may be luck. It counts if they add up to 100 groups' worth of
    # replies, or in a stuck run to 10 replies. Both are given as shares of one step's replies.
    rollout = config.rollout
    ten_replies = 10 / (rollout.prompts * rollout.samples)
    enough = ten_replies if is_stuck else 100 / rollout.prompts
    signs = []
    for key in ("reward/accuracy", "reward/format"):
        counted = [steps for steps in windows if sum(record[key] for record in steps) >= enough]
        if counted:
            best = max(counted, key=lambda steps: mean_of(steps, key))
            if mean_of(recent, key) < mean_of(best, key) / 2:
                signs.append(fall(key, ".0%", best, recent))

    # Entropy also falls in a healthy run, so it counts only beside another sign, or in a stall.
    tied = mean_of(recent, "reward/tied_groups")
    if is_stuck:  # some problems are always solved, and the others never
        has_stalled = 0 < mean_of(recent, "reward/accuracy") < 1
    else:
        began_with_successes = first["reward/accuracy"] >= ten_replies
        is_no_better = mean_of(recent, "reward/mean") <= first["reward/mean"]
        untied_groups_halved = 1 - tied <= (1 - first["reward/tied_groups"]) / 2
        has_stalled = began_with_successes and is_no_better and untied_groups_halved
    if mean_of(recent, "entropy") < first["entropy"] / 2 and (signs or has_stalled):
        signs.append(fall("entropy", ".2f", [first], recent))
        if rollout.samples > 1:
            signs.append(f"in {tied:.0%} of those steps' groups the rewards are all alike")
    return signs


def show_sample(step: int, group: Group) -> None:
    shown = group[0]
    keys = [key for key in task_named(shown.row["task"]).fields if key in shown.row]
    problem = ", ".join(f"{key} {shown.row[key]!r:.150}" for key in keys)
    reward = f", reward {shown.score.reward:g}" if shown.score.applies else ""
    say(f"step {step} sample: {problem}{reward}")
    say(transcript(shown.turns) or quoted(shown.text))


class Log:
    """Every rank calls its methods, and rank 0 writes."""

    def __init__(self, run: Path, config: Config, start: int) -> None:
        self.run, self.config = run, config
        self.last = rewind(run, start)  # the newest line of metrics.jsonl
        self.steps_without_signal = self.non_finite_steps = 0
        self.warned_of_gap = self.warned_of_collapse = False
        self.watched: list[Record] = []  # each step's WATCHED metrics, also from before a resume
        self.board: Any = None
        self.wandb: Any = None
        if distributed.rank() == 0:
            if config.log.tensorboard:
                self.board = start_tensorboard(run, start)
            if config.log.wandb:
                self.wandb = start_wandb(run, config)
            for record in read_lines(run / "metrics.jsonl"):
                self.watch(record["step"], record)
        self.progress = Progress(start, config.steps)
        self.last_plot = time.monotonic()

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.progress.close()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish(exit_code=0 if error_type is None else 1)
        saved = self.run / "config.yaml"
        if error_type is None:
            self.show_summary()
        elif saved.exists():
            say(f'Stopped. To resume, give train.py the arguments "{saved}" "out={self.run}"')

    def has_evaluation(self) -> bool:
        return any(key.startswith("eval/") for key in self.last)

    def add_evaluation(self, step: int, metrics: Record) -> None:
        """Add to the step's line, which is written first so that its checkpoint need not wait."""
        if distributed.rank() == 0:
            add_to_line(self.run / "metrics.jsonl", self.last, metrics)
        self.track(step, metrics)

    def track(self, step: int, metrics: Record) -> None:
        if self.board:
            for name, value in metrics.items():
                self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log({"step": step, **metrics})

    def step(self, step: int, metrics: Record, samples: list[Record], groups: list[Group]) -> None:
        self.append("samples.jsonl", step, samples)
        self.append("metrics.jsonl", step, [metrics])
        self.last = {"step": step, **metrics}
        self.track(step, metrics)
        self.stop_if_diverged(step, metrics)
        if distributed.rank() != 0:
            return
        every = self.config.log.show_every
        if every and step % every == 0:
            show_sample(step, groups[0])
        self.warn(step, metrics)
        status = (text.format(metrics[key]) for key, text in STATUS.items() if key in metrics)
        self.progress.advance(step, ", ".join(status))
        if time.monotonic() - self.last_plot > SECONDS_BETWEEN_PLOTS:
            self.plot()

    def append(self, name: str, step: int, records: list[Record]) -> None:
        if distributed.rank() == 0:
            write_lines(self.run / name, ({"step": step, **record} for record in records), "a")

    def stop_if_diverged(self, step: int, metrics: Record) -> None:
        skipped = metrics["skipped_updates"] or metrics.get("critic/skipped_updates")
        self.non_finite_steps = self.non_finite_steps + 1 if skipped else 0
        if skipped:
            say(f"warning: step {step} skipped an update whose loss or gradient was not finite")
        if self.non_finite_steps >= MAX_NON_FINITE_STEPS:
            raise Interrupted(
                f"{MAX_NON_FINITE_STEPS} steps in a row had a loss or gradient that was not "
                "finite. Try model.dtype=fp32, or a new run with a lower optim.lr"
            )

    def watch(self, step: int, metrics: Record) -> None:
        watched = {key: metrics.get(key) for key in WATCHED}
        if None not in watched.values():
            self.watched.append({"step": step, **watched})

    def warn(self, step: int, metrics: Record) -> None:
        self.watch(step, metrics)
        signal = has_signal(metrics, self.config)
        self.steps_without_signal = 0 if signal else self.steps_without_signal + 1
        if self.steps_without_signal == STEPS_WITHOUT_SIGNAL:
            cause = self.collapse(metrics, is_stuck=True) or no_signal_cause(metrics)
            say(f"warning: rewards have taught nothing for {STEPS_WITHOUT_SIGNAL} steps: {cause}")

        if len(self.watched) % WINDOW == 0 and not self.warned_of_collapse:
            collapse = self.collapse(metrics, is_stuck=False)
            if collapse:
                say(f"warning: {collapse}")

        gap = metrics.get("logprob_gap", 0)
        if gap > MAX_HEALTHY_GAP and not self.warned_of_gap:
            self.warned_of_gap = True
            remedy = "model.dtype=fp32" if self.config.rollout.lag else "algo.importance_cap=2"
            say(
                f"warning: the sampler's and the trainer's log-probs are {gap:.2f} apart "
                f"on average, which biases the gradient. Try {remedy}"
            )

    def collapse(self, metrics: Record, is_stuck: bool) -> str | None:
        """The text of a warning, if there are signs. It gives no cause: many have these signs."""
        signs = signs_of_collapse(self.watched, self.config, is_stuck)
        # A grader that fails, or applies to nothing, lowers accuracy too.
        if not signs or metrics.get("reward/errors") or metrics.get("reward/unscored") == 1:
            return None
        self.warned_of_collapse = True
        return f"the policy may have collapsed: {'; '.join(signs)}. See docs/curves.md"

    def plot(self) -> None:
        if distributed.rank() == 0:
            with replacing(self.run / "curves.png") as path:
                plot_curves(read_lines(self.run / "metrics.jsonl"), path)
        self.last_plot = time.monotonic()

    def show_summary(self) -> None:
        history = read_lines(self.run / "metrics.jsonl")
        minutes = (time.monotonic() - self.progress.began) / 60
        say(f"\nFinished: {self.config.steps - self.progress.start} steps in {minutes:.1f} min")
        for key, label in SUMMARY.items():
            form = ".1%" if key.endswith("accuracy") else ".3f"
            points = [f"{y:{form}} at step {x:.0f}" for x, y in series(history, key).T]
            if points:
                say(f"  {label:18} {points[0]} -> {points[-1]}")
        best = read_json(self.run / BEST)
        if best:
            say(f"  best checkpoint    {self.run / best['checkpoint']}, at {best['accuracy']:.1%}")
            say(f"                     {OPTIMISTIC}")
        peak = max(distributed.gather([memory.peak_bytes() or 0]))
        if peak:
            say(f"  peak memory        {memory.readable(peak)} a rank")
        say(f"  curves             {self.run / 'curves.png'}")
        say(f"  model              {self.run / 'final'}")


def trailing_mean(values: np.ndarray, window: int) -> list[float]:
    return [values[max(0, end - window) : end].mean() for end in range(1, len(values) + 1)]


def plot_curves(history: list[Record], path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")  # no pyplot, so no display is needed
    panels = figure.subplots(2, 2, sharex=True).flatten()
    shown = list(PANELS.items())
    for key, title in TAUGHT.items():
        if series(history, key).size:
            shown[1] = key, title
    if series(history, "sft/loss").size:  # supervised steps measure no entropy
        shown[3] = "grad_norm", "Gradient norm"
    for axes, (key, title) in zip(panels, shown, strict=True):
        steps, values = series(history, key)
        axes.plot(steps, values, ".", color="C0", alpha=0.25, markersize=3)
        smooth = trailing_mean(values, window=1 + len(values) // 40)
        axes.plot(steps, smooth, color="C0", label="training, sampled" if len(steps) else None)
        axes.set_title(title)
        axes.set_ylim(0, 1.1 * values.max(initial=0.01))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
    accuracy = panels[0]
    steps, values = series(history, "eval/accuracy")
    if len(steps):
        accuracy.plot(steps, values, "o-", color="C1", markersize=4, label="held-out, greedy")
    accuracy.set_ylim(0, 1.02)
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    if accuracy.get_legend_handles_labels()[0]:
        accuracy.legend()
    panels[1].plot(*series(history, "eval/loss"), "o-", color="C1", markersize=4)
    figure.supxlabel("Step")
    figure.savefig(path, format="png", dpi=100)


def check_trackers(config: Config) -> None:
    for name, is_on in {"tensorboard": config.log.tensorboard, "wandb": config.log.wandb}.items():
        if is_on:
            require(importlib.util.find_spec(name), f"log.{name}: pip install {name}")
    if config.log.wandb:
        distributed.main_only(log_in_to_wandb)()


def log_in_to_wandb() -> None:
    import wandb

    try:
        wandb.login(verify=True)  # offline, this does nothing
    except wandb.Error as error:
        raise UserError(f"log.wandb: cannot log in: {error}. Or set WANDB_MODE=offline") from None


def start_tensorboard(run: Path, start: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    # Hide what was logged after the checkpoint, since it is about to be redone.
    first_redone = start + 1 if start > 0 else 0
    return SummaryWriter(str(run / "tensorboard"), purge_step=first_redone)


def start_wandb(run: Path, config: Config) -> Any:
    import wandb

    saved = run / "wandb" / "id"  # so that a resumed run goes on in the same charts
    if not saved.is_file():
        saved.parent.mkdir(exist_ok=True)
        saved.write_text(secrets.token_hex(8), "utf-8")
    tracker = wandb.init(
        project=config.log.wandb,
        name=run.resolve().name,
        id=saved.read_text("utf-8") or None,
        resume="allow",
        dir=run,
        config=asdict(config),
        allow_val_change=True,
    )
    # Plot against our step: W&B's own counter cannot go back when a run resumes from a checkpoint.
    tracker.define_metric("*", step_metric="step")
    return tracker
