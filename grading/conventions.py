"""Call a user's reward function as its signature asks: as ours, TRL's, verl's or EasyR1's are.

docs/rewards.md lists the arguments. Results come back as they were given. Imports no torch.
"""

import asyncio
import copy
import inspect
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from config import RewardConfig, require
from reading.conversation import Messages, said, words_of
from reading.rows import SOURCE, Row, listed, source_of
from support import answers

Function = Callable[..., Any]
Replies = Sequence[tuple[str, Row]]
TURNS = "reply_turns"  # with tools, the key under which a grader's row has the reply's messages
LENGTH = "response_length"  # and the one for its tokens, which EasyR1's functions get
TRL_NAMES = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
ENVIRONMENTS = "environments"  # TRL's name for the instances of rollout.env
VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")


class Context(NamedTuple):
    """What a run knows of its replies beside their texts and rows. Each list has one for each."""

    answers: Sequence[str]  # the part that the chat template's format marks as such
    conversations: Sequence[Messages]
    prompts: Sequence[str]  # as the model saw them
    ids: Sequence[list[int]]
    special_tokens: Sequence[str] = ()  # which TRL and verl leave out of a reply
    step: int = 0
    steps: int = 0
    paid: Sequence[Any] = ()  # the Score that rollout.env has given
    environments: Sequence[Any] = ()  # its instances, as the replies have left them

    def at(self, places: list[int]) -> "Context":
        """Of only these replies."""
        lists = {name: own for name, own in self._asdict().items() if isinstance(own, list) and own}
        lists.pop("special_tokens", None)
        chosen: Any = {name: [own[place] for place in places] for name, own in lists.items()}
        return self._replace(**chosen)


class Trial(NamedTuple):
    """Made-up right replies to some of the run's rows, on which a function shows what it reads."""

    replies: Replies
    context: Context
    has_tools: bool = False

    def for_term(self, term: str, config: RewardConfig) -> "Trial | None":
        places = places_for(term, self.replies, config)
        replies = [self.replies[place] for place in places]
        return Trial(replies, self.context.at(places), self.has_tools) if places else None


def places_for(term: str, replies: Replies, config: RewardConfig) -> list[int]:
    """Of the replies that reward.sources gives to the term. By default, that is all."""
    return [n for n, (_, row) in enumerate(replies) if config.applies(term, source_of(row))]


def convention_of(function: Function) -> Literal["ours", "trl", "verl", "verl batch"]:
    """EasyR1's functions count as verl's, from which they descend."""
    names = set(parameters_of(function))
    if "row" in names:
        return "ours"
    if names & {"completions", "completion_ids", "prompts", ENVIRONMENTS} or names == {"**"}:
        return "trl"
    if names & {"solution_strs", "ground_truths", "reward_inputs"}:
        return "verl batch"
    return "verl" if names & {"solution_str", "ground_truth", "reward_input"} else "ours"


def parameters_of(function: Function) -> list[str]:
    with suppress(ValueError):  # a function written in C may have no signature
        found = inspect.signature(function).parameters.values()
        return ["**" if p.kind is p.VAR_KEYWORD else p.name for p in found]
    return []


def is_callable(function: Function, columns: set[str] | None, has_env: bool) -> bool:
    """Whether its convention gives it all that it needs. `columns` are the rows', if known."""
    convention, names = convention_of(function), parameters_of(function)
    if convention == "trl":
        given = {*TRL_NAMES, TURNS, *(names if columns is None else columns)}
        given |= {ENVIRONMENTS} if has_env else set()
    else:
        s = "s" if convention == "verl batch" else ""
        given = {name + s for name in (*VERL_NAMES, "reward_input")} | {reply_name(function, s)}
    try:
        if names and convention == "ours":
            inspect.signature(function).bind("reply", "row")
        elif names:
            inspect.signature(function).bind(**dict.fromkeys(given.intersection(names)))
    except TypeError:
        return False
    return True


def by_keyword(function: Function, offered: dict[str, Any]) -> Any:
    names = parameters_of(function)
    return function(**{key: offered[key] for key in offered if key in names or "**" in names})


def reply_name(function: Function, s: str) -> str:
    """verl's scorers have many names for the reply, so it is the first that is nothing else."""
    names, usual = parameters_of(function), f"solution_str{s}"
    others = (name for name in names if name.removesuffix(s) not in (*VERL_NAMES, "**"))
    return usual if {usual, f"reward_input{s}"}.intersection(names) else next(others, usual)


