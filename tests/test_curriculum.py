import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from helpers import (
    assert_identical,
    assert_same_run,
    metrics_of,
    read_jsonl,
    run_training,
    torchrun,
    write_jsonl,
)

import curriculum
import data
from config import UserError
from episodes import choose_row
from reading.rows import source_of
from reward import Score
from support import cli


def rows_of(folder, *words, **sizes):
    """Each source's rows have the numbers from 0 as their answers."""
    for name, size in sizes.items():
        rows = [{"question": f"{name} {n}?", "answer": n} for n in range(size)]
        write_jsonl(folder / f"{name}.jsonl", rows)
    held_out = write_jsonl(folder / "test.jsonl", [{"question": "Other?", "answer": 1}])
    files = ",".join(str(folder / f"{name}.jsonl") for name in sizes)
    words = [f"data.train=[{files}]", f"data.eval={held_out}", "rollout.prompts=16", *words]
    config = cli.load_config(["tiny", "data.curriculum=true", *words])
    return data.load_rows(config, lambda row: True, print, None)


def played(dataset, scores, steps, state):
    """The rows of each step, for a model whose replies to row n get `scores(n)`."""
    history = []
    for step in steps:
        history.append([choose_row(dataset, step, index, state) for index in range(16)])
        groups = [
            [SimpleNamespace(index=n, row=row, score=score) for score in scores(int(row["answer"]))]
            for n, row in enumerate(history[-1])
        ]
        metrics = curriculum.update(state, groups, dataset)
    return history, metrics


def solving(right):
    return [Score(float(n < right), n < right, True) for n in range(8)]


def kinds(history):
    return Counter(int(row["answer"]) % 5 for rows in history for row in rows)


def test_it_draws_the_rows_that_teach_and_notices_when_others_begin_to(tmp_path):
    dataset, state = rows_of(tmp_path, a=500), {}
    history, metrics = played(
        dataset, lambda n: solving([4, 0, 0, 8, 8][n % 5]), range(1, 200), state
    )
    assert all(len({row["answer"] for row in rows}) == 16 for rows in history)
    late = kinds(history[100:])
    assert late[0] > 0.85 * late.total() and all(late[kind] for kind in range(5))
    assert list(metrics.values()) == pytest.approx([0, 0.4, 0.4])  # untried, hopeless, solved

    history, _ = played(dataset, lambda n: solving([8, 4, 0, 8, 8][n % 5]), range(200, 400), state)
    late = kinds(history[100:])
    assert late[1] > 0.8 * late.total()


def test_a_judges_rows_are_drawn_while_their_replies_differ(tmp_path):
    def judged(n):
        return [Score(0.3 + (reply / 10 if n % 5 == 0 else 0), None, None) for reply in range(4)]

    late = kinds(played(rows_of(tmp_path, a=500), judged, range(1, 300), {})[0][200:])
    assert late[0] > 0.85 * late.total()


def test_each_source_keeps_its_share_however_little_it_teaches(tmp_path):
    dataset = rows_of(tmp_path, "data.weights=[1,3]", a=200, b=5)
    history, _ = played(dataset, lambda n: solving(8 if n < 5 else 4), range(1, 30), {})
    assert all(Counter(map(source_of, rows)) == {"a": 4, "b": 12} for rows in history)


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("seed=0", "each generated puzzle is new"),
        ("algo/sft", "goes by rewards"),
        ("rollout.samples=1", "at least 2"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(word, cause, job):
    with pytest.raises(UserError, match=cause):
        run_training(*job, word, "data.curriculum=true", "algo.advantage=grpo")


@pytest.fixture(scope="module")
def mixture(base, tmp_path_factory):
    """So few rows that they come again within a few steps."""
    folder, config = tmp_path_factory.mktemp("rows"), cli.load_config(base).data
    for seed, name in enumerate("ab"):
        rows = [data.training_puzzle(config, seed, 1, index) for index in range(12)]
        write_jsonl(folder / f"{name}.jsonl", rows)
    files = [f"data.train=[{folder / 'a.jsonl'},{folder / 'b.jsonl'}]", "data.weights=[2,1]"]
    return [*base, *files, "data.curriculum=true", "rollout.prompts=5", "log.samples=10"]


@pytest.mark.parametrize("more", [[], ["rollout.lag=2", "algo.dynamic_sampling=true"]])
def test_a_resumed_run_is_the_uninterrupted_one(more, mixture, tmp_path, capsys):
    job = [*mixture, *more, "algo.max_rounds=2", "steps=7", "save.every=3"]
    whole = run_training(*job, f"out={tmp_path / 'whole'}")
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    for name in ("final", "checkpoints/step-7"):
        shutil.rmtree(resumed / name)
    assert_identical(run_training(*job, f"out={resumed}"), whole)
    shown = capsys.readouterr().out
    assert "resuming after step 6" in shown and "read otherwise" not in shown
    assert metrics_of(whole)[-1]["curriculum/untried"] < metrics_of(whole)[1]["curriculum/untried"]


def test_the_rows_follow_the_results(mixture, tmp_path):
    """Two runs of one seed whose replies differ draw alike only until they know of any."""
    problems = []
    for heat in (1, 3):
        run = run_training(*mixture, f"rollout.temperature={heat}", f"out={tmp_path / str(heat)}")
        problems.append([line["problem"] for line in read_jsonl(run / "samples.jsonl")])
    assert problems[0][:40] == problems[1][:40] and problems[0] != problems[1]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [(2, "seed=0"), (3, "parallel.sampler_ranks=2")])
def test_it_is_the_same_run_on_any_ranks(ranks, mixture, tmp_path):
    job = [*mixture, "rollout.lag=1", "eval.every=3", "optim.lr=1e-4"]
    expected = run_training(*job, "steps=6", f"out={tmp_path / 'one'}")
    run_training(*job, f"out={tmp_path / 'many'}")  # its first three steps, with a batch in flight
    result = torchrun(ranks[0], "train.py", *job, ranks[1], "steps=6", f"out={tmp_path / 'many'}")
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "many", expected)
