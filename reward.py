"""The graders: a reply's text and its row in, a Score out. Imports no torch.

The countdown rewards are TinyZero's: 0 without an answer, 0.1 for a wrong one, 1 for a right one.
Unlike TinyZero, the answer is parsed and computed with exact fractions and never reaches `eval`,
so `**`, `//` and decimal points earn nothing. docs/tasks.md and docs/rewards.md have the rules.
"""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from config import RewardConfig, derive_seed
from grading import forms, notation, sandbox
from grading.conventions import Context, Replies
from reading.rows import Row
from support import answers, worker
from support.worker import Worker, WorkerError

SYMBOLS = str.maketrans("×÷−", "*/-")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MAX_NESTING = 50
MATH_WORKER = Path(__file__).parent / "grading/math_worker.py"
TIMED_OUT: set[int] = set()  # hashes of programs with their tests: a group's replies often agree


@dataclass(frozen=True)
class Score:
    reward: float
    correct: bool
    formatted: bool
    failure: Literal["timeout", "error"] | None = None  # the grader reached no verdict
    terms: dict[str, float] = field(default_factory=dict, compare=False, repr=False)  # to log
    applies: bool = field(default=True, repr=False)  # False: it gets no advantage


NO_ANSWER = Score(reward=0.0, correct=False, formatted=False)
DOES_NOT_APPLY = replace(NO_ANSWER, applies=False)
Grader = Callable[..., Any]  # a user's: of (reply, row), or as TRL or verl would call it


# --- Built-in graders -----------------------------------------------------------------------------
def verdict(correct: bool, format_reward: float) -> Score:
    return Score(reward=1.0 if correct else format_reward, correct=correct, formatted=True)


def grade_countdown(reply: str, row: Row, format_reward: float = 0.1) -> Score:
    """Grade the last answer in tags against the row's `nums` and `target`."""
    found = answers.all_tags(answers.marked(reply))
    if not found:
        return NO_ANSWER
    return verdict(solves(found[-1].text, row["nums"], row["target"]), format_reward)


def grade_multiply(reply: str, row: Row, format_reward: float = 0.1) -> Score:
    """Only the plain number counts: to math-verify, the question would be its own answer."""
    answer = answers.final_answer(answers.after_thinking(reply), "offered")
    if not answer:
        return NO_ANSWER
    value = answers.exact_value(answer)
    return verdict(
        value is not None and value in map(answers.exact_value, golds(row)), format_reward
    )


def grade_math(
    reply: str,
    row: Row,
    format_reward: float = 0.0,
    timeout: float = RewardConfig.timeout,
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
        return Score(0.0, correct=False, formatted=True, failure="timeout")
    except WorkerError:
        return Score(0.0, correct=False, formatted=True, failure="error")


def grade_code(
    reply: str, row: Row, format_reward: float = 0.0, config: RewardConfig | None = None
) -> Score:
    """Run the last Python block against the row's `tests`: all or nothing."""
    code, config = answers.last_code(answers.after_thinking(reply)), config or RewardConfig()
    if code is None:
        return NO_ANSWER
    attempt = derive_seed(code, row["tests"], row.get("starter"), config)
    try:
        if attempt in TIMED_OUT:
            raise TimeoutError
        passes = sandbox.failure(code, row, config) is None
        if not (passes and sandbox.passes_anything(row, config)):
            return verdict(passes, format_reward)
    except TimeoutError:
        TIMED_OUT.add(attempt)
        return Score(0.0, correct=False, formatted=True, failure="timeout")
    except OSError:
        pass
    return Score(0.0, correct=False, formatted=True, failure="error")


def golds(row: Row) -> list[str]:
    listed = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    texts = ["" if value is None else str(value).strip() for value in listed]
    if not texts or not all(texts):
        raise ValueError("the row's answer is empty, so no reply can be graded against it")
    return texts


def gold(row: Row) -> str:
    return golds(row)[0]


def equivalent(expected: str, answer: str, timeout: float, question: str = "") -> bool:
    """Whether the answer has the gold's value, and does more than hand the question back."""
    if answer == expected or max(len(answer), len(expected)) > answers.MAX_LENGTH:
        return answer == expected
    outcome = notation.compare(expected, answer, question)
    if isinstance(outcome, bool):
        return outcome
    gold, given = outcome

    def has_value(text: str) -> bool:
        verdict = notation.same_number(gold, text, question)
        if verdict is None:
            texts = notation.for_library(gold, text), notation.for_library(text, gold)
            verdict = ask_math_verify(*texts, timeout)
        if verdict is None:
            raise TimeoutError
        return verdict

    if forms.count(gold) == 1 and len(parts := forms.items(given)) > 1:  # as in 1/2 or 0.5
        return all(equivalent(gold, part, timeout, question) for part in dict.fromkeys(parts))
    if not has_value(given):
        return False
    posed, result = notation.tidy_question(question), forms.result(given, gold)
    if forms.is_undone(result, gold, posed) or forms.is_given(given, gold, posed):
        return False
    if forms.lists_differ(result, gold, posed):
        return False
    with suppress(TimeoutError, WorkerError):  # the question's fault, and not the reply's
        return not any(map(has_value, forms.rivals(result, gold, posed)))
    return True


@lru_cache(maxsize=4096)  # a group's replies often agree, in their timeouts too
def ask_math_verify(expected: str, answer: str, timeout: float) -> bool | None:
    with suppress(TimeoutError):
        return math_worker().ask([expected, answer], timeout)
    return None


def math_worker() -> Worker:
    return worker.own(MATH_WORKER)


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
    """The task's grader or the user's function; or with `weights`, all of reward.terms."""

    terms: dict[str, Term]
    weights: list[float] | None

    def grade(self, replies: Replies, context: Context) -> list[Score]:
        by_term = {name: term(replies, context) for name, term in self.terms.items()}
        if self.weights is None:
            return [named(score, name) for name, scores in by_term.items() for score in scores]
        by_reply = zip(*by_term.values(), strict=True)
        return [combine(dict(zip(by_term, own, strict=True)), self.weights) for own in by_reply]


def combine(scores: dict[str, Score], weights: Sequence[float]) -> Score:
    """One reply's terms, by name. The first that applies gives the verdict, and no bonus does."""
    terms = {name: score.reward for name, score in scores.items() if score.applies}
    total = sum(w * score.reward for w, score in zip(weights, scores.values(), strict=True))
    extras = {k: v for name, score in scores.items() for k, v in named(score, name).terms.items()}
    failure = next((score.failure for score in scores.values() if score.failure), None)
    first = next((score for score in scores.values() if score.applies), DOES_NOT_APPLY)
    return Score(total, first.correct, first.formatted, failure, terms | extras, bool(terms))


def named(score: Score, name: str) -> Score:
    """With the figures that a grader gave beside its reward under that grader's name."""
    terms = {f"{name}/{key}": value for key, value in score.terms.items()}
    return replace(score, terms=terms) if terms else score


def term_names(specs: Sequence[str]) -> list[str]:
    """The functions' names; with their places in the list, where two are alike."""
    names = [spec.rpartition(":")[2] for spec in specs]
    return [f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
