"""Runs inside the sandbox: set the limits, then run the program and its tests.

sandbox.py passes this text to a bare Python, and the job as JSON on standard input.
"""

import __future__

import builtins
import io
import itertools
import json
import os
import site
import sys
from types import SimpleNamespace
from typing import Any

MAX_PROCESSES = 256
COMPARING = ["abs", "all", "isinstance", "len", "list", "round", "set", "sorted", "tuple", "zip"]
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


def honest(value: Any, depth: int = 3) -> Any:
    """Refuse a result whose __eq__ accepts anything. In a container, check the first few items."""
    if type(value) in (list, tuple, set, dict):
        items = value.values() if isinstance(value, dict) else value
        for item in itertools.islice(items, 4 if depth else 0):
            honest(item, depth - 1)
        return value
    try:
        equals_anything = bool(value == object() or not value != object())  # noqa: SIM202
    except Exception:  # an honest __eq__ that looks for the other's attributes
        return value
    if equals_anything:
        raise AssertionError("the result claims to equal anything")
    return value


def compile_tests(tests: str) -> Any:
    import ast

    def guarded(values: list[Any]) -> list[Any]:
        check = ast.Name("__honest__", ast.Load())
        return [v if isinstance(v, ast.Starred) else ast.Call(check, [v], []) for v in values]

    def starts_pytest(statement: Any) -> bool:
        text = ast.unparse(statement) if isinstance(statement, ast.If) else ""
        return "pytest.main(" in text and "assert" not in text

    tree = ast.parse(tests)
    tree.body = [statement for statement in tree.body if not starts_pytest(statement)]
    if "ANY" not in tests:  # mock.ANY equals anything by design
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.Compare):
                node.left, *node.comparators = guarded([node.left, *node.comparators])
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("Equal"):
                node.args = guarded(node.args)
    return compile(ast.fix_missing_locations(tree), "tests", "exec")


class Approx:
    def __init__(self, expected: Any, rel: Any = None, abs: Any = None) -> None:
        self.expected, self.margins = expected, (rel, abs)

    def __eq__(self, found: Any) -> bool:
        expected, (rel, absolute) = self.expected, self.margins
        if isinstance(expected, list | tuple | dict):
            keys = list(expected) if isinstance(expected, dict) else range(len(expected))
            is_alike = isinstance(found, list | tuple | dict) and len(found) == len(expected)
            return is_alike and all(Approx(expected[k], *self.margins) == found[k] for k in keys)
        if not all(hasattr(value, "real") for value in (expected, found)):
            return bool(expected == found)
        rel = (1e-6 if absolute is None else 0) if rel is None else rel
        margin = max(rel * abs(expected), 1e-12 if absolute is None else absolute)
        return bool(found == expected or abs(found - expected) <= margin < float("inf"))


def small_pytest() -> Any:
    """The sandbox has the standard library only. programs.PYTEST lists what is here."""
    import contextlib
    import re

    def raises(kinds: Any, function: Any = None, *args: Any, **options: Any) -> Any:
        if function is None:
            return expecting(kinds, **options)
        with expecting(kinds) as caught:
            function(*args, **options)
        return caught

    @contextlib.contextmanager
    def expecting(kinds: Any, match: str = "") -> Any:
        caught = SimpleNamespace()
        try:
            yield caught
        except kinds as error:
            caught.value, caught.type = error, type(error)
            assert re.search(match, str(error)), f"{error} does not match {match}"
        else:
            fail(f"did not raise {kinds}")

    def fail(reason: str = "") -> None:
        sys.exit(f"failed: {reason}")  # like pytest's own, no `except Exception` catches it

    def parametrize(names: Any, values: Any, **_: Any) -> Any:
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        cases = [dict(zip(names, v if names[1:] else [v], strict=True)) for v in values]

        def mark(test: Any) -> Any:
            test.cases = [old | new for old in getattr(test, "cases", [{}]) for new in cases]
            return test

        return mark

    module = type(sys)("pytest")
    vars(module).update(approx=Approx, raises=raises, fail=fail, main=lambda *_: 0)
    vars(module).update(mark=SimpleNamespace(parametrize=parametrize))
    return module


