"""Runs inside the sandbox, in the tests' own process: the row's Python tests, and what they trust.

The program is in another process, and nothing of its runs here. Only this process says whether it
has passed, by its exit code. docs/tasks.md has the rules.
"""

import __future__

import builtins
import operator
import os
import random
import re
import sys
import types
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import IO, Any, NoReturn

from grading import handles
from grading.bridge import Bridge, base_of, give_up, package
from grading.handles import COMPARISONS, OPERATORS, TEXTS, Method, is_handle

INTERNALS = (types.FrameType, types.TracebackType, types.CodeType, types.ModuleType)
STREAMS = [(sys, "stdin"), (sys, "stdout"), (sys, "stderr")]
STREAMS += [(builtins, "input"), (builtins, "print"), (builtins, "open")]
# A plain value's methods that give a verdict, such as startswith and issubset.
PREDICATES = {
    name for cls in (str, set, float) for name in dir(cls) if re.match("is|.*with$", name)
}
LAZY = __future__.annotations.compiler_flag  # hints may name a class that the tests define
AFTER_PYTEST = object()  # what pytest.main returns, so that sys.exit of it ends no test


class Names(dict[str, Any]):
    """Builtins for the tests. Any other name is looked up in the program."""

    program: "Tests"

    def __missing__(self, name: str) -> Any:
        try:
            return self.program.look_up(name)
        except KeyError:
            return vars(typing)[name]


class Tests(Bridge):
    """The tests' end of the bridge."""

    at_end = "it ended before the tests did"

    def __init__(self, reader: IO[bytes], writer: IO[bytes], job: dict[str, Any]) -> None:
        super().__init__(reader, writer, sign=1)
        self.job, self.under_test = job, set[type]()
        self.names: dict[str, Any] = {"__name__": "__main__", "__file__": "tests.py"}
        self.helpers: dict[str, Any] = {}  # from the starter code
        self.functions: dict[str, Any] = {}  # the program's
        self.watched: dict[Any, Any] = {
            (target, name): getattr(target, name) for target, name in STREAMS
        }
        self.told: Any = ([], {}, os.getcwd())

    def look_up(self, name: str) -> Any:
        """A variable of the program's as it is now. A function is asked for only once."""
        if name in self.functions:
            return self.functions[name]
        value = self.ask("global", name)
        if callable(value):
            self.functions[name] = value
        return value

    def twin(self, name: str) -> type:
        return self.names.get(name) or self.helpers[name]

    def is_twin(self, cls: type) -> bool:
        name = cls.__name__
        is_own = cls is self.names.get(name, self.helpers.get(name)) and not is_handle(cls)
        return is_own and name in self.job["twins"]

    def ask(self, request: str, *args: Any) -> Any:
        """What the tests have patched, redirected or set for the program goes first."""
        patches = [
            (target, name, getattr(target, name, usual))
            for (target, name), usual in self.watched.items()
            if getattr(target, name, usual) is not usual
        ]
        patches += [
            (None, name, self.names[name]) for name in self.job["settings"] & self.names.keys()
        ]
        state = [tuple(map(id, patch[::2])) for patch in patches], dict(os.environ), os.getcwd()
        if state != self.told and not self.is_coding:
            self.told, self.in_use = state, patches  # kept, so that no id is used again
            named = tuple((path_of(target), name, value) for target, name, value in patches)
            super().ask("surroundings", named, *state[1:])
        return super().ask(request, *args)

    def reference(self, value: Any) -> Any:
        return None if issubclass(type(value), INTERNALS) else super().reference(value)

    def serve(self, request: str, value: Any, name: str = "", *args: Any) -> Any:
        """The program may use what the tests have lent it, but not look behind it or rewire it."""
        is_class = issubclass(type(value), type)
        cls = value if is_class else type(value)
        is_lent = cls in self.bases and not self.is_shared(cls)
        if not is_lent or (is_class and package(cls) in sys.stdlib_module_names):
            raise AttributeError("the tests have lent no such object")
        if request == "method" and name in handles.PROTOCOLS - {"__init__"} | OPERATORS:
            return handles.call_method(value, name, None, *args[1:])
        if request == "copy":
            return value
        is_unittests = any(
            package(base) == "unittest" for base in cls.__mro__ if name in vars(base)
        )
        if not is_unittests and (name[:1] != "_" or name in ("__name__", "__doc__")):
            if request == "getattr":
                return getattr(value, name)
            if request == "setattr" and not is_class and not callable(getattr(cls, name, None)):
                return setattr(value, name, *args)
        raise AttributeError(f"the program cannot reach {name or request} in its tests")

    def mirror(self, name: str, bases: tuple[type, ...], methods: list[str]) -> type:
        """Only a class that the tests name has operators: anything else could pose as a value."""
        if name in self.job["classes"] or self.under_test.intersection(bases):
            cls = handles.mirror(name, bases, set(methods), checked=self.checked)
            self.under_test.add(cls)
            return cls
        plain = {name for base in bases for name in dir(base_of(base))} - set(dir(object))
        allowed = set(methods) - (OPERATORS if plain else OPERATORS - {"__eq__"}) - (plain - TEXTS)
        return handles.mirror(name, bases, allowed, PREDICATES.__contains__, self.checked)

    def checked(self, name: str, method: Method) -> Method:
        """The program is never asked whether it has got a plain value right. It must show it."""

        def shown(handle: Any, other: Any) -> Any:
            kind = Number if isinstance(other, Number) else type(other)
            if type(handle) in self.under_test and kind in (Number, str, list, tuple, set, dict):
                return self.ask("show", handle, kind.__name__)
            return None

        def compare(handle: Any, other: Any) -> Any:
            with self.lock:
                if self.is_coding:  # two keys with one hash
                    return handle is other
            if is_handle(other):
                return not (name == "__eq__" and equals_anything(handle)) and method(handle, other)
            if (value := shown(handle, other)) is None:
                return NotImplemented
            verdict, said = getattr(operator, name)(value, other), method(handle, other)
            if said is NotImplemented or name not in ("__eq__", "__ne__"):
                return said if said is NotImplemented else verdict
            return verdict and said if name == "__eq__" else verdict or said

        def equals_anything(handle: Any) -> bool:
            try:
                said = method(handle, object())
            except Exception:  # it has looked for the other's attributes
                return False
            return said is not NotImplemented and bool(said)

        def subtract(handle: Any, other: Any) -> Any:
            """Tests compare numbers by their difference."""
            if type(other) is not float:
                result = method(handle, other)
                if type(other) is not int or not isinstance(result, Number):
                    return result
            return getattr(float(shown(handle, other)), name)(other)

        def call(handle: Any, /, *args: Any, **options: Any) -> Any:
            try:
                return method(handle, *args, **options)
            except StopIteration as error:  # it would end a map() over the cases, unnoticed
                if type(handle).__name__ != "function":
                    raise
                raise RuntimeError("a function raised StopIteration") from error

        if name in COMPARISONS:
            return compare
        return {"__sub__": subtract, "__rsub__": subtract, "__call__": call}.get(name, method)

    def as_module(self) -> types.ModuleType:
        """For tests that import the program or patch it. `import *` brings nothing of its own."""

        class Program(types.ModuleType):
            __all__ = ()

            def __getattr__(_, name: str) -> Any:
                try:
                    return self.helpers.get(name) or self.look_up(name)
                except KeyError:
                    raise AttributeError(f"the program has no {name}") from None

            def __setattr__(_, name: str, value: Any) -> None:
                self.functions.clear()
                self.ask("setattr", None, name, value)

            def __delattr__(_, name: str) -> None:
                self.functions.clear()
                self.ask("delattr", None, name)

        return Program("solution")

    def watch_patches(self) -> None:
        from unittest import mock

        def get_original(patch: Any, usual: Any = mock._patch.get_original) -> Any:
            target, name = patch.getter(), patch.attribute
            is_named = type(target) is types.ModuleType or type(target) is type
            if is_named and re.split("[.:]", path_of(target))[0] in sys.stdlib_module_names:
                self.watched.setdefault((target, name), getattr(target, name, None))
            return usual(patch)

        mock._patch.get_original = get_original  # type: ignore[assignment, method-assign]


