from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward import Score, calculate, grade_countdown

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
