"""From a record's cells to messages, in the one form that chat templates take. Imports no torch.

A message has a `role` and a text as its `content`. An assistant's may also have a thought,
`tool_calls`, and a `weight` of 0 if supervised steps are not to teach it.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeGuard

from config import Config
from reading.rows import Lost, Unusable, checked, is_blank, listed, stated_answer, text_of
from support import answers
from support.answers import CLOSE_THOUGHT, OPEN_THOUGHT

Message = dict[str, Any]
Messages = list[Message]
Prompt = str | Messages | None

THOUGHTS = ("reasoning_content", "reasoning", "thinking")
THOUGHT = THOUGHTS[0]
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
ROLES |= dict.fromkeys(["function", "observation", "ipython", "tool_response"], "tool")
ROLES |= dict.fromkeys(["function_call", "tool_call"], "call")  # ShareGPT's: the text is a call
CHATS = ("messages", "conversations")
MAX_OPENING = 200  # characters of a reply that a prompt begins; a longer one is a solution
MAX_BARE_WORDS = 3  # of a solution that is only the answer
# A special token such as <|im_start|>, a Mistral or Gemma turn, or a line opened by "Assistant:".
# Each alternative begins with a plain character, which makes the search several times as fast.
CHAT_MARKUP = re.compile(r"(?m)<[|｜][^\s|｜]+[|｜]>|\[INST\]|<start_of_turn>|A(?<=^A)ssistant:")
OPEN_RESULT, CLOSE_RESULT = "<tool_response>", "</tool_response>"


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def said(text: str) -> Message:
    return {"role": "assistant", "content": text}


def is_taught(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def words_of(messages: Messages) -> str:
    return "\n\n".join(message["content"] for message in messages)


def with_thought_apart(message: Message) -> Message:
    """Data sets write a thought into the text, in DeepSeek-R1's marks."""
    thought, found, text = message["content"].partition(CLOSE_THOUGHT)
    thought = thought.strip().removeprefix(OPEN_THOUGHT).strip()
    if not found or THOUGHT in message or OPEN_THOUGHT in thought:  # then the marks are quoted
        return message
    return message | {"content": text.lstrip()} | ({THOUGHT: thought} if thought else {})


# --- Reading --------------------------------------------------------------------------------------
def turns_of(value: Any) -> list[Any]:
    turns = value if isinstance(value, list) else listed(value)
    return turns if isinstance(turns, list) and turns and isinstance(turns[0], dict) else []


def messages_of(turns: list[Any]) -> Messages:
    """From OpenAI's or ShareGPT's turns. A turn of calls joins the words before it."""
    messages: Messages = []
    for message in (message for turn in turns for message in read_turn(turn)):
        if "tool_calls" in message and messages and messages[-1]["role"] == "assistant":
            before = messages.pop()
            text = "\n".join(filter(None, [before["content"], message["content"]]))
            made = before.get("tool_calls", []) + message["tool_calls"]
            message = message | before | {"content": text, "tool_calls": made}
        messages.append(message)
    return messages


def read_turn(turn: Any) -> Messages:
    given = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    role, content = given.get("role") or given.get("from"), given.get("content", given.get("value"))
    made = next(filter(None, map(given.get, ("tool_calls", "function_call", "function_calls"))), "")
    if not isinstance(role, str) or (content is None and is_blank(made)):
        raise Unusable("one of its messages lacks a role, or text as its content")
    role = ROLES.get(role.strip().lower(), role.strip().lower())
    if role == "call":
        return [said("") | {"tool_calls": calls_of(content)}]
    if role == "tool":
        named = {key: given[key] for key in ("name", "tool_call_id") if given.get(key)}
        return [{"role": role, "content": text, **named} for text in results_of(content)]
    text, thought = text_and_thought("" if content is None else content)
    message: Message = {"role": role, "content": text}
    if thought := thought or text_of(next(filter(None, map(given.get, THOUGHTS)), None)):
        message[THOUGHT] = thought
    if not is_blank(made):
        message["tool_calls"] = calls_of(made)
    if role == "assistant" and 0 in (given.get("weight"), given.get("loss_weight")):
        message["weight"] = 0
    return [message]


