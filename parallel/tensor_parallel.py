"""parallel.tensor: ranks that share each layer, split by the model's own plan in transformers.

Such a group must run the same tokens, but only inside the network's body. `pooled` joins the ranks'
inputs on the way in, and hands each its own states on the way out. So the output layer, the loss
and every sum over ranks are those of plain data parallelism, and know nothing of this file.
"""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from config import require

ROW_MULTIPLE = 64  # for each new shape, DTensor makes a plan, and keeps its 0.4 MB for good
FILLER = [([0], [0])]  # the pass of a rank that has no batch, whose result counts for nothing
# transformers' names. The last is a norm over one head, such as Qwen3's on queries and keys: each
# rank runs it on other rows, so that its gradient is a sum over the ranks.
STYLES: dict[str, Any] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    "replicated_with_grad_allreduce": partial(
        SequenceParallel, sequence_dim=0, use_local_output=True
    ),
}


def plan_for(lm: Any, layer: nn.Module) -> dict[str, str]:
    """The style of each module or parameter of the layer that the model's plan names."""
    plan = getattr(lm.config.get_text_config(), "base_model_tp_plan", None) or {}
    rules = {key.partition(".*.")[2]: style for key, style in plan.items() if ".*." in key}
    names = [name for name, _ in chain(layer.named_modules(), layer.named_parameters())]
    return {name: style for name in names for rule, style in rules.items() if fnmatch(name, rule)}


def planned_size(lm: Any, layer: nn.Module) -> int:
    planned = tuple(f"{name}." for name in plan_for(lm, layer))
    return sum(p.numel() for name, p in layer.named_parameters() if name.startswith(planned))


def check(lm: Any, layers: list[nn.Module], size: int, name: str) -> None:
    """Refuse a model that `size` ranks cannot split. Needs its shapes only, not its weights."""
    text, refusal = lm.config.get_text_config(), f"parallel.tensor={size} cannot split {name}"
    plans = [plan_for(lm, layer) for layer in layers]
    require(
        any(plans),
        f"{refusal}: transformers has no tensor-parallel plan for {text.model_type} models. "
        "parallel.shard=full works on any model",
    )
    for shape in text.per_layer_config if text.is_heterogeneous else [text]:
        heads = getattr(shape, "num_attention_heads", 0)
        groups = getattr(shape, "num_key_value_heads", None) or heads
        require(
            heads % size == 0 and groups % size == 0,
            f"{refusal}: its {heads} attention heads and {groups} key/value heads must both "
            f"divide by {size}",
        )
    for layer, plan in zip(layers, plans, strict=True):
        problem = problem_with(layer, plan, size)
        require(not problem, f"{refusal}: {problem}. parallel.shard=full works on any model")


def problem_with(layer: nn.Module, plan: dict[str, str], size: int) -> str | None:
    modules, planned = dict(layer.named_modules()), tuple(f"{name}." for name in plan)
    for name, style in plan.items():
        module: Any = modules.get(name)
        is_linear = style.startswith(("colwise", "rowwise"))
        if style not in STYLES or module is None or (is_linear and type(module) is not nn.Linear):
            return f"its plan splits {name} as {style}, for which torch has no style"
        if is_linear:
            width = module.weight.shape[1 if style.startswith("rowwise") else 0]
            if width % size:
                return f"{name} is {width} wide, which does not divide by {size}"
        if style == "colwise":  # the rest of its block may get only this rank's columns as input
            block = name.rpartition(".")[0]
            for other, _ in modules[block].named_parameters(block):
                if not f"{other}.".startswith(planned):
                    return f"its plan does not say how the ranks share {other}"
    return None


def split(lm: Any, layer: nn.Module, mesh: DeviceMesh) -> None:
    styles: dict[str, Any] = {}
    for name, style in plan_for(lm, layer).items():
        parts = [""]
        if hasattr(layer.get_submodule(name), "lora_A"):  # B has a layer's outputs, A its inputs
            parts = [".base_layer", ".lora_B.*" if style.startswith("colwise") else ".lora_A.*"]
        styles |= {name + part: STYLES[style]() for part in parts}
    frozen = {name for name, p in layer.named_parameters() if not p.requires_grad}
    parallelize_module(layer, mesh, styles, src_data_rank=None)
    for name, parameter in layer.named_parameters():  # some versions of torch forget that
        parameter.requires_grad_(name not in frozen)
    for module in layer.modules():
        module.register_forward_hook(await_sum)


def await_sum(_: nn.Module, __: Any, output: Any) -> None:
    """Recomputation may stop before it reads a result, which torch would then keep for good."""
    if isinstance(output, AsyncCollectiveTensor):
        output.trigger_wait()


def pooled(body: Callable[[list[Any]], Tensor], group: Any, pairs: list[Any]) -> Tensor:
    """Run `body` on the pairs of the whole group, and return the states of this rank's replies."""
    parts: list[Any] = [None] * group.size()
    dist.all_gather_object(parts, pairs, group)
    if any(part != FILLER for part in parts):  # drop fillers: padded, each costs as much as a reply
        parts = [[] if part == FILLER else part for part in parts]
    states = body(list(chain(*parts)))
    if states.requires_grad:
        states.register_hook(partial(mean_over, group))
    mine = states.split([sum(len(reply) for _, reply in part) for part in parts])[group.rank()]
    return mine if len(mine) else states[:1]


def mean_over(group: Any, gradient: Tensor) -> Tensor:
    share = gradient / group.size()
    dist.all_reduce(share, group=group)
    return share


def connect(network: Any, group: Any, has_loss: bool) -> None:
    """Pool a sharded network's inputs, and make one divisor right for the weights at its ends.

    Before `pooled` hands the states out, each rank's gradient is that of the whole group, and
    after it, only its own part. Scaled by the group's size, the parts have the whole as their mean.
    """

    def scale(_: nn.Module, __: Any, outputs: Tensor | tuple[Tensor, ...]) -> None:
        if not isinstance(outputs, tuple):
            outputs = (outputs,)
        for output in outputs:
            if output is not None and output.requires_grad:
                output.register_hook(lambda gradient: group.size() * gradient)

    network.reply_states = partial(pooled, network.reply_states, group)
    if has_loss:  # an earlier stage of a pipeline gets the whole group's gradient
        network.register_forward_hook(scale)
    network.set_gradient_divide_factor(group.size())


def align_copies(network: Any, group: Any, ranks: int) -> None:
    """Copy one rank's gradients of unsplit weights to its group: GPUs may round them unequally."""
    for parameter in network.parameters():
        if parameter.grad is not None and parameter.device_mesh.size() < ranks:
            dist.broadcast(parameter.grad.to_local(), group=group, group_src=0)
