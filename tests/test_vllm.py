"""Real vLLM: `pytest -m vllm`. Each engine has a process of its own, and takes a while to start."""

import statistics

import pytest
import torch
from helpers import SMALL_TINY, metrics_of, python, read_jsonl, torchrun

import cli
import tiny

pytestmark = pytest.mark.vllm

# vLLM caches blocks of 128 tokens on a CPU, so only a longer opening could show stale ones.
LONG_PROMPT = "data.prompt=" + "Make from " * 70 + "Make {target} from {numbers}:"
SHAPE = ["tiny.width=128", "tiny.heads=2", "model.device=auto", "model.dtype=fp32"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "model"
    tiny.create(cli.load_config([*SMALL_TINY, *SHAPE]), folder)
    return folder


def trained(model, run, ranks, *args):
    job = [*SMALL_TINY, *SHAPE, f"model.path={model}", f"out={run}", "rollout.temperature=0.7"]
    job = ["train.py", *job, "rollout.backend=vllm", *args]
    result = python(*job) if ranks == 1 else torchrun(ranks, *job)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "sampler    vllm" in result.stdout
    steps = metrics_of(run)[1:]
    assert max(step["logprob_gap"] for step in steps) < 1e-3
    assert min(step["grad_norm"] for step in steps) > 0
    return steps


def test_the_task_is_learned_through_vllm(model, tmp_path):
    sums = ["data.operators=+", "rollout.prompts=16", "eval.size=10", "optim.lr=3e-4", "steps=25"]
    accuracy = [step["reward/accuracy"] for step in trained(model, tmp_path, 1, *sums)]
    assert statistics.mean(accuracy[-5:]) > statistics.mean(accuracy[:2]) + 0.3


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs")
def test_one_rank_two_replicas_and_a_split_engine_resume_each_others_run(model, tmp_path):
    job = [LONG_PROMPT, "lora.rank=4", "optim.lr=3e-3", "rollout.prompts=3", "eval.size=1"]
    trained(model, tmp_path, 2, *job, "parallel.data_parallel_size=2", "steps=3")
    trained(model, tmp_path, 1, *job, "steps=6")
    split = ["rollout.tensor_parallel_size=2", "parallel.shard=full", "steps=9"]
    steps = trained(model, tmp_path, 2, *job, *split)
    assert len(steps) == 9
    assert len({sample["reply"] for sample in read_jsonl(tmp_path / "samples.jsonl")}) > 9
