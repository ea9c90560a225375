import copy
import itertools
import json
import re
from collections import Counter
from fractions import Fraction

import pytest
from helpers import (
    ROOT,
    TOKENIZER,
    byte_tokenizer,
    copy_project,
    prompt_for,
    python,
    read_jsonl,
    write_jsonl,
)
from tokenizers import processors

import data
import tasks
from config import DataConfig, RewardConfig, UserError
from data import is_held_out
from reading import readers
from reading.chat import Chat
from reward import OPERATIONS, grade_countdown
from support import cli
from tasks import countdown_row


def questions(numbers):
    return [{"question": f"Q{number}", "answer": number} for number in numbers]


def load(*args, fits=lambda row: True):
    config, notices = cli.load_config(["countdown", *args]), []
    return data.load_rows(config, fits, notices.append, None), notices


def drawn(dataset, steps, indices):
    return [dataset.training_row(step, index)["question"] for step in steps for index in indices]


def test_an_epoch_has_every_row_once_in_a_new_order(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", questions(range(33)))
    dataset, _ = load(f"data.train={path}", "rollout.prompts=4")
    order = drawn(dataset, range(1, 16), range(4))  # 30 rows: the boundary falls inside a step
    held_out = [row["question"] for row in dataset.held_out]
    assert len(held_out) == 3
    assert Counter(order[:30] + held_out) == Counter(f"Q{number}" for number in range(33))
    assert sorted(order[:30]) == sorted(order[30:])
    assert order[:30] != order[30:]
    assert drawn(dataset, [1], range(4, 8)) not in (order[:4], order[4:8])  # a refill
    other, _ = load(f"data.train={path}", "rollout.prompts=4", "seed=1")
    assert other.held_out == dataset.held_out
    assert drawn(other, [1], range(4)) != order[:4]


def test_copies_of_a_problem_stay_on_one_side_whatever_fits(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", questions([*range(50)] * 2))
    dataset, _ = load(f"data.train={path}")
    held_out = {row["question"] for row in dataset.held_out}
    assert (len(held_out), len(dataset.training)) == (5, 90)
    assert not held_out & set(drawn(dataset, range(1, 4), range(32)))
    fewer, _ = load(f"data.train={path}", fits=lambda row: row["question"] != min(held_out))
    assert {row["question"] for row in fewer.held_out} == held_out - {min(held_out)}


def test_an_evaluation_file_is_used_whole_and_left_out_of_training(tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", questions(range(10)))
    test = write_jsonl(tmp_path / "b.jsonl", questions(range(8, 400)))
    dataset, notices = load(f"data.train={train}", f"data.eval={test}")
    assert (len(dataset.training), len(dataset.held_out)) == (8, 392)
    assert notices == [
        "2 row(s) of data.train pose 2 problem(s) of data.eval, and are left out of training"
    ]
    dataset, _ = load(f"data.train={train}", f"data.eval={test}", "eval.size=7")
    assert (len(dataset.training), len(dataset.held_out)) == (8, 7)  # also those not yet scored

    write_jsonl(train, [{**row, "question": f" {row['question']}\n"} for row in questions([9] * 3)])
    with pytest.raises(UserError, match=r"no row is left .* data\.train_on_eval=true"):
        load(f"data.train={train}", f"data.eval={test}")
    dataset, notices = load(f"data.train={train}", f"data.eval={test}", "data.train_on_eval=true")
    assert (len(dataset.training), notices[0][:17]) == (3, "warning: 3 row(s)")


def test_the_generator_avoids_an_evaluation_files_puzzles(tmp_path):
    row = load()[0].training_row(1, 0)
    path = write_jsonl(
        tmp_path / "a.jsonl", [tasks.countdown_row(row["nums"][::-1], row["target"])]
    )
    assert load(f"data.eval={path}")[0].training_row(1, 0) != row


def test_skipped_rows_are_counted_with_an_example(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", questions([1, "", None, 22, 33, 44, 5]))
    dataset, notices = load(f"data.train={path}", fits=lambda row: len(row["question"]) < 3)
    assert "skipped 2 unusable row(s), such as line 2: it has no answer" in notices[0]
    assert "skipped 3 row(s), such as line 4: the prompt is over" in notices[1]
    assert len(dataset.training) + len(dataset.held_out) == 2


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"q": "Q", "a": 1}], r"no usable row.*\['q', 'a'\].*data\.columns"),
        (questions([1]), "no row is left to evaluate on"),
        ([{"question": json.loads("[" * 40 + "]" * 40)}], "line 1: the row is nested over"),
        (questions([1, "9" * 999]), "line 2: the row is over the limit"),
    ],
)
def test_files_that_cannot_be_used(records, message, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW_SIZE", 500)
    with pytest.raises(UserError, match=message):
        load(f"data.train={write_jsonl(tmp_path / 'a.jsonl', records)}")


def test_the_command_prints_rows_that_it_reads_back_and_imports_no_torch(tmp_path):
    path = tmp_path / "[my], rows.csv"
    path.write_text("Frage;Answer\nGröße?;007\nNone;\n", "utf-16")
    result = python("-X", "importtime", "data.py", path, "data.columns=question=Frage")
    assert json.loads(result.stdout) == {"task": "math", "question": "Größe?", "answer": "007"}
    assert "skipped 1 unusable row(s), such as line 3" in result.stderr
    assert " torch" not in result.stderr
    (tmp_path / "again.jsonl").write_text(result.stdout, "utf-8")
    assert python("data.py", tmp_path / "again.jsonl").stdout == result.stdout


def solvable(values, target, operators):
    """Brute force, by another method than the generator's."""
    if len(values) == 1:
        return values[0] == target
    return any(
        solvable([OPERATIONS[operator](a, b), *rest], target, operators)
        for a, b, *rest in set(itertools.permutations(values))
        for operator in operators
        if operator != "/" or b
    )


def training_rows(config, count, seed=0, step=1):
    return [data.training_puzzle(config, seed, step, index) for index in range(count)]


@pytest.mark.parametrize("operators", ["+-*/", "+-", "*/"])
def test_puzzles_are_solvable_and_in_tinyzeros_ranges(operators):
    config = DataConfig(operators=operators)
    for row in training_rows(config, 25) + data.held_out_puzzles(config, 10):
        assert len(row["nums"]) in (3, 4)
        assert all(1 <= number <= 99 for number in row["nums"])
        assert 10 <= row["target"] <= 100
        assert solvable([Fraction(n) for n in row["nums"]], row["target"], operators)


def test_three_and_four_numbers_are_equally_common():
    counts = Counter(len(row["nums"]) for row in training_rows(DataConfig(), 600))
    assert 260 < counts[3] < 340


def test_no_seed_or_order_brings_a_held_out_puzzle_into_training():
    config = DataConfig(numbers=[3], max_number=6, min_target=1, operators="+-")
    held_out = [(tuple(sorted(r["nums"])), r["target"]) for r in data.held_out_puzzles(config, 25)]
    rows = [row for seed in range(3) for row in training_rows(config, 700, seed)]
    trained = {(tuple(sorted(row["nums"])), row["target"]) for row in rows}
    assert len(set(held_out)) == 25
    assert len(trained) > 100  # most of the others
    assert not trained & set(held_out)


def test_puzzles_follow_from_seed_step_and_index():
    config = DataConfig()
    keys = list(itertools.product(range(3), repeat=3))
    rows = [data.training_puzzle(config, *key) for key in keys]
    assert len({str(row) for row in rows}) == len(keys)
    assert rows[::-1] == [data.training_puzzle(config, *key) for key in reversed(keys)]


def test_the_split_is_the_same_in_every_release():
    """Otherwise an old model would be scored on puzzles that it was trained on."""
    held_out = [t for t in range(1, 30) if data.is_held_out(countdown_row([9, 2, 4], t))]
    assert held_out == [4, 5, 7, 18, 21, 26, 27]


def test_impossible_settings_are_named():
    with pytest.raises(UserError, match="no training puzzle"):
        data.training_puzzle(DataConfig(max_number=2, operators="+"), 0, 1, 0)
    with pytest.raises(UserError, match=r"eval\.size is 50, but only \d+"):
        data.held_out_puzzles(DataConfig(numbers=[2], max_number=4, min_target=1), 50)


@pytest.mark.parametrize("digits", [1, 2, 30])
def test_products_are_right_and_a_held_out_one_is_never_trained_on_reversed(digits):
    config = DataConfig(task="multiply", digits=digits)

    def factors(rows):
        found = [sorted(map(int, re.findall(r"\d+", row["question"]))) for row in rows]
        assert [str(a * b) for a, b in found] == [row["answer"] for row in rows]
        assert {len(str(factor)) for pair in found for factor in pair} == {digits}
        return set(map(tuple, found))

    held_out = factors(data.held_out_puzzles(config, 4))
    assert len(held_out) == 4
    assert not held_out & factors(training_rows(config, 500))


ROW = countdown_row([4, 9, 6], 30)
TEMPLATE = "<eos>[{{ messages[0].content }}]{% if add_generation_prompt %} 99{% endif %}"
TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def test_a_base_model_gets_a_dialogue_and_a_chat_model_its_template():
    text, _ = prompt_for(DataConfig(), TOKENIZER, ROW)
    assert "4, 9, 6" in text
    assert "equals 30" in text
    assert text.endswith("Assistant:")
    chat = copy.deepcopy(TOKENIZER)
    chat.chat_template = TEMPLATE
    assert prompt_for(DataConfig(), chat, ROW)[0] == (
        f"<eos>[{data.fill_in(tasks.TASKS['countdown'].wording, ROW)}] 99"
    )


@pytest.mark.parametrize(
    ("mode", "prompt", "templated"),
    [
        ("auto", "{numbers} {target}", True),
        ("auto", "<|im_start|>user\n{numbers} {target}", False),
        ("auto", "User: {numbers} {target}\nAssistant: Let me see.", False),
        ("on", "User: {numbers} {target}\nAssistant:", True),
        ("off", "{numbers} {target}", False),
    ],
)
def test_when_the_chat_template_applies(mode, prompt, templated):
    chat = copy.deepcopy(TOKENIZER)
    chat.chat_template = TEMPLATE
    text, _ = prompt_for(DataConfig(prompt=prompt, chat_template=mode), chat, ROW)
    assert text.endswith("] 99") == templated


def test_a_template_that_is_required_must_exist():
    with pytest.raises(UserError, match="no chat template"):
        prompt_for(DataConfig(chat_template="on"), TOKENIZER, ROW)


@pytest.mark.parametrize(("template", "opening"), [(None, ""), (None, "<eos>"), (TEMPLATE, "")])
def test_a_prompt_has_one_bos_and_no_eos(template, opening):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.bos_token, tokenizer.chat_template = "<eos>", template
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<eos> $A <eos>", special_tokens=[("<eos>", 0)]
    )
    _, ids = prompt_for(DataConfig(prompt=opening + "{numbers} {target}"), tokenizer, ROW)
    assert [index for index, token in enumerate(ids) if token == 0] == [0]


