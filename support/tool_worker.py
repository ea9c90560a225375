"""Runs users' tools for environment.py, in a process that can be killed when one takes too long."""

import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)

from support import conventions, imports, worker

load = cache(imports.import_file)


def as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def outcome(function: Any, arguments: dict[str, Any]) -> tuple[str, str | None]:
    """What the model is told, and the kind of fault."""
    try:
        return as_text(conventions.awaited(function(**arguments))), None
    except (Exception, SystemExit) as error:
        return f"Error: {type(error).__name__}: {error}", "errors"


def call(files: dict[str, str], name: str | None = None, arguments: Any = None) -> Any:
    """`files` has each tool's, by its name. Without a `name`, they are only loaded."""
    tools = {own: getattr(load(Path(file)), own) for own, file in files.items()}
    return name and outcome(tools[name], arguments)


if __name__ == "__main__":
    worker.serve(call)
