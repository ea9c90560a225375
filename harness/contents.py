"""Digests of what a model, a file of code or a grader in memory holds, wherever it lies.

Nothing here runs what it reads, and nothing private leaves it but as a digest. Imports no torch.
"""

import ast
import dis
import hashlib
import inspect
import itertools
import json
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Set
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from config import UserError, require
from support import worker
from support.imports import ROOT

FINALS = "finals"  # in a run: what final/ held before each extension, as step-N
TRAINED_ON = "flatzero-base.json"  # in an exported adapter: the step of the final/ that it is for
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
TOKENIZER_FILES += ["added_tokens.json", "chat_template.jinja", "tokenizer.model", "vocab.json"]
TOKENIZER_FILES += ["vocab.txt", "merges.txt"]
WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
WEIGHTS += ["pytorch_model.bin.index.json"]
WITHOUT_EFFECT = {"transformers_version", "_name_or_path", "base_model_name_or_path"}
MAX_DEPTH = 100  # of objects within objects
# A grader's own runs may fill its caches and counters. Its digest after one, and that from before.
BEFORE_ITS_RUN: dict[str, str] = {}


def short_hash(parts: Iterable[bytes]) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=8).hexdigest()


def of_texts(paths: Iterable[Path]) -> str:
    """The same wherever the files lie, and whichever line ends they were checked out with."""
    return short_hash(sorted(p.read_bytes().replace(b"\r\n", b"\n") for p in paths if p.is_file()))


# --- Models ---------------------------------------------------------------------------------------
def of_model(path: str) -> dict[str, str]:
    """Of each part of a folder or a hub model, by the files that transformers and peft read."""
    places = list(filter(None, [base_of(path), os.path.expanduser(path)]))
    parts = {
        "config.json": model_files(places, ["config.json", "adapter_config.json"]),
        "generation_config.json": model_files(places, ["generation_config.json"]),
        "tokenizer": model_files(places, TOKENIZER_FILES),
        "weights": weight_files(places[0]),
    }
    parts["weights"] += model_files(places[1:], ["adapter_model.safetensors", "adapter_model.bin"])
    require(parts["weights"], f"cannot load {places[0]}: no weights were found")
    digests = partial(worker.side_by_side, of_model_file, threads=worker.cores())
    return {name: short_hash(digests(files)) for name, files in parts.items()}


def model_files(places: list[str], names: list[str]) -> list[Path]:
    """Those that exist. A hub model's are fetched, as loading it would."""
    from transformers.utils import cached_file  # slow to import

    found = []
    for place, name in itertools.product(places, names):
        with suppress(OSError, ValueError):
            found.append(cached_file(place, name))
    return [Path(file) for file in found if file]


def weight_files(place: str) -> list[Path]:
    found = next(filter(None, (model_files([place], [name]) for name in WEIGHTS)), [])
    if found and found[0].suffix == ".json":
        shards = as_json(found[0]).get("weight_map", {}).values()
        return model_files([place], sorted(set(shards)))
    return found


def of_model_file(path: Path) -> bytes:
    if settings := as_json(path) if path.suffix == ".json" else None:  # however it is laid out
        kept = {key: value for key, value in settings.items() if key not in WITHOUT_EFFECT}
        return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).digest()
    if path.suffix in (".jinja", ".txt"):
        return of_texts([path]).encode()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def as_json(path: Path) -> dict[str, Any]:
    """Empty if it is missing or holds no object."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def base_of(path: str) -> str | None:
    """The model that a peft adapter is for. None if `path` holds no adapter, or a model too."""
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    settings = folder / "adapter_config.json"
    if not settings.is_file() or any(folder.glob("model*.safetensors")):
        return None
    named = as_json(settings).get("base_model_name_or_path")
    if not (named and isinstance(named, str)):
        raise UserError(f"{settings} names no base_model_name_or_path")
    base = os.path.expanduser(named)
    # A relative path was written where the adapter was trained, which is no matter of our folder.
    for near in (folder, *folder.parents):
        if (near / base / "config.json").is_file():
            return str(as_it_was(Path(os.path.normpath(near / base)), settings))
    require(
        os.path.isabs(base) or not (os.path.isdir(base) or base.startswith(".")),
        f"{settings} names {named} as its base, which is not in or above that folder. Write the "
        "base's whole path there",
    )
    return base


def as_it_was(base: Path, settings: Path) -> Path:
    """An adapter's base may be the final/ of a run that has been extended since."""
    finals, step = base.parent / FINALS, as_json(settings.parent / TRAINED_ON).get("step")
    if base.name != "final" or not finals.is_dir():
        return base
    require(
        step or settings.stat().st_mtime >= (base / "config.json").stat().st_mtime,
        f"{base} was written anew after the adapter. Name its base, perhaps one of {finals}, in "
        f"{settings}, and save that file",
    )
    return finals / f"step-{step}" if (finals / f"step-{step}").is_dir() else base


# --- Code in files --------------------------------------------------------------------------------
def of_code(files: Iterable[Path]) -> str:
    return of_texts({own for file in files for own in with_imports(file, flatzeros_files())})


