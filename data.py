"""Tasks, and the rows that a run trains and is evaluated on. Imports no torch.

    python data.py FILE [key=value ...]     # each usable row as it was parsed, as JSON

A task is one entry of TASKS, with any functions of its own just above. Below the table, rows are
worded as prompts, graded, generated and read from files. A step's rows follow from the seed and the
step, so a checkpoint needs no loader state.
"""

import gc
import heapq
import itertools
import json
import os
import pickle
import random
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

import reward
from config import (
    TASK_TERM,
    Config,
    DataConfig,
    RewardConfig,
    UserError,
    check_choice,
    derive_seed,
    require,
)
from reward import Score
from support import answers, cli, programs, readers, sandbox, worker
from support import rows as parsing
from support.conventions import Context, Replies
from support.readers import Notify, Record, column_key
from support.rows import Messages, Row, Unusable

DEFAULT_EVAL_SIZE = 256
FILE_HELD_OUT_ONE_IN = 10  # at most
PUZZLES_HELD_OUT_ONE_IN = 5
MAX_DRAWS = 5000
ROWS_TO_CHECK = 32  # of each file, at start-up
UNGRADED = "ungraded"
OWN_REPLY = "own_reply"  # a row's key, under algo/sft only
TAUGHT = "as_taught"  # and the row in its own words, if its reply is no answer to RL's prompt
WHOLE_ROW = "row_hash"  # under rollout.env, where a secret column may be all that differs

Fields = dict[str, Any]  # a record's values, by what they mean
Columns = dict[str, tuple[str, ...]]  # for each field, the columns that may hold it, best first
Fits = Callable[[Row], bool]


# --- Tasks ----------------------------------------------------------------------------------------
def parse_question(fields: Fields, config: Config) -> Row:
    """As it stands, since only its grader knows what the other columns are for."""
    row = parsing.problem_parts(fields)
    if "body" not in mapped_columns(tuple(config.data.columns)):
        row["before"] = ""
    return row | {"answer": fields["answer"]} if "answer" in fields else row


@dataclass(frozen=True)
class Task:
    wording: str  # the built-in prompt, around {question} or any `placeholders`
    grade: Callable[[str, Row, RewardConfig], Score]  # a wrong answer earns reward.format, if set
    check: tuple[Row, str, str]  # a row, a right reply and a wrong one, tried at start-up
    fields: tuple[str, ...] = ("question", "answer")  # what a row poses; shown with samples
    placeholders: Callable[[Row], dict[str, Any]] = lambda row: {}
    identity: Callable[[Row], object] = lambda row: row["question"].split()  # the problem posed
    # To read rows from files:
    # It may raise Unusable, and may return a `prompt`, and texts `before` and `after` the question.
    parse: Callable[[Fields, Config], Row] = parse_question
    columns: Columns = field(default_factory=dict)  # beside SHARED_COLUMNS
    solution: Callable[[Row], str | None] = lambda row: None  # a right answer, tried at start-up
    sources: str | None = None  # a pattern for verl's data_source, or else its ability
    # To generate them:
    generate: Callable[[DataConfig, random.Random], Iterator[Row]] | None = None  # must end
    longest: Callable[[DataConfig], Row] | None = None  # checked against the model's context
    demonstrate: Callable[[DataConfig, Row], str] | None = None  # a right reply, for algo/sft
    runs_programs: bool = False  # in the sandbox, and side by side


def countdown_row(nums: list[int], target: int) -> Row:
    return {"task": "countdown", "nums": nums, "target": target}


def countdown_puzzles(config: DataConfig, rng: random.Random) -> Iterator[Row]:
    """Random numbers, and one of the targets that they reach."""
    # Each count gets its turn whole: few numbers reach fewer targets, and would lose their share.
    for count in rng.sample(config.numbers, len(config.numbers)):
        for _ in range(MAX_DRAWS):
            nums = [rng.randint(config.min_number, config.max_number) for _ in range(count)]
            if targets := possible_targets(config, nums):
                yield countdown_row(nums, rng.choice(targets))


def possible_targets(config: DataConfig, nums: list[int]) -> list[int]:
    values = reachable(tuple(sorted(nums)), config.operators)
    return sorted(value for value in values if config.min_target <= value <= config.max_target)


