"""From a file's records to rows: which column holds what, and which task a row belongs to."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from config import Config, UserError, derive_seed, require
from reading import readers
from reading import rows as parsing
from reading.readers import Notify, Record, column_key
from reading.rows import Row, Unusable
from support import answers
from tasks import (
    OWN_REPLY,
    SOLUTIONS,
    TASKS,
    TAUGHT,
    UNGRADED,
    WHOLE_ROW,
    Columns,
    Fields,
    multiple_choice,
    parse_question,
    pose,
    task_named,
    ungraded_row,
)

MOST_SKIPPED = 100_000  # unusable rows, beyond 100 for each usable one
ROWS_TO_CHECK = 32  # of each file, at start-up
QUESTIONS = ("question", "problem", "problem_description")
# These are read as the question only where there is no prompt.
OTHER_QUESTIONS = ("instruction", "query", "question_content", "description", "text", "input")
SHARED_COLUMNS: Columns = {
    "prompt": ("prompt", "messages", "conversations", "complete_prompt"),
    "question": QUESTIONS + OTHER_QUESTIONS,
    "body": ("body", "context", "passage", "article", "table"),  # goes before the question
    "input": ("input",),  # goes after an instruction
    "images": ("images", "image", "image_url", "image_1", "picture", "figure", "audio", "video"),
    "task": ("task",),
    "reply": (),  # only if data.columns names it; see rows.own_reply
    "data_source": ("data_source",),  # these three are verl's and TinyZero's
    "ability": ("ability",),
    "reward_model": ("reward_model",),
}
COLUMNS = SHARED_COLUMNS | {
    name: keys for task in TASKS.values() for name, keys in task.columns.items()
}
CHOICE_COLUMN = re.compile(r"(?i)(option|choice)[_ ]?[a-j\d]|[a-j]")
WRONG_COLUMN = re.compile(r"(?i)(incorrect.answer|distractor).?\d")
NO_COLUMN = "null"


@cache
def mapped_columns(mappings: tuple[str, ...]) -> dict[str, str]:
    """data.columns, as field -> column key."""
    pairs = [mapping.partition("=") for mapping in mappings]
    for name, _, column in pairs:
        require(
            name.strip() in COLUMNS and column.strip(),
            f"data.columns takes entries like question=MyColumn, for {', '.join(COLUMNS)}",
        )
    return {name.strip(): column_key(column) for name, _, column in pairs}


def known_columns(mappings: list[str]) -> set[str]:
    return {*itertools.chain(*COLUMNS.values()), *mapped_columns(tuple(mappings)).values()}


@lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], mappings: tuple[str, ...]) -> dict[str, str]:
    """Field -> the name of the column that holds it."""
    mapped, found = mapped_columns(mappings), {}
    taken = [key for meaning, key in mapped.items() if meaning != "reply"]  # it may hold the gold
    for meaning, usual in COLUMNS.items():
        free = [key for key in usual if key not in taken]
        keys = [mapped[meaning]] if meaning in mapped else free
        matches = [name for key in keys for name in names if column_key(name) == key]
        if matches:
            twins = [name for name in matches if column_key(name) == column_key(matches[0])]
            require(len(twins) == 1, f"the columns {twins} have the same name")
            found[meaning] = matches[0]
        elif mapped.get(meaning, NO_COLUMN) != NO_COLUMN:
            raise UserError(f"data.columns names the column {keys}, but there are only {[*names]}")
    asking = column_key(found.get("question", ""))
    if "question" in mapped and "prompt" not in mapped:  # or it would win over the user's choice
        found.pop("prompt", None)
    elif "prompt" in found and asking in OTHER_QUESTIONS and "question" not in mapped:
        del found["question"]
    if "input" not in mapped and (asking not in OTHER_QUESTIONS[:-1] or "question" not in found):
        found.pop("input", None)
    if "nums" in found and "target" in found and found.get("answer") == found["target"]:
        del found["answer"]
    return found


class Layout(NamedTuple):
    """What follows from the columns' names alone, and so need not be found for each row."""

    columns: dict[str, str]  # by field
    choices: list[str]  # where each choice has a column of its own
    wrong: list[str]  # where only the wrong ones have, beside the answer's
    has_solution: bool  # in place of a bare answer
    verls: list[str]  # the fields that verl's ground truth fills
    is_padded: bool  # some name has spaces around it


