"""Which names of a row's Python tests are theirs, and which the program has to supply.

The row's text decides, and never the program. testing.py puts it into effect.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from reading import programs
from reading.programs import DEFINITIONS, parsed

PROGRAM = ("solution", "__main__")  # as tests import it


def of_names(tests: str, starter: str, entry_point: str, code: str) -> dict[str, Any]:
    """With the classes of the tests that the program names, such as ListNode: it gets a copy."""
    roles, classes, imports = read(tests, starter, entry_point)
    twins = [name for name in classes if re.search(rf"\b{name}\b", code)]
    shared = [line for line in imports if twins or "*" in line] + [classes[name] for name in twins]
    return roles | {"twins": twins, "shared": shared}


def wanted(tests: str) -> list[str]:
    """What they use, and neither they nor Python define."""
    roles = read(tests, "", "")[0]
    return sorted(set(roles["free"]) - vars(builtins).keys() - roles["modules"].keys())


@lru_cache(maxsize=64)  # a group shares its row
def read(tests: str, starter: str, entry_point: str) -> tuple[Any, dict[str, str], list[str]]:
    tree, given = tree_of(tests), tree_of(starter)
    nodes, uncalled = list(ast.walk(tree)), programs.uncalled_tests(tests)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    dotted = [(x, n) for n in nodes if isinstance(n, ast.Attribute) for x in names([n.value])]
    aliases = {n.asname or n.name: n.name for n in nodes if isinstance(n, ast.alias)}
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module in PROGRAM]
    imported = {alias.name for node in imports for alias in node.names} - {"*"}
    imported |= {node.attr for name, node in dotted if aliases.get(name) in PROGRAM}
    free = names(nodes) - programs.defined_names(tests) - aliases.keys() | imported
    library = [(name, node) for name, node in dotted if name in sys.stdlib_module_names]
    modules = {name for name, _ in library} & free - names(call.func for call in calls)

    defined = [node.name for node in given.body if isinstance(node, DEFINITIONS)]
    checked = names(value for c in calls if ast.unparse(c.func) == "check" for value in c.args)
    entries = {entry_point.partition("(")[0], "Solution", *checked}
    loops = [node.iter for node in nodes if isinstance(node, ast.For | ast.comprehension)]
    looped = {node for loop in loops for node in ast.walk(loop)}
    innermost = names(c.func for c in calls if calls_in(c) == 1 and c not in looped)
    roles = {
        "uncalled": uncalled,
        "free": list(free),  # used, but not defined
        "programs": [*entries, *unfinished(given, names(looped))],  # whatever the starter has
        # The program's too, if the tests would otherwise need nothing of it:
        "posed": list(free & set(defined) or free & innermost),
        "classes": [name for name in free - {"Solution"} if name[0].isupper()],
        "modules": {name: [n.attr for own, n in library if own == name] for name in modules},
        "settings": list(variables(tree).keys() - names(nodes)),  # set only for the program to read
        "assigned": [
            (name, n.attr)
            for name, n in library
            if isinstance(n.ctx, ast.Store) and (name in modules or aliases.get(name) == name)
        ],
    }
    classes = {n.name: ast.unparse(n) for n in tree.body if isinstance(n, ast.ClassDef)}
    for name, value in variables(tree).items():
        if isinstance(value, ast.Call) and ast.unparse(value.func).lower().endswith("namedtuple"):
            classes[name] = f"{name} = {ast.unparse(value)}"
    return (
        roles,
        {name: source for name, source in classes.items() if name not in uncalled},
        [ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)],
    )


def unfinished(starter: ast.Module, looped: set[str]) -> Iterator[str]:
    """Its stubs, and its variables but for constants, tolerances and lists of cases."""
    yield from (
        node.name for node in starter.body if isinstance(node, DEFINITIONS) and is_stub(node)
    )
    for name, value in variables(starter).items():
        is_fixed = name.isupper() and not isinstance(
            value, ast.List | ast.Dict | ast.Set | ast.Call
        )
        is_float = type(getattr(value, "value", None)) is float
        if not (is_fixed or is_float or name in looped) or not getattr(value, "value", True):
            yield name


def tree_of(source: str) -> ast.Module:
    return parsed(source if programs.is_python(source) else "")


def names(nodes: Iterable[ast.AST], use: type = ast.Load) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def calls_in(node: ast.AST) -> int:
    return sum(isinstance(inner, ast.Call) for inner in ast.walk(node))


def variables(tree: ast.Module) -> dict[str, ast.expr | None]:
    """Those that its top level sets, each with what it is set to."""
    assignments = (node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign))
    return {name: node.value for node in assignments for name in names(ast.walk(node), ast.Store)}


def is_stub(node: ast.AST) -> bool:
    """A function that does nothing yet, or a class with such a method."""
    if isinstance(node, ast.ClassDef):
        return any(is_stub(member) for member in node.body)
    if not isinstance(node, DEFINITIONS):
        return False
    placeholder = (
        r"(?s)pass|\.\.\.|['\"].*|(import|from|raise NotImplementedError)\b.*|return( None)?"
    )
    return all(re.fullmatch(placeholder, ast.unparse(line)) for line in node.body)
