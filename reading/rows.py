"""From a record's cells to fields: prompts, whole numbers, gold answers and choices.

A row is a dict with all the record's columns, and over them `task` and that task's fields, which
data.py names. `prompt`, where a file supplies one, is text or a list of messages. Imports no torch.
"""

import ast
import json
import re
import string
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from config import Config, require
from reading.readers import column_key
from support import answers

Row = dict[str, Any]
Messages = list[dict[str, str]]

MAX_OPENING = 200  # characters of a reply that a prompt begins; a longer one is a solution
WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}(\.0*)?")
MAX_WORDS = 12  # of a gold answer
CLOSING = re.compile(r"(?i).*\banswer(?: is:?|:)[* ]+(.+?)\.?$")
SPREADSHEET_DATE = re.compile(r"(?i)\d\d?-(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(-\d+)?")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
ROLES |= {role: role for role in ("system", "user", "assistant")}
ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")
CHATS = ("messages", "conversations")
REPLY_COLUMNS = ("reply", "completion", "response", "output", "solution", "answer")
THOUGHTS = ("reasoning_content", "reasoning", "thinking")
MAX_BARE_WORDS = 3  # of a solution that is only the answer
LETTERS = string.ascii_uppercase


class Unusable(Exception):
    """This row cannot be graded, though the file as a whole may be fine."""


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # the file's own, if it has any


def from_json(value: Any) -> Any:
    """CSV cells, and some Parquet files, hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def text_of(value: Any) -> str:
    if isinstance(value, (dict, list, bytes)):
        raise Unusable(f"text was expected in place of {value!r:.60}")
    text = "" if value is None or value != value else str(value).strip()  # NaN is unlike itself
    return checked(text)


def checked(text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise Unusable("its text has half of a character, which no tokenizer reads")
    return text


def listed(value: Any) -> Any:
    """As `from_json`, and also a list of texts as Python prints it, which is what pandas saves."""
    value = from_json(value)
    if isinstance(value, str) and re.match(r"\s*(\[\{?|\{)['\"]", value):
        # NumPy prints no commas, and Python would join such texts into one.
        text = ITEM_END.sub(lambda found: found[1] + "," if found[2] else found[1], value)
        faults = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with suppress(*faults), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    return value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) < 9 and value.strip().lower() in ("", "none", "null", "nan", "[]")
    return value is None or value != value or value in ([], {})


def is_media(value: Any) -> bool:
    """Whether a media column's cell is filled. A Docker image, like python:3.11, is no media."""
    is_name = isinstance(value, str) and re.fullmatch(r"[\w/-]{1,60}:[\w.-]{1,30}", value)
    return not is_blank(value) and not is_name


def supplied_prompt(value: Any) -> str | Messages | None:
    """A prompt cell as text or messages, without a final solution. One user turn becomes text."""
    if turns := turns_of(value):
        text = turns[0].get("content")
        if len(turns) == 1 and turns[0].get("role") == "user" and isinstance(text, str):
            return checked(text) if text.strip() else None  # the usual case, and so made quick
        messages = list(map(message_of, turns[:-1] if ends_in_truth(turns) else turns))
        if len(messages) > 1 and is_solution(messages[-1]):
            messages.pop()
        if len(messages) > 1 or messages[0]["role"] != "user":
            return messages
        return messages[0]["content"] if messages[0]["content"].strip() else None
    return str(value) if text_of(value) else None


def turns_of(value: Any) -> list[Any]:
    turns = value if isinstance(value, list) else listed(value)
    return turns if isinstance(turns, list) and turns and isinstance(turns[0], dict) else []


def ends_in_truth(turns: list[Any]) -> bool:
    """Open-Reasoner-Zero's conversations end in a turn with a `ground_truth` and no text."""
    return len(turns) > 1 and isinstance(turns[-1], dict) and "ground_truth" in turns[-1]


def problem_parts(fields: dict[str, Any]) -> Row:
    question, body, given = (text_of(fields.get(name)) for name in ("question", "body", "input"))
    return {"question": question, "before": body, "after": [given]}


