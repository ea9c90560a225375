"""Replies of several turns in the samplers. test_environment.py has what answers them."""

import random

import pytest
import torch
from helpers import (
    SERVED,
    TOKENIZER,
    VOCAB,
    counted,
    random_ids,
    random_lm,
    shared_policy,
    stock_logprobs,
)
from simulated_gpu import flash

import decode
from config import RolloutConfig
from decode import SharedSampler
from harness import fast_paths
from hf_sampler import HFSampler, UncachedSampler
from model import Policy
from rollout import Sampling, make_requests

PROMPTS = [random_ids(0, 3) + random_ids(1, 8), random_ids(0, 3), random_ids(2, 1)]
STOP_IDS = list(range(2, 22))


def make(policy, kind=SharedSampler, budget=None, **changes):
    settings = {"max_tokens": 30, "stop": ["0 4"], "env": "guess"} | changes
    return kind(policy, TOKENIZER, RolloutConfig(**settings), budget)


def respond(requests, seconds):
    """Observations of 0 to 4 ids, or none, by the reply so far alone."""
    for reply in (request.reply for request in requests):
        told = random_ids(sum(reply.ids), sum(reply.ids) % 5)
        if reply.stopped and sum(reply.ids) % 7 and len(reply.ids) + len(told) < 30:
            reply.observe(told)
        else:
            reply.is_over = True


def played(sampler, respond=respond):
    groups = make_requests(PROMPTS, [1, 2, 3], 5, sampler.config.max_tokens)
    with torch.no_grad():
        sampler.write(groups, Sampling(0.9), respond)
    return [request for group in groups for request in group]


def assert_as_stock(requests, lm, tolerance=5e-5):
    assert sum(False in (request.reply.mask or ()) for request in requests) > 8
    assert {request.reply.stopped for request in requests} == {True, False}
    for request in requests:
        stock = stock_logprobs(lm, [(request.prompt, request.reply.ids)], 0.9)
        expected = stock[request.reply.mask or slice(None)].tolist()
        assert request.reply.logprobs == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("static", ["on", "off"])
@pytest.mark.parametrize("family", SERVED)  # some have windows
def test_kept_keys_and_values_give_stock_logprobs(family, static, monkeypatch):
    monkeypatch.setattr(decode, "NARROWEST", 4)
    # Answers of over two tokens get passes of their own.
    sampler = make(shared_policy(family, eos_token_id=STOP_IDS), budget=2, static=static)
    assert_as_stock(played(sampler, late(0)), random_lm(family))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (SharedSampler, {"max_batch": 1}),
        (SharedSampler, {"max_batch": 7, "budget": 3}),
        (SharedSampler, {"max_batch": 7, "budget": 3, "static": "on"}),
        (HFSampler, {"max_batch": 7}),
        (UncachedSampler, {}),
    ],
)
def test_neither_the_sampler_nor_the_batch_changes_a_reply(kind, settings):
    # GPT-2 has no position past the longest prompt and reply, not even for a row that has ended.
    policy = shared_policy("gpt2", eos_token_id=STOP_IDS, n_positions=41)
    expected, found = played(make(policy)), played(make(policy, kind, **settings))
    assert [(r.reply.ids, r.reply.mask) for r in found] == [
        (r.reply.ids, r.reply.mask) for r in expected
    ]
    assert_as_stock(found, random_lm("gpt2", n_positions=41))


def test_turns_through_flash_kernels():
    policy = shared_policy("qwen2", eos_token_id=STOP_IDS)
    policy.use("varlen")
    with flash.on_cpu():
        requests = played(make(policy, static="on", budget=9))
    assert_as_stock(requests, random_lm("qwen2"))


@pytest.mark.gpu
def test_turns_replay_the_graphs_of_the_first():
    policy = Policy(random_lm("qwen2", eos_token_id=STOP_IDS).cuda())
    policy.use("sdpa")
    with counted(torch.cuda, "graph") as captures, counted(torch.cuda.CUDAGraph, "replay") as runs:
        requests = played(make(policy, budget=9))
    assert_as_stock(requests, random_lm("qwen2"))
    assert len(captures) == 2 < len(runs)  # for 15 rows and for 8


@pytest.mark.parametrize("turns", [3, 30])
def test_each_token_takes_one_pass_however_many_turns_came_before(turns):
    def respond(requests, seconds):
        for reply in (request.reply for request in requests):
            if reply.length < turns:
                reply.observe([30, 31])
            else:
                reply.is_over = True

    policy, counts = shared_policy(eos_token_id=list(range(VOCAB))), []
    embeddings = policy.lm.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    make(policy, max_tokens=100).sample(PROMPTS, [1, 2, 3], 2, 1.0, respond=respond)
    # One token shows what a layer keeps. The second prompt is the first one's beginning.
    assert counts == [1, 11 + 1] + [6] * 3 * (turns - 1)


