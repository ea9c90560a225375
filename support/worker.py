"""Grading on all of a rank's cores: threads, each with helper processes that answer its requests.

A helper is killed and replaced when a request takes too long or too much memory. That needs no
signal or main thread, so it works on Windows. It is started by file path, because multiprocessing
would run train.py again and import torch.
"""

import atexit
import contextlib
import faulthandler
import json
import math
import mmap
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from pathlib import Path
from typing import Any, TypeVar

SECONDS_TO_START = 120
SECONDS_BETWEEN_LOOKS = 0.05  # at a worker's memory, or for a signal
SECONDS_WORTH_SHARING = 1.0  # of work that is left: a new worker takes about as long to start
# For Popen. Ctrl-C then reaches only the trainer, which may want to finish its step.
OWN_GROUP: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
}
THREAD = threading.local()
WORKERS: "dict[tuple[Path, int], Worker]" = {}

T = TypeVar("T")


def cores() -> int:
    """This rank's share. With more programs at once, waiting would count as a timeout."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def while_quick(work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """The results for the first items: for all, unless the work proves slow enough to share."""
    began, results = time.monotonic(), list[T]()
    for item in items:
        results.append(work(item))
        spent = time.monotonic() - began
        if is_worth_sharing(spent, len(results), len(items) - len(results)):
            break
    return results


def is_worth_sharing(seconds: float, done: int, left: int) -> bool:
    return done > 0 and min(4 * seconds, seconds / done * left) > SECONDS_WORTH_SHARING


class Pool:
    """Threads for work that waits for another process. Those that hang are left behind."""

    def __init__(self, threads: int) -> None:
        self.threads, self.futures = threads, list[Future[Any]]()
        self.due: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(self, work: Callable[[Any], T], item: Any) -> Future[T]:
        if len(self.futures) < self.threads:
            threading.Thread(target=self.take_seat, args=[len(self.futures)], daemon=True).start()
        self.futures.append(Future())
        self.due.put((self.futures[-1], work, item))
        return self.futures[-1]

    def take_seat(self, seat: int) -> None:
        THREAD.seat = seat
        for future, work, item in iter(self.due.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(item))
                except BaseException as error:
                    future.set_exception(error)

    def close(self) -> None:
        for future in self.futures:
            future.cancel()
        for _ in range(self.threads):
            self.due.put(None)


def side_by_side(work: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """The results in the items' order. A failure or a signal ends the wait at once."""
    with contextlib.closing(Pool(threads)) as pool:
        futures = [pool.submit(work, item) for item in items]
        while True:
            done, left = wait(futures, SECONDS_BETWEEN_LOOKS, FIRST_EXCEPTION)
            results = [future.result() for future in futures if future in done]
            if not left:
                return results


def wait_for_any(futures: Sequence[Future[Any]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if wait(futures, min(left, SECONDS_BETWEEN_LOOKS), FIRST_COMPLETED).done:
            return


def own(script: Path) -> "Worker":
    """This thread's worker, started at its first use. Threads that are not ours share one."""
    key = script, getattr(THREAD, "seat", 0)
    if key not in WORKERS:
        WORKERS[key] = Worker(script)
    return WORKERS[key]


def dismiss(script: Path) -> None:
    for key in [key for key in WORKERS if key[0] == script]:
        WORKERS.pop(key).stop()


def end_with_children(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        if process.poll() is None:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


class WorkerError(Exception):
    """The worker raised, died or did not start."""


class Worker:
    """Runs `script`, which must call `serve`."""

    def __init__(self, script: Path) -> None:
        self.script, self.lock = script, threading.Lock()
        self.start()
        atexit.register(self.stop)

    def start(self) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, str(self.script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # or a set's order would differ between ranks
            **OWN_GROUP,
        )
        self.lines: queue.Queue[bytes] = queue.Queue()
        self.is_ready = self.is_asked = False
        self.first_size = 0  # before its first request with a limit on memory
        ends = self.process.stdout, self.lines
        threading.Thread(target=forward, args=ends, daemon=True).start()

    def stop(self) -> None:
        if self.process.returncode is None:  # after that, its id may be another's
            end_with_children(self.process)
        self.process.wait()
        self.is_ready = False
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def ask(self, arguments: list[Any], seconds: float, memory: float = math.inf) -> Any:
        """The result, or TimeoutError, MemoryError or WorkerError. Start-up is not on the clock.

        A request may take `memory` bytes. Once earlier ones have leaked as many, it is replaced.
        """
        with self.lock:
            # An interrupt may have left an answer unread, which would pass for the next.
            if self.is_asked or self.process.returncode is not None:
                self.stop()
                self.start()
            try:
                if not self.is_ready:
                    self.is_ready = self.receive(SECONDS_TO_START, math.inf)
                size = self.size() if memory < math.inf else 0
                self.is_asked, self.first_size = True, self.first_size or size
                self.process.stdin.write(json.dumps([arguments, seconds]).encode() + b"\n")
                self.process.stdin.flush()
                result = self.receive(seconds, size + memory)
            except (TimeoutError, MemoryError):
                self.stop()
                raise
            except (OSError, EOFError):
                self.stop()
                raise WorkerError(f"`python {self.script}` ended without an answer") from None
            if size and self.size() > self.first_size + memory:
                self.stop()
            return result

    def size(self) -> int:
        """The bytes that it has in memory. Only Linux tells."""
        with contextlib.suppress(OSError):
            pages = Path(f"/proc/{self.process.pid}/statm").read_bytes().split()[1]
            return int(pages) * mmap.PAGESIZE
        return 0

    def receive(self, seconds: float, largest: float) -> Any:
        deadline, line = time.monotonic() + seconds, None
        while line is None:
            try:
                line = self.lines.get(timeout=SECONDS_BETWEEN_LOOKS)
            except queue.Empty:
                if time.monotonic() > deadline:
                    raise TimeoutError from None
                if self.size() > largest:
                    raise MemoryError from None
        if not line.endswith(b"\n"):
            raise EOFError
        self.is_asked = False
        result, error = json.loads(line)
        if error:
            raise WorkerError(error)
        return result


def forward(stream: Any, lines: queue.Queue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def end_with_trainer() -> None:
    """Leave a process that kills this one and its children once the trainer's pipe has closed.

    A thread would not do: a grader that hangs in a regular expression holds the GIL.
    """
    worker = os.getpid()
    if sys.platform != "win32" and os.fork() == 0:
        try:
            os.close(1)  # so that the trainer sees the worker die
            pipe = select.poll()
            pipe.register(0, select.POLLHUP)
            pipe.poll()
            os.killpg(worker, signal.SIGKILL)
        finally:
            os._exit(1)


def serve(work: Callable[..., Any]) -> None:
    """The worker's side. It ends when the trainer's end of the pipe closes."""
    end_with_trainer()
    # On copies of the pipes: no library, nor its children, may read a request or print an answer.
    requests, channel = (open(os.dup(n), "rw"[n], encoding="utf-8") for n in (0, 1))  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    print(json.dumps([True, None]), file=channel, flush=True)
    for line in requests:
        arguments, seconds = json.loads(line)
        # On Windows, it is this watchdog that ends the worker of a trainer that was killed.
        faulthandler.dump_traceback_later(seconds + 5, exit=True)
        try:
            outcome = [work(*arguments), None]
        except Exception as error:
            outcome = [None, f"{type(error).__name__}: {error!s:.300}"]
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(outcome), file=channel, flush=True)
