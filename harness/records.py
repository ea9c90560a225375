"""A run folder's records, written whole and read back: markers, logs and the code that ran.

Imports no torch, so that compare.py starts at once.
"""

import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from config import Config, UserError, require
from support import cli
from support.imports import PACKAGES

FORMAT = 1
MARKER = "flatzero.json"  # in a checkpoint or final/, written last
BEST = "best.json"  # names the checkpoint that save.best keeps
PROVENANCE = "provenance.jsonl"  # a line for each start or resume
CODE = Path(__file__).resolve().parent.parent
LIBRARIES = ["torch", "transformers", "tokenizers", "numpy", "math-verify", "peft", "vllm"]
LIBRARIES += ["flash-attn"]

Record = dict[str, Any]


# --- Files ----------------------------------------------------------------------------------------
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


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"out: cannot write to {out}: {error.strerror or error}") from None


def write_json(target: Path, record: Record, indent: int | None = None) -> None:
    with replacing(target) as path:
        path.write_text(json.dumps(record, indent=indent) + "\n", "utf-8")


def read_json(path: Path) -> Record:
    """Empty if it is missing or damaged."""
    return (read_line(path.read_bytes()) if path.is_file() else None) or {}


def write_lines(path: Path, records: Iterable[Record], mode: str = "w") -> None:
    with path.open(mode, encoding="utf-8", newline="\n") as file:
        for record in records:
            # JSON has no NaN. Its ASCII escapes keep a reply on one line for any reader.
            valid = json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)
            file.write(json.dumps(valid) + "\n")


def read_lines(path: Path) -> list[Record]:
    """The intact lines of a log. A crash may have torn one, and a disk or an editor another."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return [record for record in map(read_line, lines) if record is not None]


def read_line(line: bytes) -> Record | None:
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step", 0)) is int:
            return record
    return None


def series(history: list[dict[str, Any]], key: str) -> np.ndarray:
    """Steps and values, (2, N)."""
    points = [(record["step"], record[key]) for record in history if record.get(key) is not None]
    return np.array(points, dtype=float).reshape(-1, 2).T


# --- Markers --------------------------------------------------------------------------------------
def write_marker(folder: Path, step: int, **state: Any) -> None:
    write_json(folder / MARKER, {"format": FORMAT, "step": step, **state})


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
    """Checkpoint folders by step, oldest first. A user's copy, like step-10-keep, is left out."""
    found = [p for p in run.glob("checkpoints/step-*") if re.fullmatch(r"step-[1-9]\d*", p.name)]
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))


def complete_steps(run: Path) -> list[int]:
    return [step for step, folder in folders(run).items() if read_marker(folder)]


def newest_marker(run: Path) -> dict[str, Any]:
    markers = map(read_marker, [*reversed(folders(run).values()), run / "final"])
    return next(filter(None, markers), {})


def config_as_trained(run: Path) -> Config:
    return with_settings(cli.load_config([str(run / "config.yaml")]), newest_marker(run))


def with_settings(config: Config, marker: Record) -> Config:
    for key, value in marker.get("settings", {}).items():
        if key in cli.SPECS:
            cli.assign(config, key, cli.as_text(value))
    return config


# --- Provenance -----------------------------------------------------------------------------------
def record_provenance(run: Path, start: int, config: Config, **machine: Any) -> None:
    """Log the code and machine that run from step `start`. Drop older lines from that step on."""
    sources = [path for part in (".", *sorted(PACKAGES)) for path in CODE.glob(f"{part}/*.py")]
    graders = [Path(spec.rpartition(":")[0]).expanduser() for spec in config.own_code]
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    commit, edited = git_state(CODE)
    line: Record = {"step": start, "commit": commit, "edited": edited, "source": text_hash(sources)}
    line |= {"graders": text_hash(graders), "versions": versions, **machine}
    earlier = [old for old in read_lines(run / PROVENANCE) if old.get("step", start) < start]
    with replacing(run / PROVENANCE) as path:
        write_lines(path, [*earlier, line])


def git_state(folder: Path) -> tuple[str | None, bool | None]:
    """The commit, and whether a tracked file differs from it. Unknown for an installed copy."""

    def git(*args: str) -> bytes:
        command = ["git", "--no-optional-locks", *args]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout

    with suppress(OSError, subprocess.CalledProcessError):
        git("ls-files", "--error-unmatch", "train.py")  # fails inside some other repository
        is_edited = bool(git("status", "--porcelain", "--untracked-files=no", "."))
        return git("rev-parse", "HEAD").decode().strip(), is_edited
    return None, None


def text_hash(paths: Iterable[Path]) -> str:
    """The same wherever the files lie, and whichever line ends they were checked out with."""
    texts = sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in paths if path.is_file())
    return hashlib.blake2b(b"\0".join(texts), digest_size=8).hexdigest()
