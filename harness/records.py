"""A run folder's records, written whole and read back: markers, logs and the code that ran.

Imports no torch, so that compare.py starts at once.
"""

import errno
import importlib.metadata
import itertools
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
from harness import contents
from support import cli
from support.imports import PACKAGES, ROOT

FORMAT = 2
# Columns that format 1 did not read; the last two only under a user's grader without data.task.
ONCE_UNREAD = [
    f"{name}=null" for name in ("system", "history", "tools", "thought", "body", "choices")
]
KEEP = 2  # checkpoints, unless save.keep is set
LOCK = ".flatzero.lock"
MARKER = "flatzero.json"  # in a checkpoint or final/, written last
BEST = "best.json"  # names the checkpoint that save.best keeps
PROVENANCE = "provenance.jsonl"  # a line for each start or resume
ATTEMPTS = "attempts"  # the logs of each start that left no checkpoint
LOGS = ["metrics.jsonl", "samples.jsonl", "curves.png", "eval", PROVENANCE, "tensorboard", "wandb"]
ENTRIES = ["config.yaml", *LOGS, "checkpoints", "init", "final", contents.FINALS, ATTEMPTS]
CODES = {"source": "flatzero's code", "graders": "the grader's, environment's or tools' code"}
CODES["own_code"] = CODES["graders"]  # with the files that those import, and a grader in memory
LIBRARIES = ["torch", "transformers", "tokenizers", "numpy", "math-verify", "peft", "vllm"]
LIBRARIES += ["flash-attn"]

Record = dict[str, Any]

LOCKS: dict[Path, os.stat_result] = {}  # the lock file of each folder that this process has claimed


# --- Files ----------------------------------------------------------------------------------------
def holds_lock(folder: Path) -> bool:
    """No longer once the folder was deleted or moved: what has its name may be another job's."""
    with suppress(OSError):
        return os.path.samestat(LOCKS[folder], os.stat(folder / LOCK))
    return False


def check_lock(path: Path) -> None:
    """Before anything is written to a run's folder, or deleted from it."""
    for folder in LOCKS.keys() & {path, *path.parents}:
        cause = "it was deleted or moved, and is no longer this job's"
        cause = cause if folder.exists() else "it has vanished"
        require(holds_lock(folder), f"out: cannot write to {folder}: {cause}")


def first_unused(folder: Path, prefix: str = "") -> Path:
    """Of the names `prefix` + 1, 2, ... in `folder`. A broken link uses its name too."""
    places = (folder / f"{prefix}{number}" for number in itertools.count(1))
    return next(place for place in places if not os.path.lexists(place))


def flush(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path at which to write a file or folder. It becomes `target` only once it is whole."""
    partial = target.with_name(f".{target.name}.partial")
    check_lock(target)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
        check_lock(target)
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
        with suppress(OSError, UserError):
            check_lock(target)
            shutil.rmtree(partial, ignore_errors=True)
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


def as_line(record: Record) -> bytes:
    """JSON has no NaN. Its ASCII escapes keep a reply on one line for any reader."""
    valid = json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)
    return json.dumps(valid).encode() + b"\n"


def write_lines(path: Path, records: Iterable[Record], mode: str = "w") -> None:
    check_lock(path)
    with path.open(f"{mode}b") as file:
        file.writelines(map(as_line, records))


def add_to_line(path: Path, last: Record, more: Record) -> None:
    """Lengthen the last line where it stands. If that is not `last`, write a new one."""
    check_lock(path)
    old, new = as_line(last), as_line(last | more)
    with path.open("r+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(0, end - len(old)))
        start = end - len(old) if file.read() == old else end
        file.write(b" " * (start + len(new) - end))  # so that a full disk tears no line
        if file.tell() < start + len(new):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        file.seek(start)
        file.write(new)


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


def logged_problems(run: Path) -> set[int]:
    """The identities in samples.jsonl, which can be larger than memory."""
    with suppress(OSError), (run / "samples.jsonl").open("rb") as file:
        found = (re.search(rb'"problem": "([0-9a-f]{16})", "group"', line) for line in file)
        return {int(problem[1], 16) for problem in found if problem}
    return set()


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


def folders(run: Path, kind: str = "checkpoints") -> dict[int, Path]:
    """By step, oldest first. A user's copy, like step-10-keep, is left out."""
    found = [p for p in run.glob(f"{kind}/step-*") if re.fullmatch(r"step-[1-9]\d*", p.name)]
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))


