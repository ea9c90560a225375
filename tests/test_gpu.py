"""The fast paths on a card, real or simulated."""

import itertools
import sys
import warnings
from dataclasses import replace

import pytest
import simulated_gpu
import torch
from helpers import (
    SERVED,
    TOKENIZER,
    assert_close_in_norm,
    counted,
    large_bias_lm,
    logprob_gap,
    random_ids,
    random_lm,
    uneven_pairs,
)
from simulated_gpu import flash
from transformers.integrations import moe

import decode
import distributed
import lora
import update
from config import LoraConfig, RolloutConfig, UserError
from decode import STOP_CHECK, SharedSampler
from episodes import Episode
from harness import fast_paths, loading, startup
from harness.loading import empty_copy
from model import Policy
from support import cli, linear, logprobs
from support.precision import room_for, rounded_once

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda")
MODELS = {
    "llama": random_lm,
    "windows": lambda: random_lm("gemma3_text"),
    "large biases": lambda: large_bias_lm(20, 100),
}


@pytest.fixture(autouse=True)
def with_the_kernels_of_a_run():
    with startup.cuda_settings():
        yield


def choose(policy, compile="off", **settings):
    config = RolloutConfig(**{"backend": "shared", "max_batch": 20} | settings)
    return fast_paths.choose_sampler(policy, TOKENIZER, config, None, compile)


def static_sampler(policy, **settings):
    sampler, choice = choose(policy, **settings)
    assert "as CUDA graphs (" in choice, choice
    return sampler


def on_the_card(family="qwen2", dtype=torch.float32, **changes):
    policy = Policy(random_lm(family, **changes).to(DEVICE), dtype)
    fast_paths.choose_attention(policy, "auto")
    return policy


def nudge(policy, size):
    for parameter in policy.trainable():
        parameter.data += size * torch.randn_like(parameter)


def assert_replies_of_plain_decoding(sampler, temperature=1.0, **limits):
    def ids(sampler):
        prompts = [random_ids(0, 9), random_ids(1, 4)]
        groups = sampler.sample(prompts, [0, 1], 15, temperature, **limits)
        return [reply.ids for group in groups for reply in group]

    same = [a == b for a, b in zip(ids(sampler), ids(not_static(sampler)), strict=True)]
    assert sum(same) >= len(same) - 1  # rounding may flip a token


def not_static(sampler):
    return SharedSampler(sampler.policy, TOKENIZER, replace(sampler.config, static="off"), None)


@pytest.mark.parametrize("kernel", fast_paths.KERNELS)
@pytest.mark.parametrize("name", MODELS)
def test_each_kernel_passes_in_bf16_and_decodes_from_graphs(name, kernel, monkeypatch):
    if kernel != "sdpa" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash needs an Ampere GPU")
    if kernel == "flash":
        if simulated_gpu.IS_ON:
            monkeypatch.setitem(sys.modules, "flash_attn", flash)
        pytest.importorskip("flash_attn")
    policy = Policy(MODELS[name]().to(DEVICE), torch.bfloat16)
    fast_paths.check_kernel(policy, kernel)
    policy.use(kernel)
    sampler = static_sampler(policy, max_tokens=40)
    assert logprob_gap(sampler, prompt_length=600) < 0.05  # long enough to split the keys
    assert logprob_gap(not_static(sampler)) < 0.05
    lora.add_adapters(policy, LoraConfig(rank=4), seed=0)
    nudge(policy, 0.01)
    assert logprob_gap(sampler) < 0.05
    assert sampler.graphs.problem is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_later_turns_pass_the_comparison_and_decode_from_graphs(dtype):
    static_sampler(on_the_card(dtype=dtype), env="guess")  # which makes the comparison play turns


@pytest.mark.parametrize("family", SERVED)  # some have windows
def test_graphs_give_the_replies_of_plain_decoding(family):
    sampler = static_sampler(on_the_card(family, eos_token_id=[2, 3, 4]), max_tokens=36)
    with counted(torch.cuda.CUDAGraph, "replay") as replays:
        assert_replies_of_plain_decoding(sampler)
    assert len(replays) > 30


def test_each_way_to_sample_has_graphs_of_its_own():
    sampler = static_sampler(on_the_card(eos_token_id=[2, 3, 4]), max_tokens=20)
    for _ in range(2):
        with counted(torch.cuda, "graph") as captures:
            assert_replies_of_plain_decoding(sampler)
            assert_replies_of_plain_decoding(sampler, 0.0)
            assert_replies_of_plain_decoding(sampler, 0.7, top_k=9, top_p=0.8)
    assert not captures


