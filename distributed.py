"""Devices, process groups, sums and sharding.

Ranks work alone through their shares of a step and meet in sums, so they may have unequal work, or
none. With split weights they also meet in every layer, and `in_lockstep` evens that out.
With one process, nothing here communicates.
"""

import itertools
import logging
import math
import os
import re
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from config import ParallelConfig, UserError, require
from parallel import pipeline, spread, tensor_parallel
from parallel.link import ANOTHER_ENDED, LONGEST_WAIT, LOST_PEER, Link
from parallel.tensor_parallel import FILLER
from support import logprobs
from support.console import end_now

P = ParamSpec("P")
T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
PATIENCE = 60  # seconds that a failed rank waits to hear that the others have failed too
# The CPU's allocator, vLLM's and CUDA's libraries raise a plain RuntimeError.
OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator|out of memory|_ALLOC_FAILED", re.IGNORECASE)
SLOW_GATHER_WARNER = "torch.distributed.tensor._redistribute"  # that two axes take two steps
DEFAULT_BUDGETS = {"cpu": 1024}  # a CPU is at its full speed well below a GPU's 4096
OPEN_BATCHES = 16  # how far back a group looks for room
WORTH_CUTTING = 4  # times its prompt: the room for which a group is cut
RENDEZVOUS = "FLATZERO_RENDEZVOUS"  # ranks.py names a file in this variable
JOINS = itertools.count()  # a process that trains again must not find its old addresses
LEFT_OPEN: list[Any] = []  # the process group of a run that failed, for the next one to close


# --- Devices --------------------------------------------------------------------------------------
def choose_device(requested: str) -> tuple[torch.device, str]:
    """This rank's device, and the reason for it."""
    if requested == "cpu":
        return torch.device("cpu"), "as set"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu"), why_no_accelerator()
    ranks, devices = ranks_on_this_node(), torch.accelerator.device_count()
    require(
        ranks <= devices,
        f"{ranks} ranks were started on a machine with {devices} {accelerator.type} device(s): "
        "start fewer, or set model.device=cpu",
    )
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0))), "found"


def why_no_accelerator() -> str:
    if build := torch.version.cuda:
        try:
            torch.cuda.init()  # unlike is_available, it gives the cause
        except Exception as error:
            cause = str(error).partition(". ")[0]
            return f"no GPU has a driver for this torch's CUDA {build}: {cause}"
    return "no accelerator found"


def free_bytes(device: torch.device) -> float:
    """What a GPU has left, with what torch holds but does not use. Elsewhere, there is no limit."""
    if device.type != "cuda":
        return math.inf
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def is_out_of_memory(error: BaseException) -> bool:
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or bool(OUT_OF_MEMORY.search(str(error)))


def choose_dtype(requested: str, device: torch.device) -> tuple[torch.dtype, str]:
    """The precision of compute, and the reason for it."""
    if requested != "auto":
        return DTYPES[requested], "as set"
    has_bf16 = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    in_hardware = {"including_emulation": False} if device.type in ("cuda", "xpu") else {}
    if has_bf16 and has_bf16(**in_hardware):
        return torch.bfloat16, "this device has bf16 in hardware"
    return torch.float32, "bf16 is not known to be fast on this device"


def choose_backend(device: torch.device) -> str:
    """The device's own (NCCL, XCCL, HCCL) if torch was built with it. On Windows, it is not."""
    own = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return own if dist.is_backend_available(own) else "gloo"