def call_as_verl(function: Function, arguments: dict[str, Any], s: str = "") -> Any:
    """`s` ends each name in the batch form."""
    offered = {name + s: value for name, value in arguments.items()}
    if f"reward_input{s}" not in parameters_of(function):  # no **kwargs of verl's expects it
        del offered[f"reward_input{s}"]
    offered[reply_name(function, s)] = offered.pop(f"solution_str{s}")
    return by_keyword(function, offered)


def call_on_one(function: Function, reply: str, row: Row) -> Any:
    """A coroutine, if the function is `async`."""
    if convention_of(function) == "verl":
        return call_as_verl(function, verl_arguments(reply, row))
    return function(reply, users_copy(row))


def call_on_all(
    function: Function, replies: Replies, context: Context, form: str
) -> tuple[Any, dict[str, float]]:
    """The results, and the metrics that the function has logged."""
    convention = convention_of(function)
    if convention == "trl":
        return call_as_trl(function, replies, context, form)
    if convention == "verl batch":
        columns = as_columns([verl_arguments(*pair) for pair in replies])
        return awaited(call_as_verl(function, columns, "s")), {}

    async def together() -> list[Any]:
        return await asyncio.gather(*(call_on_one(function, *pair) for pair in replies))

    return awaited(together()), {}


def as_others_give(replies: Replies, context: Context, form: str, is_trl: bool) -> Replies:
    """For the functions of TRL and verl."""
    special, given = re.compile("|".join(map(re.escape, context.special_tokens))), []
    for (reply, row), prompt, ids in zip(replies, context.prompts, context.ids, strict=True):
        text = (prompt if form == "with_prompt" else "") + special.sub("", reply)
        given.append((text, row if is_trl else row | {LENGTH: len(ids)}))
    return given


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
    extra = extra | {"num_turns": turns} if isinstance(extra, dict) else extra
    easy_r1 = {"response": reply, "response_length": row.get(LENGTH), "ground_truth": truth}
    return {
        "data_source": row.get("data_source", row.get("raw_task", row.get("task"))),
        "solution_str": reply,
        "ground_truth": copy.deepcopy(truth),  # a group shares its row
        "extra_info": copy.deepcopy(extra),
        "reward_input": copy.deepcopy(easy_r1),
    }


def call_as_trl(
    function: Function, replies: Replies, context: Context, form: str
) -> tuple[Any, dict[str, float]]:
    rows, logged = [as_in_file(row) for _, row in replies], dict[str, float]()
    prompts, completions = list[Any](), list[Any]()
    for (reply, _), row, turns in zip(replies, rows, context.conversations, strict=True):
        # Under "auto" the function has shown no wish, and TRL goes by the `prompt` column.
        is_chat = form == "messages" or (form == "auto" and isinstance(listed(row["prompt"]), list))
        prompts.append(copy.deepcopy(turns) if is_chat else words_of(turns))
        seen = [turn for turn in row.get(TURNS, ()) if "unseen" not in turn]  # the answer is last
        completions.append((copy.deepcopy(seen) or [said(reply)]) if is_chat else reply)
    state = SimpleNamespace(global_step=max(context.step - 1, 0), max_steps=context.steps)
    offered = {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(ids) for ids in context.ids],
        "trainer_state": state,
        "log_metric": lambda name, value: logged.update({name: float(value)}),
        "log_extra": lambda *_, **__: None,
    }
    if context.environments:
        offered[ENVIRONMENTS] = list(context.environments)
    columns = {k: v for k, v in as_columns(rows).items() if k not in ("prompt", "completion")}
    return awaited(by_keyword(function, columns | offered)), logged


def users_copy(row: Row) -> Row:
    """With their own `task`, and `question` too unless a task's grader may be asked to read it."""
    names = ["task", SOURCE, "question"] if row.get("task") == "custom" else ["task", SOURCE]
    return copy.deepcopy(row | {name: row[f"raw_{name}"] for name in names if f"raw_{name}" in row})


def as_in_file(row: Row) -> Row:
    """With each column as it was before a parsed field took its name."""
    replaced = [name for name in ("answer", "prompt", *row) if f"raw_{name}" in row]
    originals = {name: row[f"raw_{name}"] for name in replaced}
    return row | {"prompt": row.get("messages") or row.get("prompt")} | originals


def as_columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [copy.deepcopy(row.get(name)) for row in rows] for name in names}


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
