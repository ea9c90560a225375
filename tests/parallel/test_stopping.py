"""Every stop saves the finished steps, at once, and the run then ends as an unbroken one does."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    TORCHRUN,
    assert_identical,
    assert_same_run,
    metrics_of,
    python,
    run_training,
    started,
    wait_until,
)

import rollout
import train
from config import UserError
from harness import checkpoint, records
from hf_sampler import BatchSampler
from support import console, worker
from support.console import Interrupted

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they need signals and /proc")

FAULTY = ROOT / "benchmarks/faulty.py"
PLACES = {
    "grader": [f"reward.function={FAULTY}:grade"],
    "async grader": [f"reward.function={FAULTY}:grade_async"],
    "batch grader": [f"reward.function={FAULTY}:grade_batch"],
    "worker": [f"reward.function={FAULTY}:grade", "reward.workers=2"],
    "environment": [f"rollout.env={FAULTY}:Game", "reward.format=0", "rollout.max_turns=2"],
}
PLACES["thread"] = PLACES["environment"]


@pytest.fixture
def job(job):
    return [*job, "save.every=0", "eval.every=3", "steps=4"]


@pytest.fixture
def job_in(job, monkeypatch):
    """The job, with its faulty code in one of PLACES."""

    def words(place):
        if place == "thread":
            monkeypatch.setattr(worker, "is_worth_sharing", lambda *_: True)
        return [*job, *PLACES[place]]

    return words


@pytest.fixture
def fault(tmp_path, monkeypatch):
    """Arms one for when two steps are logged. `struck` then has the id of the process."""
    monkeypatch.setenv("FAULT_FOLDER", str(tmp_path))

    def arm(kind, rank="any"):
        (tmp_path / "armed").write_text(f"{kind} 2 {rank}", "utf-8")
        return tmp_path / "struck"

    return arm


@pytest.fixture
def without_nohup():
    """The tests themselves may run under it."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def assert_saved_and_ends_unbroken(job, tmp_path, saved=2):
    run = tmp_path / "run"
    assert checkpoint.complete_steps(run) == [saved] == [metrics_of(run)[-1]["step"]]
    (tmp_path / "armed").unlink(missing_ok=True)
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text("utf-8").split()[2] != "Z"
    except OSError:
        return False


def victim(struck):
    wait_until(lambda: struck.exists() and struck.read_bytes())
    return int(struck.read_bytes())


@pytest.mark.parametrize(
    ("place", "kind", "message"),
    [
        ("grader", "raise", "raised ValueError"),
        ("grader", "nan", "returned nan"),
        ("grader", "none", "returned None"),
        ("grader", "huge", r"returned 1e\+39, not a finite number from -1e9 to 1e9"),
        ("grader", "negative", "negative rewards"),
        ("grader", "exit", "raised SystemExit: 0"),
        ("grader", "_exit", r"os\._exit\(0\)"),
        ("async grader", "exit", "raised SystemExit: 0"),
        ("worker", "_exit", "fails in a worker"),
        ("worker", "segfault", "fails in a worker"),
        ("environment", "raise", "raised ValueError"),
        ("environment", "nan", "returned .*nan"),
        ("thread", "none", "returned .*None"),
    ],
)
def test_a_failure_in_a_users_code_saves(place, kind, message, job_in, fault, tmp_path):
    job = job_in(place)
    fault(kind)
    with pytest.raises(UserError, match=message):
        run_training(*job)
    assert_saved_and_ends_unbroken(job, tmp_path)


@pytest.mark.parametrize(
    ("place", "kind", "name"),
    [
        ("grader", "hang", "SIGHUP"),
        ("grader", "regex", "SIGUSR1"),
        ("grader", "deaf", "SIGINT"),
        ("async grader", "hang", "SIGTERM"),
        ("batch grader", "hang", "SIGTERM"),
        ("worker", "regex", "SIGINT"),
        ("thread", "hang", "SIGTERM"),
    ],
)
@pytest.mark.usefixtures("without_nohup")
def test_a_signal_breaks_off_a_hang_and_saves(place, kind, name, job_in, fault, tmp_path):
    job, struck = job_in(place), fault(kind)
    script = f"until [ -s {struck} ]; do sleep 0.05; done; kill -s {name[3:]} {os.getpid()}"
    with started("-c", f"import os; os.execvp('sh', ['sh', '-c', {script!r}])") as sender:
        try:
            with pytest.raises(Interrupted) as stop:
                run_training(*job)
        finally:
            sender.kill()
    assert stop.value.args == (signal.Signals[name],)
    assert place != "worker" or not is_alive(victim(struck))
    struck.unlink()  # which ends the hang of a thread that was left behind
    assert_saved_and_ends_unbroken(job, tmp_path)


def test_a_sampler_that_ranks_share_ends_its_turns_before_it_stops(
    job, fault, tmp_path, monkeypatch
):
    def write(sampler, *args):
        usual(sampler, *args)
        ended.append(struck.exists())

    ended, usual, struck = [], BatchSampler.write, fault("raise")
    job = [*job, *PLACES["environment"], "rollout.backend=hf"]
    with monkeypatch.context() as patch, pytest.raises(UserError, match="raised ValueError"):
        shared = property(lambda _: True, lambda *_: None)
        patch.setattr(rollout.Sampler, "waits_for_ranks", shared, raising=False)
        patch.setattr(BatchSampler, "write", write)
        run_training(*job)
    assert ended[-1]
    assert_saved_and_ends_unbroken(job, tmp_path)


