"""Plain torch in place of the kernels that the tests' CPU build of vLLM lacks."""

from itertools import pairwise

import torch
from torch.nn import functional as F


def install(monkeypatch):
    from vllm import _cpu_ops
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # built for AVX2
    # The build has this kernel, but it rotates the wrong rows of LFM2's queries.
    monkeypatch.setattr(RotaryEmbedding, "forward_cpu", RotaryEmbedding.forward_native)
    monkeypatch.setattr(cpu_moe, "cpu_prepack_moe_weight", lambda weight, _: weight)
    monkeypatch.setattr(method, "convert_to_unquantized_kernel_format", packed)
    monkeypatch.setattr(cpu_moe, "cpu_fused_moe", experts)
    monkeypatch.setattr(causal_conv1d, "causal_conv1d_update_cpu_vec", convolution_step)
    monkeypatch.setattr(_cpu_ops, "fused_gdn_gating_cpu", gates)
    monkeypatch.setattr(_cpu_ops, "chunk_gated_delta_rule_cpu", delta_rule)
    monkeypatch.setattr(_cpu_ops, "fused_sigmoid_gating_delta_rule_update_cpu", delta_step)


def packed(_, w13_weight, w2_weight, **__):
    """A layout of its own, as GPU kernels have, so that each sync must pack exactly once."""
    return w13_weight.roll(1, -1), w2_weight.roll(1, -1)


def experts(out, x, w13, w2, bias13, bias2, shares, chosen, activation, *_):
    def product(weight, bias, x):
        y = (weight.roll(-1, -1)[chosen].float() @ x[..., None])[..., 0]
        return y if bias is None else y + bias[chosen]

    both = product(w13, bias13, x[:, None].float())
    if activation == "swigluoai":
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        inner = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    else:
        gate, up = both.chunk(2, -1)
        inner = up * (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh"))
    out.copy_((product(w2, bias2, inner) * shares[..., None]).sum(1))


def convolution_step(x, states, weight, bias, activation, slots, *_):
    window = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = window[..., 1:]
    y = (window.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (F.silu(y) if activation else y).to(x.dtype)


def gates(A_log, a, b, dt_bias):
    return (-A_log.exp() * F.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def delta_rule(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    repeats = value.shape[2] // key.shape[2]
    q, k = (F.normalize(x[0].float(), dim=-1).repeat_interleave(repeats, 1) for x in (query, key))
    out = torch.empty_like(value)
    for slot, span in zip(initial_state_indices, pairwise(cu_seqlens), strict=True):
        state = initial_state[slot].float()  # (heads, key, value)
        for t in range(*span):
            state *= g[0, t, :, None, None].exp()
            error = value[0, t, :, None] - k[t, :, None] @ state
            state += k[t, :, :, None] * error * beta[0, t, :, None, None]
            out[0, t] = (q[t, :, None] @ state)[:, 0] * q.shape[-1] ** -0.5
        initial_state[slot] = state
    return out, None


def delta_step(A_log, dt_bias, q, k, v, a, b, initial_state_source, **batch):
    return delta_rule(q, k, v, *gates(A_log, a, b, dt_bias), initial_state_source, **batch)[0][0]
