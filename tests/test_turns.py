"""Replies of several turns in the samplers. test_environment.py has what answers them."""

import pytest
import torch
from helpers import SERVED, TOKENIZER, counted, random_ids, random_lm, shared_policy, stock_logprobs
from simulated_gpu import flash

import decode
from config import RolloutConfig
from decode import SharedSampler
from harness import fast_paths
from model import Policy
from rollout import HFSampler, Sampling, UncachedSampler, make_requests

PROMPTS = [random_ids(0, 3) + random_ids(1, 8), random_ids(0, 3), random_ids(2, 1)]
STOP_IDS = list(range(2, 22))


def make(policy, kind=SharedSampler, budget=None, **changes):
    settings = {"max_tokens": 30, "stop": ["0 4"], "env": "guess"} | changes
    return kind(policy, TOKENIZER, RolloutConfig(**settings), budget)


def respond(requests):
    """Observations of 0 to 4 ids, or none, by the reply so far alone."""
    for reply in (request.reply for request in requests):
        told = random_ids(sum(reply.ids), sum(reply.ids) % 5)
        if reply.stopped and sum(reply.ids) % 7 and len(reply.ids) + len(told) < 30:
            reply.observe(told)


def played(sampler, samples=5):
    groups = make_requests(PROMPTS, [1, 2, 3], samples, sampler.config.max_tokens)
    with torch.no_grad():
        sampler.converse(groups, Sampling(0.9), respond)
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
def test_kept_keys_and_values_give_stock_logprobs(family, static):
    sampler = make(shared_policy(family, eos_token_id=STOP_IDS), static=static)
    assert_as_stock(played(sampler), random_lm(family))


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


def test_the_shared_sampler_computes_each_token_once():
    policy, counts = shared_policy(eos_token_id=STOP_IDS), []
    embeddings = policy.lm.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    replies = sum(len(request.reply.ids) - 1 for request in played(make(policy)))
    assert sum(counts) == 11 + 1 + replies  # the second prompt is the first one's beginning


def test_the_start_up_comparison_covers_later_turns(monkeypatch):
    def read(self, rows, positions):
        return [[x[rows, :, 0] for x in layer] for layer in self.reply_cache]

    def choice(**settings):
        config = RolloutConfig(**settings)
        return fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")[1]

    policy = shared_policy()
    assert choice(env="guess").startswith("shared")
    monkeypatch.setattr(decode.Decoding, "read", read)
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
    policy, seen = shared_policy(), []
    policy.dtype = torch.bfloat16

    def respond(requests):
        seen.append((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)

    make(policy).sample(PROMPTS, [1, 2, 3], 2, 1.0, respond=respond)
    assert seen == [torch.float32]


def test_bf16_turns_agree_with_the_trainer():
    policy = shared_policy(eos_token_id=STOP_IDS)
    policy.dtype = torch.bfloat16
    for request in played(make(policy)):
        trained = policy([(request.prompt, request.reply.ids)], 0.9)[0]
        gaps = trained[request.reply.mask or slice(None)] - torch.tensor(request.reply.logprobs)
        assert gaps.abs().mean() < 0.05
