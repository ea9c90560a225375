"""An estimate of the memory that a run will need, and a measure of what it has used.

The estimate comes from the models' shapes alone, so it is there before a weight is loaded.
In its arithmetic, a bare 4 is usually the bytes of an fp32 number.
"""

import copy
import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import distributed
import lora
import model
from attention import cache_width
from config import Config, LoraConfig, UserError
from decode import HEADROOM, STOP_CHECK
from harness import loading
from harness.fast_paths import wants_vllm
from harness.loading import Source
from layer_kinds import state_width
from parallel import pipeline, tensor_parallel
from rollout import CACHE_SHARE, DRAWING_BYTES
from support import cli, precision
from support.console import say
from support.linear import SMALLEST_PACKED
from support.logprobs import slice_width

M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
SPARE = 0.1  # the share of a GPU that is kept free for copying new weights to vLLM
BUDGETS = (1024, 2048, 4096, 8192, 16384)  # for an unset optim.micro_batch_tokens on a GPU
STAGE_BUDGETS = BUDGETS[:3]  # the fewer passes a pipeline makes, the longer its stages wait
BATCHES = (256, 512, 1024)  # and for an unset rollout.max_batch
USABLE = 0.9  # of a GPU's free memory, after NCCL's buffers and the allocator's waste
PASS_SLACK = 1.25  # activations may take this many times their forecast
DRAWING_SHARE = 0.1  # the most of a sampler's memory that goes to drawing tokens
ADVICE = (
    "For activations, lower optim.micro_batch_tokens or set model.recompute=true. "
    "For the cache, lower rollout.max_batch, rollout.max_tokens or rollout.vllm_memory. For "
    "weights and Adam's state, set parallel.shard=full, parallel.offload=true or lora.rank=32"
)


class Shape(NamedTuple):
    """The sizes of one network, as counts of numbers rather than bytes."""

    parameters: int
    matrices: int  # the parameters that bf16 compute rounds
    adapters: int  # the parameters that LoRA adds
    adapted_experts: int  # those of them that are for fused experts
    layers: int
    width: int
    inner: int  # the MLP's width, or the summed width of the experts that one token uses
    vocabulary: int
    cache: int  # one token's keys and values, in all layers
    state: int  # one text's states, in all recurrent layers
    scanned: int  # the width of the values in a layer of the gated delta rule, if it has any
    in_layers: int  # the parameters inside the layers, so not embeddings or the output layer
    splittable: int  # the parameters that parallel.tensor splits among ranks
    tensors: tuple[int, ...]  # the parameters in each
    by_layer: tuple[int, ...]  # the parameters that go with each, into a stage of parallel.pipeline


Weights = list[tuple[float, Shape]]  # for each network, the bytes of its weights and its shape


class Job(NamedTuple):
    """What memory depends on, besides the settings."""

    policy: Shape
    critic: Shape | None
    teacher: Shape | None
    prompt: int  # tokens in the first step's longest prompt
    device: torch.device
    dtype: torch.dtype
    ranks: int
    ranks_a_node: int
    room: float  # bytes that a rank has left on its device
    host_room: float  # bytes that it has left in host memory
    only_samples: bool  # it is one of parallel.sampler_ranks
    reads_whole: bool  # the weights are to be split, but their files cannot be read in parts
    held_out: int = 0  # the problems of an evaluation


class Forecast(NamedTuple):
    """The bytes that one rank needs."""

    parts: dict[str, float]  # the items that are printed, by name
    held: float  # on the device from step to step
    peak: float  # on the device
    update: float  # on the device during the update, but for its passes
    host: float  # in host memory; 0 if the device is the CPU, since `peak` then counts it