# --- Process groups -------------------------------------------------------------------------------
@contextmanager
def process_group(
    device: torch.device, even_alone: bool, sampler_ranks: int
) -> Iterator[Link | None]:
    """Join the other ranks, if the launcher started any and the caller has not joined them yet.

    With sampler ranks, each side is a world of its own, in which all else here works as ever. vLLM
    needs that, since it makes groups of the whole world. Only a Link knows both sides.
    """
    if device.index is not None and torch.accelerator.device_count() > 1:
        torch.accelerator.set_device_index(device)
    if LEFT_OPEN and LEFT_OPEN.pop() is dist.group.WORLD:
        dist.destroy_process_group()
    ranks, me = launched_ranks(), int(os.environ.get("RANK", 0))
    if dist.is_initialized() or (ranks == 1 and not even_alone):
        require(not sampler_ranks, "parallel.sampler_ranks makes its own groups: join none before")
        yield None
        return
    backend, store, link = choose_backend(device), meeting_place(ranks), None
    if backend != "gloo":  # Python objects and offloaded tensors go through the CPU
        backend = f"cpu:gloo,{device.type}:{backend}"
    side = range(ranks)
    if sampler_ranks:
        link = Link(store, me, ranks - sampler_ranks, ranks, backend.endswith("nccl"))
        side = side[link.trainers :] if link.is_sampler else side[: link.trainers]
        store = dist.PrefixStore(f"from-{side.start}", store)
    dist.init_process_group(backend, None, LONGEST_WAIT, len(side), side.index(me), store)
    _clear_sharding_prop_cache()  # or DTensor would answer with the meshes of an earlier run
    try:
        with link.watched() if link else nullcontext():
            yield link
    except BaseException as error:
        if ranks > 1:  # to close the group now could wait for the other ranks
            LEFT_OPEN.append(dist.group.WORLD)
        is_lost = isinstance(error, RuntimeError) and LOST_PEER.search(str(error))
        require(not is_lost, ANOTHER_ENDED)
        raise
    finally:
        if ranks == 1:
            dist.destroy_process_group()
    if ranks > 1:
        dist.destroy_process_group()


def launched_ranks() -> int:
    """On both sides, and before they have met."""
    return max(world_size(), int(os.environ.get("WORLD_SIZE", 1)))


def meeting_place(ranks: int) -> Any:
    join = next(JOINS)
    if RENDEZVOUS in os.environ:
        return dist.FileStore(f"{os.environ[RENDEZVOUS]}-{join}", ranks)
    if ranks == 1:  # not HashStore, which Windows lacks
        return dist.FileStore(os.path.join(tempfile.gettempdir(), uuid.uuid4().hex), 1)
    store, _, _ = next(dist.rendezvous("env://", timeout=LONGEST_WAIT))
    # torchrun keeps one store through restarts, and the dead ranks' addresses in it.
    return dist.PrefixStore(f"try-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}-{join}", store)


def neighbours(count: int) -> Any:
    """A group of this rank and those beside it, `count` in all. Every rank must call this."""
    return dist.new_subgroups(count, timeout=LONGEST_WAIT)[0] if count < world_size() else None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_sampler_rank() -> bool:
    """Trainers come first, so only they have the same rank in their world as at the launch."""
    is_one_side = dist.is_initialized() and world_size() < launched_ranks()
    return is_one_side and rank() != int(os.environ["RANK"])


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def gather(items: Sequence[T], group: Any = None) -> list[T]:
    """The items of all ranks, or of a group's, on each of them."""
    if world_size() == 1:
        return list(items)
    parts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, items, group)
    return [item for part in parts for item in part]


def sum_over_ranks(values: dict[str, float]) -> dict[str, float]:
    """Sums by name. A rank may lack names that others have."""
    totals: dict[str, float] = {}
    for name, value in gather(list(values.items())):
        totals[name] = totals.get(name, 0) + value
    return totals


def main_only(work: Callable[P, T]) -> Callable[P, T]:
    """Make `work` run on rank 0 while the others wait. All get its result, or its UserError."""

    @wraps(work)
    def shared(*args: P.args, **kwargs: P.kwargs) -> T:
        outcome: list[T | UserError] = []
        if rank() == 0:
            try:
                outcome.append(work(*args, **kwargs))
            except UserError as error:
                outcome.append(error)
        (result,) = gather(outcome)
        if isinstance(result, UserError):
            raise result
        return result

    return shared


@contextmanager
def in_turn() -> Iterator[None]:
    """A node's ranks run the block one after another. In it, none may wait for the others."""
    mine = int(os.environ.get("LOCAL_RANK", 0))
    turns = 1 + max(gather([mine]))
    for _ in range(mine):
        gather([])
    try:
        yield
    finally:
        for _ in range(mine, turns):
            gather([])


# --- Dealing out work -----------------------------------------------------------------------------
def my_share(count: int) -> range:
    """The indices below `count` that this sampler works on."""
    return range(rank(), count, world_size())


def token_budget(requested: int | None, device: torch.device) -> int:
    """The most tokens in a forward pass."""
    return requested or DEFAULT_BUDGETS.get(device.type, 4096)


