"""A stopwatch for the phases of a step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.began = time.perf_counter()
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Each phase ends by reading a result from the device, so nothing is left queued."""
        began = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0) + time.perf_counter() - began

    def read(self) -> dict[str, float]:
        return {**self.seconds, "step": time.perf_counter() - self.began}
