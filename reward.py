"""Graders: a reply's text and its row in, a Score out. Imports no torch.

The countdown rewards are TinyZero's: 0 without an answer, 0.1 for a wrong one, 1 for a right one.
Unlike TinyZero, the answer is parsed and computed with exact fractions and never reaches `eval`,
so `**`, `//` and decimal points earn nothing. docs/tasks.md has each grader's rules.
"""

import operator
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

import answers
import sandbox
from config import RewardConfig
from worker import Worker, WorkerError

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


def verdict(correct: bool, format_reward: float) -> Score:
    return Score(reward=1.0 if correct else format_reward, correct=correct, formatted=True)


def grade_countdown(reply: str, row: dict[str, Any], format_reward: float = 0.1) -> Score:
    """Grade the last answer in tags against the row's `nums` and `target`."""
    found = answers.last_tags(reply)
    if found is None:
        return NO_ANSWER
    return verdict(solves(found[1], row["nums"], row["target"]), format_reward)


def grade_multiply(reply: str, row: dict[str, Any], format_reward: float = 0.1) -> Score:
    """Only the plain number counts: to math-verify, the question would be its own answer."""
    answer = answers.final_answer(reply)
    if not answer:
        return NO_ANSWER
    value = answers.exact_value(answer)
    return verdict(value is not None and value == answers.exact_value(gold(row)), format_reward)


def grade_math(
    reply: str,
    row: dict[str, Any],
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
    reply: str, row: dict[str, Any], format_reward: float = 0.0, config: RewardConfig | None = None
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


def gold(row: dict[str, Any]) -> str:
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
    return Worker(Path(__file__).with_name("math_worker.py"))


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
