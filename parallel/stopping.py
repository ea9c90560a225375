"""Stopping together: whatever asks for a stop, all ranks reach one point at which they can save.

A signal, a closed pipe, or a failure in sampling or grading is noted as a reason. Sampling and
grading change nothing, so they are broken off. An update is finished first. At the next `check`,
every rank raises `Interrupted`.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import distributed
from config import UserError
from parallel.link import PULSE, Link
from support import console
from support.console import Clock, Interrupted, Reason

T = TypeVar("T")

NOTICE = b"\nStopping at the next point where the run can be saved. Ctrl-C again stops at once.\n"
# A closed terminal, a scheduler's warnings, and Ctrl-Break. nohup or a program may have taken them.
IF_UNCLAIMED = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


class Stops:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.link: Link | None = None  # to the other side, if there are sampler ranks
        self.reasons: list[Reason] = []
        self.failure: BaseException | None = None  # this rank's own, with its traceback
        self.is_catching = self.is_attempting = False

    def check(self) -> None:
        """Raise on all ranks, if any has a reason. A failure says more than a signal."""
        with self.clock.waiting("the other ranks"):
            reasons = distributed.gather(self.reasons)
        if reasons:
            raise Interrupted(min(reasons, key=lambda reason: isinstance(reason, int)))

    def attempt(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """None if there is a reason to stop. `work` must change nothing, and wait for no rank."""
        try:
            self.is_attempting = True
            return self.breakable(work, arguments)
        except Interrupted:
            pass
        except BaseException as error:
            is_second_ctrl_c = isinstance(error, KeyboardInterrupt) and self.reasons
            if is_second_ctrl_c or not self.is_catching:  # then there is no run to save
                raise
            self.fail(error)
        finally:
            self.is_attempting = False
        return None

    def breakable(self, work: Callable[..., T], arguments: Any) -> T | None:
        """A signal raises only while this is on the stack, and so never in `attempt` itself."""
        return None if self.reasons else work(*arguments)

    def fail(self, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)  # saving may need the memory that they hold
        self.failure = self.failure or error
        self.reasons.append(str(error) if isinstance(error, UserError) else f"{error!r:.1000}")

    def handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.reasons:
            raise KeyboardInterrupt
        if not self.reasons and distributed.rank() == 0 and not distributed.is_sampler_rank():
            with suppress(OSError):  # Ctrl-C ends `tee` too
                os.write(2, NOTICE)  # not print, which the signal may have come in the middle of
        self.reasons.append(number)
        if any(own.f_code is Stops.breakable.__code__ for own, _ in traceback.walk_stack(frame)):
            raise Interrupted(number)

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers: list[int] = []
        if threading.current_thread() is threading.main_thread():
            others = [getattr(signal, name) for name in IF_UNCLAIMED if hasattr(signal, name)]
            numbers = [signal.SIGINT, signal.SIGTERM]
            numbers += [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
        before = {number: signal.signal(number, self.handle) for number in numbers}
        done = threading.Event()
        watcher = threading.Thread(target=self.watch, args=[done, bool(numbers)], daemon=True)
        watcher.start()
        self.is_catching = True
        try:
            yield
        finally:
            self.is_catching = False
            done.set()
            watcher.join()
            console.SCREEN_IS_GONE.clear()
            for number, handler in before.items():
                signal.signal(number, handler)

    def watch(self, done: threading.Event, handles_signals: bool) -> None:
        """Beside the main thread, which may be stuck in a grader."""
        main: Any = threading.main_thread().ident
        while not done.wait(PULSE):
            self.clock.tell_of_long_wait()
            is_asked = console.SCREEN_IS_GONE.is_set() or (self.link and self.link.stop.is_set())
            if is_asked and not self.reasons:
                self.reasons.append(signal.SIGTERM)
            if self.reasons and self.link:
                self.link.stop.set()
            # Again and again, since a grader may catch all that is raised in it.
            if self.reasons and self.is_attempting and handles_signals and sys.platform != "win32":
                signal.pthread_kill(main, signal.SIGTERM)

    @contextmanager
    def failures_raised(self) -> Iterator[None]:
        """Around a whole job: one that a failure has stopped ends with that failure."""
        try:
            with no_silent_exit():
                yield
        except Interrupted as stop:
            if isinstance(stop.args[0], int):
                raise
            failure = self.failure or UserError(stop.args[0])
            raise failure from failure.__cause__


@contextmanager
def no_silent_exit() -> Iterator[None]:
    """`os._exit(0)` in a user's code would pass for a finished job, so it raises as `exit` does."""
    usual, process = os._exit, os.getpid()

    def checked(status: int) -> Any:
        if status % 256 == 0 and os.getpid() == process:  # a forked child does end in this way
            raise SystemExit("os._exit(0)")
        usual(status)

    os._exit = checked
    try:
        yield
    finally:
        os._exit = usual