def shape_of(lm: Any, kept: Any, adapted: LoraConfig) -> Shape:
    """`kept` is the part of `lm` that the run keeps: all of it, or for a critic its body.

    Most sizes are read off the layers, because each family's config names them differently.
    """
    text, layers = lm.config.get_text_config(), model.layers_of(lm)
    linear = [module for module in kept.modules() if type(module) in precision.LINEAR]
    widths = [max(m.weight.shape) for m in linear if m is not lm.get_output_embeddings()]
    adapters = adapted_experts = 0
    if adapted.rank:
        trial = copy.deepcopy(kept)
        with torch.device("meta"):
            lora.inject(trial, lora.settings_for(trial, adapted))
        for layer in lora.adapted_layers(trial).values():
            size = sum(p.numel() for p in [*layer.lora_A.parameters(), *layer.lora_B.parameters()])
            adapters += size
            adapted_experts += size if hasattr(layer, "num_experts") else 0

    by_layer = pipeline.weights_by_layer(kept, layers, lm.get_input_embeddings())
    active_experts = getattr(text, "num_experts_per_tok", 0) or 0
    expert_width = getattr(text, "moe_intermediate_size", 0) or 0
    return Shape(
        parameters=sum(parameter.numel() for parameter in kept.parameters()),
        matrices=sum(parameter.numel() for parameter in precision.matrices(kept)),
        adapters=adapters,
        adapted_experts=adapted_experts,
        layers=len(layers),
        width=lm.get_input_embeddings().weight.shape[1],
        inner=max([*widths, active_experts * expert_width]),
        vocabulary=text.vocab_size,
        cache=cache_width(lm),
        state=state_width(lm),
        scanned=max(getattr(module, "value_dim", 0) for module in kept.modules()),
        in_layers=sum(p.numel() for layer in layers for p in layer.parameters()),
        splittable=sum(tensor_parallel.planned_size(lm, layer) for layer in layers),
        tensors=tuple(parameter.numel() for parameter in kept.parameters()),
        by_layer=tuple(map(pipeline.size_of, by_layer)),
    )


def describe(
    config: Config, source: Source, prompt: int, device: torch.device, dtype: torch.dtype
) -> Job:
    lm = loading.without_weights(source)
    critic = teacher = None
    if config.algo.advantage == "gae":
        critic_lm = lm
        if config.critic.path:
            critic_source = Source.of(config, "critic.path", config.critic.path)
            critic_lm = loading.without_weights(critic_source, loading.kind_of(critic_source))
        critic = shape_of(critic_lm, critic_lm.base_model, config.lora)
    if config.teacher.path:
        teacher_lm = loading.without_weights(Source.of(config, "teacher.path", config.teacher.path))
        teacher = shape_of(teacher_lm, teacher_lm, LoraConfig())
    ranks_a_node = distributed.ranks_on_this_node()
    host_room = host_bytes(ranks_a_node) - process_bytes()
    return Job(
        policy=shape_of(lm, lm, config.lora),
        critic=critic,
        teacher=teacher,
        prompt=prompt,
        device=device,
        dtype=dtype,
        ranks=distributed.world_size(),
        ranks_a_node=ranks_a_node,
        room=host_room if device.type == "cpu" else distributed.free_bytes(device),
        host_room=host_room,
        only_samples=distributed.is_sampler_rank(),
        reads_whole=config.parallel.splits_weights and not loading.can_read_rows(source),
    )


def forecast(config: Config, job: Job) -> Forecast:
    """The peak is the highest of three phases: sampling, the update, and loading."""
    if job.only_samples:
        return sampler_rank_forecast(config, job)
    config = replace(config, parallel=config.parallel.in_effect())
    parallel, on_cpu = config.parallel, job.device.type == "cpu"
    is_offloaded = parallel.offload and not on_cpu

    # Weights, gradients and Adam's state. Only one network at a time has gradients.
    trained, frozen = weight_bytes(config, job)
    my_trained = [total * share(config, job, shape) for total, shape in trained]
    my_frozen = [total * share(config, job, shape) for total, shape in frozen]
    weights = sum(my_trained) + sum(my_frozen)
    gradients = max(my_trained)
    optimizer = 2 * sum(my_trained)
    if parallel.shard == "optimizer":
        optimizer /= job.ranks
    parts = {"weights": weights, "gradients": gradients, "optimizer": optimizer}
    held = 0 if is_offloaded else weights + optimizer

    # Sampling, unless other ranks do it. Only its graphs keep their memory through the update.
    sampling, graphs = held, 0.0
    if not parallel.sampler_ranks:
        copied, graphs = sampler_copy_bytes(config, job), graph_bytes(config, job)
        parts["cache"], decoding = cache_bytes(config, job, job.room - held - copied - graphs)
        if copied:
            parts["sampler's weights"] = copied
        if graphs:
            parts["graphs"] = graphs
        sampling += copied + graphs + decoding

    # The update. One reply always runs, even if it is longer than the token budget.
    budget = distributed.token_budget(config.optim.micro_batch_tokens, job.device)
    longest = job.prompt + config.rollout.max_tokens
    tokens = min(max(budget, longest), replies_a_rank(config, job) * longest)
    a_pass = max(pass_bytes(config, job, shape, tokens) for _, shape in trained)
    update = held + graphs
    if parallel.defer_reduce:  # gradients stay unsharded until the last micro-batch
        update += max(total * in_stage(config, shape) for total, shape in trained) / parallel.tensor
    elif not is_offloaded:
        update += gradients

    # Loading. Each network is read into host memory, so the largest one counts. A split network
    # is checked on the device, where its embeddings, output layer and two layers are whole.
    largest, shape = max(trained + frozen)
    start_up, host = 0.0, largest
    if parallel.splits_weights:
        in_other_layers = shape.in_layers / shape.parameters * (1 - 2 / shape.layers)
        start_up = largest * (1 - in_other_layers)
        if not is_offloaded:
            start_up += weights
        host = largest / job.ranks
        if job.reads_whole:
            host += largest / job.ranks_a_node
    if is_offloaded:  # FSDP pins the weights and their gradients, but not Adam's state
        pinned = [pinned_bytes(config, job, *own) for own in trained + frozen]
        host = max(host, sum(pinned) + max(pinned[: len(trained)]) + optimizer)
    peak = max(sampling, update + a_pass, start_up)
    return Forecast(parts, held, peak, update, host=0 if on_cpu else host)


