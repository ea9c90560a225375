"""Save and resume. A checkpoint is the weights, Adam's state and the step, and nothing else.

Prompts and random numbers follow from the seed and the step, so they need no saving. All ranks
hold the same state: rank 0 writes it, and any number of ranks can read it. Nothing is pickled.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import distributed
from config import require
from model import Policy, save_pretrained
from run_folder import replacing

FORMAT = 1
MARKER = "flatzero.json"


def write_marker(folder: Path, step: int) -> None:
    (folder / MARKER).write_text(json.dumps({"format": FORMAT, "step": step}) + "\n", "utf-8")


def saved_step(folder: Path) -> int:
    """The step at which `folder` was saved, or 0 if it is not complete."""
    if not (folder / MARKER).is_file():
        return 0
    marker = json.loads((folder / MARKER).read_text("utf-8"))
    require(
        marker["format"] <= FORMAT,
        f"{folder} has format {marker['format']}, and this version reads up to {FORMAT}: "
        "upgrade flatzero",
    )
    return marker["step"]


def complete_checkpoints(run: Path) -> list[Path]:
    """Oldest first. A copy that a user has given another name is theirs, and is left alone."""
    folders = [p for p in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", p.name)]
    return sorted(filter(saved_step, folders), key=saved_step)


@distributed.main_only
def save(run: Path, step: int, policy: Policy, optimizer: torch.optim.Optimizer, keep: int) -> None:
    parameters = dict(policy.lm.named_parameters())
    state = {
        f"{name}/{kind}": tensor.contiguous()
        for name, parameter in parameters.items()
        for kind, tensor in optimizer.state.get(parameter, {}).items()
    }
    with replacing(run / "checkpoints" / f"step-{step}") as folder:
        folder.mkdir(parents=True)
        save_file({k: p.contiguous() for k, p in parameters.items()}, folder / "policy.safetensors")
        save_file(state, folder / "optimizer.safetensors")
        write_marker(folder, step)
    for old in complete_checkpoints(run)[:-keep]:
        (old / MARKER).unlink()  # first, so that a half-deleted one is never taken for whole
        shutil.rmtree(old)


@torch.no_grad()
def resume(run: Path, policy: Policy, optimizer: torch.optim.Optimizer) -> int:
    """Load the newest complete checkpoint, and return its step: 0 if there is none."""
    checkpoints = complete_checkpoints(run)
    if not checkpoints:
        return 0
    folder = checkpoints[-1]
    parameters = dict(policy.lm.named_parameters())
    weights = load_file(folder / "policy.safetensors")
    require(
        {k: w.shape for k, w in weights.items()} == {k: p.shape for k, p in parameters.items()},
        f"{folder} does not fit the model: what model.path names has changed since the run began",
    )
    for name, parameter in parameters.items():
        parameter.copy_(weights[name])
    for key, tensor in load_file(folder / "optimizer.safetensors").items():
        name, kind = key.rsplit("/", 1)
        optimizer.state[parameters[name]][kind] = tensor.to(policy.device, copy=True)
    return saved_step(folder)


@distributed.main_only
def save_final(run: Path, step: int, policy: Policy, tokenizer: Any) -> None:
    with replacing(run / "final") as folder:
        save_pretrained(policy, tokenizer, folder)
        write_marker(folder, step)