def test_other_braces_in_a_prompt_stay():
    assert data.fill_in(r"{target} \boxed{} {x} ${y}", ROW) == r"30 \boxed{} {x} ${y}"


def test_worked_examples_in_recipes_are_right_and_not_held_out():
    prompt = cli.load_config(["smollm2"]).data.prompt
    examples = re.findall(r"Numbers: ([\d, ]+)\. Target: (\d+)\.\n(.*)", prompt)
    assert examples
    for numbers, target, reply in examples:
        row = countdown_row([int(n) for n in numbers.split(",")], int(target))
        assert grade_countdown(reply, row).correct
        assert not is_held_out(row)


def turns(*roles):
    return [{"role": role, "content": role[0].upper()} for role in roles]


@pytest.mark.parametrize(
    ("prompt", "for_chat", "for_base"),
    [
        (" Why? ", "<user> Why? </><assistant>", " Why? "),
        ("User: Why?\nAssistant: <think>",) * 3,
        ("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n",) * 3,
        (
            turns("system", "user"),
            "<system>S</><user>U</><assistant>",
            "System: S\n\nUser: U\n\nAssistant:",
        ),
        (turns("user", "assistant"), "<user>U</><assistant>A", "User: U\n\nAssistant: A"),
    ],
)
def test_a_supplied_prompt_keeps_its_wording(prompt, for_chat, for_base):
    row, config = (
        {"task": "math", "question": "?", "prompt": prompt},
        DataConfig(prompt="{question}"),
    )
    assert prompt_for(config, byte_tokenizer(TURNS), row)[0] == for_chat
    assert prompt_for(config, byte_tokenizer(), row)[0] == for_base


