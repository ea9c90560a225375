"""The graders: a reply's text and its row in, a Score out. Imports no torch.

The countdown rewards are TinyZero's: 0 without an answer, 0.1 for a wrong one, 1 for a right one.
Unlike TinyZero, the answer is parsed and computed with exact fractions and never reaches `eval`,
so `**`, `//` and decimal points earn nothing. docs/tasks.md and docs/rewards.md have the rules.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

from config import ENV_TERM, Config, RewardConfig
from grading import notation, sandbox
from grading.conventions import Context, Replies, places_for
from grading.notation import equivalent
from reading.rows import UNGRADED, Row, has_answer
from support import answers
from support.worker import WorkerError

SYMBOLS = str.maketrans("×÷−", "*/-")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MAX_NESTING = 50


@dataclass(frozen=True)
class Score:
    reward: float
    correct: bool | None  # None: the grader says how good a reply is, and not whether it is right
    formatted: bool | None  # None: it asks for no format
    failure: Literal["timeout", "error"] | None = None  # the grader reached no verdict
    terms: dict[str, float] = field(default_factory=dict, compare=False, repr=False)  # to log
    applies: bool = field(default=True, repr=False)  # False: it gets no advantage
    is_guess: bool = field(default=False, compare=False, repr=False)  # a 0 or 1 with no gold


NO_ANSWER = Score(reward=0.0, correct=False, formatted=False)
TIMED_OUT = Score(reward=0.0, correct=False, formatted=True, failure="timeout")
FAILED = Score(reward=0.0, correct=False, formatted=True, failure="error")
DOES_NOT_APPLY = Score(reward=0.0, correct=None, formatted=None, applies=False)
Grader = Callable[..., Any]  # a user's: of (reply, row), or as TRL or verl would call it


def verdict(correct: bool, format_reward: float) -> Score:
    return Score(reward=1.0 if correct else format_reward, correct=correct, formatted=True)


# --- Countdown ------------------------------------------------------------------------------------
def grade_countdown(reply: str, row: Row, format_reward: float = 0.1) -> Score:
    """Grade the last answer in tags against the row's `nums` and `target`."""
    found = answers.all_tags(answers.marked(reply))
    if not found:
        return NO_ANSWER
    return verdict(solves(found[-1].text, row["nums"], row["target"]), format_reward)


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


# --- A run's graders ------------------------------------------------------------------------------
Term = Callable[[Replies, Context], list[Score]]  # a score for each reply, in their order


@dataclass(frozen=True)
class Graders:
    """The terms of a run's reward. By default there is one, `tasks.grade_all`."""

    config: Config
    terms: dict[str, Term]  # by name, in the order of config.terms

    def grade(self, replies: Replies, context: Context) -> list[Score]:
        by_reply: list[dict[str, Score]] = [{} for _ in replies]
        for name, term in self.terms.items():
            places = places_for(name, replies, self.config.reward)
            scores = term([replies[place] for place in places], context.at(places))
            for place, score in zip(places, scores, strict=True):
                if score.applies:
                    by_reply[place][name] = score
        weights = dict(zip(self.terms, self.config.terms.values(), strict=True))
        return [combine(own, weights, row) for own, (_, row) in zip(by_reply, replies, strict=True)]


def combine(scores: dict[str, Score], weights: dict[str, float], row: Row) -> Score:
    """The terms that apply to a reply, by name. The first gives the verdict, and no bonus does."""
    if not scores:
        unscored = Score(0.0, False, None, applies=False, is_guess=not has_answer(row))
        return DOES_NOT_APPLY if row.get("task") == UNGRADED else unscored
    total = sum(weights[name] * score.reward for name, score in scores.items())
    terms = {name: score.reward for name, score in scores.items()}
    for name, score in scores.items():
        prefix = "" if name == ENV_TERM else f"{name}/"  # its figures have its class's name
        terms |= {prefix + key: value for key, value in score.terms.items()}
    failure = next((score.failure for score in scores.values() if score.failure), None)
    first = next(iter(scores.values()))
    return Score(total, first.correct, first.formatted, failure, terms, is_guess=first.is_guess)


# --- The other tasks ------------------------------------------------------------------------------
def grade_multiply(reply: str, row: Row, format_reward: float = 0.1) -> Score:
    """Only the plain number counts: to math-verify, the question would be its own answer."""
    answer = answers.final_answer(answers.after_thinking(reply), "offered")
    if not answer:
        return NO_ANSWER
    value = answers.exact_value(answer)
    is_right = value is not None and value in map(answers.exact_value, golds(row))
    return verdict(is_right, format_reward)


def grade_math(
    reply: str, row: Row, format_reward: float = 0.0, timeout: float = RewardConfig.timeout
) -> Score:
    """Grade the last marked answer against the row's `answer`, or any of a list of them."""
    expected, said = golds(row), answers.after_thinking(reply)
    if not (answer := answers.final_answer(said, "offered")):
        return NO_ANSWER
    question = str(row.get("question") or "")

    def answers_to(gold: str) -> bool:
        is_part = notation.count(answer) < notation.count(gold)  # each may have a box of its own
        whole = answers.final_answer(said, "all") if is_part else None
        return any(equivalent(gold, text, timeout, question) for text in (answer, whole) if text)

    try:
        is_right = answer in expected or any(map(answers_to, expected))
        if choice := row.get("right_choice"):
            is_right |= notation.plain(answer) == notation.plain(str(choice))
        return verdict(is_right, format_reward)
    except TimeoutError:
        return TIMED_OUT
    except WorkerError:
        return FAILED


def grade_code(
    reply: str, row: Row, format_reward: float = 0.0, config: RewardConfig | None = None
) -> Score:
    """Run the last Python block against the row's `tests`: all or nothing."""
    code, config = answers.last_code(answers.after_thinking(reply)), config or RewardConfig()
    if code is None:
        return NO_ANSWER
    try:
        passes = sandbox.passes(code, row, config)
        if passes and sandbox.passes_anything(row, config):
            return FAILED
    except OSError:
        return FAILED
    return TIMED_OUT if passes is None else verdict(passes, format_reward)


def golds(row: Row) -> list[str]:
    listed = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    texts = ["" if value is None else str(value).strip() for value in listed]
    if not texts or not all(texts):
        raise ValueError("the row's answer is empty, so no reply can be graded against it")
    return texts