def split_conversation(value: Any) -> tuple[Any, Any, bool]:
    """For rows with no answer column: (prompt, last turn's answer, whether that is a solution)."""
    turns = turns_of(value)
    if ends_in_truth(turns):
        truth = turns[-1]["ground_truth"]
        return turns[:-1], truth.get("value") if isinstance(truth, dict) else truth, False
    if len(turns) > 1:
        last = message_of(turns[-1])
        if last["role"] == "assistant":
            return turns[:-1], last["content"], True
    return value, None, False


def message_of(value: Any) -> dict[str, str]:
    """A turn in OpenAI's or ShareGPT's form, as a role and its text."""
    if isinstance(value, dict):
        role = value.get("role") or value.get("from")
        content = value.get("content", value.get("value"))
        if isinstance(content, list):
            content = "\n".join(map(text_of_part, content))
        if isinstance(role, str) and isinstance(content, str):
            return {"role": ROLES.get(role.strip().lower(), role), "content": checked(content)}
    raise Unusable("a message of its prompt lacks a role, or text as its content")


def text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise Unusable(f"its prompt has images or other parts that are no text: {part!r:.60}")
    return text


def is_solution(message: dict[str, str]) -> bool:
    """Whether it is the assistant's whole reply, and not first words for the model to continue."""
    text = message["content"]
    is_worked = len(text) > MAX_OPENING or answers.final_answer(text) or answers.last_code(text)
    return message["role"] == "assistant" and bool(is_worked)


def without_answer(prompt: Messages, gold: Any) -> str | Messages | None:
    """Drop a last assistant turn that is too short for a solution but gives the answer away."""
    text = prompt[-1]["content"].rstrip()
    if len(prompt) < 2 or prompt[-1]["role"] != "assistant" or text[-1:] in ":>,":
        return prompt
    is_given = re.search(rf"(?<![\w.]){re.escape(str(gold))}(?!\w|\.\d)", text)
    return supplied_prompt(prompt[:-1]) if is_given else prompt


def question_in(prompt: str | Messages | None) -> str:
    if prompt is None:
        raise Unusable("it has no question or prompt")
    return prompt if isinstance(prompt, str) else "\n\n".join(m["content"] for m in prompt)


def whole_number(value: Any) -> int:
    if type(value) is int:
        return value
    text = text_of(value)
    if not WHOLE_NUMBER.fullmatch(text):
        raise Unusable(f"{text!r:.60} is no whole number")
    return int(text.partition(".")[0])


def countdown_fields(fields: dict[str, Any]) -> Row:
    if fields.get("nums") is None or fields.get("target") is None:
        raise Unusable("it has no nums or no target")
    nums = fields["nums"]
    if not isinstance(nums, list):  # as Python, NumPy or a person writes them
        nums = re.findall(r"[^\s,;]+", text_of(nums).strip("[]()"))
    if set(map(type, nums)) != {int}:
        nums = list(map(whole_number, nums))
    if not nums or min(nums) < 0:
        raise Unusable("its nums are empty or negative")
    return {"nums": nums, "target": whole_number(fields["target"])}


def gold_answers(value: Any, task: str, semicolons: bool, config: Config) -> str | list[str]:
    """A list of texts holds alternative answers. A list of numbers does not: it may be a vector."""
    several = listed(value)
    if not (isinstance(several, list) and {type(item) for item in several} == {str}):
        return gold_answer(value, task, semicolons, config)
    found = list(dict.fromkeys(gold_answer(item, task, semicolons, config) for item in several))
    return found if found[1:] else found[0]


def stated_answer(text: str) -> str | None:
    """What a worked solution marks as its answer, or else says it is in its last words."""
    if any(mark in text for mark in ("\\boxed", "\\fbox", "####", answers.OPEN)):
        return answers.final_answer(text)
    closing = CLOSING.search(text.rpartition("\n")[2][-answers.MAX_LENGTH :])
    return closing[1] if closing else None


