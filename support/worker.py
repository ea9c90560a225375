"""A helper process that answers requests, and is killed and replaced when one takes too long.

It needs no signal, fork or main thread, so it works on Windows. It is started by file path,
because multiprocessing would run train.py again and import torch.
"""

import atexit
import contextlib
import faulthandler
import json
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

SECONDS_TO_START = 120
# For Popen. Ctrl-C then reaches only the trainer, which may want to finish its step.
OWN_GROUP: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
}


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
            **OWN_GROUP,
        )
        self.lines: queue.Queue[bytes] = queue.Queue()
        self.is_ready = self.is_asked = False
        ends = self.process.stdout, self.lines
        threading.Thread(target=forward, args=ends, daemon=True).start()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def ask(self, arguments: list[Any], seconds: float) -> Any:
        """The result, or TimeoutError, or WorkerError. Its start-up is not on the clock."""
        with self.lock:
            if self.is_asked:  # an interrupt left an answer unread, which would pass for the next
                self.stop()
                self.start()
            try:
                if not self.is_ready:
                    self.is_ready = self.receive(SECONDS_TO_START)
                self.is_asked = True
                self.process.stdin.write(json.dumps([arguments, seconds]).encode() + b"\n")
                self.process.stdin.flush()
                return self.receive(seconds)
            except (queue.Empty, OSError, EOFError) as error:
                self.stop()
                self.start()
                if isinstance(error, queue.Empty):
                    raise TimeoutError from None
                raise WorkerError(f"`python {self.script}` ended without an answer") from None

    def receive(self, seconds: float) -> Any:
        line = self.lines.get(timeout=seconds)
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


def serve(work: Callable[..., Any]) -> None:
    """The worker's side. It ends when the trainer's end of the pipe closes."""
    channel, sys.stdout = sys.stdout, sys.stderr  # a library's print must not pass for an answer
    print(json.dumps([True, None]), file=channel, flush=True)
    for line in sys.stdin:
        arguments, seconds = json.loads(line)
        # If the trainer is killed meanwhile, this watchdog, which needs no GIL, ends the worker.
        faulthandler.dump_traceback_later(seconds + 5, exit=True)
        try:
            outcome = [work(*arguments), None]
        except Exception as error:
            outcome = [None, f"{type(error).__name__}: {error}"[:300]]
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(outcome), file=channel, flush=True)