def sampler_rank_forecast(config: Config, job: Job) -> Forecast:
    weights = frozen_bytes(job, job.policy) + 4 * job.policy.adapters
    graphs = graph_bytes(config, job)
    of_replies, decoding = cache_bytes(config, job, job.room - weights - graphs)
    parts = {"weights": weights, "cache": of_replies} | ({"graphs": graphs} if graphs else {})
    host = 0 if job.device.type == "cpu" else weights
    return Forecast(parts, held=weights, peak=weights + graphs + decoding, update=0, host=host)


def weight_bytes(config: Config, job: Job) -> tuple[Weights, Weights]:
    """The trained weights and the frozen ones, before they are split among ranks."""
    trained: Weights = []
    frozen: Weights = []
    networks = [job.policy, job.critic] if job.critic else [job.policy]
    for shape in networks:
        trained.append((4 * (shape.adapters or shape.parameters), shape))
        if config.lora.rank:
            frozen.append((frozen_bytes(job, shape), shape))
    if config.algo.kl_coef and not config.lora.rank:  # under LoRA, the base is the reference
        frozen.append((frozen_bytes(job, job.policy), job.policy))
    if job.teacher:
        frozen.append((frozen_bytes(job, job.teacher), job.teacher))
    return trained, frozen


def holders(config: Config, job: Job) -> int:
    """The ranks among which a weight is split."""
    parallel = config.parallel
    if parallel.shard != "full":
        return parallel.tensor
    ranks = job.ranks // parallel.pipeline
    return min(job.ranks_a_node, ranks) if parallel.within_node else ranks


def in_stage(config: Config, shape: Shape) -> float:
    """The fraction of a network's weights that its largest stage has."""
    if config.parallel.pipeline == 1:
        return 1
    stages = pipeline.even_stages(shape.by_layer, config.parallel.pipeline)
    return max(sum(shape.by_layer[layer] for layer in stage) for stage in stages) / shape.parameters


def share(config: Config, job: Job, shape: Shape) -> float:
    """The fraction of a network's weights that one rank holds."""
    # What parallel.tensor cannot split of a layer is repeated on each of its ranks.
    repeated = (shape.in_layers - shape.splittable) * (config.parallel.tensor - 1)
    return in_stage(config, shape) * (1 + repeated / shape.parameters) / holders(config, job)


def pinned_bytes(config: Config, job: Job, total: float, shape: Shape) -> float:
    """A rank's share of `total`. Each tensor is pinned by itself, and takes a power of two."""
    pieces = [math.ceil(size / holders(config, job)) for size in shape.tensors]
    rounded = [2 ** (size - 1).bit_length() for size in pieces]
    return total * share(config, job, shape) * sum(rounded) / sum(pieces)


def frozen_bytes(job: Job, shape: Shape) -> float:
    """A frozen network keeps its matrices in the precision of compute, and the rest in fp32."""
    return job.dtype.itemsize * shape.matrices + 4 * (shape.parameters - shape.matrices)


def sampler_copy_bytes(config: Config, job: Job) -> float:
    """The sampler's own copy of the policy, or 0 if it uses the weights that are trained."""
    whole = job.dtype.itemsize * job.policy.parameters
    if config.rollout.backend == "vllm":
        return whole / config.rollout.ranks_per_engine
    return whole if converts_weights(config, job) else 0


def converts_weights(config: Config, job: Job) -> bool:
    """Whether a forward pass needs a copy of the weights: gathered from ranks, or in bf16."""
    return config.parallel.splits_weights or (job.dtype.itemsize < 4 and not config.lora.rank)


