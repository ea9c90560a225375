"""Everything before the first step, with the quick checks first and each choice explained."""

import copy
import gc
import io
import os
import pickle
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.backends.cuda import cudnn_sdp_enabled, enable_cudnn_sdp

import attention
import data
import distributed
import environment
import lora
import tasks
import update
import vllm_sampler
from config import (
    IN_MEMORY,
    MODEL_TERM,
    Config,
    RolloutConfig,
    TeacherConfig,
    check_ranks,
    require,
)
from episodes import Acting, Actor
from grading import functions, sandbox
from harness import (
    checkpoint,
    contents,
    fast_paths,
    identity,
    idle,
    lag,
    loading,
    log,
    memory,
    pieces,
    preflight,
    records,
    tiny,
)
from harness.checkpoint import Checkpoints, Saved
from harness.fast_paths import choose_sampler
from harness.loading import Source
from model import Network, Policy
from parallel.link import Link
from parallel.stopping import Stops
from reading import calls, readers
from reading.chat import Chat, Posed
from reading.rows import Row, source_of
from reward import Grader, Graders
from support import cli, worker
from support.console import Clock, quoted, say
from update import Learner


class Passed(NamedTuple):
    """What `train` was given in place of files."""

    grader: Grader | None = None
    rows: list[readers.Record] | None = None


class Session(NamedTuple):
    """This rank's place in a job."""

    device: torch.device
    folder: Path
    link: Link | None  # only with sampler ranks
    clock: Clock
    stops: Stops


@dataclass(frozen=True)
class Inputs:
    """All that a job reads before its networks."""

    config: Config
    session: Session
    dtype: torch.dtype
    source: Source  # of the policy
    chat: Chat
    dataset: data.Data
    graders: Graders
    rollout: RolloutConfig  # the sampler's settings, which tools and free memory may change
    start: int = 0  # the steps that are done already
    marks: identity.Marks = field(default_factory=dict)  # of what the files and models hold
    sized: tuple[str, ...] = ()  # the settings that were unset, and are chosen by the free memory

    @property
    def tokenizer(self) -> Any:
        return self.chat.tokenizer


def configured(
    given: Config | Sequence[str], grader: Grader | None, rows: Any
) -> tuple[Config, Passed]:
    """`train`'s arguments. The config names a grader or rows, so no run goes on without them."""
    if isinstance(given, list | tuple):
        given = identity.with_moved_inputs([str(word) for word in given])
    config, read = cli.checked_config(given, tasks.TASKS), None
    if grader is not None:
        kind = type(grader).__name__
        require(callable(grader), f"grader must be a function of (reply, row), not a {kind}")
        is_free = (config.reward.function or IN_MEMORY).startswith(IN_MEMORY)
        require(is_free, "give a grader or reward.function, not both")
        require(not config.reward.terms, "give a grader or reward.terms, not both")
        digest, name = contents.of_grader(grader), contents.name_of(grader)
        config.reward.function = f"{IN_MEMORY}:{digest}:{name}"  # its arguments may be secret
    if rows is not None:
        is_free = all(source.startswith(IN_MEMORY) for source in config.data.train)
        require(is_free, "give rows or data.train, not both")
        source, read = readers.read_memory(rows)
        config.data.train = [source]
    return config, Passed(grader, read)


def forget_own_code() -> None:
    """So that the next run reads the user's files as they are on disk then."""
    functions.forget_files()
    worker.dismiss(environment.TOOL_WORKER)


@contextmanager
def session(config: Config, grader: Grader | None = None, prefix: str = "") -> Iterator[Session]:
    """Join the other ranks, and claim the folder. `prefix` is for the name of a new one."""
    device, reason = distributed.choose_device(config.model.device)
    is_sharded = config.parallel.splits_weights
    require(not is_sharded or device.type != "mps", "parallel.shard=full does not work on MPS")
    if device.type == "cpu" and is_sharded:
        memory.return_freed_memory()
    if device.type != "cpu":
        gc.collect()  # the networks of an earlier run in this process may still hold the device
    ranks, apart = distributed.launched_ranks(), config.parallel.sampler_ranks
    check_ranks(config, ranks, distributed.ranks_on_this_node())
    clock = Clock(awaited(config))
    stops = Stops(clock)
    with (
        memory.explained_shortage(),
        stops.failures_raised(),
        distributed.process_group(device, is_sharded, apart) as link,
        ExitStack() as afterwards,
    ):
        stops.link = link
        afterwards.callback(vllm_sampler.shut_down)
        forget_own_code()
        afterwards.callback(forget_own_code)
        if grader is not None:
            digest = str(config.reward.function).split(":")[1]
            afterwards.callback(contents.note_after_run, grader, digest)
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
        if link:
            claim = lag.shared_folder(link, claim)
        with claim as folder:
            yield Session(device, folder, link, clock, stops)


