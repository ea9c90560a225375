"""A run's log: written to its folder, TensorBoard and W&B; plotted; and watched for trouble."""

import importlib.util
import math
import mmap
import re
import secrets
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
from harness.metrics import sample_records
from harness.records import (
    BEST,
    Record,
    read_json,
    read_line,
    read_lines,
    replacing,
    series,
    write_lines,
)
from support.console import Progress, quoted, say, transcript
from tasks import task_named

STEPS_WITHOUT_SIGNAL = 5
WINDOW = 20  # steps, whose means are compared to find a collapse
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
PANELS = {
    "reward/accuracy": "Accuracy",
    "reward/mean": "Reward",
    "reply/length": "Reply length (tokens)",
    "entropy": "Entropy (nats a token)",
}
TAUGHT = {"sft/loss": "Loss (nats a token)", "teacher/kl": "KL to the teacher (nats a token)"}


@distributed.main_only
def rewind(run: Path, step: int) -> None:
    """Drop what was logged after the checkpoint at `step` (0: none). It is about to be redone."""
    last_kept = step or -1
    metrics = run / "metrics.jsonl"
    lines = metrics.read_bytes().splitlines(keepends=True) if metrics.exists() else []
    records = [r if is_metrics(r := read_line(line) or {}) else {} for line in lines]
    pairs = zip(lines, records, strict=True)
    if damaged := [line for line, r in pairs if "step" not in r and line.strip() and b"\n" in line]:
        with (aside := run / "metrics.jsonl.damaged").open("ab") as file:
            file.writelines(damaged)
        say(f"warning: {len(damaged)} damaged line(s) of {metrics} were moved to {aside.name}")
    with replacing(metrics) as path:
        write_lines(path, (r for r in records if r.get("step", math.inf) <= last_kept))
    cut_after(run / "samples.jsonl", last_kept)
    for path in run.glob("eval/*.jsonl"):
        named = re.fullmatch(r"(?:step|sampled)-([0-9]+)", path.stem)
        if named and int(named[1]) > last_kept:
            path.unlink()
    if read_json(run / BEST).get("step", 0) > step:
        (run / BEST).unlink()


def is_metrics(record: Record) -> bool:
    """A user may have added a note, but what is plotted must be numbers."""
    keys = (*PANELS, *TAUGHT, *WATCHED, "eval/accuracy", "eval/loss", "grad_norm")
    return all(isinstance(record.get(key), int | float | None) for key in keys)


def cut_after(path: Path, step: int) -> None:
    """From the end backwards, since this log can be larger than the memory."""
    with path.open("a+b") as file:
        if end := file.tell():
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                while end:
                    start = text.rfind(b"\n", 0, end - 1) + 1
                    line = text[start:end]
                    if (read_line(line) or {}).get("step", math.inf) <= step:
                        break
                    end = start
            file.truncate(end)
            file.write(b"\n" * (end > 0 and not line.endswith(b"\n")))


def has_signal(metrics: Record, config: Config) -> bool:
    """Whether the step's rewards could tell one reply from another."""
    if not config.algo.uses_rewards or config.teacher.path:  # every token has a signal
        return True
    if metrics.get("sampling/kept_groups") == 0:
        return False
    if config.algo.mask_cut_off and metrics["reply/cut_off"] == 1:
        return False
    if config.algo.compares_replies:
        return metrics["reward/tied_groups"] < 1
    return metrics["reward/std"] > 1e-6


def no_signal_cause(metrics: Record) -> str:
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


