"""Shared-prompt attention, patched into any transformers model that uses AttentionInterface.

After `patch`, the model's call takes one extra keyword, `layout`, which says how the tokens relate
and computes attention for them. `Packed` serves training and prefill, through a flash kernel or
SDPA: model.choose_attention picks one. `Decoding` serves sampling, and `Slots` does so in fixed
shapes. Scores are never rounded to bf16: Qwen2.5's reach thousands, where its steps are 8 or more.
Layouts are plain classes, because FSDP copies dataclass arguments and casts their tensors.
"""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "flatzero"  # transformers treats names that contain "flash" or "sdpa" as its own
MASK_ALIGNMENT = 8  # on CUDA, SDPA copies a mask whose rows are not a multiple of this apart
FEWEST_SLOTS = 8  # fewer rows make a step no faster, and each size needs a graph of its own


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

    def __init__(
        self, sequences: Sequence[list[int]], device: torch.device, kernel: str, multiple: int = 1
    ) -> None:
        self.device, self.kernel = device, kernel  # a key of PLANS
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
        if spare := -len(ids) % multiple:  # a text that nothing reads makes T a multiple of that
            self.segments.append(Segment(np.arange(len(ids), len(ids) + spare), spare))
            ids, positions = ids + [0] * spare, positions + list(range(spare))
        self.ids = self.tensor(ids)[None]  # (1, T)
        self.positions = self.tensor(positions)[None]  # (1, T)
        self.recorded: list[Any] | None = None  # a list here collects each layer's K and V
        self.start, self.total, self.layer = 0, len(ids), 0  # see `pieces`
        self.plan = PLANS[self.kernel](self)

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values), dtype=torch.long, device=self.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))  # (1, H, T, D) -> (T, H, D)
        if self.recorded is not None:
            if self.start == 0:
                self.recorded.append(tuple(x.new_empty(self.total, *x.shape[1:]) for x in (k, v)))
            for whole, new in zip(self.recorded[self.layer], (k, v), strict=True):
                whole[self.start : self.start + len(q)] = new
            (k, v), self.layer = self.recorded[self.layer], self.layer + 1
        return self.plan.attend(q, k, v, scale, window)[None]

    def pieces(self, budget: int) -> Iterator["Packed"]:
        """For prefill: the row, `budget` tokens a pass. Each reads the K and V recorded so far."""
        self.recorded = self.recorded if self.start else []
        for start in range(self.start, self.total, budget):
            piece, stop = copy.copy(self), start + budget
            if self.total - self.start > budget:
                here = slice(start - self.start, stop - self.start)
                piece.ids, piece.positions = self.ids[:, here], self.positions[:, here]
                piece.start, piece.segments = start, []
                for path, new in self.segments:
                    if path[-1] >= start and path[-new] < stop:
                        seen, first = path[path < stop], max(path[-new], start)
                        piece.segments.append(Segment(seen, int(seen[-1] - first) + 1))
                piece.plan = PLANS[self.kernel](piece)
            yield piece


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
    """(T, H, D) at indices (B, L), as (B, H, L, D). On a CPU, backward is deterministic."""
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def causal_mask(distance: Tensor, window: int | None) -> Tensor:
    """What to add to the scores, given each query's position minus each key's."""
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.where(hidden, -torch.inf, 0.0)


def aligned(mask: Tensor, dtype: torch.dtype) -> Tensor:
    keys, mask = mask.shape[-1], mask.to(dtype)
    return mask if mask.is_cpu else F.pad(mask, (0, -keys % MASK_ALIGNMENT))[..., :keys]


