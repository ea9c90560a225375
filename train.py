"""R1-Zero-style reinforcement learning, from the grader's reward alone.

    torchrun train.py                                # a tiny model, on a CPU, in minutes
    torchrun train.py smollm2                        # a pretrained one
    torchrun --nproc-per-node=8 train.py countdown algo/dapo model.path=NAME_OR_FOLDER out=runs/a
    python train.py --help

One loop serves GRPO, PPO and their kin. Each file in configs/algo/ says how it departs from its
paper, and docs/step.md follows a step through the code.
"""

import gc
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from support import cli

if __name__ == "__main__":
    # Ahead of the other imports, so that --help and a mistyped key do not wait for torch.
    import ranks
    from data import TASKS

    ranks.follow_launcher()
    command_line_config = cli.read_command_line(sys.argv[1:], "train.py", TASKS)

from config import Config
from evaluate import evaluate
from harness import startup
from harness.log import Log
from harness.metrics import Record, read_lines, summarize_step
from harness.startup import Run
from reward import Grader
from support.rows import Row
from update import annotate, assign_advantages, update


def loop(run: Run, config: Config) -> None:
    actor, learner, clock = run.actor, run.learner, run.actor.clock
    with Log(run.folder, config, run.start) as log, actor.signals.caught():
        if config.eval.every and run.start == 0:
            log.baseline(evaluate(actor, run.folder, step=0))

        for step in range(run.start + 1, config.steps + 1):
            clock.reset()
            with run.saving_if_interrupted(step - 1):
                drawn, groups = actor.collect(step)  # sample, grade, keep the groups to learn from

            with clock("update"):
                actor.sampler.sleep()
                annotate(learner, groups, config)  # reference log-probs and values, if needed
                groups = assign_advantages(groups, learner.kl_coef, config, step)
                learned = update(learner, groups, drawn, config, step)
                actor.sampler.sync_weights(learner.policy)

            metrics = summarize_step(drawn, clock.read(), config) | learned
            if is_due(step, config.eval.every, config.steps):
                metrics |= evaluate(actor, run.folder, step)
            log.step(step, metrics, drawn)
            if is_due(step, config.save.every, config.steps):
                run.save(step)

        log.plot()
        run.save_final()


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
        if not startup.is_finished(job, folder):
            loop(startup.prepare(job, device, folder), job)
        return Result(folder, read_lines(folder / "metrics.jsonl"))


if __name__ == "__main__":
    gc.freeze()  # or each full collection walks all that the imports have made
    with cli.plain_errors():
        train(command_line_config)