def text_and_thought(content: Any) -> tuple[str, str]:
    """From a text, or from a list of parts."""
    if isinstance(content, str):
        return checked(content), ""
    texts, thoughts = list[str](), list[str]()
    for part in content if isinstance(content, list) else [content]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type") or "text")
        text = next((part[k] for k in ("text", "value", kind) if part.get(k) is not None), None)
        if not (isinstance(text, str) and (kind.endswith("text") or kind in THOUGHTS)):
            raise Unusable(
                f"its messages have images or other parts that are no text: {part!r:.60}"
            )
        (thoughts if kind in THOUGHTS else texts).append(checked(text))
    return "\n".join(texts), "\n".join(thoughts).strip()


def results_of(content: Any) -> list[str]:
    """Without our tags, which some files have written already. Data is shown as JSON."""
    is_parts = any("type" in part for part in turns_of(content)[:1]) and isinstance(content, list)
    if not (isinstance(content, str) or is_parts):
        return [checked(json.dumps(content, ensure_ascii=False, default=str))]
    text, _ = text_and_thought(content)
    *tagged, rest = map(str.strip, text.split(CLOSE_RESULT))
    if tagged and not rest and all(result.startswith(OPEN_RESULT) for result in tagged):
        return [result.removeprefix(OPEN_RESULT).strip() for result in tagged]
    return [text]


def functions_in(value: Any) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Calls or tools, each with the part that has its name. Nothing, if it holds anything else."""
    value = listed(value)
    items = list(map(listed, value)) if isinstance(value, list) else [value]
    found = [(x, x.get("function") or x) for x in items if isinstance(x, dict)]
    is_named = all(isinstance(f, dict) and isinstance(f.get("name"), str) for _, f in found)
    return found if is_named and len(found) == len(items) else []


def calls_of(value: Any) -> list[dict[str, Any]]:
    made = []
    for call, function in functions_in(value):
        given = function.get("arguments") or function.get("parameters") or {}
        arguments = listed(given) if isinstance(given, str) else without_nulls(given)
        if not isinstance(arguments, dict):
            raise Lost(f"the arguments of its call are no JSON object: {arguments!r:.60}")
        own = {"name": function["name"], "arguments": arguments}
        made.append({"type": "function", "function": own})
        made[-1] |= {"id": call["id"]} if call.get("id") else {}
    if not made:
        raise Lost(f"its call has no name and arguments: {value!r:.60}")
    return made


def tools_of(value: Any) -> list[dict[str, Any]]:
    """Schemas as transformers makes them. Nothing, if the cell holds something else."""
    tools = []
    for _, function in functions_in(value):
        own = {key: part for key, part in function.items() if key != "type"}
        inputs = without_nulls(listed(own.get("parameters")) or {})
        if isinstance(inputs, dict) and "properties" not in inputs:  # xLAM's has only those
            is_bare = inputs.get("type") != "object"
            inputs = {"type": "object", "properties": inputs if is_bare else {}}
        named = inputs.get("properties") if isinstance(inputs, dict) else None
        if not (isinstance(named, dict) and all(isinstance(x, dict) for x in named.values())):
            raise Lost(f"the parameters of its tool are no JSON schema: {inputs!r:.60}")
        tools.append({"type": "function", "function": without_nulls(own) | {"parameters": inputs}})
    return tools


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def earlier_turns(system: Any, history: Any) -> Messages:
    """A history is turns, or Alpaca's pairs of a question and its reply."""
    turns = [] if is_blank(system) else [{"role": "system", "content": text_of(system)}]
    if is_blank(history):
        return turns
    pairs = listed(history)
    if turns_of(pairs):
        return turns + messages_of(pairs)
    is_paired = isinstance(pairs, list) and all(isinstance(p, list | tuple) for p in pairs)
    if not (is_paired and {len(pair) for pair in pairs} == {2}):
        raise Lost(
            f"its history is no list of turns, or of pairs of them: {history!r:.60}: set "
            "data.columns=[body=history] to put it before the question, or [history=null]"
        )
    for asked, reply in pairs:
        turns += [user(text_of(asked)), said(text_of(reply))]
    return turns


# --- Prompts and replies --------------------------------------------------------------------------
def as_prompt(prompt: Prompt) -> Prompt:
    """One user's turn becomes text."""
    if isinstance(prompt, list) and len(prompt) == 1 and prompt[0]["role"] == "user":
        return prompt[0]["content"] if prompt[0]["content"].strip() else None
    return prompt or None


