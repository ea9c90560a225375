"""Run a model's program under bubblewrap: no network, none of the user's files, and limits.

docs/tasks.md says what is and is not contained. sandboxed.py is the part that runs inside.
"""

import contextlib
import json
import math
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import cache
from pathlib import Path
from threading import Timer
from typing import Any, NamedTuple

from config import RewardConfig, UserError, derive_seed
from reading import programs
from support.worker import OWN_GROUP, end_with_children

MAX_OUTPUT = 2**24  # bytes, of the output and of any one file
MAX_SCRATCH = 2**26
INSIDE = (Path(__file__).parent / "sandboxed.py").read_text("utf-8")
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))  # not a venv's
PASS_ANYTHING: dict[int, bool] = {}  # by a hash of the tests


class Outcome(NamedTuple):
    output: str
    problem: str | None  # None: the program ended normally


def failure(code: str, row: dict[str, Any], config: RewardConfig) -> str | None:
    """Why `code` fails the row's tests, or None if it passes them all. May raise TimeoutError."""
    tests = row["tests"]
    if isinstance(tests, dict) and not tests.get("fn_name"):
        for given, expected in zip(tests["inputs"], tests["outputs"], strict=True):
            output, problem = run({"code": code, "input": given}, config)
            if problem or words_by_line(output) != words_by_line(expected):
                return problem or "wrong output"
        return None
    # No exit code or message counts, but only this password, which is written after the last test.
    password = secrets.token_hex(16)
    job = {"code": code, "starter": row.get("starter") or "", "password": password}
    if isinstance(tests, dict):  # expected outputs never enter the sandbox
        job |= {"function": tests["fn_name"], "calls": tests["inputs"]}
    else:
        job |= {"tests": tests, "uncalled": programs.uncalled_tests(tests)}
    output, problem = run(job, config)
    _, is_done, results = output.rpartition(password)
    if problem or not is_done:
        return problem or "it ended before the tests did"
    return None if isinstance(tests, str) or returns(results, tests["outputs"]) else "wrong result"


def returns(printed: str, outputs: list[Any]) -> bool:
    """Whether the printed results match. APPS and TACO sometimes wrap each output in a list."""

    def is_same(found: Any, expected: Any) -> bool:
        if isinstance(found, list) and isinstance(expected, list):
            return len(found) == len(expected) and all(map(is_same, found, expected))
        if {type(found), type(expected)} in ({float}, {float, int}):
            return math.isclose(found, expected, rel_tol=1e-6, abs_tol=1e-9)
        return bool(found == expected)

    with contextlib.suppress(ValueError, TypeError, RecursionError, OverflowError):
        results = json.loads(printed)
        return is_same(results, outputs) or is_same([[result] for result in results], outputs)
    return False


def passes_anything(row: dict[str, Any], config: RewardConfig) -> bool:
    """Whether an empty program passes the row's asserts, which then test nothing."""
    if not isinstance(row["tests"], str):
        return False
    key = derive_seed(row["tests"], row.get("starter"))
    if key not in PASS_ANYTHING:
        try:
            PASS_ANYTHING[key] = failure("", row, config) is None
        except TimeoutError:
            PASS_ANYTHING[key] = False
    return PASS_ANYTHING[key]


def words_by_line(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().split("\n")]


def run(job: dict[str, Any], config: RewardConfig) -> Outcome:
    limits = {"memory": config.memory_mb * 2**20, "output": MAX_OUTPUT, "seconds": config.timeout}
    request = json.dumps({**job, **limits, "contained": not config.unsafe_code}).encode()
    variables = {key: os.environ[key] for key in ["SYSTEMROOT"] if key in os.environ}  # Windows
    command = [PYTHON, "-P", "-S", "-X", "utf8", "-c", INSIDE]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as output,  # files, not pipes: a child may hold them open
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command if config.unsafe_code else [*bubblewrap(), *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            cwd=scratch,
            env=variables | {"PYTHONHASHSEED": "0"},  # or a set's order would differ between runs
            **OWN_GROUP,
        ) as process,
    ):
        # subprocess's own timeout polls, which leaves a core idle for up to 50 ms a program.
        began, timer = time.monotonic(), Timer(config.timeout, end_with_children, [process])
        try:
            timer.start()
            process.communicate(request)
        finally:
            timer.cancel()
            end_with_children(process)
        if process.returncode and time.monotonic() - began >= config.timeout:
            raise TimeoutError
        output.seek(0)
        errors.seek(max(0, errors.seek(0, os.SEEK_END) - 300))
        last_error = errors.read(300).decode("utf-8", "replace").strip().rpartition("\n")[2]
        problem = last_error or f"exit code {process.returncode}" if process.returncode else None
        return Outcome(output.read(MAX_OUTPUT).decode("utf-8", "replace"), problem)


@cache
def bubblewrap() -> list[str]:
    """The command that shows a program the system's folders and this Python, all read-only."""
    program = shutil.which("bwrap")
    if program is None:
        raise UserError("bwrap is not installed")
    command = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    libraries = Path(sysconfig.get_path("stdlib")).resolve().parent
    for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", str(libraries), PYTHON):
        command += ["--ro-bind-try", path, path]
    if "--size" in subprocess.run([program, "--help"], capture_output=True, text=True).stdout:
        command += ["--size", str(MAX_SCRATCH)]  # from bubblewrap 0.7
    command += ["--tmpfs", "/scratch", "--chdir", "/scratch", "--dev", "/dev"]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/"]


def check(config: RewardConfig, user: str = "the code task") -> None:
    """Refuse to go on where programs cannot be contained."""
    try:
        problem = run({"code": "", "input": ""}, config).problem
    except (UserError, OSError) as error:
        problem = str(error) or "an empty program ran into reward.timeout"
    if problem and config.unsafe_code:
        raise UserError(f"{user} cannot run an empty program: {problem}")
    if problem:
        raise UserError(
            f"{user} runs programs under bubblewrap, which does not work here ({problem}). "
            "Install it (apt install bubblewrap), or set reward.unsafe_code=true to give the "
            "model's programs your files and your network"
        )
