"""Keep fewer activations for backward, and compute the others again. The results are the same."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

NARROWEST = 256  # below this width, memory is no concern and elementwise work is most of the time

Recipe = Callable[[], Tensor]


def without_products() -> saved_tensors_hooks:
    """Do not keep a product or a SiLU: the step that made it keeps its inputs anyway.

    In a Llama's norms and MLPs, that is two fifths of all activations, for no matrix product.
    """
    return saved_tensors_hooks(recipe_for, lambda recipe: recipe())


def recipe_for(tensor: Tensor) -> Recipe:
    source = tensor if tensor._base is None else tensor._base  # a linear layer keeps a flat view
    make = cheap_step(source) if source.dim() and source.shape[-1] >= NARROWEST else None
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


def recompute(layers: Iterable[Any]) -> None:
    """Keep only each layer's input. transformers' own switch would need dropout to be on too."""

    def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)