def awaited(config: Config) -> dict[str, str]:
    """What each phase of a step waits for."""
    rollout, graders = config.rollout, [*config.reward.functions, config.reward.model]
    actors = [f"the environment {rollout.env}"] if rollout.env else []
    actors += [f"the tools {rollout.tools}"] if rollout.tools else []
    return {
        "sample": "the sampler",
        "act": " and ".join(actors),
        "grade": " ".join(["the grader", *filter(None, graders)]),
        "update": "the update",
        "trainer_wait": "the sampler ranks",
        "sampler_busy": "a training pass",
        "send_weights": "the weights to be sent",
    }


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
def is_finished(config: Config, folder: Path, passed: Passed) -> bool:
    """Check the folder against the config, and say whether it holds this very job's result."""
    identity.check_settings(config, folder)
    final = records.read_marker(folder / "final").get("step", 0)
    newest = max(records.complete_steps(folder), default=0)
    reached = max(final, newest)
    require(reached <= config.steps, f"steps is {config.steps}, but {folder} is at step {reached}")
    if final < config.steps:
        require(
            newest or not final,
            f"{folder} ended at step {final} without a checkpoint. To train its model further, "
            f"set model.path={folder / 'final'} and another out",
        )
        return False
    config = cli.with_values(config, identity.known_moves(config, folder))
    identity.check_settings(config, folder, is_finished=True)
    marks = identity.marks_of(config, sorted(cli.PATH_KEYS), folder)
    identity.check_contents(config, folder, marks, passed.grader, is_finished=True)
    if problem := checkpoint.damage_of_model(folder / "final"):
        notice = f"{folder / 'final'} is damaged: {problem}"
        require(newest, f"{notice}, and there is no checkpoint to make it from")
        say(f"warning: {notice}. It is made again")
        return False
    say(f"The run in {folder} is finished, at step {final}. Raise steps to go on.")
    now = records.code_hashes(config, marks) | {"step": final}
    tell_of_changes([*records.read_lines(folder / records.PROVENANCE), now])
    return True


def tell_of_changes(starts: list[records.Record]) -> None:
    for step, code in records.code_changes(starts):
        say(f"warning: {code} changed after step {step} of this run")


# --- The three parts, for training, sampler ranks and evaluation alike ----------------------------
def load_inputs(config: Config, session: Session, passed: Passed, for_training: bool) -> Inputs:
    """Nothing is written until all of it has proved good."""
    device, link = session.device, session.link
    if for_training:
        preflight.check_settings(config)
        log.check_trackers(config)
        begun = distributed.main_only(identity.as_begun)(config, session.folder)
        config = cli.with_values(config, begun)
    dtype = choose_precision(config, device)
    source = Source.of(config, "model.path", config.model.path or str(session.folder / "init"))
    tokenizer = loading.load_tokenizer(source) if config.model.path else tiny.tokenizer_for(config)
    chat = environment.chat_for(config, tokenizer)
    graders = functions.load_graders(config, passed.grader)  # before a long read
    if for_training or config.eval.problem is None:
        dataset = load_data(config, chat, passed, is_trained_on=for_training or bool(link))
    else:
        dataset = data.Data(config, None, [], set(), set())
    if config.reward.functions and dataset.tasks:
        say(f"grader     {', '.join(config.reward.terms or config.reward.functions)}")
        trial = preflight.trial_for_graders(config, chat, dataset)
        graders = functions.load_graders(config, passed.grader, trial)
    if for_training:
        check_training(config, chat, dataset)
    if for_training and config.reward.check and config.algo.uses_rewards and not config.rollout.env:
        idle.check(config, chat, dataset, graders, session.folder)

    rows = first_rows(config, dataset) if for_training or link else []
    rollout = choose_turns(config, chat, rows + dataset.held_out)
    if config.reward.model:
        role = "as the term `model`" if config.reward.terms else "accuracy is still the grader's"
        say(f"reward     {config.reward.model}; {role}")
    if config.reward.model and (link is None or link.is_sampler):
        judge = Source.of(config, "reward.model", config.reward.model)
        graders.terms[MODEL_TERM] = loading.load_reward_model(judge, device, dtype).grade
    inputs = Inputs(config, session, dtype, source, chat, dataset, graders, rollout)
    return with_memory_plan(in_its_folder(inputs, passed)) if for_training else inputs


