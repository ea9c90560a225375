"""Graders and an environment that go wrong once, when told to. For kills.py and the tests.

The file `armed` in FAULT_FOLDER names a fault, the steps that the folder's `run` must have logged
first, and a rank or "any". The process that it strikes writes its id to `struck`, and a hang lasts
as long as that file.
"""

import asyncio
import ctypes
import os
import re
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

RESULTS = {"nan": float("nan"), "none": None, "huge": 1e39, "negative": -1}


def due_fault(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        kind, steps, rank = (folder / "armed").read_text("utf-8").split()
        is_due = f'{{"step": {steps},'.encode() in (folder / "run/metrics.jsonl").read_bytes()
        if is_due and rank in ("any", os.environ.get("RANK")):
            (folder / "armed").unlink()  # which only one process or thread can do
            (folder / "struck").write_text(str(os.getpid()), "utf-8")
            return kind
    return None


def grade(reply: str, row: Any) -> Any:
    folder = Path(os.environ["FAULT_FOLDER"])
    kind = due_fault(folder)
    while kind == "hang" and (folder / "struck").exists():
        time.sleep(0.05)
    for _ in range(3 if kind == "deaf" else 0):  # as a loop of retries with a bare except is
        with suppress(BaseException):
            time.sleep(10**6)
    if kind == "regex":
        re.match("(a+)+b", "a" * 99)
    if kind == "raise":
        raise ValueError("the judge is down")
    if kind == "exit":
        sys.exit(0)
    if kind == "_exit":
        os._exit(0)
    if kind == "segfault":
        ctypes.string_at(0)
    return RESULTS.get(str(kind), zlib.crc32(reply.encode()) % 5 / 4)


async def grade_async(reply: str, row: Any) -> Any:
    return await asyncio.to_thread(grade, reply, row)


def grade_batch(completions: list[str], **_: Any) -> list[Any]:
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(grade, completions, completions))


class Game:
    def __init__(self, row: Any) -> None:
        self.row = row

    def step(self, text: str) -> tuple[str, Any, bool]:
        return "7", grade(text, self.row), False
