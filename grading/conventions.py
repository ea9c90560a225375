"""Call a user's reward function as its signature asks: as ours, as TRL's or as verl's are called.

docs/rewards.md lists the arguments. Results come back as they were given. Imports no torch.
"""

import asyncio
import copy
import inspect
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from config import require
from reading.rows import Messages, Row, listed
from support import answers

Function = Callable[..., Any]
Replies = Sequence[tuple[str, Row]]
VERL_REPLY = ("solution_str", "predict_str", "model_output")  # as its own scorers name it
TURNS = "reply_turns"  # with tools, the key under which a grader's row has the reply's messages
READS_MESSAGES = re.compile(r"""\](\[|\.get\()['"]content['"]""")


class Context(NamedTuple):
    """What a run knows of its replies beside their texts and rows."""

    conversations: Sequence[Messages]  # one for each reply, as are `ids`
    ids: Sequence[list[int]]
    special_tokens: Sequence[str] = ()  # which TRL and verl leave out of a reply
    step: int = 0
    steps: int = 0


def convention_of(function: Function) -> Literal["ours", "trl", "verl", "verl batch"]:
    names = set(parameters_of(function))
    if "solution_strs" in names:
        return "verl batch"
    if "ground_truth" in names and names.intersection(VERL_REPLY):
        return "verl"
    is_trls = names & {"completions", "completion_ids", "prompts"} or names == {"**"}
    return "trl" if is_trls and "row" not in names else "ours"


def parameters_of(function: Function) -> list[str]:
    with suppress(ValueError):  # a function written in C may have no signature
        found = inspect.signature(function).parameters.values()
        return ["**" if p.kind is p.VAR_KEYWORD else p.name for p in found]
    return []


def by_keyword(function: Function, offered: dict[str, Any]) -> Any:
    names = parameters_of(function)
    return function(**{key: offered[key] for key in offered if key in names or "**" in names})


def call_on_one(function: Function, reply: str, row: Row) -> Any:
    """A coroutine, if the function is `async`."""
    row = copy.deepcopy(row)  # a group shares its row
    if convention_of(function) == "verl":
        aliases = {name: reply for name in VERL_REPLY if name in parameters_of(function)}
        return by_keyword(function, verl_arguments(reply, row) | aliases)
    return function(reply, row)


def call_on_all(
    function: Function, replies: Replies, context: Context | None, form: str
) -> tuple[Any, dict[str, float]]:
    """The results, and the metrics that the function has logged."""
    convention = convention_of(function)
    if convention == "trl":
        return call_as_trl(function, replies, context or context_of(replies), form)
    if convention == "verl batch":
        columns = as_columns([verl_arguments(*pair) for pair in replies])
        return awaited(by_keyword(function, {f"{name}s": columns[name] for name in columns})), {}

    async def together() -> list[Any]:
        return await asyncio.gather(*(call_on_one(function, *pair) for pair in replies))

    return awaited(together()), {}


def without_special_tokens(replies: Replies, context: Context) -> Replies:
    special = re.compile("|".join(map(re.escape, context.special_tokens)))
    return [(special.sub("", reply), row) for reply, row in replies]


def verl_arguments(reply: str, row: Row) -> dict[str, Any]:
    truth = next((row[key] for key in ("answer", "ground_truth", "tests") if key in row), None)
    if isinstance(truth, str) and ("####" in truth or "\\boxed" in truth):  # a worked solution
        truth = answers.final_answer(truth) or truth
    labels = listed(row.get("reward_model"))
    if isinstance(labels, dict):
        truth = labels.get("ground_truth")
    elif row.get("task") == "countdown":  # as TinyZero's files have it
        truth = {"numbers": row["nums"], "target": row["target"]}
    extra = listed(row.get("extra_info")) or {}
    turns = 2 * (sum(turn["role"] == "assistant" for turn in row.get(TURNS, ())) or 1)
    require(truth is not None or extra, "no ground truth: name it with data.columns=[answer=A]")
    return {
        "data_source": row.get("data_source", row.get("task")),
        "solution_str": reply,
        "ground_truth": truth,
        "extra_info": extra | {"num_turns": turns} if isinstance(extra, dict) else extra,
    }


def call_as_trl(
    function: Function, replies: Replies, context: Context, form: str
) -> tuple[Any, dict[str, float]]:
    rows, logged = [as_in_file(row) for _, row in replies], dict[str, float]()

    def attempt(as_messages: list[bool]) -> tuple[Any, dict[str, float]]:
        prompts, completions = list[Any](), list[Any]()
        for (reply, row), turns, is_chat in zip(
            replies, context.conversations, as_messages, strict=True
        ):
            text = "\n\n".join(turn["content"] for turn in turns)
            prompts.append(copy.deepcopy(turns) if is_chat else text)
            messages = copy.deepcopy(row.get(TURNS)) or [{"role": "assistant", "content": reply}]
            completions.append(messages if is_chat else reply)
        state = SimpleNamespace(global_step=max(context.step - 1, 0), max_steps=context.steps)
        offered = {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [list(ids) for ids in context.ids],
            "trainer_state": state,
            "log_metric": lambda name, value: logged.update({name: float(value)}),
            "log_extra": lambda *_, **__: None,
        }
        columns = {k: v for k, v in as_columns(rows).items() if k not in ("prompt", "completion")}
        return awaited(by_keyword(function, columns | offered)), logged

    shapes = [form_for(function, row, form) == "messages" for _, row in replies]
    try:
        return attempt(shapes)
    except (TypeError, IndexError, AttributeError):  # as from completion[0]["content"] on text
        if all(shapes) or form != "auto":
            raise
    return attempt([True] * len(rows))


def form_for(function: Function, row: Row, form: str) -> str:
    """TRL goes by the `prompt` column. We may word the prompt, so the function's code tells too."""
    if form != "auto":
        return form
    is_chat = isinstance(listed(as_in_file(row)["prompt"]), list)
    return "messages" if is_chat or READS_MESSAGES.search(source_of(function)) else "text"


def reads_first_turn(function: Function) -> bool:
    """As in completion[0]["content"]. TRL too would give such a function a reply's first turn."""
    return bool(re.search(r"""\[0\](\[|\.get\()['"]content['"]""", source_of(function)))


def context_of(replies: Replies) -> Context:
    """Outside a run."""
    asked = [row.get("prompt") or row.get("question", "") for _, row in replies]
    turns = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in asked]
    return Context(turns, [[] for _ in replies])


def as_in_file(row: Row) -> Row:
    """With each column as it was before a parsed field took its name."""
    replaced = [name for name in ("answer", "prompt", *row) if f"raw_{name}" in row]
    originals = {name: row[f"raw_{name}"] for name in replaced}
    return row | {"prompt": row.get("messages") or row.get("prompt")} | originals


def as_columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [copy.deepcopy(row.get(name)) for row in rows] for name in names}


def source_of(function: Function) -> str:
    """With that of the helpers that it names."""
    inner: Any = inspect.unwrap(getattr(function, "func", function))
    return sources(inner if inspect.isroutine(inner) else type(inner).__call__)


@lru_cache(maxsize=64)
def sources(function: Any) -> str:
    with suppress(OSError, TypeError, AttributeError):
        text = inspect.getsource(function)
        named = map(function.__globals__.get, set(re.findall(r"(\w+)\(", text)))
        return text + "".join(inspect.getsource(f) for f in named if inspect.isfunction(f))
    return ""


def awaited(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    future = asyncio.run_coroutine_threadsafe(result, event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # if a signal has ended the wait


@cache  # one for good, since clients bind to it; and in a thread, since a notebook has its own
def event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a grader's: its future has them too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
