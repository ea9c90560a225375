"""The start-up comparison fails on planted faults, and passes what is right."""

import faults
import pytest
import torch
from helpers import SERVED, TOKENIZER, LiveTensors, large_bias_lm, random_lm
from simulated_gpu import flash

import attention
import lora
from attention import SdpaPlan, Unsupported, VarlenPlan
from config import LoraConfig, RolloutConfig
from decode import Decoding, SharedSampler, Slots
from harness import fast_paths, loading
from harness.loading import empty_copy
from model import Policy

BF16 = torch.bfloat16
MIXTURE = {"num_hidden_layers": 4, "num_experts": 16, "norm_topk_prob": True}
SAMPLERS = {"decoding": {}, "slots": {"static": "on"}, "turns": {"env": "guess"}}


@pytest.fixture(autouse=True)
def flash_kernels(monkeypatch):
    monkeypatch.setattr(attention, "check_varlen_can_run", lambda device, dtype: None)
    with flash.on_cpu():
        yield


def ordinary_lm(family, **changes):
    """Initialised as real models are, so that attention is nearly even; and with a real window."""
    if "sliding_window" in SERVED[family]:
        changes["sliding_window"] = 512
    return random_lm(family, initializer_range=0.02, **changes)


def in_bf16(lm):
    """As under LoRA and in evaluation: it has no matrices in fp32."""
    if lm._supports_sdpa:  # as it would be loaded
        lm.set_attn_implementation("sdpa")
    policy = Policy(lm, BF16).requires_grad_(False)
    loading.narrow_frozen_weights(policy)
    return policy


def check(policy, path, kernel="sdpa"):
    policy.use(kernel)
    if path == "training":
        fast_paths.check_kernel(policy, kernel)
    else:
        sampler = SharedSampler(policy, TOKENIZER, RolloutConfig(**SAMPLERS[path]), None)
        fast_paths.check_sampler(sampler, policy)


def assert_caught(policy, path, planted, kernel="sdpa", reason="differ from stock"):
    check(policy, path, kernel)
    for fault in planted:
        with fault, pytest.raises(Unsupported, match=reason):
            check(policy, path, kernel)


SHIFTS = {
    "training": faults.shifted_in_training,
    "decoding": lambda shift: faults.shifted_in_decoding(Decoding, shift),
    "slots": lambda shift: faults.shifted_in_decoding(Slots, shift),
    "turns": faults.shifted_in_later_turns,
}


@pytest.mark.parametrize("path", SHIFTS)
@pytest.mark.parametrize("has_large_biases", [False, True])
def test_positions_that_are_off_by_one_are_caught_in_bf16(has_large_biases, path):
    lm = large_bias_lm(60, 300) if has_large_biases else ordinary_lm("llama")
    assert_caught(in_bf16(lm), path, map(SHIFTS[path], (1, -1)), "varlen")


@pytest.mark.parametrize("path", ["training", "decoding"])
def test_positions_that_are_off_by_one_are_caught_in_fp32(path):
    assert_caught(Policy(ordinary_lm("gpt_neox")), path, map(SHIFTS[path], (1, -1)))


def test_positions_are_checked_in_the_samplers_copy_of_a_split_policy():
    policy = Policy(ordinary_lm("llama"), BF16)
    policy.use("sdpa")
    lora.add_adapters(policy, LoraConfig(rank=2), seed=0)
    vars(policy)["for_sampling"] = empty_copy(policy)
    assert_caught(policy, "decoding", [SHIFTS["decoding"](1)])


@pytest.mark.parametrize(
    ("path", "kernel", "kind"),
    [
        ("training", "sdpa", SdpaPlan),
        ("training", "varlen", VarlenPlan),
        ("decoding", "sdpa", Decoding),
        ("slots", "varlen", Slots),  # only where it calls the flash kernel, which fp32 cannot
    ],
)
def test_a_wrong_window_is_caught_though_the_real_one_is_long(path, kernel, kind):
    lm = ordinary_lm("qwen2")
    planted = [faults.wrong_window(kind, name, lm, kind is Slots) for name in faults.WINDOW_FAULTS]
    assert_caught(in_bf16(lm), path, planted, kernel)
    assert lm.config.sliding_window == lm.model.layers[0].self_attn.sliding_window == 512


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("llama", faults.leak_in_attention("varlen", 0.01)),
        ("qwen3_moe", faults.leak_in_attention("varlen", 0.01)),
        ("qwen3_5_text", faults.leak_in_convolution(0.01)),
        ("qwen3_5_text", faults.leak_in_state(0.01)),
    ],
)
def test_a_faint_leak_between_packed_replies_is_caught(family, fault):
    assert_caught(in_bf16(ordinary_lm(family)), "training", [fault], "varlen", "its neighbours")


@pytest.mark.parametrize(("path", "kind"), [("decoding", Decoding), ("slots", Slots)])
def test_a_leak_between_decoded_replies_is_caught(path, kind):
    planted = [faults.leak_in_decoding(kind), *map(faults.leak_in_decoded_states, (3, 4))]
    assert_caught(in_bf16(ordinary_lm("qwen3_5_text")), path, planted)


def test_a_state_that_is_lost_between_chunks_is_caught():
    policy = in_bf16(ordinary_lm("qwen3_5_text"))
    assert_caught(policy, "training", map(faults.state_lost_after, (1, 2)))


def test_the_check_of_compiled_passes_catches_a_faint_leak():
    policy = in_bf16(ordinary_lm("llama"))
    policy.use("varlen")
    with torch.compiler.set_stance("force_eager"):  # test_compile.py runs the compiler
        fast_paths.check_compiled(policy, 32)
        with faults.leak_in_attention("varlen", 0.01), pytest.raises(Unsupported, match="neighb"):
            fast_paths.check_compiled(policy, 32)


@pytest.mark.parametrize("path", ["training", "decoding"])
def test_bf16_weights_are_never_all_in_fp32_and_end_as_they_were(path, monkeypatch):
    monkeypatch.setattr(fast_paths, "WIDENED_ROWS", 256)
    monkeypatch.setattr(fast_paths, "precisions", lambda _: [torch.float32])
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    policy = in_bf16(ordinary_lm("llama", **shape, vocab_size=2048))
    before = [(p.dtype, p.data_ptr()) for p in policy.parameters()]
    with LiveTensors() as live:
        check(policy, path)
    with SHIFTS[path](1), pytest.raises(Unsupported):
        check(policy, path)
    assert [(p.dtype, p.data_ptr()) for p in policy.parameters()] == before
    assert live.peak < 3 * policy.lm.num_parameters()  # bytes, of which the bf16 weights have 2


def test_a_mixture_whose_routing_flips_is_not_refused(monkeypatch):
    # With this seed, rounding sends a token to another expert in the first layer.
    monkeypatch.setattr(torch, "manual_seed", lambda _: torch.random.manual_seed(14))
    lm = random_lm("qwen3_moe", **MIXTURE, use_sliding_window=True, sliding_window=128)
    check(in_bf16(lm), "training", "varlen")


def test_generate_is_not_refused_for_rounding_as_its_weights_are_stored():
    policy, config = in_bf16(random_lm("mamba")), RolloutConfig(backend="hf")
    assert fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")[1].startswith("hf (")


@pytest.mark.slow
@pytest.mark.parametrize("family", SERVED)
def test_right_paths_pass_in_bf16(family):
    for lm in ordinary_lm(family), random_lm(family):
        policy = in_bf16(lm)
        for path in "training", *SAMPLERS:
            check(policy, path, "varlen")
