"""Shared-prompt attention, patched into any transformers model that uses AttentionInterface.

After `patch`, the model's call takes one extra keyword, `layout`, which says how the tokens relate
and computes attention for them. `Packed` serves training and prefill, through flash-attn
(`FlashPlan`) or SDPA (`SdpaPlan`): model.choose_attention picks one. `Decoding` serves sampling.
Layouts are plain classes, because FSDP copies dataclass arguments and casts their tensors.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "flatzero"  # transformers treats names that contain "flash" or "sdpa" as its own


class Unsupported(Exception):
    """Why a fast path cannot serve this model or this machine."""


class Segment(NamedTuple):
    """The last `new` tokens of a sequence, which attend to all of it, at the indices `path`."""

    path: np.ndarray
    new: int


class Packed:
    """Sequences in one row without padding, in which every shared beginning is stored once.

    Sorted, each sequence shares a beginning with the one before it and adds the rest. That covers
    a group's prompt, the instructions that all prompts open with, and replies that start alike:

        sequences   P P P a a     row         P P P a a b b b c
                    P P P b b b   positions   0 1 2 3 4 3 4 5 4
                    P P P b c     paths       0 1 2 3 4,  0 1 2 5 6 7,  0 1 2 5 8
    """

    def __init__(self, sequences: Sequence[list[int]], device: torch.device, flash: bool) -> None:
        self.device = device
        self.segments: list[Segment] = []
        self.paths: dict[int, np.ndarray] = {}  # by sequence: its tokens' indices in the row
        ids: list[int] = []
        positions: list[int] = []
        previous: list[int] = []
        path = np.arange(0)
        for index, sequence in sorted(enumerate(sequences), key=lambda item: item[1]):
            shared = common_length(previous, sequence)
            new = len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(len(ids), len(ids) + new)])
            ids += sequence[shared:]
            positions += range(shared, len(sequence))
            self.paths[index], previous = path, sequence
            if new:
                self.segments.append(Segment(path, new))
        self.ids = self.tensor(ids)[None]  # (1, T)
        self.positions = self.tensor(positions)[None]  # (1, T)
        self.plan = FlashPlan(self) if flash else SdpaPlan(self)
        self.recorded: list[tuple[Tensor, Tensor]] | None = None  # a list here collects K and V

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values), dtype=torch.long, device=self.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))  # (1, H, T, D) -> (T, H, D)
        if self.recorded is not None:
            self.recorded.append((k, v))
        return self.plan.attend(q, k, v, scale, window)[None]


def common_length(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def pad_indices(rows: Sequence[np.ndarray]) -> np.ndarray:
    """A rectangle in which shorter rows repeat their last entry."""
    padded = np.empty((len(rows), max(len(row) for row in rows)), dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)], target[len(row) :] = row, row[-1]
    return padded


def take(x: Tensor, index: Tensor) -> Tensor:
    """(T, H, D) at indices (B, L), as (B, H, L, D). Unlike x[index], backward is deterministic."""
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def causal_mask(distance: Tensor, window: int | None) -> Tensor:
    """What to add to the scores, given each query's position minus each key's."""
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.where(hidden, -torch.inf, 0.0)


class FlashPlan:
    """All segments in one variable-length call. flash-attn aligns causal masks bottom-right."""

    def __init__(self, layout: Packed) -> None:
        queries = [segment.new for segment in layout.segments]
        keys = [len(segment.path) for segment in layout.segments]
        self.keys = layout.tensor(np.concatenate([segment.path for segment in layout.segments]))
        self.lengths = {
            "cu_seqlens_q": layout.tensor(np.cumsum([0, *queries])).int(),
            "cu_seqlens_k": layout.tensor(np.cumsum([0, *keys])).int(),
            "max_seqlen_q": max(queries),
            "max_seqlen_k": max(keys),
        }

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(
            q,
            k.index_select(0, self.keys),
            v.index_select(0, self.keys),
            **self.lengths,
            softmax_scale=scale,
            causal=True,
            window_size=(-1, -1) if window is None else (window - 1, 0),
        )


class SdpaPlan:
    """SDPA takes rectangles, so segments of about one size (within 2x) share a call."""

    def __init__(self, layout: Packed) -> None:
        by_size = defaultdict(list)
        for segment in layout.segments:
            by_size[segment.new.bit_length(), len(segment.path).bit_length()].append(segment)
        self.blocks: list[tuple[Tensor, Tensor]] = []  # queries (B, Q) and keys (B, K)
        for segments in by_size.values():
            queries = pad_indices([path[-new:] for path, new in segments])
            keys = pad_indices([path for path, _ in segments])
            self.blocks.append((layout.tensor(queries), layout.tensor(keys)))
        computed = torch.cat([queries.flatten() for queries, _ in self.blocks])
        self.row_order = layout.tensor(np.unique(computed.cpu(), return_index=True)[1])
        self.positions = layout.positions[0]
        self.masks: dict[int | None, list[Tensor]] = {}  # by window, shared by the layers

    def mask(self, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
        # Key j of a path has position j, so padding lies in every query's future.
        key_positions = torch.arange(keys.shape[1], device=keys.device)
        distance = self.positions[queries][:, None, :, None] - key_positions
        return causal_mask(distance, window)  # (B, 1, Q, K)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self.masks:
            self.masks[window] = [self.mask(*block, window).to(q.dtype) for block in self.blocks]
        if q.device.type != "cpu":  # there, fused kernels take a mask or grouped heads, not both
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        outputs = []
        for (queries, keys), mask in zip(self.blocks, self.masks[window], strict=True):
            output = F.scaled_dot_product_attention(
                take(q, queries),
                take(k, keys),
                take(v, keys),
                attn_mask=mask,
                scale=scale,
                enable_gqa=q.shape[1] != k.shape[1],
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))  # (B * Q, H, D)
        return torch.cat(outputs).index_select(0, self.row_order)


class Decoding:
    """One new token for each of N unfinished replies to G prompts, S replies to a prompt at most.

    A prompt's K and V are stored once. Those of the replies go into a cache that is allocated
    once and whose first N rows are in use.
    """

    def __init__(self, prefill: Packed, replies: list[int], max_tokens: int) -> None:
        """`prefill` has recorded the prompts, and `replies` says how many each of them gets."""
        assert prefill.recorded is not None
        paths = [prefill.paths[index] for index in range(len(replies))]
        index = prefill.tensor(pad_indices(paths))
        self.prompt_lengths = prefill.tensor([len(path) for path in paths])  # (G,)
        self.prompt_cache = [  # by layer, K and V: (G, Hkv, P, D)
            [take(x, index).contiguous() for x in layer] for layer in prefill.recorded
        ]
        self.reply_cache = [  # by layer, K and V: (N, Hkv, max_tokens, D)
            [x.new_empty(sum(replies), x.shape[1], max_tokens, x.shape[2]) for x in layer]
            for layer in prefill.recorded
        ]
        self.prompt = prefill.tensor(np.repeat(range(len(replies)), replies))  # (N,)
        self.sample = prefill.tensor([sample for count in replies for sample in range(count)])
        self.samples = max(replies)
        self.is_full = min(replies) == max(replies)  # S replies to each prompt, still in order
        self.length = 0  # tokens of each reply in the cache
        self.layer = 0
        self.masks: dict[int | None, Tensor] = {}  # by window, shared by the layers

    def advance(self) -> Tensor:
        """Begin the next forward pass, and return the positions of its tokens, (N, 1)."""
        self.length, self.layer, self.masks = self.length + 1, 0, {}
        return (self.prompt_lengths[self.prompt] + self.length - 1)[:, None]

    def keep(self, rows: list[int]) -> list[int]:
        """Drop all replies but `rows`, and return their new order: the last ones fill the gaps."""
        gaps = sorted(set(range(len(rows))) - set(rows))
        moved = rows[len(rows) - len(gaps) :]
        order = list(range(len(rows)))
        for gap, row in zip(gaps, moved, strict=True):
            order[gap] = row
        target, source = self.prompt.new_tensor([gaps, moved])
        for layer in self.reply_cache:
            for cache in layer:
                cache[target, :, : self.length] = cache[source, :, : self.length]
        self.prompt, self.sample, self.is_full = self.prompt[order], self.sample[order], False
        return order

    def times_prompt(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each reply's (Hkv, R, A) times its prompt's (Hkv, A, B), without copying the prompt's."""
        if self.is_full:
            grid = x.unflatten(0, (len(matrices), -1)).transpose(1, 2)
            product = (grid.flatten(2, 3) @ matrices).unflatten(2, grid.shape[2:4])
            return product.transpose(1, 2).flatten(0, 1)
        grid = x.new_zeros(len(matrices), x.shape[1], self.samples, *x.shape[2:])
        grid[self.prompt, :, self.sample] = x  # (G, Hkv, S, R, A)
        product = (grid.flatten(2, 3) @ matrices).unflatten(2, grid.shape[2:4])
        return product[self.prompt, :, self.sample]  # (N, Hkv, R, B)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        prompt_k, prompt_v = self.prompt_cache[self.layer]
        reply_k, reply_v = (x[: len(q), :, : self.length] for x in self.reply_cache[self.layer])
        reply_k[:, :, -1:], reply_v[:, :, -1:] = k, v
        self.layer += 1
        if window not in self.masks:
            self.masks[window] = self.mask(window)

        q = (q[:, :, 0] * scale).unflatten(1, (k.shape[1], -1))  # (N, Hkv, R, D): R heads a K/V
        scores = torch.cat([self.times_prompt(q, prompt_k.mT), q @ reply_k.mT], dim=-1)
        weights = (scores.float() + self.masks[window]).softmax(dim=-1).to(v.dtype)
        on_prompt, on_reply = weights.split([prompt_k.shape[2], self.length], dim=-1)
        output = self.times_prompt(on_prompt, prompt_v) + on_reply @ reply_v
        return output.flatten(1, 2)[:, None]  # (N, 1, H, D)

    def mask(self, window: int | None) -> Tensor:
        lengths = self.prompt_lengths[self.prompt][:, None]  # (N, 1)
        in_prompt = torch.arange(self.prompt_cache[0][0].shape[2], device=lengths.device)
        in_reply = torch.arange(self.length, device=lengths.device)
        # A prompt's padding is given a position in the future.
        in_prompt = torch.where(in_prompt < lengths, in_prompt, lengths + self.length)
        distance = lengths + self.length - 1 - torch.cat([in_prompt, lengths + in_reply], dim=1)
        return causal_mask(distance, window)[:, None, None]  # (N, 1, 1, P + length)


