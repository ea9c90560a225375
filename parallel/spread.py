"""Hold a network between loading and sharding: each rank has only some rows of each matrix.

transformers reads just those rows from the files, and they wait in host memory. The parameter
itself is hollow: it has its shape, dtype and device, and one NaN for storage. The ranks put a
layer together whenever it runs, so the start-up comparisons work on a model that no device holds.
Every rank must make the same calls here, in the same order.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.conversion_mapping import get_model_conversion_mapping


def can_read_rows(skeleton: nn.Module) -> bool:
    """Whether each rank can read just its own rows from the files.

    Not if loading converts or quantizes the weights, or if a rank would get no expert.
    """
    steps = (getattr(rule, "operations", []) for rule in get_model_conversion_mapping(skeleton))
    only_stacks_experts = all(type(own[0]).__name__ == "MergeModulelist" for own in steps if own)
    enough_experts = all(has_rows_for_all(p) for p in skeleton.parameters() if p.dim() > 2)
    is_quantized = getattr(skeleton.config, "quantization_config", None)
    return only_stacks_experts and enough_experts and not is_quantized


def has_rows_for_all(weight: Tensor) -> bool:
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return len(weight.chunk(ranks)) == ranks


def reading_rows() -> AbstractContextManager[object]:
    """Around from_pretrained, which reads only this rank's part of a placeholder DTensor."""
    world: Any = dist.group.WORLD
    mesh = DeviceMesh.from_group(world, "cpu")

    def split(_: nn.Module, __: str, module: nn.Module | None) -> None:
        if module is None:
            return
        for name, p in module.named_parameters(recurse=False):
            is_new_matrix = p.is_meta and p.dim() > 1 and not isinstance(p, DTensor)
            if is_new_matrix and has_rows_for_all(p):
                rows = distribute_tensor(p, mesh, [Shard(0)], src_data_rank=None)
                setattr(module, name, nn.Parameter(rows, p.requires_grad))

    return register_module_module_registration_hook(split)


def keep_rows(
    model: nn.Module, layers: list[nn.Module], device: torch.device, least: torch.dtype
) -> None:
    """Hollow out the layers' matrices, whether they were read in part or whole.

    Parameters are widened to the precision `least`. Rows stay as narrow as they were read.
    """
    inside = {p for layer in layers for p in layer.parameters()}
    new: dict[Any, nn.Parameter] = {}
    for p in model.parameters():
        dtype = torch.promote_types(p.dtype, least) if p.is_floating_point() else p.dtype
        if isinstance(p, DTensor):
            new[p] = hollow(p, p.to_local(), device, dtype)
        elif p in inside and p.dim() > 1:
            mine = p.chunk(dist.get_world_size())[dist.get_rank() :]
            new[p] = hollow(p, mine[0] if mine else p[:0], device, dtype)
        else:  # a copy too, since one view would keep a whole file mapped
            new[p] = nn.Parameter(p.detach().to(dtype, copy=True), p.requires_grad)
    replace(model, new)


def hollow(like: Tensor, rows: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    nothing = torch.full((), torch.nan, dtype=dtype, device=device).expand(like.shape)
    parameter = nn.Parameter(nothing, like.requires_grad)
    vars(parameter)["rows"] = rows.detach().clone()
    return parameter


def is_hollow(tensor: Tensor) -> bool:
    return "rows" in vars(tensor)


def gather(parameter: Tensor) -> Tensor:
    """A hollow parameter's full value. Broadcasts, unlike an all-gather, need no second copy."""
    whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    for owner, rows in enumerate(whole.chunk(dist.get_world_size())):
        if owner == dist.get_rank():
            rows.copy_(vars(parameter)["rows"])
        dist.broadcast(rows, owner)
    return whole


def make_ends_whole(model: nn.Module, layers: list[nn.Module]) -> None:
    """The embeddings, the output layer and whatever else lies outside the layers."""
    inside = {p for layer in layers for p in layer.parameters()}
    make_whole(p for p in model.parameters() if p not in inside)


def make_whole(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in filter(is_hollow, parameters):
        parameter.data = gather(parameter)
        del vars(parameter)["rows"]


@contextmanager
def gathered(layer: nn.Module) -> Iterator[None]:
    whole = {p: nn.Parameter(gather(p), False) for p in layer.parameters() if is_hollow(p)}
    try:
        replace(layer, whole)
        yield
    finally:
        replace(layer, {own: p for p, own in whole.items()})


def replace(model: nn.Module, new: dict[nn.Parameter, nn.Parameter]) -> None:
    for module in model.modules():
        for name, p in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new.get(p, p))
