"""Read the tool calls in a model's turn, in its family's format, and hold them to their schemas."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

Schemas = Sequence[dict[str, Any]]  # of tools, as transformers makes them


def type_name(schema: dict[str, Any]) -> str:
    choices = [*map(json.dumps, schema.get("enum", [])), *map(type_name, schema.get("anyOf", []))]
    of = f" of {type_name(schema['items'])}" if schema.get("items") else ""
    return " or ".join(choices or kinds_of(schema)) + of


def in_a_line(schema: dict[str, Any]) -> str:
    """For a model whose template does not describe tools."""
    tool, inputs = schema["function"], inputs_of(schema)
    kinds = {k: type_name(v) for k, v in inputs.items()}
    named = (k if kind in ("", "string") else f"{k}: {kind}" for k, kind in kinds.items())
    notes = (f" {k}: {v['description']}" for k, v in inputs.items() if v.get("description", k) != k)
    return f"{tool['name']}({', '.join(named)}): {tool.get('description', '')}{''.join(notes)}"


def inputs_of(schema: dict[str, Any]) -> dict[str, Any]:
    return schema["function"]["parameters"]["properties"]


def kinds_of(schema: dict[str, Any]) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else kinds


OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
TAG = re.compile(r"(?:<[^<>\n]{1,60}>|\[/?[A-Z_]{1,30}\])")
NAME = r"([\w.-]+)"
TYPES: dict[str, list[type]] = {"string": [str], "integer": [int], "number": [int, float]}
TYPES |= {"boolean": [bool], "array": [list], "object": [dict]}
UNREADABLE = (ValueError, SyntaxError, TypeError, ArithmeticError, RecursionError, MemoryError)
MAX_NESTING = 50  # of arguments, which graders and logs must be able to copy


class Call(NamedTuple):
    name: str | None
    arguments: dict[str, Any]
    problem: str | None = None  # why it is malformed


class Form(NamedTuple):
    """How a family writes its calls."""

    block: str  # a pattern for where a turn has some. A second group, if any, must close them
    before_name: str = ""  # where a name and its arguments are not one JSON object
    argument: str = ""  # a pattern for a key and its value, where each stands in tags
    quote: str = ""  # around a text, where that is a token
    arguments_key: str = "arguments"


def between(opening: str, closing: str) -> str:
    start, end = re.escape(opening), f"({re.escape(closing)}|\\Z)"
    return rf"{start}((?:(?!{start}).)*?){end}" if closing else rf"{start}(.*?)(?={start}|\Z)"


TAGGED = Form(between(OPEN_CALL, CLOSE_CALL))  # ours, for a model that has no form of its own
# Llama 3's has no mark, but for a special token that the model may put first.
BARE_JSON = r'\A\s*(?:<\|\w+\|>|(?=\{.*"(?:parameters|arguments)"))(.*)'
TEXT_VALUE, LAST_VALUE = "two words", "70707"
PROBE = Call("zq_probe", {"zq_first": TEXT_VALUE, "zq_second": int(LAST_VALUE)})
PROBE_TYPES = {
    "zq_first": {"type": "string", "description": "A text."},
    "zq_second": {"type": "integer", "description": "A number."},
}
PROBE_SCHEMA: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": PROBE.name,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": PROBE_TYPES, "required": list(PROBE_TYPES)},
    },
}


def learned_form(turn: str, elsewhere: str, has_channels: bool) -> Form | None:
    """From a template's rendering of PROBE, if that reads back. `elsewhere` is a plain reply's."""
    head, _, tail = turn.rpartition(str(PROBE.name))
    opening = next((tag for tag in TAG.findall(head) if tag not in elsewhere), "")
    closing = "".join(TAG.findall(tail.partition(LAST_VALUE)[2])[-1:])
    head = head.partition(opening)[2] if opening else head
    before_name = "" if "{" in head else head[max(head.rfind("<"), 0) :].strip("[ \n")
    block = f"({re.escape(before_name)}.*)" if has_channels else BARE_JSON
    quote = re.search(rf"({TAG.pattern}){TEXT_VALUE}\1", tail)
    key = re.search(r'"(\w+)": ?\{', tail)
    form = Form(
        between(opening, closing) if opening else block,
        before_name,
        argument_pattern(tail),
        quote[1] if quote else "",
        key[1] if key else "arguments",
    )
    return form if read_calls(turn, form, [PROBE_SCHEMA]) == [PROBE] else None


def argument_pattern(written: str) -> str:
    """Empty unless each argument stands in tags. A text's may differ from a number's."""
    frames = [
        re.search(rf"(?s)(<[^<]*){key}(.*?){value}(\n?</[^<>]+>)", written)
        for key, value in PROBE.arguments.items()
    ]
    if not (frames[0] and frames[1]):
        return ""

    def loosely(mark: str) -> str:
        """Models vary in the space between tags. Beside a value, one line break is not its own."""
        tags = r">\s*<".join(map(re.escape, re.split(r">\s*<", mark.strip("\n"))))
        return r"\n?" * mark.startswith("\n") + tags + r"\n?" * mark.endswith("\n")

    middle = "|".join(loosely(frame[2]) for frame in (frames[0], frames[1]))
    return rf"(?s)\s*{loosely(frames[0][1])}([^<>\n]+?)(?:{middle})(.*?){loosely(frames[0][3])}"


def message(made: Sequence[Call]) -> dict[str, Any]:
    """An assistant's turn with these calls, as chat templates take it."""
    functions = [{"name": call.name, "arguments": call.arguments} for call in made]
    listed = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def tagged(function: dict[str, Any], tools: Schemas) -> str:
    """A call in our form. A tool's only input stands as it is, if it then reads back."""
    name, arguments = function["name"], function["arguments"]
    texts = [value for value in arguments.values() if isinstance(value, str)][:1]
    for text in texts:
        written = f"{OPEN_CALL}{name}: {text}{CLOSE_CALL}"
        if read_calls(written, TAGGED, tools) == [Call(name, arguments)]:
            return written
    return f"{OPEN_CALL}{name}: {json.dumps(arguments, ensure_ascii=False)}{CLOSE_CALL}"


