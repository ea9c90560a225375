"""The run folder: claiming one, and writing into it so that a crash loses nothing."""

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import filelock
import yaml

import cli
import distributed
from config import Config, UserError, require, settings

MARKER = "flatzero.json"  # in a checkpoint or final/, written last
LOCK = ".flatzero.lock"
SECONDS_FOR_LOCK = 2  # the ranks of a killed job take a moment to notice
ENTRIES = ["config.yaml", "metrics.jsonl", "samples.jsonl", "curves.png", "eval", "checkpoints"]
ENTRIES += ["init", "final", "tensorboard", "wandb"]


@contextmanager
def claimed(out: str | None, prefix: str = "") -> Iterator[Path]:
    """`out`, or a new folder, locked against other jobs. A new one that stays empty is removed."""
    with ExitStack() as stack:
        yield distributed.main_only(claim)(out, prefix, stack)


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


def check(config: Config, folder: Path) -> None:
    """Refuse a folder that holds another run, or files that this run would overwrite."""
    saved = folder / "config.yaml"
    if not cli.is_run_config(saved):
        taken = [name for name in ENTRIES if (folder / name).exists()]
        require(not taken, f"out: {folder} holds {', '.join(taken)} but no run: choose another")
        return
    before = {key: value for key, _, value in settings(cli.load_config([str(saved)]))}
    changes = [
        f"{key} was {before[key]!r}, is now {value!r}"
        for key, spec, value in settings(config)
        if value != before[key] and not spec.metadata["may_change"]
    ]
    require(
        not changes,
        f"{folder} holds a run with other settings ({'; '.join(changes)}). Choose another out, "
        f"or pass {saved} as CONFIG to resume that run",
    )


@distributed.main_only
def record(config: Config, target: Path, header: str = cli.RUN_HEADER) -> None:
    values = asdict(config)
    del values["out"]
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