@lru_cache(maxsize=256)
def layout_of(names: tuple[str, ...], mappings: tuple[str, ...]) -> Layout:
    columns, mapped = find_columns(names, mappings), mapped_columns(mappings)
    choices = sorted(name for name in names if CHOICE_COLUMN.fullmatch(name.strip()))
    is_open = "choices" not in columns | mapped
    has_choices = len(choices) > 2 or (len(choices) == 2 and len(choices[0]) > 2)  # not just A, B
    return Layout(
        columns,
        choices if is_open and has_choices else [],
        wrong=[name for name in names if is_open and WRONG_COLUMN.fullmatch(name.strip())],
        has_solution=column_key(columns.get("answer", "")) in SOLUTIONS,
        verls=[name for name in ("answer", "tests") if name not in mapped],
        is_padded=any(name != name.strip() for name in names),
    )


def fields_of(record: Record, layout: Layout) -> Fields:
    cells = record.columns
    fields: Fields = {"semicolons": record.semicolons, "is_solution": layout.has_solution}
    for name, column in layout.columns.items():
        fields[name] = cells[column]
    # Columns named a, b and c may as well hold a problem's numbers.
    if layout.choices and (layout.choices[0] != "a" or str(fields.get("answer")).isalpha()):
        fields["choices"] = [cells[name] for name in layout.choices]
        while fields["choices"] and fields["choices"][-1] in (None, ""):
            fields["choices"].pop()
    elif layout.wrong and not parsing.is_blank(fields.get("answer")):
        right = parsing.text_of(fields["answer"])
        texts = {right, *(parsing.text_of(cells[name]) for name in layout.wrong)} - {""}
        fields["choices"] = sorted(
            texts, key=lambda text: derive_seed(fields.get("question"), text)
        )
        fields["answer"], fields["label"] = None, parsing.LETTERS[fields["choices"].index(right)]
    verl = fields.get("reward_model")
    if not isinstance(verl, dict):
        verl = parsing.listed(verl)
    if isinstance(verl, dict):
        truth, fields["is_solution"] = verl.get("ground_truth"), False
        for name in layout.verls:
            fields[name] = truth
        if isinstance(truth, dict) and "numbers" in truth:
            fields["nums"], fields["target"] = truth["numbers"], truth.get("target")
        elif isinstance(extra := parsing.listed(cells.get("extra_info")), dict):
            for name in extra.keys() & {"question", "reference"}:
                fields[name] = fields.get(name) or extra[name]
    return fields


def parse_row(record: Record, config: Config) -> Row:
    layout = layout_of(tuple(record.columns), tuple(config.data.columns))
    fields = fields_of(record, layout)
    if "images" in fields and parsing.is_media(fields["images"]):
        column = layout.columns["images"]
        raise Unusable(
            f"it has images or the like in the column {column}, and models get text only"
        )
    if config.algo.uses_rewards:
        row = graded_row(fields, config)
    else:
        row = row_to_teach(record, fields, config)

    cells = record.columns
    others = {name.strip(): cells[name] for name in cells} if layout.is_padded else cells.copy()
    has_functions = config.reward.function or config.reward.terms or config.rollout.env
    if has_functions:  # which may want a column as it was
        for name in others.keys() & {"answer", "prompt", *row}:
            if others[name] not in (None, row.get(name)):
                others[f"raw_{name}"] = others[name]
    others.pop("answer", None)
    others.pop("prompt", None)
    others.pop(OWN_REPLY, None)
    others.pop(TAUGHT, None)
    others.update(row)
    if config.rollout.env and row["task"] == "custom":
        filled = (name for name in cells if cells[name] not in (None, ""))
        named = [(column_key(name), str(cells[name]).split()) for name in filled]
        others[WHOLE_ROW] = f"{derive_seed(sorted(named)):016x}"
    return others


def graded_row(fields: Fields, config: Config) -> Row:
    task, has_own_grader = choose_task(fields, config), not config.grades_by_task
    try:
        row = task_named(task).parse(fields, config)
    except Unusable:
        is_guess = "prompt" in fields and not config.data.task
        if not (has_own_grader and (is_guess or "reward_model" in fields)):
            raise
        task, row = "custom", parse_question(fields, config)  # it reads its own shapes
    row["task"] = task
    if prompt := parsing.supplied_prompt(row.pop("prompt", fields.get("prompt"))):
        if isinstance(prompt, list) and "answer" in row:
            prompt = parsing.without_answer(prompt, row["answer"])
        row["prompt"] = prompt
        if has_own_grader and task != "custom":
            row["keeps_prompt"] = True
    if "question" in row:
        row["question"] = row["question"] or parsing.question_in(prompt)
        pose(row)
    return row


