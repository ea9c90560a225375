"""The memory that a run will need, and what to change when there is too little.

The forecast comes from the models' shapes alone, so it is there before a weight is loaded, and
other settings can be tried on it.
"""

import copy
import ctypes
import itertools
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import distributed
import model
from attention import cache_width
from config import Config, UserError
from harness import loading
from harness.loading import Source
from parallel import tensor_parallel
from rollout import CACHE_SHARE
from support import precision
from support.console import say
from support.linear import SMALLEST_PACKED
from support.logprobs import slice_width

M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
SPARE = 0.1  # of a GPU, left to neither vLLM nor training: weights pass through it
ADVICE = (
    "out of memory. For activations, lower optim.micro_batch_tokens or set model.recompute=true. "
    "For the cache, lower rollout.max_batch, rollout.max_tokens or rollout.vllm_memory. For "
    "weights and Adam's state, set parallel.shard=full, parallel.offload=true or lora.rank=32"
)
OFFLOAD = {"parallel.shard": "full", "parallel.offload": True}
# Ways to need less. Those of a later line cost less time, and are used up first.
SAVINGS: list[list[dict[str, Any]]] = [
    [
        {"parallel.shard": "optimizer"},
        {"parallel.shard": "full"},
        OFFLOAD | {"parallel.defer_reduce": True},
        OFFLOAD,
    ],
    [{"parallel.reshard": True, "parallel.defer_reduce": False}],
    [{"optim.micro_batch_tokens": tokens} for tokens in (2048, 1024, 256)],
    [{"model.recompute": True}],
    [{"rollout.max_batch": replies} for replies in (128, 64, 32, 16, 4, 1)],
]


class Shape(NamedTuple):
    """Of one network, in numbers and not bytes."""

    parameters: int
    matrices: int  # the parameters that bf16 compute rounds
    adapters: int  # for each unit of lora.rank
    adapted_experts: int  # the parameters of fused experts that LoRA would change
    layers: int
    width: int
    inner: int  # the MLP's width, or that of the experts which a token meets
    vocabulary: int
    cache: int  # for each token
    in_layers: int  # parameters
    planned: int  # those of them that parallel.tensor splits


class Job(NamedTuple):
    """What memory depends on, besides the settings."""

    policy: Shape
    critic: Shape | None
    prompt: int  # tokens in the first step's longest
    device: torch.device
    dtype: torch.dtype
    ranks: int
    ranks_a_node: int
    room: float  # bytes that a rank has left on its device
    host_room: float  # and in host memory
    teacher: Shape | None = None
    only_samples: bool = False  # as one of parallel.sampler_ranks
    reads_whole: bool = False  # even if it is to keep only a share


class Forecast(NamedTuple):
    """Bytes of one rank."""

    parts: dict[str, float]
    held: float  # on the device from step to step
    peak: float  # on the device
    host: float  # what a GPU's rank needs of host memory

    def fits(self, job: Job) -> bool:
        return self.peak <= job.room and self.host <= job.host_room


def shape_of(lm: Any, kept: Any, targets: list[str]) -> Shape:
    """`kept` is the model, or its body. Sizes are read off the layers: configs differ too much."""
    text, layers = lm.config.get_text_config(), model.layers_of(lm)
    linear = {
        name: module.weight.shape
        for name, module in kept.named_modules()
        if type(module) in precision.LINEAR and module is not lm.get_output_embeddings()
    }
    chosen = tuple(f".{target}" for target in targets)
    adapted = [sum(size) for name, size in linear.items() if f".{name}".endswith(chosen or "")]
    fused = {name: p for name, p in kept.named_parameters() if "experts" in name and p.dim() == 3}
    if targets and not {"gate_proj", "up_proj", "down_proj"} & set(targets):
        fused = {}
    for name, p in fused.items():  # peft gives each expert its own, and two to a fused pair
        adapted.append(len(p) * sum(p.shape[1:]) * (2 if "gate_up" in name else 1))
    active = getattr(text, "num_experts_per_tok", 0) or 0
    experts = active * (getattr(text, "moe_intermediate_size", 0) or 0)
    return Shape(
        parameters=sum(parameter.numel() for parameter in kept.parameters()),
        matrices=sum(parameter.numel() for parameter in precision.matrices(kept)),
        adapters=sum(adapted),
        adapted_experts=sum(p.numel() for p in fused.values()),
        layers=len(layers),
        width=lm.get_input_embeddings().weight.shape[1],
        inner=max([experts, *map(max, linear.values())]),
        vocabulary=text.vocab_size,
        cache=cache_width(lm),
        in_layers=sum(p.numel() for layer in layers for p in layer.parameters()),
        planned=sum(tensor_parallel.planned_size(lm, layer) for layer in layers),
    )