def path_of(target: Any) -> str:
    """Of a module or a class, for pkgutil.resolve_name."""
    if isinstance(target, type):
        return f"{target.__module__}:{target.__qualname__}"
    return getattr(target, "__name__", "solution")


def run(reader: IO[bytes], writer: IO[bytes], job: dict[str, Any], prelude: dict[str, Any]) -> None:
    text, job["settings"] = job["tests"], set(job["settings"])
    tests = handles.Mirror.bridge = Names.program = Tests(reader, writer, job)
    starter = {"__name__": "solution", "__builtins__": Names(vars(builtins) | prelude)}
    tests.names["__builtins__"] = given = Names()
    sys.modules["solution"] = tests.as_module()
    try:
        exec(compile(job["starter"], "starter", "exec", LAZY), starter)
        tests.helpers = helpers(starter, job)
        # The prelude's functions are left out, or `gcd` would be solved by writing nothing.
        usual = {k: v for k, v in prelude.items() if not callable(v) and k not in job["called"]}
        given.update(usual | vars(builtins) | tests.helpers)
        if "pytest" in text:
            given["pytest"] = sys.modules["pytest"] = small_pytest()
        if "unittest" in text:
            vars(__import__("unittest"))["main"] = lambda *_, **__: None  # run_test does its work
        if "mock" in text:
            tests.watch_patches()
        # If the tests would need nothing of the program, what they call is the thing to write.
        for name in job["posed"] if given.keys() >= set(job["free"]) else []:
            given.pop(name, None)
            tests.helpers.pop(name, None)
        job["twins"] += [name for name, value in tests.helpers.items() if isinstance(value, type)]
        job["classes"] = {name for name in job["classes"] if name not in given}
        has = tests.ask("load", job["code"], job["starter"], job["shared"], [*job["twins"]])
        job["twins"] = [name for name in job["twins"] if name in has]
        sys.modules["__main__"] = sys.modules["solution"]
        seed = random.seed
        vars(random)["seed"] = lambda *args: (seed(*args), tests.ask("seed", *args))[0]
        try:
            exec(compile(text, "tests", "exec"), tests.names)
        except SystemExit as error:
            if error.code is not AFTER_PYTEST:
                raise
        for name in job["uncalled"]:
            run_test(tests.names[name])
    except BaseException as error:
        give_up(" ".join(f"{type(error).__name__}: {error}".split()))
    os._exit(0)


def helpers(starter: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    """The starter's finished functions and classes, its imports and its constants."""
    for name, value in list(starter.items()):
        is_constant = name.isupper() and bool(value)
        if name in job["stubs"] or (name in job["variables"] and not is_constant):
            del starter[name]
    return {name: value for name, value in starter.items() if not name.startswith("__")}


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
