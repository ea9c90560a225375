"""R1-Zero-style reinforcement learning from the grader's reward alone.

    torchrun train.py                                # a tiny model, on a CPU, in minutes
    torchrun train.py smollm2                        # a pretrained one
    torchrun --nproc-per-node=8 train.py countdown algo/dapo model.path=NAME_OR_FOLDER
    python train.py --help

One loop serves GRPO, PPO and their kin. Each file in configs/algo/ says how it departs from its
paper.
"""

import sys

import cli

if __name__ == "__main__":
    # Ahead of the other imports, so that --help and a mistyped key do not wait for torch.
    command_line_config = cli.read_command_line(sys.argv[1:])

import checkpoint
import startup
from advantage import assign_advantages
from config import Config
from evaluate import evaluate
from metrics import Log, summarize, summarize_sampling, summarize_time
from passes import annotate
from update import update


def train(config: Config) -> None:
    with startup.ranks_joined(config) as device:
        if not startup.is_finished(config):
            loop(startup.prepare(config, device), config)


def loop(run: startup.Run, config: Config) -> None:
    actor, learner, clock = run.actor, run.learner, run.actor.clock
    with Log(run.folder, config, run.start) as log:
        if config.eval.every and run.start == 0:
            log.baseline(evaluate(actor, actor.data.held_out, run.folder, step=0))

        for step in range(run.start + 1, config.steps + 1):
            clock.reset()
            drawn, groups = actor.collect(step)  # sample and grade; keep the groups to learn from
            with clock("update"):
                annotate(learner, groups, config)  # reference log-probs and values, if needed
                groups = assign_advantages(groups, learner.kl_coef, config, step)
                learned = update(learner, groups, drawn, config, step)
                actor.sampler.load(learner.policy)

            metrics = summarize(drawn) | summarize_sampling(drawn, config) | learned
            metrics |= summarize_time(drawn, clock.read())
            if is_due(step, config.eval.every, config.steps):
                metrics |= evaluate(actor, actor.data.held_out, run.folder, step)
            log.step(step, metrics, drawn)
            if is_due(step, config.save.every, config.steps):
                checkpoint.save(run.folder, step, learner, config.save.keep)

        log.plot()
        checkpoint.save_final(run.folder, config.steps, learner.policy, actor.sampler.tokenizer)


def is_due(step: int, every: int, last_step: int) -> bool:
    return every > 0 and (step % every == 0 or step == last_step)


if __name__ == "__main__":
    with cli.plain_errors():
        train(command_line_config)
