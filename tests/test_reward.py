import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from helpers import ROOT, grade_all, metrics_of, python, read_jsonl, run_training, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import reward
import tasks
from config import RewardConfig, UserError
from grading import functions, notation
from reward import Score, calculate, grade_countdown, grade_math, grade_multiply
from support import worker

RIGHT, WRONG, NO_ANSWER = Score(1.0, True, True), Score(0.1, False, True), Score(0.0, False, False)
ROW = {"nums": [4, 6, 9], "target": 30}


@pytest.mark.parametrize(
    ("answer", "nums", "target"),
    [
        ("\n(9 - 4) * 6\n", [4, 6, 9], 30),
        ("8 / (3 - 8 / 3)", [3, 3, 8, 8], 24),  # 23.999... in floats
        ("(9 - 4) * 6 = 30", [4, 6, 9], 30),
        ("(9 - 4) * 6 = 30.0", [4, 6, 9], 30),
        ("(9 − 4) × 6 ÷ 2", [2, 4, 6, 9], 15),
        ("20 - 5 - 3", [3, 5, 20], 12),
        ("24 / 4 / 2", [2, 4, 24], 3),
        ("2 + 3 * 4", [2, 3, 4], 14),
        ("-3 + 10", [3, 10], 7),
        ("-(3 - 10)", [3, 10], 7),
    ],
)
def test_right_answers(answer, nums, target):
    assert grade_countdown(f"<answer>{answer}</answer>", {"nums": nums, "target": target}) == RIGHT


@pytest.mark.parametrize(
    ("answer", "nums", "target"),
    [
        ("2 ** 5 + 7", [2, 5, 7], 39),
        ("47 // 5 + 3", [47, 5, 3], 12),
        (".5 * 8 + 3", [5, 8, 3], 7),
        ("97 ** 89 ** 83", [83, 89, 97], 91),
        ("6 * 7", [6, 7, 7], 42),
        ("6 * 7 * 7 / 7", [6, 7, 7], 42),
        ("6(9 - 4)", [4, 6, 9], 30),
        ("(9 - 4) * 6 = 31", [4, 6, 9], 30),
        ("(9 - 4) * 6 =", [4, 6, 9], 30),
        ("(9 - 4) * 6 = 30 = 30", [4, 6, 9], 30),
        ("9 + 4 + 6 = 30", [4, 6, 9], 30),
        ("(9 - 4) * 6 or so", [4, 6, 9], 30),
        ("((9 - 4) * 6", [4, 6, 9], 30),
        ("(9 - 4) * 6)", [4, 6, 9], 30),
        ("(9 - 4) * 6 -", [4, 6, 9], 30),
        ("(9 - 4) * 6 + ٠", [4, 6, 9], 30),
        ("1 2 + 3", [1, 2, 3], 15),
        ("5 / (3 - 3)", [3, 3, 5], 5),
        ("7 / 2", [2, 7], 3),
        ("", [1, 2], 3),
        pytest.param("9" * 10_000, [9], 9, id="too many digits for int"),
        pytest.param("(" * 10_000 + "9" + ")" * 10_000, [9], 9, id="too deep for the stack"),
    ],
)
def test_wrong_answers(answer, nums, target):
    assert grade_countdown(f"<answer>{answer}</answer>", {"nums": nums, "target": target}) == WRONG


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("<answer>4</answer> no, <answer>(9-4)*6</answer>", RIGHT),
        ("<answer>(9-4)*6</answer> no, <answer>4</answer>", WRONG),
        ("It goes in <answer> tags: <answer>(9-4)*6</answer> Done.", RIGHT),
        ("<answer>(9-4)*6</answer> <answer>4 +", RIGHT),
        ("<answer>(9-4)*6</answer></answer>", RIGHT),
        ("<answer>(9-4)*6", NO_ANSWER),
        ("</answer>(9-4)*6<answer>", NO_ANSWER),
        ("(9-4)*6", NO_ANSWER),
        ("", NO_ANSWER),
    ],
)
def test_the_last_complete_answer_counts(reply, score):
    assert grade_countdown(reply, ROW) == score


def test_the_format_reward_is_a_setting_and_is_not_accuracy():
    assert grade_countdown("<answer>4</answer>", ROW, format_reward=1.0) == Score(1.0, False, True)
    assert grade_countdown("<answer>4</answer>", ROW, format_reward=0.0) == Score(0.0, False, True)


