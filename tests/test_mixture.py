"""Several sources in a run: their shares, their graders and their figures."""

import json
import statistics
from collections import Counter

import pytest
import torch
from helpers import (
    SHAPE,
    context_for,
    evaluated,
    metrics_of,
    read_jsonl,
    run_training,
    write_jsonl,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import data
import tasks
from config import UserError
from episodes import without_guesses
from grading.functions import load_graders
from reading.rows import source_of
from support import cli

TERMS = """
def judge(reply, row):
    return None if "nums" in row else len(reply) % 7 / 8

def judge_as_trl(completions, nums=None, **_):
    nums = nums or [None] * len(completions)
    return [None if own else len(text) % 7 / 8 for text, own in zip(completions, nums)]

def any_reply(reply, row):
    return len(reply) % 7 / 8

def never_0(reply, row):
    return 0.1 + len(reply) % 7 / 8

def forgets(reply, row):
    if "+" in reply:
        return 1.0

def forgets_wrong(reply, row):
    import reward
    if "nums" in row and reward.grade_countdown(reply, row).correct:
        return 1.0

def task(reply, row):
    return 0.5

def says(reply, row):
    return eval(reply)
"""


def sums(count, first=0):
    return [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(first, first + count)]


def loaded(*words):
    return data.load_rows(cli.load_config(["tiny", *words]), lambda row: True, print, None)


def drawn(dataset, steps):
    prompts = range(dataset.config.rollout.prompts)
    return [[dataset.training_row(step, index) for index in prompts] for step in steps]


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Puzzles that the warm model can solve, and questions that have no answer."""
    monkeypatch.chdir(tmp_path)
    config = cli.load_config(["tiny", "data.max_number=9", "data.max_target=27"]).data
    puzzles = [data.training_puzzle(config, 0, 1, index) for index in range(120)]
    write_jsonl(tmp_path / "puzzles.jsonl", puzzles)
    write_jsonl(tmp_path / "poems.jsonl", [{"prompt": f"Make {n} :"} for n in range(27)])
    (tmp_path / "terms.py").write_text(TERMS, "utf-8")
    return tmp_path


MIXED = ["data.train=[puzzles.jsonl,poems.jsonl]", "data.weights=[3,1]"]


# --- Shares ---------------------------------------------------------------------------------------
@given(st.lists(st.floats(0, 1e300), min_size=1, max_size=6).filter(any), st.integers(0, 10**9))
@settings(derandomize=True, deadline=None)
def test_each_further_prompt_goes_to_one_source_and_none_strays_from_its_share(weights, total):
    before, after = (data.apportioned(weights, count) for count in (total, total + 1))
    assert sum(before) == total
    assert sorted(b - a for a, b in zip(before, after, strict=True)) == [0] * len(weights[1:]) + [1]
    for count, weight in zip(before, weights, strict=True):
        assert abs(count - weight / sum(weights) * total) <= len(weights) / 2
        assert weight or not count


def test_a_small_file_gets_its_share_in_epochs_of_its_own_and_is_held_out_too(here):
    write_jsonl(here / "big.jsonl", sums(3000))
    write_jsonl(here / "small.jsonl", sums(30, first=5000))
    write_jsonl(here / "unseen.jsonl", sums(50, first=6000))
    files = ["data.train=[big.jsonl,small.jsonl,unseen.jsonl]", "rollout.prompts=9", "eval.size=30"]
    dataset = loaded(*files, "data.weights=[2,1,0]")
    assert Counter(map(source_of, dataset.held_out)) == {"big": 10, "small": 3, "unseen": 5}

    steps = drawn(dataset, range(1, 19))
    assert all(Counter(map(source_of, rows)) == {"big": 6, "small": 3} for rows in steps)
    assert len({tuple(map(source_of, rows)) for rows in steps}) > 9  # or a rank would get one alone
    rows = [row for own in steps for row in own]
    small = Counter(row["question"] for row in rows if source_of(row) == "small")
    assert list(small.values()) == [2] * 27
    assert set(map(tasks.identity, rows)).isdisjoint(map(tasks.identity, dataset.held_out))

    unweighted = loaded(*files)
    assert unweighted.held_out == dataset.held_out  # so the one can be the other's cold start
    by_rows = [row for own in drawn(unweighted, range(1, 19)) for row in own]
    assert Counter(map(source_of, by_rows))["small"] < 8
    trained = data.trained_problems(dataset.config, steps=1)
    assert len(trained) == 2990 + 27


def test_a_share_of_less_than_a_prompt_a_step_is_kept_over_the_steps(here):
    write_jsonl(here / "a.jsonl", sums(50))
    write_jsonl(here / "b.jsonl", sums(50, first=50))
    dataset = loaded(
        "data.train=[a.jsonl,b.jsonl]", "data.weights=[0.99,0.01]", "rollout.prompts=4"
    )
    assert Counter(source_of(row) for own in drawn(dataset, range(1, 101)) for row in own)["b"] == 4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["data.weights=[1]"], "data.weights has 1 entries, and data.train 2"),
        (["data.weights=[0,0]"], "all 0"),
        (["data.weights=[-1,2]"], "at least 0"),
        (["data.eval=poems.jsonl"], "no row of poems is left"),
        (["reward.terms=[task,model]"], "`model` needs reward.model"),
        (["reward.terms=[task,env]"], "`env` needs rollout.env"),
        (["reward.model=."], "add the term `model`"),
        (["reward.sources=[jugde=poems]"], "TERM is one of task, judge"),
        (["reward.sources=[judge=poem]"], "none of the sources puzzles, poems"),
        (["reward.sources=[judge=puzzles]"], "no reward term applies to the source poems"),
        (["reward.terms=[task]"], "poems.jsonl has no usable row"),
        (["data.train=poems.jsonl", "data.weights=[]"], "`task` applies to no row"),
        (["reward.terms=[task,terms.py:forgets]"], "None, though it grades other replies"),
        (
            [
                "reward.terms=[terms.py:forgets_wrong,terms.py:any_reply]",
                "rollout.samples=1",
                "algo.advantage=reinforce",
            ],
            "None, though it grades other replies",
        ),
    ],
)
def test_a_mixture_that_cannot_be_meant_is_refused(words, cause, job, here):
    with pytest.raises(UserError, match=cause):
        run_training(*job, *MIXED, "reward.terms=[task,terms.py:judge]", *words)


def test_answers_that_cannot_be_read_are_not_left_to_a_bonus(here):
    write_jsonl(here / "worked.jsonl", [{"question": "Why?", "solution": "It is so, and so on."}])
    job = ["data.train=[puzzles.jsonl,worked.jsonl]", "reward.terms=[task,terms.py:any_reply]"]
    with pytest.raises(UserError, match=r"worked\.jsonl has no usable row"):
        loaded(*job)
    assert loaded(*job, "reward.sources=[task=puzzles]").tasks == {"countdown", "custom"}


def test_a_row_without_its_answer_is_skipped_where_the_others_have_one(here):
    write_jsonl(here / "gaps.jsonl", [{"question": "What?", "answer": ""}, *sums(20)])
    dataset = loaded("data.train=gaps.jsonl", "reward.terms=[task,terms.py:any_reply]")
    assert dataset.tasks == {"math"} and len(dataset.training) + len(dataset.held_out) == 20


def test_a_file_of_which_the_task_reads_a_few_rows_by_chance_is_refused(here):
    rows = [{"question": f"Why {n}?", "response": "It is so, and so on."} for n in range(9)]
    write_jsonl(here / "poems.jsonl", [*rows, {"question": "Rhyme?", "response": "Time"}])
    with pytest.raises(UserError, match="`task` cannot grade most rows"):
        loaded(*MIXED, "reward.terms=[task,terms.py:judge]")


def test_names_differ_and_do_not_depend_on_how_paths_are_spelled(here):
    files = ["puzzles.jsonl", "a/puzzles.jsonl", "a/b.jsonl", "c/b.jsonl", "a-b.jsonl", "term.csv"]
    for path in map(here.joinpath, files):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    names = ["puzzles-1", "a-puzzles", "a-b-3", "c-b", "a-b-5", "term-6"]
    for prefix in ("", "./", f"{here}/"):
        assert data.short_names([prefix + file for file in files]) == names


def test_a_renamed_file_does_not_lose_its_term_on_a_resume(job, here):
    (here / "test").mkdir()
    write_jsonl(here / "test/poems.jsonl", [{"prompt": "Make 3 from 3 :"}])
    job += [*MIXED, "reward.terms=[task,terms.py:any_reply]", "data.eval=test/poems.jsonl"]
    job += ["reward.sources=[any_reply=poems,task=puzzles]"]
    run = run_training(*job, "steps=1")
    evaluated(str(run / "config.yaml"), f"model.path={run / 'final'}", "out=scored")
    scored = json.loads((here / "scored/summary.json").read_text("utf-8"))
    assert scored["reward"] == metrics_of(run)[-1]["eval/reward"]
    (here / "poems.jsonl").rename(here / "verse.jsonl")
    with pytest.raises(UserError, match=r"sources of data\.train were"):
        run_training(*job, "data.train=[puzzles.jsonl,verse.jsonl]")


def test_a_stored_run_keeps_the_rows_that_it_held_out_of_all_sources_together(job, here):
    job += [MIXED[0], "reward.terms=[task,terms.py:judge]", "eval.size=6", "eval.every=1"]
    run = run_training(*job, "eval.per_source=false", "steps=1")
    for path in run.rglob("flatzero.json"):  # as it was before that setting
        marker = json.loads(path.read_text("utf-8"))
        del marker["settings"]["eval.per_source"]
        path.write_text(json.dumps(marker), "utf-8")
    text = (run / "config.yaml").read_text("utf-8")
    (run / "config.yaml").write_text(text.replace("  per_source: false\n", ""), "utf-8")
    run_training(*job, "steps=2")
    first, last = (
        [line["row"] for line in read_jsonl(run / f"eval/step-{n}.jsonl")] for n in (0, 2)
    )
    assert first == last and sum("nums" in row for row in last) != 3


@pytest.mark.parametrize(
    ("columns", "task"),
    [
        ({}, "math"),
        ({"Output": "A fine reply."}, "null"),
        ({"reward_model": {"ground_truth": ""}}, "null"),
    ],
)
def test_a_judges_score_is_no_verdict_beside_a_reference_reply(columns, task, job, here):
    write_jsonl(here / "poems.jsonl", [{"prompt": f"Make {n} :"} | columns for n in range(9)])
    job += ["data.train=poems.jsonl", "reward.function=terms.py:task", f"data.task={task}"]
    last = metrics_of(run_training(*job, "steps=1"))[-1]
    assert last["eval/reward"] == 0.5 and not {"eval/accuracy", "reward/accuracy"} & last.keys()


# --- Figures --------------------------------------------------------------------------------------
def assert_means(line, prefix, replies):
    """That the log has these replies' means, and no accuracy where there are no verdicts."""
    verdicts = [reply["correct"] for reply in replies if reply["correct"] is not None]
    assert line.get(f"{prefix}/accuracy") == (statistics.fmean(verdicts) if verdicts else None)
    reward = line.get(f"{prefix}/reward", line.get(f"{prefix}/mean"))
    assert reward == pytest.approx(statistics.fmean(reply["reward"] for reply in replies))
    for name in {name for reply in replies for name in reply["terms"]}:
        values = [reply["terms"][name] for reply in replies if name in reply["terms"]]
        assert line[f"{prefix}/term/{name}"] == pytest.approx(statistics.fmean(values))


@pytest.mark.parametrize(
    ("judge", "limit"),
    [("judge", []), ("judge_as_trl", []), ("any_reply", ["reward.sources=[any_reply=poems]"])],
)
def test_each_source_is_graded_and_logged_in_its_own_way(judge, limit, job, here, capsys):
    terms = [f"reward.terms=[task,terms.py:{judge}]", "reward.weights=[1,0.5]", *limit]
    run = run_training(*job, *MIXED, *terms, "log.samples=8", "eval.samples=2")
    last = metrics_of(run)[-1]
    trained = [line for line in read_jsonl(run / "samples.jsonl") if line["step"] == 3]
    held_out = read_jsonl(run / "eval/step-3.jsonl")
    for line in trained + held_out:
        if line["source"] == "poems":
            score = len(line["reply"]) % 7 / 8
            assert (line["terms"], line["reward"], line["correct"]) == (
                {judge: score},
                score / 2,
                None,
            )
        else:
            assert line["terms"] == {"task": line["reward"]} and line["correct"] == line["reward"]
    assert_means(last, "reward", trained)
    assert_means(last, "eval", held_out)
    for name, share in {"puzzles": 0.75, "poems": 0.25}.items():
        own = [line for line in trained if line["source"] == name]
        assert_means(last, f"source/{name}", own)
        assert last[f"source/{name}/length"] == statistics.fmean(line["length"] for line in own)
        assert last[f"source/{name}/share"] == share
        assert_means(last, f"eval/{name}", [line for line in held_out if line["source"] == name])
    assert "eval/puzzles/pass@2" in last and "eval/poems/pass@2" not in last
    shown = capsys.readouterr().out
    assert f"  poems: reward {last['eval/poems/reward']:.3f}, length" in shown

    evaluated(str(run / "config.yaml"), f"model.path={run / 'final'}", "out=scored")
    sources = json.loads((here / "scored/summary.json").read_text("utf-8"))["sources"]
    assert sources["poems"]["reward"] == last["eval/poems/reward"]
    assert sources["puzzles"]["accuracy"]["mean"] == last["eval/puzzles/accuracy"]
    assert "accuracy" not in sources["poems"]


def test_a_judge_alone_has_a_score_and_neither_accuracy_nor_format(job, here, capsys):
    job += ["data.train=poems.jsonl", "reward.function=terms.py:never_0", "eval.every=1"]
    run = run_training(*job, "save.best=true", "algo.dynamic_sampling=true")
    lines = metrics_of(run)
    assert not [key for line in lines for key in line if key.endswith(("accuracy", "format"))]
    assert all(line["sampling/kept_groups"] for line in lines[1:])
    best = json.loads((run / "best.json").read_text("utf-8"))
    assert best["reward"] == max(line["eval/reward"] for line in lines[1:])
    evaluated(str(run / "config.yaml"), f"model.path={run / 'final'}", "out=scored")
    shown = capsys.readouterr().out
    assert "accuracy" not in shown.replace(str(here), "") and "greedy reward" in shown


@pytest.mark.parametrize(
    ("results", "answer", "verdicts"),
    [
        (["1", "0.5", "0"], "7", [True, False, False]),
        (["1", "0.5", "0"], None, [None, None, None]),
        (["1", "0.0"], None, [True, False]),
        (["True", "False", "0.5", "0"], None, [True, False, None, None]),
        (["{'score': 0.5, 'acc': 1}", "{'score': 3, 'acc': 0}"], None, [True, False]),
        (["{'score': 1, 'acc': None}"], "7", [None]),
    ],
)
def test_a_number_is_a_verdict_given_an_answer_or_if_all_are_0_or_1(
    results, answer, verdicts, here
):
    replies = [(text, {"task": "custom", "question": "Q", "answer": answer}) for text in results]
    graders = load_graders(cli.load_config(["reward.function=terms.py:says"]), None)
    scores = without_guesses(graders.grade(replies, context_for(replies)))
    assert [score.correct for score in scores] == verdicts


def test_a_files_own_column_of_that_name_reaches_the_grader(job, here):
    rows = [{"prompt": f"Make {n} :", "source_name": "theirs"} for n in range(9)]
    (here / "own.py").write_text(
        "def f(reply, row): return row['source_name'] == 'theirs'", "utf-8"
    )
    job += [f"data.train={write_jsonl(here / 'named.jsonl', rows)}", "reward.function=own.py:f"]
    lines = read_jsonl(run_training(*job, "steps=1") / "samples.jsonl")
    assert {(line["source"], line["correct"]) for line in lines} == {("named", True)}


def test_a_reward_model_is_one_term_among_others(job, here, warm_model):
    tokenizer = AutoTokenizer.from_pretrained(warm_model)
    shape = AutoConfig.for_model("llama", num_labels=1, **SHAPE | {"vocab_size": len(tokenizer)})
    classifier = AutoModelForSequenceClassification.from_config(shape).eval()
    for part in (classifier, tokenizer):
        part.save_pretrained(here / "classifier")
    job += [*MIXED, "reward.model=classifier", "algo.advantage=grpo", "steps=1", "log.samples=8"]
    run = run_training(*job, "reward.terms=[task,model]", "reward.weights=[1,0.25]")
    for line in read_jsonl(run / "samples.jsonl"):
        ids = tokenizer.encode(f"{line['prompt']}\n{line['reply']}")
        score = classifier(torch.tensor([ids])).logits.item()
        assert line["terms"]["model"] == pytest.approx(score, abs=1e-4)
        assert line["reward"] == pytest.approx(bool(line["correct"]) + score / 4, abs=1e-4)
        assert (line["correct"] is None) == (line["source"] == "poems")
