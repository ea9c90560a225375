"""Runs users' tools for environment.py, in a process that can be killed when one takes too long."""

import inspect
import json
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, get_args

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)

from grading import conventions
from support import imports, worker

load = cache(imports.import_file)


def as_text(value: Any) -> str:
    value = list(value) if isinstance(value, Iterator) else value
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def as_hinted(value: Any, hint: Any) -> Any:
    """The model writes an Enum's value, and the tool expects its member."""
    if isinstance(hint, type) and issubclass(hint, Enum):
        return next((member for member in hint if member.value == value), value)
    for inner in get_args(hint):
        is_list = isinstance(value, list)
        value = [as_hinted(item, inner) for item in value] if is_list else as_hinted(value, inner)
    return value


def outcome(function: Any, arguments: dict[str, Any]) -> tuple[str, str | None]:
    """What the model is told, and the kind of fault."""
    try:
        return as_text(conventions.awaited(function(**arguments))), None
    except (Exception, SystemExit) as error:
        return f"Error: {type(error).__name__}: {error!s:.10000}", "errors"


def call(files: dict[str, str], name: str | None = None, arguments: Any = None) -> Any:
    """`files` has each tool's, by its name. Without a `name`, they are only loaded."""
    tools = {own: getattr(load(Path(file)), own) for own, file in files.items()}
    if name is None:
        return None
    hints = inspect.signature(tools[name], eval_str=True).parameters
    return outcome(
        tools[name], {k: as_hinted(v, hints[k].annotation) for k, v in arguments.items()}
    )


if __name__ == "__main__":
    worker.serve(call)
