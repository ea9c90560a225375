"""Fixed-shape decoding, and prefill under a budget. test_gpu.py has its graphs."""

import itertools
import sys

import pytest
import torch
from helpers import (
    NOT_SERVED,
    SERVED,
    TOKENIZER,
    LiveTensors,
    assert_same_run,
    python,
    random_ids,
    random_lm,
    read_jsonl,
    run_training,
    shared_policy,
    stock_logprobs,
)
from simulated_gpu import flash

import distributed
from config import RolloutConfig, UserError
from decode import STOP_CHECK, SharedSampler
from harness import fast_paths
from hf_sampler import HFSampler, UncachedSampler
from model import Policy
from support import cli

PROMPTS = [random_ids(0, 3) + random_ids(1, 8), random_ids(0, 3), random_ids(2, 1)]
PROMPTS += [random_ids(0, 3), random_ids(3, 17)]
STOP_IDS = [2, 3, 4]


def sampler_for(policy, static="on", **changes):
    settings = {"max_tokens": 40, "stop": ["0 4", "+"], "max_batch": 20, "static": static}
    return SharedSampler(policy, TOKENIZER, RolloutConfig(**settings | changes), None)


def replies_of(sampler, temperature=1.0, samples=7, **limits):
    groups = sampler.sample(PROMPTS, range(len(PROMPTS)), samples, temperature, **limits)
    return [reply for group in groups for reply in group]


def assert_same_replies(found, expected, tolerance=5e-5):
    assert [(r.ids, r.stopped) for r in found] == [(r.ids, r.stopped) for r in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=tolerance)


@pytest.mark.parametrize("family", SERVED)  # some have windows
def test_on_gives_the_replies_of_off(family):
    policy = shared_policy(family, eos_token_id=STOP_IDS)
    expected = replies_of(sampler_for(policy, "off"))
    assert len({len(reply.ids) for reply in expected}) > 5
    assert_same_replies(replies_of(sampler_for(policy)), expected)


@pytest.mark.parametrize("max_tokens", [1, 2, STOP_CHECK + 1, 40])
@pytest.mark.parametrize("max_batch", [1, 3, 256])
def test_any_number_of_slots_and_tokens(max_batch, max_tokens):
    # With no position to spare, a row that ran past its limit would fail.
    policy = shared_policy("gpt2", eos_token_id=STOP_IDS, n_positions=17 + max_tokens)
    expected = replies_of(sampler_for(policy, "off", max_tokens=max_tokens), samples=4)
    sampler = sampler_for(policy, max_batch=max_batch, max_tokens=max_tokens)
    assert_same_replies(replies_of(sampler, samples=4), expected)
    assert sampler.sample([], [], 2, 1.0) == []


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma3_text", "gpt2"])
def test_the_flash_operator_is_given_the_right_slots_lengths_and_windows(family, monkeypatch):
    policy = shared_policy(family, eos_token_id=STOP_IDS)
    expected = replies_of(sampler_for(policy, "off"), samples=3)
    policy.use("varlen")
    monkeypatch.delattr("torch.nn.functional.scaled_dot_product_attention")
    sampler = sampler_for(policy, max_batch=10)
    sampler.budget = 7
    with flash.on_cpu():
        assert_same_replies(replies_of(sampler, samples=3), expected)


def passes_of(sampler, **options):
    """The replies, and the shape of each pass's ids."""
    passes = []
    embeddings = sampler.policy.lm.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, args: passes.append(args[0].shape)):
        return replies_of(sampler, **options), passes


def test_a_waiting_reply_takes_a_finished_ones_slot_and_each_prompt_is_computed_once():
    policy = shared_policy(eos_token_id=2)
    counts = {}
    for static in ("on", "off"):
        sampler = sampler_for(policy, static, max_batch=12, max_tokens=400, stop=[])
        replies, passes = passes_of(sampler, samples=12)
        decoded = [rows for rows, width in passes if width == 1 and rows > 1]
        if static == "on":  # a prefill gives each reply its first token
            assert sampler.work == {"passes": len(decoded) + 5, "rows": sum(decoded) + 60}
        else:
            assert sampler.work["rows"] == sum(reply.length for reply in replies)
        assert [width for _, width in passes if width > 1] == [11, 3, 3, 17]
        counts[static] = len(passes)
        if static == "on":  # full until none waits, then a power of two; one prompt has one token
            assert [size for size, _ in itertools.groupby(decoded)] == [12, 8]
    assert counts["on"] < 0.7 * counts["off"]


def choose(policy, static="auto"):
    fast_paths.choose_attention(policy, "auto")
    return fast_paths.choose_sampler(
        policy, TOKENIZER, RolloutConfig(backend="shared", static=static), None, "off"
    )


def test_auto_is_off_on_a_cpu():
    assert not choose(Policy(random_lm()))[0].is_static
    assert "in fixed shapes without graphs" in choose(Policy(random_lm()), "on")[1]


def test_slots_stay_until_more_or_longer_ones_are_needed(monkeypatch):
    sampler = sampler_for(shared_policy(), max_batch=64, max_tokens=3)

    def slots(length, samples):
        sampler.sample([random_ids(0, length)], [0], samples, 1.0)
        assert not sampler.slots.cache
        return sampler.slots

    first = slots(40, 9)
    assert slots(45, 9) is slots(3, 2) is first
    more, longer = slots(3, 20), slots(100, 2)
    assert (more.count, more.capacity) == (20, first.capacity)
    assert longer.count == 20 and slots(40, 9) is longer
    for room, stays in [(19, True), (12, False)]:
        monkeypatch.setattr(sampler, "batch_size", lambda *_, room=room: room)
        assert (slots(40, 9) is longer) == stays
    assert sampler.slots.count == 12


