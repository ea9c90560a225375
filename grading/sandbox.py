"""Run a model's program under bubblewrap: no network, none of the user's files, and limits.

docs/tasks.md says what is and is not contained. sandboxed.py is the part that runs inside.
"""

import compileall
import contextlib
import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from decimal import Decimal
from functools import cache
from pathlib import Path
from threading import Timer
from typing import Any, NamedTuple

from config import RewardConfig, UserError, derive_seed
from grading import roles
from reading import programs
from support.worker import OWN_GROUP, end_with_children

MAX_OUTPUT = 2**24  # bytes, of the output and of any one file
MAX_SCRATCH = 2**26
HERE, INSIDE = Path(__file__).resolve().parent, "/flatzero"  # this folder; its parent in there
START = (
    "import sys; sys.path.insert(0, sys.argv[1]); from grading import sandboxed; sandboxed.main()"
)
NUMBER = re.compile(  # but not 007
    r"[-+]?(?=\.?[0-9])(0|[1-9][0-9]{0,999})?(\.(?P<places>[0-9]{0,999}))?([eE][-+]?[0-9]{1,3})?"
)
ASKS_FOR_LIST = re.compile(r"(?i)(\breturns?( \w+){0,2}? |-> ?)(list|array)( of| with|[.,:\[]|$)")
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))  # not a venv's
TIMED_OUT: set[int] = set()  # hashes of programs with their tests: a group's replies often agree
PASS_ANYTHING: dict[int, bool] = {}  # by a hash of the tests


class Outcome(NamedTuple):
    output: str
    problem: str | None  # None: the program ended normally


def passes(code: str, row: dict[str, Any], config: RewardConfig) -> bool | None:
    """Whether `code` passes all the row's tests. None if it times out, or has done so before."""
    attempt = derive_seed(code, row["tests"], row.get("starter"), config)
    if attempt not in TIMED_OUT:
        with contextlib.suppress(TimeoutError):
            return failure(code, row, config) is None
        TIMED_OUT.add(attempt)
    return None


def failure(code: str, row: dict[str, Any], config: RewardConfig) -> str | None:
    """Why `code` fails the row's tests, or None if it passes them all. May raise TimeoutError."""
    tests = row["tests"]
    if isinstance(tests, dict) and not tests.get("fn_name"):
        for given, expected in zip(tests["inputs"], tests["outputs"], strict=True):
            output, problem = run({"code": code, "input": given}, config)
            if problem or not prints(output, expected):
                return problem or "wrong output"
        return None
    starter = row.get("starter") or ""
    if code.lstrip("\n").startswith((" ", "\t")):  # the body of the starter's last function
        code = starter + code
    job = {"code": code, "starter": programs.completed(starter)}
    if isinstance(tests, str):
        names = roles.of_names(tests, job["starter"], str(row.get("entry_point") or ""), code)
        return run(job | names | {"tests": tests}, config).problem
    output, problem = run(job | {"function": tests["fn_name"], "calls": tests["inputs"]}, config)
    is_right = returns(output, tests["outputs"], str(row.get("question") or row.get("prompt")))
    return problem or (None if is_right else "wrong result")


def prints(output: str, expected: str) -> bool:
    """The same words on the same lines."""
    lines = [[line.split() for line in text.strip().split("\n")] for text in (output, expected)]
    if list(map(len, lines[0])) != list(map(len, lines[1])):
        return False
    return all(map(is_same_word, *map(itertools.chain.from_iterable, lines)))


def is_same_word(found: str, expected: str) -> bool:
    """A number may be off by a millionth; by a millionth part, if it is given to six places."""
    if found == expected:
        return True
    number = NUMBER.fullmatch(expected)
    if not (number and NUMBER.fullmatch(found)):
        return False
    is_rounded = len(number["places"] or "") >= 6
    scale = max(Decimal(1), abs(Decimal(expected))) if is_rounded else Decimal(1)
    return abs(Decimal(found) - Decimal(expected)) * 10**6 <= scale


def returns(printed: str, outputs: list[Any], question: str) -> bool:
    """Whether the results, a line of JSON each, match."""

    def is_same(found: Any, expected: Any) -> bool:
        if isinstance(found, list) and isinstance(expected, list):
            return len(found) == len(expected) and all(map(is_same, found, expected))
        if {type(found), type(expected)} in ({float}, {float, int}):
            return math.isclose(found, expected, rel_tol=1e-6, abs_tol=1e-9)
        return bool(found == expected)

    with contextlib.suppress(ValueError, TypeError, RecursionError, OverflowError):
        results = list(map(json.loads, printed.splitlines()))
        # APPS and TACO sometimes wrap each output in a list. That cannot be why it is a list.
        lacks_list = ASKS_FOR_LIST.search(question) and list not in map(type, results)
        is_wrapped = not lacks_list and is_same([[result] for result in results], outputs)
        return is_wrapped or is_same(results, outputs)
    return False


def passes_anything(row: dict[str, Any], config: RewardConfig) -> bool:
    """Whether an empty program passes the row's asserts, which then test nothing."""
    if not isinstance(row["tests"], str):
        return False
    key = derive_seed(row["tests"], row.get("starter"))
    if key not in PASS_ANYTHING:
        PASS_ANYTHING[key] = bool(passes("", row, config))
    return PASS_ANYTHING[key]


def run(job: dict[str, Any], config: RewardConfig) -> Outcome:
    limits: dict[str, Any] = {
        "memory": config.memory_mb * 2**20,
        "output": MAX_OUTPUT,
        "seconds": config.timeout,
    }
    limits |= {"contained": not config.unsafe_code, "role": "tests" if "tests" in job else "alone"}
    variables = {key: os.environ[key] for key in ["SYSTEMROOT"] if key in os.environ}  # Windows
    root = str(HERE.parent) if config.unsafe_code else INSIDE
    command = [PYTHON, "-P", "-S", "-X", "utf8", "-c", START, root, json.dumps(limits)]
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
            process.communicate(json.dumps(job).encode())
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
    command += ["--as-pid-1"]  # or the exit code would come by way of a process open to the program
    compileall.compile_dir(HERE, quiet=2)  # in there, Python could not keep the bytecode
    command += ["--ro-bind", str(HERE), f"{INSIDE}/grading"]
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