def balance(items: list[T], cost: Callable[[T], int]) -> list[T]:
    """This trainer's items, after the busier ones have handed some to the idler ones."""
    me, ranks = rank(), range(world_size())
    everyone = gather([(cost(item), me, index) for index, item in enumerate(items)])
    loads = [sum(size for size, owner, _ in everyone if owner == r) for r in ranks]
    leaving = {}
    for size, owner, index in sorted(everyone, reverse=True):
        idlest = loads.index(min(loads))
        if loads[idlest] + size <= loads[owner] - size:
            loads[idlest], loads[owner] = loads[idlest] + size, loads[owner] - size
            if owner == me:
                leaving[index] = idlest
    moved = gather([(to, items[index]) for index, to in leaving.items()])
    staying = [item for index, item in enumerate(items) if index not in leaving]
    return staying + [item for to, item in moved if to == me]


def pack(
    groups: Sequence[list[T]], budget: float, cost: Callable[[list[T]], int] = len
) -> list[list[list[T]]]:
    """Batches of groups, in order, whose costs add up to `budget` at most.

    Only a group that is over the budget by itself is split. One item always makes a batch.
    """
    batches: list[list[list[T]]] = []
    spent = 0
    for group in groups:
        for piece in split(group, budget, cost):
            if not batches or spent + cost(piece) > budget:
                batches.append([])
                spent = 0
            batches[-1].append(piece)
            spent += cost(piece)
    return batches


def split(group: list[T], budget: float, cost: Callable[[list[T]], int]) -> list[list[T]]:
    if cost(group) <= budget:
        return [group]
    pieces = [group[:1]]
    for item in group[1:]:
        if cost([*pieces[-1], item]) <= budget:
            pieces[-1].append(item)
        else:
            pieces.append([item])
    return pieces


def fill(
    groups: list[list[T]],
    budget: int,
    cost: Callable[[list[T]], int],
    prompt_length: Callable[[list[T]], int],
) -> list[list[T]]:
    """Batches that cost `budget` at most, unless one reply does. A pass has a fixed cost too.

    A group goes whole into a recent batch with room for it. Failing that, some of its replies go
    into one that has room for many times their prompt, which is then computed twice.
    """
    batches: list[list[T]] = []
    rooms: list[int] = []
    for group in groups:
        prompt = prompt_length(group)
        while group:
            recent = range(len(batches))[-OPEN_BATCHES:]
            whole, least = cost(group), max(WORTH_CUTTING * prompt, min(cost([e]) for e in group))
            places = [n for need in (whole, least) for n in recent if need <= rooms[n]]
            if not places:
                places = [len(batches)]
                batches.append([])
                rooms.append(budget)
            taken, group = what_fits(group, rooms[places[0]], cost)
            batches[places[0]] += taken
            rooms[places[0]] -= cost(taken)
    return batches


def what_fits(group: list[T], room: int, cost: Callable[[list[T]], int]) -> tuple[list[T], list[T]]:
    """The replies that fit in `room`, or else the first one; and the others."""
    if cost(group) <= room:
        return group, []
    taken: list[T] = []
    left: list[T] = []
    for example in group:
        (taken if cost([*taken, example]) <= room else left).append(example)
    return (taken, left) if taken else (left[:1], left[1:])


# --- Sharding and gradients, among the trainers ---------------------------------------------------
def make_optimizer(kind: Any, groups: Any, config: ParallelConfig, **options: Any) -> Any:
    """`kind(groups, **options)`; or under ZeRO-1, a wrapper of one for this rank's parameters."""
    if config.in_effect().shard != "optimizer" or world_size() == 1:
        return kind(groups, **options)
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    return ZeroRedundancyOptimizer(groups, kind, **options)


class Split(NamedTuple):
    """How a network lies on the ranks. `shard` leaves it in the network's `split`."""

    config: ParallelConfig
    tensor_group: Any  # under parallel.tensor: the ranks that share this one's layers
    stage: pipeline.Stage | None


