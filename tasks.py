"""The tasks: how each is worded, graded, generated and read from a file's fields. Imports no torch.

A task is one entry of TASKS, with any functions of its own just above.
"""

import itertools
import random
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from typing import Any

import reward
from config import Config, DataConfig, RewardConfig, check_choice, derive_seed, require
from grading import sandbox
from grading.conventions import Replies
from reading import conversation, gym, programs
from reading import rows as parsing
from reading.rows import SOLUTIONS, UNGRADED, Row, Unusable
from reward import Score
from support import answers, worker

MAX_DRAWS = 5000
EARLIER = "earlier_turns"  # a row's key: its system prompt and history, as messages
OWN_TOOLS = "tool_schemas"  # of the tools that it offers
OWN_REPLY = "own_reply"  # under algo/sft only: a text, or messages
NO_REPLY = "no_reply"  # or why that cannot be read
TAUGHT = "as_taught"  # the row in its own words, if its reply is no answer to RL's prompt
WHOLE_ROW = "row_hash"  # under rollout.env, where a secret column may be all that differs
Fields = dict[str, Any]  # a record's values, by what they mean
Columns = dict[str, tuple[str, ...]]  # for each field, the columns that may hold it, best first


def parse_words(fields: Fields, config: Config) -> Row:
    """The whole problem, with no instruction added."""
    row = parsing.problem_parts(fields)
    row["after"].append(shown_choices(fields) or "")
    return row


def parse_question(fields: Fields, config: Config) -> Row:
    """The answer stays as it is, since only its grader knows what it means."""
    row = parse_words(fields, config)
    if "answer" in fields:  # where we have shuffled the choices, only the label says which
        row["answer"] = fields.get("label") if fields["answer"] is None else fields["answer"]
    return row


def shown_choices(fields: Fields) -> str | None:
    """What the question lacks of them. None: the row has none, or some other options."""
    with suppress(Unusable):
        choices = parsing.choices_of(fields.get("choices"))
        if all(re.fullmatch(r"\W*(\D*[\W_])?\w{0,2}\W*", label) for label in choices.labels):
            text = conversation.question_in(fields.get("prompt") or str(fields.get("question")))
            return "" if parsing.are_shown(choices, text) else parsing.lettered(choices)
    return None


@dataclass(frozen=True)
class Task:
    wording: str  # the built-in prompt, around {question} or any `placeholders`
    grade: Callable[[str, Row, RewardConfig], Score]  # a wrong answer earns reward.format, if set
    check: tuple[Row, str, str]  # a row, a right reply and a wrong one, tried at start-up
    fields: tuple[str, ...] = ("question", "answer")  # what a row poses; shown with samples
    placeholders: Callable[[Row], dict[str, Any]] = lambda row: {}
    identity: Callable[[Row], object] = lambda row: row["question"].split()  # the problem posed
    # To read rows from files:
    # It may raise Unusable, and may return a `prompt`, and the keys of rows.problem_parts.
    parse: Callable[[Fields, Config], Row] = parse_question
    columns: Columns = field(default_factory=dict)  # beside SHARED_COLUMNS
    solution: Callable[[Row], str | None] = lambda row: None  # a right answer, tried at start-up
    sources: str | None = None  # a pattern for verl's data_source, or else its ability
    # To generate them:
    generate: Callable[[DataConfig, random.Random], Iterator[Row]] | None = None  # must end
    longest: Callable[[DataConfig], Row] | None = None  # checked against the model's context
    demonstrate: Callable[[DataConfig, Row], str] | None = None  # a right reply, for algo/sft
    runs_programs: bool = False  # in the sandbox, and side by side
    constants: tuple[str, ...] = ()  # answers that a faulty grader pays always, tried at start-up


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


