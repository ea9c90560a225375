"""Rows of the code task: their tests in one of three shapes, and what the prompt must say of them.

Tests are Python text; or lists `inputs` and `outputs` of a program's text; or, with a `fn_name`, of
a function's arguments and results. sandbox.py runs them. Imports no torch.
"""

import ast
import base64
import builtins
import json
import pickletools
import re
import sys
import warnings
import zlib
from functools import lru_cache
from typing import Any

from reading.rows import (
    Lost,
    Row,
    Unusable,
    are_texts,
    from_json,
    is_blank,
    listed,
    problem_parts,
    text_of,
)
from support import answers

PYTEST = {"approx", "raises", "fail", "main", "mark.parametrize"}  # what the sandbox has of it
IMPORTABLE = sys.stdlib_module_names | {"solution", "pytest"}
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def code_fields(fields: dict[str, Any], runs_here: bool) -> Row:
    """`runs_here`: the tests are for our own sandbox, and not for a user's grader."""
    row, prompt = problem_parts(fields), fields.get("prompt")
    if "preamble" in fields:
        row["starter"] = fields["preamble"]
    elif isinstance(prompt, str) and is_starter(prompt):  # as in HumanEval, the code's beginning
        if not (is_stub(prompt) or is_described(prompt)):
            raise Lost("its prompt is code that poses no problem: name the question's column")
        row["starter"], row["prompt"] = prompt, None
        row["question"] = f"Complete this function:\n\n```python\n{prompt.strip()}\n```"
    posed = row["question"] if "starter" in row or not prompt else str(prompt)
    posed += text_of(fields.get("starter_code"))

    lines = listed(fields.get("tests"))
    if are_texts(lines):
        # Show one test, since MBPP has no other signature. If it is the only one, hide its result.
        shown = lines[0] if lines[1:] else re.sub(r"(?s)==.*", "== ...", "".join(lines))
        if "\n" not in shown.strip() and "assert" in shown:
            row["hints"].append(f"For example: {shown}")
            posed += shown
    row["tests"] = all_tests(fields, runs_here)
    if isinstance(row["tests"], dict):
        needed = {row["tests"].get("fn_name", "")}
    else:
        if runs_here:
            check_imports(row.get("starter", ""), "starter code")
        needed = called_names(row["tests"]) - defined_names(row.get("starter", ""))
    if unnamed := sorted(name for name in needed if name and not re.search(rf"\b{name}\b", posed)):
        row["hints"].append(f"The tests call {', '.join(f'`{name}`' for name in unnamed)}.")
    return row | {"reference": fields["reference"]} if fields.get("reference") else row


def all_tests(fields: dict[str, Any], runs_here: bool) -> str | dict[str, Any]:
    """Those of every column together: a program could copy the public ones from the question."""
    cells = list(map(unpacked, [fields.get("tests"), *fields.get("hidden_tests", [])]))
    found: list[Any] = []
    for tests in [cell for cell in cells if not is_empty(cell)] or cells[:1]:
        if isinstance(tests, dict | list):
            name = found[0].get("fn_name") if found and isinstance(found[0], dict) else None
            found.append(input_output_tests(tests, name or function_name(fields)))
        else:
            found.append(script(tests, fields, runs_here))
    if len({tests.get("fn_name") if isinstance(tests, dict) else "" for tests in found}) > 1:
        raise Lost(
            "its hidden tests have another shape than its public ones: name or drop them, as in "
            "data.columns=[hidden_tests=null]"
        )
    if isinstance(found[0], dict):
        merged = {k: [x for tests in found for x in tests[k]] for k in ("inputs", "outputs")}
        if not ("fn_name" in found[0] or "".join(merged["outputs"]).strip()):
            raise Unusable("its tests expect no output, so an empty program would pass")
        return found[0] | merged
    scripts = list(dict.fromkeys(found))
    names = [name for text in scripts for name in uncalled_tests(text)]
    if len(set(names)) < len(names):
        raise Lost("a hidden test of its has the name of a public one, which would then not run")
    return "\n".join(scripts)


