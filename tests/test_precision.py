"""bf16: what is rounded and what is not, and whether the start-up comparison would notice."""

import contextlib
import gc
import json

import pytest
import torch
from helpers import (
    CPU,
    SERVED,
    TOKENIZER,
    LiveTensors,
    assert_close_in_norm,
    counted,
    large_bias_lm,
    logprob_gap,
    metrics_of,
    prepared,
    random_lm,
    run_training,
    save_lm,
    uneven_pairs,
    weights_of,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForSequenceClassification

import attention
import decode
import lora
import model
import rollout
import update
import vllm_sampler
from config import LoraConfig, RolloutConfig, UserError
from decode import SharedSampler
from harness import fast_paths, loading
from harness.loading import Source
from hf_sampler import HFSampler, UncachedSampler
from model import Policy
from support import cli, precision

BF16 = torch.bfloat16
BIASES = [(20, 100), (60, 300), (100, 1000)]
PAIRS = uneven_pairs()


def choose(policy, static="off"):
    reasons = fast_paths.choose_attention(policy, "auto")
    config = RolloutConfig(max_tokens=24, static=static)
    sampler, more = fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")
    return sampler, f"{reasons} {more}"


@pytest.mark.parametrize("static", ["on", "off"])
@pytest.mark.parametrize("biases", BIASES)
def test_large_biases_keep_the_fast_paths_and_a_small_gap(biases, static):
    policy = Policy(large_bias_lm(*biases), BF16)
    sampler, _ = choose(policy, static)
    assert (policy.kernel, type(sampler)) == ("sdpa", SharedSampler)
    assert logprob_gap(sampler) < 0.01
    lora.add_adapters(policy, LoraConfig(rank=8), seed=0)
    for parameter in policy.trainable():
        parameter.data += 0.01 * torch.randn_like(parameter)
    assert logprob_gap(sampler) < 0.01


SHARDED_LORA = ["parallel.shard=full", "lora.rank=8", "optim.lr=3e-3"]


@pytest.mark.parametrize("args", [[], ["rollout.static=on"], ["parallel.shard=full"], SHARDED_LORA])
def test_a_run_on_large_biases_has_a_small_gap(args, job, tmp_path, capsys):
    path = save_lm(large_bias_lm(20, 100), tmp_path / "model")
    run = run_training(*job, f"model.path={path}", "model.dtype=bf16", "eval.every=0", *args)
    assert "sampler    shared" in capsys.readouterr().out
    assert max(step["logprob_gap"] for step in metrics_of(run)) < 0.01


def sdpa_with_rounded_scores(q, k, v, attn_mask, scale, enable_gqa=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return ((q @ k.mT * scale).float() + attn_mask).softmax(dim=-1).to(v.dtype) @ v


def round_the_scores_of(kind, monkeypatch):
    attend = kind.attend

    def planted(self, q, *args, **more):
        with monkeypatch.context() as patch:
            patch.setattr(attention.F, "scaled_dot_product_attention", sdpa_with_rounded_scores)
            patch.setattr(torch, "cat", lambda x, dim=0, cat=torch.cat: cat(x, dim).to(q.dtype))
            return attend(self, q, *args, **more)

    monkeypatch.setattr(kind, "attend", planted)


@pytest.mark.parametrize("biases", BIASES[:2])
def test_the_comparison_catches_scores_that_are_rounded_to_bf16(biases, monkeypatch):
    round_the_scores_of(decode.Decoding, monkeypatch)
    assert type(choose(Policy(large_bias_lm(*biases)))[0]) is SharedSampler  # fp32 cannot see it
    sampler, reasons = choose(Policy(large_bias_lm(*biases), BF16))
    assert type(sampler) is HFSampler and "not shared: log-probs differ" in reasons
    round_the_scores_of(decode.Slots, monkeypatch)
    with pytest.raises(UserError, match="log-probs differ"):
        choose(Policy(large_bias_lm(*biases), BF16), "on")
    round_the_scores_of(attention.SdpaPlan, monkeypatch)
    assert "not sdpa: log-probs differ" in choose(Policy(large_bias_lm(*biases), BF16))[1]


@pytest.mark.parametrize("biases", BIASES)
def test_the_noise_of_large_biases_hides_no_wrong_mask(biases, monkeypatch):
    monkeypatch.setattr(attention, "causal_mask", lambda distance, window: distance * 0.0)
    policy = Policy(large_bias_lm(*biases), BF16).requires_grad_(False)
    loading.narrow_frozen_weights(policy)  # so that only bf16 is compared
    assert "not sdpa: log-probs differ" in choose(policy.requires_grad_(True))[1]


class Engine(vllm_sampler.VllmSampler):
    """In vLLM's place, a model wholly in bf16 that ignores the weights which it is sent."""

    def __init__(self, lm):
        lm.set_attn_implementation("sdpa")
        for parameter in lm.parameters():
            parameter.data = parameter.data.to(BF16)
        self.policy, self.can_sleep = Policy(lm, BF16), False
        rollout.Sampler.__init__(self, self.policy, TOKENIZER, RolloutConfig())

    def sync_weights(self, policy):
        pass

    def write(self, groups, sampling, respond=None):
        UncachedSampler(self.policy, TOKENIZER, self.config, None).write(groups, sampling)


@pytest.mark.parametrize("biases", BIASES)
def test_the_noise_of_large_biases_hides_no_engine_with_other_weights(biases):
    policy = Policy(large_bias_lm(*biases), BF16)
    fast_paths.choose_attention(policy, "auto")
    fast_paths.check_sampler(Engine(large_bias_lm(*biases)), policy)
    other = large_bias_lm(*biases)
    for parameter in other.model.layers[1].parameters():
        parameter.data.zero_()
    with pytest.raises(attention.Unsupported, match="log-probs differ"):
        fast_paths.check_sampler(Engine(other), policy)


@pytest.mark.parametrize("kind", [SharedSampler, HFSampler, UncachedSampler])
@pytest.mark.parametrize("is_understood", [True, False])
def test_logits_are_not_rounded_in_trainer_or_sampler(kind, is_understood):
    lm = random_lm()
    lm.lm_head.bias = torch.nn.Parameter(torch.full((lm.config.vocab_size,), 256.0))
    policy = Policy(lm, BF16)  # at 256, bf16 has steps of 2; a softmax ignores the shift
    fast_paths.choose_attention(policy, "sdpa")
    policy.head = policy.head if is_understood else None
    shifted = policy(PAIRS)[0]
    assert logprob_gap(kind(policy, TOKENIZER, RolloutConfig(max_tokens=8), None)) < 0.02
    lm.lm_head.bias = None
    torch.testing.assert_close(shifted, policy(PAIRS)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", [*SERVED, "mamba"])
def test_a_frozen_network_has_narrow_matrices_and_the_same_results(family, tmp_path):
    lm = random_lm(family)
    for parameter in lm.parameters():  # or norms of 1 and biases of 0 would be exact in bf16
        parameter.data += 0.01 * torch.randn_like(parameter)
    source = Source(save_lm(lm, tmp_path))
    policy, frozen = (
        loading.load_policy(source, CPU, BF16, stored) for stored in (torch.float32, BF16)
    )
    for network in (policy, frozen):
        assert fast_paths.choose_attention(network, "auto").startswith("sdpa") == (family in SERVED)
    assert {parameter.dtype for parameter in policy.parameters()} == {torch.float32}
    assert {parameter.dtype for parameter in precision.matrices(frozen)} == {BF16}
    size = sum(p.nbytes for p in frozen.parameters()) / sum(p.nbytes for p in policy.parameters())
    assert size < (0.8 if "gemma" in family or family == "mamba" else 0.53)
    assert torch.equal(frozen(PAIRS)[0], policy(PAIRS)[0])


def test_a_frozen_network_is_never_whole_in_fp32(tmp_path, monkeypatch):
    lm = random_lm(num_hidden_layers=8).bfloat16()
    source = Source(save_lm(lm, tmp_path))
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the watch sees only its own thread

    def widened(stored):
        sizes = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **kwargs or {})
                if getattr(result, "dtype", None) == torch.float32 and not result.is_meta:
                    sizes.append(result.numel())
                return result

        with Watch():
            loading.load_weights(loading.AutoModelForCausalLM, source, stored)
        return sum(sizes) / lm.num_parameters()

    assert widened(BF16) < 0.1 < 1 <= widened(torch.float32)


def test_a_reward_model_is_narrow_too(tmp_path):
    config = random_lm(num_labels=1).config
    save_lm(AutoModelForSequenceClassification.from_config(config), tmp_path)
    wide, narrow = (
        loading.load_reward_model(Source(str(tmp_path)), CPU, d) for d in (torch.float32, BF16)
    )
    assert {p.dtype for p in narrow.model.parameters() if p.dim() == 2} == {BF16}
    wide.dtype, exchanges = BF16, [("1, 2 3", "1 + 2"), ("4", "4")]
    assert narrow.score(exchanges) == wide.score(exchanges)


def test_experts_are_multiplied_in_bf16(tmp_path):
    policy, dtypes = (
        loading.load_policy(Source(save_lm(random_lm("qwen3_moe"), tmp_path)), CPU, BF16),
        [],
    )

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "grouped_mm" in str(func):
                dtypes.extend(x.dtype for x in args[:2])
            return func(*args, **kwargs or {})

    with Watch():
        policy(PAIRS)[0].sum().backward()
    assert set(dtypes) == {BF16}
    assert policy.layers()[0].mlp.experts.down_proj.grad.dtype == torch.float32


def test_the_samplers_copy_is_gone_before_the_update():
    policy = Policy(random_lm(), BF16)
    policy.use("sdpa")
    model.recompute(policy.layers())  # which makes cycles
    sampler = SharedSampler(policy, TOKENIZER, RolloutConfig(max_tokens=3, static="on"), None)
    gc.disable()
    try:
        with LiveTensors() as watch:
            sampler.sample([[5, 6]], [0], 2, 1.0)
            torch.zeros(())
    finally:
        gc.enable()
    weights = sum(parameter.nbytes for parameter in policy.parameters())  # seen through views
    assert sum(size for _, size in watch.storages.values()) < weights + 100 < watch.peak / 1.4


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("settings", [[], ["model.recompute=true"], ["lora.rank=2"]])
def test_weights_rounded_once_give_autocasts_gradient_summed_in_fp32(family, settings):
    policy = Policy(random_lm(family), BF16)
    policy.use("sdpa")
    loading.prepare_for_training(policy, cli.load_config(settings))
    weights, gradients = list(policy.parameters()), []
    for rounding in contextlib.nullcontext(), precision.rounded_once(policy, BF16):
        for parameter in policy.trainable():
            parameter.grad = torch.zeros_like(parameter)
        with rounding:
            for scale in (1, 2**-10, -1):  # a sum in bf16 would lose the second
                (scale * policy(PAIRS)[0].sum()).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in policy.trainable()]))
    assert_close_in_norm(*gradients, 1e-3)
    assert all(a is b for a, b in zip(policy.parameters(), weights, strict=True))