def load_learner(inputs: Inputs) -> Learner:
    config, source, dtype = inputs.config, inputs.source, inputs.dtype
    if inputs.session.link:  # the sampler ranks load their networks while the trainers load theirs
        inputs.session.link.tell((config, dtype))
    stored = dtype if config.lora.rank else torch.float32
    in_shares = config.parallel.splits_weights
    policy = loading.load_policy(source, inputs.session.device, dtype, stored, in_shares)
    choose_attention(config, policy)
    if config.optim.lr >= 5e-4 and policy.lm.num_parameters() > 5e7 and not config.lora.rank:
        say("warning: this optim.lr suits the tiny model. Start from a recipe such as custom")
    if config.teacher.path:
        loading.add_teachers_ends(config, policy, inputs.tokenizer)
    loading.prepare_for_training(policy, config)
    if config.parallel.pipeline > 1:
        counts = " + ".join(str(len(span)) for span in policy.split.stage.spans)
        say(f"stages     {counts} layers")
    reference = critic = teacher = None
    if config.algo.advantage == "gae":
        critic = loading.load_critic_for(config, source, policy)
    if config.algo.kl_coef:
        reference = loading.load_reference(config, source, policy)
    if config.teacher.path:
        teacher = loading.load_teacher(config, policy)
    for network in filter(None, [policy, critic, teacher]):
        limit_budget(inputs, network)
    return update.make_learner(policy, reference, critic, teacher, config)


def load_actor(inputs: Inputs, policy: Policy) -> Acting:
    """For the loop. Its sampler has no weights until `sync_weights`."""
    config, session = inputs.config, inputs.session
    if session.link:
        remote = pieces.Remote if config.rollout.partial else lag.Remote
        return remote(session.link, config, session.clock, session.stops)
    actor = local_actor(inputs, policy)
    if config.rollout.partial:
        return pieces.Lagged(actor, policy)
    return lag.Lagged(actor, policy) if config.rollout.lag else actor


def local_actor(inputs: Inputs, policy: Policy) -> Actor:
    config, session = inputs.config, inputs.session
    sampler, choice = choose_sampler(
        policy,
        inputs.tokenizer,
        inputs.rollout,
        config.optim.micro_batch_tokens,
        config.model.compile,
    )
    say(f"sampler    {choice}")
    graders = inputs.graders, inputs.chat
    return Actor(config, inputs.dataset, sampler, *graders, session.clock, session.stops)


def resume(inputs: Inputs, learner: Learner, actor: Acting) -> Checkpoints:
    """Restore the newest checkpoint, if there is one, and record what makes the next steps."""
    config, start = inputs.config, inputs.start
    device, folder, link = inputs.session.device, inputs.session.folder, inputs.session.link
    everyone = distributed.gather([inputs.marks]) + (link.answers() if link else [])
    identity.check_ranks(everyone, config)
    checkpoints = Checkpoints(folder, config, learner, actor, inputs.marks)
    if start:
        checkpoints.restore(start, inputs.dataset)
    else:
        log.keep_attempt(folder)
    actor.sync_weights(learner.policy)
    as_given = cli.with_values(config, dict.fromkeys(inputs.sized))  # the next GPU may differ
    distributed.main_only(checkpoint.write_config)(as_given, folder / "config.yaml")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    line = records.code_hashes(config, inputs.marks) | {"device": name, "ranks": len(everyone)}
    tell_of_changes(distributed.main_only(records.record_provenance)(folder, start, line))
    say(f"folder     {folder}" + (f" (resuming after step {start})" if start else ""))
    return checkpoints


