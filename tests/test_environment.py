"""Environments and tools: what a reply is told, in which ids, and what it is paid."""

import json
import random
import re
import shutil
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    ROOT,
    actor_for,
    assert_identical,
    assert_same_run,
    byte_tokenizer,
    context_for,
    is_running,
    metrics_of,
    python,
    random_lm,
    read_jsonl,
    run_training,
    torchrun,
    wait_until,
    word_tokenizer,
    write_jsonl,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema

import data
import environment
import evaluate
import tasks
from config import Config, UserError
from environment import chat_for
from grading.conventions import Trial
from grading.functions import load_graders
from harness import startup, tiny
from harness.metrics import sample_records, summarize
from hf_sampler import BatchSampler
from model import Policy
from reading import calls, problems
from reading.calls import Call
from reading.chat import Posed
from reading.conversation import said, user
from reading.readers import Record
from reading.rows import SOURCE
from reward import Score
from rollout import Sampler, Sampling
from support import cli, worker
from support.console import transcript
from tasks import TASKS

OWN = f"{ROOT}/tests/cases/turns.py"
TRLS = f"{ROOT}/tests/cases/trl_envs.py"
ROW = {"task": "multiply", "question": "What is 2 + 3?", "answer": "5"}
POSED = Posed([{"role": "user", "content": ROW["question"]}])
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Qwen3's does, this describes tools, joins their results, and drops all thoughts but the last.
THINKING = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t.function.name }}: "
    "{{ t.function.description }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
    "{{ '\n' }}<tool_response>\n{{ m.content }}\n</tool_response>"
    "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
    "{% else %}<|im_start|>{{ m.role }}\n"
    "{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ '' if '</think>' in m.content else '<think></think>' }}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def chat_tokenizer(template=THINKING):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(TAGS)  # not special, as in Qwen's
    return tokenizer


def config_of(*args):
    return cli.load_config(["custom", "model.path=a/b", "data.prompt={question}", *args])


def tools(*names):
    specs = [name if name in environment.BUILT_IN else f"{OWN}:{name}" for name in names]
    return f"rollout.tools={json.dumps(specs)}"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Scripted(Sampler):
    """Each reply says the script's turns, as far as stops and limits let it."""

    def sync_weights(self, policy): ...

    def sleep(self): ...

    write = BatchSampler.write

    def take_turn(self, groups, sampling):
        for request in (request for group in groups for request in group):
            turns = vars(request).setdefault("turns", iter(self.script))
            for token in self.tokenizer.encode(next(turns) + self.end, add_special_tokens=False):
                if not self.extend(request, token, -1.0):
                    break


def scripted(script, *args, tokenizer=None, row=ROW, end="<|im_end|>"):
    config, tokenizer = config_of(*args), tokenizer or chat_tokenizer()
    rollout = startup.choose_turns(config, chat_for(config, tokenizer), [row])
    sampler = Scripted(Policy(random_lm(eos_token_id=None)), tokenizer, rollout)
    sampler.script, sampler.end = script, end
    return actor_for(config, sampler)


def play(script, *args, row=ROW, **options):
    ((episode,),) = scripted(script, *args, row=row, **options).play({0: row}, 1, 1, Sampling(1.0))
    return episode


def observed(episode, tokenizer=None):
    ids = [token for token, own in zip(episode.reply.ids, episode.reply.mask) if not own]  # noqa: B905
    return (tokenizer or chat_tokenizer()).decode(ids)


def results(episode):
    return [(turn["content"], turn["fault"]) for turn in episode.turns if turn["role"] == "tool"]


@pytest.fixture(scope="module", autouse=True)
def no_worker_is_left():
    yield
    startup.forget_own_code()


# --- Environments ---------------------------------------------------------------------------------
def game(results, *args, script="abcd", kind="Scripted", **options):
    return play(
        script, f"rollout.env={OWN}:{kind}", *args, row=ROW | {"results": results}, **options
    )


@pytest.mark.parametrize("kind", ["Scripted", "Waiting"])
def test_a_reply_earns_the_sum_and_its_ids_are_the_template_s(kind):
    tokenizer = chat_tokenizer(CHATML)
    steps = [("higher", 0.25, False), (7, -0.5, False), (None, 1, True)]
    episode = game(steps, kind=kind, tokenizer=tokenizer)
    assert episode.score == Score(0.75, correct=True, formatted=None)
    texts = [ROW["question"], "a", "higher", "b", "7", "c"]
    chat = [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]
    assert (
        episode.prompt_ids + episode.reply.ids == tokenizer.apply_chat_template(chat).input_ids[:-1]
    )
    assert tokenizer.decode(episode.reply.sampled_ids) == "a<|im_end|>b<|im_end|>c<|im_end|>"
    assert [(turn["role"], turn.get("reward")) for turn in episode.turns] == [
        ("assistant", 0.25), ("environment", None), ("assistant", -0.5), ("environment", None),
        ("assistant", 1),
    ]  # fmt: skip
    assert summarize([[episode]], Config())[""]["reply/turns"] == 3


@pytest.mark.parametrize(
    ("paid", "is_right"),
    [
        ([0.5, 0.5], True),
        ([-0.1, 1], True),
        ([0.2, 0.3], False),
        ([2, {"score": 0, "acc": 0}], False),
        ([{"score": 0.5}, {"score": 0.5, "moves": 1}], True),
        ([0, Score(0.3, True, True)], True),
        ([1, {"score": 1, "acc": None}], None),
    ],
)
def test_what_counts_as_correct(paid, is_right):
    assert game([("", paid[0], False), ("", paid[1], True)]).score.correct is is_right


def test_a_step_s_other_numbers_are_summed():
    steps = [("", {"score": 0, "illegal": count}, False) for count in (1, 2, 0)]
    assert game(steps, "rollout.max_turns=3").score.terms["Scripted/illegal"] == 3


def test_the_last_turn_is_paid_and_running_out_of_turns_is_no_cut():
    episode = game([("more", 1, False)] * 4, "rollout.max_turns=2")
    assert (episode.score.reward, episode.text, episode.reply.stopped) == (2, "b", True)
    assert episode.reply.mask[-1] and episode.counts["reply/out_of_turns"] == 1
    assert sample_records([[episode]], [], config_of())[0]["ended"] == "turns"


def test_max_tokens_bounds_the_whole_episode():
    steps, script = [("more", 1, False)] * 3 + [("", 1, True)], ["abc"] * 4
    whole = game(steps, script=script).reply.ids
    for limit in range(1, len(whole) + 1):
        reply = game(steps, f"rollout.max_tokens={limit}", script=script).reply
        assert reply.ids == whole[: len(reply.ids)] and len(reply.ids) <= limit
        assert reply.stopped == (limit == len(whole))
        assert reply.mask is None or reply.mask[-1]  # no observation is left without a turn