def combine(parts):
    (left, a), operator, (right, b) = parts
    if operator == "/" and b != 0:
        return f"({left} / {right})", a / b
    if operator == "*":
        return f"({left}*{right})", a * b
    return (f"({left} - {right})", a - b) if operator == "-" else (f"({left}+{right})", a + b)


@settings(derandomize=True, deadline=None)
@given(
    st.recursive(
        st.integers(0, 99).map(lambda n: (str(n), Fraction(n))),
        lambda inner: st.tuples(inner, st.sampled_from("+-*/"), inner).map(combine),
        max_leaves=8,
    )
)
def test_an_expression_tree_has_its_exact_value(tree):
    text, value = tree
    assert calculate(text) == value


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.text("7+-*/()= .x", max_size=8))
def test_no_text_makes_the_grader_raise(answer):
    score = grade_countdown(f"<answer>{answer}</answer>", {"nums": [7], "target": 7})
    assert score.formatted
    assert not score.correct or (answer.count("7") in (1, 2) and not set(answer) & set("+*/x"))


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        (r"\boxed{3} no wait \boxed{4}", "4"),
        (r"\boxed{25}", "025"),
        (r"\boxed{4}. Write the final answer in \boxed{ }.", "4"),
        (r"\boxed{10000}", "10{,}000"),
        (r"\boxed{32348}", r"\$32,\!348"),
        (r"\boxed{-0.75}", r"-\dfrac{3}{4}"),
        ("#### 3\n<answer> $1,250.50 </answer>", "1250.5"),
        ("<answer>3</answer> So\n#### 18.", 18),
        ("#### 18\nQuestion: and then?", "18"),
        (r"<answer>It is $\boxed{\frac{1}{2}}$.</answer>", "0.5"),
        ("\\boxed{4}\n#### Checking the result\nIt holds.", "4"),
        (r"\boxed{4} and so \boxed{5", "4"),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}"),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}"),
        (r"\boxed{1.414214}", r"\sqrt{2}"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1"),
        (r"\boxed{3^{-61}}", r"\frac{1}{3^{61}}"),
        (r"\boxed{5.4}", r"5.4 \text{ cents}"),
        (r"\boxed{10\%}", "10"),
    ],
)
def test_right_math(reply, gold):
    assert grade_math(reply, {"answer": gold}) == RIGHT


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        (r"\boxed{\frac{1}{3^{60}}}", r"\frac{1}{3^{61}}"),
        (r"\boxed{(1, \frac{1}{3^{60}})}", r"(1, \frac{1}{3^{61}})"),
        (r"\boxed{1.5 \times 10^{-8}}", r"2.5 \times 10^{-8}"),
        (r"\boxed{0.0000001}", r"3^{-60}"),
        (r"\boxed{0.0000001}", "0.0000002"),
        (r"\boxed{0.333333}", "1/3"),
        (r"\boxed{4} no wait \boxed{3}", "4"),
        (r"\boxed{3, 4}", "4"),
        (r"\boxed{1 2}", "12"),
        (r"\boxed{1/0}", "0"),
        (r"\boxed{100000000000000000001}", "100000000000000000000"),
        pytest.param("\\boxed{" + "9" * 10_000 + "}", "9", id="too long"),
    ],
)
def test_wrong_math(reply, gold):
    assert grade_math(reply, {"answer": gold}) == Score(0.0, False, True)


@pytest.mark.parametrize(
    "reply", ["It is 4.", r"\boxed{}", r"\boxed{4", "####", "\\boxed{" * 10**5]
)
def test_math_without_a_marked_answer(reply):
    assert grade_math(reply, {"answer": "4"}, format_reward=0.1) == NO_ANSWER


@pytest.mark.parametrize("gold", ["", " ", None])
def test_an_empty_gold_is_never_a_reward(gold):
    with pytest.raises(ValueError, match="empty"):
        grade_math(r"\boxed{}", {"answer": gold})


