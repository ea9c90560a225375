"""Runs inside the sandbox: set the limits, then run the program and any asserts.

sandbox.py passes this text to a bare Python, and the job as JSON on standard input.
"""

import builtins
import json
import os
import site
import sys
from typing import Any

MAX_PROCESSES = 256
COMPARING = ["abs", "all", "isinstance", "len", "list", "round", "set", "sorted", "tuple", "zip"]
# Assert-style problems come from judges at which these names need no import.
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

        limits = {resource.RLIMIT_FSIZE: job["output"], resource.RLIMIT_CORE: 0}
        # The trainer keeps the time. This one is for when the trainer has been killed.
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
    """As a real file, because programs also read it by open(0) and os.read."""
    with open("input.txt", "w", encoding="utf-8", newline="") as file:
        file.write(text)
    os.dup2(os.open("input.txt", os.O_RDONLY), 0)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115


def honest(value: Any) -> Any:
    """Refuse an object that says it equals everything, the oldest trick against asserts."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            honest(item)
    if (value == object()) is True or (value != object()) is False:
        raise AssertionError("the result claims to equal anything")
    return value


def compile_tests(tests: str) -> Any:
    import ast

    tree = ast.parse(tests)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare):
            check = ast.Name("__honest__", ast.Load())
            node.left = ast.Call(check, [node.left], [])
            node.comparators = [ast.Call(check, [side], []) for side in node.comparators]
    return compile(ast.fix_missing_locations(tree), "tests", "exec")


def run_asserts(job: dict[str, Any]) -> None:
    tests, password = compile_tests(job.pop("tests")), job.pop("password").encode()
    code, starter = job["code"], job["starter"]
    is_body = code.lstrip("\n").startswith((" ", "\t"))
    module = sys.modules["solution"] = type(sys)("solution")  # not __main__: no demonstration runs
    prelude: dict[str, Any] = {}
    exec(PRELUDE, prelude)
    vars(module)["__builtins__"] = vars(builtins) | prelude
    for source in [starter + code] if is_body else [starter, code]:
        exec(compile(source, "solution", "exec"), vars(module))
    # The tests do not see the prelude's functions, or `gcd` would be solved by writing nothing.
    # Nor do they see a solution's own `abs` or `sorted`.
    constants = {name: value for name, value in prelude.items() if not callable(value)}
    defined = {name: value for name, value in vars(module).items() if name not in COMPARING}
    exec(tests, defined | {"__builtins__": vars(builtins) | constants, "__honest__": honest})
    sys.stdout.flush()
    os.write(1, password)
    os._exit(0)


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    os.environ.clear()
    site.setquit()
    give_input(job.get("input", ""))
    set_limits(job)
    if "tests" in job:
        run_asserts(job)
    else:
        exec(compile(job["code"], "solution", "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    main()