ANSWERS = ("answer", "final_answer", "ground_truth", "expected_answer", "correct_answer", "answers")
ANSWER_COLUMNS: Columns = {"answer": (*ANSWERS, *SOLUTIONS, "target")}
ASK_FOR_LETTER = "Answer with the right choice's letter."
ASK_FOR_LETTERS = "Answer with the letters of all right choices, in order, with commas between."


def parse_math(fields: Fields, config: Config, task: str = "math") -> Row:
    row = parsing.problem_parts(fields)
    given, is_worked = fields.get("answer"), fields["is_solution"]
    if not row["question"] and not fields.get("prompt"):
        raise Unusable("it has no question or prompt")
    prompt = fields.get("prompt")
    if not fields.keys() & {"answer", "label"} and conversation.ends_in_reply(prompt):
        row["prompt"] = conversation.without_reply(prompt, config)
        fields = fields | {"prompt": row["prompt"], "answer": prompt[-1]["content"]}
        given, is_worked = answers.after_thinking(fields["answer"]), True
    if posed := multiple_choice(fields):
        choices, reading = posed[1], config.data.choice_answers
        places = sorted({parsing.right_choice(one, choices, reading) for one in posed[0]})
        if len(places) == 1 and not re.fullmatch(r"\W*[A-Z]\W*", choices.texts[places[0]]):
            row["right_choice"] = choices.texts[places[0]]
        text = conversation.question_in(fields.get("prompt") or row["question"])
        if not parsing.are_shown(choices, text):
            row["after"].append(parsing.lettered(choices))
            is_all = config.data.list_answers in ("all", "whole")
            row["hints"].append(ASK_FOR_LETTERS if is_all else ASK_FOR_LETTER)
        letters = [parsing.LETTERS[place] for place in places]
        return row | {"answer": parsing.any_or_all(letters, config, "choices")}
    answer = parsing.gold_answers(given, task, fields["delimiter"], config)
    if is_worked and " " in answer and answer == str(given).strip():
        raise Unusable("its solution has no \\boxed{} or ####")
    return row | {"answer": answer}


def multiple_choice(fields: Fields) -> tuple[list[Any], parsing.Choices] | None:
    """The right answers as the file has them, and the choices."""
    if parsing.is_blank(fields.get("choices")):
        return None
    answer, label = fields.get("answer"), fields.get("label")
    is_labelled = label is not None and (answer in (None, "") or fields["is_solution"])
    choices = parsing.choices_of(fields["choices"])
    return parsing.each_answer(label if is_labelled else answer, choices), choices


TESTS = ("tests", "test", "test_list", "input_output", "test_cases", "unit_tests")
CONTEST_TESTS = ("official_tests", "public_tests", "public_test_cases")
REFERENCES = ("canonical_solution", "solution", "solutions", "code", "completion", "reference")


def parse_gym(fields: Fields, config: Config) -> Row:
    """Also for a file that `python data.py` wrote, perhaps under another version of the library."""
    match fields.get(gym.ENTRY):
        case [str(source), "train" | "test" as split, int(number)] if gym.task_of(source):
            entry = gym.entries(source, split).get(number)
            if entry and entry.answer == "":
                raise Unusable("its answer is empty")
            if entry and entry.question == fields.get("question"):
                row = {"question": entry.question, "answer": entry.answer}
                return row | {gym.ENTRY: [source, split, number]}
    raise Unusable(f"it is no problem of a source like {gym.NAME}:TASK")


def grade_gym(reply: str, row: Row, config: RewardConfig) -> Score:
    """Tags are taken whole, since a grid may hold ####. The scorer's partial credit is not paid."""
    said = answers.after_thinking(reply)
    tags = answers.all_tags(said)
    answer = (tags[-1].text if tags else answers.final_answer(said, "offered") or "").strip()
    if not answer:
        return reward.NO_ANSWER
    source, split, number = row[gym.ENTRY]
    try:
        score = gym.score(answer, source, split, number, config.timeout, config.memory_mb)
    except worker.WorkerError:
        return reward.FAILED
    return reward.TIMED_OUT if score is None else reward.verdict(score == 1, 0.0)