def test_a_question_is_text_whatever_it_holds():
    row = {
        "task": "math",
        "question": "{question} {target}\nAssistant: <|x|>",
        "target": 1,
        "nums": None,
    }
    text, _ = prompt_for(DataConfig(prompt="Q: {question}"), byte_tokenizer(TURNS), row)
    assert text == f"<user>Q: {row['question']}</><assistant>"


def test_countdown_wording_leaves_other_rows_alone():
    row = {"task": "math", "question": "Why?"}
    assert data.question(cli.load_config([]).data, row) == data.question(DataConfig(), row)


@pytest.mark.parametrize("template", [None, TURNS])
@pytest.mark.parametrize("question", ["a" * 300, "終" * 300])
def test_the_length_check_is_exact(template, question):
    tokenizer, row = byte_tokenizer(template), {"task": "math", "question": question}
    length = len(prompt_for(DataConfig(), tokenizer, row)[1])
    chat, posed = Chat(DataConfig(), tokenizer), data.posed(DataConfig(), row)
    assert chat.fits(data.posed(DataConfig(), row | {"question": "a" * 260}), 10**4)
    assert [chat.fits(posed, length - less) for less in (0, 1, 0)] == [True, False, True]


def test_an_unknown_task_is_never_graded_worded_or_generated_as_another():
    row = {"task": "chess", "question": "Q", "tests": "assert True"}
    for attempt in (
        lambda: tasks.grade("```python\npass\n```", row, RewardConfig(unsafe_code=True)),
        lambda: data.question(DataConfig(), row),
        lambda: tasks.identity(row),
        lambda: data.training_puzzle(DataConfig(task="chess"), 0, 1, 0),
    ):
        with pytest.raises(UserError, match=r"must be one of countdown, .*'chess'"):
            attempt()
    with pytest.raises(UserError, match="math has no generator"):
        data.training_puzzle(DataConfig(task="math"), 0, 1, 0)