@lru_cache(maxsize=2048)
def reachable(nums: tuple[int, ...], operators: str) -> set[int]:
    """The values of all expressions that use each of `nums` once and whose divisions are exact."""
    if len(nums) == 1:
        return set(nums)
    values: set[int] = set()
    for left, right in splits(nums):
        pairs = list(itertools.product(reachable(left, operators), reachable(right, operators)))
        if "+" in operators:
            values.update(a + b for a, b in pairs)
        if "-" in operators:
            values.update(a - b for a, b in pairs if a >= b)
        if "*" in operators:
            values.update(a * b for a, b in pairs)
        if "/" in operators:
            values.update(a // b for a, b in pairs if b and a % b == 0)
    return values


def splits(nums: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    for subset in range(1, 2 ** len(nums) - 1):
        left = tuple(n for i, n in enumerate(nums) if subset >> i & 1)
        yield left, tuple(n for i, n in enumerate(nums) if not subset >> i & 1)


def expression_for(nums: tuple[int, ...], target: int, operators: str) -> str:
    """For a target that `nums` reach. Short right sides come first, as they need no brackets."""
    for left, right in sorted(splits(nums), key=lambda sides: len(sides[1])):
        lefts, rights = sorted(reachable(left, operators)), sorted(reachable(right, operators))
        for a, b, sign in itertools.product(lefts, rights, operators):
            if (b or sign != "/") and reward.OPERATIONS[sign](Fraction(a), b) == target:
                first = expression_for(left, a, operators)
                second = expression_for(right, b, operators)
                first = f"({first})" if left[1:] and sign in "*/" else first
                return f"{first} {sign} ({second})" if right[1:] else f"{first} {sign} {second}"
    return str(target)  # one number is left


def tagged(answer: str) -> str:
    return f"{answers.OPEN}{answer}{answers.CLOSE}"


def product_row(a: int, b: int) -> Row:
    return {"task": "multiply", "question": f"What is {a} * {b}?", "answer": str(a * b)}


def products(config: DataConfig, rng: random.Random) -> Iterator[Row]:
    low, high = 10 ** (config.digits - 1), 10**config.digits
    for _ in range(MAX_DRAWS):
        yield product_row(rng.randrange(low, high), rng.randrange(low, high))


def secret_row(low: int, high: int, secret: int) -> Row:
    asked = {"task": "guess_number", "question": f"Guess my number, from {low} to {high}."}
    return asked | {"low": low, "high": high, "answer": str(secret)}


def secrets(config: DataConfig, rng: random.Random) -> Iterator[Row]:
    """Ranges differ, so that problems can be held out without a number that is never right."""
    leeway = (config.max_number - config.min_number) // 4
    for _ in range(MAX_DRAWS):
        low = config.min_number + rng.randint(0, leeway)
        high = config.max_number - rng.randint(0, leeway)
        yield secret_row(low, high, rng.randint(low, high))


SOLUTIONS = ("solution", "output", "response")  # worked, as a rule
ANSWERS = ("answer", "final_answer", "ground_truth", "expected_answer", "correct_answer", "answers")
ANSWER_COLUMNS: Columns = {"answer": (*ANSWERS, *SOLUTIONS, "target")}


def parse_math(fields: Fields, config: Config, task: str = "math") -> Row:
    row = parsing.problem_parts(fields)
    given, is_worked = fields.get("answer"), fields["is_solution"]
    if not row["question"] and not fields.get("prompt"):
        raise Unusable("it has no question or prompt")
    if not fields.keys() & {"answer", "label"}:
        row["prompt"], given, is_worked = parsing.split_conversation(fields.get("prompt"))
    if posed := multiple_choice(fields):
        choices, index = posed[1], parsing.right_choice(*posed, config.data.choice_answers)
        if not re.fullmatch(r"\W*[A-Z]\W*", choices.texts[index]):
            row["right_choice"] = choices.texts[index]
        prompt = parsing.supplied_prompt(fields.get("prompt"))
        if not parsing.are_shown(choices, parsing.question_in(prompt or row["question"])):
            row["after"] += [parsing.lettered(choices), "Answer with the right choice's letter."]
        return row | {"answer": parsing.LETTERS[index]}
    answer = parsing.gold_answers(given, task, fields["semicolons"], config)
    if is_worked and " " in answer and answer == str(given).strip():
        raise Unusable("its solution has no \\boxed{} or ####")
    return row | {"answer": answer}


def multiple_choice(fields: Fields) -> tuple[Any, parsing.Choices] | None:
    """The answer as the file has it, and the choices."""
    if parsing.is_blank(fields.get("choices")):
        return None
    answer, label = fields.get("answer"), fields.get("label")
    is_labelled = label is not None and (answer in (None, "") or fields["is_solution"])
    return label if is_labelled else answer, parsing.choices_of(fields["choices"])


TESTS = ("tests", "test", "test_list", "input_output", "test_cases", "unit_tests")
CONTEST_TESTS = ("official_tests", "public_tests", "public_test_cases")
REFERENCES = ("canonical_solution", "solution", "solutions", "code", "completion", "reference")


def no_grader(reply: str, row: Row, config: RewardConfig) -> Score:
    raise UserError("rows whose task is custom need a reward.function")


TASKS = {
    "countdown": Task(
        wording="Combine the numbers {numbers} into an expression that equals {target}. Use each "
        "number exactly once, and nothing else but + - * / and parentheses. Think it through first "
        "if that helps. Then write the expression in answer tags, like "
        "<answer>(7 - 2) * 3</answer>. Only your last answer counts.",
        grade=lambda reply, row, config: reward.grade_countdown(reply, row),
        check=({"nums": [2, 3], "target": 6}, "<answer>2 * 3</answer>", "<answer>6</answer>"),
        fields=("nums", "target"),
        placeholders=lambda row: {"numbers": ", ".join(map(str, row["nums"]))},
        identity=lambda row: (tuple(sorted(row["nums"])), row["target"]),
        parse=lambda fields, config: parsing.countdown_fields(fields),
        columns={"nums": ("nums", "numbers"), "target": ("target",)},
        sources="countdown",
        generate=countdown_puzzles,
        demonstrate=lambda c, r: tagged(expression_for(tuple(r["nums"]), r["target"], c.operators)),
        longest=lambda c: countdown_row([c.max_number] * max(c.numbers), c.max_target),
    ),
    "multiply": Task(
        wording="{question} Work it out first if that helps. Then write the number in answer tags, "
        "like <answer>42</answer>.",
        grade=lambda reply, row, config: reward.grade_multiply(reply, row),
        check=({"answer": "6"}, "<answer>6</answer>", "<answer>2 * 3</answer>"),
        identity=lambda row: sorted(re.findall(r"\d+|[-+*]", row["question"])),
        parse=lambda fields, config: parse_math(fields, config, "multiply"),
        columns=ANSWER_COLUMNS,
        solution=reward.gold,
        sources="multiply|arithmetic",
        generate=products,
        demonstrate=lambda config, row: tagged(row["answer"]),
        longest=lambda c: product_row(10**c.digits - 1, 10**c.digits - 1),
    ),
    "code": Task(
        wording="{question}\n\nGive the complete solution in a fenced ```python block. Only your "
        "last block is run.",
        grade=lambda reply, row, config: reward.grade_code(reply, row, config=config),
        check=({"tests": "assert x == 1"}, "```python\nx = 1\n```", "```python\nexit()\n```"),
        fields=("question", "tests"),  # support/programs.py has the tests' shapes
        parse=lambda fields, config: programs.code_fields(fields, config.grades_by_task),
        columns={
            "tests": TESTS + CONTEST_TESTS,
            "hidden_tests": ("private_tests", "private_test_cases"),
            "input_format": ("input_format",),
            "output_format": ("output_format",),
            "entry_point": ("entry_point",),
            "setup": ("test_setup_code", "test_imports"),
            "starter_code": ("starter_code",),
            "metadata": ("metadata",),
            "reference": REFERENCES,
        },
        solution=programs.reference,
        sources=r"(?<![a-z])(cod(e|ing)|apps|taco)|leetcode",
        runs_programs=True,
    ),
    "math": Task(
        wording="{question}\n\nWork through the problem, and write the final answer in \\boxed{}.",
        grade=lambda reply, row, config: reward.grade_math(reply, row, timeout=config.timeout),
        check=({"answer": r"\frac{1}{3^{61}}"}, r"\boxed{3^{-61}}", r"\boxed{\frac{1}{3^{60}}}"),
        parse=parse_math,
        columns=ANSWER_COLUMNS
        | {"choices": ("choices", "options"), "label": ("answerkey", "label", "correct")},
        solution=reward.gold,
        sources="gsm8k|math|aime|numina",
    ),
    "custom": Task(
        wording="{question}",
        grade=no_grader,
        check=({}, "", ""),
        identity=lambda row: row.get(WHOLE_ROW) or row["question"].split(),
        columns=ANSWER_COLUMNS,
    ),
    "guess_number": Task(  # for rollout.env=guess
        wording="{question} Write a guess in answer tags, like <answer>7</answer>. If it is wrong, "
        "I will say whether my number is higher or lower.",
        grade=lambda reply, row, config: reward.grade_multiply(reply, row),
        check=({"answer": "6"}, "<answer>6</answer>", "<answer>7</answer>"),
        identity=lambda row: (row["question"], row["answer"]),
        parse=lambda fields, config: parse_math(fields, config, "multiply"),
        generate=secrets,
        longest=lambda c: secret_row(c.max_number, c.max_number, c.max_number),
    ),
    # Under algo/sft or algo/distill, a row that has nothing to be graded by.
    UNGRADED: Task(
        wording="{question}",
        grade=lambda reply, row, config: reward.DOES_NOT_APPLY,
        check=({}, "", ""),
        fields=("question",),
        parse=lambda fields, config: ungraded_row(fields, fields.get("prompt")),
    ),
}


def task_named(name: str | None) -> Task:
    """Unset, it is the task that is generated by default."""
    if (name := name or "countdown") not in TASKS:
        check_choice("data.task", name, TASKS)
    return TASKS[name]


def identity(row: Row) -> int:
    """The same for rows that pose one problem, whatever the spacing or the order of its numbers."""
    return derive_seed(task_named(row["task"]).identity(row))


# --- Grading --------------------------------------------------------------------------------------
def grade(reply: str, row: Row, config: RewardConfig) -> Score:
    """By the user's graders if there are any, and else by that of the row's task."""
    if config.function and reward.takes_one_reply(config.function):
        return reward.grade_by_user(reply, row, config.function)
    if config.function or config.terms:
        return grade_all([(reply, row)], config)[0]
    score = task_named(row["task"]).grade(reply, row, config)
    is_wrong = score.formatted and not score.correct and not score.failure
    return reward.verdict(False, config.format) if is_wrong and config.format is not None else score


def grade_all(
    replies: Replies, config: RewardConfig, context: Context | None = None
) -> list[Score]:
    """In the order of `replies`, on as many cores as the graders can use."""

    def grade_one(pair: tuple[str, Row]) -> Score:
        return grade(*pair, config)

    def by_term(term: str) -> list[Score]:
        if term == TASK_TERM:
            return grade_all(replies, built_in(config))
        return reward.grade_with(term, replies, context, config)

    if config.terms:
        names = reward.term_names(config.terms)
        weights = config.weights or [1.0] * len(names)
        by_reply = zip(*map(by_term, config.terms), strict=True)
        return [reward.combine(dict(zip(names, own, strict=True)), weights) for own in by_reply]
    if config.function:
        scores = reward.grade_with(config.function, replies, context, config, grade_one)
        return [reward.named(score, *reward.term_names([config.function])) for score in scores]
    runs_programs = any(task_named(row["task"]).runs_programs for _, row in replies)
    scores = [] if runs_programs else worker.while_quick(grade_one, replies)
    threads = config.workers or worker.cores()
    return scores + worker.side_by_side(grade_one, replies[len(scores) :], threads)


def built_in(config: RewardConfig) -> RewardConfig:
    return replace(config, function=None, terms=[], weights=[])


def check_graders(tasks: Collection[str], config: RewardConfig) -> None:
    """A grader that is broken would call every reply wrong, and the run would look merely hard."""
    for name in sorted(set(tasks) - {UNGRADED}):
        task = task_named(name)
        if task.runs_programs:
            sandbox.check(config)
        row, *replies = task.check
        right, wrong = (grade(reply, row | {"task": name}, built_in(config)) for reply in replies)
        hint = "; does `python support/math_worker.py` start?" if name == "math" else ""
        require(
            right.correct and not wrong.correct and not wrong.failure,
            f"the {name} grader is broken: a right reply got {right}, a wrong one {wrong}{hint}",
        )


# --- Prompts --------------------------------------------------------------------------------------
DIALOGUE = "A user sets a puzzle and an assistant solves it.\n\nUser: {}\n\nAssistant:"
PLACEHOLDER = re.compile(r"\{(\w+)\}")
# A special token such as <|im_start|>, a Mistral or Gemma turn, or a line opened by "Assistant:".
CHAT_MARKUP = re.compile(r"<[|｜][^\s|｜]+[|｜]>|\[INST\]|<start_of_turn>|^Assistant:", re.M)
OPEN_THOUGHT = re.compile(r"<think>\s*(</think>\s*)?\Z")
CLOCK_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
TODAY = "2024-07-26"  # for templates that print the date, as Llama 3's do without a clock


def own_wording(config: DataConfig, row: Row) -> str | None:
    """data.prompt, if it is written for this kind of row."""
    needed = "{numbers}" if row["task"] == "countdown" else "{question}"
    return config.prompt if config.prompt and needed in config.prompt else None


def fill_in(template: str, row: Row) -> str:
    """In one pass, and not by str.format: other braces, as in \\boxed{}, are somebody's text."""
    values: Row = {name: row[name] for name in ("question", "numbers", "target") if name in row}
    values |= task_named(row["task"]).placeholders(row)
    return PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), template)


