"""Everything before the first step, with the quick checks first and each choice explained."""

import io
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.backends.cuda import cudnn_sdp_enabled, enable_cudnn_sdp

import attention
import data
import distributed
import environment
import lora
import reward
import tasks
from config import (
    IN_MEMORY,
    PASSED,
    Config,
    RolloutConfig,
    TeacherConfig,
    UserError,
    check_ranks,
    require,
)
from episodes import Actor
from grading import conventions, sandbox
from grading.reward_model import RewardModel
from harness import checkpoint, fast_paths, lag, loading, log, memory, preflight, records, tiny
from harness.fast_paths import choose_sampler
from harness.loading import Source, load_learner
from model import Policy
from parallel.link import Link
from reading import calls, readers
from reading.rows import Row
from reward import Grader
from rollout import Sampler
from support import cli, worker
from support.console import quoted, say
from update import Learner


@contextmanager
def configured(given: Config | Sequence[str], grader: Grader | None, rows: Any) -> Iterator[Config]:
    """`train`'s arguments. The config names a grader or rows, so no run goes on without them."""
    config = cli.checked_config(given, tasks.TASKS)
    try:
        if grader is not None:
            require(callable(grader), f"grader must be a function of (reply, row), not {grader!r}")
            is_free = (config.reward.function or IN_MEMORY).startswith(IN_MEMORY)
            require(is_free, "give a grader or reward.function, not both")
            require(not config.reward.terms, "give a grader or reward.terms, not both")
            name = getattr(grader, "__name__", grader if type(grader) is partial else type(grader))
            config.reward.function = re.sub(r" at 0x\w+|\n", "", f"{IN_MEMORY}:{name!s:.300}")
            PASSED[config.reward.function] = grader
        if rows is not None:
            is_free = all(source.startswith(IN_MEMORY) for source in config.data.train)
            require(is_free, "give rows or data.train, not both")
            source, PASSED[source] = readers.read_memory(rows)
            config.data.train = [source]
        yield config
    finally:
        PASSED.clear()
        forget_own_code()


def forget_own_code() -> None:
    reward.forget_graders()
    worker.dismiss(environment.TOOL_WORKER)


