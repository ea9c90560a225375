"""Run folders as releases wrote them.

Each was stopped after step 2. NAME.resumed.jsonl has the metrics with which its release went on.
"""

import shutil
from functools import partial

import pytest
from helpers import ROOT, metrics_of, read_jsonl, run_training, torchrun

import compare
import data
import train
from config import UserError
from harness import records
from reading import problems
from reading.readers import Record

STORED = ROOT / "tests/released/format-1"
BY_B975E4D = ["grpo", "ppo", "lora", "two-ranks"]
BY_20ED00D = ["lag", "turns", "teacher", "files"]  # the first two have batches in flight
BY_20ED00D += [
    "lora-gpt_oss",
    "lora-qwen3_moe",
]  # it adapted experts and routers in the second only
KEY = "not-a-real-key"  # which the run `in-memory` has written all over its folder


@pytest.mark.parametrize("name", BY_B975E4D + BY_20ED00D)
def test_a_released_run_resumes_to_the_released_metrics(name, tmp_path, monkeypatch):
    lines = read_jsonl(STORED / f"{name}.resumed.jsonl")
    run = shutil.copytree(STORED / name, tmp_path / "run")
    job = [str(run / "config.yaml"), f"out={run}", f"steps={lines[-1]['step']}"]
    monkeypatch.chdir(STORED)  # where the teacher and other inputs have moved with the project
    if name == "two-ranks":
        result = torchrun(2, "train.py", *job)
        assert result.returncode == 0, result.stderr
    else:
        run_training(*job)
    assert_as_released(run, name)


def assert_as_released(run, name):
    lines = read_jsonl(STORED / f"{name}.resumed.jsonl")
    expected = [{k: v for k, v in line.items() if not k.startswith("time/")} for line in lines]
    has_format = records.config_as_trained(run).grades_by_task
    for ours, theirs in zip(metrics_of(run), expected, strict=True):
        for key in theirs.keys() - ours.keys():  # a grader that defines no format gave a constant
            assert key.endswith("/format") and not has_format and theirs.pop(key) == 1
        for key in ours.keys() - theirs.keys():  # a release gave each source only its accuracy
            assert key.startswith("eval/eval/") and ours.pop(key) is not None
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def grade(reply, row, key=None):
    return float("+" in reply)


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("grpo", "inputs", "files", "in-memory"):
        shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_run_that_trained_on_its_evaluation_rows_goes_on_so_unasked(project, capsys):
    for steps in (3, 4):
        run_training("files/config.yaml", "out=files", f"steps={steps}", "data.train_on_eval=false")
        assert "3 problem(s) of data.eval, and are trained on" in capsys.readouterr().out
    assert metrics_of(project / "files")[-1]["entropy"] == pytest.approx(
        read_jsonl(STORED / "files.resumed.jsonl")[-1]["entropy"], rel=1e-3
    )


@pytest.mark.parametrize(
    ("key", "name", "old", "new"),
    [
        ("reward.function", "inputs/mine.py", b"+", b"-"),
        ("data.train", "inputs/train.jsonl", b"12", b"13"),
        ("model.path", "grpo/final/tokenizer.json", b"Make", b"Bake"),
    ],
)
def test_a_released_run_is_finished_only_for_its_own_inputs(key, name, old, new, project):
    job = ["files/config.yaml", "out=files", "model.path=grpo/final", "data.eval=inputs/eval.jsonl"]
    job += ["data.train=inputs/train.jsonl", "reward.function=inputs/mine.py:grade"]
    assert train.train(job).metrics == read_jsonl(STORED / "files/metrics.jsonl")
    (project / name).write_bytes((project / name).read_bytes().replace(old, new))
    with pytest.raises(UserError, match=f"These differ: {key}\\."):
        train.train(job)


def test_a_released_run_goes_on_without_the_columns_that_it_never_read(project):
    job = ["files/config.yaml", "out=files", "steps=3", "data.columns=[]", "data.list_answers=auto"]
    config = records.config_as_trained(run_training(*job))
    record = {"question": "Q", "answer": ["2", "3"], "system": "S", "history": [["a", "b"]]}
    row = problems.parse_row(Record("", record | {"context": "C"}), config)
    assert data.question(config.data, row) == "Q"


def test_a_key_that_a_release_stored_is_neither_shown_nor_stored_again(project, capsys):
    job, run = ["in-memory/config.yaml", "out=in-memory"], project / "in-memory"
    train.train(job, partial(grade, key=KEY))
    shown = capsys.readouterr().out
    assert "is finished" in shown
    for grader in (partial(grade, key="another"), None):
        with pytest.raises(UserError) as refusal:
            train.train([*job, "seed=9"] if grader is None else job, grader)
        shown += str(refusal.value)
    train.train([*job, "steps=4"], partial(grade, key=KEY))
    assert_as_released(run, "in-memory")
    compare.main(["in-memory", "files", "out=report"])
    new = [run / "config.yaml", *run.glob("final/*"), project / "report/compare.json"]
    assert not any(KEY.encode() in path.read_bytes() for path in new)
    assert KEY not in shown + capsys.readouterr().out