def describe(
    config: Config, source: Source, prompt: int, device: torch.device, dtype: torch.dtype
) -> Job:
    lm, critic = loading.without_weights(source), None
    if config.algo.advantage == "gae":
        first = lm
        if config.critic.path:
            own = Source.of(config, "critic.path", config.critic.path)
            first = loading.without_weights(own, loading.kind_of(own))
        critic = shape_of(first, first.base_model, config.lora.targets)
    ranks = distributed.world_size(), distributed.ranks_on_this_node()
    host = host_bytes(ranks[1]) - process_bytes()
    room = host if device.type == "cpu" else distributed.free_bytes(device)
    policy, teacher = shape_of(lm, lm, config.lora.targets), None
    if config.teacher.path:
        lm = loading.without_weights(Source.of(config, "teacher.path", config.teacher.path))
        teacher = shape_of(lm, lm, [])
    only_samples = distributed.is_sampler_rank()
    reads_whole = config.parallel.splits_weights and not loading.can_read_rows(source)
    machine = device, dtype, *ranks, room, host
    return Job(policy, critic, prompt, *machine, teacher, only_samples, reads_whole)


def forecast(config: Config, job: Job) -> Forecast:
    if job.only_samples:
        held = frozen_bytes(job, job.policy) + 4 * config.lora.rank * job.policy.adapters
        of_replies, cache = cache_bytes(config, job, job.room - held)
        host = 0 if job.device.type == "cpu" else held
        return Forecast({"weights": held, "cache": of_replies}, held, held + cache, host)
    parallel, rank, size = config.parallel, config.lora.rank, job.dtype.itemsize
    is_split, is_offloaded = parallel.splits_weights, parallel.offload and job.device.type != "cpu"
    networks = [shape for shape in (job.policy, job.critic) if shape]
    unchanged = networks if rank else [job.policy] if config.algo.kl_coef else []
    unchanged = [*unchanged, job.teacher] if job.teacher else unchanged
    trained = [(4 * (rank * shape.adapters or shape.parameters), shape) for shape in networks]
    frozen = [(frozen_bytes(job, shape), shape) for shape in unchanged]
    mine = [total * share(config, job, shape) for total, shape in trained]
    parts: dict[str, float] = {
        "weights": sum(mine) + sum(total * share(config, job, shape) for total, shape in frozen),
        "gradients": max(mine),
        "optimizer": 2 * sum(mine) / (job.ranks if parallel.shard == "optimizer" else 1),
    }
    host = sum(parts.values()) if is_offloaded else 0
    held = 0 if is_offloaded else parts["weights"] + parts["optimizer"]

    cache = copied = 0.0
    if not parallel.sampler_ranks:
        copied = size * job.policy.parameters if is_split or (size < 4 and not rank) else 0
        if config.rollout.backend == "vllm":
            copied = size * job.policy.parameters / config.rollout.ranks_per_engine
        parts["cache"], cache = cache_bytes(config, job, job.room - held - copied)
    if copied:
        parts["sampler's weights"] = copied

    # The update. One reply always runs, whatever the budget.
    budget = distributed.token_budget(config.optim.micro_batch_tokens, job.device)
    longest = job.prompt + config.rollout.max_tokens
    tokens = min(max(budget, longest), replies_a_rank(config, job) * longest)
    update = max(pass_bytes(config, job, shape, tokens) for shape in networks)
    if parallel.defer_reduce:
        update += max(total for total, _ in trained) / parallel.tensor
    elif not is_offloaded:
        update += parts["gradients"]

    # Start-up. A network is read on the host, and compared on the device before Adam has a state.
    loaded, shape = max(trained + frozen)
    start = 0.0
    if is_split:  # only its embeddings, its output layer and a layer or two are ever whole
        whole = loaded * (1 - shape.in_layers / shape.parameters * (1 - 2 / shape.layers))
        start = whole + (0 if is_offloaded else parts["weights"])
        loaded = loaded / job.ranks + job.reads_whole * loaded / job.ranks_a_node
    host = 0 if job.device.type == "cpu" else max(host, loaded)
    return Forecast(parts, held, max(held + copied + cache, held + update, start), host)