def test_a_long_answer_takes_one_pass_of_one_row():
    def respond(requests, seconds):
        for request in requests:
            if request.place == (0, 0) and request.reply.length < 4:
                request.reply.observe(random_ids(0, 100))
            else:
                request.reply.is_over = True

    sampler = make(shared_policy(eos_token_id=list(range(VOCAB))), max_tokens=500)
    sampler.sample(PROMPTS, [1, 2, 3], 50, 1.0, respond=respond)
    assert sampler.work == {"passes": 1 + 3, "rows": 150 + 3}


def late(seed):
    """`respond`, which gives each answer only when it has been asked a random number of times."""
    rng = random.Random(seed)
    return lambda requests, _: respond([r for r in requests if rng.random() < 0.2], 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"static": "on"}, {"max_batch": 7, "budget": 3}])
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "qwen3_5_text"])
def test_no_bit_of_a_reply_depends_on_when_answers_come(family, settings, dtype, monkeypatch):
    monkeypatch.setattr(decode, "NARROWEST", 4)
    policy = shared_policy(family, eos_token_id=STOP_IDS)
    policy.dtype = dtype
    samplers = [make(policy, **settings) for _ in range(3)]
    at_once, *others = map(played, samplers, [respond, late(0), late(1)])
    for requests in others:
        assert [r.reply for r in requests] == [r.reply for r in at_once]
    assert samplers[1].work["passes"] > samplers[0].work["passes"]


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize("max_batch", [7, 16])
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_no_bit_depends_on_the_clock_on_several_threads(family, max_batch, threads, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(threads)
    # So wide that threads share an activation. The end of a share rounds unlike the rest of it.
    policy = shared_policy(family, eos_token_id=STOP_IDS, intermediate_size=8960)
    found = [played(make(policy, max_batch=max_batch), r) for r in (respond, late(0))]
    assert [r.reply for r in found[0]] == [r.reply for r in found[1]]


@pytest.mark.parametrize("kind", [SharedSampler, HFSampler, UncachedSampler])
def test_replies_go_on_while_one_waits_for_its_answer(kind):
    def first_is_last(requests, seconds):
        seen.update(requests)
        others = [request for request in requests if request.place != (0, 0)]
        is_alone = len(seen) == 15 and sum(not r.reply.is_over for r in seen) == 1
        respond(requests if is_alone else others, seconds)

    seen, sampler = set(), make(shared_policy(eos_token_id=STOP_IDS), kind)
    found, expected = played(sampler, first_is_last), played(sampler)
    assert [r.reply.ids for r in found] == [r.reply.ids for r in expected]
    assert found[0].reply.mask, "the one that waited had more turns"


def test_without_graphs_the_cache_grows_with_the_replies(monkeypatch):
    advance, widths = decode.Ragged.advance, set()
    monkeypatch.setattr(decode.Ragged, "advance", lambda r: widths.add(r.capacity) or advance(r))
    played(make(shared_policy(eos_token_id=STOP_IDS), max_tokens=10_000))
    assert max(widths) <= 128


def test_the_start_up_comparison_covers_later_turns(monkeypatch):
    def choice(**settings):
        config = RolloutConfig(**settings)
        return fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")[1]

    policy = shared_policy()
    assert choice(env="guess").startswith("shared")
    read = decode.Slots.read
    monkeypatch.setattr(decode.Slots, "read", lambda slots, row, *rest: read(slots, 0, *rest))
    assert choice().startswith("shared")
    assert choice(env="guess").startswith("hf (not shared: log-probs differ")


def test_a_stop_string_lies_within_one_turn():
    ((request,),) = make_requests([[5]], [0], 1, 30)
    sampler, reply = make(shared_policy()), request.reply
    zero, four = TOKENIZER.encode("0 4")
    assert [sampler.extend(request, token, 0.0) for token in (zero, four)] == [True, False]
    for told in [], [zero]:
        reply.observe(told)
        assert sampler.extend(request, four, 0.0)
    assert sampler.text(reply) == "4"
    assert (reply.length, reply.sampled_ids) == (4, [zero, four, four, four])


def test_an_environment_does_not_run_under_the_policys_autocast():
    policy, seen = shared_policy(), set()
    policy.dtype = torch.bfloat16

    def respond(requests, seconds):
        seen.add((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
        for request in requests:
            request.reply.is_over = True

    make(policy).sample(PROMPTS, [1, 2, 3], 2, 1.0, respond=respond)
    assert seen == {torch.float32}


def test_bf16_turns_agree_with_the_trainer():
    policy = shared_policy(eos_token_id=STOP_IDS)
    policy.dtype = torch.bfloat16
    for request in played(make(policy)):
        trained = policy([(request.prompt, request.reply.ids)], 0.9)[0]
        gaps = trained[request.reply.mask or slice(None)] - torch.tensor(request.reply.logprobs)
        assert gaps.abs().mean() < 0.05
