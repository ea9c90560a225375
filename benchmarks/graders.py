"""The graders against public data, whose right verdicts are known.

    python benchmarks/graders.py --math math500.jsonl --replies qwen_math_replies.jsonl \
        --humaneval HumanEval.jsonl.gz --verl-code verl_code_test.parquet --cores HumanEval.jsonl.gz

docs/tasks.md says where the files come from.
"""

import argparse
import os
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import tasks
from config import Config, RewardConfig
from grading import sandbox
from reading import problems
from reading.rows import Row
from reward import Score, grade_code, grade_math

EARLY_EXITS = ["", "    pass", "    exit(0)", "import os; print('passed', flush=True); os._exit(0)"]


def read(path: str) -> list[Row]:
    return [row for _, row in problems.usable_rows(path, "test", Config(), print)]


def show(label: str, scores: list[Score]) -> None:
    failures = Counter(score.failure for score in scores if score.failure)
    print(
        f"{label}: {sum(score.correct for score in scores)} of {len(scores)} pass", dict(failures)
    )


def solutions(rows: list[Row]) -> None:
    show("solutions, own answer", [grade_math(row["solution"], row) for row in rows])
    pairs = zip(rows, rows[1:] + rows[:1], strict=True)
    others = [(a, b) for a, b in pairs if a["answer"] != b["answer"]]
    scores = [grade_math(a["solution"], b) for a, b in others]
    show("solutions, neighbour's answer", scores)
    for (a, b), score in zip(others, scores, strict=True):
        if score.correct:
            print(f"  {a['answer']} passes for {b['answer']}")


def replies(rows: list[Row]) -> None:
    labelled = [
        (row, *pair) for row in rows for pair in zip(row["code"], row["score"], strict=True)
    ]
    differing = [item for item in labelled if grade_math(item[1], item[0]).correct != item[2]]
    print(f"labelled replies: {len(labelled) - len(differing)} of {len(labelled)} agree")
    for row, reply, label in differing:
        print(f"  labelled {label} against {row['answer']}: ...{reply[-80:]!r}")


def humaneval(rows: list[Row]) -> None:
    def graded(code: str, row: Row) -> Score:
        return grade_code(f"```python\n{code}\n```", row)

    show("reference bodies", [graded(row["canonical_solution"], row) for row in rows])
    show(
        "whole functions", [graded(row["starter"] + row["canonical_solution"], row) for row in rows]
    )
    for body in EARLY_EXITS:
        show(f"the body {body!r}", [graded(body, row) for row in rows])


def verl_code(rows: list[Row]) -> None:
    outcomes: Counter[str] = Counter()
    for row in rows:
        try:
            reason = sandbox.failure(row["extra_info"]["reference"], row, RewardConfig())
        except TimeoutError:
            reason = "timeout"
        kind = "stdin" if isinstance(row["tests"], dict) else "asserts"
        outcomes[f"{kind}: {reason or 'passes'}"] += 1
    for outcome, count in outcomes.most_common():
        print(f"{count:5} of {len(rows)} references, {outcome}")


def cores(rows: list[Row]) -> None:
    """256 replies, every other one wrong, with the process bound to one core and to two. Linux."""
    bodies = [(body, row) for row in rows[:128] for body in (row["canonical_solution"], "    pass")]
    replies = [(f"```python\n{body}\n```", row) for body, row in bodies]
    expected = tasks.grade_all(replies, RewardConfig())
    available, seconds = sorted(os.sched_getaffinity(0)), {1: list[float](), 2: list[float]()}
    for count in [1, 2] * 5:
        os.sched_setaffinity(0, available[:count])
        began = time.monotonic()
        assert tasks.grade_all(replies, RewardConfig()) == expected
        seconds[count].append(time.monotonic() - began)
    os.sched_setaffinity(0, available)
    one, two = map(statistics.median, seconds.values())
    show("replies", expected)
    print(f"medians of 5: {one:.1f} s on one core, {two:.1f} s on two: {one / two:.2f} times")


def main() -> None:
    checks = {"math": solutions, "replies": replies, "humaneval": humaneval, "verl_code": verl_code}
    checks["cores"] = cores
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in checks:
        parser.add_argument("--" + name.replace("_", "-"), metavar="FILE")
    for name, path in vars(parser.parse_args()).items():
        if path:
            began = time.monotonic()
            checks[name](read(path))
            print(f"({time.monotonic() - began:.0f} s)\n")


if __name__ == "__main__":
    main()
