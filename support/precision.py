"""Which weights bf16 compute rounds, and autocast for those that torch's own leaves out."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

LINEAR = (nn.Linear, Conv1D)  # the second is GPT-2's


def is_matrix(module: nn.Module, parameter: Tensor) -> bool:
    """Whether bf16 compute rounds it at every use, so that storing it in bf16 changes no result.

    A linear layer's bias counts too. A norm's weights do not, nor those of an unknown layer.
    """
    is_experts = type(module).__name__.endswith("Experts") and parameter.dim() == 3
    return is_experts or type(module) in (*LINEAR, nn.Embedding)


def matrices(model: nn.Module) -> list[nn.Parameter]:
    owned = [(module, p) for module in model.modules() for p in module.parameters(recurse=False)]
    others = {p for module, p in owned if not is_matrix(module, p)}  # tied ones have two owners
    return [parameter for parameter in model.parameters() if parameter not in others]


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
