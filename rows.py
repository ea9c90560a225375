"""What a file's record means: its task, and the fields that the prompt and the grader read.

A row is a dict with all the record's columns, and over them `task` and that task's fields:

    countdown          nums, target
    math, multiply     question, answer
    code               question, tests (Python text, or lists `inputs` and `outputs`), starter
    custom             question; the rest is between the file and reward.function

`prompt`, where a file supplies one, is text or a list of messages. Imports no torch.
"""

import ast
import hashlib
import json
import re
import warnings
from functools import cache, lru_cache
from typing import Any, get_args

import answers
from config import Config, Task, UserError, require
from readers import Record, column_key

Row = dict[str, Any]
Messages = list[dict[str, str]]

FIELDS = dict.fromkeys((*get_args(Task), "custom"), ("question", "answer"))
FIELDS |= {"countdown": ("nums", "target"), "code": ("question", "tests")}
# For each field, the columns that may hold it. The first that a record has is taken.
COLUMNS = {
    "prompt": ("prompt", "messages"),
    "question": ("question", "problem"),
    "answer": ("answer", "final_answer", "ground_truth", "solution"),
    "nums": ("nums", "numbers"),
    "target": ("target",),
    "tests": ("tests", "test", "test_list", "input_output"),
    "entry_point": ("entry_point",),
    "task": ("task",),
    "data_source": ("data_source",),  # these three are verl's and TinyZero's
    "ability": ("ability",),
    "reward_model": ("reward_model",),
}
SOURCES = {  # found in verl's data_source, or else its ability
    "countdown": "countdown",
    "multiply": "multiply|arithmetic",
    "code": r"(?<![a-z])(cod(e|ing)|apps|taco)|leetcode",
    "math": "gsm8k|math|aime|numina",
}
MAX_OPENING = 200  # characters
WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}(\.0*)?")


class Unusable(Exception):
    """This row cannot be graded, though the file as a whole may be fine."""


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is the same on every machine and unrelated to that of other parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def identity(row: Row) -> int:
    """The same for rows that pose one problem, whatever the spacing or the order of its numbers."""
    if row["task"] == "countdown":
        return derive_seed((tuple(sorted(row["nums"])), row["target"]))
    if row["task"] == "multiply":
        return derive_seed(sorted(re.findall(r"\d+|[-+*]", row["question"])))
    return derive_seed(row["question"].split())


@cache
def mapped_columns(mappings: tuple[str, ...]) -> dict[str, str]:
    """data.columns, as field -> column key."""
    pairs = [mapping.partition("=") for mapping in mappings]
    for field, _, column in pairs:
        require(
            field.strip() in COLUMNS and column.strip(),
            f"data.columns takes entries like question=MyColumn, for {', '.join(COLUMNS)}",
        )
    return {field.strip(): column_key(column) for field, _, column in pairs}


def known_columns(mappings: list[str]) -> set[str]:
    return {key for keys in COLUMNS.values() for key in keys} | {
        *mapped_columns(tuple(mappings)).values()
    }


@lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], mappings: tuple[str, ...]) -> dict[str, str]:
    """Field -> the name of the column that holds it."""
    mapped, found = mapped_columns(mappings), {}
    for field, usual in COLUMNS.items():
        keys = (
            [mapped[field]] if field in mapped else [k for k in usual if k not in mapped.values()]
        )
        matches = [name for key in keys for name in names if column_key(name) == key]
        if matches:
            twins = [name for name in matches if column_key(name) == column_key(matches[0])]
            require(len(twins) == 1, f"the columns {twins} have the same name")
            found[field] = matches[0]
        require(
            matches or field not in mapped,
            f"data.columns names the column {keys[:1]}, but there are only {list(names)}",
        )
    if "question" in mapped and "prompt" not in mapped:  # or it would win over the user's choice
        found.pop("prompt", None)
    return found


def understand(record: Record, config: Config) -> Row:
    mappings = tuple(config.data.columns)
    columns = find_columns(tuple(record.columns), mappings)
    fields = {field: record.columns[name] for field, name in columns.items()}
    if isinstance(verl := from_json(fields.get("reward_model")), dict):
        truth = verl.get("ground_truth")
        for field in ("answer", "tests"):
            if field not in mapped_columns(mappings):
                fields[field] = truth
        if isinstance(extra := record.columns.get("extra_info"), dict):
            fields.setdefault("question", extra.get("question"))
        if isinstance(truth, dict) and "numbers" in truth:
            fields |= {"nums": truth["numbers"], "target": truth.get("target")}
    task = choose_task(fields, config)
    row: Row = {"task": task}
    if task == "countdown":
        row |= countdown_fields(fields)
    elif task == "code":
        row |= code_fields(fields)
    else:
        row |= {"question": text_of(fields.get("question"))}
    if "starter" not in row and (prompt := supplied_prompt(fields.get("prompt"))):
        row["prompt"] = prompt
    if row.get("question") == "":
        row["question"] = question_in(row.get("prompt"))
    if task in ("math", "multiply"):
        row["answer"] = gold_answer(fields.get("answer"), task, record.semicolons, config)
        is_prose = column_key(columns.get("answer", "")) == "solution" and verl is None
        if is_prose and row["answer"] == text_of(fields["answer"]) and " " in row["answer"]:
            raise Unusable("its solution has no \\boxed{} or ####")
    elif task == "custom" and "answer" in fields:
        row["answer"] = fields["answer"]

    others = {name.strip(): value for name, value in record.columns.items()}
    for field in ("task", "answer", "prompt"):
        original = others.pop(field, None)
        if config.reward.function and original not in (None, row.get(field)):
            others[f"raw_{field}"] = original  # a user's grader may want it as it was
    return others | row


def choose_task(fields: dict[str, Any], config: Config) -> str:
    """What the row says of itself, else data.task, else what its columns suggest."""
    if isinstance(fields.get("task"), str) and fields["task"] in FIELDS:
        return fields["task"]
    if "reward_model" in fields:
        for label in (fields.get("data_source"), fields.get("ability")):
            if task := task_of_source(str(label)):
                return task
    if config.data.task:
        return config.data.task
    is_puzzle = fields.get("nums") is not None and "target" in fields
    if config.reward.function and (fields.get("question") or not is_puzzle):
        return "custom"
    if is_puzzle:
        return "countdown"
    if "reward_model" in fields:
        raise UserError(
            f"no grader is known for the data_source {fields.get('data_source')!r}: set data.task "
            "or reward.function"
        )
    return "code" if fields.get("tests") else "math"


@lru_cache(maxsize=256)
def task_of_source(label: str) -> str | None:
    return next((task for task, words in SOURCES.items() if re.search(words, label, re.I)), None)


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
