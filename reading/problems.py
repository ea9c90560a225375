"""From a file's records to rows, each with its task and all its parts. Imports no torch.

A row that cannot be used, or of which a part would be lost, is skipped and counted by its cause.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from config import TASK_TERM, Config, UserError, derive_seed, require
from reading import columns, conversation, gym, readers
from reading import rows as parsing
from reading.columns import Layout
from reading.conversation import CHAT_MARKUP, Prompt, as_prompt, question_in
from reading.readers import Notify, Record, column_key
from reading.rows import SOURCE, Lost, Row, Unusable
from support import answers
from tasks import (
    EARLIER,
    NO_REPLY,
    OWN_REPLY,
    OWN_TOOLS,
    TASKS,
    TAUGHT,
    UNGRADED,
    WHOLE_ROW,
    Fields,
    multiple_choice,
    parse_question,
    shown_choices,
    task_named,
)

MOST_SKIPPED = 100_000  # unusable rows, beyond 100 for each usable one
MOST_CAUSES = 8  # that are told apart
ROWS_TO_CHECK = 32  # of each file, at start-up
RESERVED = ("answer", "prompt", SOURCE, EARLIER, OWN_TOOLS, OWN_REPLY, NO_REPLY, TAUGHT)  # of a row
LEAVE_TO_OTHERS = "For other terms to grade it, limit `task` to its own sources in reward.sources"
GAPS = {"<image>": "images, and models get text only", "number0": "a number"}


# --- A row ----------------------------------------------------------------------------------------
def read_fields(record: Record, config: Config) -> tuple[dict[str, Any], Layout, Fields]:
    mappings = tuple(config.data.columns)
    cells = columns.cells_of(record, mappings)
    layout = columns.layout_of(tuple(cells), mappings)
    return cells, layout, columns.fields_of(cells, layout, record.delimiter)


def parse_row(record: Record, config: Config) -> Row:
    cells, layout, fields = read_fields(record, config)
    if config.algo.uses_rewards:
        row = graded_row(fields, config)
    else:
        row = row_to_teach(cells, layout, fields, config)

    others = {name.strip(): value for name, value in record.columns.items()}
    if config.reward.function or config.reward.terms or config.rollout.env:
        for name in others.keys() & {*RESERVED, *row}:  # which may want a column as it was
            if others[name] not in (None, row.get(name)):
                others[f"raw_{name}"] = others[name]
    for name in RESERVED:
        others.pop(name, None)
    others.update(row)
    if config.rollout.env and row["task"] == "custom":
        filled = (pair for pair in record.columns.items() if pair[1] not in (None, ""))
        named = [(column_key(name), str(value).split()) for name, value in filled]
        others[WHOLE_ROW] = f"{derive_seed(sorted(named)):016x}"
    return others


def graded_row(fields: Fields, config: Config) -> Row:
    task, has_own_grader = choose_task(fields, config), not config.grades_by_task
    try:
        row = task_named(task).parse(fields, config)
    except Unusable:
        is_guess = not config.data.task or "reward_model" in fields
        if not (has_own_grader and is_guess and fields.keys() & {"prompt", "question"}):
            raise
        task, row = "custom", parse_question(fields, config)  # it reads its own shapes
    prompt = row.pop("prompt", fields.get("prompt"))
    prompt = conversation.without_solution(prompt, row.get("answer"), fields["is_chat"], config)
    if prompt and (task == UNGRADED or (has_own_grader and task != "custom")):
        row["keeps_prompt"] = True
    return posed(row | {"task": task}, fields, as_prompt(prompt))


def ungraded_row(fields: Fields, asked: Prompt, config: Config) -> Row:
    """The row's own words, with no instruction added."""
    row = task_named(UNGRADED).parse(fields, config) | {"task": UNGRADED, "keeps_prompt": True}
    prompt = as_prompt(asked)
    if isinstance(asked, list) and isinstance(prompt, str) and not CHAT_MARKUP.search(prompt):
        row["question"], prompt = prompt, None  # a user's turn, which a base model gets as such
    return posed(row, fields, prompt)


