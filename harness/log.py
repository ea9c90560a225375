"""A run's log: written to its folder, TensorBoard and W&B, shown on the screen, and plotted."""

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

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

import distributed
from config import Config, UserError, require
from episodes import Group
from harness import memory, records
from harness.checkpoint import OPTIMISTIC
from harness.records import BEST, Record, read_json, read_line, read_lines, replacing, series
from harness.watch import Watch
from support.console import Interrupted, Progress, quoted, say, transcript
from tasks import task_named

MAX_NON_FINITE_STEPS = 5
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
    "eval/reward": "held-out reward",
    "reward/mean": "training reward",
    "eval/loss": "held-out loss",
    "sft/loss": "training loss",
    "teacher/kl": "KL to the teacher",
}
PANELS = {  # curves.png has the first four that a run logs: a title, and any held-out metric
    "reward/accuracy": ("Accuracy", "eval/accuracy"),
    "sft/loss": ("Loss (nats a token)", "eval/loss"),
    "teacher/kl": ("KL to the teacher (nats a token)", ""),
    "reward/mean": ("Reward", "eval/reward"),
    "reply/length": ("Reply length (tokens)", ""),
    "entropy": ("Entropy (nats a token)", ""),
    "grad_norm": ("Gradient norm", ""),
}


@distributed.main_only
def keep_attempt(run: Path) -> None:
    """A run that left no checkpoint starts anew. Its logs are all that it leaves, so they stay."""
    if not any(line.get("step") for line in read_lines(run / "metrics.jsonl")):
        return
    records.check_lock(run)
    aside = records.first_unused(run / records.ATTEMPTS)
    aside.mkdir(parents=True)
    shutil.copy(run / "config.yaml", aside)
    for name in reversed(records.LOGS):  # metrics.jsonl last, so that a crash here loses none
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
        records.write_lines(path, kept)
    cut_after(run / "samples.jsonl", last_kept)
    for path in run.glob("eval/*.jsonl"):
        named = re.fullmatch(r"(?:step|sampled)-([0-9]+)", path.stem)
        if named and int(named[1]) > last_kept:
            path.unlink()
    if read_json(run / BEST).get("step", 0) > step:
        (run / BEST).unlink()
    return next((record for record in kept if record["step"] == step), {"step": step})


def is_metrics(record: Record) -> bool:
    """Whether it has a step, and numbers in all that is read back. Other keys may hold anything."""
    keys = (
        key for key in record if key in PANELS or key.startswith(("reward/", "eval/", "source/"))
    )
    return "step" in record and all(isinstance(record[key], int | float | None) for key in keys)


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
        self.non_finite_steps = 0
        self.watch = Watch(run, config, [])
        self.board: Any = None
        self.wandb: Any = None
        if distributed.rank() == 0:
            if config.log.tensorboard:
                self.board = start_tensorboard(run, start)
            if config.log.wandb:
                self.wandb = start_wandb(run, config)
            self.watch.history += read_lines(run / "metrics.jsonl")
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
            records.add_to_line(self.run / "metrics.jsonl", self.last, metrics)
            self.warn(self.last | metrics)
        self.track(step, metrics)

    def track(self, step: int, metrics: Record) -> None:
        if self.board:
            for name, value in metrics.items():
                self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log({"step": step, **metrics})

    def step(self, step: int, metrics: Record, samples: list[Record], groups: list[Group]) -> None:
        self.last = {"step": step, **metrics}
        if distributed.rank() == 0:
            lines = ({"step": step, **sample} for sample in samples)
            records.write_lines(self.run / "samples.jsonl", lines, "a")
            records.write_lines(self.run / "metrics.jsonl", [self.last], "a")
        self.track(step, metrics)
        self.stop_if_diverged(step, metrics)
        if distributed.rank() != 0:
            return
        every = self.config.log.show_every
        if every and step % every == 0:
            show_sample(step, groups[0])
        self.warn(self.last)
        status = (text.format(metrics[key]) for key, text in STATUS.items() if key in metrics)
        self.progress.advance(step, ", ".join(status))
        if time.monotonic() - self.last_plot > SECONDS_BETWEEN_PLOTS:
            self.plot()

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

    def warn(self, line: Record) -> None:
        for warning in self.watch.warnings(line):
            say(f"warning: {warning}")

    def plot(self) -> None:
        if distributed.rank() == 0:
            with replacing(self.run / "curves.png") as path:
                plot_curves(read_lines(self.run / "metrics.jsonl"), path)
        self.last_plot = time.monotonic()

    def show_summary(self) -> None:
        history = read_lines(self.run / "metrics.jsonl")
        minutes = (time.monotonic() - self.progress.began) / 60
        steps = self.config.steps - self.progress.start
        say(f"\nFinished: {steps} {'step' if steps == 1 else 'steps'} in {minutes:.1f} min")
        for key, label in SUMMARY.items():
            form = ".1%" if key.endswith("accuracy") else ".3f"
            points = [f"{y:{form}} at step {x:.0f}" for x, y in series(history, key).T]
            if points:
                say(f"  {label:18} {points[0]} -> {points[-1]}")
        best = read_json(self.run / BEST)
        if best:
            score = "{accuracy:.1%}" if "accuracy" in best else "reward {reward:.3f}"
            say(f"  best checkpoint    {self.run / best['checkpoint']}, at {score.format(**best)}")
            say(f"                     {OPTIMISTIC}")
        peak = max(distributed.gather([memory.peak_bytes() or 0]))
        if peak:
            say(f"  peak memory        {memory.readable(peak)} a rank")
        say(f"  curves             {self.run / 'curves.png'}")
        say(f'  for a report       flatzero report "{self.run}" (or: python launch.py report)')
        say(f"  model              {self.run / 'final'}")


def plot_curves(history: list[Record], path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")  # no pyplot, so no display is needed
    panels = figure.subplots(2, 2, sharex=True).flatten()
    logged = set().union(*history)
    if logged & {"sft/loss", "teacher/kl"}:  # these learn without the reward
        logged -= {"reward/mean", "eval/reward"}
    shown = [key for key, (_, held_out) in PANELS.items() if {key, held_out} & logged]
    for axes, key in zip(panels, shown, strict=False):
        title, held_out = PANELS[key]
        steps, values = series(history, key)
        axes.plot(steps, values, ".", color="C0", alpha=0.25, markersize=3)
        back = len(values) // 40  # the line is a trailing mean
        smooth = [values[max(0, n - back) : n + 1].mean() for n in range(len(values))]
        axes.plot(steps, smooth, color="C0", label="training, sampled" if len(steps) else None)
        if held_out in logged:
            points = series(history, held_out)
            axes.plot(*points, "o-", color="C1", markersize=4, label="held-out, greedy")
        axes.axhline(0, color="gray", linewidth=0.5)  # which also keeps 0 in view
        axes.set_title(title)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
        if key == "reward/accuracy":
            axes.set_ylim(0, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    if panels[0].get_legend_handles_labels()[0]:
        panels[0].legend()
    figure.supxlabel("Step")
    figure.savefig(path, format="png", dpi=100)


def check_trackers(config: Config) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config.log, name):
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
