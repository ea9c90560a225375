"""Users' reward functions: load them, call them, and read what they return. Imports no torch.

A function that takes one reply runs in the trainer's process, or under reward.workers in so many
worker processes, each of which runs this file as a script.
"""

import inspect
import pickle
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)  # a script has only its own folder

import tasks
from config import (
    ENV_TERM,
    IN_MEMORY,
    MODEL_TERM,
    TASK_TERM,
    Config,
    UserError,
    require,
    term_names,
)
from grading import conventions
from grading.conventions import Context, Replies, Trial
from grading.trial import form_for_trl, form_for_verl
from reading.rows import Row, has_answer, source_of
from reward import DOES_NOT_APPLY, Grader, Graders, Score, Term
from support import answers, imports, worker
from support.console import say

NO_DEADLINE = 10**6  # seconds
MAX_REWARD = 1e9  # well within what fp32 can square and sum, for a deviation or a critic's loss
IN_RANGE = "from -1e9 to 1e9"
FORMS = {
    "auto": "text, or messages where a row's prompt is a list of them",
    "with_prompt": "the prompt before each reply",
}
load_file: Any = cache(imports.import_file)  # terms from one file share it


def load_graders(config: Config, passed: Grader | None, trial: Trial | None = None) -> Graders:
    """`passed` is the grader that `train` was given. The term `model` is only a placeholder."""
    reward = config.reward

    def by_task(replies: Replies, context: Context) -> list[Score]:
        return tasks.grade_all(with_answers(replies, context), reward)

    def absent(replies: Replies, context: Context) -> list[Score]:
        return [DOES_NOT_APPLY] * len(replies)

    def by_env(replies: Replies, context: Context) -> list[Score]:
        return list(context.paid) or absent(replies, context)

    own = {TASK_TERM: by_task, ENV_TERM: by_env, MODEL_TERM: absent}
    terms: dict[str, Term] = {}
    for name, spec in zip(term_names(config.terms), config.terms, strict=True):
        if spec in own:
            terms[name] = own[spec]
            continue
        function = passed if spec.startswith(IN_MEMORY) else load_function(spec)
        if function is None:
            missing = spec.rpartition(":")[2]
            raise UserError(f"pass the grader {missing} to train() again, or set reward.function")
        form = settled_form(spec, function, config, trial.for_term(name, reward) if trial else None)
        workers, is_alone = reward.workers or 1, len(config.terms) == 1
        terms[name] = partial(grade_with, spec, function, form, workers=workers, is_alone=is_alone)
    return Graders(config, terms)


def settled_form(spec: str, function: Grader, config: Config, trial: Trial | None) -> str:
    """In which it gets its replies for the whole run."""
    convention = conventions.convention_of(function)
    columns = {name for _, row in trial.replies for name in row} if trial else None
    if not conventions.is_callable(function, columns, has_env=bool(config.rollout.env)):
        raise UserError(
            f"reward.function {spec} takes {', '.join(conventions.parameters_of(function))}, and "
            "so is neither a function of (reply, row) nor one of TRL's (with this file's columns, "
            "and `environments` only with rollout.env), verl's or EasyR1's. See docs/rewards.md"
        )
    if convention == "ours":
        return "text"
    own = ("text", "messages" if convention == "trl" else "with_prompt")
    if config.reward.completions in own or trial is None:
        return config.reward.completions

    def paid(replies: Replies, context: Context, form: str) -> list[float] | None:
        with suppress(UserError):  # a made-up reply is no reason to stop a run
            return [score.reward for score in grade_with(spec, function, form, replies, context)]
        return None

    if convention == "trl":
        form, warning = form_for_trl(function, paid, trial, has_env=bool(config.rollout.env))
    else:
        form, warning = form_for_verl(paid, trial)
    say(f"           {spec} gets {FORMS.get(form, form)} (reward.completions)")
    if warning:
        say(f"warning: {spec} {warning}")
    return form


