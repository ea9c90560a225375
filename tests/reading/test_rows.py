import json

import pytest

from config import UserError
from reading.problems import parse_row
from reading.readers import Record
from reading.rows import Unusable
from support import cli
from tasks import identity

USER = [{"role": "user", "content": "Text"}]
GRADER = "reward.function=mine.py:grade"


def understood(columns, *args, delimiter=""):
    return parse_row(Record("line 1", columns, delimiter), cli.load_config(args))


def verl(source, truth, **more):
    return {"data_source": source, "prompt": USER, "reward_model": {"ground_truth": truth}, **more}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"question": "Q", "answer": "So 2.\n#### 1,200"}, {"task": "math", "answer": "1,200"}),
        (
            {"problem": "Q", "solution": r"So $\boxed{x^{2}}$."},
            {"question": "Q", "answer": "x^{2}"},
        ),
        ({"problem": "Q", "solution": "Long", "answer": 0}, {"answer": "0", "solution": "Long"}),
        ({" Question": " Q ", "Final Answer": "007"}, {"question": "Q", "answer": "007"}),
        ({"nums": [1, 2.0], "target": 3}, {"task": "countdown", "nums": [1, 2], "target": 3}),
        ({"Numbers": "[1 2]", "Target": "3.0"}, {"nums": [1, 2], "target": 3}),
        (
            verl("countdown", {"numbers": [1, 2], "target": 3}, ability="math"),
            {"task": "countdown", "nums": [1, 2], "target": 3, "prompt": "Text"},
        ),
        (verl("yolo/multiply-3_digit", 42), {"task": "multiply", "answer": "42"}),
        (
            verl("openai/gsm8k", "18", extra_info={"question": "Q"}),
            {"task": "math", "question": "Q", "answer": "18", "prompt": "Text"},
        ),
        (verl("mine", ["18"], ability="MATH"), {"task": "math", "answer": "18"}),
        (verl("code", json.dumps({"functional": "assert f()"})), {"tests": "assert f()"}),
        (
            verl("taco", json.dumps({"inputs": ["1"], "outputs": ["2"]})),
            {"task": "code", "tests": {"inputs": ["1"], "outputs": ["2"]}},
        ),
        (
            {"prompt": "def f():\n", "entry_point": "f", "test": "def check(c): assert c()"},
            {"starter": "def f():\n", "tests": "def check(c): assert c()\n\ncheck(f)\n"},
        ),
        (
            {"messages": [*USER, {"role": "assistant", "content": r"\boxed{2}"}], "answer": 2},
            {"prompt": "Text"},
        ),
        ({"problem": "Q", "solution": r"So $\boxed 2$."}, {"answer": "2"}),
        ({"prompt": "P", "test_list": ["assert 1", "assert 2"]}, {"tests": "assert 1\nassert 2"}),
    ],
)
def test_usual_columns(columns, expected):
    assert understood(columns).items() >= expected.items()


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"question": "Q", "answer": " "}, "no answer"),
        ({"question": "Q", "answer": float("nan")}, "no answer"),
        ({"question": "Q", "answer": r"\boxed{}"}, "no answer"),
        ({"question": "Q", "answer": "#DIV/0!"}, "spreadsheet"),
        ({"question": "Q", "answer": "First this.\nThen that."}, "without"),
        ({"question": "Q", "answer": [1, 2]}, "text was expected"),
        ({"question": None, "answer": "1"}, "no question"),
        ({"question": "\ud800", "answer": "1"}, "half of a character"),
        ({"nums": "1.5, 2", "target": 3}, "no whole number"),
        ({"prompt": [{"role": "user"}], "answer": "1"}, "lacks"),
        ({"question": "Q", "tests": "def check(c): assert c()"}, "run no assert"),
        ({"question": "Q", "tests": "A = dict()\ndef test(): assert 0"}, "run no assert"),
        ({"question": "Q", "tests": "if __name__ == '__main__': assert 0"}, "run no assert"),
        ({"problem": "Q", "solution": "It comes to two."}, "has no"),
        ({"question": "Q", "tests": "assert ("}, "not Python"),
        ({"question": "Q", "tests": {"inputs": [], "outputs": []}}, "expect no output"),
    ],
)
def test_unusable_rows(columns, reason):
    with pytest.raises(Unusable, match=reason):
        understood(columns)


def test_the_files_word_on_its_task_wins_and_an_unknown_one_is_not_guessed():
    assert understood(verl("openai/gsm8k", "1"), "data.task=code")["task"] == "math"
    assert understood(verl("riddles", "1"), "data.task=math")["task"] == "math"
    with pytest.raises(UserError, match="data_source 'riddles'"):
        understood(verl("riddles", "1"))


def test_mapped_columns():
    columns = {"Frage": "Q", "Lösung": "1", "prompt": "P", "answer": "2"}
    row = understood(columns, "data.columns=[question=frage,answer=Lösung]")
    assert (row["question"], row["answer"], row.get("prompt")) == ("Q", "1", None)
    with pytest.raises(UserError, match="Frage"):
        understood(columns, "data.columns=answer=Antwort")


def test_a_users_grader_gets_every_column_as_it_was():
    columns = {"question": "Q", "answer": "a #### b", "task": "sort", "My Notes": [1]}
    assert understood(columns, GRADER) == columns | {"task": "custom", "raw_task": "sort"}
    assert understood({"question": "Q", "numbers": "1", "target": 1}, GRADER)["task"] == "custom"
    assert understood(verl("me/decode", "x"), GRADER)["task"] == "custom"
    row = understood(columns, GRADER, "data.task=math")
    assert (row["answer"], row["raw_answer"]) == ("b", "a #### b")


def test_a_comma_beside_semicolons_is_not_guessed():
    columns = {"question": "Q", "answer": "1,250"}
    with pytest.raises(UserError, match=r"data\.decimal_comma"):
        understood(columns, delimiter=";")
    assert understood(columns, "data.decimal_comma=true", delimiter=";")["answer"] == "1.250"
    for text, value in {"1.250": "1250", "1.250,5 %": "1250.5 %"}.items():
        assert understood(columns | {"answer": text}, "data.decimal_comma=true")["answer"] == value
    assert understood(columns, "data.decimal_comma=false", delimiter=";")["answer"] == "1,250"


def test_a_problem_is_the_same_under_other_spacing():
    a, b, c = (understood({"question": q, "answer": 1}) for q in ("a b", "a\n b", "ab"))
    assert identity(a) == identity(b) != identity(c)