def conversation(config: DataConfig, row: Row) -> Messages:
    """The row as a user would put it, without any model's template."""
    wording = own_wording(config, row) or task_named(row["task"]).wording
    prompt = row.get("prompt") or fill_in(wording, row)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if is_bare(config, row):
        messages = with_last_question(
            messages, lambda text: fill_in(wording, row | {"question": text})
        )
    if config.system is None:
        return messages
    require(
        not is_finished(config, row),
        "data.system cannot go before a prompt with chat markup of its own",
    )
    turns = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": config.system}, *turns]


def is_bare(config: DataConfig, row: Row) -> bool:
    """Whether a file's prompt is only a question, which is then worded as any other."""
    task = task_named(row["task"])
    if "prompt" not in row or "{question}" not in task.wording or is_finished(config, row):
        return False
    if row.get("keeps_prompt", row["task"] == "custom") and not own_wording(config, row):
        return False
    text = f"{parsing.question_in(row['prompt'])}\n{config.system or ''}"
    return not answers.marks_asked(text, task.runs_programs)


def is_finished(config: DataConfig, row: Row) -> bool:
    """Markup counts in a prompt's own wording, not in a question that is filled into it."""
    text = row.get("prompt") or own_wording(config, row) or ""
    return isinstance(text, str) and bool(CHAT_MARKUP.search(text))


