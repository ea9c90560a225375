"""Runs inside the sandbox: calls between two processes, the tests' and the program's.

Plain values cross as copies. A list or the like keeps its identity: while both sides hold it, each
message carries its changes. So do the instances of twins, the classes that both sides define. Any
other object stays where it is, and the other side gets a handle (see handles.py). Messages are
JSON, and never carry code.
"""

import importlib
import json
import operator
import os
import sys
from _thread import RLock
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from itertools import chain, count
from types import SimpleNamespace
from typing import IO, Any, NoReturn

ATOMS = {type(None), bool, int, float, str}  # JSON has them
KEYS: Any = type({}.keys())
ITEMS: Any = type({}.items())
SEQUENCES = (tuple, frozenset, bytes, KEYS, ITEMS)
SCALARS = (int, float, str, complex)
CONTAINERS = (OrderedDict, defaultdict, dict, list, set, deque, bytearray)
PLAIN = (*SEQUENCES, *SCALARS, *CONTAINERS, range, slice)
VALUE_MODULES = {"array", "datetime", "decimal", "fractions", "ipaddress", "pathlib"}
RECORDS = {"Counter", "ChainMap", "UserDict", "UserList", "UserString", "SimpleNamespace", "UUID"}
RECORDS |= {"Namespace", "HTTPStatus"}
CONSTANTS = (NotImplemented, ..., object, type, type(None), bool, *PLAIN)
Contents = tuple[list[Any], list[Any]]  # attributes' names and values in turn; and items


def give_up(reason: str) -> NoReturn:
    """No exception, which a test might catch."""
    os.write(2, f"\n{reason:.250}".encode(errors="replace"))
    os._exit(1)


# --- How objects are taken apart and put together -------------------------------------------------
def package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_standard(cls: type) -> bool:
    """Whether it is a class of the library that holds data, so that each side can use its own."""
    home = package(cls)
    if home not in sys.stdlib_module_names or home == "unittest":  # whose exceptions end a test
        return False
    if getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls:
        return False
    return home in VALUE_MODULES or cls.__name__ in RECORDS or issubclass(cls, BaseException)


def base_of(cls: type) -> Any:
    """The class that says how its instances are stored."""
    for base in cls.__mro__:
        is_error = package(base) == "builtins" and issubclass(base, BaseException)
        if base in PLAIN or (is_standard(base) and (is_error or package(base) in VALUE_MODULES)):
            return base
    return object


def seed_of(value: Any, base: Any) -> Sequence[Any]:
    """What it takes to make the value anew, but for its contents."""
    if base in SEQUENCES:
        return list(base.__iter__(value))
    if base in SCALARS:
        return base.__getnewargs__(value)
    if base is deque:
        return (), value.maxlen
    if base is defaultdict:
        return [value.default_factory]
    if base is object or base in CONTAINERS:
        return ()
    return (value.__reduce_ex__(2) if package(base) == "array" else base.__reduce__(value))[1]


def from_seed(cls: Any, base: Any, seed: list[Any]) -> Any:
    if base in (KEYS, ITEMS):
        return dict.fromkeys(seed).keys() if base is KEYS else dict(seed).items()
    base = SimpleNamespace if issubclass(cls, SimpleNamespace) else base
    value = base.__new__(cls, seed) if base in SEQUENCES else base.__new__(cls, *seed)
    if base.__init__ is not object.__init__:
        base.__init__(value, *seed)
    return value


def attributes_of(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value) or {}
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state  # with slots


def items_of(value: Any, base: Any) -> list[Any]:
    if issubclass(base, dict):
        return list(chain.from_iterable(base.items(value)))
    return list(base.__iter__(value)) if base in CONTAINERS else []


def put_attributes(value: Any, flat: list[Any]) -> None:
    getattr(value, "__dict__", {}).clear()
    for name, item in zip(flat[::2], flat[1::2], strict=True):
        if not (name.startswith("__") or callable(getattr(type(value), name, None))):
            with suppress(AttributeError):
                object.__setattr__(value, name, item)


def put_items(value: Any, base: Any, flat: list[Any]) -> None:
    base.clear(value)
    if issubclass(base, dict):
        for key, item in zip(flat[::2], flat[1::2], strict=True):
            base.__setitem__(value, key, item)
    else:
        (base.update if base is set else base.extend)(value, flat)


def is_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


