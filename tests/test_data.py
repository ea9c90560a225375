import copy
import itertools
import re
from collections import Counter
from fractions import Fraction

import pytest
from helpers import TOKENIZER, python
from tokenizers import processors

import cli
import data
from config import DataConfig, UserError
from reward import OPERATIONS, grade_countdown

ROW = {"nums": [4, 9, 6], "target": 30}
TEMPLATE = "<eos>[{{ messages[0].content }}]{% if add_generation_prompt %} 99{% endif %}"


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
    return [data.training_row(config, seed, step, index) for index in range(count)]


@pytest.mark.parametrize("operators", ["+-*/", "+-", "*/"])
def test_puzzles_are_solvable_and_in_tinyzeros_ranges(operators):
    config = DataConfig(operators=operators)
    for row in training_rows(config, 25) + data.held_out_rows(config, 10):
        assert len(row["nums"]) in (3, 4)
        assert all(1 <= number <= 99 for number in row["nums"])
        assert 10 <= row["target"] <= 100
        assert solvable([Fraction(n) for n in row["nums"]], row["target"], operators)


def test_three_and_four_numbers_are_equally_common():
    counts = Counter(len(row["nums"]) for row in training_rows(DataConfig(), 600))
    assert 260 < counts[3] < 340


def test_no_seed_or_order_brings_a_held_out_puzzle_into_training():
    config = DataConfig(numbers=[3], max_number=6, min_target=1, operators="+-")
    held_out = [(tuple(sorted(r["nums"])), r["target"]) for r in data.held_out_rows(config, 25)]
    rows = [row for seed in range(3) for row in training_rows(config, 700, seed)]
    trained = {(tuple(sorted(row["nums"])), row["target"]) for row in rows}
    assert len(set(held_out)) == 25
    assert len(trained) > 100  # most of the others
    assert not trained & set(held_out)


def test_puzzles_follow_from_seed_step_and_index():
    config = DataConfig()
    keys = list(itertools.product(range(3), repeat=3))
    rows = [data.training_row(config, *key) for key in keys]
    assert len({str(row) for row in rows}) == len(keys)
    assert rows[::-1] == [data.training_row(config, *key) for key in reversed(keys)]


def test_the_split_is_the_same_in_every_release():
    """Otherwise an old model would be scored on puzzles that it was trained on."""
    held_out = [t for t in range(1, 30) if data.is_held_out({"nums": [9, 2, 4], "target": t})]
    assert held_out == [4, 5, 7, 18, 21, 26, 27]


def test_impossible_settings_are_named():
    with pytest.raises(UserError, match="no training puzzle"):
        data.training_row(DataConfig(max_number=2, operators="+"), 0, 1, 0)
    with pytest.raises(UserError, match=r"eval\.size is 50, but only \d+"):
        data.held_out_rows(DataConfig(numbers=[2], max_number=4, min_target=1), 50)


def test_a_base_model_gets_a_dialogue_and_a_chat_model_its_template():
    text, _ = data.build_prompt(DataConfig(), TOKENIZER, ROW)
    assert "4, 9, 6" in text
    assert "equals 30" in text
    assert text.endswith("Assistant:")
    chat = copy.deepcopy(TOKENIZER)
    chat.chat_template = TEMPLATE
    assert data.build_prompt(DataConfig(), chat, ROW)[0] == (
        f"<eos>[{data.fill_in(data.QUESTION, ROW)}] 99"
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
    text, _ = data.build_prompt(DataConfig(prompt=prompt, chat_template=mode), chat, ROW)
    assert text.endswith("] 99") == templated


def test_a_template_that_is_required_must_exist():
    with pytest.raises(UserError, match="no chat template"):
        data.build_prompt(DataConfig(chat_template="on"), TOKENIZER, ROW)


@pytest.mark.parametrize(("template", "opening"), [(None, ""), (None, "<eos>"), (TEMPLATE, "")])
def test_a_prompt_has_one_bos_and_no_eos(template, opening):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.bos_token, tokenizer.chat_template = "<eos>", template
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<eos> $A <eos>", special_tokens=[("<eos>", 0)]
    )
    _, ids = data.build_prompt(DataConfig(prompt=opening + "{numbers} {target}"), tokenizer, ROW)
    assert [index for index, token in enumerate(ids) if token == 0] == [0]


def test_other_braces_in_a_prompt_stay():
    assert data.fill_in(r"{target} \boxed{} {x} ${y}", ROW) == r"30 \boxed{} {x} ${y}"


def test_worked_examples_in_recipes_are_right_and_not_held_out():
    prompt = cli.load_config(["smollm2"]).data.prompt
    examples = re.findall(r"Numbers: ([\d, ]+)\. Target: (\d+)\.\n(.*)", prompt)
    assert examples
    for numbers, target, reply in examples:
        row = {"nums": [int(n) for n in numbers.split(",")], "target": int(target)}
        assert grade_countdown(reply, row).correct
        assert not data.is_held_out(row)


def test_data_and_graders_import_no_torch():
    result = python("-c", "import sys, data, reward; print('torch' in sys.modules)")
    assert result.stdout == "False\n"
