"""Shared prompts for layers that are not plain attention, by their kind and not by family.

    soft caps, sinks        change attention's weights: Gemma 2, gpt-oss
    shared keys and values  attend to an earlier layer's: Gemma 4
    short convolution       mixes a token with the few before it: LFM2, Qwen3.5
    gated delta rule        reads and writes a matrix at each token: Qwen3.5, Qwen3-Next

The last two are recurrent: all that they know of a text is one state. transformers computes them
in two functions of a model's module, which `patch` replaces. In a packed row, a reply goes on from
its prompt's state. In decoding, each row has a state of its own, which is updated in place.
"""

import inspect
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

WIDEST_FLASH_HEAD = 256
CAPPED_QUERIES = 256  # at a time, so that memory does not grow with the square of a text's length
CHUNK = 64  # tokens that the delta rule takes in one go
CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
RECURRENT = {CONVOLUTION: "conv", DELTA_RULE: "linear_attention"}  # transformers' layer types
PACKAGES = {CONVOLUTION: "causal_conv1d", DELTA_RULE: "fla"}  # which have faster kernels for them
# The start-up comparison fills these. Like the patch, they hold for all networks in the process.
PASSED: set[str] = set()  # the packages that are used, on bf16 inputs
FAILED: set[str] = set()


# --- Attention ------------------------------------------------------------------------------------
class Scores(NamedTuple):
    """How an attention layer weighs its keys."""

    scale: float
    window: int | None
    cap: float | None = None  # a score becomes cap * tanh(score / cap)
    sinks: Tensor | None = None  # (H,): the score of one more key, whose value is 0
    reuses_keys: bool = False  # and values: those of the last layer that had this window

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.sinks is None


def suits(kernel: str, head_width: int, scores: Scores) -> bool:
    """Whether a flash kernel can train this layer. Only flash-attn's has caps, and none sinks."""
    can_cap = scores.cap is None or kernel == "flash"
    return head_width <= WIDEST_FLASH_HEAD and can_cap and scores.sinks is None


def unsuited(lm: Any, kernel: str) -> int:
    """How many of its layers that kernel cannot train."""
    count = 0
    for layer in lm.modules():
        cap, sinks = (getattr(layer, name, None) for name in ("attn_logit_softcapping", "sinks"))
        count += not suits(kernel, getattr(layer, "head_dim", 0), Scores(1, None, cap, sinks))
    return count


def weigh(products: Tensor, mask: Tensor, scores: Scores) -> Tensor:
    """Attention's weights, from scaled products of queries and keys: (B, Hkv, R, ..., K)."""
    if scores.cap:
        products = scores.cap * torch.tanh(products / scores.cap)
    products = products + mask
    if scores.sinks is None:
        return products.softmax(dim=-1)
    sinks = scores.sinks.view(*products.shape[1:3], *[1] * (products.dim() - 3))
    return (products - torch.logaddexp(products.logsumexp(-1, keepdim=True), sinks)).exp()


def less_sinks(output: Tensor, logsumexp: Tensor, scores: Scores) -> Tensor:
    """A flash kernel's (T, H, D), without the weight that the sinks take. It passes no gradient."""
    if scores.sinks is None:
        return output
    return (output * torch.sigmoid(logsumexp.T - scores.sinks)[..., None]).to(output.dtype)