def with_last_question(messages: Messages, change: Callable[[str], str]) -> Messages:
    last = max((i for i, turn in enumerate(messages) if turn["role"] == "user"), default=None)
    return [
        m | {"content": change(m["content"])} if i == last else m for i, m in enumerate(messages)
    ]


def question(config: DataConfig, row: Row) -> str:
    return "\n\n".join(message["content"] for message in conversation(config, row))


def uses_chat_template(config: DataConfig, tokenizer: Any, row: Row) -> bool:
    has_template = bool(tokenizer.chat_template)
    if config.chat_template == "auto":
        # A bare prompt that is worded by data.prompt gets any markup from there.
        worded = row if not is_bare(config, row) else {"task": row["task"]}
        return has_template and not is_finished(config, worded)
    require(
        has_template or config.chat_template == "off",
        "data.chat_template is on, but this model's tokenizer has no chat template",
    )
    return config.chat_template == "on"


def template_options(tokenizer: Any, entries: Sequence[str]) -> dict[str, Any]:
    """data.template_args. A template's clock stands still, or a resumed run would be another."""
    options: dict[str, Any] = {}
    for name, _, text in (entry.partition("=") for entry in entries):
        options[name] = cli.BOOLEANS.get(text.lower(), text)
        with suppress(ValueError):
            options[name] = json.loads(text)
    try:
        today = datetime.fromisoformat(str(options.pop("today", TODAY)))
    except ValueError:
        raise UserError(f"data.template_args: today must be a date like {TODAY}") from None
    # In the template's text, since transformers lets no function in as a variable.
    template = tokenizer.get_chat_template(tools=options.get("tools"))
    dated = CLOCK_CALL.sub(lambda call: json.dumps(today.strftime(call[2])), template)
    return options | {"chat_template": dated}


