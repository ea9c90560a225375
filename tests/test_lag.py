import copy
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import (
    TORCHRUN,
    assert_close_in_norm,
    assert_identical,
    assert_same_run,
    flat_gradient,
    is_running,
    metrics_of,
    momenta,
    nodes,
    outputs_of,
    python,
    random_lm,
    read_jsonl,
    run_training,
    save_lm,
    started,
    stock_logprobs,
    torchrun,
    wait_until,
    weights_of,
)
from lag_worker import JOBS, RESUMED

import distributed
import lora
import rollout
import tasks
import train
import update
from config import Config, LoraConfig, UserError
from episodes import flatten
from harness import checkpoint, fast_paths, lag, loading
from harness.records import read_lines
from support import precision

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals and /proc")
APART = "parallel.sampler_ranks=1"


def watched_run(*args):
    """The model before each step and after the last, and each step's examples."""
    models, episodes = [], []

    def stock_copy(policy):
        with policy.using(None, policy.dtype):
            return copy.deepcopy(policy.lm)

    def watch(learner, groups, *rest):
        models[len(episodes) :] = [stock_copy(learner.policy)]
        episodes.append(flatten(groups))
        metrics = update.update(learner, groups, *rest)
        models.append(stock_copy(learner.policy))
        return metrics

    with mock.patch.object(train, "update", watch):
        return run_training(*args), models, episodes


def logprobs_by(lm, examples):
    return stock_logprobs(lm, update.pairs(examples))


def sampled(examples):
    return torch.tensor([x for e in examples for x in e.episode.reply.logprobs])


# --- The algorithm, in one process ----------------------------------------------------------------
@pytest.mark.parametrize("k", [1, 2, 9])
def test_step_t_is_sampled_with_the_weights_after_step_t_minus_one_minus_lag(k, job):
    run, models, episodes = watched_run(*job, f"rollout.lag={k}", "steps=5", "eval.every=0")
    for t, (own, metrics) in enumerate(zip(episodes, metrics_of(run), strict=True), start=1):
        gaps = [(logprobs_by(lm, own) - sampled(own)).abs().mean().item() for lm in models]
        assert [gap < 1e-5 for gap in gaps] == [s == max(t - 1 - k, 0) for s in range(6)]
        assert metrics["staleness/steps"] == min(k, t - 1)
        assert metrics["staleness/gap"] == pytest.approx(gaps[t - 1], abs=1e-5)
        assert metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize("bound", ["cap=null", "cap=1.1", "range=[0.9,1.1]"])
def test_the_stale_step_s_gradient_is_the_formula_s(bound, job):
    """The clip is around the sampling policy. A cap or range only bounds what the clip leaves."""
    args = ["rollout.lag=2", "algo.entropy_coef=0", "reward.format=0.1", "rollout.temperature=1.5"]
    args += [f"algo.importance_{bound}", "optim.betas=[0,0.9]", "optim.max_grad_norm=99"]
    run, models, episodes = watched_run(*job, *args)
    lm, last = models[2], episodes[2]
    pairs = update.pairs(last)
    now, then = stock_logprobs(lm, pairs, 1.5), stock_logprobs(models[0], pairs, 1.5).detach()
    ratio, advantages = (now - then).exp().detach(), torch.cat([e.advantages for e in last])
    is_clipped = torch.where(advantages > 0, ratio > 1.2, ratio < 0.8) & (advantages != 0)
    assert is_clipped.any()
    weights = {
        "cap=null": ratio,
        "cap=1.1": ratio.clamp(max=1.1),
        "range=[0.9,1.1]": ratio * ((ratio >= 0.9) & (ratio <= 1.1)),
    }[bound]
    gains = weights * ~is_clipped * advantages * now
    by_name = torch.nn.ParameterList(p for _, p in sorted(lm.named_parameters()))
    assert_close_in_norm(momenta(run, 3)[0], flat_gradient(-gains.mean(), by_name), 1e-4)


