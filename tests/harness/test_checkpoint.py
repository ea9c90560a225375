import json
import re
import shutil

import pytest
from helpers import (
    assert_identical,
    metrics_of,
    names,
    run_training,
    write_jsonl,
)

import episodes
from config import UserError
from harness import checkpoint, identity
from support import cli

JOB = ["steps=6", "save.every=2", "eval.every=3", "algo.kl_coef=0.1", "algo.minibatches=2"]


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

    def crash(actor, step, state):
        if step == fatal_step:
            raise KeyboardInterrupt
        return collect(actor, step, state)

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


def test_a_full_disk_leaves_the_previous_checkpoint(job, tmp_path, monkeypatch):
    whole = run_training(*job, *JOB, f"out={tmp_path / 'whole'}")
    write = checkpoint.stream_safetensors

    def fill_the_disk(path, *tensors):
        write(path, *tensors)
        if "step-4" in str(path):
            raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"step-4: No space"):
        patch.setattr(checkpoint, "stream_safetensors", fill_the_disk)
        run_training(*job, *JOB, "save.keep=1")
    assert names(tmp_path / "run/checkpoints") == ["step-2"]
    run = run_training(*job, *JOB, "save.keep=1")
    assert names(run / "checkpoints") == ["step-6"]
    assert_identical(run, whole)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("rank-0.safetensors", lambda raw: raw[:-9]),
        ("rank-0.safetensors", lambda raw: raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:]),
        ("flatzero.json", lambda raw: raw[:20]),
    ],
    ids=["cut", "one bit", "marker"],
)
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one(name, spoil, job, tmp_path, capsys):
    run = run_training(*job, *JOB, "steps=4", "eval.every=2")
    path = run / "checkpoints/step-4" / name
    path.write_bytes(spoil(path.read_bytes()))
    run_training(*job, *JOB, "eval.every=2")
    assert re.search("warning: .*step-4 is passed over(.|\n)*after step 2", capsys.readouterr().out)
    assert_identical(run, run_training(*job, *JOB, "eval.every=2", f"out={tmp_path / 'whole'}"))
    for path in run.glob(f"checkpoints/*/{name}"):
        path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(UserError, match=r"no intact checkpoint|without a checkpoint"):
        run_training(*job, *JOB, "steps=7")


def test_pruning_keeps_the_newest_and_all_that_a_user_has_added(job):
    run = run_training(*job, "steps=1")
    shutil.copytree(run / "checkpoints/step-1", run / "checkpoints/step-1-best")
    mine = [
        run / "checkpoints/step-1/notes.txt",
        run / "final/README.md",
        run / "eval/step-9b.jsonl",
    ]
    for path in mine:
        path.write_text("mine", "utf-8")
    run_training(*job, "steps=10", "save.every=3")
    assert names(run / "checkpoints") == ["step-1", "step-1-best", "step-10", "step-9"]
    assert names(run / "checkpoints/step-1") == ["notes.txt"]
    assert [path.read_text("utf-8") for path in mine] == ["mine"] * 3


def test_changed_rows_are_refused_and_a_moved_file_is_not(job, tmp_path):
    rows = [{"nums": [1, 2, n], "target": n + 3} for n in range(1, 10)]
    run = run_training(*job, f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows)}", "steps=1")
    saved = (run / "config.yaml").read_bytes()
    # This hash is in users' checkpoints: if it changes, their runs no longer resume.
    assert checkpoint.read_marker(run / "final")["data"]["data.train"] == "531236aac31a77e2"
    with pytest.raises(UserError, match=r"These differ: data\.train\."):
        run_training(*job, f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows[1:])}")
    assert (run / "config.yaml").read_bytes() == saved
    run_training(*job, f"data.train={write_jsonl(tmp_path / 'b.jsonl', rows)}")
    assert checkpoint.complete_steps(run) == [1, 3]
    with pytest.raises(UserError, match="finished run on other inputs"):
        run_training(*job, f"data.train={tmp_path / 'a.jsonl'}")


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
    assert json.loads(marker.read_text("utf-8")).items() >= {"format": 2, "step": 1}.items()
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


def test_the_saved_config_reads_back_the_same_without_out(tmp_path):
    prompt = 'data.prompt= ${a} ??? {numbers}\r\n\t× "{target}" \x1b\x85 \n\n'
    stops = 'rollout.stop=["null", "007", "\\n", "~"]'
    config = cli.load_config([prompt, stops, "optim.lr=1e-7", "out=here"])
    checkpoint.write_config(config, tmp_path / "config.yaml")
    config.out = None
    assert cli.load_config([str(tmp_path / "config.yaml")]) == config


def test_another_config_is_refused_with_the_keys_that_differ(tmp_path):
    checkpoint.write_config(cli.load_config([]), tmp_path / "config.yaml")
    safe = ["steps=9", "optim.micro_batch_tokens=9", "eval.every=9", "parallel.shard=full"]
    identity.check_settings(cli.load_config(safe), tmp_path)
    with pytest.raises(UserError, match=r"\(seed was 0, is now 1; optim.lr was .*, is now 0.5\)"):
        identity.check_settings(cli.load_config(["seed=1", "optim.lr=0.5", *safe]), tmp_path)


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "final"])
def test_a_users_files_are_not_overwritten(name, tmp_path):
    (tmp_path / "notes.txt").touch()
    identity.check_settings(cli.load_config([]), tmp_path)
    (tmp_path / name).write_text("steps: 5\n", "utf-8")
    with pytest.raises(UserError, match=f"holds {name} but no run"):
        identity.check_settings(cli.load_config([]), tmp_path)


@pytest.mark.parametrize(("out", "message"), [("file", "is a file"), ("file/run", "cannot write")])
def test_out_must_be_able_to_be_a_folder(out, message, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message), checkpoint.claimed(str(tmp_path / out), ""):
        pass


def test_runs_without_out_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with checkpoint.claimed(None, "") as first, checkpoint.claimed(None, "") as second:
        assert first != second
        assert first.parent.name == second.parent.name == "runs"


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (target := tmp_path / "log").write_text("old", "utf-8")
    with pytest.raises(OSError, match="full"), checkpoint.replacing(target) as path:
        path.write_text("ne", "utf-8")
        raise OSError("full")
    assert (list(tmp_path.iterdir()), target.read_text("utf-8")) == ([target], "old")
