"""Environments and tools as users write them."""

import asyncio
import contextlib
import enum
import functools
import itertools
import os
import random
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import Literal


class Echo:
    """Its hints, its rewards and its end all follow from the text and from its own first draw."""

    def __init__(self, row):
        self.state = random.randrange(1000)

    def step(self, text):
        self.state = zlib.crc32(f"{self.state} {text}".encode())
        return " ".join("7" * (self.state % 3)), self.state % 7 / 10, self.state % 4 == 0


class Scripted:
    """It returns the row's `results` in turn, and raises those that are exceptions."""

    def __init__(self, row):
        self.results = row["results"]

    def step(self, text):
        if isinstance(result := self.results.pop(0), BaseException):
            raise result
        return result


class Waiting(Scripted):
    async def step(self, text):
        await asyncio.sleep(0)
        return super().step(text)


class Secret:
    def __init__(self, row):
        self.secret = str(row["secret"])

    def step(self, text):
        return "+", self.secret in text.split(), False


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    print("a tool may print")
    return a + b


def echo(text):
    """Say it again."""
    return text


async def later(unit: Literal["a", "b"], flag: bool, items: list[int] | None = None):
    """Give the arguments back."""
    await asyncio.sleep(0)
    return {"unit": unit, "flag": flag, "items": items, "é": 1.5}


class Colour(enum.Enum):
    RED = "red"


def mix(colours: list[Colour] | None, drops: int | list[int], base: Colour = Colour.RED):
    """Yield what it was given."""
    yield from [*(colour.name for colour in [*colours, base]), drops]


add_five = functools.partial(add, b=5)


def dated(day: Path):
    """JSON has no such type."""


def misbehave(how: str):
    """Fail."""
    if how == "hang":
        return 9**9**9**9  # it holds the GIL, so no thread could stop it
    if how.startswith("child"):
        return subprocess.run([sys.executable, "-c", "while True: pass", how])
    return {"raise": lambda: 1 / 0, "exit": sys.exit, "crash": lambda: os._exit(1)}[how]()


def meet(folder: str, count: int):
    """Return once so many calls are running."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return "met"


def queue_up(folder: str, count: int):
    """Give the call's place among all. The first returns once there have been so many."""
    for place in itertools.count():
        with contextlib.suppress(FileExistsError):
            Path(folder, str(place)).touch(exist_ok=False)
            break
    while place == 0 and len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return place


def undocumented(x: int):
    return x