def share(config: Config, job: Job, shape: Shape) -> float:
    """Of a network's weights, the part that a rank holds."""
    parallel = config.parallel
    across = min(job.ranks_a_node, job.ranks) if parallel.within_node else job.ranks
    repeated = (shape.in_layers - shape.planned) * (parallel.tensor - 1) / shape.parameters
    return (1 + repeated) / (across if parallel.shard == "full" else parallel.tensor)


def frozen_bytes(job: Job, shape: Shape) -> float:
    return 4 * shape.parameters - (4 - job.dtype.itemsize) * shape.matrices


def replies_a_rank(config: Config, job: Job) -> int:
    return math.ceil(config.rollout.prompts / job.ranks) * config.rollout.samples


def cache_bytes(config: Config, job: Job, room: float) -> tuple[float, float]:
    """For a batch's replies, and for all that decoding adds to the weights."""
    rollout, per_token = config.rollout, job.dtype.itemsize * job.policy.cache
    batch = min(replies_a_rank(config, job), rollout.max_batch)
    of_replies = batch * rollout.max_tokens * per_token
    # A prompt's keys and values are recorded, and then copied for its group or for each reply.
    is_static = rollout.static == "on" or (rollout.static == "auto" and job.device.type == "cuda")
    groups = math.ceil(batch / rollout.samples)
    copies = batch if is_static or rollout.backend == "hf" else groups
    if rollout.has_turns:  # earlier turns are kept, and copied for each reply with its prompt
        of_replies, copies = 3 * of_replies, batch
    cache: float = of_replies + (groups + copies) * job.prompt * per_token
    if job.device.type == "cuda":  # there, the batch shrinks until it fits
        cache = max(cache / batch, min(cache, CACHE_SHARE * room))
    is_packed = job.dtype == torch.float32 and job.policy.width**2 >= SMALLEST_PACKED
    if is_packed and job.device.type == "cpu":  # a copy of the matrices, for oneDNN
        cache += 4 * job.policy.matrices
    return of_replies, cache


