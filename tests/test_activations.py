import pytest
import torch
from helpers import SERVED, LiveTensors, flat_gradient, shared_policy, uneven_pairs

import activations


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", SERVED)
def test_dropping_products_saves_memory_and_changes_no_bit(family, dtype, monkeypatch):
    policy, gradients, peaks = shared_policy(family), [], []
    policy.dtype = dtype
    for narrowest in (10**9, 0):
        monkeypatch.setattr(activations, "NARROWEST", narrowest)
        with LiveTensors() as watch:
            states = policy.reply_states(uneven_pairs())
        peaks.append(watch.peak)
        gradients.append(flat_gradient(states[:, :5].sum(), policy))
    assert torch.equal(*gradients)
    assert family != "llama" or peaks[1] < 0.9 * peaks[0]


@pytest.mark.parametrize("kernel", ["sdpa", None])
def test_recomputation_happens_and_changes_nothing(kernel):
    gradients, calls = [], []
    for recompute in (False, True):
        policy = shared_policy("gpt2", attn_pdrop=0.1, resid_pdrop=0.1)
        policy.use(kernel)
        if recompute:
            activations.recompute(policy.layers())
        policy.layers()[0].attn.register_forward_hook(lambda *_, r=recompute: calls.append(r))
        gradients.append(flat_gradient(policy(uneven_pairs())[0].sum(), policy))
    assert calls == [False, True, True]
    assert torch.equal(*gradients)