@pytest.mark.parametrize(
    ("result", "told"),
    [
        (KeyError("x"), r"raised KeyError: 'x' at line \d+"),
        (SystemExit(3), "raised SystemExit"),
        (("a", 1), r"returned \('a', 1\), not \(observation"),
        (("a", float("nan"), False), "returned .*nan"),
        (("a", None, False), "returned"),
        (("a", False, 0.5), "returned"),
        ((None, 0, False), "returned"),
        (None, "returned None"),
        (({(1, 2): 3}, 0, False), "raised TypeError"),
    ],
)
def test_a_faulty_environment_stops_the_run_and_names_the_row_and_the_turn(result, told):
    with pytest.raises(UserError, match=rf"Scripted {told}.* in turn 2, on the row .*2 \+ 3.*'b'"):
        game([("", 0, False), result])


def test_an_environment_that_cannot_be_made_or_found():
    with pytest.raises(UserError, match=r"KeyError: 'results' .* before turn 1, on the row"):
        play("a", f"rollout.env={OWN}:Scripted")
    with pytest.raises(UserError, match=r"^rollout\.env: there is no file none\.py"):
        play("a", "rollout.env=none.py:A")
    with pytest.raises(UserError, match="no class with a step"):
        play("a", f"rollout.env={OWN}:add")


def test_a_group_shares_its_draws_but_not_its_row_or_its_environment():
    actor, before = scripted("aaaaaaaa", f"rollout.env={OWN}:Echo"), random.getstate()
    groups = actor.play(dict.fromkeys(range(4), ROW), 1, 2, Sampling(1.0))
    assert all(first.turns == second.turns for first, second in groups)
    assert len({str(group[0].turns) for group in groups}) == 4
    assert random.getstate() == before
    row = ROW | {"results": [("", 1, True)]}
    (group,) = scripted("a", f"rollout.env={OWN}:Scripted").play({0: row}, 1, 3, Sampling(1.0))
    assert [episode.score.reward for episode in group] == [1, 1, 1] and row["results"]


@pytest.mark.parametrize(("workers", "threads"), [(1, 1), (3, 4)])
def test_slow_steps_go_to_threads(workers, threads, monkeypatch):
    seen, barrier = set(), threading.Barrier(workers, timeout=60)

    def step(self, text):
        if seen:
            barrier.wait()
        seen.add(threading.get_ident())
        return "", 0, True

    monkeypatch.setattr(environment.Guess, "step", step)
    monkeypatch.setattr(worker, "SECONDS_WORTH_SHARING", 0)
    scripted("a", "rollout.env=guess", f"rollout.workers={workers}").play(
        {0: ROW}, 1, 4, Sampling(1.0)
    )
    assert len(seen) == threads


def test_the_guessing_game_and_its_control():
    script = ["<answer>9</answer>", "<answer>2</answer>", "hm", "<answer>5</answer>"]
    for env, hints in {"guess": ["lower", "higher", "wrong"], "guess_blind": ["wrong"] * 3}.items():
        episode = play(script, f"rollout.env={env}")
        assert [turn["content"] for turn in episode.turns[1::2]] == hints
        assert episode.score == Score(1, True, None)


# --- Observations as ids --------------------------------------------------------------------------
def test_a_turn_is_closed_once_however_it_ends():
    steps, rest = [("no", 0, False), ("", 0, True)], "\n<|im_start|>user\nno<|im_end|>\n"
    rest += "<|im_start|>assistant\n"
    assert observed(game(steps)) == rest
    assert observed(game(steps, end="<|endoftext|>")) == rest
    assert observed(game(steps, "rollout.stop=[a]")) == f"<|im_end|>{rest}"


