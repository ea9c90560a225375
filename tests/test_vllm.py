"""Real vLLM: `pytest -m vllm`. Each engine has a process of its own, and takes a while to start."""

import statistics

import pytest
from helpers import SMALL_TINY, metrics_of, python, read_jsonl, torchrun

import cli
import tiny

pytestmark = pytest.mark.vllm

# vLLM caches blocks of 128 tokens on a CPU, so only a longer opening could show stale ones.
PROMPT = "data.prompt=" + "Make it so . " * 35 + "Make {target} from {numbers}:"
SHAPE = ["tiny.width=128", "tiny.heads=2", "model.device=auto", "model.dtype=fp32", PROMPT]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "model"
    tiny.create(cli.load_config([*SMALL_TINY, *SHAPE, "tiny.warmup_steps=200"]), folder)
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


def test_the_task_is_learned_through_vllm_and_resumes(model, tmp_path):
    sums = ["data.operators=+", "rollout.prompts=16", "eval.size=10", "optim.lr=3e-4"]
    trained(model, tmp_path, 1, *sums, "steps=10")
    accuracy = [step["reward/accuracy"] for step in trained(model, tmp_path, 1, *sums, "steps=25")]
    assert statistics.mean(accuracy[-5:]) > statistics.mean(accuracy[:2]) + 0.3


def test_two_replicas_and_one_split_engine_take_each_others_run_on(model, tmp_path):
    lora = ["lora.rank=4", "optim.lr=3e-3", "rollout.prompts=3", "eval.size=1"]  # rank 1 idles
    trained(model, tmp_path, 2, *lora, "parallel.data_parallel_size=2")
    split = ["rollout.tensor_parallel_size=2", "parallel.shard=full"]
    assert len(trained(model, tmp_path, 2, *lora, *split, "steps=6")) == 6
    assert len({sample["reply"] for sample in read_jsonl(tmp_path / "samples.jsonl")}) > 6
