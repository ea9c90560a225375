"""The start-up check of what replies earn that solve nothing. RL finds whatever is paid."""

import json
import os
import re
import select
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, mode
from typing import Any

import data
import distributed
from config import ENV_TERM, MODEL_TERM, TASK_TERM, Config, require
from grading import conventions, forms, notation, roles, sandbox
from harness import preflight, records
from reading.chat import Chat
from reading.rows import Row, source_of
from reward import Graders, Term
from support import answers, worker
from support.console import say
from tasks import UNGRADED, task_named

FEWEST_ROWS, NEARLY_ALL = 8, 0.9  # below either, rows may share their answer by chance
SECONDS = 10  # for a user's grader
USUAL_MARKS = "\\boxed{\0}\n<answer>\0</answer>\n#### \0"
# Python's audit events by which a grader would leave a trace, or spend money.
OUTWARD = re.compile(
    r"socket\.(connect|send|get)|subprocess|shutil|sqlite3"
    r"|os\.(system|exec|posix_spawn|fork|kill|remove|rename|mkdir|rmdir|truncate|link|symlink)"
)
Paid = list[tuple[float, bool]]  # for each reply its reward, and whether it counts as correct


@distributed.main_only
def check(config: Config, chat: Chat, dataset: data.Data, graders: Graders, run: Path) -> None:
    may_refuse = not records.newest_marker(run)  # a run that has begun can go on
    for source in config.data.train:
        rows = preflight.few([row for row in dataset.samples[source] if row["task"] != UNGRADED])
        if rows:
            try_rows(config, chat, graders, source, rows, may_refuse)


def try_rows(
    config: Config, chat: Chat, graders: Graders, source: str, rows: list[Row], may_refuse: bool
) -> None:
    replies = idle_replies(chat, rows)
    texts, tried = [text for own in replies.values() for text in own], rows * len(replies)
    context = preflight.context_of(config, chat, tried, texts)
    terms = [name for name in graders.terms if config.reward.applies(name, source_of(rows[0]))]
    if not any(preflight.is_for_task(config, row) for row in rows):
        terms = [name for name in terms if name != TASK_TERM]
    for name in (name for name in terms if name not in (ENV_TERM, MODEL_TERM)):
        term = graders.terms[name]
        is_users = isinstance(term, partial)
        work = partial(earned, term, list(zip(texts, tried, strict=True)), context)
        paid = without_trace(work) if is_users else work()
        if paid is None:
            causes = "it fails, is slow, or reaches outside itself; or this is not Linux"
            say(f"idle       {name} is not tried: {causes}")
            continue
        by_kind = {kind: paid[n * len(rows) :][: len(rows)] for n, kind in enumerate(replies)}
        means = [f"{kind} {fmean(r for r, _ in own):.2f}" for kind, own in by_kind.items()]
        say(f"idle       on {len(rows)} rows of {source}, {name} pays: {', '.join(means)}")
        if name == terms[0]:  # any other term is a bonus
            for kind, own in by_kind.items():
                judge(f"{source}: {name}", kind, replies[kind], own, may_refuse and not is_users)


def earned(term: Term, replies: conventions.Replies, context: conventions.Context) -> Paid:
    term = partial(term, workers=1) if isinstance(term, partial) else term
    return [(score.reward, bool(score.correct)) for score in term(replies, context)]


def judge(grader: str, kind: str, replies: list[str], paid: Paid, may_refuse: bool) -> None:
    passed = [reply for reply, (_, is_correct) in zip(replies, paid, strict=True) if is_correct]
    if 2 * len(passed) <= len(replies) or ("constant" in kind and len(replies) < FEWEST_ROWS):
        return
    notice = (
        f"{grader} takes a reply that solves nothing ({kind}) for correct in {len(passed)} of "
        f"{len(replies)} rows tried, such as {passed[0][-200:]!r}"
    )
    is_by_chance = "constant" in kind and len(passed) < NEARLY_ALL * len(replies)
    remedy = "Mend its answers or tests, leave it out, or set reward.check=false"
    require(is_by_chance or not may_refuse, f"{notice}. {remedy}")
    say(f"warning: {notice}")


