"""FlashAttention over sequences of varied lengths, written plainly from its documentation.

It needs no simulated card: `on_cpu` gives the CPU torch's flash operators. In `sys.modules`, this
module also stands in for `flash_attn`.
"""

from contextlib import contextmanager

import torch


def padded(starts, lengths):
    """The rows of each sequence, (B, T), and which of them are real."""
    offsets = torch.arange(int(lengths.max()))
    is_real = offsets < lengths[:, None]
    return (starts[:, None] + offsets) * is_real, is_real


class Sequences:
    """Turns rows into padded batches and back. Masks align bottom-right."""

    def __init__(self, q, k, cu_q, cu_k, max_q, max_k, causal, options):
        used = options.pop("seqused_k", None)
        q_lengths, k_lengths = cu_q.diff(), cu_k.diff() if used is None else used
        assert cu_q.dtype == cu_k.dtype == k_lengths.dtype == torch.int32
        assert cu_q.is_contiguous() and cu_k.is_contiguous() and k_lengths.is_contiguous()
        assert q.dim() == k.dim() == 3 and q.stride(-1) == k.stride(-1) == 1 and q.dtype == k.dtype
        assert cu_q[0] == 0 and cu_q[-1] == len(q) and cu_k[-1] <= len(k)
        assert q_lengths.max() <= max_q and k_lengths.max() <= max_k
        assert (k_lengths <= cu_k.diff()).all()
        self.queries, self.keys = padded(cu_q[:-1], q_lengths), padded(cu_k[:-1], k_lengths)
        self.heads, self.scale = q.shape[1], options.pop("scale", None) or q.shape[2] ** -0.5

        left, right = (options.pop(f"window_size_{side}", None) for side in ("left", "right"))
        right, self.cap = 0 if causal else right, options.pop("softcap", 0.0)
        assert all(value is None for value in options.values()), options
        places = torch.arange(self.queries[0].shape[1]) + (k_lengths - q_lengths)[:, None]
        ahead = torch.arange(self.keys[0].shape[1]) - places[:, :, None]  # (B, Q, K)
        self.is_seen = self.queries[1][:, :, None] & self.keys[1][:, None]
        if left is not None and left >= 0:
            self.is_seen &= ahead >= -left
        if right is not None and right >= 0:
            self.is_seen &= ahead <= right

    def batch(self, x, side):
        """(B, H, T, D). The padding is zero, whatever lies in the memory beyond a sequence."""
        rows, is_real = side
        x = x[rows].float().masked_fill(~is_real[:, :, None, None], 0)
        return x.repeat_interleave(self.heads // x.shape[2], dim=2).transpose(1, 2)

    def unbatch(self, x, side, like):
        rows, is_real = side
        x = x.transpose(1, 2)[is_real].unflatten(1, (like.shape[1], -1)).sum(dim=2)
        return like.new_zeros(like.shape).index_copy(0, rows[is_real], x.to(like.dtype))

    def scores(self, q, k):
        scores = q @ k.mT * self.scale
        scores = self.cap * torch.tanh(scores / self.cap) if self.cap else scores
        return scores.masked_fill(~self.is_seen[:, None], -torch.inf)

    def weights(self, scores):
        return scores.softmax(dim=-1).masked_fill(~self.is_seen[:, None], 0)


@torch.autocast("cpu", enabled=False)
def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    assert not (dropout or debug)
    rows = Sequences(q, k, cu_q, cu_k, max_q, max_k, causal, options)
    scores = rows.scores(rows.batch(q, rows.queries), rows.batch(k, rows.keys))
    output = rows.unbatch(rows.weights(scores) @ rows.batch(v, rows.keys), rows.queries, like=q)
    logsumexp = scores.logsumexp(dim=-1).transpose(1, 2)[rows.queries[1]].T.contiguous()  # (H, T)
    return output, logsumexp, *(torch.zeros(0) for _ in range(3))  # there is no dropout


@torch.autocast("cpu", enabled=False)
def backward(outer, q, k, v, _, __, cu_q, cu_k, max_q, max_k, dropout, causal, *___, **options):
    rows = Sequences(q, k, cu_q, cu_k, max_q, max_k, causal, options)
    outer, queries = (rows.batch(x, rows.queries) for x in (outer, q))
    keys, values = (rows.batch(x, rows.keys) for x in (k, v))
    weights, d_weights = rows.weights(rows.scores(queries, keys)), outer @ values.mT
    d_scores = rows.scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
    return (
        rows.unbatch(d_scores @ keys, rows.queries, like=q),
        rows.unbatch(d_scores.mT @ queries, rows.keys, like=k),
        rows.unbatch(weights.mT @ outer, rows.keys, like=v),
    )


def checked_forward(q, k, v, *rest, **options):
    """With the limits of the real kernel, from flash_api.cpp."""
    if q.dtype not in (torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if q.shape[-1] % 8 or q.shape[-1] > 256 or v.shape != k.shape:
        raise RuntimeError("head_size must be a multiple of 8, at most 256, and the same for V")
    return forward(q, k, v, *rest, **options)


@contextmanager
def on_cpu():
    """The operators' schemas, their derivatives and varlen_attn stay torch's own."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    """These are the first arguments of flash-attn's function, from 2.6 to 2.8."""
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = {"window_size_left": window_size[0], "window_size_right": window_size[1]}
    if softcap:  # which torch's operator lacks
        options |= {"scale": softmax_scale, "softcap": softcap}
        return forward(q, k, v, *sizes, dropout_p, causal, False, **options)[0]
    run = torch.ops.aten._flash_attention_forward if q.is_cuda else forward
    return run(q, k, v, *sizes, dropout_p, causal, False, scale=softmax_scale, **options)[0]
