"""Replies that solve nothing: what start-up says of them, and that a thought is none of them."""

import socket
import sys

import pytest
from helpers import byte_tokenizer, run_training, write_jsonl

import data
from config import UserError
from environment import Guess
from grading import functions
from harness import idle
from reading.chat import Chat
from support import answers, cli

forks = pytest.mark.skipif(sys.platform != "linux", reason="users' graders are tried on Linux only")
SUMS = [{"question": f"What is {n} + 20?", "answer": str(n + 20)} for n in range(1, 11)]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture
def checked(tmp_path, capsys):
    def check(records, grader=None, *args, template=None):
        (tmp_path / "mine.py").write_text(grader or "", "utf-8")
        args = [*args, f"reward.function={tmp_path}/mine.py:grade"] if grader else args
        path = write_jsonl(tmp_path / "a.jsonl", records)
        config = cli.load_config(["custom", f"data.train={path}", *args])
        dataset = data.load_rows(config, lambda row: True, print, None)
        functions.forget_files()
        graders = functions.load_graders(config, None)
        idle.check(config, Chat(config.data, byte_tokenizer(template)), dataset, graders, tmp_path)
        return capsys.readouterr().out

    return check


@pytest.mark.parametrize("template", [None, CHATML])
def test_a_sound_file_passes_and_what_is_earned_is_said(template, checked):
    said = checked(SUMS, template=template)
    assert "task pays: empty 0.00, cut off 0.00, question 0.00, constant 0.10" in said
    assert "warning" not in said


@pytest.mark.parametrize("template", [None, CHATML])
@pytest.mark.parametrize(
    ("kind", "answer"), [("constant", lambda n: "7"), ("question", lambda n: f"{n} + 20")]
)
def test_a_file_on_which_they_pay_is_refused(kind, answer, template, checked):
    rows = [row | {"answer": answer(n)} for n, row in enumerate(SUMS, 1)]
    with pytest.raises(UserError, match=rf"solves nothing \({kind}\) for correct in 10 of 10"):
        checked(rows, template=template)


def test_answers_that_are_alike_by_chance_are_not_refused(checked):
    def labelled(labels):
        return [{"question": f"Is {n} good?", "answer": x} for n, x in enumerate(labels)]

    assert "constant 1.00" in checked(labelled(["yes"] * 3))
    assert "warning" in checked(labelled(["yes"] * 7 + ["no"] * 3))
    assert "constant 1.00" not in checked(labelled(["yes", "no"] * 30))


@pytest.mark.sandbox
@pytest.mark.parametrize(
    "tests",
    [
        lambda n: f"assert is_good({n})",
        lambda n: f"assert Solution().f(x={n}) == {n}",
        lambda n: {"inputs": [str(n)], "outputs": ["YES"]},
        lambda n: {"fn_name": "f", "inputs": [[n]], "outputs": [0]},
    ],
)
def test_tests_that_an_idle_program_passes_are_refused(tests, checked):
    with pytest.raises(UserError, match="for correct in 8 of 8"):
        checked([{"question": f"Task {n}.", "tests": tests(n)} for n in range(2, 22)])


@forks
def test_a_users_grader_is_tried_but_keeps_its_state(checked, tmp_path):
    grader = (
        "SEEN = []\ndef grade(reply, row):\n    SEEN.append(1)\n    return row['answer'] in reply"
    )
    said = checked(SUMS, grader, "reward.workers=2", template=CHATML)
    assert "grade pays: empty 0.00, cut off 1.00" in said
    assert "grade takes a reply that solves nothing (cut off)" in said
    assert functions.load_function(f"{tmp_path}/mine.py:grade").__globals__["SEEN"] == []


@forks
@pytest.mark.parametrize("kind", ["", "async "])
def test_a_built_in_grader_in_a_users_function_reads_no_thought(kind, checked):
    grader = f"import reward\n{kind}def grade(reply, row): return reward.grade_math(reply, row)"
    rows = [row | {"answer": f"\\sqrt{{{row['answer']}}}"} for row in SUMS]
    assert "cut off 0.00, question 0.00, constant 0.10" in checked(rows, grader, template=CHATML)


@forks
def test_a_grader_with_effects_has_none_at_start_up(checked, tmp_path, monkeypatch):
    monkeypatch.setattr(idle, "SECONDS", 1)
    log = tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as server:
        for effect in [
            f"socket.create_connection({server.getsockname()})",
            f"open({str(log)!r}, 'a').write('x')",
            f"os.system('echo x > {log}')",
            "time.sleep(60)",
        ]:
            body = f"    try: {effect}\n    except BaseException: pass\n    return 0"
            grader = f"import os, socket, time\ndef grade(reply, row):\n{body}"
            assert "grade is not tried" in checked(SUMS, grader)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not log.exists()
    grader = f"LOG = open({str(log)!r}, 'ab', 0)\ndef grade(reply, row): return LOG.write(b'x') - 1"
    assert "grade pays" in checked(SUMS, grader)
    assert log.read_bytes() == b""


def test_a_run_is_refused_unless_it_has_begun(job, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"answer": "7"} for row in SUMS])
    job = [*job, f"data.train={path}", "eval.every=0"]
    with pytest.raises(UserError, match="solves nothing"):
        run_training(*job, "steps=1")
    assert not (tmp_path / "run").exists()
    run_training(*job, "steps=1", "reward.check=false")
    run_training(*job, "steps=2")
    assert "warning: " in capsys.readouterr().out.partition("task takes a reply")[0][-200:]


def test_a_guess_in_a_thought_is_none():
    game = Guess({"answer": "7"})
    assert game.step(answers.turn("It may be 7", answer="")) == ("wrong", 0.0, False)
    assert game.step(answers.turn("Not 3.</think>7", answer="7"))[1] == 1
