import json
from collections import Counter

import pytest
from helpers import python, write_jsonl

import cli
import data
import puzzles
import readers
from config import UserError


def questions(numbers):
    return [{"question": f"Q{number}", "answer": number} for number in numbers]


def load(*args, fits=lambda row: True):
    notices = []
    return data.load(cli.load_config(["countdown", *args]), fits, notices.append), notices


def drawn(dataset, steps, indices):
    return [dataset.training_row(step, index)["question"] for step in steps for index in indices]


def test_an_epoch_has_every_row_once_in_a_new_order(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", questions(range(33)))
    dataset, _ = load(f"data.train={path}", "rollout.prompts=4")
    order = drawn(dataset, range(1, 16), range(4))  # 30 rows: the boundary falls inside a step
    held_out = [row["question"] for row in dataset.held_out]
    assert len(held_out) == 3
    assert Counter(order[:30] + held_out) == Counter(f"Q{number}" for number in range(33))
    assert sorted(order[:30]) == sorted(order[30:])
    assert order[:30] != order[30:]
    assert drawn(dataset, [1], range(4, 8)) not in (order[:4], order[4:8])  # a refill
    other, _ = load(f"data.train={path}", "rollout.prompts=4", "seed=1")
    assert other.held_out == dataset.held_out
    assert drawn(other, [1], range(4)) != order[:4]


def test_copies_of_a_problem_stay_on_one_side_whatever_fits(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", questions([*range(50)] * 2))
    dataset, _ = load(f"data.train={path}")
    held_out = {row["question"] for row in dataset.held_out}
    assert (len(held_out), len(dataset.training)) == (5, 90)
    assert not held_out & set(drawn(dataset, range(1, 4), range(32)))
    fewer, _ = load(f"data.train={path}", fits=lambda row: row["question"] != min(held_out))
    assert {row["question"] for row in fewer.held_out} == held_out - {min(held_out)}


def test_an_evaluation_file_is_used_whole_and_overlap_is_reported(tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", questions(range(10)))
    test = write_jsonl(tmp_path / "b.jsonl", questions(range(8, 400)))
    dataset, notices = load(f"data.train={train}", f"data.eval={test}")
    assert (len(dataset.training), len(dataset.held_out)) == (10, 392)
    assert notices == ["warning: 2 of 392 evaluation problems are in data.train"]
    assert len(load(f"data.train={train}", f"data.eval={test}", "eval.size=7")[0].held_out) == 7


def test_the_generator_avoids_an_evaluation_files_puzzles(tmp_path):
    row = load()[0].training_row(1, 0)
    path = write_jsonl(
        tmp_path / "a.jsonl", [puzzles.countdown_row(row["nums"][::-1], row["target"])]
    )
    assert load(f"data.eval={path}")[0].training_row(1, 0) != row


def test_skipped_rows_are_counted_with_an_example(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", questions([1, "", None, 22, 33, 44, 5]))
    dataset, notices = load(f"data.train={path}", fits=lambda row: len(row["question"]) < 3)
    assert "skipped 2 unusable row(s), such as line 2: it has no answer" in notices[0]
    assert "skipped 3 row(s), such as line 4: the prompt is over" in notices[1]
    assert len(dataset.training) + len(dataset.held_out) == 2


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"q": "Q", "a": 1}], r"no usable row.*\['q', 'a'\].*data\.columns"),
        (questions([1]), "no row is left to evaluate on"),
        ([{"question": json.loads("[" * 40 + "]" * 40)}], "line 1: the row is nested over"),
        (questions([1, "9" * 999]), "line 2: the row is over the limit"),
    ],
)
def test_files_that_cannot_be_used(records, message, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW_SIZE", 500)
    with pytest.raises(UserError, match=message):
        load(f"data.train={write_jsonl(tmp_path / 'a.jsonl', records)}")


def test_the_command_prints_rows_that_it_reads_back_and_imports_no_torch(tmp_path):
    path = tmp_path / "[my], rows.csv"
    path.write_text("Frage;Answer\nGröße?;007\nNone;\n", "utf-16")
    result = python("-X", "importtime", "data.py", path, "data.columns=question=Frage")
    assert json.loads(result.stdout) == {"task": "math", "question": "Größe?", "answer": "007"}
    assert "skipped 1 unusable row(s), such as line 3" in result.stderr
    assert " torch" not in result.stderr
    (tmp_path / "again.jsonl").write_text(result.stdout, "utf-8")
    assert python("data.py", tmp_path / "again.jsonl").stdout == result.stdout