def row_to_teach(record: Record, fields: Fields, config: Config) -> Row:
    """As RL has it, wherever RL can use it, so that both hold out and evaluate the same rows."""
    reply, mappings = reply_in(record, fields, config), tuple(config.data.columns)
    column = find_columns(tuple(record.columns), mappings).get("prompt", "")
    asked = fields.get("prompt")
    if reply and reply.before and "question" not in mapped_columns(mappings):
        asked = reply.before
    elif column_key(column) in parsing.CHATS and parsing.ends_in_reply(asked):
        asked = parsing.turns_of(asked)[:-1] or None  # another reply, not this one's first words
    try:
        row = graded_row(fields, config)
    except Unusable:
        row = ungraded_row(fields, asked)
    if not (reply and config.algo.is_supervised):
        return row
    if row["task"] != UNGRADED:
        task, text = task_named(row["task"]), answers.after_thinking(reply.text)
        is_marked = (answers.last_code if task.runs_programs else answers.final_answer)(text)
        # RL's prompt may be another column's, or may end in the first words of a reply.
        is_elsewhere = asked is reply.before and reply.column != column
        is_begun = asked is not fields.get("prompt") and parsing.ends_in_reply(row.get("prompt"))
        if is_elsewhere or is_begun or not (is_marked or row["task"] == "custom"):
            with suppress(Unusable):  # a puzzle has no words but ours
                row[TAUGHT] = ungraded_row(fields, asked) | {OWN_REPLY: reply.text}
    return row | {OWN_REPLY: reply.text}


def reply_in(record: Record, fields: Fields, config: Config) -> parsing.OwnReply | None:
    has_gold = bool(fields.keys() & {"answer", "nums", "tests"})
    mapped = mapped_columns(tuple(config.data.columns))
    with suppress(Unusable):
        found = parsing.own_reply(record.columns, mapped, has_gold)
        if found and found.text not in (fields.get("question"), fields.get("prompt")):
            return found
    return None


def unused_reply(record: Record, config: Config) -> str | None:
    """The column of a reply that this run does not train on."""
    layout = layout_of(tuple(record.columns), tuple(config.data.columns))
    reply = reply_in(record, fields_of(record, layout), config)
    return reply.column if reply and not config.algo.is_supervised else None


def unused_columns(record: Record, row: Row, config: Config) -> list[str]:
    cells, mapped = record.columns, mapped_columns(tuple(config.data.columns))
    layout = layout_of(tuple(cells), tuple(config.data.columns))
    columns = layout.columns
    read = {*SHARED_COLUMNS, *task_named(row["task"]).columns}
    if row["task"] == "custom" and "body" not in mapped:
        read -= {"body"}
    if "prompt" in row and str(row.get("question"))[:40] not in parsing.question_in(row["prompt"]):
        read -= {"question"}
    if row["task"] == UNGRADED:
        read |= {"choices"}
    if "choices" not in fields_of(record, layout):
        read -= {"choices", "label"}
    used = [columns[name] for name in read if name in columns]
    used += layout.choices + layout.wrong if "choices" in read else []
    if OWN_REPLY in row and (reply := reply_in(record, fields_of(record, layout), config)):
        used.append(reply.column)
    unused = [name for name in cells if name not in used]
    pair = [column_key(columns.get(name, "")) for name in ("question", "answer")]
    if pair == ["input", "output"] and "question" not in mapped:  # perhaps of a program
        longer = [name for name in unused if len(str(cells[name])) > len(row["question"])]
        require(
            not longer,
            f"the question may be in {longer} as well as in input: say where, as in "
            "data.columns=[question=A,input=B]",
        )
    return unused


def choose_task(fields: Fields, config: Config) -> str:
    """What the row says of itself, else data.task, else what its columns suggest."""
    if isinstance(fields.get("task"), str) and fields["task"] in TASKS:
        return fields["task"]
    if "reward_model" in fields:
        for label in (fields.get("data_source"), fields.get("ability")):
            if task := task_of_source(str(label)):
                return task
    if config.data.task:
        return config.data.task
    is_puzzle = fields.get("nums") is not None and "target" in fields
    if not config.grades_by_task and (fields.get("question") or not is_puzzle):
        return "custom"
    if is_puzzle:
        return "countdown"
    if "reward_model" in fields:
        raise UserError(
            f"no grader is known for the data_source {fields.get('data_source')!r}: set data.task "
            "or reward.function"
        )
    return "code" if fields.get("tests") else "math"