def unpacked(cell: Any) -> Any:
    """A cell's tests, as Python text or as cases."""
    tests = listed(cell)
    if isinstance(tests, str) and re.fullmatch(r"eJ[A-Za-z0-9+/]+=*", tests.strip()):
        try:  # LiveCodeBench's: JSON in a zipped pickle, which is read here but not run
            operations = pickletools.genops(zlib.decompress(base64.b64decode(tests)))
            return json.loads(next(text for _, text, _ in operations if isinstance(text, str)))
        except (ValueError, zlib.error, StopIteration):
            raise Lost("its hidden tests cannot be read") from None
    if isinstance(tests, dict) and tests.get("functional"):
        return tests["functional"]
    return "\n".join(tests) if are_texts(tests) else tests


def is_empty(tests: Any) -> bool:
    return is_blank(tests) or (isinstance(tests, dict) and all(map(is_blank, tests.values())))


def are_cases(cell: Any) -> bool:
    tests = listed(cell)
    return isinstance(tests, dict | list) and "'input" in str(tests) and "'output" in str(tests)


def may_be_tests(cell: Any) -> bool:
    """Of a column whose name speaks of tests, but which may as well count or describe them."""
    has_asserts = re.search(r"(\A|\n|\\n|['\";])\s*(\w+\.)?assert", str(listed(cell)))
    return bool(has_asserts) or are_cases(cell)


def reference(row: Row) -> str | None:
    """The first of the row's own solutions that is Python."""
    given = listed(row.get("reference"))
    for text in given if isinstance(given, list) else [given]:
        code = (answers.last_code(text) or text) if isinstance(text, str) else ""
        if code.strip() and (is_python(code) or is_python(row.get("starter", "") + code)):
            return code
    return None


