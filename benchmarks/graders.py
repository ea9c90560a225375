"""The graders against public data, whose right verdicts are known.

    python benchmarks/graders.py --math math500.jsonl --replies qwen_math_replies.jsonl \
        --humaneval HumanEval.jsonl.gz --verl-code verl_code_test.parquet --cores HumanEval.jsonl.gz
    python benchmarks/graders.py --tricks math500.jsonl gsm8k_test.jsonl HumanEval.jsonl.gz
    python benchmarks/graders.py --speed math500.jsonl HumanEval.jsonl.gz --fuzz math500.jsonl

docs/tasks.md says where the files come from.
"""

import argparse
import os
import random
import re
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import tricks

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import tasks
from config import Config, RewardConfig
from grading import sandbox
from reading import problems
from reading.rows import Row
from reward import Score, grade_code, grade_countdown, grade_math
from support import answers

EARLY_EXITS = ["", "    pass", "    exit(0)", "import os; print('passed', flush=True); os._exit(0)"]
FUZZ_SECONDS = 180
PIECES = [*"{}()[]$\\#*^_/.,;:=<>!|'-+ \n019exA%√²°", "\\boxed{", "<answer>", "</answer>", "####"]
PIECES += ["Answer:", "<think>", "</think>", "\\text{", "\\frac{", "\\sqrt", " or ", " cm", "```"]
PIECES += ["\\boxed{1}", "x = ", "word ", "\\times ", "10^", " base ", "(B)", "\ud800", "٣"]


def read(path: str) -> list[Row]:
    return [row for _, row in problems.usable_rows(path, "test", Config(), print)]


def show(label: str, scores: list[Score]) -> None:
    failures = Counter(score.failure for score in scores if score.failure)
    print(f"{label}: {sum(bool(s.correct) for s in scores)} of {len(scores)} pass", dict(failures))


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


def cheap_tricks(rows: list[Row]) -> None:
    rng, generate = random.Random(0), {"math": tricks.for_math, "code": tricks.for_code}
    tried = [(*trick, row) for row in rows for trick in generate[row["task"]](row, rng)]
    scores = tasks.grade_all([(reply, row) for _, reply, row in tried], RewardConfig())
    paid = [trick for trick, score in zip(tried, scores, strict=True) if score.correct]
    for kind, count in Counter(kind for kind, *_ in tried).items():
        own = [(reply, row) for name, reply, row in paid if name == kind]
        print(f"{len(own):5} of {count:5} paid: {kind}")
        for reply, row in own[:3]:
            print(f"        {reply[-60:]!r} for {row.get('answer')}: {row['question'][-150:]!r}")
    print(f"{len(paid):5} of {len(tried):5} paid in all: {len(paid) / len(tried):.2%}")


def speed(rows: list[Row]) -> None:
    """On one thread, each reply once: the file's own replies or solutions, or else its golds."""
    given = []
    for row in rows:
        if row["task"] == "code":
            code = row.get("canonical_solution") or row["extra_info"]["reference"]
            given.append((f"```python\n{code}\n```", row))
        else:
            texts = row.get("code") or [row.get("solution") or f"\\boxed{{{row['answer']}}}"]
            given += [(text, row) for text in texts]
    tasks.check_graders({row["task"] for row in rows}, RewardConfig())  # start-up is not timed
    began = time.monotonic()
    scores = [tasks.grade(*pair, RewardConfig()) for pair in given]
    print(f"{len(given) / (time.monotonic() - began):,.1f} replies a second")
    show("replies", scores)


def fuzz(rows: list[Row]) -> None:
    """Noise as replies, golds and questions. An exception ends it. Then long repeats of noise."""
    rng, began, count, worst = random.Random(0), time.monotonic(), 0, (0.0, 0.0, "")

    def noise(most: int) -> str:
        return "".join(rng.choices(PIECES, k=rng.randint(1, most)))

    def seconds(reply: str, row: Row) -> float:
        began = time.process_time()  # without the wait for math-verify, which has a deadline
        grade_math(reply, row, timeout=1)
        grade_countdown(reply, {"nums": [1, 9], "target": 10})
        answers.last_code(reply)
        return time.process_time() - began

    while time.monotonic() - began < FUZZ_SECONDS:
        row, count = rng.choice(rows), count + 1
        parts = re.findall(r"\\\w+|.", row["answer"])
        parts.insert(rng.randint(0, len(parts)), noise(2))
        seconds(tricks.boxed(rng.choice([noise(12), "".join(parts)])), row)
        seconds(tricks.boxed("1 + 1"), {"answer": noise(6) + "2", "question": noise(40)})
        if count % 10 == 0:
            start, piece = noise(2), noise(4)
            seconds(tricks.boxed(piece * (990 // len(piece))), row)
            short, long = (seconds(start + piece * (n // len(piece)), row) for n in (10**4, 10**5))
            worst = max(worst, (long, short, start + piece))
    print(f"{count:,} rounds without an exception")
    print("slowest: {:.3f} s for 100,000 characters, {:.3f} s for 10,000, of {!r}".format(*worst))


def main() -> None:
    checks = {"math": solutions, "replies": replies, "humaneval": humaneval, "verl_code": verl_code}
    checks |= {"cores": cores, "tricks": cheap_tricks, "speed": speed, "fuzz": fuzz}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in checks:
        parser.add_argument("--" + name.replace("_", "-"), metavar="FILE", nargs="+", default=[])
    for name, paths in vars(parser.parse_args()).items():
        for path in paths:
            began = time.monotonic()
            checks[name](read(path))
            print(f"({time.monotonic() - began:.0f} s)\n")


if __name__ == "__main__":
    main()
