"""Runs inside the sandbox, in the program's process: does what its tests ask.

The program can change all of this, so no verdict depends on it.
"""

import copy
import random
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from os import chdir, environ  # as they are before any test patches them
from typing import IO, Any, NoReturn

from grading import handles
from grading.bridge import Bridge, attributes_of

ABSENT = object()


class Program(Bridge):
    """The program's end of the bridge. Each request is the method of its name, with do_ before."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes], load: Callable[..., None]) -> None:
        super().__init__(reader, writer, sign=-1)
        self.module = sys.modules["solution"] = types.ModuleType("solution")
        self.load = load
        self.unpatched: list[tuple[Any, str, Any]] = []
        self.loop: Any = None

    def run(self) -> NoReturn:
        handles.Mirror.bridge = self
        message = self.exchange()
        while True:
            outcome, message = self.outcome(*message), []  # its arguments may now be forgotten
            message = self.exchange(*outcome)

    def serve(self, request: str, *args: Any) -> Any:
        return getattr(self, f"do_{request}")(*args)

    def twin(self, name: str) -> type:
        return getattr(self.module, name)

    def is_twin(self, cls: type) -> bool:
        return cls.__qualname__ in self.twins and cls.__module__ == "solution"

    mirror = staticmethod(handles.mirror)

    def do_load(self, code: str, starter: str, shared: list[str], twins: list[str]) -> list[str]:
        """`shared`: the tests' classes that the program names. Returns what it defines."""
        for source in shared:
            with suppress(Exception):
                exec(source, vars(self.module))
        self.load(self.module, code, starter)
        self.twins = set(twins)
        return list(vars(self.module))

    def do_global(self, name: str) -> Any:
        return vars(self.module)[name]

    def do_setattr(self, value: Any, name: str, item: Any) -> None:
        setattr(self.module if value is None else value, name, item)

    def do_delattr(self, value: Any, name: str) -> None:
        delattr(self.module if value is None else value, name)

    do_getattr = staticmethod(getattr)
    do_method = staticmethod(handles.call_method)
    do_seed = staticmethod(random.seed)
    do_setrecursionlimit = staticmethod(sys.setrecursionlimit)

    def do_report(self, emit: Any, warn: Any) -> None:
        """Pass every log message and warning on."""
        import logging
        import warnings

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                emit(record.name, record.levelno, record.getMessage())

        logging.basicConfig(handlers=[Handler()], level=logging.DEBUG)
        warnings.simplefilter("always")
        vars(warnings)["showwarning"] = lambda text, *place: warn(text, *place[:3])

    def do_copy(self, value: Any, how: str) -> Any:
        return getattr(copy, how)(value)

    def do_subclass(self, name: str, bases: tuple[type, ...], members: Any) -> type:
        return types.new_class(name, bases, exec_body=lambda names: names.update(members))

    def do_await(self, awaitable: Any) -> Any:
        self.loop = self.loop or __import__("asyncio").new_event_loop()
        return self.loop.run_until_complete(awaitable)

    def do_show(self, value: Any, kind: str) -> Any:
        """As a plain value of that kind. Where its class does not say how, by its attributes."""
        cls, attributes = type(value), attributes_of(value)
        if kind == "str":
            return str.__str__(value) if isinstance(value, str) else str(value)
        if kind == "Number":
            for number in (float, int, complex) if not isinstance(value, int) else (int,):
                if hasattr(cls, f"__{number.__name__}__"):
                    return number(value)
            return next(iter(attributes.values()), None)
        if kind == "dict":
            return dict(value if hasattr(cls, "keys") else attributes)
        is_iterable = hasattr(cls, "__iter__") or hasattr(cls, "__len__")
        items = list(value if is_iterable else attributes.values())
        if len(items) == 1 and type(items[0]).__name__ == kind and not is_iterable:  # a wrapper
            return items[0]
        return {"list": list, "tuple": tuple, "set": set}[kind](items)

    def do_surroundings(self, patches: Any, variables: Any, folder: str) -> None:
        from pkgutil import resolve_name

        while self.unpatched:
            target, name, usual = self.unpatched.pop()
            delattr(target, name) if usual is ABSENT else setattr(target, name, usual)
        for path, name, value in patches:
            target = resolve_name(path)
            self.unpatched.append((target, name, vars(target).get(name, ABSENT)))
            setattr(target, name, value)
        environ.clear()
        environ.update(variables)
        with suppress(OSError):
            chdir(folder)
