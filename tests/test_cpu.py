import pytest
import torch
from helpers import TOKENIZER, random_ids, shared_policy

import cpu
from config import RolloutConfig
from rollout import HFSampler, SharedSampler


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("kind", [SharedSampler, HFSampler])
def test_packed_weights_give_the_plain_replies_and_are_gone_afterwards(kind, monkeypatch):
    sampler = kind(shared_policy("qwen2"), TOKENIZER, RolloutConfig(max_tokens=6))  # it has biases
    for parameter in sampler.policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    assert cpu.can_pack()
    plain = sampler.sample([random_ids(0, 9)], [0], 5, 1.0)[0]
    calls, linear = [], cpu.packed_linear
    monkeypatch.setattr(cpu, "SMALLEST_PACKED", 0)
    monkeypatch.setattr(cpu, "packed_linear", lambda *args: calls.append(1) or linear(*args))
    for found, expected in zip(
        sampler.sample([random_ids(0, 9)], [0], 5, 1.0)[0], plain, strict=True
    ):
        assert found.ids == expected.ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=3e-5)
    assert calls
    assert not any("forward" in vars(module) for module in sampler.policy.modules())


def test_a_torch_without_the_operators_is_noticed(monkeypatch):
    monkeypatch.setattr(cpu, "pack", lambda *_: torch.ops.mkldnn.no_such_operator())
    assert not cpu.can_pack.__wrapped__()