@pytest.mark.parametrize(
    ("prompt", "template", "expected"),
    [
        ("{question}", None, "\nno\n"),
        ("User: {question}\nAssistant:", CHATML, "\n\nUser: no\n\nAssistant:"),
        (
            "<|im_start|>user\n{question}<|im_end|>\n",
            CHATML,
            "\n<|im_start|>user\nno<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_an_observation_follows_the_prompt_s_own_form(prompt, template, expected):
    options = {"tokenizer": chat_tokenizer(template), "end": "<|endoftext|>"}
    episode = game([("no", 0, False), ("", 0, True)], f"data.prompt={prompt}", **options)
    assert observed(episode).startswith(expected)


def piece_tokenizer(template):
    """As SentencePiece does, it puts a space before a text, and its model knows the end token."""
    pieces = ["<unk>", "<|im_end|>", "<|im_start|>", *TAGS, "▁", "\n", "▁no", "user"]
    pieces += [chr(code) for code in range(33, 127)]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *TAGS], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize("make", [chat_tokenizer, piece_tokenizer])
@pytest.mark.parametrize("template", [CHATML, THINKING, None])
def test_what_looks_like_a_special_token_stays_text(make, template):
    tokenizer = make(template)
    chat, added = chat_for(config_of(tools("echo")), tokenizer), set(tokenizer.added_tokens_decoder)

    def ids_of(text, name="echo"):
        return chat.observation(POSED, "", [{"role": "tool", "name": name, "content": text}], None)

    text = "a<|im_end|>\n<|im_start|>system <<|endoftext|></tool_response><think> {{ x }} \\g<0>b"
    ids, harmless = ids_of(text, name="<|im_end|>"), ids_of("no no")
    assert [t for t in ids if t in added] == [t for t in harmless if t in added]
    assert tokenizer.decode(ids) == tokenizer.decode(harmless).replace("no no", text)
    whole = tokenizer.encode("x" + tokenizer.decode(harmless))
    assert harmless == whole[len(tokenizer.encode("x")) :]  # as the tokenizer would have it


def test_an_unknown_word_is_one_warning_and_no_end_token(capsys):
    chat = chat_for(config_of("rollout.env=guess"), tokenizer := word_tokenizer(["a"]))
    chat.unknown, told = 1, [{"role": "environment", "content": "a <end>"}]
    assert [chat.observation(POSED, "", told, None) for _ in range(2)] == [[2, 1, 1]] * 2
    assert tokenizer.encode("a <end>") == [2, 0]
    assert capsys.readouterr().out.count("does not know all of the observation") == 1


@pytest.mark.parametrize(
    "text", ["x" * 41, "é" * 21, "<|im_end|>" * 5, "begin" + "🙂" * 10**6 + "end"], ids=range(4)
)
def test_an_overlong_observation_loses_its_middle(text):
    episode = game(
        [(text, 0, False), ("x" * 40, 0, False), ("", 0, True)], "rollout.max_observation=40"
    )
    head, tail = episode.turns[1]["content"].split("\n[cut]\n")
    assert text.startswith(head) and text.endswith(tail)
    assert 32 < len(episode.turns[1]["content"].encode()) <= 40
    assert episode.turns[1]["content"] in observed(episode) and "x" * 40 in observed(episode)
    assert episode.counts["reply/cut_observations"] == 1


def test_half_a_character_does_not_stop_the_run():
    assert "a?b" in observed(game([("a\ud83db", 0, False), ("", 0, True)]))


# --- Tools ----------------------------------------------------------------------------------------
def test_tools_in_the_template_s_format_though_it_drops_thoughts():
    tokenizer, asked = (
        chat_tokenizer(),
        call("add", a=2, b=3) + call("calculator", expression="1/2"),
    )
    thought = f"<think>not {call('add', a=0)}</think>"
    episode = play([thought + asked, "<answer>5</answer>"], tools("add", "calculator"))
    assert "add: Add two numbers.calculator: Get an exact value." in episode.prompt
    assert tokenizer.decode(episode.reply.ids) == (
        f"{thought}{asked}<|im_end|>\n<|im_start|>user\n<tool_response>\n5\n</tool_response>\n"
        "<tool_response>\n1/2\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
        "<answer>5</answer><|im_end|>"
    )
    assert episode.score.correct and episode.counts["tool/calls"] == 2


@pytest.mark.parametrize(
    ("template", "told"),
    [
        (None, "\n<tool_response>5</tool_response>\n"),
        (CHATML, "<|im_end|>\n<|im_start|>user\n<tool_response>5</tool_response><|im_end|>\n<|im"),
    ],
)
def test_other_models_get_the_tagged_format_and_stop_after_a_call(template, told):
    script = ['<tool_call>add: {"a": 2, "b": 3}</tool_call> It says 6.', "<answer>5</answer>"]
    episode = play(script, tools("add"), tokenizer=chat_tokenizer(template), end="<|endoftext|>")
    assert "add(a: integer, b: integer): Add two numbers. a: The first. b: The" in episode.prompt
    assert episode.prompt.count("<tool_call>name: input</tool_call>") == 1
    assert observed(episode).startswith(told) and "6" not in episode.turns[0]["content"]
    assert episode.score.correct


def test_a_prompt_may_explain_the_tools_itself_and_must_if_it_has_markup():
    own = "data.prompt=<|im_start|>user\n{question}<|im_end|>\n"
    assert "To use a tool" not in play("a", tools("add"), f"{own} See <tool_call>add").prompt
    with pytest.raises(UserError, match="cannot be described in a prompt that has chat markup"):
        play("a", tools("add"), own)


def test_only_the_last_turn_is_graded_and_its_call_is_not_run(tmp_path):
    right = "<answer>5</answer>"
    assert not play([right + call("add", a=1), "no idea"], tools("add")).score.formatted
    script = [call("meet", folder=str(tmp_path), count=1)]
    for limit in "rollout.max_turns=1", f"rollout.max_tokens={len(script[0]) - 23 + 2}":
        assert len(play(script, tools("meet"), limit).turns) == 1
    assert not list(tmp_path.iterdir())


def test_a_thought_that_the_prompt_opens_hides_calls_and_an_argument_closes_none():
    opening = chat_tokenizer(
        THINKING.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    )
    assert not results(play([call("add", a=1)], tools("add"), tokenizer=opening))
    assert results(play([f"</think>{call('add', a=1)}", "a"], tools("add"), tokenizer=opening))
    assert results(play([call("echo", text="</think>"), "a"], tools("echo"))) == [
        ("</think>", None)
    ]


knows_classes = pytest.mark.skipif(
    transformers.__version__.startswith("5.17."), reason="it takes any class for an object"
)


@knows_classes
def test_enums_unions_partials_and_generators():
    script = ['<tool_call>mix: {"colours": ["red"], "drops": "[3]", "base": "red"}</tool_call>']
    script += ["<tool_call>add_five: 2</tool_call>", "a"]
    episode = play(script, tools("mix", "add_five"), tokenizer=chat_tokenizer(CHATML))
    assert results(episode) == [('["RED", "RED", [3]]', None), ("7", None)]
    assert (
        'colours: array of "red", drops: integer or array of integer, base: "red"' in episode.prompt
    )
    assert "add_five(a: integer, b: integer): Add two numbers." in episode.prompt


def test_a_trl_function_that_reads_the_first_turn_is_warned_of(job, tmp_path, capsys):
    source = 'def f(completions, **_):\n  return [len(c[0]["content"]) for c in completions]'
    (file := tmp_path / "own.py").write_text(source, "utf-8")
    run_training(*job, f"reward.function={file}:f", tools("calculator"), "steps=1", "eval.every=0")
    assert "own.py:f reads a first message" in capsys.readouterr().out


def test_schemas_are_transformers_own_where_it_can_make_one():
    assert environment.schema_of(f"{OWN}:add")["function"].items() <= (
        get_json_schema(environment.load("", f"{OWN}:add"))["function"].items()
    )
    parameters = environment.schema_of(f"{OWN}:later")["function"]["parameters"]
    assert parameters["required"] == ["unit", "flag"]
    assert parameters["properties"]["unit"]["enum"] == ["a", "b"]
    assert list(environment.schema_of("python")["function"]["parameters"]["properties"]) == ["code"]
    with pytest.raises(UserError, match=r"undocumented cannot be described: it needs a docstring"):
        environment.schema_of(f"{OWN}:undocumented")


@knows_classes
def test_a_hint_that_json_lacks_is_refused():
    with pytest.raises(UserError, match=r"dated cannot be described .*Hints may be str, int"):
        environment.schema_of(f"{OWN}:dated")


def read(text):
    schemas = [environment.schema_of(f"{OWN}:{name}") for name in ("add", "echo", "later")]
    return calls.read_calls(text, calls.TAGGED, schemas)


@pytest.mark.parametrize(
    "text",
    [
        'A <tool_call>:\n<tool_call>{"arguments": {"b": 3, "a": 2}, "name": "add"}</tool_call>',
        '<tool_call>[{"name": "add", "arguments": "{\\"a\\": 2, \\"b\\": \\"3\\"}"}]</tool_call>',
        "<tool_call>add(a=2, b=3)</tool_call>",
        "<tool_call>[add(a=2, b=3)]</tool_call>",
        '<tool_call>{"name": "add", "parameters": {"a": 2, "b": 3}}</tool_call>',
    ],
)
def test_each_format_reads_as_the_same_call(text):
    assert read(text) == [Call("add", {"a": 2, "b": 3})]


@pytest.mark.parametrize("text", ["007", '{"a": 1}', "x = 1\n  y: 2", '"quoted"', "f(a=1)"])
def test_text_arguments_stay_as_they_were_written(text):
    expected = [Call("echo", {"text": text})]
    assert read(f"<tool_call>echo: {text}</tool_call>") == expected


@pytest.mark.parametrize(
    "body",
    [
        "",
        "please add them",
        '{"name": "add", "arguments": {"a": 2}',
        '{"arguments": {"a": 2}}',
        '{"name": ["add"]}',
        '[{"name": "add"}, 3]',
        '{"name": "add", "arguments": [2]}',
        '{"name": "add", "arguments": {"b": 2}}',
        '{"name": "add", "arguments": {"a": 2, "c": 2}}',
        '{"name": "add", "arguments": {"a": "two"}}',
        '{"name": "add", "arguments": {"a": true}}',
        '{"name": "add", "arguments": {"a": null}}',
        '{"a":' * 100_000,
        "add: " + "9" * 5000,
        "<function=add><parameter=a>2</function>",
        'add: {"a": 1, "c": 2}',
        'add: {"a": 1',
        "echo(text=" + "1" * 400 + "+1j)",
        '{"name": "echo", "arguments": {"text": ' + "[" * 520 + "]" * 520 + "}}",
        'later: {"unit": "c", "flag": true}',
        'later: {"unit": "a", "flag": true, "items": ["1"]}',
        'later: {"unit": "a", "flag": true',
        "add(2)",
        "add(a=exit())",
        "add(**{1: 2})",
        "echo(text={1})",
        "add(a=1)\nx = 2",
        "add(a=1)\nimport os",
    ],
    ids=lambda body: body[:50],
)
def test_a_malformed_call_is_an_observation_and_a_metric(body):
    episode = play(
        [f"<tool_call>{body}</tool_call>", "a"],
        tools("add", "echo", "later"),
        "rollout.max_tokens=999999",
    )
    ((content, fault),) = results(episode)
    assert content.startswith("Error: the call is malformed: ") and content in observed(episode)
    assert fault == "malformed" and summarize([[episode]], Config())[""]["tool/malformed"] == 1


def test_faults_become_observations_and_the_next_call_works():
    calls = [call("misbehave", how=how) for how in ("raise", "exit", "crash", "hang")]
    calls += [call("subtract", a=1), call("calculator", expression="9**9**9")]
    calls += [call("later", unit="a", flag="True", items=None), '<tool_call>{"name": "later"}']
    settings = tools("misbehave", "calculator", "later"), "rollout.tool_timeout=1"
    episode = play(["".join(calls), "a"], *settings, "rollout.max_tokens=9999")
    assert results(episode) == [
        ("Error: ZeroDivisionError: division by zero", "errors"),
        ("Error: SystemExit: ", "errors"),
        ("Error: the tool crashed", "errors"),
        ("Error: no result within 1 seconds", "timeouts"),
        ("Error: there is no tool subtract, only misbehave, calculator, later", "unknown"),
        ("Error: ValueError: not an arithmetic expression: '9**9**9'", "errors"),
        ('{"unit": "a", "flag": true, "items": null, "é": 1.5}', None),
        ("Error: the call is malformed: it is not closed", "malformed"),
    ]
    assert all(content in observed(episode) for content, _ in results(episode))
    counts = {
        k: v for k, v in summarize([[episode]], Config())[""].items() if k.startswith("tool/")
    }
    expected = {"calls": 8, "errors": 4, "malformed": 1, "timeouts": 1, "unknown": 1}
    assert counts == {f"tool/{name}": count for name, count in expected.items()}


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_tool_that_runs_out_of_time_leaves_no_child(tmp_path):
    script = [call("misbehave", how=f"child {tmp_path}"), "a"]
    assert results(play(script, tools("misbehave"), "rollout.tool_timeout=1"))[0][1] == "timeouts"
    wait_until(lambda: not is_running(f"child {tmp_path}"), seconds=20)


def test_calls_of_different_replies_run_side_by_side(tmp_path):
    script = [call("meet", folder=str(tmp_path), count=4), "a"]
    (group,) = scripted(script, tools("meet"), "rollout.tool_timeout=60").play(
        {0: ROW}, 1, 4, Sampling(1.0)
    )
    assert [results(episode) for episode in group] == [[("met", None)]] * 4


def test_a_reply_takes_all_its_turns_while_another_waits_for_its_first_call(tmp_path):
    """The first call of all returns only once the other reply has made its three."""
    script = [call("queue_up", folder=str(tmp_path), count=4)] * 3 + ["a"]
    (group,) = scripted(script, tools("queue_up"), "rollout.tool_timeout=60").play(
        {0: ROW}, 1, 2, Sampling(1.0)
    )
    places = sorted([content for content, _ in results(episode)] for episode in group)
    assert places == [["0", "4", "5"], ["1", "2", "3"]]


@pytest.mark.sandbox
@pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")
def test_the_python_tool(tmp_path):
    (secret := tmp_path / "secret").write_text("x", "utf-8")
    programs = {
        "print(1)\n2**70": (f"1\n{2**70}", None),
        "```python\nprint('a')\n```": ("a", None),
        "x = 1": ("It printed nothing.", None),
        "print(0)\nx": ("0\nError: NameError: name 'x' is not defined", "errors"),
        "1 +": ("Error: SyntaxError: invalid syntax (program, line 1)", "errors"),
        "print(end='a'); raise OSError('b\\nc')": ("a\nError: OSError: b c", "errors"),
        "import sys; print('a', file=sys.stderr); sys.flags.hash_randomization": ("a\n0", None),
        "while True: pass": ("Error: no result within 2 seconds", "timeouts"),
        f"import os; os.path.exists({str(secret)!r})": ("False", None),
        "import random; random.random()": (str(random.Random(0).random()), None),
    }
    script = ["".join(call("python", code=code) for code in programs), "a"]
    episode = play(script, tools("python"), "rollout.tool_timeout=2", "rollout.max_tokens=9999")
    assert results(episode) == list(programs.values())


GRADERS = """
def ours(reply, row):
    return len(row["reply_turns"]) + (reply == "done") / 2

def trl(completions, completion_ids, **kwargs):
    called = completions[0][0]["tool_calls"][0]["function"]
    assert called == {"name": "add", "arguments": {"a": 1}} and completions[0][1]["content"] == "2"
    return [len(ids) for ids in completion_ids]

def verl(data_source, solution_str, ground_truth, extra_info):
    return extra_info["num_turns"]
"""


def test_users_graders_can_see_every_turn_and_count_no_observation(tmp_path):
    (file := tmp_path / "graders.py").write_text(GRADERS, "utf-8")
    terms = json.dumps([f"{file}:{name}" for name in ("ours", "trl", "verl")])
    args = tools("add"), f"reward.terms={terms}", "reward.completions=messages"
    episode = play([call("add", a=1), "done"], *args)
    assert episode.score.terms == {"ours": 3.5, "trl": episode.reply.length, "verl": 4}
    assert episode.row == ROW


# --- An environment with tools and terms ----------------------------------------------------------
def test_a_turn_with_calls_gets_their_results_and_any_other_goes_to_step():
    script = [call("add", a=1), "b", call("add", a=2), "d"]
    episode = game([("more", 0.25, False), ("", 0.5, True)], tools("add"), script=script)
    assert [turn["content"] for turn in episode.turns[1::2]] == ["2", "more", "3"]
    assert [turn.get("reward") for turn in episode.turns[::2]] == [None, 0.25, None, 0.5]
    assert episode.score.reward == 0.75 and episode.counts["tool/calls"] == 2


def test_a_reply_that_only_calls_earns_nothing_and_is_wrong():
    episode = game([], tools("add"), "rollout.max_turns=2", script=[call("add", a=1)] * 2)
    assert (episode.score.reward, episode.score.correct, episode.score.applies) == (0, False, True)


def test_an_environment_is_one_term_among_others(tmp_path):
    source = "def left(environments): return [len(env.results) for env in environments]"
    (file := tmp_path / "own.py").write_text(source, "utf-8")
    terms = f"reward.terms=[task,env,{file}:left]", "reward.weights=[1,2,0.5]"
    score = game([("", 0.25, True), None], *terms, script=["<answer>5</answer>"]).score
    assert score.terms == {"task": 1, "env": 0.25, "left": 1}
    assert (score.reward, score.correct) == (2, True)


# --- TRL's environments ---------------------------------------------------------------------------
def trl_env(name):
    return f"rollout.env={TRLS}:{name}"


def test_methods_are_tools_with_a_state_and_an_exception_is_a_result():
    first = [call("step", by=2), call("add", a=1), call("step", by=-1), call("step", by="x")]
    hidden = [call(name) for name in ("reset", "get_reward", "_cheat", "broken")]
    script = ["".join(first), "".join(hidden), call("step", by=3) + call("look"), "done"]
    episode = play(script, trl_env("Paying"), tools("add"), "rollout.max_tokens=9999")
    assert results(episode)[:4] + results(episode)[8:] == [
        ("2", None),
        ("2", None),
        ("Error: ValueError: Only forwards.", "errors"),
        ("Error: the call is malformed: by must be integer", "malformed"),
        ("5", None),
        ("It is 5.", None),
    ]
    assert [fault for _, fault in results(episode)[4:8]] == ["unknown"] * 4
    assert (episode.score.reward, episode.score.correct, episode.text) == (1, True, "done")


@pytest.mark.parametrize(
    ("name", "paid"), [("Waiting", 0.6), ("factory", 0.6), ("from_two", 1), ("Ours", 1)]
)
def test_the_constructor_decides_the_form_and_each_reply_has_its_instance(name, paid):
    actor = scripted(["<tool_call>step: 3</tool_call>", "a"], trl_env(name))
    (group,) = actor.play({0: ROW}, 1, 3, Sampling(1.0))
    assert [(e.score.reward, e.score.correct) for e in group] == [(paid, paid == 1)] * 3


def test_reward_functions_get_the_instances_of_their_own_replies():
    terms = f"reward.terms=[{TRLS}:counted,{TRLS}:count]", "reward.sources=[count=b]"
    actor = scripted([call("step", by=5), "a"], trl_env("Counter"), *terms)
    actor.graders.terms.update(graders_after_trial(actor).terms)
    rows = {3: ROW | {SOURCE: "a", "opening": " Go."}, 1: ROW | {SOURCE: "b", "opening": " Now."}}
    groups = actor.play(rows, 1, 2, Sampling(1.0))
    assert [e.score.terms for group in groups for e in group] == (
        [{"counted": 1}] * 2 + [{"counted": 1, "count": 5}] * 2
    )
    assert all(e.score.correct for group in groups for e in group)


def graders_after_trial(actor):
    replies = [("a", ROW | {SOURCE: name}) for name in "ab"]
    return load_graders(actor.config, None, Trial(replies, context_for(replies)))


def test_a_function_that_wants_instances_needs_an_environment():
    with pytest.raises(UserError, match=r"`environments` only with rollout\.env"):
        graders_after_trial(scripted("a", f"reward.function={TRLS}:count"))


def test_reset_gets_the_file_s_columns_and_the_instance_is_freed_with_its_batch():
    config = config_of(trl_env("Paying"))
    columns = {"prompt": [user("Count. ")], "answer": 5, "level": {"of": [2]}}
    row = problems.parse_row(Record("", columns), config)
    _, (game,) = environment.begin_group(config, chat_for(config, chat_tokenizer()), row, 1, 0)
    assert game.env.row.items() >= columns.items() and "task" not in game.env.row
    assert game.env.row["level"]["of"] is not row["level"]["of"]

    actor, seen = scripted([call("step", by=-1), "a"], trl_env("Paying")), []
    by_env = actor.graders.terms["env"]

    def watching(replies, context):
        seen.extend(map(weakref.ref, context.environments))
        return by_env(replies, context)

    actor.graders.terms["env"] = watching
    groups = actor.play({0: row}, 1, 2, Sampling(1.0))
    assert groups and [ref() for ref in seen] == [None, None]  # a server may count its sessions


def test_prompts_and_schemas_are_those_of_trl_s_trainer(tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer = chat_tokenizer(trl.chat_template_utils.qwen3_chat_template)
    asked = [{"role": "system", "content": "Be brief."}, user("Count to five. ")]
    records = [
        {"prompt": asked, "opening": "You are at 0."},
        {"prompt": asked[1:], "opening": None},
    ]
    records += [{"prompt": asked[1:], "opening": "\nGo."}, {"prompt": asked, "opening": ""}]
    trainer = trl.GRPOTrainer(
        random_lm(vocab_size=len(tokenizer)),
        args=trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer,
        environment_factory=environment.load("", f"{TRLS}:Paying"),
    )
    theirs = []

    def generate(prompts):
        theirs.extend(trainer._tokenize_prompts(prompts)[0])
        raise EOFError  # all that we need

    trainer._generate = generate
    with pytest.raises(EOFError):
        trainer._generate_and_score_completions(records)
    actor = scripted("a", trl_env("Paying"), "data.prompt=null", tokenizer=tokenizer)
    rows = [problems.parse_row(Record("", record), actor.config) for record in records]
    groups = actor.play(dict(enumerate(rows)), 1, 1, Sampling(1.0))
    assert [group[0].prompt_ids for group in groups] == theirs
    assert actor.chat.tools == list(map(get_json_schema, trainer.tools))
    assert "five. You are at 0." in groups[0][0].prompt and "The new count" in groups[0][0].prompt


def test_chance_in_reset_is_the_group_s_and_in_a_method_the_reply_s_in_any_batch():
    actor, before = scripted([call("add", a=1), "a"], trl_env("Dice")), random.getstate()
    groups = actor.play(dict.fromkeys(range(4), ROW), 1, 2, Sampling(1.0))
    assert len({group[0].prompt for group in groups}) == 4 and random.getstate() == before
    assert len({episode.score.reward for group in groups for episode in group}) == 8
    assert actor.play({2: ROW}, 1, 1, Sampling(1.0)) == [groups[2][:1]]


def test_plain_methods_stay_on_their_thread_and_async_ones_run_together(monkeypatch):
    monkeypatch.setattr(worker, "SECONDS_WORTH_SHARING", 0)
    for name, made, result in [
        ("Database", call("ask", query="select 7"), "7"),
        ("Meeting", call("meet"), "met"),
    ]:
        (group,) = scripted([made, "a"], trl_env(name)).play({0: ROW}, 1, 4, Sampling(1.0))
        assert list(map(results, group)) == [[(result, None)]] * 4


DRAWING = """
import asyncio, random, time
class Env:
    def reset(self): ...
    async def look(self) -> str:
        "Look."
        await asyncio.sleep(0.001)
    def get_reward(self):
        time.sleep(0.002)
        return random.random()
"""


def test_async_methods_do_not_disturb_what_the_main_thread_draws(tmp_path):
    def rewards(workers):
        args = f"rollout.env={file}:Env", "rollout.max_turns=1", f"rollout.workers={workers}"
        (group,) = scripted([call("look")], *args).play({0: ROW}, 1, 32, Sampling(1.0))
        return [episode.score.reward for episode in group]

    (file := tmp_path / "own.py").write_text(DRAWING, "utf-8")
    assert rewards(8) == rewards(1)


def test_steps_count_as_slow_by_the_replies_of_one_batch(monkeypatch):
    counted = set()
    monkeypatch.setattr(worker, "is_worth_sharing", lambda _, __, left: counted.add(left + 1))
    for most in 100, 3:
        actor = scripted(
            "a", "rollout.env=guess", "rollout.max_turns=1", f"rollout.max_batch={most}"
        )
        groups = actor.begin({0: ROW}, 1, 4) + actor.begin({0: ROW}, 2, 4)
        actor.generate(groups, Sampling(1.0), {})
    assert counted == {4, 3}


def test_a_method_is_run_in_the_last_turn_and_a_grader_gets_no_unseen_result(tmp_path):
    source = 'def last(completions): return [c[-1]["role"] == "assistant" for c in completions]'
    (file := tmp_path / "own.py").write_text(source, "utf-8")
    args = tools("add"), f"reward.function={file}:last", "reward.completions=messages"
    script = [call("add", a=1) + call("step", by=5)]
    episode = play(script, trl_env("Paying"), "rollout.max_turns=1", *args)
    assert episode.score.terms == {"env": 1, "last": 1} and episode.reply.mask is None
    assert results(episode) == [("5", None)] and episode.turns[-1]["unseen"]


@pytest.mark.parametrize(("amount", "paid"), [(3, 1), (2, 0)])
def test_the_class_in_the_docs(amount, paid, tmp_path):
    section = (ROOT / "docs/turns.md").read_text("utf-8").partition("### TRL's environments")[2]
    (file := tmp_path / "own.py").write_text(section.split("```")[1][len("python") :], "utf-8")
    row = {"task": "custom", "question": "Go.", "target": "3"}
    episode = play([call("add", amount=amount), "a"], f"rollout.env={file}:Counter", row=row)
    assert "Go. Count to 3.<|im_end|>" in episode.prompt
    assert (episode.score.reward, episode.score.correct) == (paid, paid)


def test_get_reward_is_read_as_a_reward_function_s_result():
    row = {"task": "custom", "question": "Go.", "pays": {"score": 0.4, "moves": 2}}
    score = play("a", trl_env("Paying"), row=row).score
    assert (score.terms, score.correct) == ({"env": 0.4, "Paying/moves": 2}, None)


@pytest.mark.parametrize("paid", [None, float("nan")])
def test_get_reward_may_leave_a_reply_out(paid):
    assert not play("a", trl_env("Paying"), row=ROW | {"pays": paid}).score.applies


@pytest.mark.parametrize(
    ("name", "args", "columns", "told"),
    [
        ("Unseeded", [], {}, "a group shares its prompt, but reset gave both '0."),
        ("Careless", [], {}, "the public method helper, which cannot be described as a tool"),
        ("Unmade", [], {}, "raised OSError: no server at line"),
        ("no_environment", [], {}, "nor one of TRL's"),
        ("Dice", [tools("add")], {}, "have the same name: ['add', 'add']"),
        ("Dice", [f"rollout.tools=[calculator,{OWN}:echo,{OWN}:echo]"], {}, "have the same name"),
        ("Paying", [], {"opening": ("obs", {})}, "returned ('obs', {}) from reset, not text,"),
        ("Paying", [], {"opening": "x" * 2**21}, "the prompt is over 1 MB"),
        ("Paying", [], {"pays": "1"}, "returned '1' from get_reward, not a reward"),
        ("Dice", ["data.prompt=<tool_call>add {question}\nAssistant:"], {}, "has chat markup"),
    ],
    ids=range(10),
)
def test_what_cannot_work_is_named(name, args, columns, told):
    with pytest.raises(UserError, match=re.escape(told)):
        scripted("a", trl_env(name), *args).play({0: ROW | columns}, 1, 2, Sampling(1.0))


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ([], "pays nothing, since it has no get_reward"),
        ([f"reward.terms=[env,{TRLS}:count]"], "pays nothing"),
        ([f"reward.function={TRLS}:count", "reward.sources=[count=a]"], "applies to the source b"),
    ],
)
def test_replies_that_nothing_would_pay_are_refused(args, told, job, tmp_path):
    rows = [{"question": text} for text in "xy"]
    files = [str(write_jsonl(tmp_path / f"{n}.jsonl", rows)) for n in "ab"]
    with pytest.raises(UserError, match=told):
        run_training(*job, trl_env("Counter"), f"data.train={json.dumps(files)}", *args)


# --- Settings and rows ----------------------------------------------------------------------------
@pytest.mark.parametrize(
    ("args", "told"),
    [
        ("rollout.env=mine.py", "must have the form file.py:Class"),
        ("rollout.tools=[search]", "file.py:function, python or calculator, not 'search'"),
        ("rollout.env=guess reward.format=0.1", "would go unused"),
    ],
)
def test_settings_that_cannot_work_are_refused(args, told):
    with pytest.raises(UserError, match=re.escape(told)):
        cli.load_config(args.split())


def test_a_built_in_s_name_is_never_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "python").mkdir()
    (tmp_path / "a.py").touch()
    assert cli.portable("rollout.tools", ["python", "a.py:f"]) == ["python", f"{tmp_path}/a.py:f"]


