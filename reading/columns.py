"""From a record's cells to its fields: which column holds what. Imports no torch."""

import itertools
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from config import UserError, derive_seed, require
from reading import conversation, programs
from reading.conversation import CHATS, THOUGHTS, OwnReply
from reading.readers import Record, column_key
from reading.rows import (
    LETTERS,
    WORD,
    Lost,
    Unusable,
    holds,
    is_blank,
    is_media,
    listed,
    passages,
    text_of,
)
from tasks import SOLUTIONS, TASKS, Columns, Fields

SURE_QUESTIONS = ("question", "problem", "problem_description")
QUESTIONS = (*SURE_QUESTIONS, "instruction", "query", "question_content")
VAGUE_QUESTIONS = ("description", "text", "input")  # beside a prompt, these may be anything
REPLIES = ("reply", "completion", "response", "output", "solution", "answer")
PARTS: Columns = {  # of a problem, around its question
    "body": ("body", "context", "passage", "article", "table"),
    "input": ("input",),  # after an instruction
    "input_format": ("input_format",),
    "output_format": ("output_format",),
    "starter_code": ("starter_code",),
}
SHARED_COLUMNS: Columns = {
    "prompt": ("prompt", *CHATS, "complete_prompt"),
    "question": QUESTIONS + VAGUE_QUESTIONS,
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "images": ("images", "image", "image_url", "image_1", "picture", "figure", "audio", "video"),
    "task": ("task",),
    "data_source": ("data_source",),  # these three are verl's and TinyZero's
    "ability": ("ability",),
    "reward_model": ("reward_model",),
}
COLUMNS = SHARED_COLUMNS | PARTS | {"reply": (), "thought": THOUGHTS}  # see `reply_in`
COLUMNS |= {name: keys for task in TASKS.values() for name, keys in task.columns.items()}
REPEATED = ("body", "input", "hidden_tests")  # fields that take all their columns, as a list
POSING = {*COLUMNS["prompt"], *COLUMNS["question"], *COLUMNS["nums"]}
CHOICE_COLUMN = re.compile(r"(?i)(option|choice)[_ ]?[a-j\d]|[a-j]")
WRONG_COLUMN = re.compile(r"(?i)(incorrect.answer|distractor).?\d")
LABEL = re.compile(r"[A-Za-z_-]+( [A-Za-z_-]+)?|\d")  # as `reasoning: off` is, and no thought
NO_COLUMN = "null"


@cache
def mapped_columns(mappings: tuple[str, ...]) -> dict[str, list[str]]:
    """data.columns, by field."""
    mapped: dict[str, list[str]] = {}
    for mapping in mappings:
        name, _, column = map(str.strip, mapping.partition("="))
        require(
            name in COLUMNS and column,
            f"data.columns takes entries like question=MyColumn, for {', '.join(COLUMNS)}",
        )
        before = mapped.get(name, []) if name in (*REPEATED, "choices") else []
        mapped[name] = [] if column_key(column) == NO_COLUMN else [*before, column]
    return mapped


def known_columns(mappings: list[str]) -> set[str]:
    named = [*itertools.chain(*mapped_columns(tuple(mappings)).values())]
    outermost = (name.partition(".")[0] for name in named)
    return {*itertools.chain(*COLUMNS.values()), *map(column_key, [*named, *outermost])}


def matching(key: str, names: Sequence[str], is_exact: bool = False) -> list[str]:
    """The column of that name, if any. Case and spacing count only between two that are alike."""
    found = [name for name in names if column_key(name) == column_key(key)]
    if is_exact and key in found:
        return [key]
    require(len(found) < 2, f"the columns {found} have the same name: choose one in data.columns")
    return found


# --- Nested columns -------------------------------------------------------------------------------
@lru_cache(maxsize=256)
def nesting_of(names: tuple[str, ...], mappings: tuple[str, ...]) -> tuple[list[str], bool]:
    """The paths like a.b in data.columns, and whether the question has to be looked for."""
    mapped, keys = mapped_columns(mappings), set(map(column_key, names))
    paths = [n for n in itertools.chain(*mapped.values()) if "." in n and column_key(n) not in keys]
    return paths, not (keys & POSING or any(map(mapped.get, ("prompt", "question", "nums"))))


def cells_of(record: Record, mappings: tuple[str, ...]) -> dict[str, Any]:
    """With the nested values that data.columns names, and the object that has the question."""
    cells = record.columns
    paths, is_hidden = nesting_of(tuple(cells), mappings)
    if is_hidden:
        objects = (inner for inner in map(listed, cells.values()) if isinstance(inner, dict))
        cells = next((o for o in objects if POSING & {column_key(str(k)) for k in o}), {}) | cells
    return cells | {path: at_path(record.columns, path) for path in paths} if paths else cells


