"""Graders, built in and the user's: a reply's text and its row in, a Score out. Imports no torch.

The countdown rewards are TinyZero's: 0 without an answer, 0.1 for a wrong one, 1 for a right one.
Unlike TinyZero, the answer is parsed and computed with exact fractions and never reaches `eval`,
so `**`, `//` and decimal points earn nothing. docs/tasks.md and docs/rewards.md have the rules.

Run as a script, this file is a worker for a user's slow grader.
"""

import inspect
import math
import operator
import pickle
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

from config import IN_MEMORY, PASSED, RewardConfig, UserError, derive_seed, require
from grading import conventions, notation, sandbox
from grading.conventions import Context, Replies
from reading.rows import Row
from support import answers, imports, worker
from support.worker import Worker, WorkerError

SYMBOLS = str.maketrans("×÷−", "*/-")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MAX_NESTING = 50
MATH_WORKER = Path(__file__).parent / "grading/math_worker.py"
NO_DEADLINE = 10**6  # seconds
MAX_STATE = 10**6  # characters of a grader's global data, which a worker hashes after each call
TIMED_OUT: set[int] = set()  # hashes of programs with their tests: a group's replies often agree
STAYS_HERE: set[str] = set()  # users' graders that workers cannot run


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
GradeOne = Callable[[tuple[str, Row]], Score]


# --- Built-in graders -----------------------------------------------------------------------------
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
    answer = answers.final_answer(answers.after_thinking(reply))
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
    expected, answer = golds(row), answers.final_answer(answers.after_thinking(reply))
    if not answer:
        return NO_ANSWER
    question = str(row.get("question") or "")
    try:
        is_right = any(equivalent(gold, answer, timeout, question) for gold in expected)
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
    if answer == expected or max(len(answer), len(expected)) > answers.MAX_LENGTH:
        return answer == expected
    outcome = notation.compare(expected, answer, question)
    settled = outcome if isinstance(outcome, bool) else ask_math_verify(*outcome, timeout)
    if settled is None:
        raise TimeoutError
    return settled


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


# --- Users' graders: ours, TRL's and verl's -------------------------------------------------------
def grade_with(
    spec: str,
    replies: Replies,
    context: Context | None,
    config: RewardConfig,
    here: GradeOne | None = None,
) -> list[Score]:
    function = load_function(spec)
    convention = conventions.convention_of(function)
    if context and convention != "ours":
        replies = conventions.without_special_tokens(replies, context)
    if takes_one_reply(spec) or not replies:
        threads = config.workers or worker.cores()
        return grade_each(spec, replies, threads, here or (lambda pair: grade_by_user(*pair, spec)))
    with blamed(spec, replies):
        results, logged = conventions.call_on_all(function, replies, context, config.completions)
    scores = as_scores(spec, results, replies, may_skip=convention == "trl")
    return [replace(score, terms=score.terms | logged) for score in scores]


def grade_by_user(reply: str, row: Row, spec: str) -> Score:
    function = load_function(spec)
    with blamed(spec, [(reply, row)]):
        result = conventions.awaited(conventions.call_on_one(function, reply, row))
    return as_score(spec, result, reply, row)


def takes_one_reply(spec: str) -> bool:
    function = load_function(spec)
    is_async = inspect.iscoroutinefunction(function)
    return conventions.convention_of(function) in ("ours", "verl") and not is_async


def wants_context(config: RewardConfig) -> bool:
    return any(conventions.convention_of(load_function(f)) != "ours" for f in config.functions)


def as_scores(spec: str, results: Any, replies: Replies, may_skip: bool = False) -> list[Score]:
    """`may_skip`: None and NaN say that the function does not apply to a reply."""
    results = results.tolist() if hasattr(results, "tolist") else results
    if not isinstance(results, list | tuple) or len(results) != len(replies):
        raise failure(spec, f"returned {results!r:.200}, not {len(replies)} rewards,", replies)
    return [
        DOES_NOT_APPLY if may_skip and (r is None or r != r) else as_score(spec, r, *pair)
        for r, pair in zip(results, replies, strict=True)
    ]


