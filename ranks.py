"""Start several ranks on one machine without torchrun, whose rendezvous can fail on Windows.

    python ranks.py 2 train.py [CONFIG ...] [key=value ...]

The ranks find each other through a file. When one fails, the others are ended. Imports no torch.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

RENDEZVOUS = "FLATZERO_RENDEZVOUS"
SECONDS_TO_END = 10


def follow_launcher() -> None:
    """In a rank: end when the launcher is killed, and do not train on with the run locked."""
    launcher = os.getppid()

    def watch() -> None:
        if sys.platform == "win32":  # there, a process keeps its dead parent's id
            import _winapi

            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, launcher)
            _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
        else:
            while os.getppid() == launcher:
                time.sleep(0.2)
        os._exit(1)

    if RENDEZVOUS in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def ended_soon_on_failure() -> Iterator[None]:
    """Or at its exit, Python would wait for any thread that a grader has left hanging."""
    try:
        yield
    except BaseException:
        timer = threading.Timer(SECONDS_TO_END, os._exit, [1])
        timer.daemon = True
        timer.start()
        raise


def run(count: int, command: list[str], rendezvous: str) -> int:
    """The exit code of the first rank that fails, or 0."""
    shared = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)), **os.environ}
    shared |= {RENDEZVOUS: rendezvous, "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]

    def terminate(*_: object) -> None:
        for process in ranks:
            process.terminate()

    signal.signal(signal.SIGTERM, terminate)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # no nohup
        signal.signal(signal.SIGHUP, terminate)
    # A terminal sends Ctrl-C to the ranks itself. On Windows, terminate would not let them save.
    signal.signal(signal.SIGINT, signal.SIG_IGN if sys.platform == "win32" else terminate)
    while None in (codes := [process.poll() for process in ranks]) and not any(codes):
        time.sleep(0.1)
    terminate()
    for process in ranks:
        try:
            process.wait(SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            process.kill()
    code = next((code for code in codes if code), 0)
    return 128 - code if code < 0 else code  # a signal's number, as shells report it


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdecimal() or int(sys.argv[1]) < 1:
        sys.exit("usage: python ranks.py COUNT train.py [CONFIG ...] [key=value ...]")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        meeting = os.path.join(folder, "ranks")
        sys.exit(run(int(sys.argv[1]), [sys.executable, *sys.argv[2:]], meeting))
