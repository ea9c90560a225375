"""Give each reply to its row's grader or to the user's, and try the graders out at start-up."""

import contextlib
import copy
import importlib.util
import math
import os
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import reward
import sandbox
from config import RewardConfig, UserError, require
from reward import Score
from rows import Row

KNOWN: dict[str, tuple[Row, str, str]] = {  # a row, a right reply and a wrong one
    "countdown": ({"nums": [2, 3], "target": 6}, "<answer>2 * 3</answer>", "<answer>6</answer>"),
    "multiply": ({"answer": "6"}, "<answer>6</answer>", "<answer>2 * 3</answer>"),
    "math": ({"answer": r"\frac{1}{3^{61}}"}, r"\boxed{3^{-61}}", r"\boxed{\frac{1}{3^{60}}}"),
    "code": ({"tests": "assert x == 1"}, "```python\nx = 1\n```", "```python\nexit()\n```"),
}


def grade(reply: str, row: Row, config: RewardConfig) -> Score:
    if config.function:
        return grade_by_user(reply, row, config.function)
    options = {} if config.format is None else {"format_reward": config.format}
    if row["task"] == "countdown":
        return reward.grade_countdown(reply, row, **options)
    if row["task"] == "multiply":
        return reward.grade_multiply(reply, row, **options)
    if row["task"] == "math":
        return reward.grade_math(reply, row, timeout=config.timeout, **options)
    return reward.grade_code(reply, row, config=config, **options)


def grade_all(replies: Sequence[tuple[str, Row]], config: RewardConfig) -> list[Score]:
    if config.function or all(row["task"] != "code" for _, row in replies):
        return [grade(reply, row, config) for reply, row in replies]
    # No more programs at once than this rank has cores, or waiting would count as a timeout.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with ThreadPoolExecutor(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))) as pool:
        return list(pool.map(lambda item: grade(item[0], item[1], config), replies))


def check(tasks: Collection[str], config: RewardConfig) -> None:
    """A grader that is broken would call every reply wrong, and the run would look merely hard."""
    if config.function:
        load_function(config.function)
        return
    require("custom" not in tasks, "rows whose task is custom need a reward.function")
    if "code" in tasks:
        sandbox.check(config)
    for task in sorted(tasks):
        row, *replies = KNOWN[task]
        right, wrong = (grade(reply, row | {"task": task}, config) for reply in replies)
        hint = "; does `python math_worker.py` start?" if task == "math" else ""
        require(
            right.correct and not wrong.correct and not wrong.failure,
            f"the {task} grader is broken: a right reply got {right}, a wrong one {wrong}{hint}",
        )


@cache
def load_function(spec: str) -> Callable[[str, Row], Any]:
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"reward.function: there is no file {file}")
    # Not under its own name: it may well be called reward.py.
    found: Any = importlib.util.spec_from_file_location(f"user_grader_{path.stem}", path)
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    sys.path.append(str(path.parent))  # for the modules beside it
    try:
        found.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"reward.function: {file} {describe(error, path)} on import") from error
    function: Any = getattr(module, name, None)
    require(callable(function), f"reward.function: {file} has no function named {name}")
    return function


def describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path]
    return f"raised {type(error).__name__}: {error}" + (f" at line {lines[-1]}" if lines else "")


def grade_by_user(reply: str, row: Row, spec: str) -> Score:
    """A plain number is the reward, and counts as correct from 1 up."""
    function = load_function(spec)
    try:
        result = function(reply, copy.deepcopy(row))  # a group shares its row
    except (Exception, SystemExit) as error:
        problem = describe(error, Path(spec.rpartition(":")[0]).expanduser().resolve())
    else:
        with contextlib.suppress(
            AttributeError, TypeError, ValueError, RuntimeError, OverflowError
        ):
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
