"""Shared-prompt attention, patched into any transformers model that uses AttentionInterface.

After `patch`, the model's call takes one extra keyword, `layout`, which says how the tokens relate
and computes attention for them. `Packed` serves training and prefill, through a flash kernel or
SDPA; decode.py has the layouts for sampling, and layer_kinds.py all but plain attention. Scores
are never rounded to bf16: Qwen2.5's reach thousands, where its steps are 8 or more.
Layouts are plain classes, because FSDP copies dataclass arguments and casts their tensors.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from transformers import AttentionInterface, AttentionMaskInterface

import layer_kinds
from layer_kinds import Scores

NAME = "flatzero"  # transformers treats names that contain "flash" or "sdpa" as its own
MASK_ALIGNMENT = 8  # on CUDA, SDPA copies a mask whose rows are not a multiple of this apart


class Unsupported(Exception):
    """Why a fast path cannot serve this model or this machine."""


class Segment(NamedTuple):
    """The last `new` tokens of a sequence, which attend to all of it, at the indices `path`."""

    path: np.ndarray
    new: int


class Layout:
    """Knows which of its caches is whose by the order in which a pass's layers come."""

    is_decoding = True  # one token for each of N rows

    def begin_pass(self) -> None:
        self.layer = self.recurrent_layer = 0
        self.last_with: dict[int | None, int] = {}  # by window
        self.masks: dict[int | None, Tensor] = {}  # by window, shared by the layers

    def next_cache(self, scores: Scores) -> int:
        if not scores.reuses_keys:
            self.last_with[scores.window], self.layer = self.layer, self.layer + 1
        return self.last_with[scores.window]


class Packed(Layout):
    """Sequences in one row without padding, as `pack` lays them out."""

    is_decoding = False

    def __init__(
        self,
        ids: list[int],
        positions: list[int],
        segments: list[Segment],
        paths: dict[int, np.ndarray],  # by sequence: its tokens' indices in the row
        device: torch.device,
        kernel: str,  # a key of PLANS
        start: int = 0,  # in prefill, the tokens before these, whose K and V are `recorded`
        recorded: list[Any] | None = None,  # a list collects each layer's K and V: (T, Hkv, D)
        states: dict[int, list[Tensor]] | None = None,  # by a token, each layer's state after it
    ) -> None:
        self.device, self.kernel, self.segments, self.paths = device, kernel, segments, paths
        self.ids = self.tensor(ids)[None]  # (1, T)
        self.positions = self.tensor(positions)[None]  # (1, T)
        self.start, self.total = start, start + len(ids)
        self.recorded, self.states = recorded, {} if states is None else states
        self.plans: dict[Any, Any] = {}
        self.begin_pass()

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values), dtype=torch.long, device=self.device)

    def inputs(self) -> dict[str, Any]:
        """For the model, beside the ids. Given a count to keep, Gemma 4 would slice its masks."""
        return {"position_ids": self.positions, "layout": self, "logits_to_keep": slice(None)}

    def planned(self, plan: Any, *args: Any) -> Any:
        """Once for a row, since all its layers follow the same indices."""
        if (plan, *args) not in self.plans:
            self.plans[plan, *args] = plan(self, *args)
        return self.plans[plan, *args]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))  # (1, H, T, D) -> (T, H, D)
        if self.recorded is not None:
            layer = self.next_cache(scores)
            if layer == len(self.recorded):
                self.recorded.append(tuple(x.new_empty(self.total, *x.shape[1:]) for x in (k, v)))
            for whole, new in zip(self.recorded[layer], (k, v), strict=True):
                whole[self.start : self.start + len(q)] = new
            k, v = self.recorded[layer]
        is_suited = layer_kinds.suits(self.kernel, q.shape[-1], scores)
        plan = PLANS[self.kernel] if is_suited else SdpaPlan
        return self.planned(plan).attend(q, k, v, scores)[None]

    def pieces(self, budget: int) -> Iterator["Packed"]:
        """For prefill: the row, `budget` tokens a pass. Each reads the K and V recorded so far."""
        if self.recorded is None:
            self.recorded = []
        if self.total - self.start <= budget:
            yield self
            return
        ids, positions = self.ids[0].tolist(), self.positions[0].tolist()
        for start in range(self.start, self.total, budget):
            stop, segments = start + budget, []
            for path, new in self.segments:
                if path[-1] >= start and path[-new] < stop:
                    seen, first = path[path < stop], max(path[-new], start)
                    segments.append(Segment(seen, int(seen[-1] - first) + 1))
            here = slice(start - self.start, stop - self.start)
            tokens = ids[here], positions[here], segments, self.paths
            piece = Packed(*tokens, self.device, self.kernel, start, self.recorded, self.states)
            piece.total = self.total  # the first piece makes room for all
            yield piece


