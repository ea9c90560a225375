"""Published chat templates, as TRL's package ships them: what is taught, told and read."""

import importlib.util
import re
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest
from test_environment import OWN, ROW, config_of, observed, play, results, tools
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import environment
from config import DataConfig
from reading import calls
from reading.calls import Call
from reading.chat import Chat, Posed, end_ids
from reading.conversation import THOUGHT, THOUGHTS, said, user
from reading.rows import Lost

# The tokens that end a reply and a turn with calls, and whether it takes a thought as a field.
# Without the second, a template cannot write calls.
FAMILIES = {
    "qwen2_5": ("<|im_end|>", "<|im_end|>", False),
    "qwen3": ("<|im_end|>", "<|im_end|>", True),
    "qwen3_5_think": ("<|im_end|>", "<|im_end|>", True),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>", False),
    "gemma3": ("<end_of_turn>", None, False),
    "gemma4_v5": ("<turn|>", "<|tool_response>", True),
    "gptoss": ("<|return|>", "<|call|>", True),
    "glm4moe": ("<|user|>", "<|observation|>", True),
    "glm4_7": ("<|user|>", "<|observation|>", True),
    "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", None, False),
    "deepseekv4_1_flash": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>", True),
    "nemotron_3_nano": ("<|im_end|>", "<|im_end|>", True),
    "mistral_large_4": ("</s>", "</s>", True),
    "olmo3_instruct": ("</s>", "<|im_end|>", False),
    "lfm2_2_5": ("<|im_end|>", "<|im_end|>", True),
    "phi4": ("<|im_end|>", None, False),
    "cohere": ("<|END_OF_TURN_TOKEN|>", None, False),
    "smollm2": ("<|im_end|>", None, False),
}
CALLERS = [name for name, (_, call_end, _) in FAMILIES.items() if call_end]
THINKERS = [name for name, (*_, has_field) in FAMILIES.items() if has_field]
TOOLS = [environment.schema_of(f"{OWN}:{name}") for name in ("add", "echo")]
ADD, ECHO = Call("add", {"a": 2, "b": 3}), Call("echo", {"text": "007"})
ANSWER = "<answer>5</answer>"


