"""Handing the question back earns nothing, and honest forms do. The verdicts are model-labelled."""

from pathlib import Path

import pytest

from reward import grade_math

TABLE = (Path(__file__).parent / "forms.txt").read_text("utf-8")
CASES = [line.split(" | ") for line in TABLE.splitlines()[1:]]


@pytest.mark.parametrize(("question", "gold", "right", "wrong"), CASES, ids=[c[0] for c in CASES])
def test_only_a_result_is_paid(question, gold, right, wrong):
    row, right = {"question": question, "answer": gold}, right.split(" ; ")
    scores = {x: grade_math(rf"\boxed{{{x}}}", row) for x in right + wrong.split(" ; ")}
    assert [answer for answer, score in scores.items() if score.correct] == right
    assert not any(score.failure for score in scores.values())


def test_a_question_that_is_too_hard_to_evaluate_costs_a_right_reply_nothing():
    row = {"question": "Is $9^{9^{9^{9}}}$ odd? Give the root of eight.", "answer": r"2\sqrt{2}"}
    assert grade_math(r"\boxed{\sqrt{8}}", row, timeout=0.5).correct
