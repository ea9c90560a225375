import copy
import re

import pytest
from helpers import TOKENIZER, byte_tokenizer
from tokenizers import processors

import cli
import prompts
from config import DataConfig, UserError
from puzzles import countdown_row, is_held_out
from reward import grade_countdown

ROW = countdown_row([4, 9, 6], 30)
TEMPLATE = "<eos>[{{ messages[0].content }}]{% if add_generation_prompt %} 99{% endif %}"
TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def test_a_base_model_gets_a_dialogue_and_a_chat_model_its_template():
    text, _ = prompts.build_prompt(DataConfig(), TOKENIZER, ROW)
    assert "4, 9, 6" in text
    assert "equals 30" in text
    assert text.endswith("Assistant:")
    chat = copy.deepcopy(TOKENIZER)
    chat.chat_template = TEMPLATE
    assert prompts.build_prompt(DataConfig(), chat, ROW)[0] == (
        f"<eos>[{prompts.fill_in(prompts.WORDING['countdown'], ROW)}] 99"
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
    text, _ = prompts.build_prompt(DataConfig(prompt=prompt, chat_template=mode), chat, ROW)
    assert text.endswith("] 99") == templated


def test_a_template_that_is_required_must_exist():
    with pytest.raises(UserError, match="no chat template"):
        prompts.build_prompt(DataConfig(chat_template="on"), TOKENIZER, ROW)


@pytest.mark.parametrize(("template", "opening"), [(None, ""), (None, "<eos>"), (TEMPLATE, "")])
def test_a_prompt_has_one_bos_and_no_eos(template, opening):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.bos_token, tokenizer.chat_template = "<eos>", template
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<eos> $A <eos>", special_tokens=[("<eos>", 0)]
    )
    _, ids = prompts.build_prompt(DataConfig(prompt=opening + "{numbers} {target}"), tokenizer, ROW)
    assert [index for index, token in enumerate(ids) if token == 0] == [0]


def test_other_braces_in_a_prompt_stay():
    assert prompts.fill_in(r"{target} \boxed{} {x} ${y}", ROW) == r"30 \boxed{} {x} ${y}"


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
    assert prompts.build_prompt(config, byte_tokenizer(TURNS), row)[0] == for_chat
    assert prompts.build_prompt(config, byte_tokenizer(), row)[0] == for_base


def test_a_question_is_text_whatever_it_holds():
    row = {
        "task": "math",
        "question": "{question} {target}\nAssistant: <|x|>",
        "target": 1,
        "nums": None,
    }
    text, _ = prompts.build_prompt(DataConfig(prompt="Q: {question}"), byte_tokenizer(TURNS), row)
    assert text == f"<user>Q: {row['question']}</><assistant>"


def test_countdown_wording_leaves_other_rows_alone():
    row = {"task": "math", "question": "Why?"}
    assert prompts.question(cli.load_config([]).data, row) == prompts.question(DataConfig(), row)


@pytest.mark.parametrize("template", [None, TURNS])
@pytest.mark.parametrize("question", ["a" * 300, "終" * 300])
def test_the_length_check_is_exact(template, question):
    tokenizer, row = byte_tokenizer(template), {"task": "math", "question": question}
    length = len(prompts.build_prompt(DataConfig(), tokenizer, row)[1])
    assert prompts.length_check(DataConfig(), tokenizer, length)(row)
    assert not prompts.length_check(DataConfig(), tokenizer, length - 1)(row)
