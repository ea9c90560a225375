"""Runs inside the sandbox: stand-ins for the objects of the other process.

A handle is an instance of a mirror, a class with the name, bases and methods of the real one. Both
pass on what is done to them. Which methods a mirror gets is for each side to say.
"""

import sys
import types
from abc import ABCMeta
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from grading.bridge import Bridge, base_of

Method = Callable[..., Any]


def specials(names: str) -> set[str]:
    return {f"__{name}__" for name in names.split()}


ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
COMPARISONS = specials("eq ne lt le gt ge")
OPERATORS = {f"__{side}{name}__" for name in ARITHMETIC.split() for side in ("", "r", "i")}
OPERATORS |= COMPARISONS | specials("neg pos abs invert round floor ceil trunc contains")
TEXTS = specials("str repr format")
PROTOCOLS = specials("init call get set iter next reversed len getitem setitem delitem missing")
PROTOCOLS |= TEXTS | specials("enter exit aenter aexit aiter anext await bool int float index")
INTERPRETERS = {cls.__name__: cls for cls in (types.FunctionType, types.GeneratorType)}


class Mirror(ABCMeta):  # since a twin among its bases may be abstract
    bridge: Bridge

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        """For a class statement with a mirror among its bases: the class is made over there."""
        cell = members.pop("__classcell__", types.CellType())
        members.pop("__classdictcell__", None)  # of annotations, from Python 3.12 on
        cell.cell_contents = Mirror.bridge.ask("subclass", name, bases, tuple(members.items()))
        return cell.cell_contents

    def __getattribute__(cls, name: str) -> Any:
        if name.startswith("_abc_") or (is_special(name) and name != "__doc__"):
            return super().__getattribute__(name)
        if not is_handle(cls):  # ABCMeta, as it makes the class, looks for abstract methods
            return None
        return Mirror.bridge.ask("getattr", cls, name)

    def __getattr__(cls, name: str) -> Any:
        return attribute_there(cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        if is_handle(cls):
            Mirror.bridge.ask("setattr", cls, name, value)
        else:  # it is still being made
            super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        Mirror.bridge.ask("delattr", cls, name)

    def __bool__(cls) -> bool:
        return True


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_handle(value: Any) -> bool:
    return id(value) in Mirror.bridge.handles


def attribute_there(value: Any, name: str) -> Any:
    if not is_handle(value):
        raise AttributeError(name)
    return Mirror.bridge.ask("getattr", value, name)


def forwarded(name: str, owner: list[type] | None = None) -> Method:
    """`owner` will hold the mirror that has this method, for a call through super()."""

    def method(self: Any, /, *args: Any, **options: Any) -> Any:
        cls = owner[0] if owner else None
        return Mirror.bridge.ask("method", self, name, cls, args, tuple(options.items()))

    return method


def call_method(value: Any, name: str, cls: type | None, args: Any, options: Any) -> Any:
    """What `forwarded` asks for."""
    for base in (cls or type(value)).__mro__:
        if name in vars(base):
            found = vars(base)[name]
            bound = found.__get__(value, type(value)) if hasattr(type(found), "__get__") else found
            return bound(*args, **dict(options))
    raise TypeError(f"{type(value).__name__} has no {name}")


for special in specials("call iter reversed len getitem contains"):  # an Enum has them all
    setattr(Mirror, special, forwarded(special))


def mirror(
    module: str,
    name: str,
    bases: tuple[type, ...],
    methods: set[str],
    hidden: Collection[str] = (),
    checked: Callable[[str, Method], Method] = lambda name, method: method,
) -> type:
    """A method of a plain base that is not among `methods` runs here, on the handle's own copy."""
    bridge, owner = Mirror.bridge, list[type]()

    def is_here(self: Any, name: str) -> bool:
        if name in ("__dict__", "__doc__", "__module__"):
            return False
        return is_special(name) or (name not in methods and hasattr(bridge.bases[type(self)], name))

    def attribute(self: Any, name: str) -> Any:
        if name == "__class__":  # for isinstance
            return in_library(module, type(self).__name__) or type(self)
        if is_here(self, name):
            with suppress(AttributeError):
                return object.__getattribute__(self, name)
        if name in hidden:
            raise AttributeError(f"the program returned an object where {name} needs a plain value")
        return attribute_there(self, name)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if is_here(self, name):
            object.__setattr__(self, name, value)
        else:
            bridge.ask("setattr", self, name, value)

    def hash_of(self: Any) -> int:
        if (code := bridge.handles[id(self)]) is None:
            raise TypeError(f"unhashable type: {name!r}")
        return code

    allowed = {name for name in methods if not is_special(name) or name in PROTOCOLS | OPERATORS}
    members: dict[str, Any] = {name: checked(name, forwarded(name, owner)) for name in allowed}
    members |= {
        "__getattribute__": attribute,
        "__setattr__": set_attribute,
        "__delattr__": lambda self, name: bridge.ask("delattr", self, name),
        "__copy__": lambda self: bridge.ask("copy", self, "copy"),
        "__deepcopy__": lambda self, memo: bridge.ask("copy", self, "deepcopy"),
    }
    if "__eq__" in members or all(base_of(base) is object for base in bases):
        members["__hash__"] = hash_of
    owner.append(ABCMeta.__new__(Mirror, name, bases, members))
    if isinstance(abstract := in_library(module, name), ABCMeta):  # such as Mapping
        abstract.register(owner[0])
    return owner[0]


def in_library(module: str, name: str) -> type | None:
    """The class itself, if it is one of the library's and this side has loaded it."""
    if module == "builtins":
        return INTERPRETERS.get(name)
    is_library = module.partition(".")[0] in sys.stdlib_module_names
    found = getattr(sys.modules.get(module), name, None) if is_library else None
    return found if isinstance(found, type) else None
