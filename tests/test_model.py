import pytest
import torch
from helpers import (
    NOT_SERVED,
    assert_close_in_norm,
    flat_gradient,
    random_lm,
    stock_logprobs,
    uneven_pairs,
)

from model import Policy

PAIRS = uneven_pairs()


@pytest.mark.parametrize("family", ["gpt2", *NOT_SERVED])  # GPT-2 would show shifted positions
def test_a_padded_row_equals_the_row_alone(family):
    lm = random_lm(family)
    found, _ = Policy(lm)(PAIRS, temperature=1.3)
    expected = stock_logprobs(lm, PAIRS, temperature=1.3)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    assert_close_in_norm(flat_gradient(found.sum(), lm), flat_gradient(expected.sum(), lm))


def test_a_head_that_is_not_understood_is_left_to_the_model():
    lm = random_lm()

    def forbid_a_token(module, args, output):
        output.logits[..., 1] = -50.0

    lm.register_forward_hook(forbid_a_token)
    policy = Policy(lm)
    assert policy.head is None
    torch.testing.assert_close(policy(PAIRS, 1.0)[0], stock_logprobs(lm, PAIRS))