def as_score(spec: str, result: Any, reply: str, row: Row) -> Score:
    """A plain number is the reward, and counts as correct from 1 up. So is a dict's `score`."""
    extras = dict(result) if isinstance(result, Mapping) else {}
    with suppress(AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        # Not isinstance: an installed flatzero can be imported under two names.
        if math.isfinite(value := extras.pop("score", getattr(result, "reward", result))):
            if hasattr(result, "reward"):
                verdict = bool(result.correct), bool(result.formatted), result.failure
                return Score(float(value), *verdict)
            numbers = {str(k): float(v) for k, v in extras.items() if is_number(v)}
            return Score(float(value), bool(numbers.get("acc", value) >= 1), True, terms=numbers)
    problem = (
        f"returned {result!r:.200}, not a finite number, a bool, a Score or a dict with a score,"
    )
    raise failure(spec, problem, [(reply, row)])


def is_number(value: Any) -> bool:
    return hasattr(value, "real") and not getattr(value, "shape", ())


@contextmanager
def blamed(spec: str, replies: Replies) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        inner = getattr(load_function(spec), "func", load_function(spec))
        file = getattr(getattr(inner, "__code__", None), "co_filename", spec.rpartition(":")[0])
        raise failure(spec, describe(error, Path(file)), replies) from None


def failure(spec: str, problem: str, replies: Replies) -> UserError:
    (reply, row), among = replies[0], "" if len(replies) == 1 else "a batch that begins with "
    return UserError(
        f"reward.function {spec} {problem} on {among}the row {row!r:.1000} and the reply "
        f"{reply!r:.2000}"
    )


def combine(scores: dict[str, Score], weights: Sequence[float]) -> Score:
    """One reply's terms, by name. The first gives the verdict, so no bonus lifts the accuracy."""
    terms = {name: score.reward for name, score in scores.items() if score.applies}
    total = sum(w * score.reward for w, score in zip(weights, scores.values(), strict=True))
    extras = {k: v for name, score in scores.items() for k, v in named(score, name).terms.items()}
    failure = next((score.failure for score in scores.values() if score.failure), None)
    first = next(iter(scores.values()))
    return Score(total, first.correct, first.formatted, failure, terms | extras, bool(terms))


def named(score: Score, name: str) -> Score:
    """With the figures that a grader gave beside its reward under that grader's name."""
    terms = {f"{name}/{key}": value for key, value in score.terms.items()}
    return replace(score, terms=terms) if terms else score


def term_names(specs: Sequence[str]) -> list[str]:
    """The functions' names; with their places in the list, where two are alike."""
    names = [spec.rpartition(":")[2] for spec in specs]
    return [f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


# --- Loading them, here and in workers ------------------------------------------------------------
def grade_each(spec: str, replies: Replies, threads: int, here: GradeOne) -> list[Score]:
    """In this process while that is quick. Then in workers, if they give what it gives here."""

    def there(pair: tuple[str, Row]) -> Score | None:
        if spec not in STAYS_HERE:
            with suppress(WorkerError, pickle.PicklingError, AttributeError, TypeError):
                request = [pickle.dumps((*pair, spec)).hex()]
                score, its_state = worker.own(Path(__file__)).ask(request, NO_DEADLINE)
                if its_state == state:
                    return Score(*score)
        STAYS_HERE.add(spec)  # where the same call works, or else explains itself
        return None

    scores = worker.while_quick(here, replies)
    if replies[len(scores) :] and threads > 1 and (state := state_of(spec)) is not None:
        twin, *rest = worker.side_by_side(there, replies[len(scores) - 1 :], threads)
        if twin == scores[-1] and spec not in STAYS_HERE:
            return scores + list(filter(None, rest))
        STAYS_HERE.add(spec)
    return scores + [here(pair) for pair in replies[len(scores) :]]


def grade_in_worker(request: str) -> tuple[Any, int | None]:
    reply, row, spec = pickle.loads(bytes.fromhex(request))
    return astuple(grade_by_user(reply, row, spec)), state_of(spec)


def state_of(spec: str) -> int | None:
    """A hash of a grader's files and their global data. None if a worker cannot stand in for it."""
    function = inspect.unwrap(load_function(spec))
    if not inspect.isfunction(function) or function.__closure__ or spec.startswith(IN_MEMORY):
        return None
    folder = load_file(file_of(spec)).__loader__.folder
    modules = [vars(sys.modules[name]) for name in folder.modules if name in sys.modules]
    values = [v for names in modules for key, v in names.items() if not key.startswith("__")]
    homes = [str(getattr(v, "__module__", None) or getattr(v, "__name__", "")) for v in values]
    if any(re.match(r"torch|\w*transformers|vllm", home) for home in homes):
        return None  # each worker would load the model again
    kept = [v for v in values if isinstance(v, int | float | str | list | dict | set | deque)]
    text = repr([sorted(map(repr, v)) if isinstance(v, set) else v for v in kept])
    if len(text) >= MAX_STATE:
        return None
    return derive_seed(re.sub(r" at 0x\w+", "", text), folder.texts)


def file_of(spec: str) -> Path:
    return Path(spec.rpartition(":")[0]).expanduser().resolve()


@cache  # terms from one file share it
def load_file(path: Path) -> Any:
    return imports.import_file(path)


@cache  # for one run: an edit takes effect in the next, and never in the middle of one
def load_function(spec: str, key: str = "reward.function", kind: str = "function") -> Grader:
    file, _, name = spec.rpartition(":")
    if spec.startswith(IN_MEMORY):
        require(spec in PASSED, f"pass the grader {name} to train() again, or set reward.function")
        return PASSED[spec]
    require((path := file_of(spec)).is_file(), f"{key}: there is no file {file}")
    try:
        module = load_file(path)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: {file} {describe(error, path)} on import") from error
    function: Any = getattr(module, name, None)
    require(callable(function), f"{key}: {file} has no {kind} named {name}")
    return function


def forget_graders() -> None:
    load_function.cache_clear()
    load_file.cache_clear()
    STAYS_HERE.clear()
    worker.dismiss(Path(__file__))
    imports.forget_files()


def describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path]
    return f"raised {type(error).__name__}: {error}" + (f" at line {lines[-1]}" if lines else "")


if __name__ == "__main__":
    worker.serve(grade_in_worker)