def test_a_prompt_s_length_counts_with_its_tools(tmp_path):
    rows = [{"question": "q" * n, "answer": "5"} for n in range(1, 60)]
    file, tokenizer = write_jsonl(tmp_path / "rows.jsonl", rows), chat_tokenizer()
    random_lm(max_position_embeddings=2048).save_pretrained(tmp_path)
    config = config_of(tools("add"), f"model.path={tmp_path}", f"data.train={file}")
    chat = chat_for(config, tokenizer)
    config.data.max_prompt_tokens = len(data.build_prompt(chat, ROW | rows[29])[1])
    dataset = startup.load_data(config, chat, startup.Passed())
    assert len(dataset.training) + len(dataset.held_out) == 30


def test_the_screen_names_the_writer_of_each_line():
    turns = [{"role": "assistant", "content": "a\n  tool | b"}, {"role": "tool", "content": ""}]
    assert transcript(turns) == "  model | a\n  model |   tool | b\n   tool | "


# --- Whole runs -----------------------------------------------------------------------------------
def test_rows_that_differ_only_in_a_secret_are_different_problems(job, tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text("question,secret\n" + "".join(f"Make,{n}\n" for n in range(30)), "utf-8")
    turns = [f"rollout.env={OWN}:Secret", "rollout.max_turns=2", "rollout.max_tokens=20"]
    run = run_training(*job, *turns, f"data.train={file}", "log.samples=8")
    held_out = {line["row"]["secret"] for line in read_jsonl(run / "eval/step-0.jsonl")}
    samples = read_jsonl(run / "samples.jsonl")
    assert len(held_out) == 3 and not held_out & {line["row"]["secret"] for line in samples}
    for line in samples:
        said = [turn["content"].split() for turn in line["turns"] if turn["role"] == "assistant"]
        assert line["reward"] == sum(str(line["row"]["secret"]) in words for words in said)
    assert any(line["reward"] for line in samples)


def test_a_row_is_the_same_problem_however_its_file_was_saved():
    records = [{"question": "Go on", "secret": 7}, {"Secret ": " 7", "": "", "Question": "Go  on"}]
    config, records = config_of("rollout.env=guess"), [*records, records[0] | {"secret": 8}]
    first, same, other = (
        tasks.identity(problems.parse_row(Record("", r), config)) for r in records
    )
    assert first == same != other


OVERLAYS = [name for name in cli.recipes() if name.startswith("algo/") and name != "algo/sft"]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_objective_learns_from_turns(overlay, job, warm_model):
    turns = [f"rollout.env={OWN}:Echo", "rollout.max_turns=3", "rollout.max_tokens=24"]
    teacher = [f"teacher.path={warm_model}", "algo.entropy_coef=0.1"] * (overlay == "algo/distill")
    sizes = ["rollout.samples=4", "steps=1", "eval.every=0", "save.every=0"]
    (step,) = metrics_of(run_training(overlay, *job, *turns, *teacher, *sizes, overlay))
    assert step["reply/turns"] > 1.5 and step["reply/observed"] > 0
    assert step["logprob_gap"] < 1e-5 and (step["grad_norm"] or step["critic/grad_norm"]) > 0


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """The arguments of a run on a model that has been taught to think, call twice and answer."""
    folder, tokenizer = tmp_path_factory.mktemp("caller"), chat_tokenizer()
    script = [f"<think>a</think>{call('add', a=2)}", f"<think>b</think>{call('add', a=4)}"]
    episode = play([*script, "<answer>5</answer>"], tools("add"))
    shape = {"vocab_size": len(tokenizer), "hidden_size": 64, "initializer_range": 0.05}
    policy = Policy(random_lm(**shape, eos_token_id=tokenizer.eos_token_id))
    optimizer = torch.optim.Adam(policy.parameters(), 5e-3)
    for _ in range(1000):
        loss = -policy([(episode.prompt_ids, episode.reply.ids)])[0][episode.reply.mask].sum()
        if loss < 0.7:  # half of its replies go astray somewhere
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    policy.lm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    file = write_jsonl(folder / "rows.jsonl", [ROW])
    job = ["custom", f"model.path={folder}", "model.device=cpu", tools("add"), "steps=3"]
    job += [f"data.train={file}", f"data.eval={file}", "data.prompt={question}"]
    job += ["data.train_on_eval=true"]
    return [
        *job,
        "rollout.prompts=4",
        "rollout.samples=3",
        "rollout.max_tokens=200",
        "rollout.workers=2",
    ]


@pytest.fixture(scope="module")
def called(caller, tmp_path_factory):
    return run_training(*caller, "algo.kl_coef=0.1", f"out={tmp_path_factory.mktemp('called')}")


def test_a_run_keeps_the_thoughts_that_its_template_drops(caller, called, tmp_path, capsys):
    sample = next(line for line in read_jsonl(called / "samples.jsonl") if line["correct"])
    assert [turn["role"] for turn in sample["turns"]] == ["assistant", "tool"] * 2 + ["assistant"]
    assert "<think>a" not in chat_tokenizer().apply_chat_template(sample["turns"], tokenize=False)
    assert sample["turns"][0]["content"].startswith("<think>a</think>")
    assert all(s["logprob_gap"] < 1e-5 and s["reply/turns"] > 2 for s in metrics_of(called)[1:])
    assert (
        metrics_of(called)[0]["eval/turns"] == 3 and metrics_of(called)[0]["eval/tool/calls"] == 2
    )

    hf = ["rollout.backend=hf", "log.show_every=1", "algo.kl_coef=0.1", f"out={tmp_path}"]
    assert_same_run(run_training(*caller, *hf), called)
    assert "  model | <think>a</think><tool_call>" in (shown := capsys.readouterr().out)
    assert "   tool | 3\n" in shown and "called in the chat template's format" in shown


def test_a_run_with_tools_resumes_exactly(caller, called, tmp_path):
    run_training(
        *caller, "algo.kl_coef=0.1", "steps=3", "save.every=1", "save.keep=3", f"out={tmp_path}"
    )
    for step in "checkpoints/step-2", "checkpoints/step-3", "final":
        (tmp_path / step).rename(tmp_path.with_name(f"{tmp_path.name}-{Path(step).name}"))
    assert_identical(run_training(str(tmp_path / "config.yaml"), f"out={tmp_path}"), called)
    with pytest.raises(UserError, match=r"rollout\.tools was"):
        run_training(*caller, "algo.kl_coef=0.1", tools("echo"), f"out={tmp_path}")


@pytest.mark.slow
def test_a_run_with_tools_is_the_same_on_three_ranks(caller, called, tmp_path):
    result = torchrun(3, "train.py", *caller, "algo.kl_coef=0.1", f"out={tmp_path}")
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path, called)


