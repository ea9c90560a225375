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
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from support import cli

if __name__ == "__main__":
    # Ahead of the other imports, so that --help and a mistyped key do not wait for torch.
    import ranks
    from harness.identity import with_moved_inputs
    from tasks import TASKS

    ranks.follow_launcher()
    command_line_config = cli.read_command_line(sys.argv[1:], "train.py", TASKS, with_moved_inputs)

import curriculum
from config import Config
from episodes import Acting
from evaluate import evaluate
from harness import lag, startup
from harness.checkpoint import Checkpoints
from harness.log import Log
from harness.metrics import sample_records, summarize_step
from harness.records import Record, read_lines
from reading.rows import Row
from reward import Grader
from update import Learner, annotate, assign_advantages, update


class Result(NamedTuple):
    folder: Path
    metrics: list[Record]  # the lines of metrics.jsonl


def train(
    config: Config | Sequence[str], grader: Grader | None = None, rows: Iterable[Row] | None = None
) -> Result:
    """Run or resume a job, given as a Config or as command-line words: ["tiny", "steps=2"].

    `grader(reply, row)` stands for reward.function. `rows`, dicts or a data set, are data.train.
    """
    job, passed = startup.configured(config, grader, rows)
    with startup.session(job, grader) as session:
        if session.link and session.link.is_sampler:
            startup.sample_for_trainers(job, session, session.link, passed)
        elif not startup.is_finished(job, session.folder, passed):
            inputs = startup.load_inputs(job, session, passed, for_training=True)
            learner = startup.load_learner(inputs)
            actor = startup.load_actor(inputs, learner.policy)
            run_steps(inputs, learner, actor, startup.resume(inputs, learner, actor))
        return Result(session.folder, read_lines(session.folder / "metrics.jsonl"))


def run_steps(
    inputs: startup.Inputs, learner: Learner, actor: Acting, checkpoints: Checkpoints
) -> None:
    config, session, start = inputs.config, inputs.session, inputs.start

    def evaluate_if_due(step: int) -> None:
        if is_due(step, config.eval.every, config.steps) and not log.has_evaluation():
            with checkpoints.saved_if_stopped(step):
                scores = evaluate(inputs, actor, learner.policy, step)
            checkpoints.keep_if_best(step, scores)
            log.add_evaluation(step, scores)

    with session.stops.caught(), Log(session.folder, config, start) as log:
        evaluate_if_due(start)
        for step in range(start + 1, config.steps + 1):
            session.clock.reset()
            with checkpoints.saved_if_stopped(step - 1):
                drawn, kept = actor.collect(step, learner.state)  # sample, grade, keep

            with session.clock("update"):
                actor.sleep()
                groups = annotate(learner, kept, config)  # other networks' log-probs and values
                groups = assign_advantages(groups, learner.kl_coef, config, step)
                learned = update(learner, groups, drawn, config, step)
            actor.sync_weights(learner.policy)

            metrics = summarize_step(drawn, session.clock, config) | learned
            if config.rollout.lag:
                metrics |= lag.staleness(metrics["logprob_gap"], drawn, config.rollout.lag, step)
            if config.data.curriculum:
                metrics |= curriculum.update(learner.state, drawn, inputs.dataset)
            with checkpoints.saved_if_stopped(step):
                log.step(step, metrics, sample_records(drawn, groups, config), drawn)
            checkpoints.check_can_save()
            if is_due(step, config.save.every, config.steps):
                checkpoints.save(step)
            evaluate_if_due(step)

        log.plot()
        actor.sleep()
        checkpoints.save_final(inputs.tokenizer)


def is_due(step: int, every: int, last_step: int) -> bool:
    return every > 0 and (step % every == 0 or step == last_step)


if __name__ == "__main__":
    gc.freeze()  # or each full collection walks all that the imports have made
    with cli.plain_errors(), ranks.ended_soon_on_failure():
        train(command_line_config)