def pass_bytes(config: Config, job: Job, shape: Shape, tokens: int) -> float:
    """What one micro-batch adds, forward and backward."""
    size, parallel = job.dtype.itemsize, config.parallel
    wide = 5 * shape.width + 2 * shape.inner  # within attention and the MLP
    if parallel.tensor > 1:  # there, linear layers keep their inputs
        wide = 2 * shape.width + (wide + shape.inner) // parallel.tensor
    a_layer: float = tokens * (8 * shape.width + size * (2 * shape.width + wide))
    if config.lora.rank and size < 4:  # each adapter keeps a rounded copy of its input
        a_layer += tokens * size * (6 * shape.width + shape.inner)
    if config.lora.rank:  # peft makes a changed copy of the experts
        a_layer += size * shape.adapted_experts / shape.layers
    activations = (shape.layers + 2) * a_layer  # backward has about two more under way
    if config.model.recompute:
        activations = shape.layers * tokens * 4 * shape.width + 3 * a_layer
    logits = 4 * 4 * tokens * min(slice_width(tokens, job.device), shape.vocabulary)
    output_layer = shape.vocabulary * shape.width
    gradients = 0 if config.lora.rank else 2 * 4 * output_layer  # the embeddings' too
    converted = 0.0  # gathered from the shards, or rounded by autocast
    gathered = shape.parameters - shape.planned * (1 - 1 / parallel.tensor)
    if parallel.splits_weights and parallel.reshard:
        ends = shape.parameters - shape.in_layers
        converted = 2 * ends + 3 * (gathered - ends) / shape.layers
    elif parallel.splits_weights or (size < 4 and not config.lora.rank):
        converted = gathered
    return activations + logits + gradients + size * converted


def settings_that_fit(config: Config, job: Job, given: dict[str, Any]) -> str | None:
    """The cheapest of SAVINGS that are enough, on top of `given`."""
    if "model.dtype" in given:
        job = job._replace(dtype=torch.bfloat16)
    for choice in itertools.product(*([{}, *ways] for ways in SAVINGS)):
        changes = given | {key: value for way in choice for key, value in way.items()}
        changed, words = copy.deepcopy(config), []
        for key, value in changes.items():
            section, name = key.split(".")
            if getattr(getattr(config, section), name) != value:
                setattr(getattr(changed, section), name, value)
                words.append(f"{key}={value}".lower())
        is_valid = not config.parallel.splits_weights or changed.parallel.shard != "optimizer"
        if is_valid and forecast(changed, job).fits(job):
            return " ".join(words)
    return None


def report(config: Config, job: Job) -> None:
    """Say what a rank will need, and if that is too much, what would fit."""
    expected = forecast(config, job)
    parts = ", ".join(f"{name} {readable(size)}" for name, size in expected.parts.items())
    place = " (the first three in host memory)" if config.parallel.offload else ""
    of_room = f", of {job.room / 1e9:.2f} GB left" if job.room < math.inf else ""
    whose = "a sampler rank" if job.only_samples else f"a rank{place}"
    say(f"memory     {parts} {whose}")
    peak = f"a peak of about {expected.peak / 1e9:.2f} GB{of_room}"
    say(f"           with prompts and activations, {peak}")
    if not expected.fits(job):
        lora = {"lora.rank": config.lora.rank or 32}
        ways = [settings_that_fit(config, job, given) for given in ({}, lora)]
        if not any(ways):
            ways = [settings_that_fit(config, job, lora | {"model.dtype": "bf16"})]
        found = [way for way in dict.fromkeys(ways) if way]
        advice = "It should with " + ", or with ".join(found)
        if not found:
            advice = "It needs a smaller model, a lower rollout.max_tokens or more memory"
        where = "" if expected.peak > job.room else " in host memory"
        say(f"warning: this run is not expected to fit{where}. {advice}")


def vllm_share(config: Config, job: Job) -> float:
    """vLLM takes its share before the critic and Adam's state exist, so count them in now."""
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
            raise UserError(f"{ADVICE}. The cause: {str(error)[:300]}") from error
        raise


def return_freed_memory() -> None:
    """Gathering and freeing layers leaves holes in the heap that outweigh what sharding saves."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)


def host_bytes(ranks: int) -> float:
    """One rank's share of this machine, or its ulimit. Windows does not say."""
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
    """Of this process so far: on the accelerator, if it has used one."""
    device = torch.accelerator.current_accelerator(check_available=True)
    most = getattr(torch.get_device_module(device or "cpu"), "max_memory_allocated", None)
    return (most and most()) or process_bytes() or None


def readable(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
