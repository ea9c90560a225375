"""R1-Zero-style reinforcement learning: GRPO on countdown, from the grader's reward alone.

    torchrun train.py                                # a tiny model, on a CPU, in minutes
    torchrun train.py smollm2                        # a pretrained one
    torchrun --nproc-per-node=8 train.py countdown model.path=NAME_OR_FOLDER
    python train.py --help

Unlike the GRPO paper, there is no KL term unless algo.kl_coef is set.
"""

import sys

import cli

if __name__ == "__main__":
    # Ahead of the other imports, so that --help and a mistyped key do not wait for torch.
    command_line_config = cli.read_command_line(sys.argv[1:])

import time

import checkpoint
import episodes
import startup
from config import Config
from evaluate import evaluate
from metrics import Log, summarize
from update import update


def train(config: Config) -> None:
    with startup.ranks_joined(config) as device:
        if not startup.is_finished(config):
            loop(startup.prepare(config, device), config)


def loop(run: startup.Run, config: Config) -> None:
    policy, optimizer, sampler = run.policy, run.optimizer, run.sampler
    with Log(run.folder, config, run.start) as log:
        if config.eval.every and run.start == 0:
            log.baseline(evaluate(sampler, run.held_out, config, run.folder, step=0))

        for step in range(run.start + 1, config.steps + 1):
            began = time.perf_counter()
            groups = episodes.collect(sampler, config, step)  # this rank's, sampled and graded
            sampled = time.perf_counter()

            episodes.assign_advantages(groups, config, step)
            learned = update(policy, run.reference, optimizer, groups, config)
            sampler.load(policy)

            metrics = summarize(groups) | learned
            metrics["time/rollout"] = sampled - began
            metrics["time/step"] = time.perf_counter() - began
            if is_due(step, config.eval.every, config.steps):
                metrics |= evaluate(sampler, run.held_out, config, run.folder, step)
            log.step(step, metrics, groups)
            if is_due(step, config.save.every, config.steps):
                checkpoint.save(run.folder, step, policy, optimizer, config.save.keep)

        log.plot()
        checkpoint.save_final(run.folder, config.steps, policy, sampler.tokenizer)


def is_due(step: int, every: int, last_step: int) -> bool:
    return every > 0 and (step % every == 0 or step == last_step)


if __name__ == "__main__":
    with cli.plain_errors():
        train(command_line_config)
