"""Matrix products that torch's own linear layer computes too coarsely, or too slowly.

Under autocast, a layer's result is rounded to bf16, in which logits near 20 lie 0.125 apart:
`fp32_linear` keeps the fp32 sums. On a CPU, torch multiplies through MKL, which on AMD's processors
can have half the speed of oneDNN, also in torch: `use_onednn` and `for_decoding` take that.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import pairwise
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_PACKED = 2**16  # weights in a layer; below that, oneDNN's call costs more than it saves
SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]  # layers that read one input

Forward = Callable[[Tensor], Tensor]


def fp32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Under autocast its inputs are rounded as usual, but its result is not."""
    device = x.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    elif x.dtype == weight.dtype and not prefers_onednn(weight):
        return nn.functional.linear(x, weight, bias).float()
    with torch.autocast(device, enabled=False):
        output = Product.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return output if bias is None else output + bias


class Product(torch.autograd.Function):
    """x @ weight.T, in fp32. Neither of the operators that compute it has a gradient of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        if x.dtype != torch.float32 and can_widen(x.device):
            return wide_product(x, weight)
        return multiply(x.float(), weight.float(), like=weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        outer = outer.to(weight.dtype)
        d_x = multiply(outer, weight.T, like=weight) if ctx.needs_input_grad[0] else None
        return d_x, None if x is None else multiply(outer.T, x.T, like=weight)


def multiply(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    return packed_linear(b, None, a) if prefers_onednn(like) else a @ b.T


def wide_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def suits_onednn(weight: Tensor) -> bool:
    is_large = weight.numel() >= SMALLEST_PACKED
    return is_large and weight.is_cpu and weight.dtype == torch.float32 and has_onednn()


def prefers_onednn(weight: Tensor) -> bool:
    """Even unpacked. On Intel's processors MKL is as fast, and faster on backward's transposes."""
    if torch.compiler.is_compiling():  # Inductor takes its operators only with constant weights
        return False
    return suits_onednn(weight) and not is_intel()


@cache
def is_intel() -> bool:
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def pack(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)


def packed_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def has_onednn() -> bool:
    """Its operators are private to torch, and not in every build."""
    return is_right(lambda x: packed_linear(x.T, None, x), lambda x: x @ x)


@cache
def can_pack() -> bool:
    return is_right(lambda x: packed_linear(pack(x, len(x)), x[0], x), lambda x: x @ x.T + x[0])


@cache
def can_widen(device: torch.device) -> bool:
    """Whether a product of bf16 matrices can keep its fp32 result, as on recent CUDA GPUs."""
    return is_right(lambda x: wide_product(x.bfloat16(), x.bfloat16()), lambda x: x @ x.T, device)


def is_right(fast: Forward, plain: Forward, device: torch.device | str = "cpu") -> bool:
    x = torch.arange(64.0, device=device).view(8, 8)  # exact in bf16; its square only in fp32
    try:
        with torch.autocast(x.device.type, enabled=False):
            return fast(x).equal(plain(x))
    except (AttributeError, RuntimeError, TypeError):
        return False


def onednn_layers(model: nn.Module) -> list[nn.Linear]:
    return [m for m in model.modules() if type(m) is nn.Linear and suits_onednn(m.weight)]


def fp32_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return fp32_linear(x, layer.weight, layer.bias)


def use_onednn(model: nn.Module) -> None:
    """For good, since a recomputed layer must run in backward as it did in forward."""
    for layer in onednn_layers(model):
        set_forward(layer, partial(fp32_forward, layer))


def for_decoding(
    model: nn.Module, rows: int, join: bool, is_compiled: bool
) -> AbstractContextManager[None]:
    """A product with few rows is mostly overhead. Lay each weight out once, and make fewer."""
    packable = set(onednn_layers(model)) if can_pack() and not is_compiled else set()
    forwards: dict[Any, Forward] = {}
    for layers in siblings(model) if join else []:
        weights = [layer.weight for layer in layers]
        biases = [layer.bias for layer in layers if layer.bias is not None]
        if packable.issuperset(layers):
            bias = torch.cat(biases) if biases else None
            product = partial(packed_linear, pack(torch.cat(weights), rows), bias)
        elif not any(w.requires_grad and w.dtype == torch.float32 for w in weights):  # not trained
            bias = side_by_side(biases) if biases else None
            product = partial(nn.functional.linear, weight=side_by_side(weights), bias=bias)
        else:
            continue
        joined = Joined(product, [layer.out_features for layer in layers])
        forwards |= {layer: partial(joined.part, index) for index, layer in enumerate(layers)}
    for layer in packable - forwards.keys():
        forwards[layer] = partial(packed_linear, pack(layer.weight, rows), layer.bias)
    return replaced(forwards)


def siblings(model: nn.Module) -> Iterator[list[Any]]:
    """Linear layers that can be joined. Under an adapter, that is the layer which it wraps."""
    for parent in model.modules():
        for names in SIBLINGS:
            found = [getattr(parent, name, None) for name in names]
            layers: list[Any] = [getattr(layer, "base_layer", layer) for layer in found]
            if all(type(layer) is nn.Linear for layer in layers):
                kinds = {(m.in_features, m.weight.dtype, m.bias is None) for m in layers}
                if len(kinds) == 1:
                    yield layers


def side_by_side(parts: list[Tensor]) -> Tensor:
    """All their rows, without a second copy: unless they lie in one tensor, they move into one."""
    first, rows = parts[0], [len(part) for part in parts]
    is_in_place = all(
        a.is_contiguous()
        and b.is_contiguous()
        and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.data_ptr() + a.nbytes == b.data_ptr()
        for a, b in pairwise(parts)
    )
    if not is_in_place:
        for part, moved in zip(parts, torch.cat(parts).split(rows), strict=True):
            part.data = moved
    return first.data.as_strided((sum(rows), *first.shape[1:]), first.stride())


class Joined:
    """The first of the layers to get an input computes the results of all."""

    def __init__(self, product: Forward, widths: list[int]) -> None:
        self.product, self.widths = product, tuple(widths)
        self.input: Tensor | None = None
        self.waiting: dict[int, Tensor] = {}  # results that have not been asked for

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self.input or index not in self.waiting:
            self.input = x
            self.waiting = dict(enumerate(self.product(x).split(self.widths, dim=-1)))
        result = self.waiting.pop(index)
        if not self.waiting:
            self.input = None
        return result


def set_forward(layer: nn.Module, forward: Forward) -> None:
    """As a method of one function. torch.compile would take any other callable for new code."""
    vars(layer)["forward"] = MethodType(call, forward)


def call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@contextmanager
def replaced(forwards: dict[Any, Forward]) -> Iterator[None]:
    before = {layer: vars(layer).get("forward") for layer in forwards}
    try:
        for layer, forward in forwards.items():
            set_forward(layer, forward)
        yield
    finally:
        for layer, earlier in before.items():
            vars(layer).pop("forward", None)
            if earlier:
                vars(layer)["forward"] = earlier