@lru_cache(maxsize=64)  # several functions below read each text
def parsed(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of escapes like \d in somebody's text
        try:
            return ast.parse(source)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(error) from None


def is_python(source: str) -> bool:
    try:
        return bool(parsed(source).body)
    except SyntaxError:
        return False


def is_starter(prompt: str) -> bool:
    has_code = re.search(r"^(def|class|import|from) ", prompt, re.M)
    return bool(has_code) and is_python(completed(prompt))


def completed(starter: str) -> str:
    """A signature alone does not compile."""
    return starter.rstrip() + " pass" if starter.rstrip().endswith(":") else starter


def is_described(starter: str) -> bool:
    return any(mark in starter for mark in ("#", '"""', "'''"))


def is_stub(starter: str) -> bool:
    """Whether it ends in a function that has yet to be written, and so poses a problem."""
    if not is_python(starter):
        return True
    last: ast.stmt = parsed(starter).body[-1]
    while isinstance(last, ast.ClassDef):
        last = last.body[-1]
    body = last.body if isinstance(last, DEFINITIONS) else []
    return bool(body) and isinstance(body[-1], ast.Pass | ast.Raise | ast.Expr)


# --- Inputs and outputs ---------------------------------------------------------------------------
def function_name(fields: dict[str, Any]) -> str | None:
    metadata = from_json(fields.get("metadata"))  # LiveCodeBench's
    return metadata.get("func_name") if isinstance(metadata, dict) else None


def input_output_tests(tests: Any, name: str | None) -> dict[str, Any]:
    if isinstance(tests, list):
        tests = from_cases(tests, name)
    inputs, outputs = (tests.get(f"{key}s", tests.get(key)) for key in ("input", "output"))
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise Unusable("its tests have no lists named inputs and outputs")
    if name := tests.get("fn_name") or name:
        if not str(name).isidentifier():
            raise Unusable(f"its tests' fn_name is no name of a function: {name!r:.60}")
        if are_texts(inputs + outputs):
            try:  # LiveCodeBench: a line of JSON for each argument
                inputs = [list(map(json.loads, text.strip().split("\n"))) for text in inputs]
                outputs = list(map(json.loads, outputs))
            except (ValueError, RecursionError):
                raise Unusable("its test cases' arguments and results are not JSON") from None
        if not inputs or len(inputs) != len(outputs) or {type(item) for item in inputs} != {list}:
            raise Unusable("its tests do not pair each list of arguments with a result")
        return {"fn_name": name, "inputs": inputs, "outputs": outputs}
    inputs, outputs = (list(map(joined_lines, texts)) for texts in (inputs, outputs))
    if len(inputs) != len(outputs) or not are_texts(inputs + outputs):
        raise Unusable("its tests do not pair each input text with an output text")
    return {"inputs": inputs, "outputs": outputs}


def joined_lines(value: Any) -> Any:
    return "\n".join(value) + "\n" if are_texts(value) else value


def from_cases(cases: list[Any], name: str | None) -> dict[str, Any]:
    if not cases or not all(
        isinstance(case, dict) and case.keys() >= {"input", "output"} for case in cases
    ):
        raise Unusable("not all its test cases have an input and an output")
    name = cases[0].get("fn_name") or name or function_name(cases[0])
    inputs, outputs = [case["input"] for case in cases], [case["output"] for case in cases]
    if not name and "function" in str(cases[0].get("testtype") or cases[0].get("type")):
        raise Unusable("its test cases call a function, but do not name it")
    return {"fn_name": name, "inputs": inputs, "outputs": outputs}


# --- Asserts --------------------------------------------------------------------------------------
def script(tests: Any, fields: dict[str, Any], runs_here: bool) -> str:
    """The tests with their set-up, and with what it takes to point them at the entry point."""
    if not isinstance(tests, str) or not tests.strip():
        raise Unusable("it has no tests")
    if is_python(tests):
        if setup := joined_lines(listed(fields.get("setup")) or ""):
            tests = f"{text_of(setup)}\n{tests}"
        name = text_of(fields.get("entry_point"))
        if name and is_python(tests):
            if name.isidentifier() and "class Solution" in text_of(fields.get("starter_code")):
                name = f"Solution().{name}"
            if "check" in defined_names(tests) and "check" not in reached(tests):
                tests += f"\n\ncheck({name})\n"
            elif "candidate" in called_names(tests) and name != "candidate":
                tests = f"candidate = {name}\n{tests}"
    try:
        statements = parsed(tests).body
    except SyntaxError as error:
        raise Unusable(f"its tests are not Python: {error}") from None
    run = reached(tests, *uncalled_tests(tests))
    if not any(may_test(s) for s in statements if not isinstance(s, DEFINITIONS) or s.name in run):
        raise Unusable("its tests run no assert, so any program would pass")
    if runs_here:
        check_can_run(tests)
    return tests


def may_test(statement: ast.AST) -> bool:
    """Whether it can fail a wrong program. `assert True` or `False` counts only in a `try`."""
    waiting = [statement]
    while waiting:
        node = waiting.pop()
        is_muffled = isinstance(node, ast.Try) and any(map(muffles, node.handlers))
        unheard = getattr(node, "body", []) if is_muffled else []
        waiting += [child for child in ast.iter_child_nodes(node) if child not in unheard]
        test = node.test if isinstance(node, ast.Assert) else ast.Constant(True)
        if getattr(test, "value", None) not in (True, False) and not isinstance(test, ast.Tuple):
            return True
        if isinstance(node, ast.Try) and not is_muffled and "assert " in ast.unparse(node):
            return True
        called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Raise) or called.startswith(("assert", "raises", "fail")):
            return True
    return False


def muffles(handler: ast.ExceptHandler) -> bool:
    """Whether this `except` would swallow a failed assert."""
    caught = ast.unparse(handler.type) if handler.type else "Exception"
    fails = re.search(r"\b(raise|assert|exit|fail)", ast.unparse(handler))
    return bool(re.search(r"\b(AssertionError|(Base)?Exception)\b", caught)) and not fails