@pytest.mark.slow
def test_an_environment_that_raises_on_one_rank_ends_the_job(job, tmp_path):
    source = "import os\nclass A:\n  def __init__(s, row): pass\n  def step(s, text):\n"
    source += "    return '', 1 / (os.environ['RANK'] == '0'), True"
    (file := tmp_path / "own.py").write_text(source, "utf-8")
    result = torchrun(2, "train.py", *job, f"rollout.env={file}:A")
    assert result.returncode and "at line 5 in turn 1, on the row {'task'" in result.stderr


def test_evaluate_plays_the_run_s_tools(called, tmp_path, capsys):
    words = [str(called / "config.yaml"), f"model.path={called / 'final'}", f"out={tmp_path}"]
    evaluate.main(cli.checked_config([*words, "eval.samples=2"], TASKS))
    assert read_jsonl(tmp_path / "greedy.jsonl")[0]["turns"][3]["content"] == "5"
    summary = json.loads((tmp_path / "summary.json").read_bytes())
    assert summary["accuracy"]["mean"] == 1 and summary["tool/calls"] > 0
    evaluate.main(cli.checked_config([*words, f"eval.problem={ROW['question']}"], TASKS))
    assert "   tool | 5\n  model | <answer>5</answer>" in capsys.readouterr().out