def with_imports(script: Path, but: Collection[Path] = ()) -> set[Path]:
    """The file, and those of its project that it imports, also through others or in a function."""
    searched = {Path(entry).resolve() for entry in sys.path}
    tops = [script.parent, *(top for top in script.parents if top in searched and is_users(top))]
    found, due = set[Path](), [script]
    while due:
        file = due.pop()
        if file not in found and file.is_file():
            found.add(file)
            due += [other for other in imported(file, tops) if other not in but]
    return found


def imported(file: Path, tops: list[Path]) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError, IndexError):  # loading it will tell
        for node in ast.walk(ast.parse(file.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                name = f"{module}.{alias.name}" if module else alias.name
                yield from files_of(name, [file.parents[level - 1]] if level else tops)


def files_of(name: str, tops: list[Path]) -> Iterator[Path]:
    """Those that importing a dotted name may run."""
    for folder in tops:
        for part in name.split("."):
            folder /= part
            yield from (Path(f"{folder}.py"), folder / "__init__.py")


@cache
def flatzeros_files() -> frozenset[Path]:
    """Not all that lie in its folder: in a checkout, so may a user's."""
    return frozenset(file for file in with_imports(ROOT / "train.py") if ROOT in file.parents)


def is_users(path: Path) -> bool:
    is_installed = any(part.endswith("-packages") for part in path.parts)
    return not (is_installed or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()))


# --- A grader in memory ---------------------------------------------------------------------------
def name_of(grader: Any) -> str:
    while isinstance(grader, partial):
        grader = grader.func
    return str(getattr(grader, "__name__", type(grader).__name__))


def of_grader(grader: Any) -> str:
    """Of its code and of every value that it holds or names, the same in any process.

    The first half leaves out what lists, dicts and sets hold, so that a cache does not change it.
    """
    digest = of_object(grader, (list, dict, set))[:8] + of_object(grader, ())[:8]
    return BEFORE_ITS_RUN.get(digest, digest)


def note_after_run(grader: Any, before: str) -> None:
    BEFORE_ITS_RUN.setdefault(of_grader(grader), before)


def of_object(whole: Any, closed: tuple[type, ...]) -> str:
    seen: dict[int, tuple[Any, str]] = {}  # with each value, so that its id stays its own

    def digest(value: Any, depth: int) -> str:
        if isinstance(value, str | bytes | int | float | None):
            return short_hash([ascii(value).encode()])
        if id(value) not in seen:
            seen[id(value)] = value, "a cycle"
            parts = () if isinstance(value, closed) or depth > MAX_DEPTH else parts_of(value)
            own = [digest(part, depth + 1).encode() for part in parts]
            seen[id(value)] = value, short_hash(sorted(own) if isinstance(value, Set) else own)
        return seen[id(value)][1]

    return digest(whole, 0)


def parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset | dict):
        return type(value), *(list(value.items()) if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return value.func, value.args, *value.keywords.items()
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        return getattr(value, "__func__", value.__name__), value.__self__
    if inspect.iscode(value):
        return value.co_code, value.co_consts, value.co_names
    if inspect.ismodule(value):
        return value.__name__, of_code([Path(str(value.__file__))] if is_own_code(value) else [])
    if inspect.isfunction(value):
        return parts_of_function(value)
    if inspect.isclass(value):
        own = vars(value).items() if is_own_code(value) else ()
        members = (item for item in own if callable(item[1]) or not item[0].startswith("__"))
        return value.__name__, value.__bases__, *members
    if isinstance(value, property):
        return [value.fget]
    if inspect.getattr_static(value, "__wrapped__", None):  # as by functools.cache
        return [value.__wrapped__]
    if is_own_code(type(value)):
        state: Any = object.__getstate__(value)  # its attributes, or those and its slots
        both = state if isinstance(state, tuple) else [state]
        return type(value), *(item for own in both for item in (own or {}).items())
    return re.sub(r"0x[0-9a-fA-F]{6,}", "", repr(value)), *data_in(value)


def parts_of_function(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    if not is_own_code(function):  # a library's code counts by its name
        yield function.__qualname__
        return
    yield from (function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).items())
    tops = [Path(function.__code__.co_filename).resolve().parent, Path.cwd()]
    for instruction in instructions_of(function.__code__):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield function.__globals__.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            yield of_code(set(files_of(instruction.argval, tops)) - flatzeros_files())


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from instructions_of(inner)


def data_in(value: Any) -> Iterable[Any]:
    """Of a library's object, what its print may leave out. Not its insides, such as sockets."""
    if isinstance(value, re.Pattern):
        return [value.pattern]
    with suppress(TypeError, ValueError, RuntimeError):
        if hasattr(type(value), "state_dict"):  # a network
            return list(value.state_dict().items())
        if hasattr(type(value), "__array__"):
            array = np.asarray(value.detach().cpu().float() if hasattr(value, "detach") else value)
            return array.tolist() if array.dtype == object else [short_hash([array.tobytes()])]
    public = (item for item in getattr(value, "__dict__", {}).items() if item[0][:1] != "_")
    return [item for item in public if isinstance(item[1], str | int | float)]


def is_own_code(code: Any) -> bool:
    """Whether a function, class or module is neither Python's, nor a library's, nor ours."""
    try:
        file = inspect.getfile(code)
    except (TypeError, OSError):  # built in, or a class of a notebook
        return getattr(code, "__module__", None) == "__main__"
    path = Path(file).resolve()
    return is_users(path) and not file.startswith("<frozen") and path not in flatzeros_files()