# A router's weights are of no linear layer, and Gemma's output layer is tied to such weights.
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma3_text"])
@pytest.mark.parametrize("rank", [0, 4])
def test_graphs_are_captured_once_follow_the_weights_and_give_memory_back(family, rank):
    policy = on_the_card(family, torch.bfloat16)
    loading.prepare_for_training(policy, cli.load_config([f"lora.rank={rank}"]))
    sampler = static_sampler(policy, max_tokens=10)
    for _ in range(2):
        logprob_gap(sampler)
    before = torch.cuda.memory_allocated()
    with counted(torch.cuda, "graph") as captures:
        for length in (33, 20):
            nudge(policy, 0.05)
            assert logprob_gap(sampler, length) < 0.05
    assert not captures and sampler.graphs.problem is None
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("moved", ["weight", "cache"])
def test_graphs_are_captured_again_if_something_has_moved(moved, monkeypatch):
    policy = on_the_card()
    sampler, taken = static_sampler(policy, max_tokens=10), []
    logprob_gap(sampler)
    if moved == "weight":
        weight = policy.layers()[0].mlp.down_proj.weight
        taken.append(weight.data)
        weight.data = 2 * weight.data
    else:
        with sampler.slots.allocated():
            taken.append(sampler.slots.cache)
    with counted(torch.cuda, "graph") as captures:
        assert logprob_gap(sampler) < 1e-4
    assert captures


def test_adams_state_does_not_settle_in_the_freed_cache():
    """If it did, the rest of that block could be neither released nor used for the next cache."""
    config = cli.load_config(["countdown", "rollout.max_tokens=131072", "rollout.backend=shared"])
    policy = on_the_card(dtype=torch.bfloat16, vocab_size=100_000)
    sampler = SharedSampler(policy, TOKENIZER, config.rollout, None)
    sampler.stop_ids, sampler.graphs = set(range(policy.vocab_size)), None
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    (replies,) = sampler.sample([[5, 6]], [0], 32, 1.0)
    cache = torch.cuda.memory_reserved() - before
    episodes = [Episode(0, n, {}, "", [5, 6], reply, "") for n, reply in enumerate(replies)]
    group = [update.Example(episode, advantages=torch.ones(1)) for episode in episodes]
    learner = update.make_learner(policy, None, None, None, config)
    assert update.update(learner, [group], [], config, 1)["updates"]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < cache / 2


def test_a_cache_that_fits_only_in_pieces_is_allocated_so(card, monkeypatch):
    torch.cuda.empty_cache()
    monkeypatch.setattr(card.memory, "total", card.memory.reserved + 100 * 2**20)
    torch.empty(60 * 2**20, dtype=torch.uint8, device=DEVICE)  # which leaves a segment
    lodger = torch.empty(24 * 2**20, dtype=torch.uint8, device=DEVICE)
    like = [torch.empty(2**20, device="meta")] * 16
    parts = room_for(like, torch.float32, lodger.device)
    assert len({part.untyped_storage().data_ptr() for part in parts}) == 16


def test_a_sharded_samplers_matrices_are_joined_where_they_lie():
    policy = on_the_card(dtype=torch.bfloat16)
    lora.add_adapters(policy, LoraConfig(rank=4), seed=0)
    vars(policy)["for_sampling"] = empty_copy(policy)
    sampler = SharedSampler(policy, TOKENIZER, RolloutConfig(max_tokens=3), None)
    sampler.sync_weights(policy)
    sampler.sample([[5, 6]], [0], 2, 1.0)
    assert len({p.untyped_storage().data_ptr() for p in sampler.policy.parameters()}) == 1


def test_the_host_waits_once_in_many_steps():
    sampler = static_sampler(on_the_card(dtype=torch.bfloat16), max_tokens=4 * STOP_CHECK + 1)
    sampler.stop_ids = set()

    def waits(tokens):
        sampler.config.max_tokens = tokens
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            sampler.sample([[5, 6]], [0], 8, 1.0)
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in seen)

    waits(4 * STOP_CHECK + 1)  # this captures
    assert 0 < waits(4 * STOP_CHECK + 1) - waits(STOP_CHECK + 1) <= 3 * 5


def wait_from(rows):
    return lambda _, args: args[0].sum().item() and None if len(args[0]) >= rows else None


@pytest.mark.parametrize(("rows", "how"), [(1, "without graphs"), (9, "graphs up to 8 rows")])
def test_start_up_finds_the_sizes_that_wait_for_the_device(rows, how, capsys):
    policy = on_the_card(eos_token_id=[2, 3, 4])
    policy.layers()[0].register_forward_pre_hook(wait_from(rows))
    sampler, choice = choose(policy, max_tokens=20)
    assert sampler.is_static and how in choice
    with counted(torch.cuda.CUDAGraph, "replay") as replays:
        assert_replies_of_plain_decoding(sampler)
    assert bool(replays) == (rows > 1)
    (warning,) = capsys.readouterr().out.splitlines()
    assert warning.startswith("warning: 20 rows are decoded without") and "waits for" in warning


