"""The run folder and its checkpoints: claim, save and resume, so that a crash loses nothing.

A checkpoint is the trained weights, Adam's state and the KL coefficient. Prompts and random numbers
follow from the seed and the step, so they need no saving. Each rank writes the rows that it holds
and reads the rows that it needs, so any number of ranks and any shard mode can resume. Nothing is
pickled, which rules out torch's distributed checkpoints.
"""

import errno
import itertools
import json
import os
import re
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import torch
import yaml
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

import distributed
import model
from config import IN_MEMORY, Config, UserError, require, settings
from support import cli, readers
from support.console import say
from update import Learner

FORMAT = 1
MARKER = "flatzero.json"  # in a checkpoint or final/, written last
LOCK = ".flatzero.lock"
SECONDS_FOR_LOCK = 2  # the ranks of a killed job take a moment to notice
ENTRIES = ["config.yaml", "metrics.jsonl", "samples.jsonl", "curves.png", "eval", "checkpoints"]
ENTRIES += ["init", "final", "tensorboard", "wandb"]
OWN_FILE = re.compile(rf"rank-\d+\.safetensors|\.?{MARKER}(\.partial|\.damaged)?|\.tmp\w{{6}}")

Pieces = list[tuple[int, Any]]  # of one tensor: each one's first row, and a view of it on disk


@contextmanager
def claimed(out: str | None, prefix: str = "") -> Iterator[Path]:
    """`out`, or a new folder, locked against other jobs. A new one that stays empty is removed."""
    with ExitStack() as stack:
        folder = distributed.main_only(claim)(out, prefix, stack)
        try:
            yield folder
        except OSError as error:
            name = os.fsdecode(error.filename or os.sep)
            is_inside = Path(os.path.abspath(name)).is_relative_to(os.path.abspath(folder))
            if folder.exists() and not is_inside and error.errno != errno.EROFS:
                raise
            cause = f"{name}: {error.strerror}" if folder.exists() else "it has vanished"
            raise UserError(f"out: cannot write to {folder}: {cause}") from None


def claim(out: str | None, prefix: str, stack: ExitStack) -> Path:
    try:
        folder = Path(out).expanduser() if out else new_folder(Path("runs"), prefix)
        require(not folder.is_file(), f"out: {folder} is a file, not a folder")
        if not (out and folder.exists()):
            stack.callback(remove_if_unused, folder)
        folder.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its process ends, however that happens.
        stack.enter_context(filelock.FileLock(folder / LOCK, timeout=SECONDS_FOR_LOCK))
    except filelock.Timeout:
        stack.pop_all()
        raise UserError(f"out: another job is using {folder}") from None
    except OSError as error:
        raise UserError(f"out: cannot write to {error.filename}: {error.strerror}") from None
    return folder


def remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if set(os.listdir(folder)) <= {LOCK}:
            (folder / LOCK).unlink(missing_ok=True)
            folder.rmdir()


def new_folder(parent: Path, prefix: str) -> Path:
    parent.mkdir(exist_ok=True)
    name = prefix + time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def check_folder(config: Config, folder: Path) -> None:
    """Refuse a folder that holds another run, or files that this run would overwrite."""
    saved = folder / "config.yaml"
    if not cli.is_run_config(saved):
        taken = [name for name in ENTRIES if (folder / name).exists()]
        require(not taken, f"out: {folder} holds {', '.join(taken)} but no run: choose another")
        return
    before = {key: value for key, _, value in settings(config_as_trained(folder))}
    if (marker := newest_marker(folder)) and "settings" not in marker:
        before["data.columns"] = config.data.columns  # to turn off what b975e4d did not read
    changes = [
        f"{key} was {before[key]!r}, is now {value!r}"
        for key, spec, value in settings(config)
        if not spec.metadata["may_change"] and not cli.is_same_setting(key, before[key], value)
    ]
    require(
        not changes,
        f"{folder} holds a run with other settings ({'; '.join(changes)}). Choose another out, "
        f"or pass {saved} as CONFIG, with no edits to those, to resume that run",
    )


def fixed_settings(config: Config | None) -> dict[str, Any]:
    """For a marker, since anyone can edit config.yaml."""
    listed = settings(config) if config else ()
    return {key: cli.portable(key, v) for key, spec, v in listed if not spec.metadata["may_change"]}