def posed(row: Row, fields: Fields, prompt: Prompt) -> Row:
    """With all parts of its problem around the question or prompt, unless that has them already."""
    before, after, hints = row.pop("before", ""), row.pop("after", []), row.pop("hints", [])
    earlier = conversation.earlier_turns(fields.get("system"), fields.get("history"))

    def is_in(part: str, text: str) -> bool:  # a short one, such as "1", may be there by chance
        return part in text if len(part.split()) > 2 else part in text.splitlines()

    def whole(text: str) -> str:
        first, *last = ("" if is_in(part, text) else part for part in (before, *after, *hints))
        return "\n\n".join(filter(None, [first, text, *last]))

    if "question" in row:
        row["question"] = row["question"] or question_in(prompt)
        for gap, what in GAPS.items():
            if gap in row["question"]:
                raise Unusable(f"its question has {gap} in the place of {what}")
        row["question"] = whole(row["question"])
    has_parts = before or any(after) or hints
    if (has_parts or earlier) and isinstance(prompt, str) and CHAT_MARKUP.search(prompt):
        for part in (before, *after, *(turn["content"] for turn in earlier)):
            if not parsing.holds(prompt, part):
                raise Lost(
                    "its prompt has chat markup, so its other parts cannot be added: "
                    f"{part!r:.60}: turn one off, as in data.columns=[prompt=null] or [body=null]"
                )
        earlier = []
    elif prompt and has_parts:
        if isinstance(prompt, str):
            prompt = whole(prompt)
        else:
            if fields["is_chat"] and not is_in(before, conversation.words_of(prompt)):
                prompt = conversation.with_opening(prompt, before)  # every reply may rest on it
            before = "" if fields["is_chat"] else before
            prompt = conversation.with_last_question(prompt, whole)
    tools = conversation.tools_of(fields["tools"]) if fields.get("tools") else []
    parts = {"prompt": prompt, EARLIER: earlier, OWN_TOOLS: tools}
    return row | {key: part for key, part in parts.items() if part}


def row_to_teach(cells: dict[str, Any], layout: Layout, fields: Fields, config: Config) -> Row:
    """As RL has it, wherever RL can use it, so that both hold out and evaluate the same rows."""
    reply, lack = None, {}
    try:
        reply = columns.reply_in(cells, layout, fields)
    except Unusable as error:
        lack = {NO_REPLY: str(error)}
    prompt, column = fields.get("prompt"), layout.keys.get("prompt")
    asked = conversation.without_solution(prompt, None, fields["is_chat"], config)
    is_elsewhere = False
    if reply and reply.before and "question" not in layout.mapped:
        asked, is_elsewhere = reply.before, column_key(reply.column) != column
    elif fields["is_chat"] and conversation.ends_in_reply(prompt):  # not this one's first words
        asked = conversation.without_reply(prompt, config)
    try:
        row = graded_row(fields, config)
    except Unusable:
        row = ungraded_row(fields, asked, config)
    if not (reply and config.algo.is_supervised):
        return row | lack if config.algo.is_supervised else row

    taught, last = row, reply.turns[-1]
    if row["task"] != UNGRADED:
        find = answers.last_code if task_named(row["task"]).runs_programs else answers.final_answer
        is_marked = row["task"] == "custom" or find(answers.after_thinking(last["content"]))
        # RL's prompt may be another column's, or may end in the first words of a reply.
        is_begun = conversation.ends_in_reply(row.get("prompt"))
        if is_elsewhere or not is_marked or (is_begun and not conversation.ends_in_reply(asked)):
            with suppress(Unusable):  # a puzzle has no words but ours
                taught = row[TAUGHT] = ungraded_row(fields, asked, config)
    if column == "prompt" and not is_elsewhere and isinstance(taught.get("prompt"), list):
        taught["prompt"] = conversation.as_examples(taught["prompt"])
    is_plain = reply.turns == [conversation.said(last["content"])]
    row[OWN_REPLY] = taught[OWN_REPLY] = last["content"] if is_plain else reply.turns
    return row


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
    return "code" if fields.get("tests") or any(fields.get("hidden_tests", [])) else "math"


@lru_cache(maxsize=256)
def task_of_source(label: str) -> str | None:
    patterns = {name: task.sources for name, task in TASKS.items() if task.sources}
    return next((name for name in patterns if re.search(patterns[name], label, re.I)), None)


