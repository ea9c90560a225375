"""Runs inside the sandbox: the tests' end of the bridge, which lets the program decide nothing."""

import copy
import operator
import re
import sys
import types
from contextlib import suppress
from numbers import Number
from typing import IO, Any

from grading import handles
from grading.bridge import Bridge, attributes_of, base_of, package
from grading.handles import COMPARISONS, OPERATORS, PROTOCOLS, TEXTS, Method, is_handle, specials

INTERNALS = (types.FrameType, types.TracebackType, types.ModuleType)
SIGNATURE = specials("name qualname doc module code defaults kwdefaults annotations")
# A plain value's methods that give a verdict, such as startswith and issubset.
PREDICATES = {name for name in dir(str) + dir(set) if re.search("^is|with$|difference$", name)}


class Referee(Bridge):
    at_end = "it ended before the tests did"

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        super().__init__(reader, writer, sign=1)
        self.named: set[str] = set()  # the classes that the tests ask the program for
        self.under_test: set[type] = set()  # their mirrors, and those of their subclasses
        self.expects_stop = False  # whether the tests speak of StopIteration

    def reference(self, value: Any) -> Any:
        return None if issubclass(type(value), INTERNALS) else super().reference(value)

    def serve(self, request: str, value: Any, name: str = "", *args: Any) -> Any:
        """The program may use what the tests have lent it, but not look behind it or rewire it."""
        is_class = issubclass(type(value), type)
        cls = value if is_class else type(value)
        libraries = [c for c in cls.__mro__[:-1] if package(c) in sys.stdlib_module_names]
        if cls not in self.bases or self.is_shared(cls) or (is_class and cls in libraries):
            raise AttributeError("the tests have lent no such object")
        if request == "method" and name in PROTOCOLS - {"__init__"} | OPERATORS:
            return handles.call_method(value, name, None, *args[1:])
        if request == "copy":
            return (copy.deepcopy if name == "deepcopy" else copy.copy)(value)
        if request == "getattr" and name == "__dict__" and not (is_class or libraries):
            return dict(attributes_of(value))
        is_hidden = name.startswith("_" if libraries else "__") and name not in SIGNATURE
        if not (is_hidden or any(package(c) == "unittest" and name in vars(c) for c in libraries)):
            if request == "getattr":
                return getattr(value, name)
            is_data = not (is_class or name in SIGNATURE or callable(getattr(cls, name, None)))
            if request == "setattr" and is_data:
                return setattr(value, name, *args)
        raise AttributeError(f"the program cannot reach {name or request} in its tests")

    def mirror(self, module: str, name: str, bases: tuple[type, ...], methods: set[str]) -> type:
        """Only a class under test has all its methods: anything else might pose as a value."""
        if name in self.named or self.under_test.intersection(bases):
            cls = handles.mirror(module, name, bases, methods, checked=self.checked)
            self.under_test.add(cls)
            return cls
        plain = {
            name for base in bases if base_of(base) is not object for name in dir(base_of(base))
        }
        allowed = methods - {"__contains__"} - (plain - TEXTS)
        return handles.mirror(module, name, bases, allowed, PREDICATES, self.checked)

    def checked(self, name: str, method: Method) -> Method:
        def check(handle: Any, /, *args: Any, **options: Any) -> Any:
            if name in COMPARISONS:
                return self.compare(name, method, handle, *args)
            if name in OPERATORS:
                return self.operate(name, method, handle, *args)
            try:
                return method(handle, *args, **options)
            except StopIteration as error:  # it would end a map() over the cases, unnoticed
                if name == "__next__" or self.expects_stop:
                    raise
                raise RuntimeError("the program raised StopIteration") from error

        return check

    def shown(self, handle: Any, other: Any) -> Any:
        """The object as a plain value of the other's kind, which it gives without seeing that."""
        kind = Number if isinstance(other, Number) else type(other)
        if type(handle) in self.under_test and kind in (Number, str, list, tuple, set, dict):
            with suppress(Exception):
                return self.ask("show", handle, kind.__name__)
        return None

    def compare(self, name: str, method: Method, handle: Any, other: Any) -> Any:
        """The program's word counts on two objects of its own, but never on a plain value."""
        with self.lock:
            if self.is_coding:  # two keys with one hash
                return handle is other
        if is_handle(other):
            with suppress(Exception):  # an honest __eq__ may look for a stranger's attributes
                if name == "__eq__" and method(handle, object()) not in (False, NotImplemented):
                    return False
            return method(handle, other)
        if (value := self.shown(handle, other)) is None:
            return NotImplemented
        said = method(handle, other)
        if said is NotImplemented or (name, said) in [("__eq__", False), ("__ne__", True)]:
            return said
        return getattr(operator, name)(value, other)

    def operate(self, name: str, method: Method, handle: Any, *operands: Any) -> Any:
        """Tests compare numbers by their difference, so that too is taken here."""
        if type(handle) not in self.under_test:  # among themselves, and giving no plain value
            result = method(handle, *operands) if all(map(is_handle, operands)) else None
            if not is_handle(result):
                raise TypeError(f"the program gave an object where {name} needs a plain value")
            return result
        if name not in ("__sub__", "__rsub__") or type(operands[0]) not in (int, float):
            return method(handle, *operands)
        value, result = self.shown(handle, operands[0]), method(handle, *operands)
        if type(operands[0]) is int and not isinstance(result, Number):
            return result
        return getattr(float(value), name)(*operands)