def pack(
    sequences: Sequence[list[int]], device: torch.device, kernel: str, multiple: int = 1
) -> Packed:
    """One row, in which every shared beginning is stored once.

    Sorted, each sequence shares a beginning with the one before it and adds the rest. That covers
    a group's prompt, the instructions that all prompts open with, and replies that start alike:

        sequences   P P P a a     row         P P P a a b b b c
                    P P P b b b   positions   0 1 2 3 4 3 4 5 4
                    P P P b c     paths       0 1 2 3 4,  0 1 2 5 6 7,  0 1 2 5 8
    """
    ids: list[int] = []
    positions: list[int] = []
    segments, paths = [], {}
    previous: list[int] = []
    path = np.arange(0)
    for index, sequence in sorted(enumerate(sequences), key=lambda item: item[1]):
        shared = common_length(previous, sequence)
        new = len(sequence) - shared
        path = np.concatenate([path[:shared], np.arange(len(ids), len(ids) + new)])
        ids += sequence[shared:]
        positions += range(shared, len(sequence))
        paths[index], previous = path, sequence
        if new:
            segments.append(Segment(path, new))
    if spare := -len(ids) % multiple:  # a text that nothing reads makes T a multiple of that
        segments.append(Segment(np.arange(len(ids), len(ids) + spare), spare))
        ids, positions = ids + [0] * spare, positions + list(range(spare))
    return Packed(ids, positions, segments, paths, device, kernel)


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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(
            q,
            k.index_select(0, self.keys),
            v.index_select(0, self.keys),
            **self.lengths,
            softmax_scale=scores.scale,
            causal=True,
            window_size=(-1, -1) if scores.window is None else (scores.window - 1, 0),
            **({"softcap": scores.cap} if scores.cap else {}),  # since flash-attn 2.6
        )


