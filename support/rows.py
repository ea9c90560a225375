"""From a record's cells to fields: prompts, whole numbers, gold answers and tests.

A row is a dict with all the record's columns, and over them `task` and that task's fields, which
data.py names. `prompt`, where a file supplies one, is text or a list of messages. Imports no torch.
"""

import ast
import json
import re
import warnings
from typing import Any

from config import Config, require
from support import answers

Row = dict[str, Any]
Messages = list[dict[str, str]]

MAX_OPENING = 200  # characters
WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}(\.0*)?")


class Unusable(Exception):
    """This row cannot be graded, though the file as a whole may be fine."""


def from_json(value: Any) -> Any:
    """CSV cells, and some Parquet files, hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def text_of(value: Any) -> str:
    if isinstance(value, (dict, list, bytes)):
        raise Unusable(f"text was expected in place of {value!r:.60}")
    text = "" if value is None or value != value else str(value).strip()  # NaN is unlike itself
    return checked(text)


def checked(text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise Unusable("its text has half of a character, which no tokenizer reads")
    return text


def supplied_prompt(value: Any) -> str | Messages | None:
    """A list of one user message is the same as its text: either may be finished text already."""
    listed = from_json(value)
    if isinstance(listed, list) and listed and isinstance(listed[0], dict):
        messages = list(map(message_of, listed))
        if len(messages) > 1 and is_solution(messages[-1]):
            messages.pop()
        if len(messages) > 1 or messages[0]["role"] != "user":
            return messages
        value = messages[0]["content"]
    return str(value) if text_of(value) else None


def message_of(value: Any) -> dict[str, str]:
    if isinstance(value, dict):
        role, content = value.get("role"), value.get("content")
        if isinstance(role, str) and isinstance(content, str):
            return {"role": role, "content": checked(content)}
    raise Unusable("a message of its prompt lacks a role, or text as its content")


def is_solution(message: dict[str, str]) -> bool:
    """As in data for supervised training; not the first words of a reply."""
    text = message["content"]
    is_worked = len(text) > MAX_OPENING or answers.final_answer(text) or answers.last_code(text)
    return message["role"] == "assistant" and bool(is_worked)


def question_in(prompt: str | Messages | None) -> str:
    if prompt is None:
        raise Unusable("it has no question or prompt")
    return prompt if isinstance(prompt, str) else "\n\n".join(m["content"] for m in prompt)


def whole_number(value: Any) -> int:
    if type(value) is int:
        return value
    if not WHOLE_NUMBER.fullmatch(text := text_of(value)):
        raise Unusable(f"{text!r:.60} is no whole number")
    return int(text.partition(".")[0])


def countdown_fields(fields: dict[str, Any]) -> Row:
    if fields.get("nums") is None or fields.get("target") is None:
        raise Unusable("it has no nums or no target")
    nums = fields["nums"]
    if not isinstance(nums, list):  # as Python, NumPy or a person writes them
        nums = re.findall(r"[^\s,;]+", text_of(nums).strip("[]()"))
    nums = [whole_number(number) for number in nums]
    if not nums or min(nums) < 0:
        raise Unusable("its nums are empty or negative")
    return {"nums": nums, "target": whole_number(fields["target"])}


def gold_answer(value: Any, task: str, semicolons: bool, config: Config) -> str:
    """The answer alone, even where the column holds a worked solution."""
    text = text_of(value[0] if isinstance(value, list) and len(value) == 1 else value)
    answer = answers.final_answer(text)
    answer = text if answer is None else answer
    if re.fullmatch(r"[-+]?[0-9][0-9.]*(,[0-9]+)?\s*[^\d,]{0,9}", answer):  # perhaps with a unit
        is_ambiguous = semicolons and "," in answer and answer == text
        require(
            config.data.decimal_comma is not None or not is_ambiguous,
            f"in a file with semicolons, the comma in {answer} may be a decimal point: set "
            "data.decimal_comma to true or false",
        )
        if config.data.decimal_comma:
            answer = re.sub(r"\.(?=\d{3}(?!\d))", "", answer).replace(",", ".")
    if config.reward.function:
        return answer
    if not answer or (answer == text and "\\boxed" in text):  # an empty or unclosed box
        raise Unusable("it has no answer")
    if re.fullmatch(r"#(N/A|[A-Z]+[/0]*[!?])", answer):
        raise Unusable(f"its answer is a spreadsheet's error, {answer}")
    if len(answer) > answers.MAX_LENGTH or ("\n" in answer and answer == text and "\\" not in text):
        raise Unusable(f"its answer is a text without \\boxed{{}} or ####: {answer!r:.60}")
    if task == "multiply" and answers.exact_value(answer) is None:
        raise Unusable(f"its answer is no number: {answer!r:.60}")
    return answer


def code_fields(fields: dict[str, Any]) -> Row:
    row, tests = {"question": text_of(fields.get("question"))}, from_json(fields.get("tests"))
    if isinstance(tests, dict) and tests.get("functional"):
        tests = tests["functional"]
    elif isinstance(tests, list) and all(isinstance(line, str) for line in tests):
        if tests and row["question"]:  # MBPP's text does not name the function
            row["question"] += f"\n\nFor example: {tests[0]}"
        tests = "\n".join(tests)
    elif isinstance(tests, str) and (name := text_of(fields.get("entry_point"))):
        # HumanEval: the tests only define check(), and the prompt is the code's beginning.
        tests += f"\n\ncheck({name})\n"
        if not row["question"] and (starter := text_of(fields.get("prompt"))):
            row["starter"] = fields["prompt"]
            row["question"] = f"Complete this function:\n\n```python\n{starter}\n```"
    if isinstance(tests, dict):
        return row | {"tests": input_output_tests(tests)}
    if problem := problem_with_asserts(tests):
        raise Unusable(problem)
    return row | {"tests": tests}


def input_output_tests(tests: dict[str, Any]) -> dict[str, list[str]]:
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    if tests.get("fn_name"):
        raise Unusable("its tests call a function by fn_name: write them as asserts")
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise Unusable("its tests have no lists named inputs and outputs")
    if len(inputs) != len(outputs) or not all(isinstance(text, str) for text in inputs + outputs):
        raise Unusable("its tests do not pair each input text with an output text")
    if not "".join(outputs).strip():
        raise Unusable("its tests expect no output, so an empty program would pass")
    return {"inputs": inputs, "outputs": outputs}


def problem_with_asserts(tests: Any) -> str | None:
    if not isinstance(tests, str) or not tests.strip():
        return "it has no tests"
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes like \d in somebody's text
            statements = ast.parse(tests).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"its tests are not Python: {error}"
    if "assert" not in tests or not any(map(may_test, statements)):
        return "its tests run no assert, so any program would pass"
    return None


def may_test(statement: ast.stmt) -> bool:
    """Not if it only defines something, or waits for __main__ as unittest's tests do."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Assign):
        return False
    if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
        return False
    return any(isinstance(node, ast.Assert | ast.Call) for node in ast.walk(statement))