def gold_answer(value: Any, task: str, semicolons: bool, config: Config) -> str:
    """The answer alone, even where the column holds a worked solution."""
    text = text_of(value[0] if isinstance(value, list) and len(value) == 1 else value)
    answer = stated_answer(text)
    answer = text if answer is None else answer
    if re.fullmatch(r"[-+]?[0-9][0-9.]*(,[0-9]+)?\s*[^\d,]{0,9}", answer):  # perhaps with a unit
        is_ambiguous = semicolons and "," in answer and answer == text
        require(
            config.data.decimal_comma is not None or not is_ambiguous,
            f"in a file with semicolons, the comma in {answer} may be a decimal point: set "
            "data.decimal_comma to true or false",
        )
        if config.data.decimal_comma:
            answer = re.sub(r"\.(?=\d{3}(?!\d))", "", answer).replace(",", ".")
    if not config.grades_by_task:
        return answer
    is_placeholder = answer.lower() in ("", "proof", "proved", "notfound", "nan", "null")
    if is_placeholder or (answer == text and "\\boxed" in text):  # an empty or unclosed box
        raise Unusable("it has no answer")
    if SPREADSHEET_DATE.fullmatch(answer):
        raise Unusable(
            f"its answer, {answer}, looks like a fraction that a spreadsheet made a date"
        )
    if re.fullmatch(r"#(N/A|[A-Z]+[/0]*[!?])", answer):
        raise Unusable(f"its answer is a spreadsheet's error, {answer}")
    is_text = "\n" in answer and answer == text and "\\" not in text
    is_long = len(answer) > answers.MAX_LENGTH or len(answers.PROSE.findall(answer)) > MAX_WORDS
    is_sentence = answer == text and re.fullmatch(r"[A-Z][a-z]+( [a-z]+)+ .*\d.*\.", answer)
    if is_text or is_long or is_sentence:
        raise Unusable(f"its answer is a text without \\boxed{{}} or ####: {answer!r:.60}")
    if task == "multiply" and answers.exact_value(answer) is None:
        raise Unusable(f"its answer is no number: {answer!r:.60}")
    return answer


# --- A row's own reply, for supervised steps ------------------------------------------------------
class OwnReply(NamedTuple):
    column: str
    text: str
    before: list[Any]  # the turns that lead to it, if its column holds them too


def own_reply(cells: dict[str, Any], mapped: dict[str, str], has_gold: bool) -> OwnReply | None:
    """From the first column that has one. `mapped` is data.columns."""
    names = {column_key(name): name for name in cells}
    chats = [*CHATS, "prompt", mapped.get("prompt")]  # these hold a reply only as a last turn
    taken = set(mapped.values()) - {mapped.get("prompt"), mapped.get("answer")}
    usual = [key for key in (*CHATS, *REPLY_COLUMNS, *chats) if key and key not in taken]
    is_chosen = "reply" in mapped
    candidates = [mapped["reply"]] if is_chosen else usual
    for key in candidates:
        if key not in names:
            continue
        value = cells[names[key]]
        turns = turns_of(value)
        if turns and turns[0].keys() & {"role", "from"}:
            text = last_reply(turns)
            # In a prompt, a short last turn may be the opening words that a reply goes on from.
            is_opening = key == "prompt" and has_gold and not is_solution(said(text))
            if text.strip() and (is_chosen or not is_opening):
                check_lesson(turns, is_whole=key in chats)
                return OwnReply(names[key], text, turns[:-1])
        elif isinstance(value, str | int | float) and text_of(value):
            text, is_long = str(value), len(str(value).split()) > MAX_BARE_WORDS
            counts = dict.fromkeys(chats, False)
            counts["solution"] = is_long or "\n" in text.strip() or bool(stated_answer(text))
            counts["answer"] = is_long and bool(stated_answer(text))  # as GSM8K's is worked
            if is_chosen or counts.get(key, True):
                return OwnReply(names[key], text, [])
    return None


def said(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}


def last_reply(turns: list[Any]) -> str:
    """The last turn's text if it is the assistant's, with any thought that is stored apart."""
    if not turns or ends_in_truth(turns) or message_of(turns[-1])["role"] != "assistant":
        return ""
    thought = text_of(next(filter(None, map(turns[-1].get, THOUGHTS)), None))
    text = message_of(turns[-1])["content"]
    return f"<think>\n{thought}\n</think>\n\n{text}" if thought else text


def ends_in_reply(value: Any) -> bool:
    with suppress(Unusable):
        return bool(last_reply(turns_of(value)))
    return False