def shard(network: Any, config: ParallelConfig) -> None:
    """FSDP2. Each layer is gathered when it runs; all else, for the network's whole pass.

    A stage of parallel.pipeline keeps only its own layers. Each is first split among
    parallel.tensor ranks, and it is those pieces that are sharded.
    """
    config = config.in_effect()
    mesh, grid = meshes(config, network.device)
    stage = pipeline.Stage(network, grid.get_group("stage")) if config.pipeline > 1 else None
    dtypes = network.dtype, DTYPES[config.reduce_dtype]
    precision = fsdp.MixedPrecisionPolicy(*dtypes, cast_forward_inputs=False)
    options: dict[str, Any] = {"mp_policy": precision}
    if config.offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=network.device.type != "cpu")
    for layer in network.layers():
        spread.make_whole(layer.parameters())
        if stage and layer not in stage.layers:
            pipeline.drop(layer, layer.parameters())
            continue
        if config.tensor > 1:
            tensor_parallel.split(network.lm, layer, grid["tensor"])
        of_layer = grid[mesh.mesh_dim_names or ()]
        fsdp.fully_shard(layer, mesh=of_layer, reshard_after_forward=config.reshard, **options)
        logprobs.trim_heap()  # of the rows that it was made from
    elsewhere = {parameter for parameter in network.parameters() if parameter.is_meta}
    fsdp.fully_shard(network, mesh=mesh, ignored_params=elsewhere, **options)
    for unit in units(network):
        unit.set_gradient_divide_factor(1.0)  # losses are already divided by the global count
        unit.set_force_sum_reduction_for_comms(True)
    if hasattr(network, "set_reduce_scatter_unused_params"):  # older versions of torch lack it
        network.set_reduce_scatter_unused_params(True)
    group = grid.get_group("tensor") if config.tensor > 1 else None
    if group:
        tensor_parallel.connect(network, group, has_loss=not (stage and stage.stages_after))
    if stage:
        stage.connect()
    network.split = Split(config, group, stage)


