"""What a run shows on the screen, and its clocks. Only rank 0 of a process group prints."""

import os
import sys
import threading
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

SECONDS_BETWEEN_PLAIN_LINES = 10
LONG_WAIT = 30  # seconds at least, and three times the longest such wait so far
SCREEN_IS_GONE = threading.Event()  # a run then stops, as at a signal

Reason = int | str  # to stop: a signal's number, or the text of a failure


def is_speaker() -> bool:
    dist = sys.modules.get("torch.distributed")  # never imported here: --help does not wait for it
    return not (dist and dist.is_initialized() and dist.get_rank())


def say(text: str) -> None:
    if is_speaker():
        write(text, sys.stdout)


def write(text: str, stream: TextIO) -> None:
    """A closed pipe or terminal raises nothing here, or it would keep the run from saving."""
    try:
        tqdm.write(printable(text) + "\n", stream, end="")  # in one piece: other ranks speak too
        stream.flush()
    except OSError:
        SCREEN_IS_GONE.set()
        with open(os.devnull, "w", encoding="utf-8") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def printable(text: str) -> str:
    """Spell out what a terminal would obey (a model can write escape codes) or cannot encode."""
    text = "".join(
        ascii(char)[1:-1] if unicodedata.category(char) == "Cc" and char not in "\n\t" else char
        for char in text
    )
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class Interrupted(KeyboardInterrupt):
    """Raised on all ranks together. Its one argument is the Reason."""


def end_now(problem: str) -> None:
    """Exit from a background thread, since the main one may be stuck in a blocking call."""
    write(f"error: {problem}", sys.stderr)
    os._exit(1)


def quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.split("\n"))


def transcript(turns: list[dict[str, Any]]) -> str:
    """Each line behind its writer's name, so that no text can pass for another's."""
    writers = ["model" if turn["role"] == "assistant" else turn["role"] for turn in turns]
    width = max(map(len, writers), default=0)
    return "\n".join(
        f"  {writer:>{width}} | {line}"
        for writer, turn in zip(writers, turns, strict=True)
        for line in turn["content"].split("\n")
    )


class Progress:
    """A bar with an ETA on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, start: int, steps: int) -> None:
        self.start, self.steps = start, steps
        self.began = time.monotonic()
        self.last_line = -float("inf")
        self.bar = None
        if is_speaker() and sys.stdout.isatty():
            self.bar = tqdm(
                initial=start,
                total=steps,
                file=sys.stdout,
                dynamic_ncols=True,
                smoothing=0.02,
                bar_format="{n}/{total} |{bar}| {elapsed}, ETA {remaining}{postfix}",
            )

    def advance(self, step: int, status: str) -> None:
        now = time.monotonic()
        if self.bar is not None:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update()
        elif now - self.last_line >= SECONDS_BETWEEN_PLAIN_LINES or step == self.steps:
            self.last_line = now
            remaining = (now - self.began) / (step - self.start) * (self.steps - step)
            say(f"step {step}/{self.steps}, ETA {tqdm.format_interval(remaining)}, {status}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class Clock:
    """A stopwatch for the phases of a step. `awaited` says what each of them waits for."""

    def __init__(self, awaited: dict[str, str] | None = None) -> None:
        self.awaited = awaited or {}
        self.longest: dict[str, float] = {}  # of the waits so far
        self.wait: tuple[str, float] | None = None  # the innermost: for what, and since when
        self.reset()

    def reset(self) -> None:
        self.began = time.perf_counter()
        self.seconds: dict[str, float] = {}
        self.work: Counter[str] = Counter()  # the sampler's passes, their rows and its tokens

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Each phase ends by reading a result from the device, so nothing is left queued."""
        began = time.perf_counter()
        with self.waiting(self.awaited.get(phase, f"the phase {phase}")):
            yield
        self.add(phase, time.perf_counter() - began)

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        outer, began = self.wait, time.perf_counter()
        self.wait = what, began
        try:
            yield
        finally:
            seconds = time.perf_counter() - began
            self.longest[what] = max(self.longest.get(what, 0), seconds)
            self.wait = outer and (outer[0], outer[1] + seconds)

    def tell_of_long_wait(self) -> None:
        """For another thread. Any rank speaks, since only it knows what holds it up."""
        if wait := self.wait:
            what, seconds = wait[0], time.perf_counter() - wait[1]
            if seconds > max(LONG_WAIT, 3 * self.longest.get(what, 0)):
                self.longest[what] = seconds
                who = f"rank {os.environ['RANK']}" if "RANK" in os.environ else "the run"
                write(f"{who} has been waiting {seconds:.0f} s for {what}", sys.stdout)

    def add(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds

    def read(self) -> dict[str, float]:
        return {**self.seconds, "step": time.perf_counter() - self.began}