@lru_cache(maxsize=256)
def task_of_source(label: str) -> str | None:
    patterns = {name: task.sources for name, task in TASKS.items() if task.sources}
    return next((name for name in patterns if re.search(patterns[name], label, re.I)), None)


def usable_rows(
    source: str, split: str, config: Config, notify: Notify, passed: list[Record] | None = None
) -> Iterator[tuple[str, Row]]:
    """Each row, with its place. The others are counted. `passed` are the source's, if in memory."""
    usable = skipped = several = ungraded = 0
    example, has_bare_questions, replies = "", False, None
    unused: dict[object, list[str]] = {}  # for each task and set of columns, by its first row
    known = known_columns(config.data.columns)
    records = readers.read(source, split, known, notify) if passed is None else iter(passed)
    records, config = with_choice_reading(source, records, config, notify)
    for record in records:
        try:
            row = parse_row(record, config)
        except Unusable as error:
            skipped += 1
            example = example or f"{record.place}: {error}"
            columns = list(record.columns)
            require(
                skipped <= MOST_SKIPPED + 100 * usable,
                f"{source}: only {usable:,} of the first {skipped + usable:,} rows are usable: "
                f"see {example}",
            )
        except UserError as error:
            raise UserError(f"{source}: {record.place}: {error}") from None
        else:
            usable += 1
            if row["task"] == "custom":
                has_bare_questions |= "prompt" not in row
            elif type(row.get("answer")) is list:
                several += 1
            ungraded += row["task"] == UNGRADED
            if split == "train" and not replies and usable <= ROWS_TO_CHECK:
                replies = unused_reply(record, config)
            layout = row["task"], *record.columns
            if layout not in unused:
                with blamed(source):
                    unused[layout] = unused_columns(record, row, config)
            yield record.place, row
    require(usable or skipped, f"{source} has no rows")
    if not usable:
        raise UserError(
            f"{source} has no usable row. {example[0].upper()}{example[1:]}. Its columns are "
            f"{columns!r:.300}; name others with data.columns=[question=A,answer=B] or "
            "[tests=C], drop one as in [images=null], or give your own grader as reward.function"
        )
    if skipped:
        notify(f"{source}: skipped {skipped:,} unusable row(s), such as {example}")
    if names := ", ".join(dict.fromkeys(itertools.chain(*unused.values()))):
        but = " but by your grader" if config.reward.functions else ""
        but = " but by the environment" if config.rollout.env else but
        notify(f"{source}: columns left unused{but}: {names}. See data.columns")
    if replies:
        notify(f"{source}: this run does not train on the replies in {replies}. algo/sft does")
    if ungraded:
        notify(
            f"{source}: {ungraded:,} row(s) mark no answer: they are put as they stand, ungraded"
        )
    if several:
        notify(f"{source}: {several:,} row(s) have a list of answers, any one of which is paid")
    is_worded = config.data.task or "{question}" in str(config.data.prompt)
    if has_bare_questions and not is_worded and not config.rollout.env:
        notify(
            f"{source}: with reward.function and no data.task, questions are put as they stand, "
            "without the instruction to box the answer. For that, set data.task=math"
        )


@contextmanager
def blamed(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def with_choice_reading(
    source: str, records: Iterator[Record], config: Config, notify: Notify
) -> tuple[Iterator[Record], Config]:
    """Whether an answer of 2 means B, C or the choice "2" is for the whole file to say."""

    def fields_in(record: Record) -> Fields:
        return fields_of(record, layout_of(tuple(record.columns), tuple(config.data.columns)))

    first = list(itertools.islice(records, 1))
    records, posed = itertools.chain(first, records), list[Any]()
    is_open = config.data.choice_answers == "auto" and (config.data.task or config.grades_by_task)
    with blamed(source):
        if not (first and is_open and "choices" in fields_in(first[0])):
            return records, config
    everything = list(records)
    with blamed(source):
        for record in everything:
            with suppress(Unusable):
                pair = multiple_choice(fields_in(record))
                posed += [pair] if pair and parsing.readings(*pair) else []
        reading: Any = parsing.choice_reading(posed)
    if reading != "text" and any(reading in parsing.readings(*pair) for pair in posed):
        notify(
            f"{source}: an answer of {reading[-1]} is taken for the first choice. If that is "
            "wrong, set data.choice_answers"
        )
    return iter(everything), replace(config, data=replace(config.data, choice_answers=reading))
