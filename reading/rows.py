"""From a record's cells to values: texts, whole numbers, gold answers and choices.

A row is a dict with all the record's columns, and over them `task` and that task's fields, which
data.py names. `prompt`, where a file supplies one, is text or a list of messages. Imports no torch.
"""

import ast
import itertools
import json
import re
import string
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from config import Config, UserError, require
from support import answers

Row = dict[str, Any]

SOURCE = "source_name"  # a row's key: the short name of its entry of data.train or data.eval
UNGRADED = "ungraded"  # a task
SOLUTIONS = ("solution", "output", "response")  # columns: worked, as a rule

WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}(\.0*)?")
MAX_WORDS = 12  # of a gold answer
CLOSING = re.compile(r"(?i).*\banswer(?: is:?|:)[* ]+(.+?)\.?$")
SPREADSHEET_DATE = re.compile(r"(?i)\d\d?-(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(-\d+)?")
ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff"  # scripts that put no space between words
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
# How accountants write a negative number. In mathematics, (12) may as well be a permutation.
BOOKED = re.compile(r"\([$€£]? ?[\d.,]+ ?[€%]?\)|[$€£]?[\d.,]+ ?[-−]")
LETTERS = string.ascii_uppercase


class Unusable(Exception):
    """This row cannot be used, though the file may be fine. Its cause, and after a colon more."""


class Lost(Unusable, UserError):
    """A part of this row would not reach the model or its grader, or can be read in two ways."""


def source_of(row: Row) -> str:
    """A generated row's is its task."""
    return row.get(SOURCE) or str(row.get("task"))


def has_answer(row: Row) -> bool:
    """Whether it holds something that a reply can be right about."""
    if "answer" not in row:
        return row.get("task") not in ("custom", UNGRADED) or bool(row.get("tests"))
    answer = row["answer"]
    if isinstance(answer, str) and " " in answer.strip() and not stated_answer(answer):
        # Free text in such a column is one good reply of many.
        return not any(name.lower() in SOLUTIONS and row[name] == answer for name in row)
    return not is_blank(answer)


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # the file's own, if it has any


def from_json(value: Any) -> Any:
    """CSV cells, and some Parquet files, hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def text_of(value: Any) -> str:
    if isinstance(value, (dict, list, bytes)):
        raise Unusable(f"it has something else where text was expected: {value!r:.60}")
    text = "" if value is None or value != value else str(value).strip()  # NaN is unlike itself
    return checked(text)


def are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def checked(text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise Unusable("its text has half of a character, which no tokenizer reads")
    return text


def listed(value: Any) -> Any:
    """As `from_json`, and also a list of texts as Python prints it, which is what pandas saves."""
    value = from_json(value)
    if isinstance(value, str) and re.match(r"\s*(\[[\[({]?|\{)['\"]", value):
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


def holds(text: str, part: str) -> bool:
    """Whether the text has the part, or all its numbers and nine in ten of its words."""
    if part in text:
        return True
    known, words = set(WORD.findall(text.casefold())), WORD.findall(part.casefold())
    missing = [word for word in words if word not in known]
    return 10 * len(missing) < len(words) and not re.search(r"\d", "".join(missing))


def problem_parts(fields: dict[str, Any]) -> Row:
    """The question, and the row's texts `before` and `after` it. A task may add `hints`."""
    question, after = text_of(fields.get("question")), [passages(fields.get("input", []))]
    for name in ("input", "output"):
        if text := text_of(fields.get(f"{name}_format")):
            after.append(f"{name.capitalize()}:\n{text}")
    outline, posed = text_of(fields.get("starter_code")), str(fields.get("prompt") or question)
    if not all(line.strip() in f"{posed} pass ..." for line in outline.splitlines()):
        after.append(f"Start from this code:\n\n```python\n{outline}\n```")
    before = passages(fields.get("body", []))
    return {"question": question, "before": before, "after": after, "hints": []}


def passages(cells: list[Any]) -> str:
    """Texts follow one another. A table or other data is shown as JSON."""
    texts = []
    for cell in cells:
        if are_texts(cell):
            cell = "\n\n".join(cell)
        elif isinstance(cell, list | dict):
            cell = json.dumps(cell, ensure_ascii=False, default=str)
        texts.append(text_of(cell))
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def whole_number(value: Any) -> int:
    if type(value) is int:
        return value
    text = text_of(value)
    if not WHOLE_NUMBER.fullmatch(text):
        raise Unusable(f"one of its numbers is no whole number: {text!r:.60}")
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