@pytest.mark.parametrize(
    ("column", "argument", "is_said"),
    [
        ("question", "seed=0", True),
        ("question", "data.task=math", False),
        ("question", "data.prompt=Say: {question}", False),
        ("prompt", "seed=0", False),
    ],
)
def test_questions_that_lose_the_instruction_to_box_are_announced(
    column, argument, is_said, tmp_path
):
    path = write_jsonl(tmp_path / "a.jsonl", [{column: f"Q{n}", "answer": n} for n in range(3)])
    dataset, notices = load(f"data.train={path}", "reward.function=mine.py:grade", argument)
    assert ["without the instruction to box" in notice for notice in notices] == [True] * is_said
    wording = data.question(dataset.config.data, dataset.held_out[0])
    assert ("boxed" in wording) == (argument == "data.task=math")


def test_the_built_in_task_in_the_docs_needs_one_entry_in_one_file(warm_model, tmp_path):
    entry = re.findall(r"```python\n(.*?)```", (ROOT / "docs/step.md").read_text("utf-8"), re.S)[-1]
    copy_project(tmp_path)
    source = (ROOT / "tasks.py").read_text("utf-8")
    source = source.replace("\nTASKS = {\n", "\nTASKS = {\n" + entry)
    (tmp_path / "tasks.py").write_text(source, "utf-8")
    job = ["countdown", "data.task=reverse", f"model.path={warm_model}", "steps=1", "out=run"]
    small = ["rollout.prompts=2", "rollout.max_tokens=4", "eval.size=3"]
    result = python("train.py", *job, *small, cwd=tmp_path, PYTHONPATH="")
    assert result.returncode == 0, result.stderr
    for record in read_jsonl(tmp_path / "run/samples.jsonl"):
        assert f"digits of {record['row']['answer'][::-1]} " in record["prompt"]