def signs_of_collapse(history: np.ndarray, config: Config, is_stuck: bool) -> list[str]:
    """`history` is (steps, WATCHED). Once rewards teach nothing, less evidence is enough."""
    recent, rollout = STEPS_WITHOUT_SIGNAL if is_stuck else WINDOW, config.rollout
    if len(history) <= recent:
        return []
    before, now = history[:-recent], history[-recent:].mean(axis=0)
    # The first step is a stretch of its own, since one step can do all the harm.
    stretches = [before[:1], *np.split(before, range(WINDOW, len(before), WINDOW))]
    ten_replies = 10 / (rollout.prompts * rollout.samples)  # fewer successes may be a fluke
    enough = ten_replies if is_stuck else 100 / rollout.prompts
    signs = []
    for column, name in enumerate(["accuracy", "format"]):
        shares = (stretch[:, column] for stretch in stretches)
        best = max((own.mean() for own in shares if own.sum() >= enough), default=0)
        if now[column] < best / 2:
            signs.append(f"{name} fell from {best:.0%} to {now[column]:.0%}")

    accuracy, _, reward, tied, entropy = now
    first_accuracy, _, first_reward, first_tied, first_entropy = before[0]
    is_no_better = first_accuracy >= ten_replies and reward <= first_reward
    is_rigid = 0 < accuracy < 1 if is_stuck else is_no_better and 1 - tied <= (1 - first_tied) / 2
    if entropy < first_entropy / 2 and (signs or is_rigid):
        signs.append(f"entropy fell from {first_entropy:.2f} to {entropy:.2f}")
        signs += [f"in {tied:.0%} of groups the rewards are all alike"] * (rollout.samples > 1)
    return signs