def as_examples(messages: Messages) -> Messages:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def ends_in_reply(prompt: Prompt) -> TypeGuard[Messages]:
    return isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant"


def without_reply(messages: Messages, config: Config) -> Messages:
    """The calls that led to it go too, where the model is to make them itself."""
    makes_calls = config.algo.is_supervised or config.rollout.has_turns
    return messages[: past_last_question(messages) if makes_calls else -1]


def without_solution(prompt: Prompt, gold: Any, is_chat: bool, config: Config) -> Prompt:
    """`is_chat`: it is a whole conversation, whose last turn is a reply unless it breaks off."""
    if not ends_in_reply(prompt):
        return prompt
    is_whole = is_chat and not re.search(r"[:>,= ]\n*\Z", prompt[-1]["content"])
    return without_reply(prompt, config) if is_whole or is_solution(prompt[-1], gold) else prompt


def past_last_question(messages: Messages) -> int:
    return max((n for n, turn in enumerate(messages, 1) if turn["role"] == "user"), default=0)


def with_last_question(messages: Messages, change: Callable[[str], str]) -> Messages:
    last = past_last_question(messages)
    return [
        m | {"content": change(m["content"])} if n == last else m for n, m in enumerate(messages, 1)
    ]


def with_opening(messages: Messages, text: str) -> Messages:
    """Before the first question."""
    first = next((n for n, turn in enumerate(messages, 1) if turn["role"] == "user"), 0)
    asked = with_last_question(messages[:first], lambda own: f"{text}\n\n{own}" if text else own)
    return asked + messages[first:]


def question_in(prompt: Prompt) -> str:
    """Calls and results after the last question are work on the problem, and no part of it."""
    if not prompt:
        raise Unusable("it has no question or prompt")
    if isinstance(prompt, str):
        return prompt
    last = past_last_question(prompt)
    begun = [m for m in prompt[last:] if m["role"] != "tool" and "tool_calls" not in m]
    return words_of(prompt[:last] + begun)


def is_solution(message: Message, gold: Any = None) -> bool:
    """Whether it is the assistant's whole reply, and not first words for the model to continue."""
    text = message["content"].rstrip()
    if message["role"] != "assistant":
        return False
    if len(text) > MAX_OPENING or message.keys() & {"tool_calls", THOUGHT}:
        return True
    if answers.final_answer(text) or answers.last_code(text):
        return True
    is_given = gold is not None and re.search(rf"(?<![\w.]){re.escape(str(gold))}(?!\w|\.\d)", text)
    return bool(is_given) and text[-1:] not in ":>,"


class OwnReply(NamedTuple):
    column: str
    turns: Messages  # all that answers the last question: calls, their results, and words
    before: Messages  # up to that question, if the column holds it too


def own_reply(
    cells: Iterable[tuple[str, str, Any]], has_gold: bool, has_thought: bool
) -> OwnReply | None:
    """From the first column that has one. Each comes with the usual name that it stands for."""
    for key, column, value in cells:
        turns = turns_of(value)
        if turns and turns[0].keys() & {"role", "from"} and "ground_truth" not in turns[-1]:
            messages = messages_of(turns)
            # In a prompt, earlier turns are examples, and a short last one may open the reply.
            if key == "prompt" and not (is_solution(messages[-1]) or not has_gold):
                continue
            while messages and key != "prompt" and not is_taught(messages[-1]):
                messages.pop()
            if messages and is_taught(messages[-1]) and not is_empty(messages[-1]):
                goes_on = messages[0]["role"] == "assistant" and key not in (*CHATS, "prompt")
                split = 0 if goes_on else past_last_question(messages)
                return OwnReply(column, messages[split:], messages[:split])
        elif key not in (*CHATS, "prompt") and isinstance(value, str | int | float):
            text, is_long = str(value), len(str(value).split()) > MAX_BARE_WORDS
            is_worked = {
                "solution": is_long or "\n" in text.strip() or stated_answer(text),
                "answer": is_long and stated_answer(text),  # as GSM8K's is
            }
            if text_of(value) and (has_thought or is_worked.get(key, True)):
                return OwnReply(column, [said(text)], [])
    return None


def is_empty(message: Message) -> bool:
    return not (message["content"].strip() or message.keys() & {"tool_calls", THOUGHT})
