"""Everything before the first step, with the quick checks first and each choice explained."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import checkpoint
import data
import distributed
import fast_paths
import pretrained
import run_folder
import tiny
from config import Config, require
from console import quoted, say
from critic import load_critic
from episodes import Actor
from learner import Learner, make_learner
from reward_model import RewardModel


@dataclass
class Run:
    folder: Path
    start: int  # the steps already done
    learner: Learner
    actor: Actor
    held_out: list[data.Row]


@contextmanager
def ranks_joined(config: Config) -> Iterator[torch.device]:
    device, reason = distributed.choose_device(config.model.device)
    with distributed.process_group(device):
        say(f"device     {device.type} ({reason}), {torch.get_num_threads()} thread(s) a rank")
        if distributed.world_size() > 1:
            say(f"ranks      {distributed.world_size()}, over {distributed.choose_backend(device)}")
        yield device


def prepare(config: Config, device: torch.device) -> Run:
    """Load or build what a run needs. Its folder is made only when the input has proved good."""
    first_row = data.training_row(config.data, config.seed, step=1, index=0)
    held_out = data.held_out_rows(config.data, config.eval.size) if config.eval.every else []
    say(f"task       {config.data.task}, evaluated on {len(held_out)} held-out puzzles")
    dtype, reason = distributed.choose_dtype(config.model.dtype, device)
    say(f"compute    {str(dtype).removeprefix('torch.')} ({reason})")
    if config.model.attention == "flash":
        problem = fast_paths.problem_on_any_rank(fast_paths.check_flash_can_run, device, dtype)
        require(problem is None, f"model.attention=flash cannot be used: {problem}")

    reward_model = None
    if config.reward.model is not None:
        reward_model = RewardModel(config.reward.model, device, dtype)
        say(f"reward     {config.reward.model}; accuracy is still the grader's")

    folder, path = None, config.model.path
    if path is None:
        check_models(config, tiny.build_tokenizer(config.data), tiny.CONTEXT_LENGTH)
        folder = run_folder.create(config)
        path = str(create_tiny(config, folder / "init"))
    tokenizer = pretrained.load_tokenizer(path)
    check_models(config, tokenizer, pretrained.context_length(path))
    learner = load_learner(config, path, device, dtype)
    sampler, choice = fast_paths.choose_sampler(learner.policy, tokenizer, config.rollout)
    say(f"sampler    {choice}")

    folder = folder or run_folder.create(config)
    start = checkpoint.resume(folder, learner)
    sampler.load(learner.policy)
    say(f"folder     {folder}" + (f" (resuming after step {start})" if start else ""))
    show_prompt(config, tokenizer, first_row)
    return Run(folder, start, learner, Actor(sampler, reward_model, config), held_out)


def load_learner(config: Config, path: str, device: torch.device, dtype: torch.dtype) -> Learner:
    policy = pretrained.load_policy(path, device, dtype)
    say(f"model      {path} ({policy.lm.num_parameters() / 1e6:.3g}M parameters)")
    say(f"attention  {fast_paths.choose_attention(policy, config.model.attention)}")
    if policy.head is None:
        say("logits     not in chunks: this model's last layers cannot be run apart from it")
    reference = critic = None
    if config.algo.kl_coef:  # from `path`, so that a resumed run is held to the same model
        reference = pretrained.load_policy(path, device, dtype).requires_grad_(False)
        reference.use(policy.kernel)
    if config.algo.advantage == "gae":
        source = config.critic.path or path
        critic = load_critic(source, device, dtype)
        require(
            critic.vocab_size >= policy.vocab_size,
            f"critic.path: {source} embeds fewer ids than the policy can sample",
        )
        say(f"critic     {source}; {fast_paths.choose_attention(critic, config.model.attention)}")
    return make_learner(policy, reference, critic, config)


@distributed.main_only
def is_finished(config: Config) -> bool:
    """Check `out` against the config, and say whether its run has nothing left to do."""
    run_folder.check(config)
    if config.out is None:
        return False
    folder = Path(config.out).expanduser()
    final = checkpoint.saved_step(folder / "final")
    newest = max(map(checkpoint.saved_step, checkpoint.complete_checkpoints(folder)), default=0)
    reached = max(final, newest)
    require(reached <= config.steps, f"steps is {config.steps}, but {folder} is at step {reached}")
    if final == config.steps:
        say(f"The run in {folder} is finished, at step {final}. Raise steps to go on.")
        return True
    require(
        final <= newest,
        f"{folder} ended at step {final} without a checkpoint. To train its model further, set "
        f"model.path={folder / 'final'} and another out",
    )
    return False


@distributed.main_only
def create_tiny(config: Config, target: Path) -> Path:
    if not target.is_dir():
        say(f"warm-up    a new tiny model, {config.tiny.warmup_steps} steps on the format alone")
        with run_folder.replacing(target) as folder:
            tiny.create(config, folder)
    return target


def check_models(config: Config, tokenizer: Any, context_length: int | None) -> None:
    """What can be checked of the policy and the critic before their weights are loaded."""
    limits = {"model": context_length}
    if (path := config.critic.path) is not None:
        theirs = pretrained.load_tokenizer(path, "critic.path").get_vocab()
        require(
            tokenizer.get_vocab().items() <= theirs.items(),
            f"critic.path: the critic reads the policy's ids, but {path} has another vocabulary",
        )
        limits["critic"] = pretrained.context_length(path, "critic.path")
    numbers = [config.data.max_number] * max(config.data.numbers)
    longest = {"nums": numbers, "target": config.data.max_target}
    _, ids = data.build_prompt(config.data, tokenizer, longest)
    for name, limit in limits.items():
        require(
            limit is None or len(ids) + config.rollout.max_tokens <= limit,
            f"a prompt of {len(ids)} tokens and rollout.max_tokens={config.rollout.max_tokens} "
            f"do not fit in the {name}'s {limit} positions",
        )


def show_prompt(config: Config, tokenizer: Any, row: data.Row) -> None:
    _, ids = data.build_prompt(config.data, tokenizer, row)
    template = "with" if data.uses_chat_template(config.data, tokenizer) else "without"
    say(f"\nThe first prompt as the model sees it ({len(ids)} tokens, {template} a chat template):")
    say(quoted(tokenizer.decode(ids, clean_up_tokenization_spaces=False)) + "\n")
