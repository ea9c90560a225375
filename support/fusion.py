"""torch.compile, which fuses a function's elementwise operations into a few kernels.

It is applied to one layer's code, and not to a whole model, so that all layers share one result.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.fx.experimental import _config as shapes

INDUCTOR: dict[str, Any] = {
    # Round to bf16 wherever eager code does. Under large biases, such as Qwen2.5's, a sampler and
    # a trainer agree only if they round queries and keys alike.
    "emulate_precision_casts": True,
    "triton.mix_order_reduction": False,  # it holds for some lengths only, and recompiles at others
}
MOST_VARIANTS = 64  # of one function: for training and decoding, each network, and each later run


@cache
def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """One compilation serves all lengths but 1."""
    fused = torch.compile(function, dynamic=True, options=INDUCTOR | options)

    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS, specialize_float=True),
            # Or sizes that are equal by chance would have to stay so.
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return fused(*args, **kwargs)

    return call


def compiled_layer(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return compiled(type(layer).forward)(layer, *args, **kwargs)