def patch(lm: Any) -> None:
    """From here on, the model's attention layers call `shared_attention`."""
    AttentionInterface.register(NAME, shared_attention)
    AttentionMaskInterface.register(NAME, layer_window)
    lm.set_attn_implementation(NAME)


def shared_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    *,
    layout: Packed | Decoding | None = None,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """What each attention layer calls. In place of a mask, it gets the layer's window."""
    if layout is None:
        raise Unsupported("the model does not pass the layout on to its attention layers")
    if not isinstance(attention_mask, int | None):
        raise Unsupported("the model builds its own attention mask")
    for name, meaning in (("softcap", "soft-capped scores"), ("s_aux", "attention sinks")):
        if extras.get(name) is not None:
            raise Unsupported(f"SDPA cannot compute {meaning}")
    device = query.device.type
    if torch.is_autocast_enabled(device):  # rotary embeddings leave Q and K in fp32
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return layout.attend(query, key, value, scale, window=attention_mask), None


def layer_window(*, local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for mask building. It drops padding masks, so padded rows need stock attention."""
    return local_size


def check_architecture(config: Any) -> None:
    """Refuse what a short comparison could miss, because it may differ only far into a text."""
    config = config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has layers of type {', '.join(sorted(others))}")
    if getattr(config, "attention_chunk_size", None):
        raise Unsupported("it uses chunked attention")


def check_flash_can_run(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda":
        raise Unsupported("it needs a CUDA GPU")
    if dtype != torch.bfloat16:
        raise Unsupported("it needs bf16")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise Unsupported("it needs an Ampere GPU or a newer one")
    try:
        import flash_attn  # noqa: F401
    except ImportError as error:
        raise Unsupported(f"flash-attn does not import ({error})") from error
