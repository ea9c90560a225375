import pytest
import torch
from helpers import (
    TOKENIZER,
    assert_close_in_norm,
    counted,
    flat_gradient,
    random_ids,
    shared_policy,
    uneven_pairs,
)

import lora
import model
from config import LoraConfig, RolloutConfig
from decode import SharedSampler
from hf_sampler import HFSampler
from support import linear, logprobs

with_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@with_onednn
@pytest.mark.parametrize(("recompute", "intel"), [(False, False), (True, False), (False, True)])
def test_onednn_gives_the_plain_logprobs_and_gradient(recompute, intel, monkeypatch):
    monkeypatch.setattr(linear, "is_intel", lambda: intel)
    policy, calls, packed = shared_policy("qwen2"), [], linear.packed_linear
    expected = policy(uneven_pairs())[0]
    gradient = flat_gradient(expected.sum(), policy)
    monkeypatch.setattr(linear, "SMALLEST_PACKED", 0)
    monkeypatch.setattr(logprobs, "NARROWEST", 0)
    monkeypatch.setitem(logprobs.LOGITS_PER_SLICE, "cpu", 3000)
    monkeypatch.setitem(logprobs.COLUMNS, "cpu", 1)
    linear.use_onednn(policy)
    if recompute:
        model.recompute(policy.layers())
    SharedSampler(policy, TOKENIZER, RolloutConfig(max_tokens=2), None).sample([[5]], [0], 2, 1.0)
    monkeypatch.setattr(linear, "packed_linear", lambda *args: calls.append(1) or packed(*args))
    found = policy(uneven_pairs())[0]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    assert_close_in_norm(flat_gradient(found.sum(), policy), gradient)
    if intel:
        assert not calls
    else:
        assert len(calls) > 3 * 14  # each of the layers' matrices, forward and twice in backward


@pytest.mark.parametrize("learns", [True, False])
def test_fp32_linear_has_autocasts_gradient_and_an_unrounded_result(learns):
    x, weight, bias = (torch.randn(shape) for shape in [(2, 5, 16), (9, 16), (9,)])
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)[: 3 if learns else 1]]
    with torch.autocast("cpu", torch.bfloat16):
        found, rounded = (
            linear.fp32_linear(x, weight, bias),
            torch.nn.functional.linear(x, weight, bias),
        )
    exact = torch.nn.functional.linear(*(tensor.bfloat16().float() for tensor in (x, weight, bias)))
    torch.testing.assert_close(found, exact)
    outer = torch.randn_like(found).bfloat16()
    gradients = (torch.autograd.grad(y, inputs, outer.to(y)) for y in (found, rounded))
    torch.testing.assert_close(*gradients, atol=0, rtol=0.01)


def test_the_wide_product_fits_torchs_operator():
    x, weight = (torch.empty(rows, 8, dtype=torch.bfloat16, device="meta") for rows in (3, 5))
    found = linear.wide_product(x, weight)
    assert (found.shape, found.dtype) == ((3, 5), torch.float32)


@with_onednn
@pytest.mark.parametrize("kind", [SharedSampler, HFSampler])
def test_packed_weights_give_the_plain_replies_and_are_gone_afterwards(kind, monkeypatch):
    policy = shared_policy("qwen2")  # it has biases
    sampler = kind(policy, TOKENIZER, RolloutConfig(max_tokens=6), None)
    for parameter in sampler.policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    assert linear.can_pack()
    plain = sampler.sample([random_ids(0, 9)], [0], 5, 1.0)[0]
    calls, packed = [], linear.packed_linear
    monkeypatch.setattr(linear, "SMALLEST_PACKED", 0)
    monkeypatch.setattr(linear, "packed_linear", lambda *args: calls.append(1) or packed(*args))
    for found, expected in zip(
        sampler.sample([random_ids(0, 9)], [0], 5, 1.0)[0], plain, strict=True
    ):
        assert found.ids == expected.ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=3e-5)
    assert calls
    assert not any("forward" in vars(module) for module in sampler.policy.modules())


@pytest.mark.parametrize("rank", [0, 4])
def test_layers_that_read_one_input_are_one_product_without_a_second_copy(rank):
    policy = shared_policy("qwen2").requires_grad_(False)
    if rank:
        lora.add_adapters(policy, LoraConfig(rank=rank), seed=0)
    for parameter in policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    with torch.no_grad(), counted(torch.nn.functional, "linear") as apart:
        expected = policy(uneven_pairs())[0]
    places = []
    for _ in range(2):
        with (
            torch.no_grad(),
            counted(torch.nn.functional, "linear") as joined,
            linear.for_decoding(policy, 8, join=True, is_compiled=True),
        ):
            torch.testing.assert_close(policy(uneven_pairs())[0], expected, atol=2e-5, rtol=0)
        places.append([parameter.data_ptr() for parameter in policy.parameters()])
        assert len(joined) == len(apart) - 3 * len(policy.layers())
    mlp = [p for name, p in policy.layers()[0].mlp.named_parameters() if "lora" not in name]
    assert places[0] == places[1] and mlp[0].data_ptr() + mlp[0].nbytes == mlp[1].data_ptr()


def test_joined_layers_that_get_other_inputs_compute_their_own_results():
    joined, x, y = linear.Joined(lambda x: torch.cat([x, 2 * x]), [1, 1]), *torch.tensor([[1], [5]])
    calls = [(1, x), (0, y), (0, y), (1, y), (1, x), (0, x)]
    assert [joined.part(*call).item() for call in calls] == [2, 5, 5, 10, 2, 1]
    assert joined.input is None and not joined.waiting


def test_a_torch_without_the_operators_is_noticed(monkeypatch):
    monkeypatch.setattr(linear, "pack", lambda *_: torch.ops.mkldnn.no_such_operator())
    assert not linear.can_pack.__wrapped__()