THE_BITS_OF_3 = [f"{gym.NAME}:count_bits:min_n=3:max_n=3:size=1", "test", 0]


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
        solution=lambda row: reward.golds(row)[0],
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
        fields=("question", "tests"),  # reading/programs.py has the tests' shapes
        parse=lambda fields, config: programs.code_fields(fields, config.grades_by_task),
        columns={
            "tests": TESTS + CONTEST_TESTS,
            "hidden_tests": ("private_tests", "private_test_cases", "hidden_tests"),
            "entry_point": ("entry_point",),
            "setup": ("test_setup_code", "test_imports"),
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
        solution=lambda row: reward.golds(row)[0],
        sources="gsm8k|math|aime|numina",
    ),
    "custom": Task(
        wording="{question}",
        grade=lambda reply, row, config: reward.DOES_NOT_APPLY,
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
    gym.NAME: Task(
        wording="{question}\n\nWork it out first if that helps. Then write only the final answer "
        "between <answer> and </answer>.",
        grade=grade_gym,
        check=({gym.ENTRY: THE_BITS_OF_3}, "<answer>2</answer>", "<answer>22</answer>"),
        fields=("question", "answer", gym.ENTRY),
        parse=parse_gym,
        columns=ANSWER_COLUMNS | {gym.ENTRY: (gym.ENTRY,)},
        solution=lambda row: row["answer"],
        constants=("0", "nan"),  # a prefix of any probability; beyond no tolerance
    ),
    # Under algo/sft or algo/distill, a row that has nothing to be graded by.
    UNGRADED: Task(
        wording="{question}",
        grade=lambda reply, row, config: reward.DOES_NOT_APPLY,
        check=({}, "", ""),
        fields=("question",),
        parse=parse_words,
    ),
}


def task_named(name: str | None) -> Task:
    """Unset, it is the task that is generated by default."""
    name = name or "countdown"
    if name not in TASKS:
        check_choice("data.task", name, TASKS)
    return TASKS[name]


def identity(row: Row) -> int:
    """The same for rows that pose one problem, whatever the spacing or the order of its numbers."""
    history = [m["content"].split() for m in row.get(EARLIER, ()) if m["role"] != "system"]
    return derive_seed(task_named(row["task"]).identity(row), *history)


# --- Grading --------------------------------------------------------------------------------------
def grade(reply: str, row: Row, config: RewardConfig) -> Score:
    """By the grader of the row's task."""
    score = task_named(row["task"]).grade(reply, row, config)
    is_wrong = score.formatted and not score.correct and not score.failure
    return reward.verdict(False, config.format) if is_wrong and config.format is not None else score


def grade_all(replies: Replies, config: RewardConfig) -> list[Score]:
    """In the order of `replies`. Programs and slow comparisons run side by side."""

    def grade_one(pair: tuple[str, Row]) -> Score:
        return grade(*pair, config)

    runs_programs = any(task_named(row["task"]).runs_programs for _, row in replies)
    scores = [] if runs_programs else worker.while_quick(grade_one, replies)
    threads = config.workers or worker.cores()
    return scores + worker.side_by_side(grade_one, replies[len(scores) :], threads)


def check_graders(tasks: Collection[str], config: RewardConfig) -> None:
    """A grader that is broken would call every reply wrong, and the run would look merely hard."""
    for name in sorted(set(tasks) - {"custom", UNGRADED}):
        task = task_named(name)
        if task.runs_programs:
            sandbox.check(config)
        row, *replies = task.check
        right, wrong = (grade(reply, row | {"task": name}, config) for reply in replies)
        hint = "; does `python grading/math_worker.py` start?" if name == "math" else ""
        require(
            right.correct and not wrong.correct and not wrong.failure,
            f"the {name} grader is broken: a right reply got {right}, a wrong one {wrong}{hint}",
        )
