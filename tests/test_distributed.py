import shutil
import sys

import pytest
import torch
from helpers import (
    CPU,
    SMALL_TINY,
    assert_close_in_norm,
    assert_same_gradients,
    assert_same_run,
    metrics_of,
    momenta,
    names,
    nodes,
    outputs_of,
    read_jsonl,
    run_training,
    steady_adam,
    torchrun,
    weights_of,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from rank_worker import VARIANTS
from shard_worker import FULL, LAYOUTS, MODES, OBJECTIVES, load_with_a_rarely_used_weight, one_step

import distributed
from config import UserError
from distributed import pack
from harness import loading


@pytest.fixture(scope="module", autouse=True)
def with_the_workers_adam():
    with steady_adam():
        yield


def cost(group):
    return 3 + sum(group)  # a prompt of 3 tokens, paid again by each piece


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=6)), st.integers(1, 40))
def test_batches_keep_everything_in_order_and_within_the_budget(groups, budget):
    batches = pack(groups, budget, cost)
    pieces = [piece for batch in batches for piece in batch]
    assert [x for piece in pieces for x in piece] == [x for group in groups for x in group]
    assert all(group in pieces for group in groups if cost(group) <= budget)
    for batch in batches:
        assert sum(map(cost, batch)) <= budget or [len(piece) for piece in batch] == [1]


def test_batches_are_filled():
    assert pack([[1, 2], [3], [4, 5, 6, 7]], budget=3) == [[[1, 2], [3]], [[4, 5, 6]], [[7]]]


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


@pytest.mark.parametrize("variant", ["full", "ppo", "dapo", "turns"])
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


def test_a_cuda_build_that_cannot_use_the_driver_says_so(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Go")

    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda check_available: None)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.init", too_old)
    device, reason = distributed.choose_device("auto")
    assert device == CPU and "CUDA 13.0" in reason and reason.endswith("old (found version 11040)")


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


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    """Under 1/, 2/ and 3/, by the number of ranks."""
    folder = tmp_path_factory.mktemp("shards")
    for name, args in OBJECTIVES.items():
        one_step(base, folder / "1" / name, *args)
    for name in ("ppo", "lora"):
        run_training(*base, *OBJECTIVES[name], f"out={folder}/1/{name}-whole")
    run_training(*base, *OBJECTIVES["ppo"], "eval.every=1", f"out={folder}/1/evaluated")
    return folder


@pytest.fixture(scope="module", params=["2", pytest.param("3", marks=pytest.mark.slow)])
def ranks(request, runs, base):
    for count in {"2": "2", "3": "23"}[request.param]:  # three ranks resume what two have saved
        if not (runs / count).exists():
            result = torchrun(count, "tests/shard_worker.py", "modes", runs / count, *base)
            assert result.returncode == 0, result.stderr
    return request.param


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_mode_gives_one_process_s_gradient(objective, mode, ranks, runs):
    sharded = runs / ranks / f"{mode}-{objective}"
    assert_same_gradients(sharded, runs / "1" / objective)
    assert len(list(sharded.glob("checkpoints/step-1/rank-*"))) == int(ranks)


@pytest.mark.parametrize(("name", "alone"), [("zero1", "ppo"), ("zero3", "ppo"), ("lora", "lora")])
def test_a_sharded_run_has_one_process_s_logs_and_final_model(name, alone, ranks, runs, warm_model):
    found, expected = runs / ranks / f"{name}-whole", runs / "1" / f"{alone}-whole"
    assert_same_run(found, expected)
    changes = [weights_of(run / "final") - weights_of(warm_model) for run in (found, expected)]
    assert_close_in_norm(*changes, 1e-3)


@pytest.mark.parametrize("mode", ["zero1", "zero3"])
def test_resuming_is_exact(mode, ranks, runs):
    resumed, whole = (runs / ranks / f"{mode}-{name}/final" for name in ("resumed", "whole"))
    assert torch.equal(weights_of(resumed), weights_of(whole))


@pytest.mark.parametrize("mode", ["zero1", "zero3"])
def test_what_two_ranks_save_resumes_on_one_and_on_three(mode, ranks, runs, job, tmp_path):
    shutil.copytree(runs / f"2/{mode}-paused", tmp_path / "run")
    alone = run_training(*job, *OBJECTIVES["ppo"], "eval.every=1")
    for run in [alone, runs / f"3/{mode}-moved"] if ranks == "3" else [alone]:
        assert_same_run(run, runs / "1/evaluated")
        for found, expected in zip(momenta(run, 3), momenta(runs / "1/evaluated", 3), strict=True):
            assert_close_in_norm(found, expected, 1e-3)


def test_bf16_communication_and_compute_differ_by_their_rounding(ranks, runs):
    (found,), (exact,) = momenta(runs / ranks / "bf16"), momenta(runs / "1/plain")
    assert 1e-4 < (found - exact).norm() / exact.norm() < 1e-2
    (step,) = metrics_of(runs / ranks / "bf16-full")
    assert step["logprob_gap"] < 0.05
    assert step["grad_norm"] > 0


def test_a_weight_that_only_some_ranks_use_causes_no_hang(ranks, runs, base, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load_policy", load_with_a_rarely_used_weight)
    one_step(base, tmp_path, *OBJECTIVES["idle-ppo"])
    assert_same_gradients(runs / ranks / "rare", tmp_path)


def test_one_process_can_offload(runs, base, tmp_path):
    one_step(base, tmp_path, *OBJECTIVES["ppo"], FULL, "parallel.offload=true")
    assert_same_gradients(tmp_path, runs / "1/ppo")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it needs torchrun's rendezvous")
def test_two_nodes_of_two_ranks_equal_one_process(runs, base, tmp_path):
    outputs_of(nodes(2, "tests/shard_worker.py", "nodes", tmp_path, *base, ranks_each=2))
    for name in ("none", "hybrid"):
        assert_same_gradients(tmp_path / name, runs / "1/ppo")
    shards = ["flatzero.json", "rank-0.safetensors", "rank-1.safetensors"]  # one node's
    assert names(tmp_path / "hybrid/checkpoints/step-1") == shards


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["zero3", "offload"])
def test_sharding_on_a_gpu(mode, base, tmp_path):
    args = [*OBJECTIVES["ppo"], "model.device=auto", "model.dtype=fp32", "rollout.backend=shared"]
    one_step(base, tmp_path / "plain", *args)
    one_step(base, tmp_path / mode, *args, *MODES[mode])
    assert_same_gradients(tmp_path / mode, tmp_path / "plain", 1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(sys.platform == "win32", reason="it needs torchrun's rendezvous")
def test_three_nodes_that_share_a_gpu_equal_one_process(base, tmp_path):
    job = [*base, *OBJECTIVES["ppo"], "model.device=auto", "model.dtype=fp32", "rollout.lag=1"]
    job += ["rollout.backend=shared", "steps=2", "eval.every=0"]
    launchers = nodes(3, "tests/shard_worker.py", "layouts", tmp_path, *job)
    alone = run_training(*job, f"out={tmp_path / 'alone'}")
    assert ("over nccl" in outputs_of(launchers)[0]) == torch.cuda.is_available()
    for name in LAYOUTS:
        for found, expected in zip(momenta(tmp_path / name, 2), momenta(alone, 2), strict=True):
            assert_close_in_norm(found, expected, 1e-3)
