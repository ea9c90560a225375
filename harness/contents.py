"""Digests of what a model, a file of code or a grader in memory holds, wherever it lies.

Nothing here runs what it reads, and nothing private leaves it but as a digest. Imports no torch.
"""

import ast
import hashlib
import inspect
import json
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

from config import UserError, require
from support import worker
from support.imports import ROOT

FINALS = "finals"  # in a run: what final/ held before each extension, as step-N
TRAINED_ON = "flatzero-base.json"  # in an exported adapter: the step of the final/ that it is for
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
TOKENIZER_FILES += ["added_tokens.json", "chat_template.jinja"]
VOCABULARIES = ["tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"]  # if no tokenizer.json
WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
WEIGHTS += ["pytorch_model.bin.index.json"]
WITHOUT_EFFECT = {"transformers_version", "_name_or_path", "base_model_name_or_path"}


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
    if not any(file.name == "tokenizer.json" for file in parts["tokenizer"]):
        parts["tokenizer"] += model_files(places, VOCABULARIES)
    parts["weights"] += model_files(places[1:], ["adapter_model.safetensors", "adapter_model.bin"])
    require(parts["weights"], f"cannot load {places[0]}: no weights were found")
    digests = partial(worker.side_by_side, of_model_file, threads=worker.cores())
    return {name: short_hash(digests(files)) for name, files in parts.items()}


def model_files(places: list[str], names: list[str]) -> list[Path]:
    """Those that exist. A hub model's are fetched, as loading it would."""
    from transformers.utils import cached_file  # slow to import

    found = []
    for place in places:
        for name in names:
            with suppress(OSError, ValueError):
                found.append(Path(cached_file(place, name)))
    return found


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
            found = Path(os.path.normpath(near / base))
            earlier = found.parent / FINALS / f"step-{as_json(folder / TRAINED_ON).get('step')}"
            return str(earlier if earlier.is_dir() else found)
    require(
        os.path.isabs(base) or not (os.path.isdir(base) or base.startswith(".")),
        f"{settings} names {named} as its base, which is not in or above that folder. Write the "
        "base's whole path there",
    )
    return base


# --- Code in files --------------------------------------------------------------------------------
def of_code(files: Iterable[Path]) -> str:
    return of_texts({own for file in files for own in with_siblings(file, flatzeros_files())})


def with_siblings(script: Path, but: Iterable[Path] = ()) -> set[Path]:
    """The file, and those in its folder that it imports, also through others or in a function."""
    found, due = set(but) - {script}, [script]
    while due:
        file = due.pop()
        if file not in found and file.is_file():
            found.add(file)
            for folder, name in imported(file, script.parent):
                for part in name.split("."):
                    folder /= part
                    due += [Path(f"{folder}.py"), folder / "__init__.py"]
    return found - set(but) | {script}


def imported(file: Path, top: Path) -> Iterator[tuple[Path, str]]:
    """Each dotted name that may be a module, with the folder that it starts from."""
    with suppress(SyntaxError, ValueError, IndexError):  # loading it will tell
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((top, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                folder = file.parents[node.level - 1] if node.level else top
                yield from ((folder, f"{node.module or ''}.{alias.name}") for alias in node.names)


@cache
def flatzeros_files() -> frozenset[Path]:
    """Not all that lie in its folder: in a checkout, so may a user's."""
    return frozenset(with_siblings(ROOT / "train.py"))


# --- A grader in memory ---------------------------------------------------------------------------
def name_of(grader: Any) -> str:
    while isinstance(grader, partial):
        grader = grader.func
    return str(getattr(grader, "__name__", type(grader).__name__))


def of_object(value: Any, seen: dict[int, tuple[Any, str]] | None = None) -> str:
    """Of its code and of every value that it holds or names, the same in any process."""
    seen = {} if seen is None else seen
    if isinstance(value, str | bytes | int | float | None):
        return short_hash([ascii(value).encode()])
    if id(value) not in seen:
        seen[id(value)] = value, "a cycle"  # with the value, so that its id stays its own
        digests = [of_object(part, seen) for part in parts_of(value)]
        digests = sorted(digests) if isinstance(value, set | frozenset) else digests
        seen[id(value)] = value, short_hash(digest.encode() for digest in digests)
    return seen[id(value)][1]


def parts_of(value: Any) -> Iterable[Any]:
    """A library's code counts by its name, and its objects by how they print."""
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.iscode(value):
        return value.co_code, value.co_consts, value.co_names
    if inspect.ismodule(value):
        files = [Path(str(value.__file__))] if is_users(value) else []
        return value.__name__, of_code(files)
    if inspect.isfunction(value):
        held = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                held.append(cell.cell_contents)
        if not is_users(value):
            return value.__qualname__, held
        named = [value.__globals__.get(name) for name in names_in(value.__code__)]
        return value.__code__, value.__defaults__, value.__kwdefaults__, held, named
    if inspect.isclass(value):
        own = vars(value).items() if is_users(value) else ()
        members = [item for item in own if callable(item[1]) or not item[0].startswith("_")]
        return value.__name__, value.__bases__, members
    if isinstance(value, property):
        return [value.fget]
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # as by functools.cache
        return [value.__wrapped__] if wrapped else []
    printed = re.sub(r"0x[0-9a-fA-F]{6,}", "", repr(value))
    state = getattr(value, "__dict__", None) if is_users(type(value)) else None
    return type(value), printed if state is None else state


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from names_in(inner)


def is_users(code: Any) -> bool:
    """Whether a function, class or module is neither Python's, nor a library's, nor ours."""
    try:
        file = inspect.getfile(code)
    except (TypeError, OSError):  # built in, or a class of a notebook
        return getattr(code, "__module__", None) == "__main__"
    path = Path(file).resolve()
    is_installed = any(part.endswith("-packages") for part in path.parts)
    is_pythons = file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return not (is_installed or is_pythons or path in flatzeros_files())