# --- A file ---------------------------------------------------------------------------------------
@dataclass
class Skipped:
    """Rows that are left out, by cause."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    lost: int = 0

    def add(self, place: str, error: Unusable) -> None:
        cause = str(error).partition(":")[0]
        if cause not in self.counts and len(self.counts) >= MOST_CAUSES:
            cause = "others"
        self.counts[cause] += 1
        self.examples.setdefault(cause, f"{place}: {error}")
        self.lost += isinstance(error, Lost)

    def __len__(self) -> int:
        return self.counts.total()

    def __str__(self) -> str:
        if len(self.counts) == 1:
            return f"such as {next(iter(self.examples.values()))}"
        each = (
            f"\n  {n:,} such as {self.examples[cause]}" for cause, n in self.counts.most_common()
        )
        return "by cause:" + "".join(each)

    def check(self, source: str, rows: int) -> None:
        require(
            2 * self.lost <= rows,
            f"{source}: {self.lost:,} of {rows:,} row(s) cannot be used as they are meant, {self}",
        )


class NoUsableRow(UserError):
    pass


def rows_for_terms(
    source: str, name: str, split: str, config: Config, notify: Notify, passed: list[Record] | None
) -> Iterator[tuple[str, Row]]:
    """A source that is left to the other terms need not suit a built-in grader."""
    others = [term for term in config.terms if term != TASK_TERM]
    theirs = replace(config, reward=replace(config.reward, function=None, terms=others, weights=[]))
    theirs.data = replace(config.data, task=None)
    if not (others and config.grades_by_task):
        yield from usable_rows(source, split, config, notify, passed)
    elif not config.reward.applies(TASK_TERM, name):
        yield from usable_rows(source, split, theirs, notify, passed)
    else:
        try:
            yield from usable_rows(source, split, config, notify, passed)
        except NoUsableRow as error:
            for place, row in usable_rows(source, split, theirs, notify, passed):
                # Answers that cannot be read: a bonus must not hide that.
                require(parsing.is_blank(row.get("answer")), f"{error}. {LEAVE_TO_OTHERS}")
                yield place, row
            notify(f"warning: {source} has no answers, so the term `task` does not apply to it")


def usable_rows(
    source: str, split: str, config: Config, notify: Notify, passed: list[Record] | None = None
) -> Iterator[tuple[str, Row]]:
    """Each row, with its place. The others are counted. `passed` are the source's, if in memory."""
    if gym.task_of(source):  # data.columns is for the files beside it
        config = replace(config, data=replace(config.data, columns=[]))
    skipped, survey = Skipped(), Survey(config, wants_replies=split == "train")
    known = columns.known_columns(config.data.columns)
    records = readers.read(source, split, known, notify) if passed is None else iter(passed)
    records, config = with_choice_reading(source, records, config, notify)
    for record in records:
        try:
            row = parse_row(record, config)
            survey.add(record, row)
        except Unusable as error:
            skipped.add(record.place, error)
            if len(skipped) > MOST_SKIPPED + 100 * survey.usable:
                raise (UserError if survey.usable else NoUsableRow)(
                    f"{source}: only {survey.usable:,} of the first "
                    f"{len(skipped) + survey.usable:,} rows are usable: see those {skipped}"
                ) from None
        except UserError as error:
            raise UserError(f"{source}: {record.place}: {error}") from None
        else:
            yield record.place, row
    require(survey.usable or skipped, f"{source} has no rows")
    skipped.check(source, survey.usable + len(skipped))
    if not survey.usable:
        example = skipped.examples[skipped.counts.most_common(1)[0][0]]
        raise NoUsableRow(
            f"{source} has no usable row. {example[0].upper()}{example[1:]}. Its columns are "
            f"{list(record.columns)!r:.300}; name others with data.columns=[question=A,answer=B] "
            "or [tests=C], drop one as in [images=null], or give your own grader as reward.function"
        )
    is_mixture = config.reward.sources or (config.data.weights and len(config.terms) > 1)
    if is_mixture and config.grades_by_task and len(skipped) > survey.usable:
        raise UserError(f"{source}: `task` cannot grade most rows, {skipped}. {LEAVE_TO_OTHERS}")
    if skipped:
        notify(f"{source}: skipped {len(skipped):,} unusable row(s), {skipped}")
    with blamed(source):
        for notice in survey.notices():
            notify(f"{source}: {notice}")


class Survey:
    """What a file's usable rows show together: of their reading, and of what it left unused."""

    def __init__(self, config: Config, wants_replies: bool) -> None:
        self.config, self.wants_replies = config, wants_replies
        self.usable = self.ungraded = self.bare = 0
        self.lists = Counter[str]()  # answers that are lists, by their reading
        self.unused: dict[object, list[str]] = {}  # for each task and set of columns
        self.replies: str | None = None  # a column of them that this run does not train on
        self.first: Row = {}
        self.golds = Counter[int]()  # of the rows that have the first one's prompt
        self.added: list[str] = []  # columns that joined the prompt by their names alone

    def add(self, record: Record, row: Row) -> None:
        config, answer = self.config, row.get("answer")
        self.usable += 1
        self.ungraded += row["task"] == UNGRADED
        if row["task"] == "custom":
            self.bare += "prompt" not in row
        elif type(answer) is list:
            self.lists["any one of which is paid"] += 1
        elif answer and answer.startswith("['") and row["task"] != gym.NAME:
            self.lists["which is paid as a whole"] += 1
        if self.wants_replies and self.usable <= ROWS_TO_CHECK and not config.algo.is_supervised:
            with suppress(Unusable):
                reply = columns.reply_in(*read_fields(record, config))
                self.replies = self.replies or (reply.column if reply else None)
        if (layout := (row["task"], *record.columns)) not in self.unused:
            unused = self.unused[layout] = unused_columns(record, row, config)
            self.added += (n for n in added_columns(record, row, config) if n not in unused)
        first = self.first = self.first or row
        words = row.get("prompt") or row.get("question")
        is_same = words == (first.get("prompt") or first.get("question"))
        if words and is_same and row.get(EARLIER) == first.get(EARLIER):
            self.golds[derive_seed([row.get(key) for key in ("answer", "tests", "nums")])] += 1

    def notices(self) -> Iterator[str]:
        config = self.config
        names = ", ".join(dict.fromkeys(itertools.chain(*self.unused.values())))
        has_secret = config.rollout.has_turns or self.first["task"] == "custom"
        require(
            has_secret or not names or len(self.golds) < 2 or 2 * self.golds.total() <= self.usable,
            "most rows have one prompt but different answers, so their problem may be in another "
            f"column ({names}). Name it, as in data.columns=[question=A] or [input=A]",
        )
        if names:
            but = " but by your grader" if config.reward.functions else ""
            but = " but by the environment" if config.rollout.env else but
            yield f"columns left unused{but}: {names}. See data.columns"
        if added := ", ".join(dict.fromkeys(self.added)):
            yield f"the prompt also has the columns {added}. See data.columns"
        if self.replies:
            yield f"this run does not train on the replies in {self.replies}. algo/sft does"
        if self.ungraded:
            yield f"{self.ungraded:,} row(s) mark no answer: they are put as they stand, ungraded"
        for how, count in self.lists.items():
            yield f"{count:,} row(s) have a list of answers, {how}. See data.list_answers"
        is_worded = config.data.task or "{question}" in str(config.data.prompt)
        if self.bare and not is_worded and not config.rollout.env:
            yield (
                "with reward.function and no data.task, questions are put as they stand, without "
                "the instruction to box the answer. For that, set data.task=math"
            )