def test_on_needs_the_shared_sampler():
    with pytest.raises(UserError, match=r"rollout\.static=on .* rollout\.backend is hf"):
        cli.load_config(["rollout.static=on", "rollout.backend=hf"])
    with pytest.raises(UserError, match=r"rollout\.static=on .* shared-prompt attention"):
        choose(Policy(random_lm("jamba")), "on")


@pytest.mark.parametrize("args", [[], ["lora.rank=2", "algo/ppo"], ["parallel.shard=full"]])
def test_a_static_run_is_the_same_run(args, job, tmp_path):
    static = run_training(*job, *args, "rollout.static=on", "rollout.max_batch=20")
    plain = run_training(*job, *args, f"out={tmp_path / 'off'}")
    assert_same_run(static, plain)
    on, off = (read_jsonl(run / "metrics.jsonl")[1] for run in (static, plain))
    assert 0.1 < on["rollout/slot_use"] < off["rollout/slot_use"] == 1
    assert on["rollout/passes"] > off["rollout/passes"] >= off["reply/length"]


@pytest.mark.parametrize("static", ["on", "off"])
def test_the_batch_shrinks_to_the_free_memory(static, monkeypatch):
    policy = shared_policy(eos_token_id=STOP_IDS)
    expected = replies_of(sampler_for(policy, static))
    for free, rows in [(200_000, range(4, 9)), (0, [1])]:
        monkeypatch.setattr(distributed, "free_bytes", lambda _, free=free: free)
        found, passes = passes_of(sampler_for(policy, static))
        assert_same_replies(found, expected)
        assert max(shape[0] for shape in passes) in rows


@pytest.mark.parametrize("budget", [1, 4, 13])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "gpt2"])
def test_prefill_obeys_the_budget_and_changes_no_reply(family, budget):
    policy = shared_policy(family, eos_token_id=STOP_IDS)
    expected = replies_of(sampler_for(policy, "off", max_tokens=3), samples=2)
    for static in ("on", "off"):
        sampler = sampler_for(policy, static, max_tokens=3)
        sampler.budget = budget
        replies_of(sampler, samples=2)  # new slots try one token first
        found, passes = passes_of(sampler, samples=2)
        assert_same_replies(found, expected)
        assert max(width for _, width in passes) == budget
        assert sum(width for rows, width in passes if rows == 1) == 11 + 1 + 17  # each token once


@pytest.mark.parametrize("kind", [SharedSampler, HFSampler])
@pytest.mark.parametrize(("length", "widest"), [(12, 4), (30, 30)])
def test_a_prompt_that_longrope_counts_as_long_is_prefilled_at_once(length, widest, kind):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    shape = {"rope_parameters": rope | {"original_max_position_embeddings": 16}}
    policy = shared_policy(**shape, max_position_embeddings=64)
    sampler, widths = kind(policy, TOKENIZER, RolloutConfig(max_tokens=3), budget=4), []
    embeddings, prompt = policy.lm.get_input_embeddings(), random_ids(0, length)
    with embeddings.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1])):
        ((reply,),) = sampler.sample([prompt], [0], 1, 1.0)
    assert reply.logprobs == pytest.approx(policy([(prompt, reply.ids)])[0].tolist(), abs=5e-5)
    assert max(widths) == widest


@pytest.mark.parametrize("kind", [HFSampler, UncachedSampler])
@pytest.mark.parametrize(
    "family", ["gpt2", "mistral", *sorted(set(NOT_SERVED) - {"mamba", "jamba"})]
)
def test_the_other_samplers_obey_it_too(family, kind):
    sampler = kind(Policy(random_lm(family)), TOKENIZER, RolloutConfig(max_tokens=3), budget=40)
    found, passes = passes_of(sampler, samples=2)
    assert max(rows * width for rows, width in passes) <= 40
    pairs = [(PROMPTS[i // 2], reply.ids) for i, reply in enumerate(found)]
    logprobs = torch.tensor([x for reply in found for x in reply.logprobs])
    torch.testing.assert_close(
        logprobs, stock_logprobs(random_lm(family), pairs), atol=5e-5, rtol=0
    )


@pytest.mark.parametrize("static", ["on", "off"])
@pytest.mark.parametrize("prompts", [1, 6])
def test_memory_is_linear_in_the_prompts_length(prompts, static):
    def peak(length):
        sampler = sampler_for(shared_policy("qwen2"), static, max_tokens=3)
        sampler.budget = 64
        texts = [random_ids(0, 9) + random_ids(seed, length - 9) for seed in range(prompts)]
        with LiveTensors() as watch:
            sampler.sample(texts, range(prompts), 2, 1.0)
        return watch.peak

    assert peak(800) <= 4 * peak(200)


UNDER_A_CAP = """
import pathlib, random, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
import torch, decode
from harness import loading, tiny
from support import cli

config = cli.load_config(["tiny", "tiny.warmup_steps=0", "rollout.static=" + sys.argv[1]])
tiny.create(config, pathlib.Path(sys.argv[2]))
source = loading.Source(sys.argv[2])
policy = loading.load_policy(source, torch.device("cpu"), torch.float32)
policy.use("sdpa")
budget = config.optim.micro_batch_tokens
sampler = decode.SharedSampler(policy, loading.load_tokenizer(source), config.rollout, budget)
prompts = [random.choices(range(policy.vocab_size), k=2000) for _ in range(256)]
print(len(sampler.sample(prompts, range(256), 1, 1.0)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits")
@pytest.mark.parametrize("static", ["on", "off"])
def test_256_prompts_of_2000_tokens_fit_in_4_gb(static, tmp_path):
    result = python("-c", UNDER_A_CAP, static, tmp_path)
    assert result.stdout.split()[-1:] == ["256"], result.stderr