@contextmanager
def session(config: Config, prefix: str = "") -> Iterator[tuple[torch.device, Path]]:
    """Join the other ranks, and claim the folder. `prefix` is for the name of a new one."""
    device, reason = distributed.choose_device(config.model.device)
    is_sharded = config.parallel.splits_weights
    require(not is_sharded or device.type != "mps", "parallel.shard=full does not work on MPS")
    if device.type == "cpu" and is_sharded:
        memory.return_freed_memory()
    ranks, apart = distributed.launched_ranks(), config.parallel.sampler_ranks
    check_ranks(config, ranks, distributed.ranks_on_this_node())
    with distributed.process_group(device, is_sharded, apart), ExitStack() as afterwards:
        if config.parallel.offload and device.type != "cpu" and torch.get_num_threads() == 1:
            afterwards.callback(torch.set_num_threads, 1)  # torchrun's, too few for Adam
            torch.set_num_threads(max(1, (os.cpu_count() or 1) // distributed.ranks_on_this_node()))
        if not distributed.is_sampler_rank():
            say(f"device     {device.type} ({reason}), {torch.get_num_threads()} thread(s) a rank")
            if ranks > 1:
                split = f": {ranks - apart} train and {apart} sample" if apart else ""
                say(f"ranks      {ranks}, over {distributed.choose_backend(device)}{split}")
        afterwards.enter_context(cuda_settings())
        if transformers.logging.is_progress_bar_enabled():
            afterwards.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        claim = checkpoint.claimed(config.out, prefix)
        if Link.current:
            claim = lag.shared_folder(Link.current, claim)
        with claim as folder, memory.explained_shortage():
            yield device, folder


@contextmanager
def cuda_settings() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = cudnn_sdp_enabled(), matmul.allow_bf16_reduced_precision_reduction
    enable_cudnn_sdp(False)  # it plans anew for each shape, and ours all differ
    # cuBLAS would else round partial sums, differently for each size of batch.
    matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        enable_cudnn_sdp(before[0])
        matmul.allow_bf16_reduced_precision_reduction = before[1]


@distributed.main_only
def is_finished(config: Config, folder: Path) -> bool:
    """Check the folder against the config, and say whether its run has nothing left to do."""
    checkpoint.check_folder(config, folder)
    final = records.read_marker(folder / "final").get("step", 0)
    newest = max(records.complete_steps(folder), default=0)
    reached = max(final, newest)
    require(reached <= config.steps, f"steps is {config.steps}, but {folder} is at step {reached}")
    if final == config.steps:
        before = cli.load_config([str(folder / "config.yaml")]).data
        require(
            cli.is_same_setting("data.train", before.train, config.data.train)
            and cli.is_same_setting("data.eval", before.eval, config.data.eval),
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


def prepare(config: Config, device: torch.device, folder: Path) -> tuple[Actor, Learner, int]:
    """With the steps already done. Nothing is written until the input has proved good."""
    if not (config.data.train or tasks.task_named(config.data.task).generate):
        raise UserError(f"data.task={config.data.task} has no generator: set data.train to a file")
    require(
        config.teacher.path or config.algo.advantage != "none",
        "algo/distill learns from a teacher: set teacher.path to a hub name or a folder",
    )
    cli.check_model_path("teacher.path", config.teacher.path)
    log.check_trackers(config)
    dtype, is_tiny = choose_precision(config, device), config.model.path is None
    source = Source.of(config, "model.path", config.model.path or str(folder / "init"))
    tokenizer = tiny.tokenizer_for(config) if is_tiny else loading.load_tokenizer(source)
    dataset = load_data(config, tokenizer, evaluating=config.eval.every > 0)
    preflight.check_transfer(config.data, dataset)
    preflight.check_ungraded(config, dataset)
    if start := checkpoint.newest_intact(folder, dataset.fingerprints):
        preflight.compare_held_out(folder, dataset)
    first_row = dataset.training_row(step=1, index=0)
    show_prompt(config, tokenizer, first_row)
    if config.algo.is_supervised:
        preflight.check_own_replies(config, tokenizer, dataset)
    link = Link.current
    reward_model = None if link else loading.load_reward_model(config, device, dtype)
    if is_tiny:
        task = tiny.TASKS[config.tiny.format]
        lacks_tools = config.rollout.tools and config.tiny.format != "calculator"
        if dataset.tasks != {task} or "prompt" in first_row or lacks_tools:
            say(f"warning: the tiny model knows only its own {task} prompt. Set model.path")
        create_tiny(config, folder)

    if config.parallel.tensor > 1:
        loading.check_tensor_plans(config, source)
    rows = first_rows(config, dataset)
    longest = max(len(ids) for _, ids in map(prompt_builder(config, tokenizer), rows))
    make_actor, rollout = choose_actor(config, tokenizer, rows + dataset.held_out)
    rollout = planned(config, rollout, memory.describe(config, source, longest, device, dtype))
    if link:  # the sampler ranks load their networks while the trainers load theirs
        link.tell((source, dtype, longest))
    stored = dtype if config.lora.rank else torch.float32
    policy = loading.load_policy(source, device, dtype, stored, config.parallel.splits_weights)
    models = {} if is_tiny else {"model.path": loading.fingerprint(policy.lm, tokenizer)}
    choose_attention(config, policy)
    if config.optim.lr >= 5e-4 and policy.lm.num_parameters() > 5e7 and not config.lora.rank:
        say("warning: this optim.lr suits the tiny model. Start from a recipe such as custom")
    learner = load_learner(config, source, policy)
    if config.teacher.path:
        learner.teacher, models["teacher.path"] = loading.load_teacher(config, policy, tokenizer)
    if link:
        actor: Actor = lag.RemoteActor.over(link, tokenizer, dataset, config)
    else:
        sampler = announced_sampler(config, rollout, policy, tokenizer)
        actor = make_actor(sampler, reward_model, dataset, config)
        actor = lag.LaggedActor.around(actor, policy) if config.rollout.lag else actor
    models |= link.answers()[0] if link else fingerprint_of(reward_model)
    if start:
        check = distributed.main_only(checkpoint.check_fingerprints)
        check(folder, start, models, "from another model")
        lag.unpack(actor, checkpoint.restore(folder, start, learner))
    dataset.fingerprints |= models
    actor.sampler.sync_weights(policy)
    distributed.main_only(checkpoint.write_config)(config, folder / "config.yaml")
    machine = {
        "device": device.type,
        "ranks": distributed.world_size() + config.parallel.sampler_ranks,
    }
    if device.type == "cuda":
        machine["device"] = torch.cuda.get_device_name(device)
    distributed.main_only(records.record_provenance)(folder, start, config, **machine)
    say(f"folder     {folder}" + (f" (resuming after step {start})" if start else ""))
    return actor, learner, start


def sample_for_trainers(config: Config, device: torch.device, link: Link) -> None:
    """A sampler rank's whole run. It starts once the trainers have found the input good."""
    if (plan := link.hear()) is None:  # the run was finished
        return
    source, dtype, longest = plan
    config = replace(config, reward=replace(config.reward, check=False))  # they have done that
    with redirect_stdout(io.StringIO()):  # the trainers have said all this
        tokenizer = loading.load_tokenizer(source)
        dataset = load_data(config, tokenizer, evaluating=config.eval.every > 0)
        rows = first_rows(config, dataset) + dataset.held_out
        make_actor, rollout = choose_actor(config, tokenizer, rows)
    reward_model = loading.load_reward_model(config, device, dtype)
    rollout = planned(config, rollout, memory.describe(config, source, longest, device, dtype))
    policy = loading.load_policy(source, device, dtype, stored=dtype)
    fast_paths.choose_attention(policy, config.model.attention)
    sampler = announced_sampler(config, rollout, policy, tokenizer)
    if config.lora.rank:
        lora.add_adapters(policy, config.lora, seed=0)
    actor = make_actor(sampler, reward_model, dataset, config)
    with actor.signals.caught():
        link.answer(lambda _: fingerprint_of(reward_model))
        lag.serve(link, actor, policy)


def planned(config: Config, rollout: RolloutConfig, job: memory.Job) -> RolloutConfig:
    """Say what memory the job needs, and leave vLLM no more than the rest."""
    memory.report(config, job)
    return replace(rollout, vllm_memory=memory.vllm_share(config, job))


def first_rows(config: Config, dataset: data.Data) -> list[Row]:
    return [dataset.training_row(1, index) for index in range(config.rollout.prompts)]


def fingerprint_of(judge: RewardModel | None) -> dict[str, str]:
    return {"reward.model": loading.fingerprint(judge.model, judge.tokenizer)} if judge else {}


def prepare_evaluation(config: Config, device: torch.device) -> Actor:
    dtype = choose_precision(config, device)
    saved = checkpoint.Saved.at(str(config.model.path))
    path = saved.base if saved else str(config.model.path)
    compile: Any = "on" if config.model.compile == "on" else "off"  # it seldom pays in one pass
    evaluated = replace(config.model, path=path, compile=compile)
    config = replace(config, model=evaluated, teacher=TeacherConfig())
    source = Source.of(config, "model.path", path)
    tokenizer = loading.load_tokenizer(source)
    dataset = data.Data(config, None, [], set(), set(), {})
    if config.eval.problem is None:
        if config.data.eval:  # the training files need not be here
            config = replace(config, data=replace(config.data, train=[]))
        dataset = load_data(config, tokenizer, evaluating=True)
        show_prompt(config, tokenizer, dataset.held_out[0])
    make_actor, rollout = choose_actor(config, tokenizer, dataset.held_out or [{"task": "custom"}])
    policy = loading.load_policy(source, device, dtype, stored=dtype)
    choose_attention(config, policy)
    sampler = announced_sampler(config, rollout, policy, tokenizer)
    if saved:
        saved.load_into(policy, tokenizer)
        say(f"weights    {saved.folder}")
    sampler.sync_weights(policy)
    return make_actor(sampler, loading.load_reward_model(config, device, dtype), dataset, config)


def choose_actor(
    config: Config, tokenizer: Any, rows: list[Row]
) -> tuple[Callable[..., Actor], RolloutConfig]:
    """With the settings for its sampler."""
    rollout = config.rollout
    if not rollout.has_turns:
        return Actor, rollout
    markup, how = environment.Markup(config, tokenizer), f"answered by {rollout.env}"
    if rollout.env:
        kind = environment.load("rollout.env", rollout.env)
        require(hasattr(kind, "step"), f"rollout.env: {rollout.env} is no class with a step(text)")
    elif any(map(markup.is_tagged, rows)):
        how = f"with {', '.join(rollout.tools)}, called as <tool_call>name: input</tool_call>"
        rollout = replace(rollout, stop=[*rollout.stop, calls.CLOSE_CALL])
    else:
        how = f"with {', '.join(rollout.tools)}, called in the chat template's format"
    if "python" in rollout.tools:
        sandbox.check(config.reward, "the python tool")
    say(f"turns      up to {rollout.max_turns}, {how}")
    return partial(environment.TurnActor, markup=markup), rollout


def prompt_builder(config: Config, tokenizer: Any) -> Callable[[Row], tuple[str, list[int]]]:
    if config.rollout.tools:
        return environment.Markup(config, tokenizer).build_prompt
    return partial(data.build_prompt, config.data, tokenizer)


def length_check(config: Config, tokenizer: Any) -> data.Fits:
    limit = prompt_limit(config, tokenizer)
    if not config.rollout.tools:
        return data.length_check(config.data, tokenizer, limit)
    build = prompt_builder(config, tokenizer)
    described = 2 * len(build({"task": "custom", "question": "a"})[1])  # ample, in either format
    is_short = data.length_check(config.data, tokenizer, limit - described)
    return lambda row: is_short(row) or len(build(row)[1]) <= limit


def choose_precision(config: Config, device: torch.device) -> torch.dtype:
    dtype, reason = distributed.choose_dtype(config.model.dtype, device)
    say(f"compute    {str(dtype).removeprefix('torch.')} ({reason})")
    if config.model.attention == "flash":  # known before any weights are loaded
        problem = fast_paths.problem_on_any_rank(attention.check_varlen_can_run, device, dtype)
        require(problem is None, f"model.attention=flash cannot be used: {problem}")
    return dtype


def choose_attention(config: Config, policy: Policy) -> None:
    lm = policy.lm
    say(f"model      {lm.name_or_path} ({lm.num_parameters() / 1e6:.3g}M parameters)")
    if hasattr(lm.config, "vision_config"):
        say("           a vision-language model, of which only the text part is used")
    say(f"attention  {fast_paths.choose_attention(policy, config.model.attention)}")
    if policy.head is None:
        say("logits     not in chunks: this model's last layers cannot be run apart from it")


def announced_sampler(
    config: Config, rollout: RolloutConfig, policy: Policy, tokenizer: Any
) -> Sampler:
    budget = config.optim.micro_batch_tokens
    sampler, choice = choose_sampler(policy, tokenizer, rollout, budget, config.model.compile)
    say(f"sampler    {choice}")
    return sampler


def load_data(config: Config, tokenizer: Any, evaluating: bool) -> data.Data:
    functions = config.reward.functions
    if config.own_code:  # before a long read, and as it is on disk now
        forget_own_code()
        for spec in functions:
            reward.load_function(spec)
    dataset = data.load_rows(config, length_check(config, tokenizer), say, evaluating)
    if config.algo.is_supervised:
        length = context_lengths(config, tokenizer)["model"]
        preflight.keep_own_replies(config, tokenizer, dataset, length or sys.maxsize)
    source = "" if dataset.training is None else f"{len(dataset.training):,} rows to train on, "
    names = ", ".join(sorted(dataset.tasks))
    say(f"task       {names}: {source}{len(dataset.held_out):,} held out")
    if dataset.sources:
        counts = (f"{count:,} of {name}" for name, count in Counter(dataset.sources).items())
        say(f"           {', '.join(counts)}")
    if functions:
        say(f"grader     {', '.join(config.reward.terms or functions)}")
    for spec in functions:
        if conventions.convention_of(function := reward.load_function(spec)) == "trl":
            rows = [*itertools.chain(*dataset.samples.values()), *dataset.held_out[:1]] or [{}]
            forms = {conventions.form_for(function, r, config.reward.completions) for r in rows}
            say(f"           {spec} gets {' and '.join(sorted(forms))} (reward.completions)")
            if config.rollout.tools and conventions.reads_first_turn(function):
                say(f"warning: {spec} reads a first message, and a reply's answer is in its last")
    if config.grades_by_task:
        tasks.check_graders(dataset.tasks, config.reward)
        if config.reward.check:
            preflight.check_rewards(config, dataset)
    return dataset


def context_lengths(config: Config, tokenizer: Any) -> dict[str, int | None]:
    """Of each network that reads the policy's ids, and so must have its vocabulary."""
    path = config.model.path
    lengths = {"model": tiny.CONTEXT_LENGTH if path is None else None}
    if path is not None:
        lengths["model"] = loading.context_length(Source.of(config, "model.path", path))
    if (critic := config.critic.path) is not None:
        source = Source.of(config, "critic.path", critic)
        theirs = loading.load_tokenizer(source).get_vocab()
        require(
            tokenizer.get_vocab().items() <= theirs.items(),
            f"critic.path: the critic reads the policy's ids, but {critic} has another vocabulary",
        )
        lengths["critic"] = loading.context_length(source)
    if (teacher := config.teacher.path) is not None:
        source = Source.of(config, "teacher.path", teacher)
        ours, theirs = tokenizer.get_vocab(), loading.load_tokenizer(source).get_vocab()
        differing = sorted({token for token, _ in ours.items() ^ theirs.items()})
        require(
            not differing,
            f"teacher.path: the teacher scores the policy's ids, but {teacher} has another "
            f"vocabulary: {len(differing):,} token(s) differ, such as {differing[:3]}",
        )
        lengths["teacher"] = loading.context_length(source)
    return lengths


def prompt_limit(config: Config, tokenizer: Any) -> int:
    """The most tokens that a prompt may have, so that every network can read it and its reply."""
    reply, lengths = config.rollout.max_tokens, context_lengths(config, tokenizer)
    needed = 1  # a file's rows are skipped one by one, but generated ones must all fit
    if not config.data.train and (longest := tasks.task_named(config.data.task).longest):
        needed = len(prompt_builder(config, tokenizer)(longest(config.data))[1])
    limits = [config.data.max_prompt_tokens or sys.maxsize]
    for name, length in lengths.items():
        limits.append(length - reply if length else sys.maxsize)
        require(
            needed <= limits[-1],
            f"a prompt of {needed} tokens and rollout.max_tokens={reply} do not fit in the "
            f"{name}'s {length} positions",
        )
    return min(limits)


@distributed.main_only
def create_tiny(config: Config, folder: Path) -> None:
    if not (folder / "init").is_dir():
        checkpoint.write_config(config, folder / "config.yaml")  # from here on, it holds a run
        say(f"warm-up    a new tiny model, {config.tiny.warmup_steps} steps on the format alone")
        with records.replacing(folder / "init") as unfinished:
            tiny.create(config, unfinished)


def show_prompt(config: Config, tokenizer: Any, row: Row) -> list[int]:
    preflight.check_template_args(config.data, tokenizer, row)
    _, ids = prompt_builder(config, tokenizer)(row)
    template = "with" if data.uses_chat_template(config.data, tokenizer, row) else "without"
    say(f"\nThe first prompt as the model sees it ({len(ids)} tokens, {template} a chat template):")
    say(quoted(tokenizer.decode(ids, clean_up_tokenization_spaces=False)) + "\n")
    return ids