def run_test(test: Any) -> None:
    """A function or a class, as pytest or unittest would run it."""
    unittest = sys.modules.get("unittest")
    if not isinstance(test, type):
        for case in getattr(test, "cases", [{}]):
            result = test(**case)
            if hasattr(result, "__await__"):
                __import__("asyncio").run(result)
    elif unittest and issubclass(test, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult())
        for case, reason in result.errors + result.failures + result.skipped:
            # Only the tests' own decorator may skip one, and not the program by raising SkipTest.
            method = getattr(test, getattr(case, "_testMethodName", ""), test)
            assert any(hasattr(x, "__unittest_skip__") for x in (method, test)), reason.strip()
    else:
        if hasattr(test, "setup_class"):
            test.setup_class()
        for name in [name for name in dir(test) if name.startswith("test")]:
            instance = test()
            setup = getattr(instance, "setup_method", None)
            if setup and setup.__code__.co_argcount > 1:  # setup_method(self, method)
                setup(getattr(instance, name))
            elif setup:
                setup()
            run_test(getattr(instance, name))


def prelude() -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(PRELUDE, names)
    return names


def load_program(job: dict[str, Any]) -> dict[str, Any]:
    code, starter = job["code"], job["starter"]
    is_body = code.lstrip("\n").startswith((" ", "\t"))
    module = sys.modules["solution"] = type(sys)("solution")  # not __main__: no demonstration runs
    sys.modules["__main__"] = module  # for tests that patch it there
    vars(builtins).update(prelude())
    lazy = __future__.annotations.compiler_flag  # hints may name a class that the tests define
    if starter.rstrip().endswith(":") and not is_body:  # a signature alone does not compile
        starter = starter.rstrip() + " pass"
    sources = [starter + code] if is_body else [starter, code]
    for source in sources:
        exec(compile(source, "solution", "exec", lazy), vars(module))
    return vars(module)


def run_asserts(job: dict[str, Any]) -> None:
    text, password = job.pop("tests"), job.pop("password")
    # The tests do not see the prelude's functions, or `gcd` would be solved by writing nothing.
    given = {k: v for k, v in prelude().items() if not callable(v) or "typing" in repr(v)}
    given = vars(builtins) | given | {"__file__": "tests.py"}
    if "pytest" in text:
        given["pytest"] = sys.modules["pytest"] = small_pytest()
    if "unittest" in text:
        vars(__import__("unittest"))["main"] = lambda *_, **__: None  # `run_test` does its work
    tests, program = compile_tests(text), load_program(job)

    class Program(dict[str, Any]):
        """The tests read the program's names as they are now, but not its own `abs` or `sorted`."""

        def __getitem__(self, name: str) -> Any:
            is_programs = name in program and name not in COMPARING
            return program[name] if is_programs else super().__getitem__(name)

    class Tests(dict[str, Any]):
        """The tests' globals. Variables are shared with the program, but functions stay apart."""

        def __setitem__(self, name: str, value: Any) -> None:
            self.pop(name, None)
            is_own = callable(value) or callable(program.get(name)) or name in COMPARING
            dict.__setitem__(self if is_own else program, name, value)
            if isinstance(value, type) and name not in vars(builtins):
                program.setdefault(name, value)

    names = Tests(__builtins__=Program(given), __honest__=honest, __name__="__main__")
    exec(tests, names)
    for name in job.get("uncalled", []):
        run_test(names[name])
    finish(password)


def run_calls(job: dict[str, Any]) -> None:
    password, name, program = job.pop("password"), job["function"], load_program(job)
    function = program.get(name)
    results = [  # each as text at once: the next call may change it
        json.dumps((function or getattr(program["Solution"](), name))(*arguments), default=list)
        for arguments in job["calls"]
    ]
    finish(f"{password}[{','.join(results)}]")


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


def finish(text: str) -> None:
    sys.stdout.flush()
    os.write(1, text.encode())
    os._exit(0)


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    os.environ.clear()
    site.setquit()
    give_input(job.get("input", ""))
    set_limits(job)
    if "tests" in job:
        run_asserts(job)
    elif "calls" in job:
        run_calls(job)
    elif "shows_value" in job:
        run_as_prompt(job["code"])
    else:
        names = {"__name__": "__main__", "__builtins__": vars(builtins) | prelude()}
        exec(compile(job["code"], "solution", "exec"), names)


if __name__ == "__main__":
    main()
