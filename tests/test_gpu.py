"""The fast paths on a real card. `make gpu-check` runs these, and without a card on the CPU."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    TOKENIZER,
    assert_close_in_norm,
    large_bias_lm,
    logprob_gap,
    random_ids,
    random_lm,
    uneven_pairs,
)

import distributed
import lora
from config import LoraConfig, RolloutConfig
from decode import SharedSampler
from harness import fast_paths, loading, startup
from model import Policy
from support import cli, linear, logprobs

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MODELS = {
    "llama": random_lm,
    "windows": lambda: random_lm("gemma3_text"),
    "large biases": lambda: large_bias_lm(20, 100),
}


@pytest.fixture(autouse=True)
def with_the_kernels_of_a_run():
    with startup.cuda_settings():
        yield


def static_sampler(policy, **settings):
    config = RolloutConfig(backend="shared", static="on", max_batch=20, **settings)
    sampler, choice = fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")
    assert ("as CUDA graphs" in choice) == (DEVICE.type == "cuda"), sampler.graphs.problem
    return sampler


def not_static(sampler):
    return SharedSampler(sampler.policy, TOKENIZER, replace(sampler.config, static="off"), None)


@pytest.mark.parametrize("kernel", fast_paths.KERNELS)
@pytest.mark.parametrize("name", MODELS)
def test_each_kernel_passes_in_bf16_and_decodes_from_graphs(name, kernel):
    if kernel != "sdpa" and (DEVICE.type == "cpu" or torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("flash needs an Ampere GPU")
    if kernel == "flash":
        pytest.importorskip("flash_attn")
    policy = Policy(MODELS[name]().to(DEVICE), torch.bfloat16)
    fast_paths.check_kernel(policy, kernel)
    policy.use(kernel)
    sampler = static_sampler(policy, max_tokens=40)
    assert logprob_gap(sampler, prompt_length=600) < 0.05  # long enough to split the keys
    assert logprob_gap(not_static(sampler)) < 0.05
    lora.add_adapters(policy, LoraConfig(rank=4), seed=0)
    for parameter in policy.trainable():
        parameter.data += 0.01 * torch.randn_like(parameter)
    assert logprob_gap(sampler) < 0.05
    assert DEVICE.type == "cpu" or sampler.graphs.problem is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_later_turns_pass_the_comparison_and_decode_from_graphs(dtype):
    policy = Policy(random_lm("qwen2").to(DEVICE), dtype)
    fast_paths.choose_attention(policy, "auto")
    sampler = static_sampler(policy, env="guess")  # which makes the comparison play turns
    assert DEVICE.type == "cpu" or sampler.graphs.problem is None


def test_graphs_give_the_replies_of_plain_decoding_and_free_their_memory():
    policy = Policy(random_lm("qwen2", eos_token_id=[2, 3]).to(DEVICE))
    fast_paths.choose_attention(policy, "auto")
    sampler, prompts = static_sampler(policy, max_tokens=60), [random_ids(0, 9), random_ids(1, 4)]

    def ids(sampler=sampler):
        groups = sampler.sample(prompts, [0, 1], 25, 1.0)
        return [reply.ids for group in groups for reply in group]

    same = [a == b for a, b in zip(ids(), ids(not_static(sampler)), strict=True)]
    assert sum(same) >= len(same) - 1  # rounding may flip a token
    before = torch.cuda.memory_allocated()
    ids()
    assert torch.cuda.memory_allocated() <= before


def test_a_step_that_waits_for_the_device_is_not_captured():
    policy = Policy(random_lm().to(DEVICE))
    policy.use("sdpa")
    policy.layers()[0].register_forward_pre_hook(lambda _, args: args[0].sum().item() and None)
    sampler, _ = fast_paths.choose_sampler(
        policy, TOKENIZER, RolloutConfig("shared", max_tokens=9), None, "off"
    )
    assert ("waits" if DEVICE.type == "cuda" else "need a CUDA GPU") in sampler.graphs.problem
    assert not sampler.is_static()
    assert logprob_gap(sampler) < 1e-4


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
    config = RolloutConfig(backend="shared", static="on", max_batch=20, max_tokens=40)
    sampler, choice = fast_paths.choose_sampler(policy, TOKENIZER, config, None, "on")
    assert policy.is_compiled and choice.endswith("; compiled")
    for parameter in policy.trainable():
        parameter.data += 0.01 * torch.randn_like(parameter)

    def gradient(pairs):
        found = torch.autograd.grad(policy(pairs)[0].sum(), policy.trainable())
        return torch.cat([part.flatten() for part in found])

    batches = uneven_pairs(), [(random_ids(0, 300), random_ids(1, 77))]
    found = [gradient(batches[0])]  # under LoRA the first layer's input has no gradient
    with torch.compiler.set_stance("fail_on_recompile"):
        found.append(gradient(batches[1]))
        assert logprob_gap(sampler, prompt_length=600) < 0.05
    assert DEVICE.type == "cpu" or sampler.graphs.problem is None
    policy.is_compiled = False
    for ours, pairs in zip(found, batches, strict=True):
        assert_close_in_norm(ours, gradient(pairs), 0.05)