def test_an_update_rounds_each_matrix_once_however_many_passes_it_has(job):
    config = cli.load_config([*job, "model.dtype=bf16", "optim.micro_batch_tokens=100"])
    actor, learner = prepared(config)
    drawn, kept = actor.collect(1, {})
    groups = update.assign_advantages(update.annotate(learner, kept, config), 0, config, 1)
    weight, casts = learner.policy.layers()[0].mlp.down_proj.weight, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if getattr(result, "dtype", None) == BF16:
                casts.extend(x for x in args if getattr(x, "data_ptr", int)() == weight.data_ptr())
            return result

    with Watch(), counted(update, "policy_pass") as passes:
        update.update(learner, groups, drawn, config, 1)
    assert len(casts) == 1 < len(passes)


NO_SIGNAL = "def grade(reply, row):\n    return 0.0\n"
LAYOUTS = [[], ["lora.rank=2"], ["parallel.shard=full"], ["lora.rank=2", "parallel.shard=full"]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("objective", ["algo/ppo", "algo/reinforce_pp", "algo/rloo", "algo/grpo"])
def test_without_a_signal_the_first_kl_and_gradient_are_zero(objective, layout, job, tmp_path):
    (tmp_path / "none.py").write_text(NO_SIGNAL, "utf-8")
    args = [objective, *layout, "model.dtype=bf16", f"reward.function={tmp_path}/none.py:grade"]
    args += ["algo.entropy_coef=0", "steps=1", "eval.every=0", "optim.micro_batch_tokens=100"]
    (step,) = metrics_of(run_training(*job, *args, "optim.weight_decay=0"))
    assert (step["kl"], step["grad_norm"]) == (0, 0)
    assert step["logprob_gap"] > 1e-5  # so the sampler's log-probs would have been a signal


def test_lora_in_bf16_trains_fp32_adapters_and_saves_an_fp32_model(job, warm_model):
    args = [*job, "lora.rank=2", "algo/ppo", "model.dtype=bf16", "eval.every=0", "steps=1"]
    run = run_training(*args)
    assert json.loads((run / "final/config.json").read_text("utf-8"))["dtype"] == "float32"
    torch.testing.assert_close(weights_of(run / "final"), weights_of(warm_model), atol=0.03, rtol=0)
    for network in prepared(cli.load_config(args))[1].trained().values():
        assert {parameter.dtype for parameter in network.trainable()} == {torch.float32}
        assert {p.dtype for p in precision.matrices(network.lm) if not p.requires_grad} == {BF16}