def source_of(name):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("the templates come with TRL")
    return (Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").read_text("utf-8")


@cache
def tokenizer_of(name):
    """Of bytes, but two line breaks are one token, as in Qwen's and Llama's."""
    source, pieces = source_of(name), [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    special = re.findall(r"<[|｜][^\s<>]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]", source)
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|tool_response)>", source))))
    return tokenizer


def thinking(message, thought):
    return message | dict.fromkeys(THOUGHTS, thought)


def calling(number, call, result):
    turn, id = calls.message([call]), f"call{number:05}"
    turn["tool_calls"][0]["id"] = id
    return [turn, {"role": "tool", "name": call.name, "tool_call_id": id, "content": result}]


ASKED = user(ROW["question"])
CHATS = {
    "plain": [ASKED, said(ANSWER)],
    "thought": [ASKED, thinking(said(ANSWER), "Mused.")],
    "turns": [
        {"role": "system", "content": "Ruled."},
        *[ASKED, said("First."), user("Again?"), said("Second."), user("Sure?"), said(ANSWER)],
    ],
    "calls": [ASKED, *calling(1, ADD, "5"), *calling(2, ECHO, "007"), said(ANSWER)],
}
KINDS = {"plain": FAMILIES, "thought": THINKERS, "turns": FAMILIES, "calls": CALLERS}
CASES = [(name, kind) for kind, names in KINDS.items() for name in names]


def taught(name, messages, offered=()):
    """The chat, the lesson, and the text of each run of taught tokens."""
    chat, first = Chat(DataConfig(), tokenizer_of(name), offered), messages.index(ASKED) + 1
    posed, reply = Posed(messages[:first]), messages[first:]
    assert chat.fits(posed, 10**5, reply)
    lesson = chat.lesson(posed, reply)
    runs = groupby(zip(lesson.mask, lesson.ids, strict=True), lambda pair: pair[0])
    return chat, lesson, [chat.tokenizer.decode([i for _, i in run]) for own, run in runs if own]


def own_rendering(name, kind, **options):
    """With the date that we give a template in place of its clock."""
    source = re.sub(r"""strftime_now\("%Y-%m-%d"\)""", '"2024-07-26"', source_of(name))
    offered = TOOLS if kind == "calls" else None
    return tokenizer_of(name.removesuffix("_training")).apply_chat_template(
        CHATS[kind], offered, chat_template=source, **options
    )


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_what_is_taught_is_the_templates_own_rendering(name, kind):
    (end, call_end, _), tokenizer = FAMILIES[name], tokenizer_of(name)
    _, lesson, turns = taught(name, CHATS[kind], TOOLS * (kind == "calls"))
    expected = own_rendering(name, kind).input_ids
    if name.startswith("glm"):  # whose turns end at the next one's role
        expected.append(tokenizer.convert_tokens_to_ids(end))
    ids = lesson.prompt_ids + lesson.ids
    assert ids == expected[: len(ids)]
    assert not tokenizer.decode(expected[len(ids) :]).strip()

    own = [message for message in CHATS[kind] if message["role"] == "assistant"]
    for message, text in zip(own, turns, strict=True):
        assert message["content"] in text and message.get(THOUGHT, "") in text
        assert "tool_calls" not in message or text.endswith(call_end)
    assert turns[-1].endswith(end) and turns[-1].count(end) == 1
    assert not re.search("Ruled|What is|Again|Sure|assistant\n", "".join(turns))
    assert tokenizer.convert_tokens_to_ids(end) in end_ids(tokenizer)


# TRL has marked the assistant's parts in copies of the templates, and in some has changed more.
MARKED = ["qwen2_5", "llama3_1", "gemma3", "phi4", "cohere", "smollm2"]


@pytest.mark.parametrize(("name", "kind"), [case for case in CASES if case[0] in MARKED])
def test_the_mask_is_transformers_own_where_a_template_has_one(name, kind):
    marked = own_rendering(f"{name}_training", kind, return_assistant_tokens_mask=True)
    runs = groupby(zip(marked.assistant_masks, marked.input_ids, strict=True), lambda pair: pair[0])
    expected = [tokenizer_of(name).decode([i for _, i in run]) for own, run in runs if own]
    turns = taught(name, CHATS[kind], TOOLS * (kind == "calls"))[2]
    assert turns == [text.rstrip("\n") for text in expected]  # no reply goes on past its end


@pytest.mark.parametrize("name", FAMILIES)
def test_a_thought_in_the_text_is_taught_as_one_in_a_field_and_is_no_answer(name):
    chat, lesson, (turn,) = taught(name, CHATS["thought"])
    inline = taught(name, [ASKED, said(f"<think>\nMused.\n</think>\n\n{ANSWER}")])[2][0]
    assert "".join(inline.split()) == "".join(turn.split())
    assert turn.index("Mused.") < turn.index(ANSWER)
    if chat.template.thinks:
        assert chat.template.answer(lesson.prompt, lesson.turns[0]["content"]).strip() == ANSWER
        assert chat.template.answer(lesson.prompt, turn.partition("Mused.")[0] + ANSWER) == ""


@pytest.mark.parametrize("name", FAMILIES)
def test_no_answer_is_taught_inside_an_open_thought(name):
    chat, lesson, _ = taught(name, CHATS["plain"])
    text = chat.tokenizer.decode(lesson.prompt_ids + lesson.ids).partition(ASKED["content"])[2]
    assert text.count("<think>") <= text.count("</think>")


@pytest.mark.parametrize("name", FAMILIES)
def test_rl_runs_the_calls_that_were_taught_and_tells_their_results_in_the_same_tokens(name):
    chat, lesson, turns = taught(name, CHATS["calls"], TOOLS)
    assert chat.is_tagged(Posed([ASKED])) == (name not in CALLERS)
    prompt = chat.prompt_text(Posed([ASKED]))
    is_open = prompt.rstrip().endswith("<think>")
    script = ["</think>" * (is_open and "</think>" not in turn) + turn for turn in turns]
    settings = tools("add", "echo"), "rollout.max_tokens=2000"
    episode = play(script, *settings, tokenizer=chat.tokenizer, end="")
    assert results(episode) == [("5", None), ("007", None)] and episode.score.correct
    if name not in CALLERS:  # whose turns stop at </tool_call>, before their end token
        ended = [token for token in lesson.ids if token in end_ids(chat.tokenizer)]
        assert sum(token in ended for token in episode.reply.ids) == len(ended)
    if not is_open:  # otherwise the template would have left a thought open
        assert episode.prompt_ids + episode.reply.ids == lesson.prompt_ids + lesson.ids
    else:
        told = [token for token, own in zip(lesson.ids, lesson.mask, strict=True) if not own]
        bare = [
            re.sub(r"<think>|\n|<｜end\S+?>", "", text)
            for text in (observed(episode, chat.tokenizer), chat.tokenizer.decode(told))
        ]
        assert bare[0] == bare[1]


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "gptoss", "nemotron_3_nano", "gemma4"]
)
@pytest.mark.parametrize("call", [ADD, Call("echo", {"text": 'a "b" {c}\n d'})])
def test_calls_are_read_as_transformers_parses_them(name, call):
    chat, lesson, (turn, _) = taught(name, [ASKED, *calling(1, call, "5"), said("So.")], TOOLS)
    from trl.chat_template_utils import add_response_schema

    parsed = add_response_schema(chat.tokenizer).parse_response(
        turn, prefix=lesson.prompt, tools=TOOLS
    )
    expected = [Call(**made["function"]) for made in parsed["tool_calls"]]
    assert (
        chat.calls(Posed([ASKED]), lesson.prompt, lesson.turns[0]["content"]) == expected == [call]
    )


