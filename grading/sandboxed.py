"""Runs inside the sandbox: set the limits, then run the program.

sandbox.py has a bare Python call `main`, with the job as JSON on standard input. Python tests stay
in that process (see testing.py), and the program gets one of its own, which has never held them.
"""

import __future__

import builtins
import io
import json
import os
import site
import sys
from typing import IO, Any

MAX_PROCESSES = 256
PR_SET_DUMPABLE = 4
STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
# Many problems come from judges at which these names need no import.
PRELUDE = """
from typing import *
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import ceil, comb, factorial, floor, gcd, inf, isqrt, lcm, log, log2, perm, prod, sqrt
from operator import add, and_, mul, or_, sub, xor
from string import ascii_letters, ascii_lowercase, ascii_uppercase
import bisect, collections, functools, heapq, itertools, math, random, re, string, sys
"""


def set_limits(job: dict[str, Any]) -> None:
    if sys.platform != "win32":
        import resource
        import signal

        limits = {resource.RLIMIT_FSIZE: job["output"], resource.RLIMIT_CORE: 0}
        # The trainer enforces the timeout. These two are for when the trainer has been killed.
        signal.alarm(int(job["seconds"]) + 5)
        limits[resource.RLIMIT_CPU] = int(job["seconds"]) + 5
        if sys.platform == "linux":
            limits[resource.RLIMIT_AS] = job["memory"]
        if job["contained"]:  # outside, all the user's processes would count
            limits[resource.RLIMIT_NPROC] = MAX_PROCESSES
        for kind, value in limits.items():
            hard = resource.getrlimit(kind)[1]
            value = value if hard == resource.RLIM_INFINITY else min(value, hard)
            resource.setrlimit(kind, (value, value))


def give_input(text: str) -> None:
    """As a real file, because programs also read it by open(0), os.read and /dev/stdin."""
    with open("input.txt", "w", encoding="utf-8", newline="") as file:
        file.write(text)
    os.dup2(os.open("input.txt", os.O_RDONLY), 0)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115

    def open_streams(file: Any, *args: Any, usual: Any = open, **options: Any) -> Any:
        number = STREAMS.get(str(file))  # their links lead into /proc, which is not mounted
        return usual(file if number is None else os.dup(number), *args, **options)

    builtins.open = io.open = open_streams


def prelude() -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(PRELUDE, names)
    del names["__builtins__"]
    return names


def load_program(module: Any, code: str, starter: str) -> None:
    """Not as __main__, so that no demonstration runs."""
    sys.modules["solution"] = sys.modules["__main__"] = module
    vars(builtins).update(prelude())
    lazy = __future__.annotations.compiler_flag  # hints may name a class that the tests define
    for source in (starter, code):
        exec(compile(source, "solution", "exec", lazy), vars(module))


def run_calls(job: dict[str, Any]) -> None:
    """Only the results are printed. The expected ones are not here, so none can be forged."""
    name, module = job["function"], type(sys)("solution")
    results = open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115
    os.dup2(2, 1)
    load_program(module, job["code"], job["starter"])
    for arguments in job["calls"]:
        function = getattr(module, name, None) or getattr(module.Solution(), name)
        print(json.dumps(function(*arguments), default=list), file=results, flush=True)
    os._exit(0)


def run_as_prompt(code: str) -> None:
    """For the python tool: as at an interactive prompt, a last expression's value is shown."""
    import ast

    names = {"__name__": "__main__"}
    errors, sys.stderr = sys.stderr, sys.stdout
    __import__("random").seed(0)  # or a run could not be repeated
    try:
        tree = ast.parse(code, "program")
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "program", "exec"), names)
        if last is not None:
            exec(compile(ast.Interactive([last]), "program", "single"), names)
    except Exception as error:
        sys.stderr = errors  # sandbox.py reports its last line
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split())[:250])


def start_program(limits: dict[str, Any]) -> tuple[IO[bytes], IO[bytes]]:
    """The pipes from its process and to it."""
    if not hasattr(os, "fork"):
        import subprocess

        command = [*sys.orig_argv[:-1], json.dumps(limits | {"role": "program"})]
        process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return process.stdout, process.stdin
    (from_program, to_tests), (from_tests, to_program) = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.dup2(from_tests, 0)
        os.dup2(to_tests, 1)
        os.closerange(3, to_program + 1)
        serve_tests(limits)
    os.close(from_tests)
    os.close(to_tests)
    return open(from_program, "rb"), open(to_program, "wb")


def serve_tests(limits: dict[str, Any]) -> None:
    from grading.program import Program

    reader, writer = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)
    enter(limits, "")
    Program(reader, writer, load_program).run()


def run_tests(limits: dict[str, Any]) -> None:
    import signal

    from grading import testing

    if sys.platform == "linux":  # then no other process can read this one's memory, or write to it
        __import__("ctypes").CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    names = prelude()
    pipes = start_program(limits)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no exception from outside, which a test catches
    job = json.loads(sys.stdin.buffer.read())
    enter(limits, "")
    testing.run(*pipes, job, names)


def enter(limits: dict[str, Any], text: str) -> None:
    os.environ.clear()
    site.setquit()
    give_input(text)
    set_limits(limits)


def main() -> None:
    limits = json.loads(sys.argv[2])
    del sys.argv[1:], sys.path[0]
    if limits["role"] == "tests":
        run_tests(limits)
    elif limits["role"] == "program":
        serve_tests(limits)
    job = json.loads(sys.stdin.buffer.read())
    enter(limits, job.get("input", ""))
    if "calls" in job:
        run_calls(job)
    elif "shows_value" in job:
        run_as_prompt(job["code"])
    else:
        names = {"__name__": "__main__", "__builtins__": vars(builtins) | prelude()}
        exec(compile(job["code"], "solution", "exec"), names)
