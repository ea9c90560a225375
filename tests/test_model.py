import pytest
import torch
from helpers import (
    NOT_SERVED,
    VOCAB,
    assert_close_in_norm,
    flat_gradient,
    random_lm,
    shared_policy,
    stock_distributions,
    stock_logprobs,
    uneven_pairs,
)
from torch.utils._python_dispatch import TorchDispatchMode

import model
from model import Policy

PAIRS = uneven_pairs()


@pytest.mark.parametrize("family", ["gpt2", *NOT_SERVED])  # GPT-2 would show shifted positions
def test_a_padded_row_equals_the_row_alone(family):
    lm = random_lm(family)
    found, _ = Policy(lm)(PAIRS, temperature=1.3)
    expected = stock_logprobs(lm, PAIRS, temperature=1.3)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    assert_close_in_norm(flat_gradient(found.sum(), lm), flat_gradient(expected.sum(), lm))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_chunks_give_the_logprobs_entropy_and_gradient_of_full_logits(family, monkeypatch):
    monkeypatch.setattr(model, "LOGITS_PER_CHUNK", 7 * VOCAB)
    policy, lm = shared_policy(family), random_lm(family)
    logprobs, entropy = policy(PAIRS, temperature=0.6, with_entropy=True)
    full = torch.cat([stock_distributions(lm, *pair, temperature=0.6) for pair in PAIRS])
    expected_entropy = torch.distributions.Categorical(logits=full).entropy()
    torch.testing.assert_close(entropy, expected_entropy, atol=2e-5, rtol=0)
    expected = stock_logprobs(lm, PAIRS, temperature=0.6) + 3 * expected_entropy
    found = logprobs + 3 * entropy
    assert_close_in_norm(flat_gradient(found.sum(), policy), flat_gradient(expected.sum(), lm))


class LiveLogits(TorchDispatchMode):
    """The most rows of vocabulary-wide tensors that are in memory at any one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCAB,):
            storage = torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
            self.storages[storage.cdata] = storage, result.numel() // VOCAB
            live = [rows for storage, rows in self.storages.values() if not storage.expired()]
            self.peak = max(self.peak, sum(live))
        return result


@pytest.mark.parametrize("kernel", ["sdpa", None])
def test_the_logits_of_all_tokens_never_exist_at_once(kernel, monkeypatch):
    policy, pairs = shared_policy(), PAIRS * 10
    policy.use(kernel)
    tokens = sum(len(reply) for _, reply in pairs)

    def peak_rows(chunk):
        monkeypatch.setattr(model, "LOGITS_PER_CHUNK", chunk * VOCAB)
        with LiveLogits() as watch:
            logprobs, entropy = policy(pairs, temperature=1.0, with_entropy=True)
            (logprobs + entropy).sum().backward()
        return watch.peak

    assert peak_rows(chunk=tokens) > tokens
    assert peak_rows(chunk=20) < tokens / 4


def test_a_head_that_is_not_understood_is_left_to_the_model():
    lm = random_lm()

    def forbid_a_token(module, args, output):
        output.logits[..., 1] = -50.0

    lm.register_forward_hook(forbid_a_token)
    policy = Policy(lm)
    assert policy.head is None
    torch.testing.assert_close(policy(PAIRS, 1.0)[0], stock_logprobs(lm, PAIRS))
