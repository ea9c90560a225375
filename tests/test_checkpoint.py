import json
import shutil

import pytest
import torch
from helpers import metrics_of, read_jsonl, run_training, weights_of, write_jsonl

import checkpoint
import episodes
from config import UserError

JOB = ["steps=6", "save.every=2", "eval.every=3", "algo.kl_coef=0.1", "algo.minibatches=2"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_identical(found, expected):
    assert torch.equal(weights_of(found / "final"), weights_of(expected / "final"))
    assert metrics_of(found) == metrics_of(expected)  # the KL too: the reference is the first model
    assert read_jsonl(found / "samples.jsonl") == read_jsonl(expected / "samples.jsonl")
    assert names(found / "eval") == names(expected / "eval")


PPO = ["algo/ppo", "algo.kl_target=0.01", "algo.kl_horizon=64", "algo.critic_warmup=2"]
PPO += ["algo.epochs=2", "optim.warmup_steps=3", "optim.schedule=cosine"]


@pytest.mark.parametrize(
    ("objective", "fatal_step"),  # before, on and after a checkpoint
    [([], 1), ([], 2), ([], 3), ([], 6), (PPO, 3), (PPO, 6), (["algo/dapo"], 4)],
)
def test_resumed_equals_uninterrupted_bit_for_bit(
    objective, fatal_step, job, tmp_path, monkeypatch, capsys
):
    job = [*job, *objective]
    whole = run_training(*job, *JOB, f"out={tmp_path / 'whole'}")
    collect = episodes.Actor.collect

    def crash(actor, step):
        if step == fatal_step:
            raise KeyboardInterrupt
        return collect(actor, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(episodes.Actor, "collect", crash)
        run_training(*job, *JOB)
    assert "To resume" in capsys.readouterr().out
    run = tmp_path / "run"
    with (run / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": 9, "rew')
    run_training(str(run / "config.yaml"), f"out={run}")
    assert (f"resuming after step {(fatal_step - 1) // 2 * 2}" in capsys.readouterr().out) == (
        fatal_step > 2
    )
    assert metrics_of(run)[-1]["kl"] > 0
    assert_identical(run, whole)


def test_a_save_that_fails_midway_leaves_the_previous_one(job, tmp_path, monkeypatch):
    whole = run_training(*job, *JOB, f"out={tmp_path / 'whole'}")
    save_file = checkpoint.save_file

    def fill_the_disk(tensors, path):
        if "step-4" in str(path) and "optimizer" in path.name:
            raise OSError("No space left on device")
        save_file(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoint, "save_file", fill_the_disk)
        run_training(*job, *JOB, "save.keep=1")
    assert [path.name for path in checkpoint.complete_checkpoints(tmp_path / "run")] == ["step-2"]
    run = run_training(*job, *JOB, "save.keep=1")
    assert names(run / "checkpoints") == ["step-6"]
    assert_identical(run, whole)


def test_pruning_keeps_the_newest_and_a_users_copy(job):
    run = run_training(*job, "steps=1")
    shutil.copytree(run / "checkpoints/step-1", run / "checkpoints/step-1-best")
    run_training(*job, "steps=10", "save.every=3")
    assert names(run / "checkpoints") == ["step-1-best", "step-10", "step-9"]


def test_a_finished_run_says_so_and_is_never_redone(job, capsys):
    run = run_training(*job, "steps=2", "save.every=0")
    assert not (run / "checkpoints").exists()
    log = (run / "metrics.jsonl").read_bytes()
    run_training(*job, "steps=2", "save.every=0")
    assert "is finished" in capsys.readouterr().out
    with pytest.raises(UserError, match="is at step 2"):
        run_training(*job, "steps=1")
    with pytest.raises(UserError, match="without a checkpoint"):
        run_training(*job, "steps=3")
    assert (run / "metrics.jsonl").read_bytes() == log


def test_a_finished_run_can_be_extended(job, tmp_path):
    run_training(*job, "steps=2", "eval.every=2")
    extended = run_training(*job, "eval.every=2")
    assert_identical(extended, run_training(*job, "eval.every=2", f"out={tmp_path / 'whole'}"))


def test_a_newer_format_is_refused(job):
    run = run_training(*job, "steps=1")
    marker = run / "checkpoints/step-1" / checkpoint.MARKER
    assert json.loads(marker.read_text("utf-8")) == {"format": 1, "step": 1, "kl_coef": 0}
    marker.write_text('{"format": 99, "step": 1}', "utf-8")
    with pytest.raises(UserError, match="format 99"):
        run_training(*job)


@pytest.mark.parametrize("pause", [1, 2, 3])
def test_resuming_before_on_and_after_an_epochs_end(pause, job, tmp_path):
    rows = [{"nums": [1, 2, n], "target": n + 3} for n in range(1, 10)]  # 8, and one held out
    job = [*job, f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows)}", "rollout.prompts=4"]
    job += ["eval.every=1", "steps=4"]
    run_training(*job, f"steps={pause}")
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))
