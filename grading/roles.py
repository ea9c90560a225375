"""Which names of a row's Python tests are theirs, and which the program has to supply.

The row's text decides, and never the program. testing.py puts it into effect.
"""

import ast
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from reading import programs
from reading.programs import DEFINITIONS, parsed


def of_names(tests: str, starter: str, code: str) -> dict[str, Any]:
    """With the classes of the tests that the program names, such as ListNode: it gets a copy."""
    roles, classes, imports = read(tests, starter)
    twins = [name for name in classes if re.search(rf"\b{name}\b", code)]
    shared = imports + [classes[name] for name in twins] if twins else []
    return roles | {"twins": twins, "shared": shared}


@lru_cache(maxsize=64)  # a group shares its row
def read(tests: str, starter: str) -> tuple[dict[str, list[str]], dict[str, str], list[str]]:
    tree, given = (tree_of(text) for text in (tests, programs.completed(starter)))
    nodes, uncalled = list(ast.walk(tree)), programs.uncalled_tests(tests)
    imported = {
        alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module in ("solution", "__main__")
        for alias in node.names
    }
    members = {n.attr for n in nodes if isinstance(n, ast.Attribute) and is_solution(n.value)}
    free = names(nodes, ast.Load) - programs.defined_names(tests) | imported | members
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    asserted = [n for s in nodes if isinstance(s, ast.Assert) for n in ast.walk(s.test)]
    innermost = [n.func for n in asserted if isinstance(n, ast.Call) and calls_in(n) == 1]
    defined = [node for node in given.body if isinstance(node, DEFINITIONS)]
    roles = {
        "uncalled": uncalled,
        "free": free,  # used, but not defined
        "called": names(call.func for call in calls),
        "posed": free & {node.name for node in defined} or free & names(innermost),
        "classes": {name for name in free if name[0].isupper() and name != "Solution"},
        "settings": names(outside_definitions(tree), ast.Store) - names(nodes, ast.Load),
        "stubs": [node.name for node in defined if is_stub(node)],
        "variables": names(outside_definitions(given), ast.Store),
    }
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    return (
        {role: list(found) for role, found in roles.items()},
        {node.name: ast.unparse(node) for node in classes if node.name not in uncalled},
        list(map(ast.unparse, imports)),
    )


def tree_of(source: str) -> ast.Module:
    return parsed(source if programs.is_python(source) else "")


def names(nodes: Iterable[ast.AST], use: type = ast.Load) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def is_solution(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "solution"


def calls_in(node: ast.AST) -> int:
    return sum(isinstance(inner, ast.Call) for inner in ast.walk(node))


def outside_definitions(tree: ast.Module) -> list[ast.AST]:
    assignments = (node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign))
    return [inner for node in assignments for inner in ast.walk(node)]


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