def templated(tokenizer: Any, messages: Messages, args: Sequence[str] = ()) -> str:
    begun = messages[-1]["role"] == "assistant"  # the file has written the reply's first words
    if begun and "think>" in str(tokenizer.chat_template):
        # Qwen3's would put an empty thought before them, and DeepSeek's would drop their own.
        opening, words = templated(tokenizer, messages[:-1], args), messages[-1]["content"]
        return (OPEN_THOUGHT.sub("", opening) if "<think>" in words else opening) + words
    options = template_options(tokenizer, args)
    options |= {"add_generation_prompt": not begun, "continue_final_message": begun}
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template raises whatever it likes, as for a system turn
        roles = ", ".join(message["role"] for message in messages)
        raise UserError(f"the model's chat template refuses the turns {roles}: {error}") from None


def plain_text(config: DataConfig, row: Row) -> str:
    messages = conversation(config, row)
    if len(messages) > 1:
        turns = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
        return "\n\n".join(turns if messages[-1]["role"] == "assistant" else [*turns, "Assistant:"])
    text, is_supplied = messages[0]["content"], "prompt" in row and not is_bare(config, row)
    return text if is_supplied or own_wording(config, row) else DIALOGUE.format(text)


def build_prompt(
    config: DataConfig, tokenizer: Any, row: Row, preface: str = ""
) -> tuple[str, list[int]]:
    """The prompt's text and its ids. This is the only place where a prompt is tokenised."""
    chat = uses_chat_template(config, tokenizer, row)
    if chat:
        messages = with_last_question(conversation(config, row), lambda text: preface + text)
        text = templated(tokenizer, messages, config.template_args)
    else:
        text = preface + plain_text(config, row)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    # Plain text gets a BOS if the tokenizer would add one, but never a second BOS or an EOS.
    bos = [tokenizer.bos_token_id]
    if not chat and bos not in ([None], ids[:1]) and tokenizer.encode("a")[:1] == bos:
        ids = bos + ids
    return text, ids


def build_reply(
    config: DataConfig, tokenizer: Any, row: Row, prompt: str, turn_end: list[int]
) -> tuple[str, list[int]]:
    """The row's own reply as it follows the text `prompt`, and its ids with the end token."""
    text, end = row[OWN_REPLY], tokenizer.decode(turn_end)
    if not (turn_end and end in prompt):
        end = tokenizer.eos_token or ""
    messages, whole = conversation(config, row), ""
    if messages[-1]["role"] == "assistant":  # the prompt has the reply's first words
        text = text.removeprefix(messages[-1]["content"])
    elif uses_chat_template(config, tokenizer, row):
        options = template_options(tokenizer, config.template_args)
        whole = tokenizer.apply_chat_template(
            [*messages, parsing.said(text)], tokenize=False, **options
        )
    # The template may put a header or an empty thought before it. But it may also drop a thought.
    rest = whole.removeprefix(prompt).rpartition(end or "\0")[0]
    if whole.startswith(prompt) and text.strip() in rest:
        text = rest
    elif OPEN_THOUGHT.search(prompt) and prompt.rstrip().endswith("<think>"):
        text = re.sub(r"\A\s*<think>\s*", "", text)
    elif prompt.endswith("Assistant:") and not text[:1].isspace():
        text = f" {text}"
    if end and text.rstrip().endswith(end):
        text = text.rstrip().removesuffix(end)
    texts = [prompt, prompt + text, text, end]
    before, joint, alone, last = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    # Alone, it may gain a leading space. Joined, a token may span the seam, as no sampled one can.
    return text, (joint[len(before) :] if joint[: len(before)] == before else alone) + last[-1:]