def meshes(config: ParallelConfig, device: torch.device) -> tuple[DeviceMesh, DeviceMesh]:
    """The ranks of this stage, to shard over; and all ranks, with an axis for each way to split.

    Ranks that share a layer are neighbours, and stages lie farthest apart, since they send least.
    """
    ranks = world_size() // config.pipeline
    across = min(ranks_on_this_node(), ranks) if config.within_node else ranks
    is_even = len(set(gather([across]))) == 1
    require(is_even, "parallel.within_node needs as many ranks on every node")
    across = across if config.shard == "full" else config.tensor
    stages = {"stage": config.pipeline} if config.pipeline > 1 else {}
    copies = {"replicate": ranks // across} if across < ranks else {}
    make = partial(make_mesh, dist.group.WORLD, device, **stages, **copies)
    whole_layers = grid = make(shard=across)
    if config.tensor > 1:
        logging.getLogger(SLOW_GATHER_WARNER).setLevel(logging.ERROR)
        grid = make(shard=across // config.tensor, tensor=config.tensor)
    return whole_layers[*copies, "shard"], grid


@lru_cache(2)  # the networks share them, since each of NCCL's groups takes memory
def make_mesh(world: Any, device: torch.device, **sizes: int) -> DeviceMesh:
    ranks = torch.arange(world.size()).view(*sizes.values())
    return DeviceMesh(device.type, ranks, mesh_dim_names=tuple(sizes))


def is_in_pieces(network: nn.Module) -> bool:
    """Whether a pass needs all the ranks."""
    return isinstance(network, fsdp.FSDPModule) or any(map(spread.is_hollow, network.parameters()))


def units(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, fsdp.FSDPModule)]


def in_lockstep(
    network: Any, batches: list[T], one_pass: Callable[[T], Tensor], pairs: Callable[[T], Any]
) -> list[Tensor]:
    """`one_pass` for each batch, on a network that may be split. It gives the network its `pairs`.

    In a pipeline, the last stage makes those calls, and each rank gets the results of its own.
    """
    if network.split is None:
        return list(map(one_pass, batches))
    config, tensor_group, stage = network.split
    parts = gather([batches], stage.pipeline) if stage else [batches]
    turns = taking_turns([batch for part in parts for batch in part], config.tensor)

    def before_backward(number: int) -> None:
        is_last = number == len(turns) - 1
        network.set_requires_gradient_sync(is_last or not config.defer_reduce)
        network.set_requires_all_reduce(is_last)  # between nodes
        network.set_reshard_after_backward(is_last or config.reshard)

    results = []
    if stage and stage.stages_after:
        stage.feed([pairs(batch) if batch else FILLER for batch in turns], before_backward)
    else:
        for number, batch in enumerate(turns):
            before_backward(number)
            if stage:
                stage.is_due = True
            if batch:
                results.append(one_pass(batch))
                continue
            nothing = 0 * network(FILLER)[0].sum()
            if nothing.requires_grad:
                nothing.backward()
    for unit in units(network):  # a pass without a backward leaves weights gathered
        unit.reshard()
    if stage:
        stage.finish()
        first = sum(map(len, parts[: stage.index]))
        results = gather([x.cpu() for x in results], stage.pipeline)[first : first + len(batches)]
    if tensor_group and torch.is_grad_enabled():
        tensor_parallel.align_copies(network, tensor_group, world_size() // config.pipeline)
    return results


def taking_turns(batches: list[T], size: int) -> list[T | None]:
    """The batches, with None for each more pass that another rank makes.

    The `size` ranks that share a layer all compute each other's batches, and so take turns.
    """
    counts = gather([len(batches)])
    before = sum(counts[rank() - rank() % size : rank()])
    most = max(sum(counts[first : first + size]) for first in range(0, len(counts), size))
    return [None] * before + batches + [None] * (most - before - len(batches))


@contextmanager
def summed_gradients(parameters: Sequence[Tensor], config: ParallelConfig) -> Iterator[None]:
    """Gradients start at zero, accumulate inside the block, and are summed over ranks after it.

    A parameter that no rank's batch reached has a zero gradient, on one rank as on many.
    """
    if isinstance(parameters[0], DTensor):  # FSDP sums them, layer by layer
        yield
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return
    buffers = []  # gradients are views of these, so that a bucket is sent without a copy
    for bucket in pack([[p] for p in parameters], config.bucket_mb * 2**20, lambda p: p[0].nbytes):
        sizes = [parameter.numel() for (parameter,) in bucket]
        buffers.append(parameters[0].new_zeros(sum(sizes)))
        for (parameter,), gradient in zip(bucket, buffers[-1].split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
    yield
    if world_size() == 1:
        return
    for buffer in buffers:
        sent = buffer.to(DTYPES[config.reduce_dtype])
        dist.all_reduce(sent)
        buffer.copy_(sent)


def whole(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """All of a tensor that may be split, rounded before it is sent. Every rank must call this."""
    home = pipeline.home_of(tensor)
    if home is not None and tensor.is_meta:
        tensor = torch.empty_like(tensor, device=device, dtype=dtype)
    elif spread.is_hollow(tensor):
        tensor = spread.gather(tensor)
    tensor = tensor.detach().to(device=device, dtype=dtype)
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    if home is not None:  # once for all pipelines, or each would take it over the slow link
        dist.broadcast(tensor, home)
    return tensor


def local_block(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A view of what this rank holds, and the indices of its first row and first column."""
    if not isinstance(tensor, DTensor):
        return torch.atleast_1d(tensor.detach()), 0, 0
    mesh, sizes, first = tensor.device_mesh, list(tensor.shape), [0, 0]
    for axis, placement in reversed(list(enumerate(tensor.placements))):  # the last split first
        dim = getattr(placement, "dim", None)
        if dim is not None:
            sizes[dim] = math.ceil(sizes[dim] / mesh.size(axis))
            first[dim] += sizes[dim] * mesh.get_local_rank(axis)
    return tensor.to_local().detach(), first[0], first[1]


def local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    return local_block(tensor)[:2]


def holds_first_copy(parameter: Tensor) -> bool:
    """Whether this rank holds a part of it, and no lower rank holds the same part."""
    if not isinstance(parameter, DTensor):
        return rank() == 0 and not parameter.is_meta
    mesh, first_rank = parameter.device_mesh, pipeline.home_of(parameter) or 0
    copies = [axis for axis, place in enumerate(parameter.placements) if place.is_replicate()]
    return first_rank in mesh.mesh and not any(map(mesh.get_local_rank, copies))


def clip_gradients(parameters: Sequence[Tensor], max_norm: float) -> float:
    """Scale the gradient down to `max_norm`, and return its norm from before."""
    gradients = {p: local_rows(p.grad)[0] for p in parameters if p.grad is not None}
    if isinstance(parameters[0], DTensor):
        mine = nn.utils.get_total_norm([g for p, g in gradients.items() if holds_first_copy(p)])
        norm = mine.new_tensor(math.hypot(*gather([mine.item()])))
    else:
        norm = nn.utils.get_total_norm(gradients.values())
    if norm > max_norm:
        torch._foreach_mul_(list(gradients.values()), max_norm / (norm + 1e-6))
    return norm.item()


# --- Failing --------------------------------------------------------------------------------------
@contextmanager
def unless_alone(problem: str) -> Iterator[None]:
    """For a rank that has failed while others may wait for it in a library's own collectives.

    If they do not join it in the block, it ends the job.
    """

    timer = threading.Timer(PATIENCE, end_now, [f"rank {os.environ.get('RANK', 0)}: {problem}"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