def complete_steps(run: Path) -> list[int]:
    return [step for step, folder in folders(run).items() if read_marker(folder)]


def newest_marker(run: Path) -> dict[str, Any]:
    markers = [m for m in map(read_marker, [run / "final", *folders(run).values()]) if m]
    return max(markers, key=lambda marker: (marker.get("step", 0), "data" in marker), default={})


def config_as_trained(run: Path) -> Config:
    return with_settings(cli.load_config([str(run / "config.yaml")]), newest_marker(run))


def with_settings(config: Config, marker: Record) -> Config:
    """Those of the marker, since anyone can edit config.yaml. It may be a stranger's, too."""
    stored = {key: value for key, value in marker.get("settings", {}).items() if key in cli.SPECS}
    if marker.get("format") == 1:
        stored |= read_as_in_format_1(cli.with_values(config, stored))
    if marker and stored.get("lora.rank", config.lora.rank):  # before that setting, peft chose
        stored.setdefault("lora.peft_targets", True)
    if marker and (config.data.eval or config.data.train)[1:]:
        stored.setdefault("eval.per_source", False)
    return cli.with_values(config, stored | cli.GRANTS)


def read_as_in_format_1(config: Config) -> Record:
    """The settings under which a run's files give the rows that they gave its release."""
    data = config.data
    if not (data.train or data.eval):
        return {}
    is_bare = not (config.grades_by_task or data.task)
    return {
        "data.train_on_eval": bool(data.train and data.eval),
        "data.list_answers": "any",
        "data.columns": with_off(data.columns, ONCE_UNREAD if is_bare else ONCE_UNREAD[:-2]),
    }


def with_off(columns: list[str], entries: Iterable[str]) -> list[str]:
    named = {entry.partition("=")[0].strip() for entry in columns}
    return [*columns, *(entry for entry in entries if entry.partition("=")[0] not in named)]


# --- Provenance -----------------------------------------------------------------------------------
def code_hashes(config: Config, marks: dict[str, str]) -> Record:
    own = contents.short_hash(marks[name].encode() for name in sorted(marks) if " code" in name)
    packages = {path for package in PACKAGES for path in ROOT.glob(f"{package}/*.py")}
    source = contents.of_texts(packages | contents.flatzeros_files())
    return {"source": source, "graders": hash_of_graders(config), "own_code": own}


def hash_of_graders(config: Config) -> str:
    return contents.of_texts(Path(spec.rpartition(":")[0]).expanduser() for spec in config.own_code)


def code_changes(starts: list[Record]) -> list[tuple[int, str]]:
    """From lines of provenance.jsonl: after which step whose code changed."""
    found = []
    for old, new in itertools.pairwise(starts):
        changed = (CODES[key] for key in CODES if key in old and old[key] != new.get(key))
        found += [(new.get("step", 0), text) for text in dict.fromkeys(changed)]
    return found


def record_provenance(run: Path, start: int, line: Record) -> list[Record]:
    """Log the code and machine that run from step `start`. Drop older lines from that step on."""
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    commit, edited = git_state(ROOT)
    starts = [old for old in read_lines(run / PROVENANCE) if old.get("step", start) < start]
    starts.append({"step": start, "commit": commit, "edited": edited, "versions": versions} | line)
    with replacing(run / PROVENANCE) as path:
        write_lines(path, starts)
    return starts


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