def by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scores: Scores) -> Tensor:
    """In place of SDPA, which has neither caps nor sinks. Q is (B, H, Q, D); K (B, Hkv, K, D)."""
    grouped = q.unflatten(1, (k.shape[1], -1)).float() * scores.scale  # (B, Hkv, R, Q, D)
    with torch.autocast(q.device.type, enabled=False):
        products = (grouped.flatten(2, 3) @ k.float().mT).unflatten(2, grouped.shape[2:4])
    weights = weigh(products, mask[:, :, None], scores).to(v.dtype)
    return (weights.flatten(2, 3) @ v).view(*q.shape[:3], -1)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scores: Scores) -> Tensor:
    """As `by_products`, but never with all the weights at once. The mask has a column for sinks."""
    if scores.cap or scores.sinks is None:
        mask = mask[..., : k.shape[2]]
        slices = zip(q.split(CAPPED_QUERIES, 2), mask.split(CAPPED_QUERIES, 2), strict=True)
        again = partial(checkpoint, by_products, use_reentrant=False)  # in backward
        return torch.cat([again(few, k, v, rows, scores) for few, rows in slices], dim=2)
    # The sink becomes a last key, which alone is 1 in 8 new dimensions. There a query has its
    # head's sink, in two parts: the second is what bf16 rounds away.
    sinks = scores.sinks.float() / scores.scale
    high = sinks.to(q.dtype)
    parts = F.pad(torch.stack([high, (sinks - high).to(q.dtype)], dim=1), (0, 6))  # (H, 8)
    q = torch.cat([q, parts[:, None].expand(*q.shape[:3], 8)], dim=-1)
    k, v = (F.pad(x, (0, 8, 0, 1)) for x in (k, v))
    k[:, :, -1, -8:] = 1
    output = F.scaled_dot_product_attention(
        q, k, v, mask, scale=scores.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return output[..., :-8]


# --- Recurrent layers: what transformers calls ----------------------------------------------------
def functions_of(lm: Any) -> dict[str, Any]:
    """The functions that compute its recurrent layers, each with the module that has it."""
    kinds = getattr(lm.config.get_text_config(), "layer_types", None) or ()
    for module in {sys.modules[type(layer).__module__] for layer in lm.modules()}:
        # A state-space layer has the convolution too, and a scan that is not served here.
        if hasattr(module, CONVOLUTION) and ("conv" in kinds or hasattr(module, DELTA_RULE)):
            names = [name for name in RECURRENT if hasattr(module, name)]
            return {name: module for name in names if state_shapes(lm, name)}
    return {}


def layer_types(lm: Any) -> set[str]:
    """Of its recurrent layers that are served here."""
    return {RECURRENT[name] for name in functions_of(lm)}


def state_shapes(lm: Any, name: str) -> list[tuple[int, ...]]:
    """Of one text, in each layer that this function computes."""
    if name == CONVOLUTION:
        found: Any = [m for m in lm.modules() if isinstance(m, nn.Conv1d) and m.groups > 1]
        return [(layer.kernel_size[0] - 1, layer.in_channels) for layer in found]
    found = [module for module in lm.modules() if hasattr(module, "num_v_heads")]
    return [(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim) for layer in found]


def state_width(lm: Any) -> int:
    """How many numbers the states of one text are, in all recurrent layers."""
    return sum(math.prod(shape) for name in RECURRENT for shape in state_shapes(lm, name))


def least_reply_cost(lm: Any) -> int:
    """In tokens. However short, a reply takes a chunk and a state in the delta rule."""
    return CHUNK if DELTA_RULE in functions_of(lm) else 0


def patch(lm: Any) -> None:
    for name, module in functions_of(lm).items():
        stock = getattr(module, name)
        if stock.__module__ != __name__:  # or it has been replaced already
            setattr(module, name, replacing(stock, name))


def replacing(stock: Any, name: str) -> Callable[..., Any]:
    """Without a layout it stays stock, but for a package that has not passed the comparison."""
    ours: Any = convolution if name == CONVOLUTION else delta_rule
    plain = stock
    if isinstance(stock, nn.Module):  # as the `kernels` package wraps it
        plain = inspect.getclosurevars(type(stock).forward).nonlocals.get("func", stock)
    plain = inspect.unwrap(plain)

    def replacement(x: Tensor, *args: Any, layout: Any = None, **options: Any) -> Any:
        if layout is not None:
            return ours(layout, x, *args, **options)
        if uses_package(name, x):
            return stock(x, *args, **options)
        # The delta rule is written for fp32, which autocast would undo.
        with torch.autocast(x.device.type, enabled=False) if name == DELTA_RULE else nullcontext():
            return plain(x, *args, **options)

    return replacement


def uses_package(name: str, x: Tensor) -> bool:
    return PACKAGES[name] in PASSED and x.dtype == torch.bfloat16


def convolution(
    layout: Any,
    x: Tensor,  # (B, channels, L)
    weight: Tensor,  # (channels, width)
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Its state is a text's last inputs: (width - 1, channels)."""
    if dilation != 1:
        raise NotImplementedError("it has a dilated convolution")
    if not layout.is_decoding:
        return packed_convolution(layout, x[0].T, weight, bias, activation).T[None]
    state = layout.next_state()
    window = torch.cat([state, x.mT], dim=1)  # (N, width, channels), in fp32
    state.copy_(window[:, 1:])
    output = (window * weight.T.to(x.dtype)).sum(dim=1)
    output = (output if bias is None else output + bias.to(x.dtype)).to(x.dtype)
    output = ACT2FN[activation](output) if activation else output
    return output[:, None].mT  # contiguous once the model transposes it, as Inductor needs


def delta_rule(
    layout: Any,
    q: Tensor,  # (B, L, Hk, Dk)
    k: Tensor,
    v: Tensor,  # (B, L, H, Dv)
    g: Tensor,  # (B, L, H): the log of the share of the state that is kept
    beta: Tensor,  # (B, L, H): how much of a token's value is written
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """S = exp(g) S; S += k beta (v - k S); output = q S. The state S is (H, Dk, Dv)."""
    if not use_qk_l2norm_in_kernel:
        raise NotImplementedError("its delta rule has queries and keys of any length")
    if layout.is_decoding:
        output = delta_step(layout.next_state(), q[:, 0], k[:, 0], v[:, 0], g[:, 0], beta[:, 0])
        return output[:, None], None
    return packed_delta_rule(layout, q[0], k[0], v[0], g[0], beta[0])[None], None


def unit_vectors(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """In fp32, and for each head of the values. Queries are then scaled as in attention."""
    q, k = (x.float() * torch.rsqrt(x.float().square().sum(-1, True) + 1e-6) for x in (q, k))
    return repeat_heads(q * q.shape[-1] ** -0.5, heads), repeat_heads(k, heads)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """One token for each of N rows. States are large, so one product reads them for Q and K."""
    (q, k), kept = unit_vectors(q, k, v.shape[1]), g.exp()[..., None]
    with torch.autocast(q.device.type, enabled=False):
        by_query, by_key = (torch.stack([q, k], dim=2) @ state).unbind(2)  # (N, H, Dv)
    change = beta[..., None] * (v - kept * by_key)
    state.mul_(kept[..., None]).addcmul_(k[..., None], change[:, :, None])
    return (kept * by_query + (q * k).sum(-1, keepdim=True) * change).to(v.dtype)


# --- Recurrent layers in a packed row -------------------------------------------------------------
def borders(row: Any) -> tuple[list[int], list[int]]:
    """The tokens after which prefill needs a state.

    They are those of earlier passes that the row's texts go on from, and each text's last one here.
    """
    if row.recorded is None:
        return [], []
    stop = row.start + row.ids.shape[1]
    begins = {path[path < row.start][-1] for path, _ in row.segments if path[0] < row.start}
    ends = {path[path < stop][-1] for path in row.paths.values() if path[0] < stop}
    return sorted(begins), sorted(end for end in ends if end >= row.start)


def next_states(row: Any, zeros: Tensor) -> Tensor:
    """Zeros, which a new text begins from, and this layer's states at the row's earlier borders."""
    layer, row.recurrent_layer = row.recurrent_layer, row.recurrent_layer + 1
    return torch.stack([zeros, *(row.states[token][layer] for token in row.planned(borders)[0])])


def keep_states(row: Any, states: Tensor) -> None:
    for token, state in zip(row.planned(borders)[1], states, strict=True):
        row.states.setdefault(token, []).append(state)


def plan_convolution(row: Any, reach: int) -> tuple[Tensor, Tensor, Tensor]:
    """One plain convolution will do, if each segment is given its `reach` true predecessors.

    Returns the indices that make this longer row, where the row's own tokens lie in it, and the
    indices of the states to keep. The earlier states come first in what is indexed.
    """
    begins, ends = row.planned(borders)
    first_token = (1 + len(begins)) * reach
    inputs, is_new, kept = [], [], {}
    for path, new in row.segments:
        here = path[path >= row.start]
        state = 1 + begins.index(path[-len(here) - 1]) if len(here) < len(path) else 0
        text = np.concatenate([state * reach + np.arange(reach), first_token + here - row.start])
        inputs.append(text[-new - reach :])
        is_new += [False] * reach + [True] * new
        for place in np.flatnonzero(np.isin(here, ends)):
            kept[here[place]] = text[place + 1 : place + 1 + reach]
    states = row.tensor([kept[end] for end in ends])
    return row.tensor(np.concatenate(inputs)), row.tensor(np.flatnonzero(is_new)), states


@torch.compiler.disable
def packed_convolution(
    row: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """(T, channels) to the same."""
    reach = weight.shape[1] - 1
    inputs, outputs, kept = row.planned(plan_convolution, reach)
    earlier = next_states(row, weight.new_zeros(reach, len(weight), dtype=torch.float32))
    x = torch.cat([earlier.flatten(0, 1).to(x.dtype), x])
    keep_states(row, x.detach()[kept].float())
    x = x.index_select(0, inputs).T[None]
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if uses_package(CONVOLUTION, x):
        from causal_conv1d import causal_conv1d_fn

        x = causal_conv1d_fn(x, weight, bias, activation=activation)
    else:
        x = F.conv1d(x, weight[:, None], bias, padding=reach, groups=len(weight))
        x = ACT2FN[activation](x) if activation else x
    return x[0].T.index_select(0, outputs)


class Spans(NamedTuple):
    """A row, cut into spans of consecutive tokens. Each goes on from a state of the level before.

    There is a cut where several texts part, as after a prompt. One text that parts alone begins at
    the last cut before that, and repeats a few tokens: or there would be many levels of tiny spans.
    """

    tokens: Tensor  # of all spans, level after level: (N, CHUNK) if they are padded, or else flat
    is_real: Tensor  # False in padding
    parents: list[Tensor]  # by level, the state that each span goes on from
    bounds: list[Tensor]  # by level, where its spans begin and end: flash's cu_seqlens
    sizes: list[int]  # by level, its share of `tokens`
    order: Tensor  # where each of the row's tokens is among `tokens`
    ends: Tensor  # the spans whose states are kept


def plan_spans(row: Any, in_chunks: bool) -> Spans:
    """Plain torch needs them `in_chunks`; a fused kernel takes any length."""
    begins, ends = row.planned(borders)
    partings = Counter(path[-new - 1] for path, new in row.segments if new < len(path))
    is_cut = np.arange(row.total) < row.start
    is_cut[ends + [token for token, count in partings.items() if count > 1]] = True
    if not in_chunks:  # so that no text repeats more than a chunk
        for path, new in row.segments:
            if not is_cut[path[:-new][-CHUNK:]].any():
                is_cut[path[:-new][-1:]] = True

    # A state is known by the token that it follows, and lies at a level and a place in that level.
    states = {token: (0, place) for place, token in enumerate([None, *begins])}
    levels: dict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)
    for path, new in row.segments:
        edges = np.unique([0, *np.flatnonzero(is_cut[path]) + 1, len(path)])
        edges = edges[np.searchsorted(edges, len(path) - new, side="right") - 1 :]
        if in_chunks:
            edges = np.concatenate([*(range(*ab, CHUNK) for ab in pairwise(edges)), edges[-1:]])
            is_cut[path[edges[1:] - 1]] = True
        for begin, end in pairwise(edges):
            level, parent = states[path[begin - 1] if begin else None]
            states[path[end - 1]] = level + 1, len(levels[level])
            levels[level].append((parent, path[begin:end] - row.start))

    spans = [span for level in levels.values() for _, span in level]
    if in_chunks:
        tokens = np.stack([np.pad(span, (0, CHUNK - len(span)), "edge") for span in spans])
    else:
        tokens = np.concatenate(spans)
    numbers = {span[-1] + row.start: number for number, span in enumerate(spans)}
    lengths = [[len(span) for _, span in level] for level in levels.values()]
    return Spans(
        tokens=row.tensor(tokens),
        is_real=row.tensor(np.diff(tokens, prepend=-1) != 0).bool(),
        parents=[row.tensor([parent for parent, _ in level]) for level in levels.values()],
        bounds=[] if in_chunks else [row.tensor(np.cumsum([0, *level])) for level in lengths],
        sizes=list(map(len if in_chunks else sum, lengths)),
        order=row.tensor(np.unique(tokens, return_index=True)[1]),
        ends=row.tensor([numbers[end] for end in ends]),
    )


@torch.compiler.disable
def packed_delta_rule(row: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """(T, H, ...) to (T, H, Dv)."""
    is_fused = uses_package(DELTA_RULE, v)
    spans = row.planned(plan_spans, not is_fused)
    earlier = next_states(row, v.new_zeros(v.shape[1], k.shape[2], v.shape[2], dtype=torch.float32))
    # Plain torch would keep several times as much for backward as all the rest of the layer.
    scan = fused_scan if is_fused else partial(checkpoint, chunked_scan, use_reentrant=False)
    with torch.autocast(v.device.type, enabled=False):
        outputs, states = scan(spans, earlier, q, k, v, g, beta)
    if row.recorded is not None:
        keep_states(row, torch.cat(states)[spans.ends])
    return outputs.index_select(0, spans.order).to(v.dtype)


def chunked_scan(spans: Spans, state: Tensor, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The chunked form of Yang et al., 2024 (Gated Delta Networks), over a tree of chunks.

    What a chunk writes is `solved @ (v - k S)`, where S is the state before it. All that does not
    depend on S is computed for all chunks at once.
    """
    q, k, v, g, beta = (
        x.index_select(0, spans.tokens.flatten()).unflatten(0, (-1, CHUNK)).transpose(1, 2)
        for x in inputs
    )  # (N, H, CHUNK, ...)
    q, k = unit_vectors(q.contiguous(), k.contiguous(), v.shape[1])
    g, beta = (x * spans.is_real[:, None] for x in (g, beta))  # padding leaves the state as it is
    decay = g.cumsum(dim=-1)[..., None]  # in logs, since the chunk began
    future = torch.full((CHUNK, CHUNK), -torch.inf, device=g.device).triu(1)
    between = (decay - decay.mT + future).exp()  # (N, H, CHUNK, CHUNK)
    overlap = k @ k.mT * between * beta[..., None]
    solved = torch.linalg.solve_triangular(
        overlap, beta.float().diag_embed(), upper=False, unitriangular=True
    )
    parts = q, k, v, solved, q @ k.mT * between, decay
    outputs, states = [], []
    by_level = zip(*(x.split(spans.sizes) for x in parts), strict=True)
    for parents, (q, k, v, solved, reads, decay) in zip(spans.parents, by_level, strict=True):
        state, kept, total = state.index_select(0, parents), decay.exp(), decay[:, :, -1:]
        written = solved @ (v - kept * (k @ state))
        outputs.append(kept * (q @ state) + reads @ written)
        state = total.exp() * state + k.mT @ ((total - decay).exp() * written)
        states.append(state)
    return torch.cat(outputs).transpose(1, 2).flatten(0, 1), states


def fused_scan(spans: Spans, state: Tensor, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
    """One variable-length call of flash-linear-attention for each level."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    heads = state.shape[1]
    parts = [repeat_heads(x.index_select(0, spans.tokens), heads)[None] for x in inputs]
    outputs, states = [], []
    by_level = zip(*(x.split(spans.sizes, dim=1) for x in parts), strict=True)
    for parents, bounds, level in zip(spans.parents, spans.bounds, by_level, strict=True):
        output, state = chunk_gated_delta_rule(
            *level,
            initial_state=state.index_select(0, parents),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=bounds,
        )
        outputs.append(output[0])
        states.append(state)
    return torch.cat(outputs), states


def trial(lm: Any, name: str, row: Any) -> list[Tensor]:
    """For the start-up comparison: a layer's result on random inputs, and their gradients."""
    generator, shape = torch.Generator().manual_seed(0), state_shapes(lm, name)[0]

    def random(*size: int) -> Tensor:
        drawn = torch.randn(size, generator=generator)
        return drawn.to(row.device, torch.bfloat16).requires_grad_()

    if name == CONVOLUTION:
        reach, channels = shape
        sizes = [(row.total, channels), (channels, reach + 1), (channels,)]
        x, weight, bias = inputs = [random(*size) for size in sizes]
        output = packed_convolution(row, x, weight, bias, "silu")
    else:
        heads, keys, values = shape
        vectors = [random(row.total, heads, width) for width in (keys, keys, values)]
        q, k, v, g, beta = inputs = [*vectors, random(row.total, heads), random(row.total, heads)]
        slow = -g.float().square() / CHUNK  # so that a state lasts into the next chunk
        output = packed_delta_rule(row, q, k, v, slow, beta.sigmoid())
    gradients = torch.autograd.grad(output, inputs, random(*output.shape))
    return [x.float() for x in (output, *gradients)]
