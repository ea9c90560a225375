"""R1-Zero-style reinforcement learning, from the grader's reward alone.

    torchrun train.py                                # a tiny model, on a CPU, in minutes
    torchrun train.py smollm2                        # a pretrained one
    torchrun --nproc-per-node=8 train.py countdown algo/dapo model.path=NAME_OR_FOLDER out=runs/a
    python train.py --help

One loop serves GRPO, PPO and their kin, supervised steps and distillation. Each file in
configs/algo/ says how it departs from its paper, and docs/step.md follows a step through the code.
"""

import gc
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from support import cli

if __name__ == "__main__":
    # Ahead of the other imports, so that --help and a mistyped key do not wait for torch.
    import ranks
    from tasks import TASKS

    ranks.follow_launcher()
    command_line_config = cli.read_command_line(sys.argv[1:], "train.py", TASKS)

from config import Config
from distributed import Interrupted
from episodes import Actor
from evaluate import evaluate
from harness import checkpoint, lag, startup
from harness.log import Log
from harness.metrics import summarize_step
from harness.records import Record, read_lines
from parallel.link import Link
from reading.rows import Row
from reward import Grader
from support.console import say
from update import Learner, annotate, assign_advantages, update


def run_steps(config: Config, folder: Path, actor: Actor, learner: Learner, start: int) -> None:
    def save(step: int) -> None:
        data, in_flight = actor.data.fingerprints, lag.packed(actor)
        checkpoint.save(folder, step, learner, data, config.save.keep, config, in_flight)

    @contextmanager
    def saved_if_stopped(step: int) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            save(step)
            say(f"Saved after step {step}." if step else "No step was done yet.")
            raise

    def evaluate_if_due(step: int) -> None:
        if is_due(step, config.eval.every, config.steps) and not log.has_evaluation(step):
            with saved_if_stopped(step):
                scores = evaluate(actor, folder, step, learner.policy)
            if config.save.best and checkpoint.is_best(folder, step, scores["eval/accuracy"]):
                save(step)
                checkpoint.mark_best(folder, step, scores["eval/accuracy"], config.save.keep)
            log.add_evaluation(step, scores)

    with Log(folder, config, start) as log, actor.signals.caught():
        evaluate_if_due(start)
        for step in range(start + 1, config.steps + 1):
            actor.clock.reset()
            with saved_if_stopped(step - 1):
                drawn, groups = actor.collect(step)  # sample, grade, keep the groups to learn from

            with actor.clock("update"):
                actor.sampler.sleep()
                annotate(learner, groups, config)  # other networks' log-probs and values, if any
                groups = assign_advantages(groups, learner.kl_coef, config, step)
                learned = update(learner, groups, drawn, config, step)
            actor.sampler.sync_weights(learner.policy)

            log.step(step, summarize_step(drawn, actor.clock.read(), config) | learned, drawn)
            if is_due(step, config.save.every, config.steps):
                save(step)
            evaluate_if_due(step)

        log.plot()
        actor.sampler.sleep()
        origin = {"data": actor.data.fingerprints, "settings": checkpoint.fixed_settings(config)}
        tokenizer = actor.sampler.tokenizer
        checkpoint.save_final(folder, config.steps, learner.policy, tokenizer, **origin)


def is_due(step: int, every: int, last_step: int) -> bool:
    return every > 0 and (step % every == 0 or step == last_step)


class Result(NamedTuple):
    folder: Path
    metrics: list[Record]  # the lines of metrics.jsonl


def train(
    config: Config | Sequence[str], grader: Grader | None = None, rows: Iterable[Row] | None = None
) -> Result:
    """Run or resume a job, given as a Config or as command-line words: ["tiny", "steps=2"].

    `grader(reply, row)` stands for reward.function. `rows`, dicts or a data set, are data.train.
    """
    with startup.configured(config, grader, rows) as job, startup.session(job) as (device, folder):
        if Link.current and Link.current.is_sampler:
            startup.sample_for_trainers(job, device, Link.current)
        elif not startup.is_finished(job, folder):
            run_steps(job, folder, *startup.prepare(job, device, folder))
        return Result(folder, read_lines(folder / "metrics.jsonl"))


if __name__ == "__main__":
    gc.freeze()  # or each full collection walks all that the imports have made
    with cli.plain_errors():
        train(command_line_config)
