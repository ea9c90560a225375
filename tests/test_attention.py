import sys
import types

import pytest
import torch
from helpers import (
    CPU,
    SERVED,
    assert_close_in_norm,
    flat_gradient,
    random_lm,
    shared_policy,
    stock_logprobs,
    uneven_pairs,
)

from attention import Packed


def assert_equals_stock(policy, lm):
    pairs = uneven_pairs()
    expected = stock_logprobs(lm, pairs, temperature=0.7)
    found, _ = policy(pairs, temperature=0.7)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    weights = torch.linspace(-1, 2, len(found))
    assert_close_in_norm(
        flat_gradient(found @ weights, policy), flat_gradient(expected @ weights, lm)
    )


@pytest.mark.parametrize("family", SERVED)
def test_shared_equals_stock_in_logprobs_and_gradients(family):
    assert_equals_stock(shared_policy(family), random_lm(family))


def test_shared_equals_stock_under_activation_checkpointing():
    policy = shared_policy()
    lm = policy.lm  # newer transformers renames the method
    getattr(lm, "activation_checkpointing_enable", lm.gradient_checkpointing_enable)()
    policy.train()
    assert_equals_stock(policy, random_lm())


def test_each_shared_beginning_is_stored_once():
    sequences = [[7, 7, 7, 2, 3], [7, 7, 7, 1, 1], [7, 7, 7, 2, 2, 2], [7, 7, 7, 1, 1], [7, 7]]
    layout = Packed(sequences, CPU, flash=False)
    assert layout.ids.tolist() == [[7, 7, 7, 1, 1, 2, 2, 2, 3]]
    assert layout.positions.tolist() == [[0, 1, 2, 3, 4, 3, 4, 5, 4]]
    assert [layout.ids[0, layout.paths[i]].tolist() for i in range(5)] == sequences


def test_one_long_reply_does_not_pad_the_short_ones():
    sequences = [[1] * 20 + [2 + i] * (500 if i == 30 else 3) for i in range(60)]
    layout = Packed(sequences, CPU, flash=False)
    computed = sum(queries.numel() * keys.shape[1] for queries, keys in layout.plan.blocks)
    assert computed <= 4 * sum(new * len(path) for path, new in layout.segments)


def documented_flash(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale,
    causal,
    window_size,
):
    """What flash_attn_varlen_func's docstring says it computes. The real one needs a GPU."""
    assert causal
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    lengths_q, lengths_k = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max_seqlen_q, max_seqlen_k) == (max(lengths_q), max(lengths_k))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    outputs = []
    for qs, ks, vs in zip(q.split(lengths_q), k.split(lengths_k), v.split(lengths_k), strict=True):
        seen = torch.ones(len(qs), len(ks), dtype=torch.bool).tril(len(ks) - len(qs))
        if window_size[0] >= 0:
            seen = seen.triu(len(ks) - len(qs) - window_size[0])
        scores = torch.einsum("qhd,khd->hqk", qs, ks) * softmax_scale
        weights = scores.masked_fill(~seen, -torch.inf).softmax(dim=-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, vs))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_flash_call_is_right_under_its_documented_semantics(family, monkeypatch):
    module = types.SimpleNamespace(flash_attn_varlen_func=documented_flash)
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.delattr("attention.SdpaPlan")
    policy = shared_policy(family)
    policy.use("flash")
    assert_equals_stock(policy, random_lm(family))