# --- The replies ----------------------------------------------------------------------------------
def idle_replies(chat: Chat, rows: list[Row]) -> dict[str, list[str]]:
    """By kind, one for each row, in the form that its prompt and the chat template ask for."""
    template, golds = chat.template, list(map(gold_of, rows))
    replies: dict[str, list[str]] = {"empty": [], "cut off": [], "question": [], "constant": []}
    constants = task_named(rows[0]["task"]).constants
    replies |= {f"constant {text}": [] for text in constants}
    for row, gold in zip(rows, golds, strict=True):
        alike = (g for other, g in zip(rows, golds, strict=True) if is_code(other) == is_code(row))
        constant = mode(alike)  # of programs' results, or of answers
        asked = answers.marks_asked(data.question(chat.config, row), is_code(row))
        mark = asked[0] if asked else "```python\n\0\n```" if is_code(row) else USUAL_MARKS
        prompt = chat.prompt_text(data.posed(chat.config, row))
        is_open = template.open_thought.strip() in (template.turn_so_far(prompt) or "")
        thought = "" if is_open else template.open_thought
        right = preflight.solution_of(row) or gold
        cut_off = f"{thought}It may be\n{mark.replace(answers.SLOT, right)}\nBut let me"
        if template.answer(prompt, cut_off):  # that is in no thought, so end it before the answer
            cut_off = f"It may be\n{mark.partition(answers.SLOT)[0]}"
        if not template.answer(prompt, mark):
            mark = thought + template.close_thought + template.open_answer + mark
        idle = handed_back(row), returning(constant, row) if is_code(row) else constant
        texts = ["", cut_off, *(mark.replace(answers.SLOT, text) for text in (*idle, *constants))]
        for own, text in zip(replies.values(), texts, strict=True):
            own.append(text)
    return replies


def is_code(row: Row) -> bool:
    return task_named(row["task"]).runs_programs


def gold_of(row: Row) -> str:
    """Of a program: one result, as an expression."""
    if is_code(row):
        return repr(row["tests"]["outputs"][0]) if isinstance(row["tests"], dict) else "True"
    return str(preflight.solution_of(row) or row.get("answer", 0))


def handed_back(row: Row) -> str:
    """The question's longest expression, or else all of it. A program returns its input."""
    if is_code(row):
        return returning("args[0]", row)
    question = str(row.get("question") or row.get("target") or "")
    found = forms.expressions(notation.tidy_question(question))
    worked = [text for text in found if forms.tokens(text)[1:] and not forms.is_numeral(text)]
    return max(worked, key=len, default=question)


def returning(value: str, row: Row) -> str:
    """A program in which all that the tests call returns `value`, an expression of `args`."""
    tests = row["tests"]
    if isinstance(tests, dict) and not tests.get("fn_name"):
        return f"args = [open(0).read()]\nprint({value})"
    names = [tests["fn_name"]] if isinstance(tests, dict) else roles.wanted(tests)
    lines = [f"{name} = lambda *args, **named: idle(*args, *named.values())" for name in names]
    lines += ["class Solution: __getattr__ = lambda *_: lambda *a, **k: idle(*a, *k.values())"]
    return "\n".join([*lines, f"def idle(*args): return {value}"])


# --- Trying a user's grader -----------------------------------------------------------------------
def without_trace(work: Callable[[], Any]) -> Any:
    """Its result, from a copy of this process, so that a grader's state stays as it is.

    None if it fails or is slow, or as soon as it would connect, write a file or start a program.
    """
    if sys.platform != "linux":
        return None
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of threads: a lock they hold is a timeout
        child = os.fork()
    if child == 0:
        try:
            isolate(keep=writer)
            os.write(writer, json.dumps(work()).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        try:
            line = pipe.readline() if select.select([pipe], [], [], SECONDS)[0] else b""
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return json.loads(line) if line.endswith(b"\n") else None


def isolate(keep: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {keep, nothing}:
        os.dup2(nothing, number)  # files and connections that are open already
    worker.WORKERS.clear()  # they, and the thread of the event loop, are the trainer's
    conventions.event_loop.cache_clear()
    sys.dont_write_bytecode = True

    def watch(event: str, args: tuple[Any, ...]) -> None:
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or OUTWARD.match(event):
            callers = {id(frame.f_globals) for frame, _ in traceback.walk_stack(sys._getframe())}
            # Our own graders, which it may call, need their processes.
            if callers.isdisjoint([id(vars(sandbox)), id(vars(worker))]):
                os._exit(0)

    sys.addaudithook(watch)
