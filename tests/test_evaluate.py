import itertools
import json
import random
import statistics

import pytest
import torch
from helpers import (
    assert_identical,
    evaluated,
    metrics_of,
    names,
    read_jsonl,
    run_training,
    torchrun,
    write_jsonl,
)

import data
import evaluate
import tasks
import train
from config import RewardConfig, UserError
from episodes import Episode
from rollout import Reply, truncate
from support import cli


def test_pass_at_k_is_the_mean_over_all_subsets():
    for right, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([True] * right + [False] * (6 - right), k)
        assert evaluate.pass_at(k, right, 6) == pytest.approx(statistics.mean(map(any, subsets)))


def test_the_interval_is_wilsons_and_covers_the_truth_when_replies_are_correlated():
    found = evaluate.interval([1.0] * 81 + [0.0] * 182, 1, range(263))  # Newcombe 1998, table II
    assert (found["low"], found["high"]) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    rng, covered = random.Random(0), 0
    for _ in range(400):
        skills = [rng.betavariate(0.3, 0.7) for _ in range(50)]
        scores = [sum(rng.random() < skill for _ in range(8)) / 8 for skill in skills]
        found = evaluate.interval(scores, 8, range(50))
        covered += found["low"] <= 0.3 <= found["high"]
    assert 0.92 < covered / 400 < 0.98


def test_a_problem_counts_once_however_often_it_is_posed():
    problems = list(range(30)) * 32
    found = evaluate.interval([float(problem < 12) for problem in problems], 1, problems)
    assert found == pytest.approx({"mean": 0.4, "low": 0.246, "high": 0.577}, abs=1e-3)
    rng, covered = random.Random(0), 0
    problems = [problem for problem in range(40) for _ in range(1 if problem > 9 else 12)]
    for _ in range(400):
        skills = [rng.betavariate(0.3, 0.7) for _ in range(40)]
        found = evaluate.interval([float(rng.random() < skills[p]) for p in problems], 1, problems)
        covered += found["low"] <= 0.3 <= found["high"]
    assert covered / 400 > 0.92


def test_the_summary_of_a_file_with_repeats_is_that_of_its_problems(job, tmp_path):
    rows, summaries = [{"nums": [1, 2, n], "target": 3 + n} for n in range(1, 10)], []
    for times in (1, 5):
        path = write_jsonl(tmp_path / "a.jsonl", rows * times)
        evaluated(*job, f"data.eval={path}", f"out={tmp_path / str(times)}")
        summaries.append(json.loads((tmp_path / f"{times}/summary.json").read_text("utf-8")))
    assert [(own["problems"], own["rows"]) for own in summaries] == [(9, 9), (9, 45)]
    assert summaries[1]["accuracy"] == pytest.approx(summaries[0]["accuracy"])


@pytest.mark.parametrize("source", ["file", "generated", "memory", "deleted file"])
def test_scoring_a_runs_own_training_rows_is_told(source, job, tmp_path, capsys):
    rows = [{"nums": [1, 2, n], "target": 3 + n} for n in range(1, 10)]
    words = [f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows)}"] * ("file" in source)
    has_rows = source in ("file", "generated")  # or else they are known from the log alone
    words += ["steps=1", "log.samples=8", "eval.every=0"]
    run = train.train([*job, *words], rows=rows if source == "memory" else None).folder
    seen = {line["problem"]: line["row"] for line in read_jsonl(run / "samples.jsonl")}
    (run / "samples.jsonl" if has_rows else tmp_path / "a.jsonl").unlink(missing_ok=True)
    puzzles = [{"nums": row["nums"][::-1], "target": row["target"]} for row in seen.values()]
    path = write_jsonl(tmp_path / "b.jsonl", [*puzzles[:3], {"nums": [9, 9, 9], "target": 0}])
    evaluated(f"model.path={run}/final", f"data.eval={path}", f"out={tmp_path}/scores")
    assert "3 of these problems are among its run's own training rows" in capsys.readouterr().out
    assert json.loads((tmp_path / "scores/summary.json").read_bytes())["trained_on"] == 3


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
        with pytest.raises(UserError, match=r"trained on \d of the problems"):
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


@pytest.mark.parametrize(
    ("gold", "replies", "expected"),
    [
        ("1/2", [r"\frac{1}{2}", "0.5", "3"], 1),
        ("7", [r"\frac{1}{2}", "0.5", "1/2", "7", "7"], 0),  # one wrong answer, however written
        ("7", ["7", "7", "1", "2", "3"], 1),
        ("7", ["7", "1", "2", "3"], 0.25),
        ("7", ["7", None, None], 1),
        ("7", [None, None], 0),
    ],
)
def test_majority_vote(gold, replies, expected):
    row = {"task": "math", "question": "?", "answer": gold}
    texts = [f"So \\boxed{{{reply}}}" if reply else "Hm." for reply in replies]
    scores = [tasks.grade(text, row, RewardConfig()) for text in texts]
    group = [Episode(0, 0, row, "", [], Reply([]), *own) for own in zip(texts, scores, strict=True)]
    assert evaluate.majority(group, timeout=20) == expected