class VarlenPlan(FlashPlan):
    """The same kernel as torch ships it, which needs nothing built."""

    def __init__(self, layout: Packed) -> None:
        super().__init__(layout)
        # torch 2.11 takes grouped heads without this argument, and later versions only with it.
        has_switch = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
        self.grouped: Any = {"enable_gqa": True} if has_switch else {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor:
        window = scores.window
        output: Any = varlen.varlen_attn(
            q,
            k.index_select(0, self.keys),
            v.index_select(0, self.keys),
            *self.lengths.values(),
            scale=scores.scale,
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
        self.masks: dict[Any, list[Tensor]] = {}  # shared by the layers that weigh alike

    def mask(self, queries: Tensor, keys: Tensor, window: int | None, sinks: bool) -> Tensor:
        # Key j of a path has position j, so padding lies in every query's future.
        key_positions = torch.arange(keys.shape[1], device=keys.device)
        distance = self.positions[queries][:, None, :, None] - key_positions
        mask = causal_mask(distance, window)  # (B, 1, Q, K)
        return F.pad(mask, (0, 1)) if sinks else mask  # a sink is a last key that all see

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor:
        kind = scores.window, scores.sinks is not None
        if kind not in self.masks:
            self.masks[kind] = [aligned(self.mask(*b, *kind), q.dtype) for b in self.blocks]
        if q.device.type != "cpu":  # there, fused kernels take a mask or grouped heads, not both
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        outputs = []
        for (queries, keys), mask in zip(self.blocks, self.masks[kind], strict=True):
            block = take(q, queries), take(k, keys), take(v, keys), mask
            if scores.is_plain:
                output = F.scaled_dot_product_attention(
                    *block, scale=scores.scale, enable_gqa=q.shape[1] != k.shape[1]
                )
            else:
                output = layer_kinds.attention(*block, scores)
            outputs.append(output.transpose(1, 2).flatten(0, 1))  # (B * Q, H, D)
        return torch.cat(outputs).index_select(0, self.row_order)


PLANS: dict[str, Any] = {"flash": FlashPlan, "varlen": VarlenPlan, "sdpa": SdpaPlan}
FLASH_KERNELS = ("flash", "varlen")  # flash-attn's, and torch's


def cache_width(lm: Any) -> int:
    """About how many numbers the keys and values of one token are, in all layers."""
    text, total = lm.config.get_text_config(), 0
    kinds = getattr(text, "layer_types", None)
    # Those have a state instead. Other recurrent layers count as attention, for want of its size.
    keyless = layer_kinds.layer_types(lm)
    own = getattr(text, "num_hidden_layers", 0) - (getattr(text, "num_kv_shared_layers", 0) or 0)
    for index in range(own):
        if kinds and kinds[index] in keyless:
            continue
        layer = text.per_layer_config[index] if text.is_heterogeneous else text
        heads = getattr(layer, "num_attention_heads", 0)  # none in a state-space model
        size = heads and (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
        total += 2 * (getattr(layer, "num_key_value_heads", 0) or heads) * size
    return total


def patch(lm: Any) -> None:
    """From here on, the model's attention layers call `shared_attention`."""
    AttentionInterface.register(NAME, shared_attention)
    AttentionMaskInterface.register(NAME, layer_window)
    switch(lm, NAME)


def switch(lm: Any, implementation: str) -> None:
    """Of the text part alone. Gemma 4's audio tower, for one, has no SDPA to go back to."""
    lm.set_attn_implementation({"": implementation, "text_config": implementation})


@torch.compiler.disable  # layouts differ from pass to pass, so a layer is compiled around this
def shared_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    *,
    layout: Any = None,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """What each attention layer calls. In place of a mask, it gets the layer's window."""
    if layout is None:
        raise Unsupported("the model does not pass the layout on to its attention layers")
    if not isinstance(attention_mask, int | None):
        raise Unsupported("the model builds its own attention mask")
    device = query.device.type
    if torch.is_autocast_enabled(device):  # rotary embeddings leave Q and K in fp32
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    scores = Scores(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=attention_mask,
        cap=extras.get("softcap"),
        sinks=extras.get("s_aux"),
        reuses_keys=getattr(module, "is_kv_shared_layer", False),
    )
    return layout.attend(query, key, value, scores), None


def layer_window(*, local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for mask building. It drops padding masks, so padded rows need stock attention."""
    return local_size


def check_architecture(lm: Any) -> None:
    """Refuse what a short comparison could miss, because it may differ only far into a text."""
    config = lm.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"} - layer_kinds.layer_types(lm):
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


def rope_switches(config: Any) -> set[int]:
    """Under LongRoPE, a pass over a longer text than this has other rotary frequencies for all.

    Dynamic scaling changes them too, but only past the model's context, where no text goes.
    """
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    kinds = [rope, *(kind for kind in rope.values() if isinstance(kind, dict))]  # by layer type
    scaled = [kind for kind in kinds if kind.get("rope_type") == "longrope"]
    switches = {kind["original_max_position_embeddings"] for kind in scaled}
    return {switch for switch in switches if switch < text.max_position_embeddings}