class Log:
    """Every rank calls its methods, and rank 0 writes."""

    def __init__(self, run: Path, config: Config, start: int) -> None:
        self.run, self.config = run, config
        rewind(run, start)
        is_main = distributed.rank() == 0
        self.board: Any = is_main and config.log.tensorboard and start_tensorboard(run, start)
        self.wandb: Any = is_main and config.log.wandb and start_wandb(run, config)
        self.progress = Progress(start, config.steps)
        self.last_plot = time.monotonic()
        self.steps_without_signal = self.non_finite_steps = 0
        self.watch_gap = self.watch_collapse = True
        self.watched: list[list[float]] = []
        for record in read_lines(run / "metrics.jsonl") if is_main else ():
            self.watch(record)

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.progress.close()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish(exit_code=int(error_type is not None))
        if error_type is None:
            self.show_summary()
        elif (saved := self.run / "config.yaml").exists():
            say(f'Stopped. To resume, give train.py the arguments "{saved}" "out={self.run}"')

    def write(self, step: int, metrics: Record) -> None:
        self.append("metrics.jsonl", step, [metrics])
        self.track(step, metrics)

    def has_evaluation(self, step: int) -> bool:
        history = distributed.main_only(read_lines)(self.run / "metrics.jsonl")
        keys = [key for record in history if record["step"] == step for key in record]
        return any(key.startswith("eval/") for key in keys)

    def add_evaluation(self, step: int, metrics: Record) -> None:
        """To the step's line, which was written before it so that a checkpoint need not wait."""
        if distributed.rank() == 0:
            history = {record["step"]: record for record in read_lines(self.run / "metrics.jsonl")}
            history[step] = history.get(step, {"step": step}) | metrics
            with replacing(self.run / "metrics.jsonl") as path:
                write_lines(path, history.values())
        self.track(step, metrics)

    def track(self, step: int, metrics: Record) -> None:
        for name, value in metrics.items() if self.board else ():
            self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log({"step": step, **metrics})

    def step(self, step: int, metrics: Record, groups: list[Group]) -> None:
        self.append("samples.jsonl", step, sample_records(groups, self.config))
        self.write(step, metrics)
        self.stop_if_diverged(step, metrics)
        if distributed.rank() != 0:
            return
        if (every := self.config.log.show_every) and step % every == 0:
            shown = groups[0][0]
            keys = [key for key in task_named(shown.row["task"]).fields if key in shown.row]
            posed = ", ".join(f"{key} {shown.row[key]!r:.150}" for key in keys)
            paid = f", reward {shown.score.reward:g}" if shown.score.applies else ""
            say(f"step {step} sample: {posed}{paid}")
            say(transcript(shown.turns) or quoted(shown.text))
        self.warn(metrics)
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
        require(
            self.non_finite_steps < MAX_NON_FINITE_STEPS,
            f"{MAX_NON_FINITE_STEPS} steps in a row had a loss or gradient that was not finite. "
            "Try model.dtype=fp32, or a new run with a lower optim.lr",
        )

    def watch(self, metrics: Record) -> None:
        if all(metrics.get(key) is not None for key in WATCHED):
            self.watched.append([metrics[key] for key in WATCHED])

    def warn(self, metrics: Record) -> None:
        self.watch(metrics)
        signal = has_signal(metrics, self.config)
        self.steps_without_signal = 0 if signal else self.steps_without_signal + 1
        if self.steps_without_signal == STEPS_WITHOUT_SIGNAL:
            cause = self.collapse(metrics, is_stuck=True) or no_signal_cause(metrics)
            say(f"warning: rewards have taught nothing for {STEPS_WITHOUT_SIGNAL} steps: {cause}")
        is_due = self.watch_collapse and self.watched and len(self.watched) % WINDOW == 0
        if is_due and (collapse := self.collapse(metrics, is_stuck=False)):
            say(f"warning: {collapse}")
        if (gap := metrics.get("logprob_gap", 0)) > MAX_HEALTHY_GAP and self.watch_gap:
            self.watch_gap = False
            remedy = "model.dtype=fp32" if self.config.rollout.lag else "algo.importance_cap=2"
            say(
                f"warning: the sampler's and the trainer's log-probs are {gap:.2f} apart "
                f"on average, which biases the gradient. Try {remedy}"
            )

    def collapse(self, metrics: Record, is_stuck: bool) -> str | None:
        signs = signs_of_collapse(np.array(self.watched), self.config, is_stuck)
        if not signs or metrics.get("reward/errors"):  # a failing grader looks the same
            return None
        self.watch_collapse, algo = False, self.config.algo
        advice = f"Start anew with a lower optim.lr than {self.config.optim.lr:g}"
        if (updates := algo.minibatches * algo.epochs) > 1:
            advice += f", at which each step makes {updates} updates"
        return f"the policy has collapsed: {', '.join(signs)}. {advice}, or with algo.entropy_coef"

    def plot(self) -> None:
        if distributed.rank() == 0:
            with replacing(self.run / "curves.png") as path:
                plot_curves(read_lines(self.run / "metrics.jsonl"), path)
        self.last_plot = time.monotonic()

    def show_summary(self) -> None:
        history = read_lines(self.run / "metrics.jsonl")
        minutes = (time.monotonic() - self.progress.began) / 60
        say(f"\nFinished: {self.config.steps - self.progress.start} steps in {minutes:.1f} min")
        labels = {"eval/accuracy": "held-out accuracy", "reward/accuracy": "training accuracy"}
        labels |= {"eval/loss": "held-out loss", "sft/loss": "training loss"}
        for key, label in (labels | {"teacher/kl": "KL to the teacher"}).items():
            form = ".1%" if key.endswith("accuracy") else ".3f"
            if points := [f"{y:{form}} at step {x:.0f}" for x, y in series(history, key).T]:
                say(f"  {label:18} {points[0]} -> {points[-1]}")
        if best := read_json(self.run / BEST):
            say(f"  best checkpoint    {self.run / best['checkpoint']}, at {best['accuracy']:.1%}")
            say(f"                     {OPTIMISTIC}")
        if peaks := [peak for peak in distributed.gather([memory.peak_bytes()]) if peak]:
            say(f"  peak memory        {memory.readable(max(peaks))} a rank")
        say(f"  curves             {self.run / 'curves.png'}")
        say(f"  model              {self.run / 'final'}")


def trailing_mean(values: np.ndarray, window: int) -> list[float]:
    return [values[max(0, end - window) : end].mean() for end in range(1, len(values) + 1)]


def plot_curves(history: list[dict[str, Any]], path: Path) -> None:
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
        require(not is_on or importlib.util.find_spec(name), f"log.{name}: pip install {name}")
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

    # What was logged after the checkpoint is about to be redone, and is hidden.
    return SummaryWriter(str(run / "tensorboard"), purge_step=start and start + 1)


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
    tracker.define_metric("*", step_metric="step")  # its own step cannot go back to a checkpoint
    return tracker