class FlashPlan:
    """All segments in one variable-length call. flash-attn aligns causal masks bottom-right."""

    def __init__(self, layout: Packed) -> None:
        queries = [segment.new for segment in layout.segments]
        keys = [len(segment.path) for segment in layout.segments]
        self.keys = layout.tensor(np.concatenate([segment.path for segment in layout.segments]))
        self.lengths: dict[str, Any] = {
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


class VarlenPlan(FlashPlan):
    """The same kernel as torch ships it, which needs nothing built."""

    def __init__(self, layout: Packed) -> None:
        super().__init__(layout)
        # torch 2.11 takes grouped heads without this argument, and later versions only with it.
        has_switch = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
        self.grouped: Any = {"enable_gqa": True} if has_switch else {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        output: Any = varlen.varlen_attn(
            q,
            k.index_select(0, self.keys),
            v.index_select(0, self.keys),
            *self.lengths.values(),
            scale=scale,
            window_size=(-1 if window is None else window - 1, 0),  # no key to the right: causal
            **self.grouped,
        )
        return output


class SdpaPlan:
    """SDPA takes rectangles, so segments of about one size (within 2x) share a call."""

    def __init__(self, layout: Packed) -> None:
        by_size = defaultdict(list)
        for segment in layout.segments:
            by_size[segment.new.bit_length(), len(segment.path).bit_length()].append(segment)
        self.blocks: list[tuple[Tensor, Tensor]] = []  # queries (B, Q) and keys (B, K)
        for segments in by_size.values():
            queries = pad_indices([path[-new:] for path, new in segments]) - layout.start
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
            self.masks[window] = [aligned(self.mask(*b, window), q.dtype) for b in self.blocks]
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


PLANS: dict[str, Any] = {"flash": FlashPlan, "varlen": VarlenPlan, "sdpa": SdpaPlan}
FLASH_KERNELS = ("flash", "varlen")  # flash-attn's, and torch's


def close_gaps(rows: list[int], caches: list[list[Tensor]], *used: slice) -> list[int]:
    """Move the last of `rows` into the places of those that have left, and return the new order."""
    gaps = sorted(set(range(len(rows))) - set(rows))
    moved = rows[len(rows) - len(gaps) :]
    order = list(range(len(rows)))
    for gap, row in zip(gaps, moved, strict=True):
        order[gap] = row
    if gaps:
        target, source = torch.tensor([gaps, moved], device=caches[0][0].device)
        for cache in chain(*caches):
            cache[target, *used] = cache[source, *used]
    return order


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
        self.size, self.samples = sum(replies), max(replies)  # N and S
        self.is_full = min(replies) == max(replies)  # S replies to each prompt, still in order
        self.length = 0  # tokens of each reply in the cache
        self.layer = 0
        self.masks: dict[int | None, Tensor] = {}  # by window, shared by the layers

    def advance(self) -> Tensor:
        """Begin the next forward pass, and return the positions of its tokens, (N, 1)."""
        self.length, self.layer, self.masks = self.length + 1, 0, {}
        return (self.prompt_lengths[self.prompt] + self.length - 1)[:, None]

    def keep(self, rows: list[int]) -> list[int]:
        """Drop all replies but `rows`, and return their new order."""
        if len(rows) == self.size:
            return rows
        order = close_gaps(rows, self.reply_cache, slice(None), slice(self.length))
        self.prompt, self.sample = self.prompt[order], self.sample[order]
        self.size, self.is_full = len(rows), False
        return order

    def read(self, rows: Tensor, positions: Tensor) -> list[list[Tensor]]:
        """By layer, the K and V of these reply tokens: (T, Hkv, D)."""
        offsets = positions - self.prompt_lengths[self.prompt[rows]]
        return [[x[rows, :, offsets] for x in layer] for layer in self.reply_cache]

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

        q = (q[:, :, 0].float() * scale).unflatten(1, (k.shape[1], -1))  # (N, Hkv, R, D)
        with torch.autocast(q.device.type, enabled=False):
            scores = self.times_prompt(q, prompt_k.float().mT), q @ reply_k.float().mT
        weights = (torch.cat(scores, dim=-1) + self.masks[window]).softmax(dim=-1).to(v.dtype)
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


class Slots:
    """One new token for each of N slots, in a step that a CUDA graph can replay.

    A slot holds a reply with its own copy of the prompt. Lengths live on the device, so while N
    stays, every step runs the same operations on the same memory. N is a power of two, or all the
    slots; those of its rows that hold no reply are computed too, and ignored.
    """

    def __init__(self, count: int, capacity: int, device: torch.device, flash: bool) -> None:
        self.count, self.capacity, self.flash = count, capacity, flash
        self.cache: list[list[Tensor]] = []  # by layer, K and V: (count, capacity, Hkv, D)
        self.numbers = torch.arange(count + 1, dtype=torch.int32, device=device)
        self.starts = self.numbers * capacity  # of each slot, in the flattened cache
        self.lengths = torch.zeros_like(self.numbers[1:])
        self.filled = 0  # the first slots hold the replies

    @property
    def size(self) -> int:
        return min(self.count, max(FEWEST_SLOTS, 1 << (self.filled - 1).bit_length()))

    def admit(self, prefill: Packed, prompts: list[int]) -> None:
        """Begin a reply to each of these recorded prompts, in the next free slots."""
        assert prefill.recorded is not None
        if not self.cache:  # zeros, since a masked key still counts if it is NaN
            self.cache = [
                [x.new_zeros(self.count, self.capacity, *x.shape[1:]) for x in layer]
                for layer in prefill.recorded
            ]
        paths = [prefill.paths[prompt] for prompt in prompts]
        index = prefill.tensor(pad_indices(paths))
        rows = slice(self.filled, self.filled + len(paths))
        for cache, recorded in zip(chain(*self.cache), chain(*prefill.recorded), strict=True):
            cache[rows, : index.shape[1]] = recorded[index]
        self.lengths[rows], self.filled = prefill.tensor([len(path) for path in paths]), rows.stop

    def keep(self, rows: list[int]) -> list[int]:
        """Free all slots but `rows`, and return their new order."""
        order, self.filled = close_gaps(rows, [[self.lengths], *self.cache]), len(rows)
        self.lengths[self.filled :] = 0  # so that idle rows are cheap, and stay in their slots
        return order

    def read(self, rows: Tensor, positions: Tensor) -> list[list[Tensor]]:
        return [[x[rows, positions] for x in layer] for layer in self.cache]

    def advance(self) -> Tensor:
        """Begin the next forward pass, and return the positions of its tokens, (N, 1)."""
        self.positions = self.lengths[: self.size].long()
        self.written = self.starts[: self.size] + self.positions
        self.lengths[: self.size].add_(1)
        self.layer = 0
        self.masks: dict[int | None, Tensor] = {}  # by window, shared by the layers
        return self.positions[:, None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        rows, q = len(q), q[:, :, 0]  # (N, H, D)
        keys, values = (cache[:rows] for cache in self.cache[self.layer])
        keys.flatten(0, 1).index_copy_(0, self.written, k[:, :, 0])
        values.flatten(0, 1).index_copy_(0, self.written, v[:, :, 0])
        self.layer += 1
        if self.flash:  # the operator under varlen_attn, which lacks seqused_k in torch 2.11
            left, right = (-1, -1) if window is None else (window - 1, 0)
            output, *_ = torch.ops.aten._flash_attention_forward(
                query=q.contiguous(),
                key=keys.flatten(0, 1),
                value=values.flatten(0, 1),
                cum_seq_q=self.numbers[: rows + 1],
                cum_seq_k=self.starts[: rows + 1],
                max_q=1,
                max_k=self.capacity,
                dropout_p=0.0,
                is_causal=False,  # the one query is the last token
                return_debug_mask=False,
                scale=scale,
                window_size_left=left,
                window_size_right=right,
                seqused_k=self.lengths[:rows],
            )
            return output[:, None]
        if window not in self.masks:
            distance = self.positions[:, None] - torch.arange(self.capacity, device=q.device)
            self.masks[window] = aligned(causal_mask(distance, window)[:, None, None], q.dtype)
        output = F.scaled_dot_product_attention(
            q.unflatten(1, (k.shape[1], -1)),  # (N, Hkv, R, D): the heads of one K/V, as queries
            keys.transpose(1, 2),
            values.transpose(1, 2),
            attn_mask=self.masks[window],
            scale=scale,
        )
        return output.flatten(1, 2)[:, None]  # (N, 1, H, D)


class Continued(Packed):
    """Sequences whose beginnings are recorded already, at `paths`. The row holds only the rest."""

    def __init__(
        self,
        sequences: Sequence[list[int]],
        paths: Sequence[np.ndarray],
        parts: list[Any],  # each by layer, K and V: (T, Hkv, D). The paths index them all, joined
        kernel: str,
    ) -> None:
        self.device, self.kernel = parts[0][0][0].device, kernel
        self.start = self.total = sum(len(part[0][0]) for part in parts)
        self.segments, self.paths, self.layer = [], {}, 0
        ids: list[int] = []
        positions: list[int] = []
        for index, (sequence, known) in enumerate(zip(sequences, paths, strict=True)):
            new = len(sequence) - len(known)
            self.paths[index] = np.concatenate([known, np.arange(self.total, self.total + new)])
            self.segments.append(Segment(self.paths[index], new))
            ids += sequence[len(known) :]
            positions += range(len(known), len(sequence))
            self.total += new
        self.ids, self.positions = self.tensor(ids)[None], self.tensor(positions)[None]
        room = [[x.new_empty(len(ids), *x.shape[1:]) for x in layer] for layer in parts[0]]
        self.recorded = [
            [torch.cat(pieces) for pieces in zip(*layer, strict=True)]
            for layer in zip(*parts, room, strict=True)
        ]
        self.plan = PLANS[kernel](self)


class History:
    """The K and V of all that a batch's replies have read, kept between their turns.

    A prompt's are there once, however many replies it has. Replies go by any numbers.
    """

    def __init__(self) -> None:
        self.parts: list[Any] = []  # as in Continued
        self.paths: dict[int, np.ndarray] = {}  # by reply
        self.total = 0

    def continued(self, sequences: dict[int, list[int]], kernel: str) -> Continued:
        paths = [self.paths[reply] for reply in sequences]
        row = Continued(list(sequences.values()), paths, self.parts, kernel)
        self.parts, self.total = [], 0  # the row has them now, until `add_row`
        return row

    def add_row(self, row: Packed, replies: list[list[int]]) -> None:
        """Once it has been run, with the replies that follow each of its sequences."""
        for index, own in enumerate(replies):
            self.paths |= dict.fromkeys(own, self.total + row.paths[index])
        self.parts.append(row.recorded)
        self.total += row.total

    def add_decoded(self, layout: Decoding | Slots, ended: list[tuple[int, int, int]]) -> None:
        """Before they leave the layout: replies, each with its row and the tokens it has read."""
        rows: list[int] = []
        positions: list[int] = []
        for reply, row, length in ended:
            known = len(self.paths[reply])
            added = np.arange(self.total, self.total + length - known)
            self.paths[reply] = np.concatenate([self.paths[reply], added])
            rows += [row] * len(added)
            positions += range(known, length)
            self.total += len(added)
        if rows:
            device = self.parts[0][0][0].device
            self.parts.append(layout.read(*torch.tensor([rows, positions], device=device)))


def cache_width(lm: Any) -> int:
    """About how many numbers the keys and values of one token are, in all layers."""
    text, total = lm.config.get_text_config(), 0
    for index in range(getattr(text, "num_hidden_layers", 0)):
        layer = text.per_layer_config[index] if text.is_heterogeneous else text
        heads = getattr(layer, "num_attention_heads", 0)  # none in a state-space model
        size = heads and (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
        total += 2 * (getattr(layer, "num_key_value_heads", 0) or heads) * size
    return total


def long_rope_start(lm: Any) -> float:
    """Under LongRoPE, a pass that goes past this position has other rotary frequencies for all."""
    rope = getattr(lm.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(kind for kind in rope.values() if isinstance(kind, dict))]  # by layer type
    scaled = [kind for kind in kinds if kind.get("rope_type") == "longrope"]
    return min((kind["original_max_position_embeddings"] for kind in scaled), default=math.inf)


def patch(lm: Any) -> None:
    """From here on, the model's attention layers call `shared_attention`."""
    AttentionInterface.register(NAME, shared_attention)
    AttentionMaskInterface.register(NAME, layer_window)
    lm.set_attn_implementation(NAME)


@torch.compiler.disable  # layouts differ from pass to pass, so a layer is compiled around this
def shared_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    *,
    layout: Packed | Decoding | Slots | None = None,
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


def check_can_run(kernel: str, device: torch.device, dtype: torch.dtype) -> None:
    if kernel == "flash":
        check_flash_can_run(device, dtype)
    elif kernel == "varlen":
        check_varlen_can_run(device, dtype)


def check_varlen_can_run(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda":
        raise Unsupported("it needs a CUDA GPU")
    if dtype != torch.bfloat16:
        raise Unsupported("it needs bf16")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise Unsupported("it needs an Ampere GPU or a newer one")


def check_flash_can_run(device: torch.device, dtype: torch.dtype) -> None:
    check_varlen_can_run(device, dtype)
    try:
        import flash_attn  # noqa: F401
    except ImportError as error:
        raise Unsupported(f"flash-attn does not import ({error})") from error
