"""model.compile: when it is taken, and that it changes a run by rounding only."""

import pytest
import torch
from helpers import (
    TOKENIZER,
    assert_same_gradients,
    assert_same_run,
    logprob_gap,
    random_lm,
    run_training,
    uneven_pairs,
)

import train
from config import RolloutConfig, UserError
from harness import fast_paths, loading
from model import Policy
from support import cli, fusion, linear, logprobs


@pytest.fixture
def broken_compiler(monkeypatch):
    def backend(graph, inputs):
        raise RuntimeError("no working compiler\nand more lines")

    def compile(function, plain=torch.compile, **_):
        return plain(function, backend=backend)

    monkeypatch.setattr(torch, "compile", compile)
    fusion.compiled.cache_clear()
    yield
    fusion.compiled.cache_clear()
    torch.compiler.reset()


def test_on_a_cpu_auto_needs_no_compiler_and_on_names_the_cause(job, broken_compiler, monkeypatch):
    monkeypatch.setattr(fast_paths, "WORTH_COMPILING", 0)
    assert cli.load_config(job).model.compile == "auto"
    run_training(*job, "steps=1", "eval.every=0")
    assert not fusion.compiled.cache_info().misses
    with pytest.raises(UserError, match=r"compile=on cannot be used: .* no working compiler$"):
        run_training(*job, "steps=2", "eval.every=0", "model.compile=on")


@pytest.mark.slow
def test_a_run_that_inductor_really_compiles_is_the_eager_run(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(linear, "SMALLEST_PACKED", 0)  # as for layers of a real size
    monkeypatch.setitem(logprobs.LOGITS_PER_SLICE, "cpu", 2**13)
    monkeypatch.setitem(logprobs.COLUMNS, "cpu", 1)
    job = [*job, "save.every=1", "save.keep=9", "optim.micro_batch_tokens=300"]
    graphs, update = [], train.update

    def counted(*args):
        metrics = update(*args)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return metrics

    eager = run_training(*job, f"out={tmp_path / 'eager'}")
    monkeypatch.setattr(train, "update", counted)
    compiled = run_training(*job, "model.compile=on")
    shown = capsys.readouterr().out
    assert "training   compiled" in shown and "; compiled" in shown
    assert_same_run(compiled, eager)
    assert_same_gradients(compiled, eager)
    assert graphs[0] == graphs[-1] > 0


def prepared(family, *settings):
    policy = Policy(random_lm(family).cuda(), torch.bfloat16)
    fast_paths.choose_attention(policy, "auto")
    config = cli.load_config(settings)
    loading.prepare_for_training(policy, config)
    rollout = RolloutConfig(backend="shared", max_batch=20, max_tokens=20)
    return policy, *fast_paths.choose_sampler(policy, TOKENIZER, rollout, None, "auto")


@pytest.mark.gpu
def test_auto_leaves_a_small_model_alone_and_does_without_a_compiler(
    broken_compiler, monkeypatch, capsys
):
    assert "compiled" not in prepared("qwen2")[2] + capsys.readouterr().out
    monkeypatch.setattr(fast_paths, "WORTH_COMPILING", 0)
    policy, sampler, choice = prepared("qwen2")
    if policy.kernel == "sdpa":
        pytest.skip("auto compiles only with flash attention")
    reason = "not compiled: RuntimeError: no working compiler"
    assert reason in capsys.readouterr().out and reason in choice and "CUDA graphs (" in choice
    policy(uneven_pairs())[0].sum().backward()
    assert logprob_gap(sampler) < 0.05


@pytest.mark.gpu
def test_auto_gives_up_compiling_before_it_gives_up_graphs(monkeypatch):
    def waiting(layer, *args, **kwargs):
        args[0].sum().item()
        return type(layer).forward(layer, *args, **kwargs)

    monkeypatch.setattr(fast_paths, "WORTH_COMPILING", 0)
    monkeypatch.setattr("decode.compiled_layer", waiting)
    monkeypatch.setattr("rollout.compiled", lambda function, **_: function)
    policy, sampler, choice = prepared("qwen2", "model.compile=off")
    if policy.kernel == "sdpa":
        pytest.skip("auto compiles only with flash attention")
    assert "CUDA graphs (" in choice and "not compiled: its steps could not be captured" in choice
    assert logprob_gap(sampler) < 0.05 and sampler.graphs.problem is None
