"""Graders, built in and the user's: a reply's text and its row in, a Score out. Imports no torch.

The countdown rewards are TinyZero's: 0 without an answer, 0.1 for a wrong one, 1 for a right one.
Unlike TinyZero, the answer is parsed and computed with exact fractions and never reaches `eval`,
so `**`, `//` and decimal points earn nothing. docs/tasks.md has each grader's rules.
"""

import copy
import math
import operator
import re
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

from config import IN_MEMORY, PASSED, RewardConfig, UserError, require
from support import answers, imports, sandbox
from support.rows import Row
from support.worker import Worker, WorkerError

SYMBOLS = str.maketrans("×÷−", "*/-")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MAX_NESTING = 50


@dataclass(frozen=True)
class Score:
    reward: float
    correct: bool
    formatted: bool
    failure: Literal["timeout", "error"] | None = None  # the grader reached no verdict


NO_ANSWER = Score(reward=0.0, correct=False, formatted=False)
Grader = Callable[[str, Row], Any]  # a user's: it returns a number, a bool or a Score


def verdict(correct: bool, format_reward: float) -> Score:
    return Score(reward=1.0 if correct else format_reward, correct=correct, formatted=True)


def grade_countdown(reply: str, row: Row, format_reward: float = 0.1) -> Score:
    """Grade the last answer in tags against the row's `nums` and `target`."""
    found = answers.last_tags(reply)
    if found is None:
        return NO_ANSWER
    return verdict(solves(found[1], row["nums"], row["target"]), format_reward)


def grade_multiply(reply: str, row: Row, format_reward: float = 0.1) -> Score:
    """Only the plain number counts: to math-verify, the question would be its own answer."""
    answer = answers.final_answer(reply)
    if not answer:
        return NO_ANSWER
    value = answers.exact_value(answer)
    return verdict(value is not None and value == answers.exact_value(gold(row)), format_reward)


def grade_math(
    reply: str,
    row: Row,
    format_reward: float = 0.0,
    timeout: float = RewardConfig.timeout,
) -> Score:
    """Grade the last \\boxed{}, <answer> or #### against the row's `answer`."""
    expected, answer = gold(row), answers.final_answer(reply)
    if not answer:
        return NO_ANSWER
    try:
        return verdict(equivalent(expected, answer, timeout), format_reward)
    except TimeoutError:
        return Score(0.0, correct=False, formatted=True, failure="timeout")
    except WorkerError:
        return Score(0.0, correct=False, formatted=True, failure="error")


def grade_code(
    reply: str, row: Row, format_reward: float = 0.0, config: RewardConfig | None = None
) -> Score:
    """Run the last Python block against the row's `tests`: all or nothing."""
    code = answers.last_code(reply)
    if code is None:
        return NO_ANSWER
    try:
        return verdict(sandbox.failure(code, row, config or RewardConfig()) is None, format_reward)
    except TimeoutError:
        return Score(0.0, correct=False, formatted=True, failure="timeout")
    except OSError:
        return Score(0.0, correct=False, formatted=True, failure="error")


def grade_by_user(reply: str, row: Row, spec: str) -> Score:
    """A plain number is the reward, and counts as correct from 1 up."""
    function = load_function(spec)
    try:
        result: Any = function(reply, copy.deepcopy(row))  # a group shares its row
    except (Exception, SystemExit) as error:
        entered = traceback.extract_tb(error.__traceback__)[:2][-1]  # the grader's own frame
        problem = describe(error, Path(entered.filename))
    else:
        with suppress(AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
            # Not isinstance: an installed flatzero can be imported under two names.
            if math.isfinite(value := getattr(result, "reward", result)):
                if value is result:
                    return Score(float(value), correct=bool(value >= 1), formatted=True)
                verdict = bool(result.correct), bool(result.formatted), result.failure
                return Score(float(value), *verdict)
        problem = f"returned {result!r:.200}, not a finite number, a bool or a Score,"
    raise UserError(
        f"reward.function {spec} {problem} on the row {row!r:.1000} and the reply {reply!r:.2000}"
    )


@cache  # for one run: an edit takes effect in the next, and never in the middle of one
def load_function(spec: str) -> Grader:
    file, _, name = spec.rpartition(":")
    if spec.startswith(IN_MEMORY):
        require(spec in PASSED, f"pass the grader {name} to train() again, or set reward.function")
        return PASSED[spec]
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"reward.function: there is no file {file}")
    try:
        module = imports.import_file(path)
    except (Exception, SystemExit) as error:
        raise UserError(f"reward.function: {file} {describe(error, path)} on import") from error
    function: Any = getattr(module, name, None)
    require(callable(function), f"reward.function: {file} has no function named {name}")
    return function


def forget_graders() -> None:
    load_function.cache_clear()
    imports.forget_files()


def describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path]
    return f"raised {type(error).__name__}: {error}" + (f" at line {lines[-1]}" if lines else "")


def gold(row: Row) -> str:
    text = "" if row["answer"] is None else str(row["answer"]).strip()
    if not text:
        raise ValueError("the row's answer is empty, so no reply can be graded against it")
    return text


@lru_cache(maxsize=4096)  # a group's replies often agree
def equivalent(expected: str, answer: str, timeout: float) -> bool:
    if answer == expected or len(answer) > answers.MAX_LENGTH:
        return answer == expected
    values = answers.exact_value(expected), answers.exact_value(answer)
    if None not in values:
        return values[0] == values[1]
    return math_worker().ask([expected, answer], timeout)


@cache
def math_worker() -> Worker:
    return Worker(Path(__file__).parent / "support/math_worker.py")


def solves(answer: str, nums: list[int], target: int) -> bool:
    """Whether `answer` uses each of `nums` once and equals `target`, as must any `= result`."""
    expression, equals, result = answer.translate(SYMBOLS).partition("=")
    try:
        used = [int(number) for number in re.findall("[0-9]+", expression)]
        if sorted(used) != sorted(nums) or (equals and not states(result, target)):
            return False
        return calculate(expression) == target
    except (ValueError, ZeroDivisionError):
        return False


def states(result: str, target: int) -> bool:
    number = re.fullmatch(r"(-?[0-9]+)(\.0+)?", result.strip())
    return number is not None and int(number[1]) == target


@lru_cache(maxsize=256)  # a group's replies often agree
def calculate(expression: str) -> Fraction:
    """The exact value of whole numbers joined by + - * / and round brackets, or ValueError."""
    tokens = ["", *reversed(re.findall(r"[0-9]+|\S", expression))]  # a stack; "" marks the end

    def terms(depth: int) -> Fraction:
        value = factors(depth)
        while tokens[-1] in ("+", "-"):
            value = OPERATIONS[tokens.pop()](value, factors(depth))
        return value

    def factors(depth: int) -> Fraction:
        value = operand(depth)
        while tokens[-1] in ("*", "/"):
            value = OPERATIONS[tokens.pop()](value, operand(depth))
        return value

    def operand(depth: int) -> Fraction:
        sign, token = 1, tokens.pop()
        if token == "-":
            sign, token = -1, tokens.pop()
        if token.isascii() and token.isdigit():
            return Fraction(sign * int(token))
        if token == "(" and depth < MAX_NESTING:
            value = terms(depth + 1)
            if tokens.pop() == ")":
                return sign * value
        raise ValueError(f"not an arithmetic expression: {expression!r}")

    value = terms(depth=0)
    if tokens != [""]:
        raise ValueError(f"not an arithmetic expression: {expression!r}")
    return value
