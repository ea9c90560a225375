"""Save and resume. A checkpoint is the weights, Adam's state, the KL coefficient and the step.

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
from learner import Learner
from model import Network, Policy
from pretrained import save_pretrained
from run_folder import replacing

FORMAT = 1
MARKER = "flatzero.json"


def write_marker(folder: Path, step: int, **state: float) -> None:
    marker = {"format": FORMAT, "step": step, **state}
    (folder / MARKER).write_text(json.dumps(marker) + "\n", "utf-8")


def read_marker(folder: Path) -> dict[str, Any]:
    return json.loads((folder / MARKER).read_text("utf-8"))


def saved_step(folder: Path) -> int:
    """The step at which `folder` was saved, or 0 if it is not complete."""
    if not (folder / MARKER).is_file():
        return 0
    marker = read_marker(folder)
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


def trained_networks(learner: Learner) -> dict[str, Network]:
    networks = {"policy": learner.policy, "critic": learner.critic}
    return {role: network for role, network in networks.items() if network is not None}


@distributed.main_only
def save(run: Path, step: int, learner: Learner, keep: int) -> None:
    with replacing(run / "checkpoints" / f"step-{step}") as folder:
        folder.mkdir(parents=True)
        for role, network in trained_networks(learner).items():
            weights = {name: p.contiguous() for name, p in network.named_parameters()}
            adam = {
                f"{name}/{kind}": tensor.contiguous()
                for name, parameter in network.named_parameters()
                for kind, tensor in learner.optimizers[network].state.get(parameter, {}).items()
            }
            save_file(weights, folder / f"{role}.safetensors")
            save_file(adam, folder / f"{role}-optimizer.safetensors")
        write_marker(folder, step, kl_coef=learner.kl_coef)
    for old in complete_checkpoints(run)[:-keep]:
        (old / MARKER).unlink()  # first, so that a half-deleted one is never taken for whole
        shutil.rmtree(old)


@torch.no_grad()
def resume(run: Path, learner: Learner) -> int:
    """Load the newest complete checkpoint, and return its step: 0 if there is none."""
    checkpoints = complete_checkpoints(run)
    if not checkpoints:
        return 0
    folder = checkpoints[-1]
    for role, network in trained_networks(learner).items():
        parameters = dict(network.named_parameters())
        weights = load_file(folder / f"{role}.safetensors")
        shapes = {name: parameter.shape for name, parameter in parameters.items()}
        require(
            {name: weight.shape for name, weight in weights.items()} == shapes,
            f"{folder} does not fit the {role}, whose model has changed since the run began",
        )
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
        state = learner.optimizers[network].state
        for key, tensor in load_file(folder / f"{role}-optimizer.safetensors").items():
            name, kind = key.rsplit("/", 1)
            state[parameters[name]][kind] = tensor.to(network.device, copy=True)
    learner.kl_coef = read_marker(folder)["kl_coef"]
    return saved_step(folder)


@distributed.main_only
def save_final(run: Path, step: int, policy: Policy, tokenizer: Any) -> None:
    with replacing(run / "final") as folder:
        save_pretrained(policy, tokenizer, folder)
        write_marker(folder, step)
