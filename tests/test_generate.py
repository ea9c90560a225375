"""The `hf` sampler prefills a prompt once for its group, in any family with a cache to copy."""

import pytest
import torch
from helpers import NOT_SERVED, OTHERS, TOKENIZER, random_ids, random_lm, stock_logprobs
from transformers import Cache

from config import RolloutConfig
from harness import fast_paths
from hf_sampler import HFSampler, UnforkedSampler
from model import Policy

PROMPTS = [random_ids(0, 11), random_ids(1, 4), random_ids(2, 1)]
FORKED = sorted({"gpt2", "qwen3_5_text", "lfm2", "gemma4_text", *NOT_SERVED, *OTHERS} - {"minimax"})


def chosen(lm, budget=None, **settings):
    config = RolloutConfig(**{"backend": "hf", "max_tokens": 3, "stop": []} | settings)
    return fast_paths.choose_sampler(Policy(lm), TOKENIZER, config, budget, "off")


def passes_of(sampler, prompts, **options):
    """The shape of each, while it writes three replies to each prompt, which must be as stock's."""
    lm, passes = sampler.policy.lm, []
    embeddings = lm.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, ids: passes.append(tuple(ids[0].shape))):
        groups = sampler.sample(prompts, range(len(prompts)), 3, 1.0, **options)
    for prompt, group in zip(prompts, groups, strict=True):
        for reply in group:
            with torch.no_grad():
                stock = stock_logprobs(lm, [(prompt, reply.ids)])[reply.is_sampled]
            assert reply.logprobs == pytest.approx(stock.tolist(), abs=5e-5)
    return passes


@pytest.mark.parametrize("family", FORKED)
def test_a_prompt_is_fed_once_for_its_replies(family):
    sampler, choice = chosen(random_lm(family), budget=1)
    assert type(sampler) is HFSampler
    pieces = [(3, 11)] if "in pieces" in choice else [(3, 2)] * 5 + [(3, 1)]
    assert passes_of(sampler, PROMPTS) == [*pieces, (9, 1), (9, 1)]


@pytest.mark.parametrize("family", ["gpt2", "mamba2", "falcon_h1"])
def test_groups_that_are_split_or_of_one_token(family):
    sampler = HFSampler(Policy(random_lm(family)), TOKENIZER, RolloutConfig(max_tokens=2), None)
    assert passes_of(sampler, [[5], [6]]) == [(2, 1), (6, 1)]
    sampler.config.max_batch = 2
    assert passes_of(sampler, PROMPTS[:1]) == [(1, 11), (2, 1), (1, 11), (1, 1)]


@pytest.mark.parametrize("family", ["mamba", "granitemoehybrid", "gemma3n_text"])
def test_a_later_turn_reads_each_replys_own_text(family):
    def respond(requests, seconds):
        for reply in (request.reply for request in requests):
            if reply.stopped and len(reply.ids) < 4:
                reply.observe(random_ids(0, reply.ids[-1] % 3))
            else:
                reply.is_over = True

    lm = random_lm(family, eos_token_id=list(range(2, 60)))
    passes = passes_of(chosen(lm, max_tokens=7, env="guess")[0], PROMPTS, respond=respond)
    first, *later = [(rows, width) for rows, width in passes if width > 1]
    assert first == (3, 11) and max(later)[0] > 3


def test_a_cache_that_cannot_be_copied_still_serves():
    sampler, choice = chosen(random_lm("minimax"))
    assert type(sampler) is UnforkedSampler and "each reply prefills its prompt" in choice
    assert passes_of(sampler, PROMPTS) == [(9, 11), (9, 1), (9, 1)]


def test_the_comparison_catches_replies_that_get_another_prompts_cache(monkeypatch):
    reorder = Cache.reorder_cache
    monkeypatch.setattr(Cache, "reorder_cache", lambda self, rows: reorder(self, rows.flip(0)))
    assert type(chosen(random_lm("mamba2"))[0]) is UnforkedSampler


def test_the_comparison_catches_a_state_that_is_lost_between_pieces():
    shape = {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1}
    assert "cannot prefill in pieces" in chosen(random_lm("zamba", **shape))[1]