def with_answers(replies: Replies, context: Context) -> Replies:
    """So that the built-in graders read no thought, even when a user's function calls them."""
    pairs = zip(replies, context.answers, strict=True)
    return [(answers.turn(reply, answer), row) for (reply, row), answer in pairs]


def grade_with(
    spec: str,
    function: Grader,
    form: str,
    replies: Replies,
    context: Context,
    workers: int = 1,
    is_alone: bool = False,
) -> list[Score]:
    """None leaves a source to the other terms. Any other None is taken for a forgotten `return`."""
    scores = scores_from(spec, function, form, replies, context, workers)
    if conventions.convention_of(function) == "trl":  # where it has long meant "leave this out"
        return scores
    kinds = [(source_of(row), has_answer(row)) for _, row in replies]
    graded = {kind for kind, score in zip(kinds, scores, strict=True) if score.applies}
    for pair, kind, score in zip(replies, kinds, scores, strict=True):
        if not score.applies and (is_alone or kind in graded):
            why = "no other term is left" if is_alone else "it grades other replies of that source"
            raise failure(spec, f"returned None, though {why},", [pair])
    return scores


def scores_from(
    spec: str, function: Grader, form: str, replies: Replies, context: Context, workers: int
) -> list[Score]:
    convention = conventions.convention_of(function)
    if convention == "ours":
        replies = with_answers(replies, context)
    else:
        replies = conventions.as_others_give(replies, context, form, convention == "trl")
    takes_one = convention in ("ours", "verl") and not inspect.iscoroutinefunction(function)
    if takes_one and workers > 1 and not spec.startswith(IN_MEMORY):
        return worker.side_by_side(partial(ask_worker, spec), replies, workers)
    if takes_one or not replies:
        return [grade_one(spec, function, reply, row) for reply, row in replies]
    with blamed(spec, function, replies):
        results, logged = conventions.call_on_all(function, replies, context, form)
    results = results.tolist() if hasattr(results, "tolist") else results
    if not isinstance(results, list | tuple) or len(results) != len(replies):
        raise failure(spec, f"returned {results!r:.200}, not {len(replies)} rewards,", replies)
    scores = []
    for result, pair in zip(results, replies, strict=True):
        is_skipped = result is None or (convention == "trl" and is_nan(result))
        score = DOES_NOT_APPLY if is_skipped else as_score(spec, result, *pair)
        scores.append(replace(score, terms=score.terms | logged))
    return scores


def grade_one(spec: str, function: Grader, reply: str, row: Row) -> Score:
    with blamed(spec, function, [(reply, row)]):
        result = conventions.awaited(conventions.call_on_one(function, reply, row))
    return DOES_NOT_APPLY if result is None else as_score(spec, result, reply, row)