def definitions(tests: str) -> dict[str, Definition]:
    return {node.name: node for node in parsed(tests).body if isinstance(node, DEFINITIONS)}


def reached(tests: str, *roots: str) -> set[str]:
    """The names that the top-level statements and `roots` use, directly or by way of others."""
    defined, found = definitions(tests), set(roots)
    waiting = [s for s in parsed(tests).body if not isinstance(s, DEFINITIONS) or s.name in roots]
    while waiting:
        names = {node.id for node in ast.walk(waiting.pop()) if isinstance(node, ast.Name)}
        waiting += [defined[name] for name in names - found if name in defined]
        found |= names
    return found


def uncalled_tests(tests: str) -> list[str]:
    """What pytest or unittest would collect, less the functions that the text calls by itself."""
    if "test" not in tests.lower() or not is_python(tests):
        return []
    called, found = reached(tests), list[str]()
    for name, node in definitions(tests).items():
        if isinstance(node, ast.ClassDef):
            bases = map(ast.unparse, node.bases)
            inherits = any(base.endswith("TestCase") or base in found for base in bases)
            if inherits or (name.startswith("Test") and name not in called):
                found.append(name)
        elif name.startswith("test") and name not in called:
            found.append(name)
    return found


def check_imports(source: str, part: str) -> None:
    if "import" not in source or not is_python(source):
        return
    waiting: list[ast.AST] = [parsed(source)]
    while waiting:
        node = waiting.pop()
        if not isinstance(node, ast.Try):  # an import in a `try` may be optional
            waiting += ast.iter_child_nodes(node)
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            modules = [node.module or "."]
        if missing := [name for name in modules if name.partition(".")[0] not in IMPORTABLE]:
            cause = f"its {part} would import {missing[0]}"
            raise Unusable(f"{cause}, but there is the standard library only")


def check_can_run(tests: str) -> None:
    """If the tests need what the sandbox lacks, no reply could pass them."""
    check_imports(tests, "tests")
    if missing := sorted(set(re.findall(r"\bpytest\.((?:mark\.)?\w+)", tests)) - PYTEST):
        raise Unusable(f"its tests use pytest.{missing[0]}, which the sandbox lacks")
    for name in definitions(tests):
        if name in ("setup_function", "setup_module"):
            raise Unusable(f"its tests have a {name}, which the sandbox does not call")
    for test in (definitions(tests)[name] for name in uncalled_tests(tests)):
        for function in ast.walk(test):
            if isinstance(function, ast.FunctionDef) and function.name.startswith("test"):
                given = "".join(map(ast.unparse, function.decorator_list + test.decorator_list))
                wanted = function.args.args[: len(function.args.args) - len(function.args.defaults)]
                names = [a.arg for a in wanted if a.arg != "self" and a.arg not in given]
                if names and "patch" not in given:
                    raise Unusable(f"{function.name} in its tests wants a fixture, {names[0]}")


def defined_names(source: str) -> set[str]:
    names = set(re.findall(r"\b(?:def|class) +(\w+)", source))
    if not is_python(source):
        return names
    for node in ast.walk(parsed(source)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Import | ast.ImportFrom) and "solution" not in ast.unparse(node):
            names |= {alias.asname or alias.name for alias in node.names}
    return names


def called_names(tests: str) -> set[str]:
    """The names that the tests call but do not define: the program has to supply them."""
    calls = [node for node in ast.walk(parsed(tests)) if isinstance(node, ast.Call)]
    checked = [value for call in calls if ast.unparse(call.func) == "check" for value in call.args]
    names = {node.id for node in [*(c.func for c in calls), *checked] if isinstance(node, ast.Name)}
    return names - defined_names(tests) - vars(builtins).keys()
