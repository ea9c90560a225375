import re
import sys
from contextlib import nullcontext

import pytest
import torch
from helpers import (
    CPU,
    SERVED,
    assert_close_in_norm,
    flat_gradient,
    large_bias_lm,
    random_lm,
    shared_policy,
    stock_logprobs,
    uneven_pairs,
)
from simulated_gpu import flash

import attention
from config import UserError
from harness.fast_paths import choose_attention
from model import Policy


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
    layout = attention.pack(sequences, CPU, "sdpa")
    assert layout.ids.tolist() == [[7, 7, 7, 1, 1, 2, 2, 2, 3]]
    assert layout.positions.tolist() == [[0, 1, 2, 3, 4, 3, 4, 5, 4]]
    assert [layout.ids[0, layout.paths[i]].tolist() for i in range(5)] == sequences


def test_one_long_reply_does_not_pad_the_short_ones():
    sequences = [[1] * 20 + [2 + i] * (500 if i == 30 else 3) for i in range(60)]
    layout = attention.pack(sequences, CPU, "sdpa")
    computed = sum(
        queries.numel() * keys.shape[1]
        for queries, keys in layout.planned(attention.SdpaPlan).blocks
    )
    assert computed <= 4 * sum(new * len(path) for path, new in layout.segments)


@pytest.mark.parametrize("kernel", ["flash", "varlen"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mistral", "gpt2"])
def test_a_flash_call_is_right_under_its_documented_meaning(family, kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", flash if kernel == "flash" else None)
    monkeypatch.delitem(attention.PLANS, "sdpa")
    policy = shared_policy(family)
    policy.use(kernel)
    with flash.on_cpu():
        assert_equals_stock(policy, random_lm(family))


def test_the_varlen_attn_of_torch_2_11_gets_no_argument_that_it_lacks(monkeypatch):
    def older(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
        sizes = cu_seq_q, cu_seq_k, max_q, max_k
        return flash.flash_attn_varlen_func(query, key, value, *sizes, 0, scale, False, window_size)

    monkeypatch.setattr(attention.varlen, "varlen_attn", older)
    policy = shared_policy("qwen2")
    policy.use("varlen")
    assert_equals_stock(policy, random_lm("qwen2"))


@pytest.mark.parametrize(
    ("package", "has_kernel", "chosen", "reason"),
    [
        (flash, True, "flash", "^flash, "),
        (None, True, "varlen", "^torch's flash, .*not flash: flash-attn does not import"),
        (sys, True, "varlen", "not flash: ImportError"),  # it imports, but does not work
        (None, False, "sdpa", "not flash: .*not torch's flash: NotImplementedError"),
    ],
)
def test_auto_tries_flash_attn_then_torch_then_sdpa(
    package, has_kernel, chosen, reason, monkeypatch
):
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    monkeypatch.setattr(attention, "check_varlen_can_run", lambda device, dtype: None)
    policy = Policy(large_bias_lm(20, 100), torch.bfloat16)
    with flash.on_cpu() if has_kernel else nullcontext():
        assert re.search(reason, choose_attention(policy, "auto"))
        assert policy.kernel == chosen
        with nullcontext() if has_kernel else pytest.raises(UserError, match=reason):
            assert choose_attention(policy, "flash") and policy.kernel == chosen


@pytest.mark.parametrize("keys", [5, 14, 16])
def test_a_gpus_mask_is_laid_out_so_that_sdpa_need_not_copy_it(keys):
    mask = attention.aligned(torch.empty(3, 1, 2, keys, device="meta"), torch.bfloat16)
    assert (mask.shape, mask.dtype) == ((3, 1, 2, keys), torch.bfloat16)
    assert [stride % 8 for stride in mask.stride()] == [0, 0, 0, 1]


def test_a_row_that_is_filled_up_to_a_multiple_gives_the_same_results():
    policy, pairs, lengths = shared_policy(), uneven_pairs(), []
    policy.layers()[0].register_forward_hook(lambda _, x, __: lengths.append(x[0].shape[1]))
    plain = policy(pairs)[0]
    policy.row_multiple = 64
    filled = policy(pairs)[0]
    assert lengths[0] % 64 and lengths[1] == lengths[0] + -lengths[0] % 64
    torch.testing.assert_close(filled, plain)
    assert_close_in_norm(flat_gradient(filled.sum(), policy), flat_gradient(plain.sum(), policy))
