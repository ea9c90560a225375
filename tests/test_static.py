"""Fixed-shape decoding, its capture, and prefill under a budget."""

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
    large_bias_lm,
    python,
    random_ids,
    random_lm,
    run_training,
    shared_policy,
    stock_logprobs,
)
from stand_ins import Graph, Transfers, torch_flash, use_cuda_graphs

import decode
import distributed
import lora
from config import LoraConfig, RolloutConfig, UserError
from decode import STOP_CHECK, SharedSampler
from harness import fast_paths
from model import Policy
from rollout import HFSampler, UncachedSampler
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
def test_on_gives_the_replies_of_off_eagerly_and_from_graphs(family, monkeypatch):
    policy = shared_policy(family, eos_token_id=STOP_IDS)
    expected = replies_of(sampler_for(policy, "off"))
    assert len({len(reply.ids) for reply in expected}) > 5
    assert_same_replies(replies_of(sampler_for(policy)), expected)
    graphs = use_cuda_graphs(monkeypatch)
    assert_same_replies(replies_of(sampler_for(policy, "auto")), expected)
    assert sum(graph.replays for graph in graphs) > 30


@pytest.mark.parametrize("max_tokens", [1, 2, STOP_CHECK + 1, 40])
@pytest.mark.parametrize("max_batch", [1, 3, 256])
def test_any_number_of_slots_and_tokens(max_batch, max_tokens):
    # With no position to spare, a row that ran past its limit would fail.
    policy = shared_policy("gpt2", eos_token_id=STOP_IDS, n_positions=17 + max_tokens)
    expected = replies_of(sampler_for(policy, "off", max_tokens=max_tokens), samples=4)
    sampler = sampler_for(policy, max_batch=max_batch, max_tokens=max_tokens)
    assert_same_replies(replies_of(sampler, samples=4), expected)
    assert sampler.sample([], [], 2, 1.0) == []


@pytest.mark.parametrize(("temperature", "limits"), [(0.0, {}), (0.7, {"top_k": 9, "top_p": 0.8})])
def test_graphs_follow_each_calls_settings_and_the_newest_adapters(
    temperature, limits, monkeypatch
):
    policy = shared_policy("qwen2", eos_token_id=STOP_IDS)
    lora.add_adapters(policy, LoraConfig(rank=4), seed=0)
    use_cuda_graphs(monkeypatch)
    on, off = sampler_for(policy), sampler_for(policy, "off")
    before = replies_of(on)
    for parameter in policy.trainable():
        parameter.data += 0.1 * torch.randn_like(parameter)
    assert replies_of(on) != before
    found, expected = (replies_of(s, temperature, **limits) for s in (on, off))
    assert_same_replies(found, expected)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma3_text", "gpt2"])
def test_the_flash_operator_is_given_the_right_slots_lengths_and_windows(family, monkeypatch):
    policy = shared_policy(family, eos_token_id=STOP_IDS)
    expected = replies_of(sampler_for(policy, "off"), samples=3)
    policy.use("varlen")
    monkeypatch.delattr("torch.nn.functional.scaled_dot_product_attention")
    sampler = sampler_for(policy, max_batch=10)
    sampler.budget = 7
    with torch_flash():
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
        _, passes = passes_of(sampler, samples=12)
        assert [width for _, width in passes if width > 1] == [11, 3, 3, 17]
        counts[static] = len(passes)
        if static == "on":  # full until none waits, then a power of two; one prompt has one token
            rows = [rows for rows, width in passes if width == 1 and rows > 1]
            assert [size for size, _ in itertools.groupby(rows)] == [12, 8]
    assert counts["on"] < 0.7 * counts["off"]


@pytest.mark.parametrize(
    ("family", "dtype", "kernel"),
    [(family, torch.bfloat16, "sdpa") for family in SERVED]
    + [("qwen2", torch.float32, "sdpa"), ("qwen2", torch.bfloat16, "varlen")],
)
def test_steps_repeat_their_operations_and_buffers_and_read_nothing_back(
    family, dtype, kernel, monkeypatch
):
    policy, events, steps = shared_policy(family), [], []
    policy.dtype = dtype
    policy.use(kernel)
    sampler = sampler_for(policy, max_batch=8, max_tokens=2 * STOP_CHECK + 1, stop=[])
    sampler.stop_ids, next_tokens = set(), SharedSampler.next_tokens

    def recorded(*args):
        events.append("step")
        with Graph() as graph:
            result = next_tokens(*args)
        steps.append(graph.described())
        return result

    monkeypatch.setattr(SharedSampler, "next_tokens", recorded)
    with torch_flash(), Transfers(events.append):
        replies_of(sampler, samples=3)  # 15 replies: the slots are refilled once
    assert len(steps[0]) > 100
    assert all(step == steps[0] for step in steps)
    assert torch.ops.aten._local_scalar_dense.default not in {func for func, _ in steps[0]}
    stretches = [len(list(run)) for event, run in itertools.groupby(events) if event == "step"]
    assert stretches == [STOP_CHECK] * 4