def sample_for_trainers(config: Config, session: Session, link: Link, passed: Passed) -> None:
    """A sampler rank's whole run. It starts once the trainers have found the input good."""
    told = link.hear()
    if told is None:  # the run was finished
        return
    trainers, dtype = told
    # Perhaps by the run's folder.
    chosen = [*cli.MODEL_KEYS, *identity.reading_as_begun(config, trainers)]
    config = cli.with_values(config, {key: cli.value_of(trainers, key) for key in chosen})
    config.model.dtype = "bf16" if dtype == torch.bfloat16 else "fp32"
    config.reward.check, config.eval.problem = False, None
    with redirect_stdout(io.StringIO()):  # the trainers have said all this
        inputs = load_inputs(config, session, passed, for_training=False)
    inputs = with_memory_plan(inputs)
    policy = loading.load_policy(inputs.source, session.device, dtype, stored=dtype)
    fast_paths.choose_attention(policy, config.model.attention)
    if config.lora.rank:
        lora.add_adapters(policy, config.lora, seed=0)
    if config.teacher.path:
        loading.add_teachers_ends(config, policy, inputs.tokenizer)
    actor = local_actor(inputs, policy)
    read = cli.PATH_KEYS - {"critic.path", "teacher.path"}
    marks = identity.marks_of(config, read, session.folder)
    with session.stops.caught():
        link.answer(lambda _: marks)
        lag.serve(link, actor, policy)


def inputs_to_evaluate(config: Config, session: Session, saved: Saved | None) -> Inputs:
    config = copy.deepcopy(config)
    config.teacher, config.eval.every = TeacherConfig(), 1
    if saved:
        config.model.path = saved.base
    if config.model.compile == "auto":  # it seldom pays in one pass over the problems
        config.model.compile = "off"
    if config.eval.problem is not None:  # nothing is graded
        config.reward = replace(config.reward, function=None, terms=[], weights=[], sources=[])
    if config.data.eval:  # the training files need not be here
        config.data.train = []
    inputs = load_inputs(config, session, Passed(), for_training=False)
    if config.eval.problem is None:
        show_prompt(config, inputs.chat, inputs.dataset.held_out[0])
    return inputs


def actor_to_evaluate(inputs: Inputs, saved: Saved | None) -> Actor:
    device, dtype = inputs.session.device, inputs.dtype
    policy = loading.load_policy(inputs.source, device, dtype, stored=dtype)
    choose_attention(inputs.config, policy)
    if saved:
        saved.load_into(policy)
        say(f"weights    {saved.folder}")
    actor = local_actor(inputs, policy)
    actor.sync_weights(policy)
    return actor


# --- Their steps ----------------------------------------------------------------------------------
def in_its_folder(inputs: Inputs, passed: Passed) -> Inputs:
    """Hold the inputs to those of the run in the folder, and find the step to resume after."""
    config, folder = inputs.config, inputs.session.folder
    marks = identity.marks_of(config, sorted(cli.PATH_KEYS), folder)
    distributed.main_only(identity.check_contents)(config, folder, marks, passed.grader)
    start = checkpoint.newest_intact(folder)
    if start:
        preflight.compare_held_out(folder, inputs.dataset)
    if config.model.path is None:
        create_tiny(config, folder)
        marks |= identity.marks_of(config, ["model.path"], folder)
    if config.parallel.splits_layers:
        loading.check_plans(config, inputs.source)
    return replace(inputs, start=start, marks=marks)


def check_training(config: Config, chat: Chat, dataset: data.Data) -> None:
    """Hold the rows to the objective."""
    preflight.check_transfer(config.data, dataset)
    preflight.check_ungraded(config, dataset)
    first_row = dataset.training_row(step=1, index=0)
    show_prompt(config, chat, first_row, step=1)
    if config.algo.is_supervised:
        preflight.check_own_replies(config, chat, dataset)
    if config.model.path is None:
        task = tiny.TASKS[config.tiny.format]
        lacks_tools = chat.tools and config.tiny.format != "calculator"
        if dataset.tasks != {task} or "prompt" in first_row or lacks_tools:
            say(f"warning: the tiny model knows only its own {task} prompt. Set model.path")


