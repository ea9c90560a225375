import pytest
import torch
from helpers import (
    SERVED,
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

from support import logprobs
from support.logprobs import LOGITS_PER_SLICE

PAIRS = uneven_pairs()
TOKENS = sum(len(reply) for _, reply in PAIRS)


@pytest.fixture(autouse=True)
def slices_of_any_width(monkeypatch):
    monkeypatch.setitem(logprobs.COLUMNS, "cpu", 1)


def with_bias(lm):
    torch.manual_seed(1)
    lm.lm_head.bias = torch.nn.Parameter(torch.randn(VOCAB))
    return lm


@pytest.mark.parametrize("columns", [1, 7, 70, VOCAB])
@pytest.mark.parametrize(("family", "weight"), [("llama", 0), ("llama", 3), ("gemma3_text", 3)])
def test_slices_give_the_logprobs_entropy_and_gradient_of_full_logits(
    family, weight, columns, monkeypatch
):
    monkeypatch.setitem(LOGITS_PER_SLICE, "cpu", columns * TOKENS)
    policy, lm = shared_policy(family), with_bias(random_lm(family))
    with_bias(policy.lm)
    logprobs, entropy = policy(PAIRS, temperature=0.6, with_entropy=weight > 0)
    full = torch.cat([stock_distributions(lm, *pair, temperature=0.6) for pair in PAIRS])
    entropy = torch.zeros_like(logprobs) if entropy is None else entropy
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


@pytest.mark.parametrize(
    ("tokens", "widths"),
    [(800, [16384, 3616]), (4096, [8192, 8192, 3616]), (16384, [8192, 8192, 3616])],
)
def test_a_gpus_slices_are_aligned_and_stop_narrowing_as_tokens_grow(tokens, widths):
    states, weight = (torch.empty(rows, 8, device="meta") for rows in (tokens, 20_000))
    found = []

    def logits(states, rows):
        found.append(len(rows))
        return states @ rows.T

    logprobs.from_states(logits, states[:, 0].long(), False, states, weight)
    assert found == widths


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", SERVED)
def test_dropping_products_saves_memory_and_changes_no_bit(family, dtype, monkeypatch):
    policy, gradients, peaks = shared_policy(family), [], []
    policy.dtype = dtype
    for narrowest in (10**9, 0):
        monkeypatch.setattr(logprobs, "NARROWEST", narrowest)
        with LiveTensors() as watch:
            states = policy.reply_states(uneven_pairs())
        peaks.append(watch.peak)
        gradients.append(flat_gradient(states[:, :5].sum(), policy))
    assert torch.equal(*gradients)
    assert family != "llama" or peaks[1] < 0.9 * peaks[0]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_autograd_grad_returns_the_whole_gradient_and_leaves_dot_grad_alone(family, monkeypatch):
    policy = shared_policy(family)
    expected = flat_gradient(policy(PAIRS)[0].sum(), policy)
    monkeypatch.setitem(LOGITS_PER_SLICE, "cpu", 30 * TOKENS)
    for parameter in policy.parameters():
        parameter.grad = torch.zeros_like(parameter)
    assert_close_in_norm(flat_gradient(policy(PAIRS)[0].sum(), policy), expected)
    policy(PAIRS)[0].sum().backward(inputs=[next(policy.layers()[0].parameters())])
    assert not policy.lm.get_output_embeddings().weight.grad.any()


def test_a_second_derivative_through_slices_is_refused(monkeypatch):
    monkeypatch.setitem(LOGITS_PER_SLICE, "cpu", 8)
    states, weight = (torch.randn(rows, 3, requires_grad=True) for rows in (4, 9))
    linear, targets = torch.nn.functional.linear, torch.arange(4)
    chosen, _ = logprobs.from_states(linear, targets, False, states, weight)
    (gradient,) = torch.autograd.grad(chosen.exp().sum(), states, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
