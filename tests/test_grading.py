import re

import pytest
from helpers import ROOT, metrics_of, python, read_jsonl, run_training, write_jsonl

import grading
import reward
from config import RewardConfig, UserError
from reward import Score

ROW = {"task": "custom", "question": "Why?", "tags": [1]}


def users(tmp_path, body):
    path = tmp_path / "reward.py"  # the likeliest name, and one of ours
    path.write_text(f"from reward import Score\ndef grade(reply, row):\n    {body}\n", "utf-8")
    return RewardConfig(function=f"{path}:grade")


@pytest.mark.parametrize(
    ("body", "score"),
    [
        ("return True", Score(1.0, True, True)),
        ("return -0.5", Score(-0.5, False, True)),
        ("import numpy; return numpy.bool_(row['tags'].pop())", Score(1.0, True, True)),
        ("return Score(0.3, True, False)", Score(0.3, True, False)),
    ],
)
def test_what_a_users_grader_may_return(body, score, tmp_path):
    assert grading.grade_all([("So.", ROW)] * 2, users(tmp_path, body)) == [score] * 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return row['gold']", "raised KeyError: 'gold' at line 3"),
        ("raise SystemExit", "raised SystemExit"),
        ("return float('nan')", "returned nan"),
        ("return Score(float('inf'), True, True)", "returned Score(reward=inf"),
        ("pass", "returned None"),
        ("import numpy; return numpy.ones(2)", "returned array"),
        ("return '1'", "returned '1'"),
    ],
)
def test_a_failing_grader_is_named_with_its_row_and_reply(body, cause, tmp_path):
    with pytest.raises(UserError, match=rf"reward\.py:grade {re.escape(cause)}.*Why\?.*'So\.'"):
        grading.grade("So.", ROW, users(tmp_path, body))


def test_a_grader_that_cannot_be_loaded(tmp_path):
    with pytest.raises(UserError, match="raised SyntaxError"):
        grading.check([], users(tmp_path, "return ("))
    with pytest.raises(UserError, match="no function named other"):
        grading.load_function(users(tmp_path, "pass").function.replace(":grade", ":other"))
    with pytest.raises(UserError, match=r"no file none\.py"):
        grading.load_function("none.py:grade")


@pytest.mark.parametrize("verdict", [True, False])
def test_a_broken_grader_is_found_at_start_up(verdict, monkeypatch):
    grading.check(grading.KNOWN, RewardConfig(unsafe_code=True))
    monkeypatch.setattr(reward, "equivalent", lambda *_: verdict)
    with pytest.raises(UserError, match="the math grader is broken"):
        grading.check(["math"], RewardConfig())


def test_each_row_gets_its_own_grader_and_format_reward():
    replies = [(wrong, row | {"task": task}) for task, (row, _, wrong) in grading.KNOWN.items()]
    for value, expected in [(None, [0.1, 0.1, 0, 0]), (0.2, [0.2] * 4)]:
        scores = grading.grade_all(replies, RewardConfig(format=value, unsafe_code=True))
        assert [score.reward for score in scores] == expected


@pytest.mark.parametrize("objective", ["algo/grpo", "algo/ppo", "algo/dapo"])
def test_a_users_grader_is_learned_from(objective, job, tmp_path):
    function = users(tmp_path, "return '-' not in reply and '+' in reply").function
    args = [f"reward.function={function}", "steps=10", "eval.every=0", "algo.max_rounds=2"]
    steps = metrics_of(run_training(*job, objective, *args))
    assert steps[-1]["reward/accuracy"] > steps[0]["reward/accuracy"] + 0.2


def test_maxrl_refuses_negative_rewards(job, tmp_path):
    with pytest.raises(UserError, match="negative rewards"):
        run_training(*job, f"reward.function={users(tmp_path, 'return -1').function}")


def test_timeouts_and_errors_are_counted_apart_from_wrong_answers(job, tmp_path):
    body = "return Score(0, False, True, row['fails'] or None)"
    rows = [{"question": "1", "fails": kind} for kind in ("timeout", "timeout", "error", "")]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    args = [f"reward.function={users(tmp_path, body).function}", f"data.train={path}"]
    (step,) = metrics_of(run_training(*job, *args, "rollout.prompts=4", "eval.every=0", "steps=1"))
    assert (step["reward/timeouts"], step["reward/errors"]) == (16, 8)


def test_the_new_task_in_the_docs_trains(warm_model, tmp_path, monkeypatch):
    section = (ROOT / "docs/tasks.md").read_text("utf-8").partition("## Adding a task")[2]
    source, commands = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    make, train = (line.split() for line in commands.splitlines())
    (tmp_path / make[1]).write_text(source, "utf-8")
    assert python(make[1], cwd=tmp_path).returncode == 0
    monkeypatch.chdir(tmp_path)
    small = ["steps=1", "rollout.prompts=2", "rollout.max_tokens=8", "eval.size=4"]
    run = run_training(*train[2:], *small, f"model.path={warm_model}", "out=run")
    sample = read_jsonl(run / "samples.jsonl")[0]
    row, config = sample["row"], RewardConfig(function=train[-1].partition("=")[2])
    assert sample["prompt"].count(row["question"]) == 1
    assert grading.grade(f"<answer>{row['answer']}</answer>", row, config).correct
    assert not grading.grade(f"<answer>{row['answer']} 0</answer>", row, config).correct