def with_memory_plan(inputs: Inputs) -> Inputs:
    """Size what is unset, say what memory the job needs, and leave vLLM no more than the rest."""
    config, rows = inputs.config, first_rows(inputs.config, inputs.dataset)
    asked = [data.posed(config.data, row) for row in rows]
    asked[0] = first_posed(config, inputs.chat, rows[0], step=1)
    longest = max(len(inputs.chat.prompt(posed)[1]) for posed in asked)
    job = memory.describe(config, inputs.source, longest, inputs.session.device, inputs.dtype)
    job = job._replace(held_out=len(inputs.dataset.held_out) if config.eval.every else 0)
    if sizes := memory.choose_sizes(config, job):
        config = cli.with_values(config, sizes)
        shown = " ".join(f"{key}={size}" for key, size in sizes.items())
        say(f"sizes      {shown} (by the free memory)")
    memory.report(config, job)
    batch, share = config.rollout.max_batch, memory.vllm_share(config, job)
    rollout = replace(inputs.rollout, max_batch=batch, vllm_memory=share)
    return replace(inputs, config=config, rollout=rollout, sized=tuple(sizes))


def limit_budget(inputs: Inputs, network: Network) -> None:
    """Take back a large token budget if the network's passes are not as the forecast has them."""
    if "optim.micro_batch_tokens" not in inputs.sized:
        return
    optim, usual = inputs.config.optim, distributed.token_budget(None, network.device)
    has_whole_logits = isinstance(network, Policy) and network.head is None
    is_foreseen = network.kernel in attention.FLASH_KERNELS and not has_whole_logits
    if not is_foreseen and (optim.micro_batch_tokens or 0) > usual:
        optim.micro_batch_tokens = usual
        reason = "more needs flash attention, and logits in chunks"
        say(f"sizes      optim.micro_batch_tokens={usual} after all: {reason}")


def first_rows(config: Config, dataset: data.Data) -> list[Row]:
    return [dataset.training_row(1, index) for index in range(config.rollout.prompts)]


def choose_turns(config: Config, chat: Chat, rows: list[Row]) -> RolloutConfig:
    """The settings for the sampler."""
    rollout = config.rollout
    if not rollout.has_turns:
        return rollout
    asked = [data.posed(config.data, row) for row in rows or [{"task": "custom"}]]
    how = [f"in the environment {rollout.env}"] if rollout.env else []
    if chat.tools:
        how.append(f"with {', '.join(tool['function']['name'] for tool in chat.tools)}")
        if any(map(chat.is_tagged, asked)):
            how.append("called as <tool_call>name: input</tool_call>")
            rollout = replace(rollout, stop=[*rollout.stop, calls.CLOSE_CALL])
        else:
            how.append("called in the chat template's format")
    if "python" in rollout.tools:
        sandbox.check(config.reward, "the python tool")
    say(f"turns      up to {rollout.max_turns}, {', '.join(how)}")
    return rollout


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


def load_data(config: Config, chat: Chat, passed: Passed, is_trained_on: bool = True) -> data.Data:
    lengths = context_lengths(config, chat.tokenizer)
    limit = prompt_limit(config, chat, lengths)
    dataset = data.load_rows(
        config, lambda row: chat.fits(data.posed(config.data, row), limit), say, passed.rows
    )
    switch = check_long_rope(config, chat, rows_in_use(config, dataset, is_trained_on))
    chat.prompt_limit = min(limit, switch - config.rollout.max_tokens)
    if config.algo.is_supervised:
        preflight.keep_own_replies(chat, dataset, min(lengths["model"] or sys.maxsize, switch))
    source = "" if dataset.training is None else f"{len(dataset.training):,} rows to train on, "
    names = ", ".join(sorted(dataset.tasks))
    say(f"task       {names}: {source}{len(dataset.held_out):,} held out")
    files = config.data.eval or config.data.train
    if data.has_sources(config):
        counts = Counter(map(source_of, dataset.held_out))
        names = ", ".join(f"{counts[name]:,} of {name}" for name in data.short_names(files))
        say(f"           {names}")
    preflight.check_sources(config, dataset, is_trained_on)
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
    critic, teacher = config.critic.path, config.teacher.path
    if critic is not None:
        source = Source.of(config, "critic.path", critic)
        theirs = loading.load_tokenizer(source).get_vocab()
        require(
            tokenizer.get_vocab().items() <= theirs.items(),
            f"critic.path: the critic reads the policy's ids, but {critic} has another vocabulary",
        )
        lengths["critic"] = loading.context_length(source)
    if teacher is not None:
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