def test_lag_changes_no_prompt_and_evaluation_takes_the_current_weights(job, tmp_path):
    job = [*job, "eval.every=1", "optim.lr=3e-3"]
    run, models, _ = watched_run(*job, "rollout.lag=2")
    plain = run_training(*job, f"out={tmp_path / 'plain'}")
    prompts = [[s["prompt"] for s in read_jsonl(r / "samples.jsonl")] for r in (run, plain)]
    assert prompts[0] == prompts[1]
    replies = []
    for step, lm in enumerate(models):
        path = tmp_path / f"model-{step}"
        shutil.copytree(run / "final", path)
        lm.save_pretrained(path)
        again = run_training(*job, f"model.path={path}", "steps=1", f"out={path}-run")
        replies.append(read_jsonl(run / f"eval/step-{step}.jsonl"))
        assert replies[-1] == read_jsonl(again / "eval/step-0.jsonl")
    assert replies[0] != replies[-1]


def test_under_lag_the_gap_still_shows_a_sampler_that_is_off(job, monkeypatch):
    extend, check = rollout.Sampler.extend, mock.Mock()
    monkeypatch.setattr(fast_paths, "check_sampler", check)
    monkeypatch.setattr(rollout.Sampler, "extend", lambda s, r, t, p: extend(s, r, t, p - 0.25))
    steps = metrics_of(run_training(*job, "rollout.lag=1", "eval.every=0"))
    assert [step["logprob_gap"] for step in steps] == pytest.approx([0.25] * 3, abs=1e-5)


def test_a_teacher_is_compared_with_the_current_policy_and_not_the_stale_one(job, warm_model):
    args = [*job, "algo/distill", f"teacher.path={warm_model}", "rollout.lag=2", "eval.every=0"]
    _, models, episodes = watched_run(*args)
    last = episodes[-1]  # sampled by the first weights, which are the teacher's
    expected = logprobs_by(models[0], last) - logprobs_by(models[2], last)
    assert_close_in_norm(torch.cat([e.advantages for e in last]), expected, 1e-3)


@pytest.mark.parametrize(("name", "stop"), [("lag-2", 1), ("lag-2", 3), ("dapo", 2), ("turns", 2)])
def test_resumed_equals_uninterrupted(name, stop, job, tmp_path):
    job = [*job, *JOBS[name], "eval.every=1"]
    run_training(*job, f"steps={stop}")
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))


def test_ctrl_c_in_sampling_keeps_the_batches_in_flight(job, tmp_path, monkeypatch):
    job, run = [*job, "rollout.lag=2", "save.every=0", "steps=5"], tmp_path / "run"
    grade = tasks.grade

    def interrupt_step_three(*args):
        if len(read_lines(run / "metrics.jsonl")) == 3:
            signal.raise_signal(signal.SIGINT)
        return grade(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks, "grade", interrupt_step_three)
        run_training(*job)
    assert checkpoint.complete_steps(run) == [2]
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))


def test_a_grader_s_schedule_does_not_run_over_its_end(job):
    seen = set()

    def grade(completions, trainer_state, **_):
        seen.add((trainer_state.global_step, trainer_state.max_steps))
        return [0.0] * len(completions)

    train.train([*job, "rollout.lag=2", "eval.every=0"], grade)
    assert seen == {(0, 3), (1, 3), (2, 3), (3, 4), (4, 5)}


def test_a_run_cannot_resume_with_another_lag(job):
    run_training(*job, "rollout.lag=1", "steps=1")
    with pytest.raises(UserError, match=r"rollout\.lag was 1, is now 2"):
        run_training(*job, "rollout.lag=2")


