"""reasoning-gym's tasks as sources: reasoning_gym:TASK[:OPTION=VALUE ...]. Imports no torch.

The library runs only in grading/gym_worker.py, where it can be stopped, and cannot touch this
process's random state. A row holds no metadata, only the way to its entry: [source, split, number].
"""

import importlib.util
import os
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import trange

from config import UserError, require
from support import worker
from support.worker import WorkerError

NAME = "reasoning_gym"  # of the library, of the task, and before the colon of a source
ENTRY = "gym_entry"  # a row's key
WORKER = Path(__file__).parent.parent / "grading/gym_worker.py"
SECONDS_TO_MAKE = 60  # for a generator, or for one of its problems
MOST_FAILURES = 20  # of a generator, one after another


class Entry(NamedTuple):
    question: str
    answer: str | None  # None: only the scorer knows a right one
    pickled: str  # all of it, for the scorer


def task_of(source: str) -> str | None:
    """None for any other kind of source."""
    return source.split(":")[1] if source.startswith(f"{NAME}:") else None


def ask(request: str, *arguments: Any) -> Any:
    try:
        return worker.own(WORKER).ask([request, *arguments], SECONDS_TO_MAKE)
    except TimeoutError:
        raise UserError(f"one problem takes over {SECONDS_TO_MAKE} s: change the options") from None


@cache
def entries(source: str, split: str) -> dict[int, Entry]:
    """By number, without those on which the generator gives up. No run's seed enters."""
    require(importlib.util.find_spec(NAME), 'this needs: pip install "reasoning-gym==0.1.25"')
    try:
        size = ask("size", source, split)
    except WorkerError as error:
        raise UserError(str(error).removeprefix("UserError: ")) from None
    made, failures = {}, 0
    is_quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    for number in trange(size, desc=f"{source} (size= sets how many)", delay=5, disable=is_quiet):
        try:
            made[number], failures = Entry(*ask("generate", source, split, number)), 0
        except WorkerError as error:
            failures += 1
            require(failures < min(size, MOST_FAILURES), f"its generator keeps failing: {error}")
    return made


@lru_cache(maxsize=4096)  # a group's replies often agree, in their timeouts too
def score(
    answer: str, source: str, split: str, number: int, seconds: float, memory_mb: int
) -> float | None:
    """The library's own, partial credit and all. None: it ran out of time or memory."""
    request = ["score", source, split, entries(source, split)[number].pickled, answer]
    ask("size", source, split)  # a new worker builds the generator here, off the clock
    try:
        return worker.own(WORKER).ask(request, seconds, memory_mb * 2**20)
    except (TimeoutError, MemoryError):
        return None
