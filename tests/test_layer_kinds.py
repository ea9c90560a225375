"""Layers that are not plain attention. The tests that take every served family have them too."""

import random
import sys
from types import SimpleNamespace
from unittest import mock

import families_worker
import pytest
import torch
from helpers import (
    CPU,
    GEMMA4,
    SERVED,
    SHAPE,
    TOKENIZER,
    LiveTensors,
    assert_close_in_norm,
    counted,
    flat_gradient,
    logprob_gap,
    metrics_of,
    random_ids,
    random_lm,
    save_lm,
    shared_policy,
    stock_logprobs,
    torchrun,
    weights_of,
)
from simulated_gpu import flash
from transformers import AutoConfig, AutoModelForImageTextToText

import attention
import layer_kinds
import model
import update
from config import RolloutConfig
from decode import SharedSampler
from episodes import Episode
from harness import fast_paths, loading
from layer_kinds import CHUNK
from model import Critic, Policy
from rollout import Reply
from support import cli

BF16 = torch.bfloat16
MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
LARGE_GEMMA4 = MIXTURE | {"moe_intermediate_size": 16, "attention_k_eq_v": True}
LARGE_GEMMA4 |= {"num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe"]
FAMILIES += ["gemma4_text", "gpt_oss", "gemma2"]
MODELS = {family: (family, {}) for family in FAMILIES} | {
    "gemma4_large": ("gemma4_text", LARGE_GEMMA4),
    "no_attention": ("qwen3_5_text", {"num_hidden_layers": 2}),
}


def long_pairs():
    """Texts that part before, at and after the end of a chunk, and go on for more than one."""
    opening = random_ids(0, CHUNK + 3)
    prompts = [opening + random_ids(1, 9), opening[:CHUNK], [*opening[: CHUNK - 1], 2], [3]]
    long = random_ids(2, 2 * CHUNK + 9)
    replies = [long, long[: CHUNK + 1] + random_ids(3, CHUNK), random_ids(4, 1), [*long[:2], 2, 2]]
    return [(prompt, reply) for prompt in prompts for reply in replies]


def assert_equals_stock(policy, lm):
    pairs = long_pairs()
    found, expected = policy(pairs)[0], stock_logprobs(lm, pairs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(found))
    ours, theirs = flat_gradient(found @ weights, policy), flat_gradient(expected @ weights, lm)
    assert_close_in_norm(ours, theirs, 5e-5)
    # And each by itself: the gradient of a few sinks or decay rates is lost in the whole.
    sizes = [parameter.numel() for parameter in lm.parameters()]
    for part, stock in zip(ours.split(sizes), theirs.split(sizes), strict=True):
        assert (part - stock).norm() <= 1e-3 * stock.norm() + 1e-7 * theirs.norm()