def at_path(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = listed(value)
        if is_blank(value):
            return None
        if isinstance(value, list):
            value = {str(n): item for n, item in enumerate(value)} | {"-1": value[-1]}
        names = list(value) if isinstance(value, dict) else []
        found = matching(key, names, is_exact=True)
        require(found, f"data.columns names {path}, but in place of {key} there are {names!r:.300}")
        value = value[found[0]]
    return value


# --- Fields ---------------------------------------------------------------------------------------
class Layout(NamedTuple):
    """What follows from the columns' names alone, and so need not be found for each row."""

    columns: dict[str, list[str]]  # by field
    mapped: dict[str, list[str]]  # data.columns
    keys: dict[str, str]  # of each field's first column
    choices: list[str]  # where each choice has a column of its own
    wrong: list[str]  # where only the wrong ones have, beside the answer's
    tests: list[str]  # others whose names speak of tests
    replies: list[tuple[str, str]]  # that may hold one, each after the usual name it stands for


@lru_cache(maxsize=256)
def layout_of(names: tuple[str, ...], mappings: tuple[str, ...]) -> Layout:
    mapped, columns = mapped_columns(mappings), dict[str, list[str]]()
    for meaning, keys in mapped.items():
        columns[meaning] = [name for key in keys for name in matching(key, names, is_exact=True)]
        if len(columns[meaning]) < len(keys):
            raise UserError(f"data.columns names the column {keys}, but there are only {[*names]}")
    taken = {name for meaning in columns.keys() - {"reply"} for name in columns[meaning]}
    free = [name for name in names if name not in taken]  # a reply's column may hold the gold too
    for meaning, usual in COLUMNS.items():
        found = (name for key in usual for name in matching(key, free))
        if meaning not in mapped:
            columns[meaning] = list(itertools.islice(found, None if meaning in REPEATED else 1))
    asking = column_key("".join(columns["question"]))
    if "input" not in mapped and asking in ("", "input", *SURE_QUESTIONS):
        columns["input"] = []
    if columns["nums"] and columns["answer"] == columns["target"]:
        columns["answer"] = []

    chats = [("prompt" if column_key(n) == "prompt" else CHATS[0], n) for n in columns["prompt"]]
    offered = free + (columns["answer"] if "answer" in mapped else [])
    replies = [(key, n) for key in (*CHATS, *REPLIES) for n in offered if column_key(n) == key]
    read = set(itertools.chain(*columns.values()))
    tests = [name for name in free if name not in read and re.search("(?i)test|_output", name)]
    choices = sorted(name for name in free if CHOICE_COLUMN.fullmatch(name.strip()))
    has_choices = len(choices) > 2 or (len(choices) == 2 and len(choices[0]) > 2)  # not just A, B
    is_open = not columns["choices"] and "choices" not in mapped
    return Layout(
        {meaning: found for meaning, found in columns.items() if found},
        mapped,
        {meaning: column_key(found[0]) for meaning, found in columns.items() if found},
        choices if is_open and has_choices else [],
        [name for name in free if is_open and WRONG_COLUMN.fullmatch(name.strip())],
        tests if columns["tests"] and "hidden_tests" not in mapped else [],
        [("reply", name) for name in columns["reply"]] if "reply" in mapped else replies + chats,
    )


def fields_of(cells: dict[str, Any], layout: Layout, delimiter: str) -> Fields:
    """The same under any task, grader and objective. `prompt` is a text, or all its messages."""
    fields: Fields = {"delimiter": delimiter, "is_solution": layout.keys.get("answer") in SOLUTIONS}
    fields["is_chat"] = layout.keys.get("prompt") in CHATS
    for name, columns in layout.columns.items():
        is_list = name in REPEATED or len(columns) > 1
        fields[name] = [cells[column] for column in columns] if is_list else cells[columns[0]]
    if "images" in fields and is_media(fields["images"]):
        column = layout.columns["images"][0]
        raise Unusable(
            f"it has images or the like in the column {column}, and models get text only"
        )
    if more := [cells[name] for name in further_tests(cells, layout)]:
        fields["hidden_tests"] = fields.get("hidden_tests", []) + more
    if layout.choices or layout.wrong:
        gather_choices(fields, cells, layout)
    if "prompt" in fields and "question" in fields:
        choose_between(fields, layout)
    if conversation.turns_of(fields.get("question")) and not fields.get("prompt"):
        fields["prompt"] = fields.pop("question")
    read_prompt(fields)
    take_from_first_turn(fields, cells, layout)
    if isinstance(verl := listed(fields.get("reward_model")), dict):
        truth, fields["is_solution"] = verl.get("ground_truth"), False
        fields |= {name: truth for name in ("answer", "tests") if name not in layout.mapped}
        if isinstance(truth, dict) and "numbers" in truth:
            fields["nums"], fields["target"] = truth["numbers"], truth.get("target")
        elif isinstance(extra := listed(cells.get("extra_info")), dict):
            for name in extra.keys() & {"question", "reference"}:
                fields[name] = fields.get(name) or extra[name]
    return fields


def take_from_first_turn(fields: Fields, cells: dict[str, Any], layout: Layout) -> None:
    """A conversation's tools; and its system prompt, where another column has its question."""
    for chat in (cells[name] for key, name in layout.replies if key in CHATS):
        for turn in conversation.turns_of(chat)[:1]:
            found = {"tools": turn.get("tools") or turn.get("functions")}
            if turn.get("role") == "system" and isinstance(fields.get("prompt"), str):
                is_plain = not conversation.CHAT_MARKUP.search(fields["prompt"])
                found["system"] = conversation.words_of(conversation.read_turn(turn)) * is_plain
            for name in found.keys() - layout.mapped.keys():
                fields[name] = fields.get(name) or found[name]


def further_tests(cells: dict[str, Any], layout: Layout) -> list[str]:
    """Beside asserts, a column like `input_output` only lists their cases again."""
    if not layout.tests:
        return []
    has_cases = programs.are_cases(cells[layout.columns["tests"][0]])
    names = (name for name in layout.tests if has_cases or "test" in name.lower())
    return [name for name in names if programs.may_be_tests(cells[name])]


def gather_choices(fields: Fields, cells: dict[str, Any], layout: Layout) -> None:
    # Columns named a, b and c may as well hold a problem's numbers.
    if layout.choices and (layout.choices[0] != "a" or str(fields.get("answer")).isalpha()):
        fields["choices"] = [cells[name] for name in layout.choices]
        while fields["choices"] and fields["choices"][-1] in (None, ""):
            fields["choices"].pop()
    elif layout.wrong and not is_blank(fields.get("answer")):
        right, question = text_of(fields["answer"]), fields.get("question")
        texts = {right, *(text_of(cells[name]) for name in layout.wrong)} - {""}
        fields["choices"] = sorted(texts, key=lambda text: derive_seed(question, text))
        fields["answer"], fields["label"] = None, LETTERS[fields["choices"].index(right)]


def choose_between(fields: Fields, layout: Layout) -> None:
    """Of a prompt and a question, one is posed. It must hold the other, unless that is code."""
    prompt, question = fields["prompt"], fields["question"]
    is_chosen = "question" in layout.mapped and "prompt" not in layout.mapped
    is_named = "question" in layout.mapped or layout.keys["question"] in SURE_QUESTIONS
    has_words = isinstance(question, str) and len(WORD.findall(question[:200])) > 2
    is_code = "tests" in fields and isinstance(prompt, str) and programs.is_starter(prompt)
    poses = is_code and programs.is_stub(prompt) and programs.is_described(prompt)
    if is_code and has_words and (is_named or not poses):
        fields["preamble"] = fields.pop("prompt")  # it runs before the program
        if programs.is_stub(prompt) and is_blank(fields.get("starter_code")):
            fields["starter_code"] = prompt
    elif is_chosen or is_blank(prompt):
        del fields["prompt"]
    else:
        is_text = isinstance(question, str | int | float) and not is_blank(question)
        if is_text and not poses and (is_named or layout.keys["question"] in QUESTIONS):
            fields["must_hold"] = str(question)
        if not is_named:
            del fields["question"]


def read_prompt(fields: Fields) -> None:
    if turns := conversation.turns_of(fields.get("prompt")):
        if isinstance(turns[-1], dict) and turns[1:] and "ground_truth" in turns[-1]:
            *turns, last = turns  # Open-Reasoner-Zero's end in the gold
            truth = last["ground_truth"]
            fields.setdefault("answer", truth.get("value") if isinstance(truth, dict) else truth)
        fields["prompt"] = conversation.messages_of(turns)
    elif "prompt" in fields:
        fields["prompt"] = str(fields["prompt"]) if text_of(fields["prompt"]) else None
    question = fields.pop("must_hold", None)
    if question and fields["prompt"]:
        text = conversation.words_of(fields["prompt"]) if turns else fields["prompt"]
        if not holds(text, question):
            raise Lost(
                f"its prompt does not hold its question: {question!r:.60}: choose one, with "
                "data.columns=[prompt=null] or [question=null], or join them as [body=A,question=B]"
            )


def reply_in(cells: dict[str, Any], layout: Layout, fields: Fields) -> OwnReply | None:
    """With the thought that a column of its own holds."""
    thought = fields.get("thought")
    thought = passages([thought]) if isinstance(thought, str | list) else ""
    if "thought" not in layout.mapped and LABEL.fullmatch(thought):
        thought = ""
    has_gold = bool(fields.keys() & {"answer", "nums", "tests"})
    offered = [(key, column, cells[column]) for key, column in layout.replies]
    reply = conversation.own_reply(offered, has_gold, has_thought=bool(thought))
    if reply is None or reply.turns[-1]["content"] in map(fields.get, ("question", "prompt")):
        return None
    last = conversation.with_thought_apart(reply.turns[-1])
    if thought and conversation.THOUGHT not in last and thought not in last["content"]:
        reply.turns[-1] = last | {conversation.THOUGHT: thought}
    return reply
