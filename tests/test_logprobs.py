import pytest
import torch
from helpers import (
    VOCAB,
    LiveTensors,
    assert_close_in_norm,
    flat_gradient,
    random_lm,
    shared_policy,
    stock_distributions,
    stock_logprobs,
    uneven_pairs,
)

from logprobs import LOGITS_PER_SLICE

PAIRS = uneven_pairs()
TOKENS = sum(len(reply) for _, reply in PAIRS)


def with_bias(lm):
    torch.manual_seed(1)
    lm.lm_head.bias = torch.nn.Parameter(torch.randn(VOCAB))
    return lm


@pytest.mark.parametrize("columns", [1, 7, VOCAB])
@pytest.mark.parametrize(("family", "weight"), [("llama", 0), ("llama", 3), ("gemma3_text", 3)])
def test_slices_give_the_logprobs_entropy_and_gradient_of_full_logits(
    family, weight, columns, monkeypatch
):
    monkeypatch.setitem(LOGITS_PER_SLICE, "cpu", columns * TOKENS)
    policy, lm = shared_policy(family), with_bias(random_lm(family))
    with_bias(policy.lm)
    logprobs, entropy = policy(PAIRS, temperature=0.6, with_entropy=weight > 0)
    full = torch.cat([stock_distributions(lm, *pair, temperature=0.6) for pair in PAIRS])
    expected_entropy = (weight > 0) * torch.distributions.Categorical(logits=full).entropy()
    expected = stock_logprobs(lm, PAIRS, temperature=0.6)
    torch.testing.assert_close((logprobs, entropy), (expected, expected_entropy), atol=2e-5, rtol=0)
    signs = torch.linspace(-1, 2, TOKENS)
    assert_close_in_norm(
        flat_gradient(signs @ (logprobs + weight * entropy), policy),
        flat_gradient(signs @ (expected + weight * expected_entropy), lm),
    )


def test_slices_add_to_a_gradient_that_is_there(monkeypatch):
    policy = shared_policy("gpt2")  # its embeddings are its output layer
    once = flat_gradient(policy(PAIRS)[0].sum(), policy)
    monkeypatch.setitem(LOGITS_PER_SLICE, "cpu", 30 * TOKENS)
    for _ in range(3):
        policy(PAIRS)[0].sum().backward()
    assert_close_in_norm(torch.cat([p.grad.flatten() for p in policy.parameters()]), 3 * once)


def test_slices_in_bf16_and_under_a_frozen_output_layer(monkeypatch):
    policy = shared_policy()
    policy.dtype = torch.bfloat16
    policy.lm.lm_head.requires_grad_(False)
    whole = flat_gradient(policy(PAIRS)[0].sum(), policy.lm.model)
    monkeypatch.setitem(LOGITS_PER_SLICE, "cpu", 30 * TOKENS)
    assert_close_in_norm(flat_gradient(policy(PAIRS)[0].sum(), policy.lm.model), whole, 2e-2)


@pytest.mark.parametrize("kernel", ["sdpa", None])
def test_the_logits_of_all_tokens_never_exist_at_once(kernel, monkeypatch):
    policy, tokens, vocabulary = shared_policy(vocab_size=40_000), 10 * TOKENS, 40_000
    policy.use(kernel)

    def peak(columns):
        monkeypatch.setitem(LOGITS_PER_SLICE, "cpu", columns * tokens)
        with LiveTensors() as watch:
            logprobs, entropy = policy(PAIRS * 10, temperature=1.0, with_entropy=True)
            (logprobs + entropy).sum().backward()
        return watch.peak / (4 * tokens * vocabulary)

    assert peak(columns=vocabulary) > 1
    assert peak(columns=100) < 1 / 4
