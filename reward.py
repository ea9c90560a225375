"""Graders: a reply's text and its row in, a Score out. Imports no torch.

The countdown rewards are TinyZero's: 0 without an answer, 0.1 for a wrong one, 1 for a right one.
Unlike TinyZero, the answer is parsed and computed with exact fractions and never reaches `eval`,
so `**`, `//` and decimal points earn nothing.
"""

import operator
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

OPEN, CLOSE = "<answer>", "</answer>"
SYMBOLS = str.maketrans("×÷−", "*/-")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MAX_NESTING = 50


@dataclass(frozen=True)
class Score:
    reward: float
    correct: bool
    formatted: bool


def grade_countdown(reply: str, row: dict[str, Any], format_reward: float = 0.1) -> Score:
    """Grade the last answer in `reply` against the row's `nums` and `target`."""
    answer = last_answer(reply)
    if answer is None:
        return Score(reward=0.0, correct=False, formatted=False)
    correct = solves(answer, row["nums"], row["target"])
    return Score(reward=1.0 if correct else format_reward, correct=correct, formatted=True)


def last_answer(reply: str) -> str | None:
    """The text in the last complete pair of answer tags."""
    before_close, _, _ = reply.rpartition(CLOSE)
    _, opened, answer = before_close.rpartition(OPEN)
    return answer.partition(CLOSE)[0] if opened else None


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
