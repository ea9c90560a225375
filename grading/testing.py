"""Runs inside the sandbox, in the tests' own process: run a row's Python tests.

The program is in another process, and nothing of its runs here. Only this process says whether it
has passed, by its exit code. The job has the names of roles.py, and docs/tasks.md has the rules.
"""

import __future__

import builtins
import importlib
import os
import random
import re
import sys
import types
import typing
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import environ, getcwd  # as they are before any test patches them
from typing import IO, Any, NoReturn

from grading import handles
from grading.bridge import give_up
from grading.handles import is_handle
from grading.referee import Referee

STREAMS = [(sys, "stdin"), (sys, "stdout"), (sys, "stderr")]
LAZY = __future__.annotations.compiler_flag  # hints may name a class that the tests define
AFTER_PYTEST = object()  # what pytest.main returns, so that sys.exit of it ends no test


class Names(dict[str, Any]):
    """Builtins for the tests. Any other name is looked up in the program."""

    tests: "Tests"

    def __missing__(self, name: str) -> Any:
        try:
            return self.tests.look_up(name)
        except KeyError:
            return vars(typing)[name]


class Tests(Referee):
    """Makes it look to the tests as if the program were in their process."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes], job: dict[str, Any]) -> None:
        super().__init__(reader, writer)
        self.job, self.given = job, Names()  # what they have without the program
        self.names: dict[str, Any] = {"__name__": "__main__", "__file__": "tests.py"}
        self.names["__builtins__"] = self.given
        self.functions: dict[str, Any] = {}  # the program's
        self.usual: dict[Any, Any] = {place: getattr(*place) for place in STREAMS}
        self.told: tuple[Any, ...] = (), {}, getcwd()  # the program's surroundings

    def run(self, prelude: dict[str, Any]) -> None:
        text = self.job["tests"]
        sys.modules["solution"] = self.as_module()
        self.set_up(text)
        self.load(prelude)
        sys.modules["__main__"] = sys.modules["solution"]
        try:
            exec(compile(text, "tests", "exec"), self.names)
        except SystemExit as error:
            if error.code is not AFTER_PYTEST:
                raise
        for name in self.job["uncalled"]:
            run_test(self.names[name])

    # --- Whose name is it? ------------------------------------------------------------------------
    def load(self, prelude: dict[str, Any]) -> None:
        job, given = self.job, self.given
        starter = {"__name__": "solution", "__builtins__": Names(vars(builtins) | prelude)}
        exec(compile(job["starter"], "starter", "exec", LAZY), starter)
        for name in ["__name__", *job["programs"]]:
            starter.pop(name, None)
        # The prelude's functions are left out, or `gcd` would be solved by writing nothing.
        given |= {k: v for k, v in prelude.items() if isinstance(v, str | float)} | vars(builtins)
        given |= {k: v for k, v in starter.items() if k != "__builtins__"}
        for name, attributes in job["modules"].items():  # used, but not imported
            with suppress(ImportError):
                module = importlib.import_module(name)
                if all(hasattr(module, attribute) for attribute in attributes):
                    given.setdefault(name, module)
        if given.keys() >= set(job["free"]):  # then what they call is the very thing to write
            for name in job["posed"]:
                self.functions[name] = given.pop(name)

        helpers = {k: v for k, v in given.items() if getattr(v, "__module__", "") == "solution"}
        classes = [name for name, value in helpers.items() if isinstance(value, type)]
        self.named = set(job["classes"]) - given.keys()
        defined = self.ask(
            "load", job["code"], job["starter"], job["shared"], job["twins"] + classes
        )
        self.twins = set(job["twins"] + classes).intersection(defined)
        self.functions = {k: v for k, v in self.functions.items() if k not in defined}
        for name in self.twins.intersection(classes):
            if not hasattr(helpers[name], "__getattr__"):
                helpers[name].__getattr__ = added_method

    def look_up(self, name: str) -> Any:
        """A variable of the program's as it is now. A function is asked for only once."""
        if name in self.functions:
            return self.functions[name]
        value = self.ask("global", name)
        if callable(value):
            self.functions[name] = value
        return value

    def twin(self, name: str) -> Any:
        return self.names.get(name, self.given.get(name))

    def is_twin(self, cls: type) -> bool:
        return cls.__name__ in self.twins and cls is self.twin(cls.__name__) and not is_handle(cls)

    def as_module(self) -> types.ModuleType:
        """For tests that import the program or patch it. `import *` brings nothing of its own."""

        class Program(types.ModuleType):
            __all__ = ()

            def __getattr__(_, name: str) -> Any:
                if getattr(self.given.get(name), "__module__", "") == "solution":  # a helper
                    return self.given[name]
                try:
                    return self.look_up(name)
                except KeyError:
                    raise AttributeError(f"the program has no {name}") from None

            def __setattr__(_, name: str, value: Any) -> None:
                self.functions.pop(name, None)
                self.ask("setattr", None, name, value)

            def __delattr__(_, name: str) -> None:
                self.functions.pop(name, None)
                self.ask("delattr", None, name)

        return Program("solution")

    # --- What the tests do to their own process, they mean for the program's ----------------------
    def set_up(self, text: str) -> None:
        self.expects_stop = "StopIteration" in text
        if "pytest" in text:
            self.given["pytest"] = sys.modules["pytest"] = small_pytest()
        if "unittest" in text:
            vars(__import__("unittest"))["main"] = lambda *_, **__: None  # run_test does its work
        if "mock" in text:
            self.watch_patches()
        for module, name in self.job["assigned"]:
            self.watch(importlib.import_module(module), name)
        for target, name in ((random, "seed"), (sys, "setrecursionlimit")):
            setattr(target, name, self.on_both_sides(getattr(target, name), name))
        if re.search("assert(No)?Logs|addHandler|assertWarns|catch_warnings", text):
            self.ask("report", emit, __import__("warnings").warn_explicit)

    def on_both_sides(self, function: Any, request: str) -> Any:
        def both(*args: Any, **options: Any) -> None:
            function(*args, **options)
            self.ask(request, *args, *options.values())

        return both

    def watch(self, target: Any, name: str) -> None:
        if re.split("[.:]", path_of(target))[0] in sys.stdlib_module_names:
            self.usual.setdefault((target, name), getattr(target, name, None))

    def watch_patches(self) -> None:
        from unittest import mock

        def get_original(patch: Any, usual: Any = mock._patch.get_original) -> Any:
            target, name = patch.getter(), patch.attribute
            if is_handle(target) and isinstance(target, type):  # not the mirror's own method
                with suppress(KeyError):
                    return self.ask("getattr", target, "__dict__")[name], True
                return getattr(target, name), False
            if type(target) in (types.ModuleType, type):
                self.watch(target, name)
            return usual(patch)

        mock._patch.get_original = get_original  # type: ignore[assignment, method-assign]

    def ask(self, request: str, *args: Any) -> Any:
        now = [(t, k, getattr(t, k, usual)) for (t, k), usual in self.usual.items()]
        patches = [(path_of(t), k, value) for t, k, value in now if value is not self.usual[t, k]]
        patches += [("solution", k, self.names[k]) for k in self.job["settings"] if k in self.names]
        folder = self.told[2]
        with suppress(OSError):  # it may have been deleted
            folder = getcwd()
        told, state = self.told, (tuple(patches), dict(environ), folder)
        if not self.is_coding and (identities(state[0]), *state[1:]) != (
            identities(told[0]),
            *told[1:],
        ):
            self.told = state
            super().ask("surroundings", state[0], tuple(state[1].items()), folder)
        return super().ask(request, *args)