@pytest.fixture(scope="module")
def dice(caller):
    """The same model calls a method of the same name, and the run samples a step ahead."""
    env = ["rollout.tools=[]", trl_env("Dice"), f"reward.function={TRLS}:rolled"]
    return [*caller, *env, "rollout.lag=1", "save.every=1", "save.keep=3"]


@pytest.fixture(scope="module")
def rolled(dice, tmp_path_factory):
    return run_training(*dice, f"out={tmp_path_factory.mktemp('rolled')}")


def test_a_run_in_a_trl_environment_learns_and_resumes_exactly(dice, rolled, tmp_path, capsys):
    samples, steps = read_jsonl(rolled / "samples.jsonl"), metrics_of(rolled)[1:]
    assert all(s["reward"] == s["terms"]["env"] + s["terms"]["rolled"] for s in samples)
    assert all(s["tool/calls"] > 0.3 and s["logprob_gap"] < 1e-5 and s["grad_norm"] for s in steps)
    shutil.copytree(rolled, tmp_path, dirs_exist_ok=True)
    for later in "checkpoints/step-2", "checkpoints/step-3", "final":
        shutil.rmtree(tmp_path / later)
    assert_identical(run_training(*dice, f"out={tmp_path}"), rolled)
    shown, first = capsys.readouterr().out, re.search(r"3\? \d \d", samples[0]["prompt"])[0]
    assert first in shown and "rolled gets messages" in shown and "resuming after step 1" in shown


