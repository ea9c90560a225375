"""Ctrl-C and SIGTERM: all ranks stop at the same point, at which the run can be saved.

Sampling and grading change nothing, so a signal breaks them off. Any other work is finished first.
A second Ctrl-C stops at once.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import distributed

NOTICE = b"\nStopping at the next point where the run can be saved. Ctrl-C again stops at once.\n"


class Interrupted(KeyboardInterrupt):
    """Its one argument is the signal's number."""


class Signals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self.may_break_off = False

    def handle(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        if not self.received and distributed.rank() == 0:
            os.write(2, NOTICE)  # not print, which the signal may have come in the middle of
        self.received.append(number)
        if self.may_break_off:
            self.may_break_off = False
            raise Interrupted(number)

    @contextmanager
    def caught(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self.handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def stop_if_received(self) -> None:
        """On all ranks, if any has had a signal."""
        if received := distributed.gather(self.received):
            raise Interrupted(received[0])

    @contextmanager
    def stopping_point(self, break_off: bool) -> Iterator[None]:
        """Only a block in which no rank waits for another can be broken off."""
        self.stop_if_received()
        try:
            self.may_break_off = break_off
            yield
            self.may_break_off = False
        except Interrupted:
            pass
        self.stop_if_received()