# --- Sampler ranks --------------------------------------------------------------------------------
@pytest.fixture(scope="module")
def alone(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for name, args in JOBS.items():
        run_training(*base, *args, f"out={folder / name}")
    run_training(*base, *JOBS["lag-2"], "steps=3", f"out={folder / 'paused'}")
    return folder


@pytest.fixture(
    scope="module",
    params=[pytest.param(split, marks=pytest.mark.slow) for split in ("1+1", "2+1", "1+2")],
)
def split(request, base, alone, tmp_path_factory):
    (trainers, samplers), folder = map(int, request.param.split("+")), tmp_path_factory.mktemp("s")
    shutil.copytree(alone / "paused", folder / "from-one")
    result = torchrun(trainers + samplers, "tests/lag_worker.py", folder, samplers, *base)
    assert result.returncode == 0, result.stderr
    assert f"{trainers} train and {samplers} sample" in result.stdout
    tasks, samplers, runs = (result.stdout.count(f"\n{x}  ") for x in ("task", "sampler", "folder"))
    assert tasks - 1 == samplers == runs  # each is said once; a run that fails gets to its task
    return folder


def assert_same_training(found, expected):
    assert_same_run(found, expected)
    for ours, theirs in zip(momenta(found, 5), momenta(expected, 5), strict=True):
        assert_close_in_norm(ours, theirs, 1e-3)


@pytest.mark.parametrize("name", JOBS)
def test_any_split_gives_one_process_s_run(name, split, alone):
    assert_same_training(split / name, alone / name)
    for path in (alone / name).glob("eval/*"):
        assert read_jsonl(split / name / "eval" / path.name) == read_jsonl(path)


@pytest.mark.parametrize("name", RESUMED)
def test_resuming_a_split_run_is_exact(name, split):
    resumed, whole = split / f"{name}-resumed", split / name
    assert torch.equal(weights_of(resumed / "final"), weights_of(whole / "final"))
    assert read_jsonl(resumed / "samples.jsonl") == read_jsonl(whole / "samples.jsonl")


@pytest.mark.parametrize("name", RESUMED)
def test_a_split_run_resumes_in_one_process(name, split, alone, job, tmp_path):
    shutil.copytree(split / f"{name}-paused", tmp_path / "run")
    assert_same_training(run_training(*job, *JOBS[name]), alone / name)


def test_one_process_s_run_resumes_on_any_split(split, alone):
    assert_same_training(split / "from-one", alone / "lag-2")


def test_each_side_s_wait_is_logged(split):
    for step in read_jsonl(split / "lag-0/metrics.jsonl")[1:]:  # without lag, the sides take turns
        assert min(step[f"time/{phase}"] for phase in ("trainer_wait", "sample", "grade")) > 0
        assert step["time/sampler_wait"] > step["time/update"] > 0
        assert step["time/send_weights"] > 0


def test_a_split_run_s_model_is_evaluated_in_one_process(split, tmp_path):
    result = python("evaluate.py", f"model.path={split / 'lag-1/final'}", f"out={tmp_path}")
    assert result.returncode == 0, result.stderr
    assert read_jsonl(tmp_path / "greedy.jsonl") == read_jsonl(split / "lag-1/eval/step-5.jsonl")


class Loopback:
    """A link whose two ends are in this process."""

    def __init__(self, receiver):
        self.receiver, self.sent = receiver, []

    def tell(self, load):
        self.load = load

    def broadcast(self, bucket):
        self.sent.append(len(bucket))
        other = mock.Mock(broadcast=lambda empty: empty.copy_(bucket))
        lag.receive_weights(other, self.receiver, self.load)


@pytest.mark.parametrize("rank", [0, 2])
def test_weights_go_in_buckets_in_the_sampler_s_precision(rank, tmp_path):
    source, cpu = loading.Source(save_lm(random_lm(), tmp_path)), torch.device("cpu")
    config = Config(lora=LoraConfig(rank))
    config.parallel.bucket_mb = 0.002
    trainer = loading.load_policy(source, cpu, torch.bfloat16)
    sampler = loading.load_policy(source, cpu, torch.bfloat16, stored=torch.bfloat16)
    for policy in (trainer, sampler) if rank else ():
        lora.add_adapters(policy, config.lora, seed=0)
    for parameter in trainer.trainable():
        parameter.data += 0.1 * torch.randn_like(parameter)
    pairs = fast_paths.probe_pairs(trainer)
    assert not torch.equal(trainer(pairs)[0], sampler(pairs)[0])
    lag.send_weights(link := Loopback(sampler), trainer, config)
    assert torch.equal(trainer(pairs)[0], sampler(pairs)[0])
    total = sum(p.numel() for p in trainer.trainable())
    norms = total - sum(p.numel() for p in precision.matrices(trainer))
    assert sum(link.sent) == 2 * total + (0 if rank else 2 * norms)
    assert len(link.sent) > 1 and link.load.is_last


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ("parallel.sampler_ranks=1", 1, "leaves none of the 1 rank"),
        ("parallel.sampler_ranks=9", 8, "leaves none of the 8 rank"),
        ("parallel.sampler_ranks=3 rollout.tensor_parallel_size=2", 8, "divide the 3 sampler rank"),
        ("parallel.sampler_ranks=4 parallel.data_parallel_size=8", 8, "4 sampler rank.* give 4"),
        ("parallel.sampler_ranks=2 parallel.shard=full parallel.within_node=true", 8, "are 6 for"),
        ("parallel.sampler_ranks=1 algo/sft", 2, "no use for parallel.sampler_ranks"),
        ("rollout.lag=1 algo/sft", 1, "no use for rollout.lag"),
        ("rollout.lag=-1", 1, "at least 0"),
    ],
)
def test_an_impossible_split_is_refused_before_anything_loads(
    settings, ranks, message, tmp_path, monkeypatch
):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(min(ranks, 4)))
    with pytest.raises(UserError, match=message):
        run_training("tiny", "model.device=cpu", *settings.split(), f"out={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


# --- Faults ---------------------------------------------------------------------------------------
GRADER = """
import os, pathlib, signal, threading, time, reward
def grade(reply, row):
    here = pathlib.Path(__file__).parent
    if (here / "run/checkpoints/step-2/flatzero.json").exists() and not (here / "done").exists():
        (here / "done").touch()
        FAULT
    return reward.grade_countdown(reply, row)
"""


def with_fault(job, tmp_path, fault):
    (tmp_path / "faulty.py").write_text(GRADER.replace("FAULT", fault), "utf-8")
    own = [f"reward.function={tmp_path / 'faulty.py'}:grade", "reward.workers=1"]
    return [*job, *own, "save.every=2", "steps=8", "rollout.lag=2"]


def test_a_sampler_s_error_ends_the_job_though_its_process_cannot_exit(job, tmp_path):
    stays = "threading.Thread(target=time.sleep, args=[600]).start()"
    job = with_fault(job, tmp_path, f"{stays}; raise ValueError('bad row')")
    result = python("ranks.py", 2, "train.py", *job, APART, timeout=100)
    assert result.returncode == 1
    assert "raised ValueError: bad row" in result.stderr.splitlines()[0]
    assert "Traceback" not in result.stderr


@linux
@pytest.mark.slow
def test_a_busy_sampler_ends_when_a_trainer_on_another_node_dies(job, tmp_path):
    trainer, sampler = nodes(2, "train.py", *with_fault(job, tmp_path, "time.sleep(600)"), APART)
    with trainer, sampler:
        try:
            wait_until((tmp_path / "done").exists)
            children = Path(f"/proc/{trainer.pid}/task/{trainer.pid}/children")
            os.kill(int(children.read_bytes()), signal.SIGKILL)
            output, _ = sampler.communicate(timeout=60)
        finally:
            trainer.kill(), sampler.kill()
    assert sampler.returncode and distributed.ANOTHER_ENDED in output


@linux
@pytest.mark.slow
def test_a_signal_to_a_sampler_on_another_node_saves_the_run(job, tmp_path):
    job = with_fault(job, tmp_path, "os.kill(os.getpid(), signal.SIGTERM)")
    outputs = [node.communicate(timeout=100)[0] for node in nodes(2, "train.py", *job, APART)]
    assert "Saved after step 3" in outputs[0]
    assert "another rank" not in "".join(outputs)
    outputs_of(nodes(2, "train.py", *job, APART))
    assert_identical(tmp_path / "run", run_training(*job, f"out={tmp_path / 'whole'}"))


@linux
@pytest.mark.parametrize("k", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_ctrl_c_saves_a_split_run(k, job, tmp_path):
    job, run = [*job, f"rollout.lag={k}", "save.every=0", "eval.every=1"], tmp_path / "run"
    flags = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
    with started(*flags, "train.py", *job, APART, "steps=9999") as launcher:
        try:
            wait_until(lambda: len(read_lines(run / "metrics.jsonl")) > 2)
        finally:
            launcher.send_signal(signal.SIGINT)
        output, _ = launcher.communicate(timeout=60)
    assert output.count("Stopping at") == output.count("To resume") == 1
    assert "another rank" not in output and not is_running(str(run))
    (saved,) = checkpoint.complete_steps(run)
    assert saved == metrics_of(run)[-1]["step"]
    job.append(f"steps={saved + 3}")
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))