def test_under_nohup_a_hang_up_stops_nothing(job):
    def grade(reply, row):
        signal.raise_signal(signal.SIGHUP)
        return 1

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train.train(job, grade).metrics[-1]["step"] == 4
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("place", ["grader", "environment"])
def test_a_long_wait_is_told_with_what_it_is_for(place, job, fault, monkeypatch):
    def write(text, stream):
        if "waiting" in text and struck.exists():
            told.append(text)
            struck.unlink()

    told, struck = [], fault("hang")
    monkeypatch.setattr(console, "LONG_WAIT", 0.5)
    monkeypatch.setattr(console, "write", write)
    run_training(*job, *PLACES[place])
    assert f" s for the {place} {FAULTY}:" in told[0]


def test_ctrl_c_saves_though_the_pipe_is_closed_and_a_pool_hangs(job, fault, tmp_path):
    job, struck = [*job, *PLACES["batch grader"]], fault("hang")
    with started("train.py", *job) as process:
        try:
            victim(struck)
            process.stdout.close()  # as `tee` does, at the same Ctrl-C
            process.send_signal(signal.SIGINT)
            assert process.wait(60)
        finally:
            process.kill()
    assert_saved_and_ends_unbroken(job, tmp_path)


def test_a_closed_pipe_stops_and_saves(job, tmp_path, monkeypatch):
    def grade(reply, row):
        if len(records.read_lines(tmp_path / "run/metrics.jsonl")) == 2 and not reader.closed:
            reader.close()
        return 1

    ends = os.pipe()
    with open(ends[0], "rb") as reader, open(ends[1], "w", encoding="utf-8") as screen:
        monkeypatch.setattr(sys, "stdout", screen)
        with pytest.raises(Interrupted):
            train.train([*job, "steps=9999", "log.show_every=2"], grade)
    run = tmp_path / "run"
    assert checkpoint.complete_steps(run) == [metrics_of(run)[-1]["step"]]


def test_a_worker_and_its_children_end_with_a_killed_trainer(fault, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 2, "loss": 0}\n', "utf-8")
    script = (
        f"from grading import functions; functions.ask_worker({f'{FAULTY}:grade'!r}, ('', {{}}))"
    )
    struck = fault("regex")  # which holds the GIL, so that no thread of the worker's can act
    with started("-c", script) as trainer:
        try:
            group = victim(struck)
            children = Path(f"/proc/{group}/task/{group}/children").read_bytes().split()
        finally:
            trainer.kill()
    wait_until(lambda: not any(map(is_alive, [group, *map(int, children)])), seconds=20)


@pytest.mark.slow
def test_a_grader_that_crashes_the_process_is_no_success(job, fault, tmp_path):
    fault("segfault")
    result = python("train.py", *job, *PLACES["grader"])
    assert result.returncode and "Finished" not in result.stdout
    assert not (tmp_path / "run/final").exists()


@pytest.mark.slow
def test_one_ranks_failure_saves_all_shards(job, fault, tmp_path):
    job = [*job, *PLACES["environment"], "parallel.shard=full"]
    fault("raise", rank=1)
    result = python("ranks.py", 2, "train.py", *job)
    assert (result.returncode, "raised ValueError" in result.stderr) == (1, True)
    assert checkpoint.complete_steps(tmp_path / "run") == [2]
    job.pop()
    assert_same_run(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))


@pytest.mark.slow
@pytest.mark.parametrize(("lag", "kind"), [(0, "hang"), (1, "hang"), (2, "nan")])
def test_a_sampler_ranks_hang_or_failure_loses_no_step(lag, kind, job, fault, tmp_path):
    """With lag, step 3 is learned meanwhile, and the lost batch needs the weights before it."""
    job, struck = [*job, *PLACES["grader"], f"rollout.lag={lag}", "steps=6"], fault(kind)
    launch = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "train.py"]
    with started(*launch, *job, "parallel.sampler_ranks=1") as launcher:
        try:
            sampler = victim(struck)
            if kind == "hang":  # to the trainer alone
                ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_bytes()
                (trainer,) = {*map(int, ranks.split())} - {sampler}
                os.kill(trainer, signal.SIGTERM)
            output, _ = launcher.communicate(timeout=60)
        finally:
            launcher.kill()
    assert launcher.returncode and (kind == "hang" or "returned nan" in output)
    assert_saved_and_ends_unbroken(job, tmp_path, saved=3 if lag else 2)


def test_threads_stop_at_the_first_failure_and_do_not_wait_for_a_hang():
    def work(item):
        begun.append(item)
        return 1 / item if item == 0 else release.wait()

    begun, release = [], threading.Event()
    try:
        with pytest.raises(ZeroDivisionError):
            worker.side_by_side(work, [1, 0, *range(2, 99)], threads=2)
    finally:
        release.set()
    assert len(begun) <= 3