def identities(patches: Any) -> list[Any]:
    return [(path, name, id(value)) for path, name, value in patches]


def path_of(target: Any) -> str:
    """Of a module or a class, for pkgutil.resolve_name."""
    is_class = isinstance(target, type)
    return f"{target.__module__}:{target.__qualname__}" if is_class else target.__name__


def added_method(value: Any, name: str) -> Any:
    """The program may have added to a class of the starter code."""
    if name.startswith("_") or Names.tests.is_coding:
        raise AttributeError(name)
    return Names.tests.ask("getattr", value, name)


def emit(logger: str, level: int, message: str) -> None:
    __import__("logging").getLogger(logger).log(level, "%s", message)


def run(reader: IO[bytes], writer: IO[bytes], job: dict[str, Any], prelude: dict[str, Any]) -> None:
    tests = handles.Mirror.bridge = Names.tests = Tests(reader, writer, job)
    try:
        tests.run(prelude)
    except BaseException as error:
        give_up(" ".join(f"{type(error).__name__}: {error}".split()))
    os._exit(0)


# --- Running tests as pytest and unittest would ---------------------------------------------------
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
        return bool(
            found == expected or abs(complex(found) - complex(expected)) <= margin < float("inf")
        )


def small_pytest() -> Any:
    """The sandbox has the standard library only. programs.PYTEST lists what is here."""

    def raises(kinds: Any, function: Any = None, *args: Any, **options: Any) -> Any:
        if function is None:
            return expecting(kinds, **options)
        with expecting(kinds) as caught:
            function(*args, **options)
        return caught

    @contextmanager
    def expecting(kinds: Any, match: str = "") -> Iterator[Any]:
        caught = types.SimpleNamespace()
        try:
            yield caught
        except kinds as error:
            caught.value, caught.type = error, type(error)
            assert re.search(match, str(error)), f"{error} does not match {match}"
        else:
            fail(f"did not raise {kinds}")

    def fail(reason: str = "") -> NoReturn:
        sys.exit(f"failed: {reason}")  # like pytest's own, no `except Exception` catches it

    def parametrize(names: Any, values: Any, **_: Any) -> Any:
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        cases = [dict(zip(names, v if names[1:] else [v], strict=True)) for v in values]

        def mark(test: Any) -> Any:
            test.cases = [old | new for old in getattr(test, "cases", [{}]) for new in cases]
            return test

        return mark

    module = types.ModuleType("pytest")
    vars(module).update(approx=Approx, raises=raises, fail=fail, main=lambda *_: AFTER_PYTEST)
    vars(module).update(mark=types.SimpleNamespace(parametrize=parametrize))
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