def added_columns(record: Record, row: Row, config: Config) -> list[str]:
    """Those whose names a file may as well use for something else."""
    _, layout, _ = read_fields(record, config)
    meanings = ["system", "history", "body"] + ["choices"] * (row["task"] in ("custom", UNGRADED))
    names = [n for m in meanings if m not in layout.mapped for n in layout.columns.get(m, [])]
    return names + layout.choices * ("choices" in meanings)


def unused_columns(record: Record, row: Row, config: Config) -> list[str]:
    cells, layout, fields = read_fields(record, config)
    read = {*columns.SHARED_COLUMNS, *task_named(row["task"]).columns} - {"choices", "label"}
    read |= columns.PARTS.keys() if "question" in row else set()
    read -= set() if OWN_TOOLS in row else {"tools"}
    used = columns.further_tests(cells, layout) if "tests" in row else []
    if "question" in row and shown_choices(fields) is not None:
        read |= {"choices", "label"}
        used += layout.choices + layout.wrong
    if OWN_REPLY in row and (reply := columns.reply_in(cells, layout, fields)):
        read |= {"thought"} if conversation.THOUGHT in reply.turns[-1] else set()
        used.append(reply.column)
    if "preamble" not in fields and "prompt" in layout.columns and "question" in layout.columns:
        read -= {"prompt", "question"} - fields.keys()
    used += [name for meaning in read for name in layout.columns.get(meaning, [])]
    used += [name for name in cells if any(other.startswith(f"{name}.") for other in used)]
    opened = cells.keys() - record.columns.keys()
    used += [n for n in cells if isinstance(o := parsing.listed(cells[n]), dict) and opened & {*o}]
    unused = [name for name in cells if name not in used]
    pair = [layout.keys.get(name) for name in ("question", "answer")]
    if pair == ["input", "output"] and "question" in fields.keys() - layout.mapped:
        longer = [name for name in unused if len(str(cells[name])) > len(row["question"])]
        require(  # they may be a program's
            not longer,
            f"the question may be in {longer} as well as in input: say where, as in "
            "data.columns=[question=A,input=B]",
        )
    return unused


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
    first, mappings = list(itertools.islice(records, 1)), tuple(config.data.columns)
    records, pairs = itertools.chain(first, records), list[Any]()
    is_open = config.data.choice_answers == "auto" and (config.data.task or config.grades_by_task)
    if not (first and is_open):
        return records, config
    with blamed(source):
        layout = columns.layout_of(tuple(columns.cells_of(first[0], mappings)), mappings)
    if not (layout.choices or "choices" in layout.columns):
        return records, config
    everything = list(records)
    with blamed(source):
        for record in everything:
            with suppress(Unusable):
                if found := multiple_choice(read_fields(record, config)[2]):
                    given, choices = found
                    pairs += [(one, choices) for one in given if parsing.readings(one, choices)]
        reading: Any = parsing.choice_reading(pairs)
    if reading != "text" and any(reading in parsing.readings(*pair) for pair in pairs):
        notify(
            f"{source}: an answer of {reading[-1]} is taken for the first choice. If that is "
            "wrong, set data.choice_answers"
        )
    return iter(everything), replace(config, data=replace(config.data, choice_answers=reading))