@pytest.mark.parametrize("name", MODELS)
def test_long_replies_equal_stock_in_logprobs_and_gradients(name, monkeypatch):
    monkeypatch.setattr(layer_kinds, "CAPPED_QUERIES", 50)
    family, changes = MODELS[name]
    assert_equals_stock(shared_policy(family, **changes), random_lm(family, **changes))


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "gemma2"])
def test_recomputed_layers_equal_stock(family):
    policy = shared_policy(family)
    model.recompute(policy.layers())
    assert_equals_stock(policy, random_lm(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_critic_shares_prompts_too(family):
    critic = Critic(random_lm(family).base_model, torch.float32)
    assert fast_paths.choose_attention(critic, "auto").startswith("sdpa, prompts shared")


@pytest.mark.parametrize("static", ["on", "off"])
@pytest.mark.parametrize("budget", [7, CHUNK + 1, 1000])
@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text", "no_attention"])
def test_prefill_in_any_pieces_leaves_each_prompt_its_own_state(name, budget, static):
    family, changes = MODELS[name]
    policy = shared_policy(family, **changes, eos_token_id=list(range(2, 12)))
    config = RolloutConfig(max_tokens=8, max_batch=10, static=static)
    prompts = [prompt + reply for prompt, reply in long_pairs()[:4]] + [[3], [3], [3, 4]]
    groups = SharedSampler(policy, TOKENIZER, config, budget).sample(prompts, range(7), 3, 1.0)
    pairs = [(p, reply.ids) for p, group in zip(prompts, groups, strict=True) for reply in group]
    found = torch.tensor([x for group in groups for reply in group for x in reply.logprobs])
    expected = stock_logprobs(random_lm(family, **changes), pairs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_forecast_counts_what_a_slot_holds(family):
    sampler = SharedSampler(shared_policy(family), TOKENIZER, RolloutConfig(static="on"), None)
    sampler.config.max_tokens = 2
    sampler.sample([[3]], [0], 1, 1.0)
    lm, slots = sampler.policy.lm, sampler.slots
    assert sum(x[0, 0].numel() for x in slots.shapes) == attention.cache_width(lm) > 0
    assert sum(x[0].numel() for x in slots.state_shapes) == layer_kinds.state_width(lm)
    if family == "gemma4_text":  # two of its five layers read others' keys and values
        assert len(slots.shapes) == 2 * 3


@pytest.mark.parametrize("in_chunks", [True, False])
def test_spans_chain_up_to_each_text_and_repeat_less_than_a_chunk(in_chunks):
    for rng in map(random.Random, range(200)):
        texts = [
            rng.choices((0, 1), (4, 1), k=rng.randint(1, 14)) for _ in range(rng.randint(1, 9))
        ]
        check_spans(texts, in_chunks)


def check_spans(texts, in_chunks):
    row = attention.pack(texts, CPU, "sdpa")
    with mock.patch.object(layer_kinds, "CHUNK", 3):
        spans = layer_kinds.plan_spans(row, in_chunks)
    before, read = [[]], []  # what each state of a level has seen, and each place
    levels = spans.tokens.split(spans.sizes)
    for number, (parents, level) in enumerate(zip(spans.parents, levels, strict=True)):
        pieces = level if in_chunks else level.split(spans.bounds[number].diff().tolist())
        states = []
        for parent, piece in zip(parents, pieces, strict=True):
            own = piece.unique_consecutive().tolist()
            read += [before[parent] + own[: place + 1] for place in range(len(piece))]
            states.append(read[-1])
        before = states
    for path in row.paths.values():
        for length in range(1, len(path) + 1):
            assert read[spans.order[path[length - 1]]] == path[:length].tolist()
    assert spans.is_real.sum() <= row.total + 2 * len(row.segments)


def test_short_replies_count_for_the_chunks_that_they_take():
    policy = shared_policy("qwen3_5_text")
    config = cli.load_config(["optim.micro_batch_tokens=512"])
    episodes = [Episode(0, n, {}, "", [5, 6], Reply([n, 3, 4]), "") for n in range(2, 100)]
    for batch in update.micro_batches(policy, [list(map(update.Example, episodes))], config):
        row = attention.pack([[5, 6, *e.episode.reply.ids] for e in batch], CPU, "sdpa")
        assert layer_kinds.plan_spans(row, True).tokens.numel() <= 512


def test_layers_with_sinks_share_their_masks():
    policy = shared_policy("gpt_oss", num_hidden_layers=6, layer_types=["full_attention"] * 6)
    with LiveTensors() as live:
        output = policy([([2], random_ids(0, 1024))])[0]
    kept_for_backward = [size for _, size in live.storages.values() if size >= 4 * 1024**2]
    assert output.requires_grad and len(kept_for_backward) == 1


def vision_checkpoint(family, folder):
    tower = {"hidden_size": 16, "intermediate_size": 16}
    towers = {}
    if family == "gemma4":
        towers["audio_config"] = {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 8}
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        text = GEMMA4 | {"pad_token_id": 0, "use_bidirectional_attention": "vision"}
    else:
        tower, text = tower | {"depth": 1, "num_heads": 2}, SERVED[f"{family}_text"]
    config = AutoConfig.for_model(family, text_config=SHAPE | text, vision_config=tower, **towers)
    torch.manual_seed(0)
    whole = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    return whole, save_lm(whole, folder)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma4"])
def test_the_text_part_of_a_vision_checkpoint_takes_the_fast_paths(family, tmp_path):
    whole, path = vision_checkpoint(family, tmp_path)
    policy = loading.load_policy(loading.Source(path), CPU, torch.float32)
    assert fast_paths.choose_attention(policy, "sdpa")
    assert fast_paths.choose_sampler(policy, TOKENIZER, RolloutConfig(static="on"), None, "off")
    pairs = long_pairs()[:6]
    torch.testing.assert_close(policy(pairs)[0], stock_logprobs(whole, pairs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "kernel", "layers"),
    [
        ("gemma2", "flash", 2),
        ("gemma2", "varlen", 0),
        ("gpt_oss", "flash", 0),
        ("gemma4_text", "flash", 3),
    ],
)
def test_a_layer_takes_flash_if_it_can_and_else_sdpa(family, kernel, layers, monkeypatch):
    changes = {"global_head_dim": 264} if family == "gemma4_text" else {}
    monkeypatch.setitem(sys.modules, "flash_attn", flash)
    policy, pairs = shared_policy(family, **changes), long_pairs()[:4]
    policy.use(kernel)
    with counted(attention.PLANS[kernel], "attend") as calls:
        found = policy(pairs)[0]
    assert len(calls) == layers == len(policy.layers()) - layer_kinds.unsuited(policy.lm, kernel)
    expected = stock_logprobs(random_lm(family, **changes), pairs)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_two_ranks_equal_one_when_split_and_with_turns_and_lag(tmp_path):
    for family in FAMILIES:
        save_lm(random_lm(family), tmp_path / family)
    result = torchrun(2, "tests/families_worker.py", tmp_path)
    assert result.returncode == 0, result.stderr
    for family, layout in families_worker.CASES:
        one = families_worker.run(tmp_path, family, layout, 1)
        two = tmp_path / f"{family}-{layout}-2"
        assert metrics_of(two) == [pytest.approx(m, rel=1e-3, abs=1e-5) for m in metrics_of(one)]
        changes = [weights_of(run / "final") - weights_of(tmp_path / family) for run in (two, one)]
        assert_close_in_norm(*changes, 1e-2)


# --- The packages' kernels, which need a GPU: here they are written from their documentation ------
def chunk_gated_delta_rule(q, k, v, g, beta, *, initial_state, cu_seqlens, **options):
    assert options == {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    assert q.dtype == k.dtype == v.dtype and initial_state.dtype == torch.float32
    assert len(q) == 1 and cu_seqlens[-1] == q.shape[1]
    q, k = (x[0] / (x[0].float().square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
    scale, outputs, finals = q.shape[-1] ** -0.5, [], []
    for state, begin, end in zip(initial_state, cu_seqlens[:-1], cu_seqlens[1:], strict=True):
        for t in range(begin, end):
            state = g[0, t].exp()[:, None, None] * state
            change = beta[0, t, :, None] * (v[0, t] - (k[t, :, None] @ state)[:, 0])
            state = state + k[t, :, :, None] * change[:, None]
            outputs.append(scale * (q[t, :, None] @ state)[:, 0])
        finals.append(state)
    return torch.stack(outputs)[None].to(v.dtype), torch.stack(finals)


def causal_conv1d_fn(x, weight, bias, activation):
    assert x.stride(1) == 1 and activation in (None, "silu")
    padded = torch.nn.functional.pad(x, (weight.shape[1] - 1, 0))
    y = torch.nn.functional.conv1d(padded, weight[:, None], bias, groups=len(weight))
    return torch.nn.functional.silu(y) if activation else y


@pytest.fixture
def packages(monkeypatch):
    fla = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule, __spec__=...)
    conv = SimpleNamespace(causal_conv1d_fn=causal_conv1d_fn, __spec__=...)
    random_lm("qwen3_5_text")  # transformers looks for them on import, and must not find these
    modules = {"fla": fla, "fla.ops.gated_delta_rule": fla, "causal_conv1d": conv}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(attention, "check_varlen_can_run", lambda *_: None)
    monkeypatch.setattr(layer_kinds, "PASSED", set())
    monkeypatch.setattr(layer_kinds, "FAILED", set())
    return fla, conv


def test_the_packages_get_each_reply_with_its_prompts_state(packages, monkeypatch):
    lm, policy = random_lm("qwen3_5_text"), shared_policy("qwen3_5_text")
    monkeypatch.setattr(layer_kinds, "uses_package", lambda *_: True)  # in fp32 too
    with counted(packages[0], "chunk_gated_delta_rule") as calls:
        assert_equals_stock(policy, lm)
    assert len(calls) == 3 * 4  # in each of its layers, one for each level and not for each text
    sampler = SharedSampler(policy, TOKENIZER, RolloutConfig(max_tokens=3), budget=50)
    assert logprob_gap(sampler, prompt_length=90) < 1e-5


def forgetful(*args, initial_state, **options):
    return chunk_gated_delta_rule(*args, initial_state=0 * initial_state, **options)


def without_gradient(*args, initial_state, **options):
    return chunk_gated_delta_rule(*args, initial_state=initial_state.detach(), **options)


@pytest.mark.parametrize("kernel", [chunk_gated_delta_rule, forgetful, without_gradient, None])
def test_a_package_is_used_only_if_it_passes_the_comparison(kernel, packages):
    packages[0].chunk_gated_delta_rule = kernel
    policy = Policy(random_lm("qwen3_5_text"), BF16)
    choice = fast_paths.choose_attention(policy, "sdpa")
    assert choice.startswith("sdpa, prompts shared") and "; causal_conv1d's kernels" in choice
    is_right = kernel is chunk_gated_delta_rule
    assert ("; fla's kernels" if is_right else "; not fla's kernels: ") in choice
    with counted(layer_kinds, "fused_scan") as calls:
        policy(long_pairs()[:2])
    assert bool(calls) == is_right
    packages[0].chunk_gated_delta_rule = chunk_gated_delta_rule  # as for a teacher's other shapes
    assert ("; fla's kernels" in fast_paths.choose_attention(policy, "sdpa")) == is_right


# --- On a card ------------------------------------------------------------------------------------
@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_card_each_takes_flash_and_decodes_from_graphs_that_last(family):
    policy = Policy(random_lm(family).cuda(), BF16)
    choice = fast_paths.choose_attention(policy, "auto")
    has_flash = torch.cuda.get_device_capability() >= (8, 0)
    assert policy.kernel in attention.FLASH_KERNELS or not has_flash, choice
    assert_decodes_from_graphs(policy, "off")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_on_a_card_recurrent_layers_are_compiled(family, capsys):
    policy = Policy(random_lm(family, num_hidden_layers=2).cuda(), BF16)
    fast_paths.choose_attention(policy, "auto")
    loading.prepare_for_training(policy, cli.load_config(["model.compile=on"]))
    assert "training   compiled" in capsys.readouterr().out
    assert_decodes_from_graphs(policy, "on")


def assert_decodes_from_graphs(policy, compile):
    config = RolloutConfig(backend="shared", max_batch=20, max_tokens=20)
    sampler, choice = fast_paths.choose_sampler(policy, TOKENIZER, config, None, compile)
    assert "as CUDA graphs (" in choice, choice
    for _ in range(2):
        with counted(torch.cuda, "graph") as captures:
            assert logprob_gap(sampler) < 0.05
    assert not captures
