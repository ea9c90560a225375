import shutil

import pytest
import torch
from helpers import (
    CPU,
    SMALL_TINY,
    assert_same_gradients,
    assert_same_run,
    metrics_of,
    momenta,
    read_jsonl,
    run_training,
    torchrun,
    weights_of,
)
from rank_worker import VARIANTS

import distributed
from config import UserError


@pytest.fixture(scope="module", params=[2, 3])
def on_ranks(request, warm_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    job = [*SMALL_TINY, f"model.path={warm_model}"]
    result = torchrun(request.param, "tests/rank_worker.py", folder, *job)
    assert result.returncode == 0, result.stderr
    assert f"ranks      {request.param}, over gloo" in result.stdout
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_number_of_ranks_gives_one_process_s_gradient(variant, on_ranks, job):
    alone = run_training(*job, *VARIANTS[variant], "steps=1", "optim.micro_batch_tokens=999")
    assert len(momenta(alone)) == (2 if "ppo" in variant else 1)
    assert_same_gradients(on_ranks / f"{variant}-first", alone)


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_number_of_ranks_gives_one_process_s_logs(variant, on_ranks, job):
    assert_same_run(on_ranks / variant, run_training(*job, *VARIANTS[variant]))


@pytest.mark.parametrize("variant", ["full", "ppo", "dapo"])
def test_resuming_on_several_ranks_is_exact(variant, on_ranks):
    resumed, whole = (weights_of(on_ranks / f"{variant}{end}/final") for end in ("-resumed", ""))
    assert torch.equal(resumed, whole)


def test_a_checkpoint_from_several_ranks_resumes_on_one(on_ranks, job, tmp_path):
    shutil.copytree(on_ranks / "plain-first", tmp_path / "run")
    run = run_training(*job, *VARIANTS["plain"])
    assert read_jsonl(run / "samples.jsonl") == read_jsonl(on_ranks / "plain/samples.jsonl")
    assert metrics_of(run)[-1] == pytest.approx(metrics_of(on_ranks / "plain")[-1], 1e-3, 1e-5)


def test_nan_on_one_rank_makes_all_skip(on_ranks, warm_model):
    steps = metrics_of(on_ranks / "nan")[1:]
    assert [(m["skipped_updates"], m["grad_norm"]) for m in steps] == [(1, None)] * 3
    assert max(m["logprob_gap"] for m in steps) < 1e-5  # no rank's weights became NaN
    assert torch.equal(weights_of(on_ranks / "nan/final"), weights_of(warm_model))


def test_work_is_evened_out_and_none_is_lost(on_ranks):
    shares = read_jsonl(on_ranks / "balanced.jsonl")
    assert sorted(item for share in shares for item in share) == [1, 2, 3, 4, 5, 9]
    assert max(map(sum, shares)) == {2: 12, 3: 9}[len(shares)]


@pytest.mark.parametrize(
    ("variable", "argument", "message"),
    [
        ("2", "seed=0", "is 2, which does not divide the 1 rank"),
        ("two", "seed=0", "ROLLOUT_TP_SIZE must be"),
        ("", "parallel.data_parallel_size=2", "give 1"),
    ],
)
def test_parallel_sizes_are_checked(variable, argument, message, job, monkeypatch):
    monkeypatch.setenv("ROLLOUT_TP_SIZE", variable)
    with pytest.raises(UserError, match=message):
        run_training(*job, argument)


def test_several_ranks_report_bad_input_once():
    result = torchrun(2, "train.py", "stpes=3")
    assert result.returncode != 0
    assert result.stderr.count("Did you mean steps?") == 1


def test_precision_and_backend_follow_the_hardware(monkeypatch):
    cuda = torch.device("cuda")
    assert distributed.choose_dtype("auto", CPU)[0] == torch.float32
    assert distributed.choose_dtype("bf16", CPU)[0] == torch.bfloat16
    assert distributed.choose_backend(CPU) == "gloo"
    for modern, dtype, backend in [(True, torch.bfloat16, "nccl"), (False, torch.float32, "gloo")]:
        # An old GPU supports bf16 by emulation only. Windows has no NCCL.
        monkeypatch.setattr(
            "torch.cuda.is_bf16_supported",
            lambda including_emulation=True, m=modern: m or including_emulation,
        )
        monkeypatch.setattr("torch.distributed.is_nccl_available", lambda m=modern: m)
        assert distributed.choose_dtype("auto", cuda)[0] == dtype
        assert distributed.choose_backend(cuda) == backend
