"""Device, precision, process group and reductions. The only file that imports torch.distributed.

Every rank holds the whole model, works alone through its share of a step, and meets the others
in sums. So ranks may have unequal work, or none. With one process, nothing here communicates.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from config import UserError, require

P = ParamSpec("P")
T = TypeVar("T")


def choose_device(requested: str) -> tuple[torch.device, str]:
    """This rank's device, and the reason for it."""
    if requested == "cpu":
        return torch.device("cpu"), "as set"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu"), "no accelerator found"
    ranks, devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.accelerator.device_count()
    require(
        ranks <= devices,
        f"{ranks} ranks were started on a machine with {devices} {accelerator.type} device(s): "
        "start fewer, or set model.device=cpu",
    )
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0))), "found"


def choose_dtype(requested: str, device: torch.device) -> tuple[torch.dtype, str]:
    """The precision of compute, and the reason for it."""
    if requested != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[requested], "as set"
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16, "this GPU has bf16 in hardware"
    return torch.float32, "bf16 is not known to be fast on this device"


def choose_backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other ranks, if the launcher started any and the caller has not joined them yet."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group(choose_backend(device))
    yield  # After an error the group is left alone: closing it could wait for the other ranks.
    dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_share(count: int) -> range:
    """The indices below `count` that this rank works on."""
    return range(rank(), count, world_size())


def gather(items: Sequence[T]) -> list[T]:
    """The items of all ranks, on every rank."""
    if world_size() == 1:
        return list(items)
    parts: list[Any] = [None] * world_size()
    dist.all_gather_object(parts, items)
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
def summed_gradients(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Gradients start at zero, accumulate inside the block, and are summed over ranks after it.

    They are views of one buffer, so that the sum is one collective and needs no copy. A parameter
    that no rank's batch reached keeps a zero gradient, on one rank as on many.
    """
    sizes = [parameter.numel() for parameter in parameters]
    buffer = parameters[0].new_zeros(sum(sizes))
    for parameter, gradient in zip(parameters, buffer.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    yield
    if world_size() > 1:
        dist.all_reduce(buffer)
