"""The log-probs and their gradient, in less memory. No result changes beyond rounding.

`from_states` never holds all tokens' logits. The vocabulary is taken a slice at a time, and in
backward each slice's logits are computed again. Slicing the tokens instead would write the whole
output layer's gradient once for each slice. `without_products` keeps fewer activations.
"""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from support.fusion import compiled

LOGITS_PER_SLICE = {"cpu": 2**21, "accelerator": 2**24}  # a CPU gains by staying in its cache
# A slice's width is a multiple of this. Each slice adds to all states' gradient, so slices that
# narrowed as tokens grow would cost their square.
COLUMNS = {"cpu": 256, "accelerator": 8192}
NARROWEST = 256  # below this width, memory is no concern and elementwise work is most of the time

Logits = Callable[..., Tensor]  # states (R, width) and rows of the output layer, to (R, rows)
Recipe = Callable[[], Tensor]


def from_logits(logits: Tensor, targets: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor]:
    """Each target's log-prob, and the entropy (0 unless asked for)."""
    logprobs = logits.log_softmax(dim=-1)  # (R, V)
    chosen = logprobs.gather(1, targets[:, None])[:, 0].clone()  # FSDP warns of a view
    if not with_entropy:
        return chosen, torch.zeros_like(chosen)
    return chosen, -(logprobs.exp() * logprobs).sum(dim=-1)


def from_states(
    logits: Logits,
    targets: Tensor,
    with_entropy: bool,
    states: Tensor,
    *layer: Tensor,
    fuse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The same, given the output layer's weight and any bias."""
    size, vocabulary = slice_width(len(states), states.device), len(layer[0])
    if size >= vocabulary:
        return from_logits(logits(states, *layer), targets, with_entropy)
    slices = [slice(start, min(start + size, vocabulary)) for start in range(0, vocabulary, size)]
    return Sliced.apply(logits, slices, targets, with_entropy, fuse, states, *layer)


def slice_width(tokens: int, device: torch.device) -> int:
    kind = "cpu" if device.type == "cpu" else "accelerator"
    return max(1, LOGITS_PER_SLICE[kind] // tokens // COLUMNS[kind]) * COLUMNS[kind]


def locate(targets: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the slice, and whether it lies in the slice at all."""
    nearest = targets.clamp(part.start, part.stop - 1)
    return nearest - part.start, nearest == targets


def score_slice(z: Tensor, column: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As if `z` were all the logits: the log-prob, the entropy, and log(sum(exp(z)))."""
    chosen, entropy = from_logits(z, column, with_entropy)
    return chosen, entropy, z.gather(1, column[:, None])[:, 0] - chosen


def spread_gradient(
    z: Tensor, share: Tensor, d_chosen: Tensor, entropy: Tensor, d_entropy: Tensor | None
) -> Tensor:
    """With p = softmax(z): d log p[t] / dz = onehot(t) - p, and dH / dz = -p (log p + H).

    This is all of that but onehot(t), for a slice whose log-prob is `share`.
    """
    logprobs = z.log_softmax(dim=-1).add_(share[:, None])
    factor = d_chosen[:, None]
    if d_entropy is not None:
        factor = factor + d_entropy[:, None] * (logprobs + entropy[:, None])
    return logprobs.exp_().mul_(-factor)


class Sliced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Logits,
        slices: list[slice],
        targets: Tensor,
        with_entropy: bool,
        fuse: bool,
        states: Tensor,
        *layer: Tensor,
    ) -> tuple[Tensor, Tensor]:
        # For each slice, as if it were the whole vocabulary: (slices, R)
        totals, within, entropies = states.new_empty(3, len(slices), len(states), dtype=torch.float)
        holds = torch.empty_like(totals, dtype=torch.bool)
        score = compiled(score_slice) if fuse else score_slice
        for i, part in enumerate(slices):
            z, (column, holds[i]) = logits(states, *(x[part] for x in layer)), locate(targets, part)
            within[i], entropies[i], totals[i] = score(z.detach(), column, with_entropy)
        shares = totals.log_softmax(dim=0)  # the log-prob of each slice
        chosen = torch.where(holds, within + shares, 0).sum(dim=0)
        entropy = torch.zeros_like(chosen)
        if with_entropy:
            entropy = (shares.exp() * (entropies - shares)).sum(dim=0)
        ctx.logits, ctx.slices, ctx.with_entropy, ctx.fuse = logits, slices, with_entropy, fuse
        ctx.save_for_backward(targets, shares, entropy, states, *layer)
        return chosen, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        targets, shares, entropy, states, *layer = ctx.saved_tensors
        d_chosen = outer[0].clone()  # or a view and a whole tensor would each be compiled for
        d_entropy = outer[1] if ctx.with_entropy else None
        spread = compiled(spread_gradient) if ctx.fuse else spread_gradient
        layer_learns = any(x.requires_grad for x in layer)
        d_states = torch.zeros_like(states, dtype=torch.float32)
        d_layer = [torch.empty_like(x) for x in layer if layer_learns]
        for part, share in zip(ctx.slices, shares, strict=True):
            inputs = [states.detach().requires_grad_()]
            inputs += [x[part].detach().requires_grad_(layer_learns) for x in layer]
            with torch.enable_grad():
                z = ctx.logits(*inputs)
            column, holds = locate(targets, part)
            d_z = spread(z.detach(), share.clone(), d_chosen, entropy.detach(), d_entropy)
            d_z.scatter_add_(1, column[:, None], (d_chosen * holds)[:, None])
            found = torch.autograd.grad(z, inputs if layer_learns else inputs[:1], d_z)
            d_states += found[0]
            for whole, rows in zip(d_layer, found[1:], strict=True):
                whole[part] = rows
        returned = d_layer if layer_learns else [None] * len(layer)
        return None, None, None, None, None, d_states.to(states.dtype), *returned


def without_products() -> saved_tensors_hooks:
    """Do not keep a product or a SiLU: the step that made it keeps its inputs anyway.

    In a Llama's norms and MLPs, that is two fifths of all activations, for no matrix product.
    """
    return saved_tensors_hooks(recipe_for, lambda recipe: recipe())


def release_holes(states: Tensor) -> None:
    """What that drops leaves holes in glibc's heap, nearly as large as all that is kept."""
    if states.requires_grad and states.shape[-1] >= NARROWEST and states.is_cpu:
        trim_heap()


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def recipe_for(tensor: Tensor) -> Recipe:
    source = tensor if tensor._base is None else tensor._base  # a linear layer keeps a flat view
    is_wide = type(source) is Tensor and source.dim() and source.shape[-1] >= NARROWEST
    make = cheap_step(source) if is_wide else None
    if make is None:
        return tensor.detach().detach  # without its node, which may be the one that holds this
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: make().contiguous().as_strided(*view)


def cheap_step(result: Tensor) -> Recipe | None:
    node: Any = result.grad_fn
    if node is None or result._version or not result.is_contiguous():
        return None
    if node.name() == "SiluBackward0":
        return lambda: torch.nn.functional.silu(node._saved_self)
    # A product keeps each factor only if the other one needs a gradient.
    if node.name() == "MulBackward0" and all(earlier for earlier, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    return None
