"""Everything before the first step, with the quick checks first and each choice explained."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import checkpoint
import cli
import cpu
import data
import distributed
import fast_paths
import grading
import memory
import networks
import pretrained
import prompts
import puzzles
import run_folder
import tiny
import trackers
from config import Config, require
from console import quoted, say
from episodes import Actor
from pretrained import Source
from rollout import ModelSampler
from rows import Row
from run import Run
from validation import check_ranks


@contextmanager
def session(config: Config, prefix: str = "") -> Iterator[tuple[torch.device, Path]]:
    """Join the other ranks, and claim the folder. `prefix` is for the name of a new one."""
    device, reason = distributed.choose_device(config.model.device)
    if device.type == "cpu" and config.parallel.shard == "full":
        cpu.return_freed_memory()
    elif device.type == "cpu":
        cpu.keep_freed_memory()
    with distributed.process_group(device, even_alone=config.parallel.shard == "full"):
        say(f"device     {device.type} ({reason}), {torch.get_num_threads()} thread(s) a rank")
        if distributed.world_size() > 1:
            say(f"ranks      {distributed.world_size()}, over {distributed.choose_backend(device)}")
        check_ranks(config, distributed.world_size())
        with run_folder.claimed(config.out, prefix) as folder, memory.explained_shortage():
            yield device, folder


@distributed.main_only
def is_finished(config: Config, folder: Path) -> bool:
    """Check the folder against the config, and say whether its run has nothing left to do."""
    run_folder.check(config, folder)
    final = checkpoint.read_marker(folder / "final").get("step", 0)
    newest = max(checkpoint.complete_steps(folder), default=0)
    reached = max(final, newest)
    require(reached <= config.steps, f"steps is {config.steps}, but {folder} is at step {reached}")
    if final == config.steps:
        before = cli.load_config([str(folder / "config.yaml")]).data
        require(
            (before.train, before.eval) == (config.data.train, config.data.eval),
            f"{folder} holds a finished run on other files (data.train was {before.train}, "
            f"data.eval {before.eval}). Choose another out",
        )
        say(f"The run in {folder} is finished, at step {final}. Raise steps to go on.")
        return True
    require(
        newest or not final,
        f"{folder} ended at step {final} without a checkpoint. To train its model further, set "
        f"model.path={folder / 'final'} and another out",
    )
    return False


def prepare(config: Config, device: torch.device, folder: Path) -> Run:
    """Load or build what a run needs. Nothing is written until the input has proved good."""
    require(
        config.data.train or config.data.has_generator,
        f"data.task={config.data.task} has no generator: set data.train to a file",
    )
    trackers.check_installed(config)
    hardware = device, choose_precision(config, device)
    is_tiny = config.model.path is None
    source = Source.of(config, "model.path", config.model.path or str(folder / "init"))
    tokenizer = tiny.build_tokenizer(config.data) if is_tiny else pretrained.load_tokenizer(source)
    dataset = load_data(config, tokenizer, evaluating=config.eval.every > 0)
    start = checkpoint.newest_intact(folder, dataset.fingerprints)
    first_row = dataset.training_row(step=1, index=0)
    show_prompt(config, tokenizer, first_row)
    reward_model = networks.load_reward_model(config, hardware)
    if is_tiny:
        if dataset.tasks != {"countdown"} or "prompt" in first_row:
            say("warning: the tiny model knows only its own countdown prompt. Set model.path")
        create_tiny(config, folder)

    policy = networks.load_policy(config, source, hardware)
    if config.optim.lr >= 5e-4 and policy.lm.num_parameters() > 5e7 and not config.lora.rank:
        say("warning: this optim.lr suits the tiny model. Start from a recipe such as custom")
    sampler = networks.load_sampler(config, policy, tokenizer)
    if isinstance(sampler, ModelSampler) and config.parallel.shard == "full":
        sampler.use_own_copy()
    learner = networks.load_learner(config, source, policy)
    say(f"memory     {memory.estimate(learner, config, not isinstance(sampler, ModelSampler))}")
    if start:
        checkpoint.load(folder, start, learner)
    sampler.load(policy)
    run_folder.record(config, folder / "config.yaml")
    say(f"folder     {folder}" + (f" (resuming after step {start})" if start else ""))
    return Run(config, folder, start, learner, Actor(sampler, reward_model, dataset, config))


def prepare_evaluation(config: Config, device: torch.device) -> Actor:
    hardware = device, choose_precision(config, device)
    source = Source.of(config, "model.path", str(config.model.path))
    tokenizer = pretrained.load_tokenizer(source)
    dataset = data.Data(config, None, [], set(), set(), {})
    if config.eval.problem is None:
        require(
            config.data.train or config.data.eval or config.data.has_generator,
            f"data.task={config.data.task} has no generator: set data.eval to a file",
        )
        if config.data.eval:  # the training files need not be here
            config = replace(config, data=replace(config.data, train=[]))
        dataset = load_data(config, tokenizer, evaluating=True)
        show_prompt(config, tokenizer, dataset.held_out[0])
    policy = networks.load_policy(config, source, hardware)
    sampler = networks.load_sampler(config, policy, tokenizer)
    sampler.load(policy)
    return Actor(sampler, networks.load_reward_model(config, hardware), dataset, config)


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
    lengths = {"model": tiny.CONTEXT_LENGTH if path is None else None}
    if path is not None:
        lengths["model"] = pretrained.context_length(Source.of(config, "model.path", path))
    if (critic := config.critic.path) is not None:
        source = Source.of(config, "critic.path", critic)
        theirs = pretrained.load_tokenizer(source).get_vocab()
        require(
            tokenizer.get_vocab().items() <= theirs.items(),
            f"critic.path: the critic reads the policy's ids, but {critic} has another vocabulary",
        )
        lengths["critic"] = pretrained.context_length(source)
    needed = 1  # a file's rows are skipped one by one, but generated ones must all fit
    if not config.data.train and config.data.has_generator:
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


def create_tiny(config: Config, folder: Path) -> None:
    @distributed.main_only
    def create() -> None:
        say(f"warm-up    a new tiny model, {config.tiny.warmup_steps} steps on the format alone")
        with run_folder.replacing(folder / "init") as partial:
            tiny.create(config, partial)

    if not distributed.main_only((folder / "init").is_dir)():
        run_folder.record(config, folder / "config.yaml")  # from here on, the folder holds a run
        create()


def show_prompt(config: Config, tokenizer: Any, row: Row) -> list[int]:
    _, ids = prompts.build_prompt(config.data, tokenizer, row)
    template = "with" if prompts.uses_chat_template(config.data, tokenizer, row) else "without"
    say(f"\nThe first prompt as the model sees it ({len(ids)} tokens, {template} a chat template):")
    say(quoted(tokenizer.decode(ids, clean_up_tokenization_spaces=False)) + "\n")
    return ids