def read_calls(text: str, form: Form, tools: Schemas) -> list[Call]:
    calls, schemas = [], {tool["function"]["name"]: tool for tool in tools}
    for found in re.finditer(form.block, text, re.S):
        body, *closing = found.groups()
        try:
            if not all(closing):
                raise ValueError("it is not closed")
            calls += [
                checked(*call, schemas, bool(form.argument))
                for call in parse_calls(body.strip(), form)
            ]
        except UNREADABLE as error:
            calls.append(Call(None, {}, str(error) or type(error).__name__))
    return calls


def parse_calls(body: str, form: Form) -> list[tuple[Any, Any]]:
    """Names and arguments: as JSON, as Python, after a colon, or in the family's own frame."""
    if re.match(r"\[?\s*\{", body):  # {"name": "f", "arguments": {"a": 1}}, or a list of such
        found = json.loads(body, strict=False)
        calls = [dict(call) for call in found] if isinstance(found, list) else [found]
        keys = form.arguments_key, "arguments", "parameters"
        return [(c.get("name"), next((c[key] for key in keys if key in c), {})) for c in calls]
    if form.before_name and form.before_name in body:
        return framed_calls(body, form)
    if named := re.fullmatch(rf"{NAME}(?::(.*))?", body, re.S):
        return [(named[1], (named[2] or "").strip())]
    if not re.match(r"\[?\w+\(", body):
        return framed_calls(body, form._replace(before_name=""))
    # f(a=1), one a line or in a list. It is parsed, and never run.
    lines = [line.value if isinstance(line, ast.Expr) else line for line in ast.parse(body).body]
    nodes: list[Any] = [node for line in lines for node in getattr(line, "elts", [line])]
    if not all(isinstance(node, ast.Call) and not node.args for node in nodes):
        raise ValueError("its arguments need names")
    return [
        (ast.unparse(node.func), {word.arg: literal(word.value) for word in node.keywords})
        for node in nodes
    ]


def literal(node: Any) -> Any:
    """Templates mix JSON's constants into Python's."""

    class Constants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.Constant:
            return ast.Constant(json.loads(name.id))

    try:
        return ast.literal_eval(Constants().visit(node))
    except ValueError:  # whose message has an address in memory
        raise ValueError("an argument is no plain value") from None


def framed_calls(body: str, form: Form) -> list[tuple[Any, Any]]:
    """Each is a name, and then its arguments in tags or as a JSON object."""
    if form.quote:  # Gemma's is JSON but for its quotes, which keys go without
        parts = body.split(form.quote)
        parts[1::2] = map(json.dumps, parts[1::2])
        parts[::2] = (re.sub(r"(?<=[{,])\s*+([\w.-]++):", r'"\1":', part) for part in parts[::2])
        body = "".join(parts)
    name, calls, end = re.compile((re.escape(form.before_name) or r"\A") + NAME), [], 0
    while found := name.search(body, end):
        if form.argument:
            arguments, end = tagged_arguments(body, found.end(), form)
        elif (start := body.find("{", found.end())) >= 0:
            arguments, end = json.JSONDecoder(strict=False).raw_decode(body, start)
        else:
            raise ValueError("it has no arguments")
        calls.append((found[1], arguments))
    if not calls:
        raise ValueError("it names no tool")
    return calls


def tagged_arguments(body: str, start: int, form: Form) -> tuple[dict[str, str], int]:
    """And where they end. Each must begin where the last has ended, so the text is read once."""
    pattern, arguments = re.compile(form.argument), {}
    end = body.find(">", start) + 1 if form.before_name else start  # past the name's own tag
    while found := pattern.match(body, max(end, start)):
        arguments[found[1]], end = found[2], found.end()
    if not re.compile(r"\s*+(</|\Z)").match(body, max(end, start)):
        raise ValueError("an argument's tags are incomplete")
    return arguments, max(end, start)


def checked(name: Any, arguments: Any, schemas: dict[str, Any], is_text: bool) -> Call:
    """The call with its arguments named and typed as the tool's schema asks, or its problem."""
    if not isinstance(name, str):
        raise ValueError("it names no tool")
    if name not in schemas:
        return Call(name, {})
    parameters, known = schemas[name]["function"]["parameters"], inputs_of(schemas[name])
    if isinstance(arguments, str):
        arguments = named_arguments(arguments, list(known))
    if not isinstance(arguments, dict) or not arguments.keys() <= known.keys():
        return Call(name, {}, f"{name} takes {', '.join(known) or 'no arguments'}")
    if missing := [key for key in parameters.get("required", []) if key not in arguments]:
        return Call(name, {}, f"{name} needs {', '.join(missing)}")
    typed = {key: as_type(value, known[key], is_text) for key, value in arguments.items()}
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


def as_type(value: Any, schema: dict[str, Any], is_text: bool) -> Any:
    """Some formats have only text, in which any other value is written as JSON or as Python's."""
    if value in ("None", "null") and schema.get("nullable") and is_text:
        return None
    if isinstance(value, str) and not fits(value, schema):
        with suppress(*UNREADABLE):
            return json.loads(value)
        with suppress(*UNREADABLE):
            return literal(ast.parse(value.strip(), mode="eval"))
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
