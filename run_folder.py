"""The run folder: finding or starting one, and writing into it so that a crash loses nothing."""

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import yaml

import cli
import distributed
from config import Config, UserError, require, settings

ENTRIES = (
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "curves.png",
    "eval",
    "checkpoints",
    "init",
    "final",
)
RESULTS = ("greedy.jsonl", "sampled.jsonl", "summary.json")  # of evaluate.py


def check(config: Config) -> None:
    """Refuse an `out` that holds another run, or files that this run would overwrite."""
    if config.out is None:
        return
    folder = Path(config.out).expanduser()
    require(not folder.is_file(), f"out: {folder} is a file, not a folder")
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
def create(config: Config) -> Path:
    """Make the folder if it is new, and record the settings in it."""
    return make_folder(config, "", "config.yaml", cli.RUN_HEADER)


@distributed.main_only
def create_for_evaluation(config: Config) -> Path:
    if config.out is not None:
        taken = [name for name in RESULTS if Path(config.out, name).expanduser().exists()]
        require(not taken, f"out: {config.out} holds {', '.join(taken)} already: choose another")
    return make_folder(config, "eval-", "evaluation.yaml", "# Pass this file to evaluate.py.")


def make_folder(config: Config, prefix: str, name: str, header: str) -> Path:
    values = asdict(config)
    del values["out"]
    try:
        folder = Path(config.out).expanduser() if config.out else new_folder(Path("runs"), prefix)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as path:
            path.write_text(f"{header}\n{yaml.safe_dump(values, sort_keys=False)}", "utf-8")
    except OSError as error:
        raise UserError(f"out: cannot write to {error.filename}: {error.strerror}") from None
    return folder


def new_folder(parent: Path, prefix: str) -> Path:
    parent.mkdir(exist_ok=True)
    name = prefix + time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path at which to write a file or folder. It becomes `target` only once it is whole."""
    partial, old = (target.with_name(f".{target.name}.{state}") for state in ("partial", "old"))
    if partial.is_dir():
        shutil.rmtree(partial)
    yield partial
    for path in partial.rglob("*") if partial.is_dir() else [partial]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    if target.is_dir():  # no system replaces a folder that has files in it
        shutil.rmtree(old, ignore_errors=True)
        target.rename(old)
    partial.replace(target)
    shutil.rmtree(old, ignore_errors=True)
