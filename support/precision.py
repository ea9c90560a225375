"""Which weights bf16 compute rounds: once for many passes, and where torch's autocast does not."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

LINEAR = (nn.Linear, Conv1D)  # the second is GPT-2's
ALIGNMENT = 8  # numbers. A GPU's fast kernels need tensors that begin at a multiple of 16 bytes
OWN_SEGMENT = 10 * 2**20  # bytes. CUDA's allocator puts smaller blocks among others, and they move


def is_matrix(module: nn.Module, parameter: Tensor) -> bool:
    """Whether bf16 compute rounds it at every use, so that storing it in bf16 changes no result.

    A linear layer's bias counts too. A norm's weights do not, nor those of an unknown layer.
    """
    return is_experts(module, parameter) or type(module) in (*LINEAR, nn.Embedding)


def is_experts(module: nn.Module, parameter: Tensor) -> bool:
    """Whether it holds one matrix of each of a mixture's experts."""
    return type(module).__name__.endswith("Experts") and parameter.dim() == 3


def matrices(model: nn.Module) -> list[nn.Parameter]:
    owned = [(module, p) for module in model.modules() for p in module.parameters(recurse=False)]
    others = {p for module, p in owned if not is_matrix(module, p)}  # tied ones have two owners
    return [parameter for parameter in model.parameters() if parameter not in others]


@contextmanager
def rounded_once(network: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """In the block, layers multiply by copies in `dtype`, which autocast would make in each pass.

    A copy's gradient is added to its weight's `.grad`, so sums over passes stay in fp32.
    Adapters stay apart: merged into a bf16 matrix, small updates would round away.
    """
    places = [
        (module, name, weight)
        for module in network.modules()
        if type(module) is not nn.Embedding  # a pass reads only a few of its rows
        for name, weight in module.named_parameters(recurse=False)
        if is_matrix(module, weight) and weight.dtype.itemsize > dtype.itemsize
    ]
    weights = list(dict.fromkeys(weight for _, _, weight in places))
    copies = {}
    for weight, room in zip(weights, room_for(weights, dtype), strict=True):
        learns = weight.requires_grad and torch.is_grad_enabled()
        copies[weight] = nn.Parameter(room.copy_(weight.detach()), learns)
        if learns:
            copies[weight].register_post_accumulate_grad_hook(partial(pass_gradient_on, weight))
    try:
        for module, name, weight in places:
            setattr(module, name, copies[weight])
        yield
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)
        for copy in copies.values():  # at once, whatever still refers to them
            copy.data = copy.new_empty(0)


def pass_gradient_on(weight: Any, copy: Tensor) -> None:
    weight.grad.add_(copy.grad)
    copy.grad = None


def room_for(
    like: Sequence[Tensor], dtype: torch.dtype, device: torch.device | None = None
) -> list[Tensor]:
    """Empty tensors of these shapes, in one block of memory.

    A GPU's allocator hands such a block out again at the same address, so graphs that read it stay
    valid. Matrices lie in order, and so do biases, so that Q, K and V can be taken for one.
    """
    if not like:
        return []
    starts, end, device = {}, 0, device or like[0].device
    for index in sorted(range(len(like)), key=lambda index: like[index].dim()):
        starts[index] = end
        end += math.ceil(like[index].numel() / ALIGNMENT) * ALIGNMENT
    if device.type == "cuda":
        end = max(end, OWN_SEGMENT // dtype.itemsize)
    try:
        block = torch.empty(end, dtype=dtype, device=device)
    except torch.OutOfMemoryError:  # the free memory may lie in smaller pieces
        return [torch.empty(x.shape, dtype=dtype, device=device) for x in like]
    return [block.narrow(0, starts[i], x.numel()).view(x.shape) for i, x in enumerate(like)]


def extend_autocast(lm: nn.Module) -> None:
    """To the matrices that it leaves out: embeddings, and the fused experts of a mixture."""
    narrow = set(matrices(lm))
    norms = [m for m in lm.modules() if not narrow.issuperset(m.parameters(recurse=False))]
    for module in lm.modules():
        if type(module) is nn.Embedding:
            module.register_forward_hook(partial(round_embeddings, norms[-1:]))
    if any(parameter.dim() == 3 for parameter in narrow):
        autocast_experts()


def round_embeddings(last_norm: list[nn.Module], _: nn.Module, __: Any, output: Tensor) -> Tensor:
    """They begin the residual stream, which has the norms' precision: fp32, except under FSDP."""
    if not torch.is_autocast_enabled(output.device.type):
        return output
    stream = next((p.dtype for norm in last_norm for p in norm.parameters()), torch.float32)
    return output.to(torch.bfloat16).to(stream)


@cache
def autocast_experts() -> None:
    for device in ("cpu", "cuda"):
        torch.library.register_autocast("aten::_grouped_mm", device, torch.bfloat16)