def length_check(config: DataConfig, tokenizer: Any, limit: int) -> Callable[[Row], bool]:
    """Whether a row's prompt has `limit` tokens at most. Short prompts are not tokenised."""
    per_turn = len(DIALOGUE)
    if tokenizer.chat_template:
        shortest = templated(tokenizer, [{"role": "user", "content": "a"}], config.template_args)
        per_turn += len(shortest.encode())
    wordings = [config.prompt or "", *(task.wording for task in TASKS.values())]
    added = max(map(most_tokens, wordings))
    if config.system:
        added += per_turn + most_tokens(config.system)
    copies = max(wording.count("{question}") for wording in wordings)

    def fits(row: Row) -> bool:
        prompt = row.get("prompt")  # as a rule it is short, however it is worded
        if isinstance(prompt, str) and per_turn + added + copies * most_tokens(prompt) <= limit:
            return True
        most = sum(per_turn + most_tokens(turn["content"]) for turn in conversation(config, row))
        return most <= limit or len(build_prompt(config, tokenizer, row)[1]) <= limit

    return fits


def most_tokens(text: str) -> int:
    """A token holds a byte or more of the text, which a tokenizer may first have normalised."""
    if text.isascii():
        return len(text)
    return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))


# --- Generated puzzles ----------------------------------------------------------------------------
def training_puzzle(
    config: DataConfig, seed: int, step: int, index: int, avoid: Container[int] = ()
) -> Row:
    """Drawn from (seed, step, index) alone. It is not held out, nor its identity in `avoid`."""
    rng = random.Random(derive_seed("puzzle", seed, step, index))
    row = generate(config, rng, lambda row: not is_held_out(row) and identity(row) not in avoid)
    if row is None:
        raise UserError(
            f"found no training puzzle in {MAX_DRAWS} draws: with data.operators="
            f"{config.operators}, numbers from {config.min_number} to {config.max_number} hardly "
            f"ever reach a target from {config.min_target} to {config.max_target}"
        )
    return row


def held_out_puzzles(config: DataConfig, size: int) -> list[Row]:
    """`size` different puzzles, the same for every run with these `data` settings."""
    rng = random.Random(derive_seed("held out"))
    rows: dict[int, Row] = {}
    while len(rows) < size:
        row = generate(config, rng, lambda row: is_held_out(row) and identity(row) not in rows)
        if row is None:
            raise UserError(
                f"eval.size is {size}, but only {len(rows)} held-out puzzles were found: lower "
                "it, or widen the ranges under data"
            )
        rows[identity(row)] = row
    return list(rows.values())


def is_held_out(row: Row) -> bool:
    """By a hash, so no seed, order of the numbers or eval.size brings it into training."""
    return identity(row) % PUZZLES_HELD_OUT_ONE_IN == 0


def generate(config: DataConfig, rng: random.Random, accept: Fits) -> Row | None:
    if (candidates := task_named(config.task).generate) is None:
        raise UserError(f"data.task={config.task} has no generator: set data.train or data.eval")
    return next(filter(accept, candidates(config, rng)), None)


# --- Rows from files ------------------------------------------------------------------------------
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
GAPS = {"<image>": "images, and models get text only", "number0": "a number"}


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
    elif layout.wrong and not parsing.is_blank(right := fields.get("answer")):
        right = parsing.text_of(right)
        texts = {right, *(parsing.text_of(cells[name]) for name in layout.wrong)} - {""}
        fields["choices"] = sorted(
            texts, key=lambda text: derive_seed(fields.get("question"), text)
        )
        fields["answer"], fields["label"] = None, parsing.LETTERS[fields["choices"].index(right)]
    verl = fields.get("reward_model")
    if isinstance(verl, dict) or isinstance(verl := parsing.listed(verl), dict):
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


def ungraded_row(fields: Fields, asked: Any) -> Row:
    """The row's own words, with no instruction added."""
    row: Row = parsing.problem_parts(fields) | {"task": UNGRADED, "keeps_prompt": True}
    prompt = parsing.supplied_prompt(asked)
    if isinstance(prompt, str) and parsing.turns_of(asked) and not CHAT_MARKUP.search(prompt):
        row["question"] = prompt  # a user's turn, which a base model gets in a dialogue
    elif prompt:
        row["prompt"] = prompt
    row["question"] = row["question"] or parsing.question_in(prompt)
    with suppress(Unusable):
        posed, text = multiple_choice(fields), parsing.question_in(prompt or row["question"])
        if posed and not parsing.are_shown(posed[1], text):
            row["after"].append(parsing.lettered(posed[1]))
    pose(row)
    return row


def as_taught(row: Row) -> Row:
    return row.get(TAUGHT, row)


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


def pose(row: Row) -> None:
    """Put a problem's other parts around its question, unless that has them already."""
    before, after = row.pop("before", ""), row.pop("after", [])

    def is_in(part: str, text: str) -> bool:  # a short one, such as "1", may be there by chance
        return part in text if len(part.split()) > 2 else part in text.splitlines()

    def whole(text: str) -> str:
        first, *last = ("" if is_in(part, text) else part for part in (before, *after))
        return "\n\n".join(filter(None, [first, text, *last]))

    for gap, what in GAPS.items():
        if gap in row["question"]:
            raise Unusable(f"its question has {gap} in the place of {what}")
    if before or any(after):
        row["question"] = whole(row["question"])
        if isinstance(prompt := row.get("prompt"), list):
            row["prompt"] = with_last_question(prompt, whole)
        elif prompt and not CHAT_MARKUP.search(prompt):
            row["prompt"] = whole(prompt)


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


