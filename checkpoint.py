"""Save and resume. A checkpoint is the trained weights, Adam's state and the KL coefficient.

Prompts and random numbers follow from the seed and the step, so they need no saving. Each rank
writes the rows that it holds and reads the rows that it needs, so any number of ranks and any shard
mode can resume. Nothing is pickled, which rules out torch's distributed checkpoints.
"""

import contextlib
import json
import re
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

import distributed
from config import UserError, require
from console import say
from learner import Learner
from run_folder import MARKER, flush, replacing

FORMAT = 1
OWN_FILE = re.compile(rf"rank-\d+\.safetensors|\.?{MARKER}(\.partial|\.damaged)?|\.tmp\w{{6}}")

Pieces = list[tuple[int, Any]]  # of one tensor: each one's first row, and a view of it on disk


def write_marker(folder: Path, step: int, **state: Any) -> None:
    with replacing(folder / MARKER) as path:
        path.write_text(json.dumps({"format": FORMAT, "step": step, **state}) + "\n", "utf-8")


def read_marker(folder: Path) -> dict[str, Any]:
    """Empty unless the folder is complete and its marker whole."""
    try:
        marker = json.loads((folder / MARKER).read_text("utf-8"))
        is_newer = marker["format"] > FORMAT
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}
    require(
        not is_newer,
        f"{folder} has format {marker['format']}, and this version reads up to {FORMAT}: "
        "upgrade flatzero",
    )
    return marker


def folders(run: Path) -> dict[int, Path]:
    """By step, oldest first. A copy that a user has given another name is theirs."""
    found = [p for p in run.glob("checkpoints/step-*") if re.fullmatch(r"step-[1-9]\d*", p.name)]
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))


def complete_steps(run: Path) -> list[int]:
    return [step for step, folder in folders(run).items() if read_marker(folder)]


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(2**24):
            total = zlib.crc32(piece, total)
    return total


def my_tensors(learner: Learner) -> dict[str, Tensor]:
    """What this rank writes, as ROLE/PARAMETER/KIND@FIRST_ROW."""
    tensors = {}
    for role, network in learner.trained().items():
        state = learner.own_state(network)
        for name, parameter in network.named_parameters():
            is_first = parameter.requires_grad and distributed.holds_first_copy(parameter)
            kinds: dict[str, Tensor] = {"weight": parameter} if is_first else {}
            if is_first or learner.splits_state(network):
                kinds |= state.get(parameter, {})
            for kind, tensor in kinds.items():
                rows, first = distributed.local_rows(tensor)
                if len(rows):
                    tensors[f"{role}/{name}/{kind}@{first}"] = rows.contiguous()
    return tensors


def save(run: Path, step: int, learner: Learner, data: dict[str, str], keep: int) -> None:
    """`data` has the fingerprints of the run's rows."""
    folder = run / "checkpoints" / f"step-{step}"
    if step == 0 or distributed.main_only(read_marker)(folder):
        return
    path, written, problems = folder / f"rank-{distributed.rank()}.safetensors", [], []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if tensors := my_tensors(learner):
            save_file(tensors, path)
            flush(path)
            written.append((path.name, checksum(path)))
    except (OSError, SafetensorError) as error:
        problems.append(str(error))
    if problems := distributed.gather(problems):
        distributed.main_only(delete)(folder)
        raise UserError(
            f"cannot write {folder}: {problems[0]}. Earlier checkpoints are intact, and the same "
            "command goes on from the newest"
        )
    files = dict(distributed.gather(written))
    complete(run, step, keep, files=files, data=data, kl_coef=learner.kl_coef)


@distributed.main_only
def complete(run: Path, step: int, keep: int, **state: Any) -> None:
    for name in ("metrics.jsonl", "samples.jsonl"):  # no checkpoint may be ahead of the logs
        flush(run / name)
    write_marker(folders(run)[step], step, **state)
    kept = complete_steps(run)[-keep:]
    for old, folder in folders(run).items():
        if old < step and old not in kept:
            delete(folder)


def delete(folder: Path) -> None:
    """Only what a run writes, and the marker first, so that a part is never taken for the whole."""
    with contextlib.suppress(OSError):  # at the latest, if a user has put files of their own there
        (folder / MARKER).unlink(missing_ok=True)
        for path in folder.iterdir():
            if OWN_FILE.fullmatch(path.name):
                path.unlink()
        folder.rmdir()


def damage(folder: Path) -> str | None:
    marker = read_marker(folder)
    if not marker.keys() >= {"files", "data", "kl_coef"}:
        return f"{MARKER} cannot be read"
    for name, expected in marker["files"].items():
        if not (folder / name).is_file() or checksum(folder / name) != expected:
            return f"{name} is missing, cut short or corrupt"
    return None


@distributed.main_only
def newest_intact(run: Path, data: dict[str, str]) -> int:
    """The step to resume after, or 0. `data` must be what that checkpoint was trained on."""
    damaged: list[Path] = []
    for step, folder in reversed(folders(run).items()):
        if not (folder / MARKER).exists():
            continue
        if problem := damage(folder):
            say(f"warning: {folder} is passed over: {problem}")
            damaged.append(folder)
            continue
        before = read_marker(folder)["data"]
        changes = [f"{k} was {before[k]}, is now {data[k]}" for k in data if data[k] != before[k]]
        require(not changes, f"{run} holds a run on other data ({'; '.join(changes)})")
        for bad in damaged:
            (bad / MARKER).replace(bad / f"{MARKER}.damaged")
        return step
    require(not damaged, f"{run} has no intact checkpoint. Delete its checkpoints/ to start over")
    return 0


@torch.no_grad()
def load(run: Path, step: int, learner: Learner) -> None:
    folder = folders(run)[step]
    marker = read_marker(folder)
    saved: dict[str, Pieces] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        for name in marker["files"]:
            file = stack.enter_context(safe_open(folder / name, "pt"))
            for key in file.keys():  # noqa: SIM118
                tensor, _, first = key.rpartition("@")
                saved[tensor].append((int(first), file.get_slice(key)))
        for role, network in learner.trained().items():
            trained = {f"{role}/{n}": p for n, p in network.named_parameters() if p.requires_grad}
            state = learner.own_state(network)
            for key, parameter in trained.items():
                require(
                    shape(saved[f"{key}/weight"]) == (list(parameter.shape) or [1]),
                    f"{folder} does not fit {key}: the model has changed since the run began",
                )
                fill(parameter, saved[f"{key}/weight"])
                if parameter in state and saved[f"{key}/step"]:  # none before the first update
                    count = saved[f"{key}/step"][0][1][:]
                    state[parameter]["step"] = count[0].to(parameter.device, copy=True)
                    for kind in ("exp_avg", "exp_avg_sq"):
                        state[parameter][kind] = torch.zeros_like(parameter)
                        fill(state[parameter][kind], saved[f"{key}/{kind}"])
    learner.kl_coef = marker["kl_coef"]


def shape(pieces: Pieces) -> list[int]:
    shapes = [piece.get_shape() for _, piece in pieces]
    return [sum(rows for rows, *_ in shapes), *shapes[0][1:]] if shapes else []


def fill(tensor: Tensor, pieces: Pieces) -> None:
    rows, mine = distributed.local_rows(tensor)
    for first, piece in pieces:
        start, end = max(first, mine), min(first + piece.get_shape()[0], mine + len(rows))
        if start < end:
            rows[start - mine : end - mine] = piece[start - first : end - first]