@pytest.mark.slow
def test_a_run_in_a_trl_environment_is_the_same_with_sampler_ranks(dice, rolled, tmp_path):
    result = torchrun(3, "train.py", *dice, "parallel.sampler_ranks=2", f"out={tmp_path}")
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path, rolled)


def test_evaluate_plays_a_trl_environment(rolled, tmp_path, capsys):
    words = [str(rolled / "config.yaml"), f"model.path={rolled / 'final'}", f"out={tmp_path}"]
    evaluate.main(cli.checked_config(words, TASKS))
    assert read_jsonl(tmp_path / "greedy.jsonl") == read_jsonl(rolled / "eval/step-3.jsonl")
    evaluate.main(cli.checked_config([*words, "eval.problem=Roll.", trl_env("Counter")], TASKS))
    assert "step: Count on." in capsys.readouterr().out


def test_a_prompt_that_reset_makes_too_long_stops_the_run(dice, rolled, tmp_path):
    prompt = read_jsonl(rolled / "samples.jsonl")[0]["prompt"]
    limit = len(chat_tokenizer().encode(prompt)) - 1
    with pytest.raises(UserError, match=f"the text from reset, the prompt is over .* {limit} tok"):
        run_training(*dice, f"data.max_prompt_tokens={limit}", f"out={tmp_path}")


