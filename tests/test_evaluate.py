import itertools
import json
import random
import statistics

import pytest
import torch
from helpers import metrics_of, read_jsonl, run_training, torchrun, write_jsonl

import evaluate
from config import UserError
from rollout import truncate
from support import cli


def evaluated(*args):
    evaluate.main(cli.load_config(cli.evaluation_arguments(args)))


def test_pass_at_k_is_the_mean_over_all_subsets():
    for right, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([True] * right + [False] * (6 - right), k)
        assert evaluate.pass_at(k, right, 6) == pytest.approx(statistics.mean(map(any, subsets)))


def test_the_interval_is_wilsons_and_covers_the_truth_when_replies_are_correlated():
    found = evaluate.interval([1.0] * 81 + [0.0] * 182, 1)  # Newcombe 1998, table II
    assert (found["low"], found["high"]) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    rng, covered = random.Random(0), 0
    for _ in range(400):
        skills = [rng.betavariate(0.3, 0.7) for _ in range(50)]
        correct = [rng.random() < skill for skill in skills for _ in range(8)]
        found = evaluate.figures(correct, 8)["avg@8"]
        covered += found["low"] <= 0.3 <= found["high"]
    assert 0.92 < covered / 400 < 0.98


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(2, 1, 2), (0, 0.85, 3), (3, 0.75, 2), (9, 1, 4)]
)
def test_top_k_and_top_p(top_k, top_p, kept):
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    assert truncate(logits, 1.0, top_k, top_p).isfinite()[0].tolist() == [
        n < kept for n in (3, 2, 1, 0)
    ]


def test_a_saved_model_scores_as_in_its_run_on_any_number_of_ranks(job, tmp_path):
    run = run_training(*job)
    args, one, two = (
        [f"model.path={run / 'final'}", "eval.samples=3"],
        tmp_path / "1",
        tmp_path / "2",
    )
    evaluated(*args, f"out={one}")
    assert read_jsonl(one / "greedy.jsonl") == read_jsonl(run / "eval/step-3.jsonl")
    summary = json.loads((one / "summary.json").read_text("utf-8"))
    assert summary["accuracy"]["mean"] == metrics_of(run)[-1]["eval/accuracy"]
    sampled = [record["correct"] for record in read_jsonl(one / "sampled.jsonl")]
    assert (len(sampled), summary["avg@3"]["mean"]) == (60, pytest.approx(sum(sampled) / 60))
    assert summary["pass@1"]["mean"] < summary["pass@2"]["mean"] < summary["pass@3"]["mean"]
    with pytest.raises(UserError, match="already"):
        evaluated(*args, f"out={one}")

    result = torchrun(2, "evaluate.py", *args, f"out={two}")
    assert result.returncode == 0, result.stderr
    for name in ("greedy.jsonl", "sampled.jsonl", "summary.json"):
        assert (two / name).read_bytes() == (one / name).read_bytes()

    evaluated(*args, "eval.top_k=1", f"out={tmp_path / 'top'}")
    assert read_jsonl(tmp_path / "top/sampled.jsonl")[::3] == read_jsonl(one / "greedy.jsonl")


def test_training_rows_never_pass_for_held_out_ones(job, tmp_path, monkeypatch):
    rows = [{"nums": [1, n], "target": n} for n in range(99)]
    path, copy = (
        write_jsonl(tmp_path / "a.jsonl", rows),
        write_jsonl(tmp_path / "b.jsonl", rows[9:]),
    )
    run = run_training(*job, f"data.train={path}", "eval.size=2", "steps=1", "save.every=0")
    monkeypatch.chdir(tmp_path)
    for spelling in (path, "./a.jsonl", "run/../a.jsonl", copy):
        with pytest.raises(UserError, match=r"trained on all of data\.train but 2"):
            evaluated("model.path=run/final", f"data.train={spelling}", "eval.size=5", "out=more")
    evaluated("model.path=run/final", "data.train=./a.jsonl", "out=same")
    assert read_jsonl(tmp_path / "same/greedy.jsonl") == read_jsonl(run / "eval/step-1.jsonl")
    write_jsonl(path, rows[::2])
    with pytest.raises(UserError, match="have moved or changed"):
        evaluated("model.path=run/final", "out=changed")
    assert cli.evaluation_arguments(["model.path=org/name"])[0] == "custom"


def test_a_typed_problem_is_answered(job, tmp_path, capsys):
    evaluated(*job, "eval.problem=3, 7, 2 = 12")
    shown = capsys.readouterr().out
    assert "| Make 12 from 3 , 7 , 2" in shown
    assert "| <answer>" in shown.partition("The reply:")[2]
    assert not (tmp_path / "run").exists()
    row = evaluate.typed_row("What is 1 + 2 + 3?", cli.load_config(["gsm8k"]))
    assert row == {"task": "math", "question": "What is 1 + 2 + 3?"}