# --- The bridge -----------------------------------------------------------------------------------
class Bridge(ABC):
    """One end: that of referee.py, or that of program.py."""

    at_end = ""  # what to say if the other side has gone

    def __init__(self, reader: IO[bytes], writer: IO[bytes], sign: int) -> None:
        self.reader, self.writer = reader, writer
        self.dumps, self.loads = json.JSONEncoder().encode, json.JSONDecoder().decode  # unpatched
        self.objects: dict[int, Any] = dict(enumerate(CONSTANTS))  # by the number both sides use
        self.numbers = {id(value): number for number, value in self.objects.items()}
        self.unused = count(sign * len(CONSTANTS), sign)
        self.bases: dict[type, Any] = {cls: cls for cls in (object, *PLAIN)}  # of known classes
        self.copied: set[type] = {object, *PLAIN}  # classes whose instances are no handles
        self.synced: dict[int, Contents | None] = {}  # as the other side has them
        self.handles: dict[int, int | None] = {}  # the id of each here, mirrors too, and its hash
        self.twins: set[str] = set()
        self.fresh: list[Any] = []  # what the next message introduces
        self.lock, self.is_coding = RLock(), False
        sys.set_int_max_str_digits(0)
        sys.setrecursionlimit(10_000)  # a call across takes several frames

    @abstractmethod
    def serve(self, request: str, *args: Any) -> Any:
        """Do what the other side asks."""

    @abstractmethod
    def twin(self, name: str) -> type:
        """This side's class of that name."""

    @abstractmethod
    def is_twin(self, cls: type) -> bool:
        """Whether the other side defines it too."""

    @abstractmethod
    def mirror(self, module: str, name: str, bases: tuple[type, ...], methods: set[str]) -> type:
        """A stand-in for a class of the other side's."""

    def ask(self, request: str, *args: Any) -> Any:
        """Until the other side answers, it may have requests of its own."""
        with self.lock:
            if self.is_coding:
                raise RuntimeError("an object of the other process was used as it crossed")
            kind, *values = self.exchange(request, *args)
            while kind not in ("return", "raise"):
                kind, *values = self.exchange(*self.outcome(kind, *values))
        if kind == "raise":
            raise values[0]
        return values[0]

    def outcome(self, request: str, *args: Any) -> tuple[str, Any]:
        try:
            return "return", self.serve(request, *args)
        except BaseException as error:
            return "raise", error

    def exchange(self, *message: Any) -> list[Any]:
        """Send a message, if there is one, and wait for the next."""
        with self.lock:
            self.is_coding = True
            try:
                if message:
                    self.writer.write(self.dumps(self.packed(message)).encode() + b"\n")
                    self.writer.flush()
                if line := self.reader.readline():
                    return self.unpacked(*self.loads(line.decode()))
                give_up(self.at_end)
            except BaseException as error:
                give_up(f"a value cannot pass between the program and its tests: {error!r}")
            finally:
                self.is_coding = False

    def keep(self, number: int, value: Any) -> None:
        self.objects[number], self.numbers[id(value)] = value, number

    def forget(self, number: int) -> None:
        del self.synced[number], self.numbers[id(self.objects.pop(number))]

    def contents(self, value: Any) -> Contents:
        cls = type(value)
        has_own = cls in self.copied and cls not in PLAIN
        attributes = list(chain.from_iterable(attributes_of(value).items())) if has_own else []
        return attributes, items_of(value, self.bases[cls])

    def is_value(self, cls: type) -> bool:
        """Whether its instances are made anew whenever they cross."""
        is_bare = self.bases[cls] is cls and cls is not object and cls not in CONTAINERS
        is_member = issubclass(cls, Enum) and cls in self.copied
        return is_member or (is_bare and not issubclass(cls, BaseException))

    def is_synced(self, cls: type) -> bool:
        return self.bases[cls] in CONTAINERS or (cls in self.copied and cls is not object)

    # --- Sending ----------------------------------------------------------------------------------
    def packed(self, message: Sequence[Any]) -> list[Any]:
        body, changes, checked = self.encode(message), [], 0
        while waiting := list(self.synced)[checked:]:  # to encode contents may add to them
            checked += len(waiting)
            for number in waiting:
                old, new = self.synced[number], self.contents(self.objects[number])
                if old is None or not all(map(is_same, old, new)):
                    self.synced[number] = new
                    changes.append([number, *map(self.encode, new)])
                del old, new  # they would count as references
        dropped = []
        for number in list(self.synced):
            is_copy = type(self.objects[number]) in self.copied
            if is_copy and sys.getrefcount(self.objects[number]) <= 2:  # ours, and the argument
                self.forget(number)
                dropped.append(number)
        fresh, self.fresh = self.fresh, []
        return [fresh, changes, body, dropped]

    def encode(self, values: Sequence[Any]) -> list[Any]:
        """Each as an atom, as [its number], or as [its class's number, its seed]."""
        return [value if type(value) in ATOMS else self.reference(value) for value in values]

    def reference(self, value: Any) -> list[Any]:
        cls = type(value)
        if id(value) in self.numbers:
            return [self.numbers[id(value)]]
        if issubclass(cls, type):
            return [self.introduce(value, self.description(value))]
        (kind,) = self.reference(cls)
        base = self.bases[cls]
        if self.is_value(cls):
            return [kind, self.encode(seed_of(value, base) if base is cls else [value.value])]
        code = None  # a handle's hash goes along, since a set needs it while a message is read
        if cls not in self.copied:
            with suppress(Exception):
                is_mock = package(cls) == "unittest"  # it would note the call
                code = id(value) if is_mock else hash(value)
        number = self.introduce(value, ["object", kind, self.encode(seed_of(value, base)), code])
        if self.is_synced(cls):
            self.synced[number] = None
        return [number]

    def description(self, cls: type) -> list[Any]:
        self.bases[cls] = base_of(cls)
        if self.is_twin(cls) or is_standard(cls):
            self.copied.add(cls)
            return ["class", None if self.is_twin(cls) else cls.__module__, cls.__name__]
        own = [c for c in cls.__mro__ if not (c in CONSTANTS or is_standard(c) or self.is_twin(c))]
        methods = [k for c in own for k, v in vars(c).items() if hasattr(type(v), "__get__")]
        methods += [k for c in own for k, v in vars(c).items() if callable(v)]
        return ["mirror", str(cls.__module__), cls.__name__, self.encode(cls.__bases__), methods]

    def introduce(self, value: Any, description: list[Any]) -> int:
        number = next(self.unused)
        self.keep(number, value)
        self.fresh.append([number, *description])
        return number

    # --- Receiving. The program may send anything, so nothing is taken on trust -------------------
    def unpacked(self, fresh: Any, changes: Any, body: Any, dropped: Any) -> list[Any]:
        for number, kind, *description in fresh:
            assert number not in self.objects
            if kind == "object":
                self.keep(number, self.new_object(number, *description))
            else:
                self.keep(number, self.new_class(kind, *description))
        # Inner objects first, and sets and dicts last, since a hash may depend on contents.
        changes.reverse()
        changes.sort(key=lambda change: isinstance(self.objects[change[0]], set | dict))
        for number, attributes, items in changes:
            assert number in self.synced
            value = self.objects[number]
            if type(value) in self.copied and type(value) not in PLAIN:
                put_attributes(value, self.decode(attributes))
            if self.bases[type(value)] in CONTAINERS:
                put_items(value, self.bases[type(value)], self.decode(items))
            self.synced[number] = self.contents(value)
        message = self.decode(body)
        for number in dropped:
            self.forget(number)
        return message

    def decode(self, values: list[Any]) -> list[Any]:
        return [self.referred(*value) if type(value) is list else value for value in values]

    def referred(self, number: int, seed: list[Any] | None = None) -> Any:
        found = self.objects[number]
        if seed is None:
            is_awaitable = id(found) in self.handles and "__await__" in vars(type(found))
            return self.awaited(found) if is_awaitable else found
        assert self.is_value(found)
        if issubclass(found, Enum):
            return found(*self.decode(seed))
        return from_seed(found, found, self.decode(seed))

    async def awaited(self, handle: Any) -> Any:
        return self.ask("await", handle)

    def is_shared(self, cls: type) -> bool:
        return cls in self.copied or id(cls) in self.handles

    def new_class(self, kind: str, *description: Any) -> type:
        if kind == "mirror":
            module, name, bases, methods = description
            bases = tuple(filter(self.is_shared, self.decode(bases)))
            cls = self.mirror(module, name, bases, set(methods))
            self.handles[id(cls)] = None
        else:
            module, name = description
            assert module is None or module.partition(".")[0] in sys.stdlib_module_names
            cls = getattr(importlib.import_module(module), name) if module else self.twin(name)
            assert self.is_twin(cls) or is_standard(cls)
            self.copied.add(cls)
        self.bases[cls] = base_of(cls)
        return cls

    def new_object(self, number: int, kind: int, seed: list[Any], code: int | None) -> Any:
        cls = self.objects[kind]
        assert self.is_shared(cls) and not self.is_value(cls)
        value = from_seed(cls, self.bases[cls], self.decode(seed))
        if self.is_synced(cls):
            self.synced[number] = self.contents(value)
        if cls not in self.copied:
            self.handles[id(value)] = code
        return value