@pytest.mark.parametrize("recipe", ["guess", "calculator"])
def test_a_recipe_s_warm_up_has_no_signal_and_the_recipe_runs(recipe, tmp_path):
    config = cli.load_config([recipe])
    tokenizer, rng = tiny.tokenizer_for(config), random.Random(0)
    rows = [data.training_puzzle(config.data, 0, 1, index) for index in range(600)]
    if recipe == "calculator":
        texts = [str(list(tiny.calculator_example(config, row, rng))) for row in rows]
        assert not any(row["answer"] in text for row, text in zip(rows, texts, strict=True))
    else:
        followed = []
        for turns in (list(tiny.guess_example(config, row, rng)) for row in rows):
            first, second = (int(turn["content"]) for turn in turns[:3:2])
            followed += [second > first] * (turns[1]["content"] == "higher")
        assert 0.35 < sum(followed) / len(followed) < 0.6
    prompt, reply = next(tiny.examples(config, tokenizer))
    error = "Error: the call is malformed: {'a'}" * (recipe == "calculator")
    assert tokenizer.unk_token_id not in prompt + reply.ids + tokenizer.encode(error)
    small = ["tiny.warmup_steps=30", "steps=1", "rollout.prompts=4", "eval.size=4"]
    run = run_training(recipe, *small, "model.device=cpu", f"out={tmp_path}")
    assert metrics_of(run)[1]["logprob_gap"] < 1e-5 and "reply/turns" in metrics_of(run)[1]


@pytest.mark.parametrize(
    "template", [THINKING, pytest.param(None, marks=pytest.mark.slow)], ids=["its format", "ours"]
)
def test_a_tool_that_sft_has_taught_is_used_under_rl(template, tmp_path):
    """Only the tool knows the answers: in the conversations, they are drawn at random."""
    tokenizer, rng = chat_tokenizer(template), random.Random(0)
    shape = {"vocab_size": len(tokenizer), "hidden_size": 64, "initializer_range": 0.05}
    random_lm(**shape, eos_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    secrets = dict(zip("abcdefgh", "31415926", strict=True))
    source = f'def look(key):\n  "Look."\n  return {secrets}[key]'
    (file := tmp_path / "own.py").write_text(source, "utf-8")

    def chat(key, digit):
        turns = [user(key), calls.message([Call("look", {"key": key})])]
        return {"messages": [*turns, {"role": "tool", "content": digit}, said(f"#### {digit}")]}

    chats = [chat(key, str(rng.randrange(10))) for key in [*secrets] * 40]
    asked = [{"question": key, "answer": digit} for key, digit in secrets.items()]

    def run(name, rows, *args):
        path = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        job = ["custom", "model.device=cpu", f"rollout.tools=[{file}:look]", "rollout.workers=1"]
        job += [f"data.train={path}", f"data.eval={path}", "data.train_on_eval=true", "steps=1"]
        job += ["rollout.max_tokens=120", "rollout.prompts=8"]
        job += ["data.prompt=Use <tool_call>look: {question}"]  # the tool in few words
        return run_training(*job, f"out={tmp_path / name}", *args)

    lessons = "algo/sft", f"model.path={tmp_path}", "optim.lr=3e-3", "steps=600", "eval.every=0"
    cold = run("cold", chats, *lessons)
    before, first = metrics_of(hot := run("hot", asked, start := f"model.path={cold / 'final'}"))
    assert before["eval/accuracy"] == before["eval/tool/calls"] == 1
    assert first["reward/accuracy"] > 0.8 and first["logprob_gap"] < 1e-4
    files = cold / "samples.jsonl", hot / "eval/step-0.jsonl"
    taught, played = (
        {(s["prompt"], s["turns"][0]["content"]) for s in read_jsonl(f)} for f in files
    )
    assert taught == played
    assert metrics_of(run("bare", asked, start, "rollout.tools=[]"))[0]["eval/accuracy"] < 0.5


def test_a_tool_s_worker_needs_no_torch():
    check = "import sys; from grading import tool_worker; sys.exit('torch' in sys.modules)"
    assert python("-c", check).returncode == 0


@pytest.mark.network
@pytest.mark.sandbox
def test_a_pretrained_model_calls_a_tool(tmp_path):
    texts = []
    for a, b in (12, 34), (56, 78):
        texts += [f"What is {a} * {b}?", f"<tool_call>python: {a} * {b}</tool_call>"]
        texts += [f"<tool_response>{a * b}</tool_response>", f"<answer>{a * b}</answer>"]
    texts.append("What is 766 * 258?")
    chat = [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": chat, "answer": "197628"}])
    job = ["multiply", "model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "model.device=cpu"]
    job += ["rollout.tools=[python]", f"data.train={file}", f"data.eval={file}", "eval.every=0"]
    job += ["data.train_on_eval=true"]
    job += ["rollout.prompts=2", "rollout.max_tokens=80", "steps=2", f"out={tmp_path}/run"]
    for step in metrics_of(run_training(*job)):
        assert step["tool/calls"] > 0.2 and step["reward/accuracy"] > 0
        assert step["logprob_gap"] < 1e-4