def test_experts_on_an_a100_keep_the_graphs_that_they_can_have(card, monkeypatch):
    if not hasattr(moe, "_DEVICE_STRATEGIES"):
        pytest.skip("this transformers does not choose its experts' kernel by size")
    monkeypatch.setattr("simulated_gpu.rules.capability", (8, 0))
    # So little bandwidth that tiny experts change to `grouped_mm` between 8 rows and 20.
    monkeypatch.setitem(moe._DEVICE_STRATEGIES, "cuda", lambda _: (2e8, False))
    sampler, choice = choose(on_the_card("qwen3_moe", torch.bfloat16), max_tokens=10)
    assert "graphs up to 8 rows" in choice and "moe.py" in sampler.graphs.problem
    card.counts.clear()
    assert logprob_gap(sampler) < 0.05
    assert sampler.is_static and card.counts["replays"]


def test_a_capture_that_fails_in_mid_run_keeps_the_layout_that_was_compared(monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: operation not permitted\nwith more lines")

    sampler = static_sampler(on_the_card(eos_token_id=[2, 3, 4]), max_tokens=20)
    monkeypatch.setattr(torch.cuda, "graph", refuse)
    for _ in range(2):
        with counted(decode.Slots, "advance") as steps:
            assert_replies_of_plain_decoding(sampler)
        assert len(steps) >= 19
    (warning,) = capsys.readouterr().out.splitlines()
    assert warning.endswith("without a CUDA graph: CUDA error: operation not permitted")


def test_the_comparison_catches_state_that_a_graph_does_not_repeat(monkeypatch):
    advance, calls = decode.Slots.advance, itertools.count()
    steps = torch.zeros((), dtype=torch.long, device=DEVICE)

    def counted_on_the_host(slots):  # in a graph, it stays as it was when captured
        return advance(slots) + (steps.add_(1) - 1 - next(calls)).abs().clamp(max=3)

    monkeypatch.setattr(decode.Slots, "advance", counted_on_the_host)
    sampler, choice = choose(on_the_card())
    assert not sampler.is_static and "not static: log-probs differ" in choice
    with pytest.raises(UserError, match=r"rollout\.static=on cannot be used: log-probs differ"):
        choose(on_the_card(), static="on")


def test_the_output_layer_keeps_its_fp32_sums():
    x, weight = (torch.randn(rows, 256, device=DEVICE).bfloat16().float() for rows in (9, 500))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = linear.fp32_linear(x, weight)
    torch.testing.assert_close(found, x @ weight.T, atol=1e-3, rtol=0)
    has_bf16 = distributed.choose_dtype("auto", DEVICE)[0] == torch.bfloat16
    assert linear.can_widen(DEVICE) or not has_bf16


@pytest.mark.parametrize(
    ("name", "settings"),
    [("large biases", []), ("windows", ["lora.rank=4", "model.recompute=true"])],
)
def test_compiled_passes_and_steps_agree_with_eager_ones_at_any_length(name, settings, monkeypatch):
    monkeypatch.setitem(logprobs.COLUMNS, "accelerator", 64)
    monkeypatch.setattr(logprobs, "LOGITS_PER_SLICE", {"cpu": 2**10, "accelerator": 1})
    policy = Policy(MODELS[name]().to(DEVICE), torch.bfloat16)
    fast_paths.choose_attention(policy, "auto")
    loading.prepare_for_training(policy, cli.load_config(["model.compile=on", *settings]))
    sampler, choice = choose(policy, "on", max_tokens=40)
    assert policy.is_compiled and choice.endswith("; compiled")
    nudge(policy, 0.01)

    def gradient(pairs):
        with rounded_once(policy, policy.dtype):
            found = torch.autograd.grad(policy(pairs)[0].sum(), policy.trainable())
        return torch.cat([part.flatten() for part in found])

    batches = uneven_pairs(), [(random_ids(0, 300), random_ids(1, 77))]
    found = [gradient(batches[0])]  # under LoRA the first layer's input has no gradient
    with torch.compiler.set_stance("fail_on_recompile"):
        found.append(gradient(batches[1]))
        assert logprob_gap(sampler, prompt_length=600) < 0.05
    assert sampler.graphs.problem is None
    policy.is_compiled = False
    for ours, pairs in zip(found, batches, strict=True):
        assert_close_in_norm(ours, gradient(pairs), 0.05)