def check_lesson(turns: list[Any], is_whole: bool) -> None:
    """Only a conversation's last turn is taught, and only as the answer to the turn before it."""
    roles = [message_of(turn)["role"] for turn in turns]
    if any(turn.get("tool_calls") for turn in turns) or turns[-1].get("weight") == 0:
        raise Unusable("it has tool calls, or a reply that is not to be learned")
    if not is_whole and roles[0] == "assistant":  # it goes on from a prompt in another column
        is_answer = len(roles) == 1
    else:
        is_answer = roles[-2:-1] == ["user"]
    if not is_answer:
        raise Unusable("its reply follows no user's turn, or takes several turns")


# --- Multiple choice ------------------------------------------------------------------------------
def choices_of(value: Any) -> Choices:
    """From a list, a table or MathQA's one line. Labels that the texts carry are split off."""
    value = listed(value)
    if isinstance(value, str):
        value = re.split(r"\s*[,;\n]\s*(?=\(?[A-Ja-j] ?[).:])|\n", value.strip())
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC
        labels, value = value.get("label") or [], value["text"]
    elif isinstance(value, dict):
        labels, value = list(value), list(value.values())
    elif isinstance(value, list) and all(isinstance(x, dict) and "text" in x for x in value):
        labels, value = [item.get("label", "") for item in value], [item["text"] for item in value]
    else:
        labels = []
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        raise Unusable(f"its choices are no list of 2 to {len(LETTERS)} texts: {value!r:.60}")
    texts = list(map(text_of, value))
    found = [re.match(rf"(?i)\(?{x} ?[).:] ?", t) for x, t in zip(LETTERS, texts, strict=False)]
    if all(found):
        texts = [text[label.end() :] for text, label in zip(texts, found, strict=True) if label]
    return Choices(texts, list(map(text_of, labels)))


def are_shown(choices: Choices, text: str) -> bool:
    pairs = zip(LETTERS, choices.texts, strict=False)
    return all(re.search(rf"(?i)\b{x} ?[).:]\W{{0,4}}{re.escape(own)}", text) for x, own in pairs)


def readings(answer: Any, choices: Choices) -> dict[str, int]:
    """The right choice's index, under each reading of the answer that is possible."""
    text, texts = text_of(answer), choices.texts
    letter = re.fullmatch(r"\(?([A-Za-z])\)?\.?", answers.final_answer(text) or text)
    found = {"text": texts.index(text)} if text in texts else {}
    if text in choices.labels:
        found["label"] = choices.labels.index(text)
    elif letter:
        found["label"] = LETTERS.index(letter[1].upper())
    elif WHOLE_NUMBER.fullmatch(text):
        found |= {"from_0": whole_number(text), "from_1": whole_number(text) - 1}
    return {name: index for name, index in found.items() if 0 <= index < len(texts)}


def choice_reading(rows: Iterable[tuple[Any, Choices]]) -> str:
    """Infer data.choice_answers (from_0, from_1 or text) from the answers that are not labels."""
    pairs = [(answer, readings(answer, choices)) for answer, choices in rows]
    pairs = [(answer, found) for answer, found in pairs if found and "label" not in found]
    fitting = [name for name in ("from_0", "from_1", "text") if all(name in f for _, f in pairs)]
    # In MMLU the answer is an integer, and the choices, often numbers too, are text.
    is_typed = all(type(answer) is int for answer, _ in pairs)
    is_clear = fitting[:1] == ["text"] or "text" not in fitting or is_typed
    require(
        fitting and is_clear,
        "its answers may be the places of the choices or their texts: set data.choice_answers to "
        "from_0, from_1 or text",
    )
    return fitting[0]


def right_choice(answer: Any, choices: Choices, reading: str) -> int:
    found = readings(answer, choices)
    name = choice_reading([(answer, choices)]) if reading == "auto" else reading
    preferred = ("text", "label") if name == "text" else ("label", name)
    for key in preferred:
        if key in found:
            return found[key]
    raise Unusable(f"its answer, {answer!r:.60}, is none of its choices")


def lettered(choices: Choices) -> str:
    return "\n".join(f"{x}. {text}" for x, text in zip(LETTERS, choices.texts, strict=False))