def prompt_limit(config: Config, chat: Chat, lengths: dict[str, int | None]) -> int:
    """The most tokens that a prompt may have, so that every network can read it and its reply."""
    reply = config.rollout.max_tokens
    needed = 1  # a file's rows are skipped one by one, but generated ones must all fit
    longest = None if config.data.train else tasks.task_named(config.data.task).longest
    if longest:
        needed = len(data.build_prompt(chat, longest(config.data))[1])
    limits = [config.data.max_prompt_tokens or sys.maxsize]
    for name, length in lengths.items():
        limits.append(length - reply if length else sys.maxsize)
        require(
            needed <= limits[-1],
            f"a prompt of {needed} tokens and rollout.max_tokens={reply} do not fit in the "
            f"{name}'s {length} positions",
        )
    return min(limits)


def rows_in_use(config: Config, dataset: data.Data, is_trained_on: bool) -> Iterator[Row]:
    """Of generated ones, the longest that there can be and the first step's."""
    if config.eval.every:
        yield from dataset.held_out
    if is_trained_on and dataset.training:
        yield from map(pickle.loads, dataset.training)
    elif is_trained_on and (longest := tasks.task_named(config.data.task).longest):
        yield longest(config.data)
        yield from first_rows(config, dataset)


def check_long_rope(config: Config, chat: Chat, rows: Iterable[Row]) -> int:
    """Refuse texts on both sides of any network's switch. Returns the next one above the texts.

    A pass takes its frequencies from its longest text, and cached keys keep those that they got.
    """
    switches: dict[int, str] = {}  # each with the setting that names its network
    for key in "critic.path", "teacher.path", "model.path":
        if path := cli.value_of(config, key):
            shape = loading.from_pretrained(transformers.AutoConfig, Source.of(config, key, path))
            switches |= dict.fromkeys(attention.rope_switches(shape), key)
    if not switches:
        return sys.maxsize
    reply = config.rollout.max_tokens
    prompts = []  # their lengths, or 0 where `fits` has saved counting
    for row in rows:
        posed = data.posed(config.data, row)
        prompts.append(0 if chat.fits(posed, min(switches) - reply) else len(chat.prompt(posed)[1]))
    for switch, key in sorted(switches.items()):
        notice = f"{key} has LongRoPE, whose rotary frequencies change past {switch} tokens"
        if max(prompts) + reply <= switch:
            say(f"length     {switch} tokens at most: {notice}")
            return switch
        advised = min(max(prompts), max(switch - reply, switch // 2))
        require(
            min(prompts) > switch,
            f"{notice}, and prompts of up to {max(prompts)} tokens with rollout.max_tokens={reply} "
            "can lie on both sides of that, where log-probs would be wrong. Set "
            f"data.max_prompt_tokens={advised} rollout.max_tokens={switch - advised}",
        )
        require(
            key != "model.path" or not fast_paths.wants_vllm(config.rollout),
            f"{notice}, and vLLM is held below that. Set rollout.backend=shared",
        )
    return sys.maxsize


@distributed.main_only
def create_tiny(config: Config, folder: Path) -> None:
    if not (folder / "init").is_dir():
        checkpoint.write_config(config, folder / "config.yaml")  # from here on, it holds a run
        say(f"warm-up    a new tiny model, {config.tiny.warmup_steps} steps on the format alone")
        with records.replacing(folder / "init") as unfinished:
            tiny.create(config, unfinished)


def first_posed(config: Config, chat: Chat, row: Row, step: int) -> Posed:
    """With what an environment adds to it. Evaluation is step 0."""
    if step and config.algo.is_supervised:
        return data.posed(config.data, row)
    return environment.begin_group(config, chat, row, step, index=0)[0]


def show_prompt(config: Config, chat: Chat, row: Row, step: int = 0) -> None:
    posed, is_taught = first_posed(config, chat, row, step), step and config.algo.is_supervised
    preflight.check_template_args(chat, posed)
    ids = data.build_lesson(chat, row).prompt_ids if is_taught else chat.prompt(posed)[1]
    template = "with" if chat.is_templated(posed) else "without"
    say(f"\nThe first prompt as the model sees it ({len(ids)} tokens, {template} a chat template):")
    say(quoted(chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False)) + "\n")
