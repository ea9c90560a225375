"""Any optimizer's state, as the tensors and the JSON of a checkpoint.

What an optimizer keeps for a parameter is stored under its own name for it, with a mark:

    exp_avg        no mark: a tensor of the parameter's shape, which ranks share as they do that
    row_var:whole  any other tensor, as the one row of a larger one. `step` is that without a mark
    count:json     a number or the like, as one row of bytes
"""

import json
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from config import UserError

Settings = list[list[dict[str, Any]]]  # for each optimizer, of each parameter group


def inner(optimizer: Optimizer) -> Optimizer:
    """Under ZeRO-1, each rank has an optimizer inside, for some of the parameters."""
    return getattr(optimizer, "optim", optimizer)


def own_state(optimizers: list[Optimizer]) -> dict[Tensor, dict[str, Any]]:
    """For each parameter that this rank updates."""
    return {
        parameter: own.state[parameter]
        for own in map(inner, optimizers)
        for group in own.param_groups
        for parameter in group["params"]
    }


def is_json(value: Any) -> bool:
    """Whether it comes back as it is. A tuple, or a dict with numbers for keys, would not."""
    if isinstance(value, dict):
        return all(type(key) is str and is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(is_json, value))
    return value is None or isinstance(value, str | int | float)


def marked(parameter: Tensor, kind: str, value: Any) -> str:
    """The name under which it is stored."""
    if not isinstance(value, Tensor):
        if is_json(value):
            return f"{kind}:json"
        raise UserError(f"the optimizer's {kind} is neither a tensor nor JSON")
    if value.shape == parameter.shape and kind != "step":
        return kind
    if isinstance(parameter, DTensor) and (value.dim() or isinstance(value, DTensor)):
        raise UserError(
            f"the optimizer's {kind} has another shape than its weight, and so cannot be shared "
            "out under parallel.shard=full or parallel.tensor. Take parallel.shard=optimizer"
        )
    return kind if kind == "step" else f"{kind}:whole"


def is_like_parameter(name: str) -> bool:
    return name != "step" and ":" not in name


def as_tensor(name: str, value: Any) -> Tensor:
    if name.endswith(":json"):
        return torch.tensor([list(json.dumps(value).encode())], dtype=torch.uint8)
    return value if is_like_parameter(name) else value[None]


def from_row(name: str, row: Tensor, device: torch.device) -> Any:
    return json.loads(bytes(row.tolist())) if name.endswith(":json") else row.to(device, copy=True)


def settings_of(optimizers: list[Optimizer]) -> Settings:
    """As JSON gives them back. Some optimizers count their steps here."""
    left_out = ("params", "lr", "initial_lr")
    settings = [
        [{key: group[key] for key in group if key not in left_out} for group in own.param_groups]
        for own in map(inner, optimizers)
    ]
    try:
        return json.loads(json.dumps(settings))
    except TypeError as error:
        raise UserError(f"the optimizer's parameter groups must be JSON: {error}") from None


def check(optimizers: list[Optimizer]) -> None:
    settings_of(optimizers)
    for own in map(inner, optimizers):
        for parameter, state in own.state.items():
            if not isinstance(parameter, Tensor):
                raise UserError(f"the optimizer's state[{parameter!r}] belongs to no weight")
            for kind, value in state.items():
                marked(parameter, kind, value)


def described(optimizers: list[Optimizer], at_first: Settings) -> list[dict[str, Any]]:
    """Each one's class, and what it has changed in each of its groups."""
    found = []
    for optimizer, now, before in zip(optimizers, settings_of(optimizers), at_first, strict=True):
        changes = [
            {key: value for key, value in group.items() if key not in first or value != first[key]}
            for group, first in zip(now, before, strict=True)
        ]
        found.append({"kind": type(inner(optimizer)).__name__, "groups": changes})
    return found


def restore_groups(optimizers: list[Optimizer], saved: list[dict[str, Any]]) -> None:
    before = [f"{own['kind']} with {len(own['groups'])} group(s)" for own in saved]
    now = [f"{type(inner(o)).__name__} with {len(o.param_groups)} group(s)" for o in optimizers]
    if before != now:
        raise UserError(f"the run was trained by {', '.join(before)}, and now has {', '.join(now)}")
    for optimizer, own in zip(optimizers, saved, strict=True):
        for groups in optimizer.param_groups, inner(optimizer).param_groups:
            for group, changes in zip(groups, own["groups"], strict=True):
                group.update(changes)