def choose(policy, static="auto"):
    fast_paths.choose_attention(policy, "auto")
    return fast_paths.choose_sampler(
        policy, TOKENIZER, RolloutConfig(backend="shared", static=static), None, "off"
    )


def test_auto_is_on_only_where_graphs_can_be_captured(monkeypatch):
    assert not choose(Policy(random_lm()))[0].is_static()
    graphs = use_cuda_graphs(monkeypatch)
    sampler, choice = choose(Policy(large_bias_lm(20, 100), torch.bfloat16))
    assert sampler.is_static() and "as CUDA graphs" in choice
    assert [graph.replays > 0 for graph in graphs] == [True]  # in the run's precision alone


def wait_for_the_device(policy, monkeypatch):
    policy.layers()[0].register_forward_pre_hook(lambda _, args: args[0].sum().item() and None)
    return "waits for the device"


def refuse_the_capture(policy, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: operation not permitted\nwith more lines")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    return "CUDA error: operation not permitted"


@pytest.mark.parametrize("spoil", [wait_for_the_device, refuse_the_capture])
def test_a_failed_capture_falls_back_and_says_why(spoil, monkeypatch, capsys):
    policy = shared_policy(eos_token_id=STOP_IDS)
    expected = replies_of(sampler_for(policy, "off"))
    graphs = use_cuda_graphs(monkeypatch)
    reason = spoil(policy, monkeypatch)
    assert_same_replies(replies_of(sampler_for(policy, "auto")), expected)  # in mid-run
    (warning,) = capsys.readouterr().out.splitlines()
    assert warning.startswith("warning: decoding without CUDA graphs") and reason in warning
    sampler, choice = choose(policy)
    assert not sampler.is_static() and reason in choice
    sampler, choice = choose(policy, "on")
    assert sampler.is_static() and "without graphs" in choice
    assert not graphs


def test_the_comparison_catches_state_that_a_graph_does_not_repeat(monkeypatch):
    advance, calls = decode.Slots.advance, itertools.count()

    def counted_on_the_host(slots):  # in a graph, it stays as it was when captured
        count = next(calls)
        slots.steps = getattr(slots, "steps", torch.tensor(count)).add_(0)
        return advance(slots) + slots.steps.add_(1) - 1 - count

    monkeypatch.setattr(decode.Slots, "advance", counted_on_the_host)
    assert choose(Policy(random_lm()), "on")[0].is_static()
    use_cuda_graphs(monkeypatch)
    monkeypatch.setattr("stand_ins.Transfers.READS", ())
    sampler, choice = choose(Policy(random_lm()))
    assert not sampler.is_static() and "not static: log-probs differ" in choice
    with pytest.raises(UserError, match=r"rollout\.static=on cannot be used: log-probs differ"):
        choose(Policy(random_lm()), "on")


def test_on_needs_the_shared_sampler():
    with pytest.raises(UserError, match=r"rollout\.static=on .* rollout\.backend is hf"):
        cli.load_config(["rollout.static=on", "rollout.backend=hf"])
    with pytest.raises(UserError, match=r"rollout\.static=on .* shared-prompt attention"):
        choose(Policy(random_lm("lfm2")), "on")


@pytest.mark.parametrize("args", [[], ["lora.rank=2", "algo/ppo"], ["parallel.shard=full"]])
def test_a_static_run_is_the_same_run(args, job, tmp_path):
    static = run_training(*job, *args, "rollout.static=on", "rollout.max_batch=20")
    assert_same_run(static, run_training(*job, *args, f"out={tmp_path / 'off'}"))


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
@pytest.mark.parametrize("family", ["gpt2", "mistral", *sorted(set(NOT_SERVED) - {"mamba"})])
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
