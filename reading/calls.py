"""Read the tool calls in a model's turn, in its family's format, and hold them to their schemas."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple


def type_name(schema: dict[str, Any]) -> str:
    choices = [*map(json.dumps, schema.get("enum", [])), *map(type_name, schema.get("anyOf", []))]
    of = f" of {type_name(schema['items'])}" if schema.get("items") else ""
    return " or ".join(choices or kinds_of(schema)) + of


def kinds_of(schema: dict[str, Any]) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else kinds


OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
TAGGED = r"<tool_call>((?:(?!<tool_call>).)*?)(</tool_call>|\Z)"
# Where a turn has its calls. A second group, if any, must close the call.
CALL_FORMATS = (
    TAGGED,  # Qwen, Hermes, GLM, Nemotron; and ours
    r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)",  # Mistral
    r"<function_calls>(.*?)(</function_calls>|\Z)",  # OLMo 3
    r"<\|tool_call_start\|>(.*?)(<\|tool_call_end\|>|\Z)",  # LFM2
    r'\A\s*(?:<\|python_tag\|>|(?=\{.*"(?:parameters|arguments)"))(.*)',  # Llama 3
)
QWEN_ARGUMENT = re.compile(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>\s*", re.S)
# (?>...) keeps a key from growing past its first closing tag, which would take quadratic time.
GLM_ARGUMENT = re.compile(r"(?s)\s*<arg_key>(?>(.*?)</arg_key>)\s*<arg_value>(.*?)</arg_value>\s*")
TYPES: dict[str, list[type]] = {"string": [str], "integer": [int], "number": [int, float]}
TYPES |= {"boolean": [bool], "array": [list], "object": [dict]}
UNREADABLE = (ValueError, SyntaxError, TypeError, ArithmeticError, RecursionError, MemoryError)
MAX_NESTING = 50  # of arguments, which graders and logs must be able to copy


class Call(NamedTuple):
    name: str | None
    arguments: dict[str, Any]
    problem: str | None = None  # why it is malformed


def read_calls(text: str, pattern: str, schemas: dict[str, Any]) -> list[Call]:
    calls = []
    for found in re.finditer(pattern, text, re.S):
        body, *closing = found.groups()
        try:
            if not all(closing):
                raise ValueError("it is not closed")
            calls += [checked(*call, schemas) for call in parse_calls(body.strip())]
        except UNREADABLE as error:
            calls.append(Call(None, {}, str(error) or type(error).__name__))
    return calls


def parse_calls(body: str) -> list[tuple[Any, Any]]:
    """Names and arguments, in whichever syntax the text has."""
    if re.match(r"\[?\s*\{", body):  # {"name": "f", "arguments": {"a": 1}}, or a list of such
        found = json.loads(body, strict=False)
        calls = [dict(call) for call in found] if isinstance(found, list) else [found]
        return [(c.get("name"), c.get("arguments", c.get("parameters", {}))) for c in calls]
    if named := re.fullmatch(r"<function=([^>]+)>(.*)</function>", body, re.S):
        return [(named[1], tagged_arguments(QWEN_ARGUMENT, named[2]))]
    if named := re.fullmatch(r"([\w.-]+)\s*(<arg_key>.*)?", body, re.S):
        return [(named[1], tagged_arguments(GLM_ARGUMENT, named[2] or ""))]
    if named := re.fullmatch(r"([\w.-]+)(?::|\[ARGS\])(.*)", body, re.S):  # ours, and Mistral's
        return [(named[1], named[2].strip())]
    if not re.match(r"\[?\w+\(", body):
        raise ValueError("it names no tool")
    # f(a=1), one a line or in a list. It is parsed, and never run.
    lines = [line.value if isinstance(line, ast.Expr) else line for line in ast.parse(body).body]
    nodes: list[Any] = [node for line in lines for node in getattr(line, "elts", [line])]
    if not all(isinstance(node, ast.Call) and not node.args for node in nodes):
        raise ValueError("its arguments need names")
    return [
        (ast.unparse(node.func), {word.arg: ast.literal_eval(word.value) for word in node.keywords})
        for node in nodes
    ]


def tagged_arguments(pattern: re.Pattern[str], text: str) -> dict[str, str]:
    """Each must begin where the last has ended, so the text is read once."""
    arguments, text, end = {}, text.strip(), 0
    while end < len(text):
        found = pattern.match(text, end)
        if found is None:
            raise ValueError("an argument's tags are incomplete")
        arguments[found[1]], end = found[2], found.end()
    return arguments


def checked(name: Any, arguments: Any, schemas: dict[str, Any]) -> Call:
    """The call with its arguments named and typed as the tool's schema asks, or its problem."""
    if not isinstance(name, str):
        raise ValueError("it names no tool")
    if name not in schemas:
        return Call(name, {})
    parameters = schemas[name]["function"]["parameters"]
    known = parameters["properties"]
    if isinstance(arguments, str):
        arguments = named_arguments(arguments, list(known))
    if not isinstance(arguments, dict) or not arguments.keys() <= known.keys():
        return Call(name, {}, f"{name} takes {', '.join(known) or 'no arguments'}")
    if missing := [key for key in parameters.get("required", []) if key not in arguments]:
        return Call(name, {}, f"{name} needs {', '.join(missing)}")
    typed = {key: as_type(value, known[key]) for key, value in arguments.items()}
    typed = json.loads(json.dumps(typed))  # as a worker would get them
    if wrong := [key for key, value in typed.items() if not fits(value, known[key])]:
        kind = type_name(known[wrong[0]]) or "less deeply nested"
        return Call(name, {}, f"{wrong[0]} must be {kind}")
    return Call(name, typed)


def named_arguments(text: str, names: list[str]) -> Any:
    """A JSON object, or else the first argument as it stands."""
    if text.startswith("{") and len(names) != 1:
        return json.loads(text, strict=False)
    with suppress(*UNREADABLE):
        found = json.loads(text, strict=False)
        if isinstance(found, dict) and found.keys() <= set(names):
            return found
    return dict.fromkeys(names[:1], text) if text else {}


def as_type(value: Any, schema: dict[str, Any]) -> Any:
    """Some formats have only text, in which any other value is written as JSON or as Python's."""
    if isinstance(value, str) and not fits(value, schema):
        with suppress(*UNREADABLE):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value


def fits(value: Any, schema: dict[str, Any], depth: int = 0) -> bool:
    """Whether the value matches the schema. Knows only the keywords that transformers writes."""
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(fits(value, option, depth) for option in schema["anyOf"])
    types = [own for kind in kinds_of(schema) for own in TYPES.get(kind, [])]
    if (types and type(value) not in types) or value not in schema.get("enum", [value]):
        return False
    inner = schema.get("items") or schema.get("additionalProperties") or {}
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth <= MAX_NESTING and all(fits(item, inner, depth + 1) for item in items)