def gold_answers(value: Any, task: str, delimiter: str, config: Config) -> str | list[str]:
    """A list, if any one of them is right. `delimiter` is that of a CSV file."""
    golds, reading = listed(value), config.data.list_answers
    # As Python prints a list, in a file that could have held a real one.
    is_printed = not delimiter and isinstance(from_json(value), str)
    if not (isinstance(golds, list) and {type(item) for item in golds} == {str}):
        golds = [value]  # a list of numbers may be a vector
    elif reading == "whole" or (reading == "auto" and is_printed):
        golds = [str(value)]
    found = dict.fromkeys(gold_answer(gold, task, delimiter, config) for gold in golds)
    return any_or_all(list(found), config)


def any_or_all(golds: list[str], config: Config, kind: str = "answers") -> str | list[str]:
    reading = config.data.list_answers
    if reading in ("all", "whole") or len(golds) == 1:
        return ", ".join(golds)
    values = {answers.exact_value(gold) or tuple(WORD.findall(gold.casefold())) for gold in golds}
    is_one_value = len(values) == 1 and all(
        answers.exact_value(g) or g[:1].isalpha() for g in golds
    )
    if reading == "any" or is_one_value or not config.grades_by_task:
        return golds
    raise Lost(
        f"it has several right {kind}, and a reply may need any one or all: {golds!r:.60}: "
        "set data.list_answers to any, all or whole"
    )


def stated_answer(text: str) -> str | None:
    """What a worked solution marks as its answer, or else says it is in its last words."""
    if any(mark in text for mark in ("\\boxed", "\\fbox", "####", answers.OPEN)):
        return answers.final_answer(text)
    closing = CLOSING.search(text.rpartition("\n")[2][-answers.MAX_LENGTH :])
    return closing[1] if closing else None


def gold_answer(value: Any, task: str, delimiter: str, config: Config) -> str:
    """The answer alone, even where the column holds a worked solution."""
    text = text_of(value[0] if isinstance(value, list) and len(value) == 1 else value)
    answer = stated_answer(text)
    answer = text if answer is None else answer
    if re.fullmatch(r"[-+]?[0-9][0-9.]*(,[0-9]+)?\s*[^\d,]{0,9}", answer):  # perhaps with a unit
        is_ambiguous = delimiter == ";" and "," in answer and answer == text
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
        raise Unusable(f"its answer looks like a fraction that a spreadsheet made a date: {answer}")
    if re.fullmatch(r"#(N/A|[A-Z]+[/0]*[!?])", answer):
        raise Unusable(f"its answer is a spreadsheet's error: {answer}")
    if answer == text and BOOKED.fullmatch(answer) and answers.exact_value(answer.strip("()-−€%")):
        raise Lost(
            f"its answer may be a negative number as accountants write it: {answer}: write that "
            "with a minus in front, and anything else in \\boxed{}"
        )
    unspaced = len(re.findall(f"[{UNSPACED}]", answer))  # about two characters make a word
    words = len(answers.PROSE.findall(re.sub(f"[{UNSPACED}]", " ", answer))) + unspaced // 2
    is_text = "\n" in answer and answer == text and "\\" not in text
    is_long = len(answer) > answers.MAX_LENGTH or words > MAX_WORDS
    is_sentence = answer == text and (
        re.fullmatch(r"[A-Z][a-z]+( [a-z]+)+ .*\d.*\.", answer)
        or (words > 2 and answer[-1] in "。！？")
    )
    if is_text or is_long or is_sentence:
        raise Unusable(f"its answer is a text without \\boxed{{}} or ####: {answer!r:.60}")
    if task == "multiply" and answers.exact_value(answer) is None:
        raise Unusable(f"its answer is no number: {answer!r:.60}")
    return answer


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
    elif isinstance(value, list) and all(isinstance(x, dict) for x in value):  # an object for each
        pairs = [pair for item in value for pair in item.items() if pair[1] is not None]
        labels, value = [label for label, _ in pairs], [text for _, text in pairs]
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


def each_answer(answer: Any, choices: Choices) -> list[Any]:
    """Several choices may be right. They are listed, or each choice has a 0 or a 1."""
    several = answer if answer in choices.texts else listed(answer)
    if isinstance(several, list) and [x in (0, 1) for x in several] == [True] * len(choices.texts):
        several = list(itertools.compress(LETTERS, several))
    return several if isinstance(several, list) and several else [answer]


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
    raise Unusable(f"its answer is none of its choices: {answer!r:.60}")


def lettered(choices: Choices) -> str:
    return "\n".join(f"{x}. {text}" for x, text in zip(LETTERS, choices.texts, strict=False))