def test_a_choices_letter_and_text_are_one_vote():
    row = {"task": "math", "question": "?", "answer": "B", "right_choice": "dog"}
    texts = [f"\\boxed{{{reply}}}" for reply in ("B", "dog", "(B)", "A", "A")]
    scores = [tasks.grade(text, row, RewardConfig()) for text in texts]
    group = [Episode(0, 0, row, "", [], Reply([]), *own) for own in zip(texts, scores, strict=True)]
    assert evaluate.majority(group, timeout=20) == 1


def test_each_source_is_reported_apart_and_pooled_in_training_and_afterwards(job, tmp_path):
    sums = [{"nums": [1, 2, n], "target": 3 + n} for n in range(1, 10)]
    others = [{"nums": [n, 1, 1], "target": n} for n in range(2, 8)]
    files = write_jsonl(tmp_path / "sums.jsonl", sums), write_jsonl(tmp_path / "b.jsonl", others)
    args = [*job, f"data.eval=[{files[0]},{files[1]}]", "eval.samples=5"]
    run = run_training(*args)
    last, greedy = metrics_of(run)[-1], read_jsonl(run / "eval/step-3.jsonl")
    sampled = read_jsonl(run / "eval/sampled-3.jsonl")
    assert [line["source"] for line in greedy] == ["sums"] * 9 + ["b"] * 6
    evaluated(f"model.path={run / 'final'}", f"out={tmp_path / 'again'}")
    summary = json.loads((tmp_path / "again/summary.json").read_text("utf-8"))
    for source, start, end in [("", 0, 15), ("sums", 0, 9), ("b", 9, 15)]:
        groups = [sampled[5 * index : 5 * index + 5] for index in range(start, end)]
        votes = [
            statistics.multimode((r["reply"], r["correct"]) for r in g if "</answer>" in r["reply"])
            for g in groups
        ]
        expected = {
            "accuracy": [line["correct"] for line in greedy[start:end]],
            "avg@5": [line["correct"] for group in groups for line in group],
            "pass@5": [any(line["correct"] for line in group) for group in groups],
            "maj@5": [statistics.fmean(right for _, right in modes) for modes in votes],
        }
        for name, values in expected.items():
            mean = pytest.approx(statistics.fmean(values))
            assert last["/".join(filter(None, ["eval", source, name]))] == mean
            assert summary["sources"].get(source, summary)[name]["mean"] == mean
    assert 0 < last["eval/avg@5"] < last["eval/pass@5"]

    plain = run_training(*args, "eval.samples=0", f"out={tmp_path / 'plain'}")
    assert read_jsonl(plain / "samples.jsonl") == read_jsonl(run / "samples.jsonl")


def test_sources_have_short_names_that_differ():
    sources = [
        "a/test.jsonl",
        "b/test.jsonl.gz",
        "x/aime 24.csv",
        "openai/gsm8k:main",
        "m.csv",
        "m.json",
    ]
    assert data.short_names(sources) == ["a-test", "b-test", "aime-24", "gsm8k-main", "m-5", "m-6"]


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora.rank=2"])
def test_any_checkpoint_scores_as_it_did_in_its_run(lora, job, tmp_path):
    run = run_training(*job, lora, "optim.lr=0.01", "save.every=1", "save.keep=3", "eval.every=1")
    replies = [read_jsonl(run / f"eval/step-{step}.jsonl") for step in range(4)]
    assert replies[0] != replies[2] != replies[3]
    evaluated(f"model.path={run / 'checkpoints/step-2'}", f"out={tmp_path / 'scores'}")
    assert read_jsonl(tmp_path / "scores/greedy.jsonl") == replies[2]
    (run / "checkpoints/step-1/rank-0.safetensors").write_bytes(b"torn")
    with pytest.raises(UserError, match="damaged"):
        evaluated(f"model.path={run / 'checkpoints/step-1'}", f"out={tmp_path / 'none'}")


def test_the_best_checkpoint_outlives_the_newest_and_a_resume(job, tmp_path, monkeypatch, capsys):
    def scripted(inputs, actor, policy, step):
        return evaluate.evaluate(inputs, actor, policy, step) | {"eval/accuracy": accuracies[step]}

    accuracies = [0.9, 0.2, 0.3, 0.6, 0.6, 0.1, 0.2, 0.5]
    monkeypatch.setattr("train.evaluate", scripted)
    args = [*job, "save.best=true", "eval.every=1", "save.every=2", "save.keep=1"]
    whole = run_training(*args, "steps=7", f"out={tmp_path / 'whole'}")
    run_training(*args, "steps=5")
    run = run_training(*args, "steps=7")
    assert_identical(run, whole)
    assert names(run / "checkpoints") == names(whole / "checkpoints") == ["step-3", "step-7"]
    assert json.loads((run / "best.json").read_text("utf-8"))["accuracy"] == 0.6
    assert "step-3, at 60.0%" in capsys.readouterr().out
    for step in (3, 7):
        evaluated(f"model.path={run}/checkpoints/step-{step}", f"out={tmp_path / str(step)}")
        assert ("optimistic" in capsys.readouterr().out) == (step == 3)