@dataclass
class Table:
    """Rows, each pickled in memory, where that takes a fraction of what dicts do."""

    packed: list[bytes | None] = field(default_factory=list)  # None: its prompt is too long
    identities: list[int] = field(default_factory=list)
    tasks: set[str] = field(default_factory=set)
    fingerprint: str = ""
    samples: dict[str, list[Row]] = field(default_factory=dict)  # from each source, to check
    sources: list[str] = field(default_factory=list)  # each row's, by its short name
    ungraded: set[int] = field(default_factory=set)  # places in `packed`

    def add(self, rows: Sequence[Row], fitting: list[bool]) -> None:
        pairs = zip(rows, fitting, strict=True)
        self.packed += [pickle.dumps(row) if fits else None for row, fits in pairs]
        self.identities += map(identity, rows)
        self.tasks.update(row["task"] for row in rows)
        first = len(self.packed) - len(rows)
        self.ungraded.update(n for n, row in enumerate(rows, first) if row["task"] == UNGRADED)

    def choose(self, count: int) -> set[int]:
        """`count` problems, by their hashes. Length matters only if none of them would fit."""
        pairs = zip(self.packed, self.identities, strict=True)
        fitting = {problem for text, problem in pairs if text is not None}
        chosen = set(heapq.nsmallest(count, set(self.identities)))
        return chosen if chosen & fitting else set(heapq.nsmallest(count, fitting))

    def hold_out(self, size: int | None) -> set[int]:
        def share_of(problems: int) -> int:
            most = max(problems // FILE_HELD_OUT_ONE_IN, problems > 1)
            return min(size or DEFAULT_EVAL_SIZE, most)

        chosen = self.choose(share_of(len(set(self.identities))))
        if self.ungraded:  # RL skips those, and a cold start must not train on what RL holds out
            graded = {own for n, own in enumerate(self.identities) if n not in self.ungraded}
            chosen.update(heapq.nsmallest(share_of(len(graded)), graded))
        return chosen

    def rows(self, wanted: Callable[[int], bool]) -> list[bytes]:
        pairs = zip(self.packed, self.identities, strict=True)
        return [text for text, problem in pairs if text is not None and wanted(problem)]


@dataclass
class Data:
    config: Config
    training: list[bytes] | None  # None: generated
    held_out: list[Row]
    tasks: set[str]
    avoid: set[int]  # the problems of data.eval, which the generator leaves out
    fingerprints: dict[str, str]  # of the files, which a resumed run must have again
    samples: dict[str, list[Row]] = field(default_factory=dict)  # as in Table
    sources: list[str] = field(default_factory=list)  # of each held-out row, with data.eval

    def training_row(self, step: int, index: int) -> Row:
        """Files are walked in epochs, each in a new order. Each refill round has its own walk."""
        config, prompts = self.config, self.config.rollout.prompts
        if self.training is None:
            row = training_puzzle(config.data, config.seed, step, index, self.avoid)
            return demonstrated(config, row)
        refill, index = divmod(index, prompts)
        epoch, position = divmod((step - 1) * prompts + index, len(self.training))
        order = shuffled(len(self.training), derive_seed("epoch", config.seed, refill, epoch))
        return as_taught(pickle.loads(self.training[order[position]]))


def demonstrated(config: Config, row: Row) -> Row:
    """A generated row, with a right reply if supervised steps need one."""
    if not config.algo.is_supervised:
        return row
    if (demonstrate := task_named(row["task"]).demonstrate) is None:
        raise UserError(
            f"generated {row['task']} rows have no replies for algo/sft: set data.train"
        )
    return row | {OWN_REPLY: demonstrate(config.data, row)}


@lru_cache(maxsize=32)
def shuffled(count: int, seed: int) -> np.ndarray:
    # RandomState, because NumPy promises never to change its numbers.
    return np.random.RandomState(seed % 2**32).permutation(count).astype(np.int32)


def load_rows(config: Config, fits: Fits, notify: Notify, evaluating: bool = True) -> Data:
    """`fits` says whether a prompt is short enough. Which rows are held out does not rest on it."""
    size, files = config.eval.size, config.data
    train = read_table(files.train, "train", config, fits, notify)
    test = read_table(files.eval, "test", config, fits, notify)
    chosen, sources = set[int](), list[str]()
    if files.eval:
        chosen = test.choose(size or len(test.identities))
        listed = zip(test.sources, test.packed, test.identities, strict=True)
        sources = [name for name, text, problem in listed if text and problem in chosen]
        held_out = [pickle.loads(text) for text in test.rows(chosen.__contains__)]
        if shared := len(chosen.intersection(train.identities)):
            notify(f"warning: {shared:,} of {len(chosen):,} evaluation problems are in data.train")
        chosen = set()
    elif files.train:
        chosen = train.hold_out(size)
        held_out = [pickle.loads(text) for text in train.rows(chosen.__contains__)]
    else:
        puzzles = held_out_puzzles(files, (size or DEFAULT_EVAL_SIZE) * evaluating)
        held_out = [demonstrated(config, row) for row in puzzles]
    if evaluating and not held_out:
        raise UserError("no row is left to evaluate on: set data.eval or eval.every=0")

    fingerprints = {"data.train": train.fingerprint, "data.eval": test.fingerprint}
    samples = train.samples | test.samples
    if files.train:
        training = train.rows(lambda problem: problem not in chosen)
        require(training, "no row is left to train on, once some are held out: set data.eval")
        tasks = train.tasks | test.tasks
        return Data(config, training, held_out, tasks, set(), fingerprints, samples, sources)
    generated = {files.task or "countdown"} if task_named(files.task).generate else set()
    tasks, avoid = test.tasks | generated, set(test.identities)
    return Data(config, None, held_out, tasks, avoid, fingerprints, samples, sources)


def split_problems(config: Config) -> tuple[set[int], set[int]]:
    """The identities of the problems in data.train: those trained on, and those held out."""
    table = read_table(config.data.train, "train", config, lambda row: True, lambda notice: None)
    held_out = set() if config.data.eval else table.hold_out(config.eval.size)
    return set(table.identities) - held_out, held_out


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """Each full collection walks the growing table, which would make a long read quadratic."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@rare_garbage_collection()
def read_table(sources: list[str], split: str, config: Config, fits: Fits, notify: Notify) -> Table:
    table = Table()
    for source, name in zip(sources, short_names(sources), strict=True):
        long = []
        before, usable = len(table.packed), usable_rows(source, split, config, notify)
        # One job at a time over a batch is faster than all jobs on each row in turn.
        while batch := list(itertools.islice(usable, readers.ROWS_PER_BATCH)):
            places, rows = zip(*batch, strict=True)
            fitting = list(map(fits, rows))
            long += [place for place, ok in zip(places, fitting, strict=True) if not ok]
            table.add(rows, fitting)
        if long:
            notice = (
                f"{source}: skipped {len(long):,} row(s), such as {long[0]}: the prompt is over "
                "data.max_prompt_tokens, or leaves no room in the model for rollout.max_tokens"
            )
            require(len(long) < len(table.packed) - before, f"{notice}. No row is left")
            notify(notice)
        table.sources += [name] * (len(table.packed) - before)
        kept = list(filter(None, table.packed[before:]))
        stride = 1 + len(kept) // (ROWS_TO_CHECK + 1)
        table.samples[source] = list(map(pickle.loads, kept[::stride]))
    table.fingerprint = f"{len(table.packed):,} rows, hash {readers.digest(sources, split)}"
    return table


def short_names(sources: list[str]) -> list[str]:
    """For metrics: a file's stem or a data set's name, with its folders if two would be alike."""
    suffixes = "|".join(map(re.escape, readers.SUFFIXES))
    paths = [re.sub(rf"(?i)({suffixes})+$", "", source.rstrip("/\\")) for source in sources]
    parts = [
        [re.sub(r"[^\w.-]+", "-", part) for part in re.split(r"[/\\]", path)] for path in paths
    ]
    names = []
    for number, own in enumerate(parts, 1):
        depths = range(1, len(own) + 1)
        unique = (own[-n:] for n in depths if [p[-n:] for p in parts].count(own[-n:]) == 1)
        names.append("-".join(next(unique, [own[-1], str(number)])))
    return names


def usable_rows(
    source: str, split: str, config: Config, notify: Notify
) -> Iterator[tuple[str, Row]]:
    """Each row, with its place. The others are counted, with an example."""
    usable = skipped = several = ungraded = 0
    example, has_bare_questions, replies = "", False, None
    unused: dict[object, list[str]] = {}  # for each task and set of columns, by its first row
    records = readers.read(source, split, known_columns(config.data.columns), notify)
    records, config = with_choice_reading(source, records, config, notify)
    for record in records:
        try:
            row = parse_row(record, config)
        except Unusable as error:
            skipped += 1
            example = example or f"{record.place}: {error}"
            columns = list(record.columns)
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
            if (layout := (row["task"], *record.columns)) not in unused:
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


def main(args: list[str]) -> None:
    require(args and not args[0].startswith("-"), "usage: python data.py FILE [key=value ...]")
    source = f"data.train={json.dumps(args[:1], ensure_ascii=False)}"
    config = cli.checked_config([*args[1:], source], TASKS)
    for _, row in usable_rows(args[0], "train", config, lambda text: print(text, file=sys.stderr)):
        if is_bare(config.data, row := as_taught(row)):
            row["prompt"] = parsing.supplied_prompt(conversation(config.data, row))
        keys = ["task", *task_named(row["task"]).fields, "prompt", OWN_REPLY]
        if row["task"] == "custom":  # any column may be what the user's grader reads
            keys += row
        print(json.dumps({key: row[key] for key in keys if key in row}, default=str))


if __name__ == "__main__":
    with cli.plain_errors():
        try:
            main(sys.argv[1:])
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