def newest_marker(run: Path) -> dict[str, Any]:
    markers = map(read_marker, [*reversed(folders(run).values()), run / "final"])
    return next(filter(None, markers), {})


def config_as_trained(run: Path) -> Config:
    config = cli.load_config([str(run / "config.yaml")])
    for key, value in newest_marker(run).get("settings", {}).items():
        if key in cli.SPECS:
            cli.assign(config, key, cli.as_text(value))
    return config


def has_its_files(run: Path, config: Config) -> bool:
    """Whether data.train can be read, and is what the run's checkpoints say that it was."""
    with suppress(UserError, OSError):
        if not any(source.startswith(IN_MEMORY) for source in config.data.train):
            now = readers.digest(config.data.train, "train")
            return newest_marker(run).get("data", {}).get("data.train", now).endswith(now)
    return False


def write_config(config: Config, target: Path, header: str = cli.RUN_HEADER) -> None:
    values = asdict(config)
    del values["out"]
    for section, name in (key.split(".") for key in cli.PATH_KEYS):
        values[section][name] = cli.portable(f"{section}.{name}", values[section][name])
    with replacing(target) as path:
        path.write_text(f"{header}\n{yaml.safe_dump(values, sort_keys=False)}", "utf-8")


def flush(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path at which to write a file or folder. It becomes `target` only once it is whole."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
        files = [path for path in partial.rglob("*") if path.is_file()] or [partial]
        for path in files:
            flush(path)
        if not target.is_dir():
            partial.replace(target)
            return
        # File by file, because what a user has put there must stay.
        (target / MARKER).unlink(missing_ok=True)
        for path in sorted(files, key=lambda path: path.name == MARKER):
            destination = target / path.relative_to(partial)
            destination.parent.mkdir(exist_ok=True)
            path.replace(destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        with suppress(OSError):
            partial.unlink()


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


def save(
    run: Path,
    step: int,
    learner: Learner,
    data: dict[str, str],
    keep: int,
    config: Config | None = None,
) -> None:
    """`data` has the fingerprints of the run's rows and of the models that it began from."""
    folder = run / "checkpoints" / f"step-{step}"
    if step == 0 or distributed.main_only(read_marker)(folder):
        return
    path, written, problems = folder / f"rank-{distributed.rank()}.safetensors", [], []
    try:
        folder.parent.mkdir(exist_ok=True)  # but not the run's own, if that has vanished
        folder.mkdir(exist_ok=True)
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
    state = {"data": data, "settings": fixed_settings(config), "kl_coef": learner.kl_coef}
    complete(run, step, keep, files=files, **state)


def save_final(run: Path, step: int, policy: model.Policy, tokenizer: Any, **origin: Any) -> None:
    """`origin` goes into the marker, as it does into a checkpoint's."""
    is_main = distributed.rank() == 0
    weights = {name: w.cpu().float() for name, w in model.merged_weights(policy) if is_main}

    @distributed.main_only
    def write() -> None:
        with replacing(run / "final") as folder:
            folder.mkdir()  # transformers would make a run folder that has vanished
            try:
                model.save_pretrained(policy, tokenizer, folder, weights)
            except SafetensorError as error:
                raise UserError(f"cannot write {run / 'final'}: {error}") from None
            write_marker(folder, step, **origin)

    write()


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
    with suppress(OSError):  # at the latest, if a user has put files of their own there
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


def check_fingerprints(run: Path, step: int, now: dict[str, str], otherwise: str) -> None:
    """By the hash that ends each: another release may find more usable rows in the same file."""
    before = read_marker(folders(run)[step])["data"]
    changed = [key for key in now if before.get(key, now[key])[-16:] != now[key][-16:]]
    changes = "; ".join(f"{key} was {before[key]}, is now {now[key]}" for key in changed)
    require(not changes, f"{run} holds a run {otherwise} ({changes})")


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
        check_fingerprints(run, step, data, "on other data")
        for bad in damaged:
            (bad / MARKER).replace(bad / f"{MARKER}.damaged")
        return step
    require(not damaged, f"{run} has no intact checkpoint. Delete its checkpoints/ to start over")
    return 0


@torch.no_grad()
def restore(run: Path, step: int, learner: Learner) -> None:
    folder = folders(run)[step]
    marker = read_marker(folder)
    saved: dict[str, Pieces] = defaultdict(list)
    with ExitStack() as stack:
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
