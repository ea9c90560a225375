"""LoRA on mixtures: which weights get adapters, and their products apart from the weights'."""

import re

import pytest
import torch
from helpers import (
    SHAPE,
    TOKENIZER,
    assert_close_in_norm,
    flat_gradient,
    logprob_gap,
    random_ids,
    stock_logprobs,
)
from transformers import AutoConfig, AutoModelForCausalLM

import lora
from config import LoraConfig, RolloutConfig, UserError
from harness import fast_paths, loading
from harness.loading import empty_copy
from model import Policy
from support import cli
from support.precision import rounded_once

BF16 = torch.bfloat16
PAIRS = [(random_ids(seed, 5), random_ids(seed + 9, 12)) for seed in range(2)]
SIZES = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
SIZES |= {"num_experts_per_tok": 2, "top_k_experts": 2, "n_group": 1, "topk_group": 1}
SIZES |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
SIZES |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA = {"layer_types": ["linear_attention", "full_attention"]}
LATENT = dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank"], 8)
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 8}
MIXTURES = {
    "gpt_oss": {},  # transposed, interleaved, and with biases
    "qwen3_moe": {},
    "qwen3_5_moe_text": DELTA,
    "qwen3_next": DELTA,
    "granitemoe": {},
    "mixtral": {},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    "llama4_text": {"intermediate_size_mlp": 48},  # it has code of its own, and so has JetMoE
    "jetmoe": {"kv_channels": 8},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    "nemotron_h": MAMBA | {"layers_block_type": ["mamba", "moe", "attention"]},  # not gated
}


def slow_but(cases, *quick):
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]


def mixture(family):
    known = AutoConfig.for_model(family).to_dict()
    sizes = {key: value for key, value in (SHAPE | SIZES).items() if key in known}
    torch.manual_seed(0)
    lm = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | MIXTURES[family]))
    for name, weight in lm.named_parameters():
        if name.endswith("_bias"):
            weight.data.normal_(std=0.1)
    return lm.eval()


def adapted(family, *args, dtype=torch.float32, device="cpu"):
    policy = Policy(mixture(family).to(device), dtype)
    loading.prepare_for_training(policy, cli.load_config(["lora.rank=3", *args]))
    return policy


def nudged(network):
    for weight in network.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return network


def merged(policy, family):
    lm = mixture(family)
    for name, weight in lora.merged_weights(policy):
        lm.get_parameter(name).data.copy_(weight)
    return lm


def changed(policy, family):
    before, after = mixture(family), merged(nudged(policy), family)
    return {n for n, p in before.named_parameters() if not p.equal(after.get_parameter(n))}


@pytest.mark.parametrize("family", MIXTURES)
def test_every_expert_is_adapted_and_no_router(family):
    policy, stock = adapted(family), mixture(family)
    shapes = {name: weight.shape for name, weight in stock.named_parameters()}
    experts = {name for name, shape in shapes.items() if len(shape) == 3 and "conv" not in name}
    routers = {name for name, shape in shapes.items() if shape == (4, 32) and "attn" not in name}
    found = changed(policy, family)
    assert experts and routers and experts <= found and not routers & found
    torch.testing.assert_close(
        policy(PAIRS)[0], stock_logprobs(merged(policy, family), PAIRS), atol=1e-4, rtol=0
    )
    with lora.adapters_off(policy):
        torch.testing.assert_close(
            policy(PAIRS)[0], stock_logprobs(stock, PAIRS), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("gpt_oss", "q_proj,v_proj", "q_proj v_proj"),
        ("gpt_oss", "gate_proj,up_proj,down_proj", "experts.gate_up_proj experts.down_proj"),
        ("qwen3_5_moe_text", "down_proj", "experts.down_proj shared_expert.down_proj"),
        ("qwen3_next", "shared_expert.up_proj", "shared_expert.up_proj"),
        ("granitemoe", "experts.up_proj", "experts.gate_up_proj"),
        ("lfm2_moe", "w2", "feed_forward.w2 experts.down_proj"),
        ("mixtral", "w1,w3,gate", "experts.gate_up_proj mlp.gate"),
        ("llama4_text", "router", "feed_forward.router"),
    ],
)
def test_targets_reach_experts_under_any_of_their_names(family, targets, expected):
    found = changed(adapted(family, f"lora.targets=[{targets}]"), family)
    names = {re.sub(r".*layers\.\d\.(self_attn\.)?|\.weight", "", name) for name in found}
    assert {".".join(name.split(".")[-2:]) for name in names} == set(expected.split())


