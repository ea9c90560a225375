"""Log-probs and entropy from final states, without ever holding all tokens' logits.

The vocabulary is taken a slice at a time, and in backward each slice's logits are computed again.
Slicing the tokens instead would write the whole output layer's gradient once for each slice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LOGITS_PER_SLICE = {"cpu": 2**21, "accelerator": 2**24}  # a CPU gains by staying in its cache

Logits = Callable[..., Tensor]  # states (R, width) and rows of the output layer, to (R, rows)


def from_logits(logits: Tensor, targets: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor]:
    """Each target's log-prob, and the entropy (0 unless asked for)."""
    logprobs = logits.log_softmax(dim=-1)  # (R, V)
    chosen = logprobs.gather(1, targets[:, None])[:, 0].clone()  # FSDP warns of a view
    if not with_entropy:
        return chosen, torch.zeros_like(chosen)
    return chosen, -(logprobs.exp() * logprobs).sum(dim=-1)


def from_states(
    logits: Logits, targets: Tensor, with_entropy: bool, states: Tensor, *layer: Tensor
) -> tuple[Tensor, Tensor]:
    """The same, given the output layer's weight and any bias."""
    budget = LOGITS_PER_SLICE["cpu" if states.is_cpu else "accelerator"]
    size, vocabulary = max(1, budget // len(states)), len(layer[0])
    if size >= vocabulary:
        return from_logits(logits(states, *layer), targets, with_entropy)
    slices = [slice(start, min(start + size, vocabulary)) for start in range(0, vocabulary, size)]
    return Sliced.apply(logits, slices, targets, with_entropy, states, *layer)


def locate(targets: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the slice, and whether it lies in the slice at all."""
    nearest = targets.clamp(part.start, part.stop - 1)
    return nearest - part.start, nearest == targets


class Sliced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Logits,
        slices: list[slice],
        targets: Tensor,
        with_entropy: bool,
        states: Tensor,
        *layer: Tensor,
    ) -> tuple[Tensor, Tensor]:
        # For each slice, as if it were the whole vocabulary: (slices, R)
        totals, within, entropies = states.new_empty(
            3, len(slices), len(states), dtype=torch.float32
        )
        holds = torch.empty_like(totals, dtype=torch.bool)
        for i, part in enumerate(slices):
            z, (column, holds[i]) = logits(states, *(x[part] for x in layer)), locate(targets, part)
            within[i], entropies[i] = from_logits(z, column, with_entropy)
            totals[i] = z.gather(1, column[:, None])[:, 0] - within[i]  # log of the sum of exp(z)
        shares = totals.log_softmax(dim=0)  # the log-prob of each slice
        chosen = torch.where(holds, within + shares, 0).sum(dim=0)
        entropy = with_entropy * (shares.exp() * (entropies - shares)).sum(dim=0)
        ctx.logits, ctx.slices, ctx.with_entropy = logits, slices, with_entropy
        ctx.save_for_backward(targets, shares, entropy, states, *layer)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        targets, shares, entropy, states, *layer = ctx.saved_tensors
        d_chosen, d_entropy = (gradient[:, None] for gradient in outer)
        layer_learns = layer[0].requires_grad
        d_states = torch.zeros_like(states, dtype=torch.float32)
        # The layer's gradient is large, and would be held through all of backward. Where one is
        # being accumulated already, the slices go straight into that.
        in_place = all(x.is_leaf and x.grad is not None for x in layer)
        d_layer = [x.grad if in_place else torch.zeros_like(x) for x in layer if layer_learns]
        for part, share in zip(ctx.slices, shares, strict=True):
            inputs = [states.detach().requires_grad_()]
            inputs += [x[part].detach().requires_grad_(layer_learns) for x in layer]
            with torch.enable_grad():
                z = ctx.logits(*inputs)
            # With p = softmax(z): d log p[t] / dz = onehot(t) - p, and dH / dz = -p (log p + H).
            logprobs = z.log_softmax(dim=-1).add_(share[:, None])
            factor = d_chosen
            if ctx.with_entropy:
                factor = factor + d_entropy * (logprobs + entropy[:, None])
            column, holds = locate(targets, part)
            d_z = logprobs.exp_().mul_(-factor)
            d_z.scatter_add_(1, column[:, None], d_chosen * holds[:, None])
            found = torch.autograd.grad(z, inputs if layer_learns else inputs[:1], d_z)
            d_states += found[0]
            for whole, rows in zip(d_layer, found[1:], strict=True):
                whole[part] += rows
        returned = d_layer if layer_learns and not in_place else [None] * len(layer)
        return None, None, None, None, d_states.to(states.dtype), *returned
