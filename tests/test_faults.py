"""Real signals and real processes. benchmarks/kills.py does the same at random moments."""

import math
import signal
import sys

import pytest
import torch
from helpers import (
    SMALL_TINY,
    TORCHRUN,
    assert_identical,
    is_running,
    metrics_of,
    python,
    run_training,
    started,
    wait_until,
    weights_of,
)

import checkpoint
import cli
import grading
import train
import update
from config import UserError

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals and /proc")
TWO_RANKS = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
FAULTY_GRADER = """
import os, pathlib, reward
def grade(reply, row):
    run = pathlib.Path(__file__).with_name("run")
    if os.environ["RANK"] == "1" and (run / "checkpoints/step-2/flatzero.json").exists():
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            FAULT
    return reward.grade_countdown(reply, row)
"""


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.parametrize(("owner", "name", "saved"), [(grading, "grade", 1), (update, "cut", 2)])
def test_ctrl_c_breaks_off_sampling_and_lets_an_update_finish(
    owner, name, saved, job, tmp_path, monkeypatch, capsys
):
    job, run, work = [*job, "save.every=0"], tmp_path / "run", getattr(owner, name)

    def interrupt_step_two(*args):
        if steps_logged(run) == 2:
            signal.raise_signal(signal.SIGINT)
        return work(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupt_step_two)
        run_training(*job)
    assert checkpoint.complete_steps(run) == [saved]
    assert "To resume" in capsys.readouterr().out
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))


@linux
def test_a_second_job_is_refused_and_a_killed_one_resumes_exactly(job, tmp_path):
    job, run = [*job, "save.every=1", "eval.every=0"], tmp_path / "run"
    with started(*TORCHRUN, "--standalone", "train.py", *job, "steps=9999") as first:
        try:
            wait_until(lambda: steps_logged(run) > 2)
            with pytest.raises(UserError, match="another job is using"):
                run_training(*job)
        finally:
            first.kill()  # the launcher alone
    wait_until(lambda: not is_running(str(run)), seconds=10)
    job.append(f"steps={steps_logged(run) + 2}")
    whole = run_training(*job, f"out={tmp_path / 'whole'}")
    assert torch.equal(weights_of(run_training(*job) / "final"), weights_of(whole / "final"))
    assert metrics_of(run) == metrics_of(whole)


@linux
def test_sigterm_saves_on_all_ranks_and_leaves_no_process(job, tmp_path):
    run = tmp_path / "run"
    with started(*TWO_RANKS, "train.py", *job, "steps=9999", "parallel.shard=full") as launcher:
        try:
            wait_until(lambda: steps_logged(run) > 2)
        finally:
            launcher.terminate()
        output, _ = launcher.communicate(timeout=60)
    assert "To resume" in output
    assert checkpoint.complete_steps(run)[-1] == metrics_of(run)[-1]["step"]
    assert not is_running(str(run))


def with_fault(job, tmp_path, fault):
    (tmp_path / "faulty.py").write_text(FAULTY_GRADER.replace("FAULT", fault), "utf-8")
    return [*job, f"reward.function={tmp_path / 'faulty.py'}:grade", "save.every=2", "steps=4"]


def test_one_ranks_error_ends_the_job_and_is_shown_as_text(job, tmp_path):
    job = with_fault(job, tmp_path, r"raise ValueError('bad \x1b[2J row')")
    result = python("ranks.py", 2, "train.py", *job)
    assert result.returncode == 1
    assert r"raised ValueError: bad \x1b[2J row" in result.stderr
    assert "Traceback" not in result.stderr


@linux
@pytest.mark.slow
def test_torchrun_restarts_from_the_last_checkpoint(job, tmp_path):
    job = with_fault(job, tmp_path, "os.kill(os.getpid(), 9)")
    result = python(*TWO_RANKS, "--max-restarts=1", "train.py", *job, timeout=200)
    assert result.returncode == 0, result.stderr
    assert "resuming after step 2" in result.stdout
    assert [line["step"] for line in metrics_of(tmp_path / "run")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("poison", [lambda x: x * math.nan, lambda x: x + math.inf])
def test_a_run_stops_after_several_non_finite_steps(poison, job, warm_model, monkeypatch):
    average = update.objective.average
    monkeypatch.setattr(update.objective, "average", lambda *args: poison(average(*args)))
    config = cli.load_config([*job, "steps=9", "eval.every=0"])
    with pytest.raises(UserError, match="5 steps in a row"):
        train.train(config)
    run = run_training(*SMALL_TINY, *job, "steps=4", "eval.every=0")
    assert [step["skipped_updates"] for step in metrics_of(run)] == [1] * 4
    assert torch.equal(weights_of(run / "final"), weights_of(warm_model))