@pytest.mark.parametrize("target", ["vproj", "embed_tokens"])
def test_each_target_must_name_something(target):
    with pytest.raises(UserError, match=f"lora.targets: {target} is no linear layer"):
        adapted("mixtral", f"lora.targets=[q_proj,{target}]")


def test_peft_may_not_choose_the_output_layer_either():
    with pytest.raises(UserError, match="cannot take the embeddings or the output layer"):
        adapted("mixtral", "lora.targets=[lm_head]", "lora.peft_targets=true")


@pytest.mark.parametrize("kernel", ["grouped_mm", "batched_mm", "eager"])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_logprobs_and_gradients_are_pefts_own(family, kernel):
    router = "router" if family == "gpt_oss" else "gate"
    targets = f"lora.targets=[up_proj,down_proj,{router}]"
    ours, theirs = nudged(adapted(family, targets, "model.recompute=true")), mixture(family)
    ours.lm.set_experts_implementation(kernel)
    lora.inject(theirs, lora.settings_for(theirs, cli.load_config(["lora.rank=3", targets]).lora))
    theirs.load_state_dict(ours.lm.state_dict())
    found, expected = ours(PAIRS)[0], stock_logprobs(theirs, PAIRS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    trained = [[p for p in lm.parameters() if p.requires_grad] for lm in (ours.lm, theirs)]
    assert_close_in_norm(
        flat_gradient(found.sum(), torch.nn.ParameterList(trained[0])),
        flat_gradient(expected.sum(), torch.nn.ParameterList(trained[1])),
        1e-4,
    )


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "llama4_text", "nemotron_h"])
def test_small_steps_in_bf16_move_the_experts_as_they_move_the_merged_ones(family):
    policy = adapted(family, "lora.targets=[experts.up_proj,experts.down_proj]", dtype=BF16)
    first = merged(policy, family)
    optimizer = torch.optim.Adam(policy.trainable(), lr=1e-5)
    for _ in range(20):
        policy(PAIRS)[0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    # One layer on fixed inputs, since a whole pass in bf16 adds more noise than such steps move.
    name = next(name for name, _ in first.named_modules() if name.endswith(".experts"))
    inputs = [torch.randn(4096, 32).bfloat16().float()]
    if family != "llama4_text":
        inputs += [torch.rand(4096, 4).topk(2).indices, torch.rand(4096, 2)]
    with torch.no_grad():
        last = merged(policy, family)
        expected = last.get_submodule(name)(*inputs) - first.get_submodule(name)(*inputs)
        with rounded_once(policy, BF16), policy.autocast():
            found = policy.lm.get_submodule(name)(*inputs)
            with lora.adapters_off(policy):
                found -= policy.lm.get_submodule(name)(*inputs)
    assert (found * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.05)


def test_a_samplers_copy_has_the_experts_adapters():
    policy = Policy(mixture("qwen3_moe"), BF16)
    fast_paths.choose_attention(policy, "auto")
    lora.add_adapters(policy, LoraConfig(rank=3, targets=["up_proj", "down_proj"]), seed=0)
    vars(policy)["for_sampling"] = empty_copy(policy)
    config = RolloutConfig(max_tokens=6)
    sampler, _ = fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")
    sampler.sync_weights(nudged(nudged(policy)))
    prompt = PAIRS[0][0]
    ((reply,),) = sampler.sample([prompt], [0], 1, 1.0)
    found, pairs = torch.tensor(reply.logprobs), [(prompt, reply.ids)]
    with lora.adapters_off(policy):
        unadapted = policy(pairs)[0]
    assert (found - policy(pairs)[0]).abs().mean() < 0.02 < (found - unadapted).abs().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])  # batched products, and grouped ones
def test_adapted_experts_decode_from_graphs(capability, card, monkeypatch):
    monkeypatch.setattr("simulated_gpu.rules.capability", capability)
    policy = adapted("qwen3_moe", dtype=BF16, device="cuda")
    fast_paths.choose_attention(policy, "auto")
    kernel = "batched_mm" if capability == (8, 0) else "grouped_mm"
    policy.lm.set_experts_implementation(kernel)
    config = RolloutConfig(max_tokens=10)
    sampler, _ = fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")
    card.counts.clear()
    for _ in range(2):
        nudged(policy)
        assert logprob_gap(sampler) < 0.05
    assert sampler.graphs.problem is None and card.counts["replays"]


def test_a_traced_block_follows_its_adapters():
    policy = nudged(adapted("qwen3_moe", dtype=BF16))
    block, states = policy.layers()[0].mlp, torch.randn(1, 9, 32)
    traced = torch.compile(block, backend="eager")
    with policy.autocast():
        assert torch.equal(traced(states), block(states))
        with lora.adapters_off(policy):
            assert torch.equal(traced(states), block(states))