@pytest.mark.parametrize("name", [name for name in CALLERS if name not in ("llama3_1", "gptoss")])
def test_several_calls_in_a_turn(name):
    both = [calls.message([ADD, ECHO]), *({"role": "tool", "content": text} for text in "57")]
    chat, lesson, _ = taught(name, [ASKED, *both, said(ANSWER)], TOOLS)
    assert chat.calls(Posed([ASKED]), lesson.prompt, lesson.turns[0]["content"]) == [ADD, ECHO]
    assert chat.calls(Posed([ASKED]), lesson.prompt, lesson.turns[-1]["content"]) == []


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("gptoss", [ASKED, calls.message([ADD, ECHO])], "drops the calls of its assistant turn"),
        ("llama3_1", [ASKED, calls.message([ADD, ECHO])], "only supports single tool-calls"),
        ("gemma", CHATS["turns"], "System role not supported"),
        ("qwen2_5", [ASKED, {"role": "critic", "content": "No."}, said("A")], "drops"),
        ("qwen3", [ASKED, said("A"), said("B")], "follow one another"),
        ("qwen3", [ASKED, said("Models use <think> and </think> tags.")], "drops the text"),
    ],
)
def test_what_a_template_cannot_write_is_a_cause(name, messages, cause):
    with pytest.raises(Lost, match=cause):
        taught(name, messages, TOOLS)


@pytest.mark.parametrize(
    ("name", "turn", "found"),
    [
        ("llama3_1", '<|python_tag|>{"name": "add", "parameters": {"a": 2, "b": 3}}', [ADD]),
        ("llama3_1", '{"name": "Bob", "age": 3}', []),
        (
            "gptoss",  # as the model writes it, unlike its template
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.add <|constrain|>json<|message|>{"a": 2, "b": 3}',
            [ADD],
        ),
        (
            "gptoss",
            '<|channel|>analysis<|message|>Try to=functions.add {"a": 1}<|end|>'
            "<|start|>assistant<|channel|>final<|message|>5",
            [],
        ),
        ("gptoss", '<|channel|>final<|message|>It went to=functions.add {"a": 2, "b": 3}', []),
        ("gptoss", "<|channel|>final <|constrain|>JSON<|message|>{}", []),
        (
            "qwen3_5_think",
            "</think><tool_call><function=add><parameter=a>2</parameter><parameter=b>3</parameter></function></tool_call>",
            [ADD],
        ),
    ],
)
def test_calls_as_models_write_them(name, turn, found):
    chat, posed = Chat(DataConfig(), tokenizer_of(name), TOOLS), Posed([ASKED])
    assert chat.calls(posed, chat.prompt_text(posed), turn) == found


@pytest.mark.parametrize("name", [*CALLERS, "qwen3_coder_v2"])
def test_arguments_of_every_type_read_back(name):
    values = {"b": False, "l": ["a", "b c"], "o": {"k": [1, True, None]}, "n": None, "f": -0.5}
    kinds = zip(values, ["boolean", "array", "object", "string", "number"], strict=True)
    inputs = {key: {"type": kind, "description": key, "nullable": True} for key, kind in kinds}
    parameters = {"type": "object", "properties": inputs}
    tool = {"name": "f", "description": "F.", "parameters": parameters}
    messages = [ASKED, *calling(1, Call("f", values), "5"), said("So.")]
    chat, lesson, _ = taught(name, messages, [{"type": "function", "function": tool}])
    found = chat.calls(Posed([ASKED]), lesson.prompt, lesson.turns[0]["content"])
    assert found == [Call("f", values)]


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_in_the_text_before_a_call(name):
    turn, result = calling(1, ADD, "5")
    messages = [ASKED, turn | {"content": "<think>Mused.</think>"}, result, said(ANSWER)]
    apart = [ASKED, thinking(turn, "Mused."), result, said(ANSWER)]
    texts = ["".join(taught(name, own, TOOLS)[2][0].split()) for own in (messages, apart)]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(("name", "end"), [("llama3_1", "<|eom_id|>"), ("gptoss", "<|return|>")])
def test_a_turn_that_another_token_has_ended_is_not_closed_again(name, end):
    chat = environment.chat_for(config_of("rollout.env=guess"), tokenizer_of(name))
    ending, told = chat.tokenizer.convert_tokens_to_ids(end), [user("No.")]
    closed, still_open = (chat.observation(Posed([ASKED]), "", told, e) for e in (ending, None))
    assert chat.tokenizer.decode(closed).startswith("<|start")
    assert closed == still_open[1:]
