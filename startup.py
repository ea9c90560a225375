"""Everything before the first step, with the quick checks first and each choice explained."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import checkpoint
import data
import distributed
import fast_paths
import grading
import pretrained
import prompts
import puzzles
import run_folder
import tiny
from config import Config, require
from console import quoted, say
from critic import load_critic
from episodes import Actor
from learner import Learner, make_learner
from model import Policy
from reward_model import RewardModel
from rollout import Sampler
from rows import Row


@dataclass
class Run:
    folder: Path
    start: int  # the steps already done
    learner: Learner
    actor: Actor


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
    require(
        config.data.train or config.data.task not in ("math", "code"),
        f"data.task={config.data.task} has no generator: set data.train to a file",
    )
    dtype = choose_precision(config, device)
    path = config.model.path
    tokenizer = pretrained.load_tokenizer(path) if path else tiny.build_tokenizer(config.data)
    dataset = load_data(config, tokenizer, evaluating=config.eval.every > 0)
    first_row = dataset.training_row(step=1, index=0)
    show_prompt(config, tokenizer, first_row)
    reward_model = load_reward_model(config, device, dtype)

    folder = None
    if path is None:
        if dataset.tasks != {"countdown"} or "prompt" in first_row:
            say("warning: the tiny model knows only its own countdown prompt. Set model.path")
        folder = run_folder.create(config)
        path = str(create_tiny(config, folder / "init"))
    learner = load_learner(config, path, device, dtype)
    sampler = load_sampler(config, learner.policy, tokenizer)

    folder = folder or run_folder.create(config)
    start = checkpoint.resume(folder, learner)
    sampler.load(learner.policy)
    say(f"folder     {folder}" + (f" (resuming after step {start})" if start else ""))
    return Run(folder, start, learner, Actor(sampler, reward_model, dataset, config))


def prepare_evaluation(config: Config, device: torch.device) -> Actor:
    path, dtype = str(config.model.path), choose_precision(config, device)
    tokenizer = pretrained.load_tokenizer(path)
    dataset = data.Data(config, None, [], set(), set())
    if config.eval.problem is None:
        require(
            config.data.train or config.data.eval or config.data.task not in ("math", "code"),
            f"data.task={config.data.task} has no generator: set data.eval to a file",
        )
        if config.data.eval:  # the training files need not be here
            config = replace(config, data=replace(config.data, train=[]))
        dataset = load_data(config, tokenizer, evaluating=True)
        show_prompt(config, tokenizer, dataset.held_out[0])
    sampler = load_sampler(config, load_policy(config, path, device, dtype), tokenizer)
    return Actor(sampler, load_reward_model(config, device, dtype), dataset, config)


def choose_precision(config: Config, device: torch.device) -> torch.dtype:
    dtype, reason = distributed.choose_dtype(config.model.dtype, device)
    say(f"compute    {str(dtype).removeprefix('torch.')} ({reason})")
    if config.model.attention == "flash":  # known before any weights are loaded
        problem = fast_paths.problem_on_any_rank(fast_paths.check_flash_can_run, device, dtype)
        require(problem is None, f"model.attention=flash cannot be used: {problem}")
    return dtype


def load_data(config: Config, tokenizer: Any, evaluating: bool) -> data.Data:
    if config.reward.function:  # before a long read
        grading.load_function(config.reward.function)
    fits = prompts.length_check(config.data, tokenizer, prompt_limit(config, tokenizer))
    dataset = data.load(config, fits, say, evaluating)
    grading.check(dataset.tasks, config.reward)
    source = "" if dataset.training is None else f"{len(dataset.training):,} rows to train on, "
    tasks = ", ".join(sorted(dataset.tasks))
    say(f"task       {tasks}: {source}{len(dataset.held_out):,} held out")
    if config.reward.function:
        say(f"grader     {config.reward.function}")
    return dataset


def prompt_limit(config: Config, tokenizer: Any) -> int:
    """The most tokens that a prompt may have, so that the policy and the critic can read it all."""
    path, reply = config.model.path, config.rollout.max_tokens
    lengths = {"model": pretrained.context_length(path) if path else tiny.CONTEXT_LENGTH}
    if (critic := config.critic.path) is not None:
        theirs = pretrained.load_tokenizer(critic, "critic.path").get_vocab()
        require(
            tokenizer.get_vocab().items() <= theirs.items(),
            f"critic.path: the critic reads the policy's ids, but {critic} has another vocabulary",
        )
        lengths["critic"] = pretrained.context_length(critic, "critic.path")
    needed = 1  # a file's rows are skipped one by one, but generated ones must all fit
    if not config.data.train and config.data.task in (None, "countdown", "multiply"):
        needed = len(prompts.build_prompt(config.data, tokenizer, puzzles.longest(config.data))[1])
    limits = [config.data.max_prompt_tokens or sys.maxsize]
    for name, length in lengths.items():
        limits.append(length - reply if length else sys.maxsize)
        require(
            needed <= limits[-1],
            f"a prompt of {needed} tokens and rollout.max_tokens={reply} do not fit in the "
            f"{name}'s {length} positions",
        )
    return min(limits)


def load_reward_model(
    config: Config, device: torch.device, dtype: torch.dtype
) -> RewardModel | None:
    if config.reward.model is None:
        return None
    say(f"reward     {config.reward.model}; accuracy is still the grader's")
    return RewardModel(config.reward.model, device, dtype)


def load_sampler(config: Config, policy: Policy, tokenizer: Any) -> Sampler:
    sampler, choice = fast_paths.choose_sampler(policy, tokenizer, config.rollout)
    say(f"sampler    {choice}")
    return sampler


def load_policy(config: Config, path: str, device: torch.device, dtype: torch.dtype) -> Policy:
    policy = pretrained.load_policy(path, device, dtype)
    say(f"model      {path} ({policy.lm.num_parameters() / 1e6:.3g}M parameters)")
    say(f"attention  {fast_paths.choose_attention(policy, config.model.attention)}")
    return policy


def load_learner(config: Config, path: str, device: torch.device, dtype: torch.dtype) -> Learner:
    policy = load_policy(config, path, device, dtype)
    if config.optim.lr >= 5e-4 and policy.lm.num_parameters() > 5e7:
        say("warning: this optim.lr suits the tiny model. Start from a recipe such as custom")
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


def show_prompt(config: Config, tokenizer: Any, row: Row) -> list[int]:
    _, ids = prompts.build_prompt(config.data, tokenizer, row)
    template = "with" if prompts.uses_chat_template(config.data, tokenizer, row) else "without"
    say(f"\nThe first prompt as the model sees it ({len(ids)} tokens, {template} a chat template):")
    say(quoted(tokenizer.decode(ids, clean_up_tokenization_spaces=False)) + "\n")
    return ids