def replies_a_rank(config: Config, job: Job) -> int:
    rollout = config.rollout
    return math.ceil(rollout.prompts / job.ranks) * rollout.samples * rollout.pieces


def drawing_bytes(job: Job, replies: int) -> float:
    return replies * DRAWING_BYTES * job.policy.vocabulary


def graph_bytes(config: Config, job: Job) -> float:
    """The pool of the decoding graphs, which grows to the run's largest batch."""
    is_ours = config.rollout.backend in ("auto", "shared")
    if not (is_ours and job.device.type == "cuda" and config.rollout.is_static_on("cuda")):
        return 0
    evaluated = math.ceil(job.held_out / job.ranks) * max(config.eval.samples, 1)
    most = max(replies_a_rank(config, job), evaluated)
    return drawing_bytes(job, min(most, config.rollout.batch_limit))


def cache_bytes(config: Config, job: Job, room: float) -> tuple[float, float]:
    """The keys and values of a batch's replies; and all that decoding needs, with those in it."""
    rollout, per_token = config.rollout, job.dtype.itemsize * job.policy.cache
    batch = min(replies_a_rank(config, job), rollout.batch_limit)
    of_replies = batch * (rollout.max_tokens * per_token + 4 * job.policy.state)
    # A prompt's keys and values are recorded, and then copied for its group or for each reply.
    is_static = rollout.is_static_on(job.device.type)
    groups = math.ceil(batch / rollout.samples)
    in_slots = is_static or rollout.has_turns or rollout.partial
    copies = batch if in_slots or rollout.backend == "hf" else groups
    if rollout.partial:  # so are earlier pieces, which are half of a reply on average
        of_replies += of_replies // 2
    prompt = HEADROOM * job.prompt + STOP_CHECK if is_static else job.prompt
    total = of_replies + (groups * job.prompt + copies * prompt) * per_token
    total += 2 * groups * 4 * job.policy.state
    if job.device.type == "cuda":  # the sampler shrinks its batch to fit, down to one reply
        total = max(total / batch, min(total, CACHE_SHARE * room))
    is_packed = job.dtype == torch.float32 and job.policy.width**2 >= SMALLEST_PACKED
    if is_packed and job.device.type == "cpu":  # oneDNN copies the matrices into its own layout
        total += 4 * job.policy.matrices
    return of_replies, total


def pass_bytes(config: Config, job: Job, shape: Shape, tokens: int) -> float:
    """What one micro-batch adds, forward and backward.

    The first of n stages has 1/n of the layers, but keeps the activations of n micro-batches.
    """
    size, parallel = job.dtype.itemsize, config.parallel.in_effect()

    # The activations that one layer keeps for the backward pass.
    inside = 5 * shape.width + 2 * shape.inner  # a token's numbers within attention and the MLP
    inside += 12 * shape.scanned
    if parallel.tensor > 1:  # these are split, but linear layers also keep their inputs
        inside = 2 * shape.width + (inside + shape.inner) // parallel.tensor
    a_layer: float = tokens * (8 * shape.width + size * (2 * shape.width + inside))
    if config.lora.rank and size < 4:  # each adapter keeps a rounded copy of its input
        a_layer += tokens * size * (6 * shape.width + shape.inner)
    if shape.adapted_experts:  # their factors are laid out anew, and their results are in fp32
        a_layer += size * shape.adapted_experts / shape.layers + tokens * 4 * 3 * shape.inner

    # The backward pass itself works in about two more layers' worth.
    if config.model.recompute:  # each layer keeps only its input, and one is computed again
        activations = shape.layers * tokens * 4 * shape.width + 3 * a_layer
    else:
        activations = (shape.layers + 2) * a_layer

    activations += tokens * 4 * 30 * shape.scanned  # one layer's delta rule, in plain torch

    logits = 4 * 4 * tokens * min(slice_width(tokens, job.device), shape.vocabulary)
    # A whole fp32 gradient of the output layer, and one of the embeddings.
    gradients = 0 if config.lora.rank else 2 * 4 * shape.vocabulary * shape.width

    converted = 0.0  # parameters that are gathered from their shards, or rounded by autocast
    if converts_weights(config, job):
        converted = shape.parameters - shape.splittable * (1 - 1 / parallel.tensor)
    if parallel.splits_weights and parallel.reshard:  # only three layers are gathered at a time
        outside_layers = shape.parameters - shape.in_layers
        converted = 2 * outside_layers + 3 * (converted - outside_layers) / shape.layers
    else:
        converted *= in_stage(config, shape)
    return activations + logits + gradients + size * converted


