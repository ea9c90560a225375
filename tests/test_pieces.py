"""Partial rollouts. test_lag.py has them on sampler ranks, and test_vllm.py in each sampler."""

import math
import shutil
import signal
from collections import Counter

import pytest
from helpers import (
    ROOT,
    assert_identical,
    assert_same_run,
    metrics_of,
    python,
    read_jsonl,
    run_training,
    stock_logprobs,
)
from lag_worker import JOBS, PARTIAL
from test_environment import call, scripted, tools
from test_lag import watched_run

import environment
import rollout
import tasks
from config import UserError
from episodes import flatten
from harness import checkpoint, pieces
from harness.records import read_lines, read_marker

CASES = ROOT / "tests/cases"
LONG = ["rollout.max_tokens=12", "rollout.temperature=2.5", "rollout.stop=[]", "steps=5"]


@pytest.mark.parametrize(("k", "turns"), [(1, False), (2, False), (4, False), (2, True)])
def test_each_piece_has_the_logprobs_of_the_newest_weights(k, turns, job):
    job += [*LONG, f"rollout.lag={k}", PARTIAL, "eval.every=0", "optim.lr=3e-3"]
    job += [f"rollout.env={CASES}/turns.py:Echo", "reward.format=0"] * turns
    run, models, steps = watched_run(*job)
    ends = [math.ceil(12 * (piece + 1) / (k + 1)) for piece in range(k + 1)]
    for t, examples in enumerate(steps, start=1):
        reached = set()
        for episode in (example.episode for example in examples):
            reply = episode.reply
            by_model = [stock_logprobs(lm, [(episode.prompt_ids, reply.ids)], 2.5) for lm in models]
            places = [place for place, own in enumerate(reply.is_sampled) if own]
            own = [sum(place >= end for end in ends) for place in places]
            writers = [max(t - 1 - k + piece, 0) for piece in own]
            expected = [by_model[w][place].item() for w, place in zip(writers, places, strict=True)]
            assert reply.logprobs == pytest.approx(expected, abs=1e-4)
            reached |= set(own)
        assert reached == set(range(k + 1))
    metrics = metrics_of(run)
    assert max(step["logprob_gap"] for step in metrics) < 1e-5
    assert min(step["staleness/gap"] for step in metrics[1:]) > 1e-3


@pytest.mark.parametrize("name", ["partial", "partial-dapo", "partial-turns"])
def test_with_weights_that_stay_the_replies_are_those_of_plain_lag(name, job, tmp_path):
    job += [*JOBS[name], "optim.lr=0"]
    in_pieces = run_training(*job)
    whole = run_training(*job, "rollout.partial=false", f"out={tmp_path / 'whole'}")
    assert_same_run(in_pieces, whole)


@pytest.mark.parametrize("name", ["partial", "partial-turns"])
@pytest.mark.parametrize(
    "settings", ["max_batch=1", "max_batch=13", "static=on", "static=on max_batch=13", "backend=hf"]
)
def test_neither_the_sampler_nor_its_batch_changes_the_run(name, settings, job, plain, tmp_path):
    job += [*JOBS[name], "steps=3"]
    if name not in plain:
        plain[name] = run_training(*job, f"out={tmp_path / 'plain'}")
    assert_same_run(run_training(*job, *(f"rollout.{s}" for s in settings.split())), plain[name])


@pytest.fixture(scope="module")
def plain():
    return {}


@pytest.mark.parametrize("static", ["on", "off"])
def test_a_step_makes_the_passes_of_one_piece(static, job):
    run = run_training(*job, *LONG, "rollout.lag=2", PARTIAL, f"rollout.static={static}")
    first, *later = [line for line in read_jsonl(run / "metrics.jsonl") if line["step"]]
    assert first["rollout/passes"] == 12
    assert [step["rollout/passes"] for step in later] == [4] * 4


def test_dynamic_sampling_begins_the_rounds_that_it_has_needed(job):
    job += [*LONG, "algo/dapo", "algo.max_rounds=3", "rollout.lag=1", PARTIAL, "eval.every=0"]
    steps = read_jsonl(run_training(*job, "rollout.prompts=4") / "metrics.jsonl")
    assert [step["sampling/rounds"] for step in steps] == [3] * 5
    assert [step["rollout/passes"] for step in steps] == [3 * 12, 6 + 2 * 12, 6, 6, 6]


@pytest.mark.parametrize(
    ("name", "static"),
    [
        ("partial", "on"),
        ("partial-dapo", "off"),
        ("partial-trl", "off"),
        ("partial-turns", "on"),
        ("partial-turns", "off"),
    ],
)
def test_resumed_equals_uninterrupted(name, static, job, tmp_path, capsys):
    job += [*JOBS[name], "eval.every=1", f"rollout.static={static}"]
    for steps in 1, 3:
        run_training(*job, f"steps={steps}")
    runs = run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}")
    assert_identical(*runs)
    passes = [[m.get("rollout/passes") for m in read_lines(run / "metrics.jsonl")] for run in runs]
    assert passes[0] == passes[1]
    assert "begin anew" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "owner", "function"),
    [("partial", tasks, "grade"), ("partial-turns", rollout.Reply, "observe")],
)
def test_ctrl_c_within_a_piece_loses_nothing(name, owner, function, job, tmp_path, monkeypatch):
    job, run = [*job, *JOBS[name], "save.every=0", "eval.every=5"], tmp_path / "run"
    usual, calls = getattr(owner, function), Counter()

    def interrupt_step_three(*args):
        calls[steps := len(read_lines(run / "metrics.jsonl"))] += 1
        if steps == 3 and calls[steps] == 20:
            signal.raise_signal(signal.SIGINT)
        return usual(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, function, interrupt_step_three)
        run_training(*job)
    assert checkpoint.complete_steps(run) == [2]
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))


