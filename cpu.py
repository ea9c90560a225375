"""The allocator and the weights' layout on a CPU. Neither changes a result beyond rounding."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn

SMALLEST_PACKED = 2**16  # weights in a layer; below that, the call costs more than packing saves
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def mallopt(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and the next pass must fault them in again."""
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Gathering and freeing layers leaves holes in the heap that outweigh what sharding saves."""
    mallopt(M_MMAP_THRESHOLD, 2**20)


def pack(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)


def packed_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def can_pack() -> bool:
    """oneDNN's operators are private to torch, and not in every build."""
    x = torch.arange(64.0).view(8, 8)
    try:
        return packed_linear(pack(x, len(x)), x[0], x).equal(x @ x.T + x[0])
    except (AttributeError, RuntimeError, TypeError):
        return False


@contextmanager
def packed_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """A product with few rows spends much of its time laying the weight out. Do that only once."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear and layer.weight.numel() >= SMALLEST_PACKED
    ]
    try:
        for layer in layers if can_pack() else ():
            vars(layer)["forward"] = partial(packed_linear, pack(layer.weight, rows), layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
