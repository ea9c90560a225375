"""What the loop asks of any sampler."""

import copy

import pytest
import torch
from helpers import EOS, TOKENIZER, VOCAB, random_ids, random_lm, save_lm, stock_logprobs

import distributed
import fast_paths
from config import RolloutConfig
from pretrained import Source, load_policy

PROMPTS = [random_ids(0, 140) + random_ids(1, 9), random_ids(0, 140), random_ids(2, 1)]
STOP_IDS, STOP = [20, 30, 40, 50], "7 1"


@pytest.fixture(
    scope="module", params=["shared", "hf", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def backend(request, tmp_path_factory):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    lm = random_lm(**shape, initializer_range=0.08, vocab_size=VOCAB + 9, eos_token_id=STOP_IDS)
    lm.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    source = Source(save_lm(lm, tmp_path_factory.mktemp("contract")))
    policy = load_policy(source, distributed.choose_device("auto")[0], torch.float32)
    policy.use("sdpa")
    config = RolloutConfig(backend=request.param, max_tokens=12, stop=[STOP])
    sampler, choice = fast_paths.choose_sampler(policy, TOKENIZER, config)
    assert choice.startswith(request.param)
    sampler.load(policy)
    return sampler, policy


def gap(groups, lm, temperature):
    pairs = [(p, reply.ids) for p, group in zip(PROMPTS, groups, strict=True) for reply in group]
    found = torch.tensor([x for group in groups for reply in group for x in reply.logprobs])
    return (found - stock_logprobs(lm, pairs, temperature).cpu()).abs().max()


def test_logprobs_are_the_current_weights_at_the_temperature(backend):
    sampler, policy = backend
    policy.use(None)
    before = copy.deepcopy(policy.lm)
    policy.use("sdpa")
    assert gap(sampler.sample(PROMPTS, [1, 2, 3], 3, 0.7), before, 0.7) < 1e-3
    sampler.sleep()
    for parameter in policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    sampler.load(policy)
    groups = sampler.sample(PROMPTS, [1, 2, 3], 3, 0.7)
    with policy.using(None, torch.float32):
        assert gap(groups, policy.lm, 0.7) < 1e-3 < 0.1 < gap(groups, before, 0.7)


def test_replies_follow_from_their_seeds_and_differ_between_them(backend):
    sampler, _ = backend
    first, again = (sampler.sample(PROMPTS[:1] * 2, [7, 8], 6, 1.0) for _ in range(2))
    ids = [tuple(reply.ids) for group in first for reply in group]
    assert ids == [tuple(reply.ids) for group in again for reply in group]
    assert len(set(ids)) >= 11
    assert sampler.sample([], [], 2, 1.0) == []


def test_temperature_zero_and_top_k_one_are_greedy(backend, monkeypatch):
    sampler, _ = backend
    ((greedy,),) = sampler.sample(PROMPTS[:1], [0], 1, 0.0)
    monkeypatch.setattr(sampler, "top_k", 1)
    assert [reply.ids for reply in sampler.sample(PROMPTS[:1], [1], 2, 1.0)[0]] == [greedy.ids] * 2


def test_a_reply_ends_at_its_first_stop_id_or_string_or_at_the_limit(backend):
    sampler, _ = backend
    replies, endings = sampler.sample(PROMPTS[2:], [0], 150, 2.0)[0], set()
    for reply in replies:
        assert not {EOS, *STOP_IDS} & set(reply.ids[:-1])
        assert STOP not in sampler.spell(reply.ids[:-1])
        by_id, by_text = reply.ids[-1] in (EOS, *STOP_IDS), STOP in sampler.text(reply)
        assert reply.stopped == (by_id or by_text)
        assert reply.stopped or len(reply.ids) == 12
        endings.add(reply.ids[-1] if by_id else by_text)
    assert endings >= {*STOP_IDS, True, False}
    assert any(token >= VOCAB for reply in replies for token in reply.ids)
