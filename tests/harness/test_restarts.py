"""What may happen to a run, its folder and its inputs between one start and the next."""

import errno
import http.server
import json
import os
import shutil
import signal
import threading
import tracemalloc

import pytest
from helpers import (
    SMALL_TINY,
    assert_identical,
    metrics_of,
    python,
    read_jsonl,
    run_training,
    write_jsonl,
)

import episodes
from config import UserError
from harness import checkpoint, log, records
from support import cli
from support.console import Interrupted

MISTYPED = b'{"step": 1, "reward/accuracy": "0.5x"}'
ROWS = [{"nums": [1, n], "target": n} for n in range(99)]


def during_step(number, monkeypatch, happen):
    collect = episodes.Actor.collect

    def disturbed(actor, step, state):
        if step == number:
            happen()
        return collect(actor, step, state)

    monkeypatch.setattr(episodes.Actor, "collect", disturbed)


@pytest.mark.parametrize("every", [2, 5], ids=["due", "not due"])
def test_a_stop_in_an_evaluation_loses_no_step(every, job, tmp_path, monkeypatch):
    job, generate = [*job, "eval.every=2", f"save.every={every}"], episodes.Actor.generate
    whole, run = run_training(*job, f"out={tmp_path / 'whole'}"), tmp_path / "run"

    def stopped(actor, groups, *rest):
        if groups[0][0].step == 0 and (run / "eval/step-0.jsonl").exists():  # an evaluation
            assert checkpoint.complete_steps(run) == [2] * (every == 2)  # SIGKILL may follow
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("the evaluation went on")
        return generate(actor, groups, *rest)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(episodes.Actor, "generate", stopped)
        run_training(*job)
    assert checkpoint.complete_steps(run) == [2]
    assert_identical(run_training(*job), whole)


@pytest.mark.parametrize(
    "damage", [b'{"step": 1, "rew', b"\0" * 9, b"\xff\xfe", b"[1]", b"{}", MISTYPED]
)
def test_a_damaged_line_is_kept_and_does_not_block_a_resume(damage, job, capsys):
    run = run_training(*job, "steps=2")
    for name in ("metrics.jsonl", "samples.jsonl", "eval/step-0.jsonl"):
        first, rest = (run / name).read_bytes().split(b"\n", 1)
        (run / name).write_bytes(b"\n".join([first, damage, rest]))
    run_training(*job)
    assert "1 damaged line(s)" in capsys.readouterr().out
    assert [line["step"] for line in metrics_of(run)] == [0, 1, 2, 3]
    assert (run / "metrics.jsonl.damaged").read_bytes() == damage + b"\n"
    assert damage in (run / "samples.jsonl").read_bytes().split(b"\n")


def test_samples_are_cut_without_being_read_whole(tmp_path):
    lines = [{"step": step, "reply": "x" * 10_000} for step in range(1, 1001)]
    path = write_jsonl(tmp_path / "samples.jsonl", lines)
    tracemalloc.start()
    log.rewind(tmp_path, 997)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 20
    assert read_jsonl(path) == lines[:997]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's
@pytest.mark.parametrize("args", [[], ["log.samples=0"], ["log.tensorboard=true"]])
def test_a_folder_that_vanishes_is_named(args, job, tmp_path, monkeypatch):
    # At one stroke: TensorBoard's thread may write into a folder that is half deleted.
    during_step(2, monkeypatch, lambda: (tmp_path / "run").rename(tmp_path / "gone"))
    with pytest.raises(UserError, match=r"cannot write to .*run: it has vanished"):
        run_training(*job, *args)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_folder_that_turns_read_only_is_named(number, job, monkeypatch):
    def refuse(path, *_):  # permissions do not bind root
        raise OSError(number, os.strerror(number), str(path))

    during_step(2, monkeypatch, lambda: monkeypatch.setattr(records, "write_lines", refuse))
    with pytest.raises(UserError, match=f"cannot write to .*run: .*{os.strerror(number)}"):
        run_training(*job)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig"])
def test_a_config_that_an_editor_has_saved_again(encoding, job):
    run = run_training(*job, "steps=1")
    saved = run / "config.yaml"
    saved.write_text(saved.read_text("utf-8"), encoding, newline="\r\n")
    assert cli.run_config_of(str(run / "final")) == saved
    run_training(str(saved), f"out={run}", "steps=2")
    assert checkpoint.complete_steps(run) == [1, 2]


def test_a_config_without_its_comment_is_still_the_runs(job):
    saved = run_training(*job, "steps=1") / "config.yaml"
    saved.write_bytes(saved.read_bytes().partition(b"\n")[2])
    assert checkpoint.complete_steps(run_training(*job)) == [1, 3]


def test_an_older_run_whose_rows_are_now_read_otherwise_says_so(job, tmp_path, capsys):
    rows = [{"question": f"{n} + 1", "context": "9", "answer": n + 1} for n in range(30)]
    job = [*job, f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows)}", "eval.every=0"]
    run = run_training(*job, "data.columns=[body=null]", "data.prompt={question}", "steps=1")
    for marker in run.glob("**/flatzero.json"):
        older = {k: v for k, v in json.loads(marker.read_bytes()).items() if k != "settings"}
        marker.write_text(json.dumps(older), "utf-8")
    run_training(*job, "data.prompt={question}")
    assert "the rows are read otherwise" in capsys.readouterr().out


def test_the_saved_config_repeats_the_run_from_elsewhere(warm_model, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    shutil.copytree(warm_model, "model")
    write_jsonl(home / "a.jsonl", ROWS)
    (home / "mine.py").write_text("def f(reply, row): return len(reply)", "utf-8")
    job = [*SMALL_TINY, "model.path=model", "data.train=a.jsonl", "reward.terms=[task,mine.py:f]"]
    run_training(*job, "out=run")
    monkeypatch.chdir(tmp_path)
    assert_identical(run_training("home/run/config.yaml", "out=again"), home / "run")
    monkeypatch.chdir(home.rename(tmp_path / "moved"))
    assert checkpoint.complete_steps(run_training(*job, "out=run", "steps=4")) == [3, 4]
    (tmp_path / "moved").rename(home)
    monkeypatch.chdir(home)
    assert checkpoint.complete_steps(run_training("run/config.yaml", "out=run", "steps=5")) == [
        4,
        5,
    ]


def test_an_edit_to_the_saved_config_cannot_move_held_out_rows(job, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    run = run_training(*job, f"data.train={path}", "eval.size=7", "steps=1")
    saved = run / "config.yaml"
    text = saved.read_text("utf-8").replace("\nsteps: 1", "\nsteps: 2")
    saved.write_text(text.replace(" size: 7", " size: 2"), "utf-8")
    with pytest.raises(UserError, match=r"eval\.size was 7, is now 2"):
        run_training(str(saved), f"out={run}")
    saved.write_text(text, "utf-8")
    assert checkpoint.complete_steps(run_training(str(saved), f"out={run}")) == [1, 2]


def test_a_refused_login_ends_the_run_before_the_model_loads(tmp_path):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(401)
            self.end_headers()
            self.wfile.write(json.dumps({"errors": [{"message": "not logged in"}]}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
        wandb |= {
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_MODE": "online",
        }
        wandb |= {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        args = ["log.wandb=test", f"model.path={tmp_path}", f"out={tmp_path / 'run'}"]
        done = python("train.py", *args, NETRC=str(tmp_path / "netrc"), **wandb)
        server.shutdown()
    assert "log.wandb: cannot log in" in done.stderr
    assert "Traceback" not in done.stderr