FAILS_ONCE = """
import pathlib, random
class Game:
    def __init__(self, row):
        here, self.total = pathlib.Path(__file__).parent, random.randrange(9)
        is_due = (here / "run/checkpoints/step-2/flatzero.json").exists()
        self.failed = here / "failed" if is_due else None
    def step(self, text):
        if self.failed and not self.failed.exists():
            self.failed.touch()
            raise ValueError("bad turn")
        self.total += len(text)
        return str(self.total % 9), self.total % 5 / 5, False
"""


@pytest.mark.slow
def test_a_piece_that_is_broken_off_during_an_update_is_written_again(job, tmp_path):
    (tmp_path / "own.py").write_text(FAILS_ONCE, "utf-8")
    job += [*JOBS["partial-turns"], f"rollout.env={tmp_path / 'own.py'}:Game", "save.every=2"]
    job += ["algo.dynamic_sampling=true", "algo.max_rounds=2", "eval.every=3"]
    split = ["ranks.py", 2, "train.py", *job, "parallel.sampler_ranks=1"]
    assert "bad turn" in python(*split).stderr
    assert "broken_off" in read_marker(tmp_path / "run/checkpoints/step-3")
    shutil.copytree(tmp_path / "run", tmp_path / "alone")
    whole = run_training(*job, f"out={tmp_path / 'whole'}")
    assert_same_run(run_training(*job, f"out={tmp_path / 'alone'}"), whole)
    assert python(*split).returncode == 0
    assert_same_run(tmp_path / "run", whole)


def test_an_environment_that_does_not_repeat_itself_begins_anew(job, tmp_path, capsys):
    """Or a reply would be paid by a game that it has not played."""
    source = "class Game:\n    def __init__(self, row): ...\n"
    source += "    def step(self, text): return '{0}', {0}, False"
    job += [*JOBS["partial-turns"], f"rollout.env={tmp_path / 'own.py'}:Game", "eval.every=0"]
    for steps in 1, 2:
        (tmp_path / "own.py").write_text(source.format(steps) + "\n" * steps, "utf-8")
        run = run_training(*job, f"steps={steps}")
    assert "7 groups of step 2 begin anew" in capsys.readouterr().out
    turns = [t for s in read_jsonl(run / "samples.jsonl") if s["step"] == 2 for t in s["turns"]]
    assert {turn["content"] for turn in turns if turn["role"] == "environment"} == {"2"}


def test_a_resume_runs_methods_again_but_no_tool(monkeypatch):
    script = [call("add", a=1) + call("step", by=5), call("step", by=2), "a"]
    settings = tools("add"), f"rollout.env={CASES}/trl_envs.py:Paying"
    before, after = scripted(script, *settings), scripted(script, *settings)
    row = {"task": "custom", "question": "Go."}
    groups = before.generate(before.begin({0: row}, 1, 2), rollout.Sampling(1.0), {})
    monkeypatch.delattr(environment.Tools, "run")
    assert pieces.with_dialogues(after, after.turns, groups) == groups
    for episode in flatten(groups):
        ours, theirs = (actor.turns.dialogues[episode.place] for actor in (after, before))
        assert vars(ours.game.env) == vars(theirs.game.env) and 7 in vars(ours.game.env).values()
        assert (ours.turns, ours.score) == (episode.turns, episode.score)


def test_no_dialogue_outlives_its_batch(job, monkeypatch):
    job += [*JOBS["partial-turns"], "algo.dynamic_sampling=true", "algo.max_rounds=2"]
    collect, held = pieces.Lagged.collect, []

    def watched(actor, step, state):
        actor.rounds = [2]
        batch = collect(actor, step, state)
        held.append({place[0] for place in actor.actor.turns.dialogues})
        return batch

    monkeypatch.setattr(pieces.Lagged, "collect", watched)
    run_training(*job, "steps=3")
    assert held == [{2}, {3}, {4}]


def test_partial_needs_lag_and_cannot_be_switched_in_a_run(job):
    with pytest.raises(UserError, match=r"set rollout\.lag=1"):
        run_training(*job, PARTIAL)
    run_training(*job, "rollout.lag=1", PARTIAL, "steps=1")
    with pytest.raises(UserError, match=r"rollout\.partial was"):
        run_training(*job, "rollout.lag=1")


def test_there_may_be_more_pieces_than_tokens(job, tmp_path):
    job += ["rollout.max_tokens=3", "optim.lr=0", "rollout.lag=9"]
    assert_same_run(run_training(*job, PARTIAL), run_training(*job, f"out={tmp_path / 'whole'}"))