def test_a_power_tower_times_out_off_the_main_thread_and_the_next_reply_is_graded():
    with ThreadPoolExecutor() as pool:
        tower = pool.submit(grade_math, r"\boxed{7^{7^{7^{7}}}}", {"answer": "12"}, timeout=0.5)
    assert tower.result() == Score(0.0, False, True, failure="timeout")
    assert grade_math(r"\boxed{\sqrt{144}}", {"answer": "12"}) == RIGHT


def test_a_dead_worker_is_an_error_not_a_wrong_answer_and_is_replaced():
    assert grade_math(r"\boxed{\sqrt{9}}", {"answer": "3"}) == RIGHT
    worker.own(notation.MATH_WORKER).process.kill()
    assert grade_math(r"\boxed{\sqrt{25}}", {"answer": "5"}).failure == "error"
    assert grade_math(r"\boxed{\sqrt{25}}", {"answer": "5"}) == RIGHT


def test_no_part_of_an_answer_is_compiled_as_python():
    script = r"""if True:
        import contextlib, sys
        from grading import math_worker
        math_worker.prepare()
        seen = []
        sys.addaudithook(lambda event, args: event == "compile" and seen.append(str(args[0])))
        for text in ["4711.5x", "4711e2", "__import__('4711')", r"\text{print(4711)}", "4711**2"]:
            with contextlib.suppress(Exception):
                math_worker.equivalent("x", text)
        eval("4711")
        print(sum("4711" in source and len(source) < 200 for source in seen))
    """
    assert python("-c", script).stdout == "1\n"  # the script's own


def test_a_product_must_be_worked_out():
    row = {"answer": "5535"}
    assert grade_multiply("<answer>5,535</answer>", row) == RIGHT
    assert grade_multiply("<answer>123 * 45</answer>", row) == WRONG
    assert grade_multiply("5535", row) == NO_ANSWER


CUSTOM_ROW = {"task": "custom", "question": "Why?", "tags": [1]}


KNOWN = {name: tasks.TASKS[name].check for name in ("countdown", "multiply", "math", "code")}


def users(tmp_path, body):
    path = tmp_path / "reward.py"  # the likeliest name, and one of ours
    path.write_text(f"from reward import Score\ndef grade(reply, row):\n    {body}\n", "utf-8")
    return RewardConfig(function=f"{path}:grade")


@pytest.mark.parametrize(
    ("body", "score"),
    [
        ("return True", Score(1.0, True, None)),
        ("return -0.5", Score(-0.5, None, None)),
        ("return {'score': 2, 'acc': False}", Score(2.0, False, None)),
        ("import numpy; return numpy.bool_(row['tags'].pop())", Score(1.0, True, None)),
        ("return Score(0.3, True, False)", Score(0.3, True, False)),
    ],
)
def test_what_a_users_grader_may_return(body, score, tmp_path):
    assert grade_all([("So.", CUSTOM_ROW)] * 2, users(tmp_path, body)) == [score] * 2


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
        grade_all([("So.", CUSTOM_ROW)], users(tmp_path, body))


def test_a_grader_that_cannot_be_loaded(tmp_path):
    with pytest.raises(UserError, match="raised SyntaxError"):
        functions.load_function(users(tmp_path, "return (").function)
    with pytest.raises(UserError, match="no function named other"):
        functions.load_function(users(tmp_path, "pass").function.replace(":grade", ":other"))
    with pytest.raises(UserError, match=r"no file none\.py"):
        functions.load_function("none.py:grade")


@pytest.mark.parametrize("verdict", [True, False])
def test_a_broken_grader_is_found_at_start_up(verdict, monkeypatch):
    tasks.check_graders(KNOWN, RewardConfig(unsafe_code=True))
    monkeypatch.setattr(reward, "equivalent", lambda *_: verdict)
    with pytest.raises(UserError, match="the math grader is broken"):
        tasks.check_graders(["math"], RewardConfig())


def test_each_row_gets_its_own_grader_and_format_reward():
    replies = [(wrong, row | {"task": task}) for task, (row, _, wrong) in KNOWN.items()]
    for value, expected in [(None, [0.1, 0.1, 0, 0]), (0.2, [0.2] * 4)]:
        scores = tasks.grade_all(replies, RewardConfig(format=value, unsafe_code=True))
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
    assert grade_all([(f"<answer>{row['answer']}</answer>", row)], config)[0].correct
    assert not grade_all([(f"<answer>{row['answer']} 0</answer>", row)], config)[0].correct