# --- Results --------------------------------------------------------------------------------------
def as_score(spec: str, result: Any, reply: str, row: Row) -> Score:
    """A plain number is the reward, and so is a dict's `score`."""
    extras = dict(result) if isinstance(result, Mapping) else {}
    if "overall" in extras and "score" not in extras:  # EasyR1's names
        extras["score"] = extras.pop("overall")
        extras |= {"acc": extras.pop("accuracy")} if "accuracy" in extras else {}
    with suppress(AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        value = extras.pop("score", getattr(result, "reward", result))
        if abs(value) <= MAX_REWARD:
            # Not isinstance: an installed flatzero can be imported under two names.
            if not hasattr(result, "reward"):
                return rated(value, extras, row)
            right, form = (x if x is None else bool(x) for x in (result.correct, result.formatted))
            return Score(float(value), right, form, result.failure)
    forms = f"a finite number {IN_RANGE}, a bool, a Score or a dict with a score"
    raise failure(spec, f"returned {result!r:.200}, not {forms},", [(reply, row)])


def rated(value: Any, extras: dict[Any, Any], row: Row) -> Score:
    """Where the row has no answer, a plain number may be a judge's, which gives no verdict."""
    reward, numbers = float(value), {str(k): float(v) for k, v in extras.items() if is_number(v)}
    score = Score(reward, correct=numbers.get("acc", reward) >= 1, formatted=None, terms=numbers)
    if "acc" in numbers or type(value).__name__ == "bool":  # NumPy's too
        return score
    is_guess = not has_answer(row)
    if extras.get("acc", 0) is None or (is_guess and reward not in (0, 1)):
        return replace(score, correct=None)
    return replace(score, is_guess=is_guess)


def is_nan(value: Any) -> bool:
    with suppress(ValueError, RuntimeError):  # an array or a tensor of several, which is no reward
        return bool(value != value)
    return False


def is_number(value: Any) -> bool:
    return hasattr(value, "real") and not getattr(value, "shape", ())


@contextmanager
def blamed(spec: str, function: Grader, replies: Replies) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        inner = getattr(function, "func", function)  # of a partial
        file = getattr(getattr(inner, "__code__", None), "co_filename", spec.rpartition(":")[0])
        raise failure(spec, describe(error, Path(file)), replies) from None


def failure(spec: str, problem: str, replies: Replies) -> UserError:
    (reply, row), among = replies[0], "" if len(replies) == 1 else "a batch that begins with "
    return UserError(
        f"reward.function {spec} {problem} on {among}the row {row!r:.1000} and the reply "
        f"{reply!r:.2000}"
    )


def describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path]
    place = f" at line {lines[-1]}" if lines else ""
    return f"raised {type(error).__name__}: {error!s:.1000}{place}"


# --- Workers --------------------------------------------------------------------------------------
def ask_worker(spec: str, pair: tuple[str, Row]) -> Score:
    request = pickle.dumps((spec, *pair)).hex()  # a row need not be JSON
    try:
        fields, problem, code = worker.own(Path(__file__)).ask([request], NO_DEADLINE)
    except worker.WorkerError as error:
        advice = "Without reward.workers it runs in the trainer's process"
        raise UserError(f"reward.function {spec} fails in a worker: {error}. {advice}") from None
    require(problem is None, problem)
    ours = code_of(spec)
    require(
        all(ours.get(path, theirs) == theirs for path, theirs in code.items()),
        f"reward.function {spec}: its code was edited after the run began, and a worker has read "
        "the edit. Start the run again, and it goes on from its newest checkpoint",
    )
    return Score(**fields)


def grade_in_worker(request: str) -> tuple[Any, str | None, dict[str, str]]:
    spec, reply, row = pickle.loads(bytes.fromhex(request))
    try:
        return vars(grade_one(spec, load_function(spec), reply, row)), None, code_of(spec)
    except UserError as error:
        return None, str(error), {}


def code_of(spec: str) -> dict[str, str]:
    """Hashes of the function's file, and of the siblings that this process has read for it."""
    return load_file(file_of(spec)).__loader__.folder.hashes


# --- Loading --------------------------------------------------------------------------------------
def file_of(spec: str) -> Path:
    return Path(spec.rpartition(":")[0]).expanduser().resolve()


@cache  # for one run: an edit takes effect in the next, and never in the middle of one
def load_function(spec: str, key: str = "reward.function", kind: str = "function") -> Grader:
    file, _, name = spec.rpartition(":")
    path = file_of(spec)
    require(path.is_file(), f"{key}: there is no file {file}")
    try:
        module = load_file(path)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: {file} {describe(error, path)} on import") from error
    function: Any = getattr(module, name, None)
    require(callable(function), f"{key}: {file} has no {kind} named {name}")
    return function


def forget_files() -> None:
    load_function.cache_clear()
    load_file.cache_clear()
    worker.dismiss(Path(__file__))
    imports.forget_files()


if __name__ == "__main__":
    worker.serve(grade_in_worker)