def choose_sizes(config: Config, job: Job) -> dict[str, int]:
    """Values for the sizes that are unset: on a GPU, the largest that every rank has room for."""
    sizes: dict[str, int] = {}
    if job.device.type != "cuda":
        return sizes
    if config.rollout.max_batch is None and (job.only_samples or not config.parallel.sampler_ranks):
        sizes["rollout.max_batch"] = min(distributed.gather([largest_batch(config, job)]))
    if config.optim.micro_batch_tokens is None and not job.only_samples:
        budget = largest_budget(cli.with_values(config, sizes), job)
        sizes["optim.micro_batch_tokens"] = min(distributed.gather([budget]))
    return sizes


def largest_batch(config: Config, job: Job) -> int:
    """The cache shrinks to fit by itself, so only the memory for drawing sets a limit."""
    room, rollout = job.room - forecast(config, job).held, config.rollout
    if wants_vllm(rollout):
        room = min(room, rollout.vllm_memory * job.room)
    room -= sampler_copy_bytes(config, job)
    fitting = [size for size in BATCHES if drawing_bytes(job, size) <= DRAWING_SHARE * room]
    return max(fitting, default=BATCHES[0])


def largest_budget(config: Config, job: Job) -> int:
    """For full passes, since later steps may have longer prompts than the first."""
    room = USABLE * job.room - forecast(config, job).update

    def fits(budget: int, shape: Shape) -> bool:
        # In attention, each reply has a copy of its prompt's keys and values: most if it is short.
        copied = min(budget * config.rollout.samples, replies_a_rank(config, job) * job.prompt)
        copies = copied * job.dtype.itemsize * shape.cache
        if config.model.recompute:
            copies //= shape.layers
        return pass_bytes(config, job, shape, int(PASS_SLACK * budget)) + copies <= room

    shapes = [job.policy, job.critic or job.policy]
    budgets = BUDGETS if config.parallel.pipeline == 1 else STAGE_BUDGETS
    fitting = [budget for budget in budgets if all(fits(budget, shape) for shape in shapes)]
    return max(fitting, default=BUDGETS[0])


def report(config: Config, job: Job) -> None:
    """Say what a rank will need, and warn if that is more than it has."""
    expected = forecast(config, job)
    parts = ", ".join(f"{name} {readable(size)}" for name, size in expected.parts.items())
    place = " (the first three in host memory)" if config.parallel.offload else ""
    of_room = f", of {job.room / 1e9:.2f} GB left" if job.room < math.inf else ""
    whose = "a sampler rank" if job.only_samples else f"a rank{place}"
    say(f"memory     {parts} {whose}")
    peak = f"a peak of about {expected.peak / 1e9:.2f} GB{of_room}"
    say(f"           with prompts and activations, {peak}")

    shortages = []
    for needed, left, where in [
        (expected.peak, job.room, f"on its device ({job.device.type})"),
        (expected.host, job.host_room, "in host memory"),
    ]:
        if needed > left:
            shortages.append(f"{needed / 1e9:.2f} GB {where}, where {left / 1e9:.2f} GB is left")
    if shortages:
        needs = ", and ".join(shortages)
        say(f"warning: this run is not expected to fit: a rank needs about {needs}. {ADVICE}")


def vllm_share(config: Config, job: Job) -> float:
    """vLLM reserves its share before the critic and Adam's state exist, so leave them room."""
    if job.device.type != "cuda":
        return config.rollout.vllm_memory
    total = torch.cuda.get_device_properties(job.device).total_memory
    left = (job.room - forecast(config, job).held) / total - SPARE
    return max(0.01, min(config.rollout.vllm_memory, round(left, 2)))


@contextmanager
def explained_shortage() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if distributed.is_out_of_memory(error):
            raise UserError(f"out of memory. {ADVICE}. The cause: {str(error)[:300]}") from error
        raise


def return_freed_memory() -> None:
    """Make glibc give freed blocks of 1 MiB or more back to the system.

    Sharding gathers and frees layers all the time, and the heap would keep more than it saves.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)


def host_bytes(ranks: int) -> float:
    """One rank's share of this machine's memory, or its ulimit. Unknown on Windows."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / ranks
    return share if limit == resource.RLIM_INFINITY else min(share, limit)


def process_bytes() -> int:
    """The most host memory that this process has had."""
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_bytes() -> int | None:
    """The most that this process has had of its accelerator, or if it used none, of the host."""
    device = torch.accelerator.current_accelerator(check_available=True)
    module = torch.get_device_module(device or "cpu")
    on_device = module.max_memory_allocated() if hasattr(module, "max_memory_allocated") else 0
    return on_device or process_bytes() or None


def readable(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
