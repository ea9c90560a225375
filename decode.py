"""Our own decoder: the `shared` sampler, its caches of keys and values, and its CUDA graphs.

`Decoding` keeps a prompt's keys and values once for its group. `Slots` has fixed shapes, so that a
step can be replayed from a graph, for as long as the run lasts, and its replies can come, wait and
go one by one. Both are layouts, as attention.py has them.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import distributed
import layer_kinds
from attention import (
    FLASH_KERNELS,
    Layout,
    Packed,
    Segment,
    Unsupported,
    aligned,
    causal_mask,
    pack,
    pad_indices,
    take,
)
from config import RolloutConfig
from layer_kinds import Scores
from model import Policy
from rollout import (
    Job,
    ModelSampler,
    Request,
    Respond,
    Sampling,
    awaiting,
    draw,
    going_on,
    longest_prompt,
)
from support.console import say
from support.fusion import compiled_layer
from support.linear import replaced
from support.precision import room_for

FEWEST_SLOTS = 8  # fewer rows make a step no faster, and each size needs a graph of its own
STOP_CHECK = 16  # tokens between two waits for the device, in fixed-shape decoding
HEADROOM = 1.125  # slots are made for longer prompts than they meet, since new ones need new graphs
NARROWEST = 64  # tokens that `Ragged` attends over
MOST_FED = 16  # tokens of an answer that it leaves to its decoding passes

Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # see SharedSampler.next_tokens


def close_gaps(rows: list[int], caches: list[Tensor]) -> list[int]:
    """Move the last of `rows` into the gaps between the first, and return the new order."""
    gaps = sorted(set(range(len(rows))) - set(rows))
    moved = rows[len(rows) - len(gaps) :]
    order = list(range(len(rows)))
    for gap, row in zip(gaps, moved, strict=True):
        order[gap] = row
    if gaps:
        target, source = torch.tensor([gaps, moved], device=caches[0].device)
        for cache in caches:
            cache[target] = cache[source]
    return order


def states_after(prefill: Packed, prompts: Iterable[int]) -> Iterator[Tensor]:
    """For each recurrent layer, its states after these prompts: (N, ...)."""
    by_prompt = [prefill.states.get(prefill.paths[prompt][-1], []) for prompt in prompts]
    return map(torch.stack, zip(*by_prompt, strict=True))


class Decoder(Layout):
    """One new token for each of `size` rows."""

    size: Any
    states: list[Tensor]  # by recurrent layer: (rows, ...), in fp32

    @torch.compiler.disable  # the count differs from layer to layer
    def next_state(self) -> Tensor:
        self.recurrent_layer += 1
        return self.states[self.recurrent_layer - 1][: self.size]


class Decoding(Decoder):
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
        prompts = np.repeat(range(len(replies)), replies)
        self.states = list(states_after(prefill, prompts))
        self.prompt = prefill.tensor(prompts)  # (N,)
        self.sample = prefill.tensor([sample for count in replies for sample in range(count)])
        self.size, self.samples = sum(replies), max(replies)  # N and S
        self.is_full = min(replies) == max(replies)  # S replies to each prompt, still in order
        self.length = 0  # tokens of each reply in the cache

    def advance(self) -> Tensor:
        """Begin the next forward pass, and return the positions of its tokens, (N, 1)."""
        self.length += 1
        self.begin_pass()
        return (self.prompt_lengths[self.prompt] + self.length - 1)[:, None]

    def keep(self, rows: list[int]) -> list[int]:
        """Drop all replies but `rows`, and return their new order."""
        if len(rows) == self.size:
            return rows
        written = [x[:, :, : self.length] for x in chain(*self.reply_cache)]
        order = close_gaps(rows, written + self.states)
        self.prompt, self.sample = self.prompt[order], self.sample[order]
        self.size, self.is_full = len(rows), False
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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor:
        layer, window = self.next_cache(scores), scores.window
        prompt_k, prompt_v = self.prompt_cache[layer]
        reply_k, reply_v = (x[: len(q), :, : self.length] for x in self.reply_cache[layer])
        reply_k[:, :, -1:], reply_v[:, :, -1:] = k, v
        if window not in self.masks:
            self.masks[window] = self.mask(window)

        q = (q[:, :, 0].float() * scores.scale).unflatten(1, (k.shape[1], -1))  # (N, Hkv, R, D)
        with torch.autocast(q.device.type, enabled=False):
            products = self.times_prompt(q, prompt_k.float().mT), q @ reply_k.float().mT
        weights = layer_kinds.weigh(torch.cat(products, -1), self.masks[window], scores).to(v.dtype)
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


class Slots(Decoder):
    """One new token for each of N slots, in a step that a CUDA graph can replay.

    A slot holds a reply with its own copy of the prompt. Lengths live on the device, so while N
    stays, every step runs the same operations on the same memory. N is a power of two, or all the
    slots; those of its rows that hold no reply are computed too, and ignored.
    """

    def __init__(self, count: int, capacity: int, prefill: Packed, dtype: torch.dtype) -> None:
        """`prefill` is any that has been run. It shows what each layer keeps of a token."""
        assert prefill.recorded is not None
        self.count, self.capacity, self.flash = count, capacity, prefill.kernel in FLASH_KERNELS
        self.shapes = [x[0].expand(count, capacity, -1, -1) for x in chain(*prefill.recorded)]
        self.state_shapes = [x.expand(count, *x.shape[1:]) for x in states_after(prefill, [0])]
        self.cache: list[list[Tensor]] = []  # by layer, K and V: (count, capacity, Hkv, D)
        self.dtype, self.states = dtype, []
        self.numbers = torch.arange(count + 1, dtype=torch.int32, device=prefill.device)
        self.starts = self.numbers * capacity  # of each slot, in the flattened cache
        self.lengths = torch.zeros_like(self.numbers[1:])
        self.moves = torch.ones_like(self.lengths)  # what a pass adds to them: see `holding`
        self.filled = 0  # the first slots hold the replies

    @contextmanager
    def allocated(self) -> Iterator[None]:
        """The cache exists only in the block, so that the update can have its memory."""
        # Zeros, since a masked key still counts if it is NaN.
        zeros = [x.zero_() for x in room_for(self.shapes, self.dtype)]
        self.cache = [zeros[first : first + 2] for first in range(0, len(zeros), 2)]
        self.states = [x.zero_() for x in room_for(self.state_shapes, torch.float32)]
        del zeros
        try:
            self.keep([])
            yield
        finally:
            self.cache, self.states = [], []

    def size_for(self, replies: int) -> int:
        return min(self.count, max(FEWEST_SLOTS, 1 << (replies - 1).bit_length()))

    @property
    def size(self) -> int:
        return self.size_for(self.filled)

    def admit(self, prefill: Packed, prompts: list[int]) -> None:
        """Take in a reply that goes on from each of these recorded texts, in the next slots."""
        assert prefill.recorded is not None
        paths = [prefill.paths[prompt] for prompt in prompts]
        index = prefill.tensor(pad_indices(paths))
        rows = slice(self.filled, self.filled + len(paths))
        for cache, recorded in zip(chain(*self.cache), chain(*prefill.recorded), strict=True):
            cache[rows, : index.shape[1]] = recorded[index]
        for states, new in zip(self.states, states_after(prefill, prompts), strict=True):
            states[rows] = new
        self.lengths[rows], self.filled = prefill.tensor([len(path) for path in paths]), rows.stop

    def keep(self, rows: list[int]) -> list[int]:
        """Free all slots but `rows`, and return their new order."""
        order = close_gaps(rows, [self.lengths, *chain(*self.cache), *self.states])
        self.filled = len(rows)
        self.lengths[self.filled :] = 0  # so that idle rows are cheap, and stay in their slots
        return order

    @property
    def most_fed(self) -> int:
        """A longer answer is not left to the decoding passes, but `read`."""
        return self.size

    @contextmanager
    def holding(self, lengths: list[int], idle: list[int]) -> Iterator[None]:
        """In the block, rows go on from these lengths, but the `idle` ones stay as they are."""
        self.lengths[: self.filled] = self.lengths.new_tensor(lengths)
        rows = torch.tensor(idle, dtype=torch.long, device=self.lengths.device)
        before = [states[rows] for states in self.states]
        self.moves.index_fill_(0, rows, 0)
        try:
            yield
        finally:
            self.moves.fill_(1)
        for states, kept in zip(self.states, before, strict=True):
            states[rows] = kept

    def read(self, row: int, known: int, ids: list[int], policy: Policy, budget: int) -> Tensor:
        """Add ids after a slot's first `known` tokens, as prefill does, and return the logits."""
        path, positions = np.arange(known + len(ids)), list(range(known, known + len(ids)))
        text = ids, positions, [Segment(path, len(ids))], {0: path}
        recorded = [[x[row, : len(path)] for x in layer] for layer in self.cache]  # views
        before = {known - 1: [states[row] for states in self.states]}
        packed = Packed(*text, policy.device, policy.kernel or "sdpa", known, recorded, before)
        last = last_states(policy, packed, [path[-1]], budget)
        for states, new in zip(self.states, states_after(packed, [0]), strict=True):
            states[row] = new[0]
        return policy.logits(last)

    def advance(self) -> Tensor:
        """Begin the next forward pass, and return the positions of its tokens, (N, 1)."""
        self.positions = self.lengths[: self.size].long()
        self.written = self.starts[: self.size] + self.positions
        self.used = self.lengths[: self.size] + 1
        self.lengths[: self.size].add_(self.moves[: self.size])
        self.begin_pass()
        return self.positions[:, None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor:
        rows, q, window = len(q), q[:, :, 0], scores.window  # (N, H, D)
        keys, values = (cache[:rows] for cache in self.cache[self.next_cache(scores)])
        if not scores.reuses_keys:
            keys.flatten(0, 1).index_copy_(0, self.written, k[:, :, 0])
            values.flatten(0, 1).index_copy_(0, self.written, v[:, :, 0])
        if self.flash and layer_kinds.suits("varlen", q.shape[-1], scores._replace(sinks=None)):
            # The operator under varlen_attn, which lacks seqused_k in torch 2.11.
            left, right = (-1, -1) if window is None else (window - 1, 0)
            output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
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
                scale=scores.scale,
                window_size_left=left,
                window_size_right=right,
                seqused_k=self.used,
            )
            return layer_kinds.less_sinks(output, logsumexp, scores)[:, None]
        if window not in self.masks:
            distance = self.positions[:, None] - torch.arange(self.capacity, device=q.device)
            self.masks[window] = aligned(causal_mask(distance, window)[:, None, None], q.dtype)
        return self.attend_to(q, keys, values, self.masks[window], scores)

    def attend_to(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scores: Scores) -> Tensor:
        seen = k.transpose(1, 2), v.transpose(1, 2), mask
        if not scores.is_plain:
            return layer_kinds.by_products(q[:, :, None], *seen, scores).transpose(1, 2)
        q = q.unflatten(1, (k.shape[2], -1))  # (N, Hkv, R, D): the heads of one K/V, as queries
        output = F.scaled_dot_product_attention(q, *seen, scale=scores.scale)
        return output.flatten(1, 2)[:, None]  # (N, 1, H, D)


class Ragged(Slots):
    """Slots without graphs, whose memory and work go by the replies and tokens that they hold."""

    def __init__(
        self, count: int, longest: int, prefill: Packed, dtype: torch.dtype, has_turns: bool
    ) -> None:
        super().__init__(count, 1, prefill, dtype)
        self.longest, self.has_turns = longest, has_turns

    def size_for(self, replies: int) -> int:
        return replies

    @property
    def most_fed(self) -> int:
        return MOST_FED

    def width_for(self, tokens: int) -> int:
        return min(self.longest, max(NARROWEST, 1 << (tokens - 1).bit_length()))

    def make_room(self, tokens: int) -> None:
        if (more := self.width_for(tokens) - self.capacity) > 0:
            for layer in self.cache:
                layer[:] = [F.pad(x, (0, 0, 0, 0, 0, more)) for x in layer]
            self.capacity += more
            self.starts = self.numbers * self.capacity

    def admit(self, prefill: Packed, prompts: list[int]) -> None:
        self.make_room(max(len(prefill.paths[prompt]) for prompt in prompts))
        super().admit(prefill, prompts)

    def read(self, row: int, known: int, ids: list[int], policy: Policy, budget: int) -> Tensor:
        self.make_room(known + len(ids))
        return super().read(row, known, ids, policy, budget)

    def advance(self) -> Tensor:
        lengths, by_width = (self.lengths[: self.size] + 1).tolist(), defaultdict(list)
        for row, length in enumerate(lengths):
            by_width[self.width_for(length)].append(row)
        self.make_room(max(lengths))
        self.parts = []
        for width, rows in by_width.items():
            if self.has_turns:  # a shape changes rounding, so none may go by the other rows
                span = slice(0, self.size)
            else:
                span, width = slice(rows[0], rows[-1] + 1), max(lengths[row] for row in rows)
            self.parts.append((width, span, torch.tensor(rows, device=self.lengths.device)))
        return super().advance()

    def attend_to(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scores: Scores) -> Tensor:
        """To compute the rows between those of one width costs less than to copy their keys."""
        output = q.new_empty(len(q), 1, q.shape[1], v.shape[-1])
        for width, span, rows in self.parts:
            seen = k[span, :width], v[span, :width], mask[span, ..., :width]
            output[rows] = super().attend_to(q[span], *seen, scores)[rows - span.start]
        return output


class SharedSampler(ModelSampler):
    """A prefill for a batch's prompts, then a token a pass for the replies still going.

    `run` is the one decoding loop. Under rollout.static it gets a layout and a step of fixed
    shapes. In slots, it returns whenever a new reply can take a finished one's place.
    """

    joins_layers = True

    def __init__(
        self, policy: Policy, tokenizer: Any, config: RolloutConfig, budget: int | None
    ) -> None:
        super().__init__(policy, tokenizer, config, budget)
        self.is_static = config.is_static_on(policy.device.type)
        self.slots: Slots | None = None  # under rollout.static, those of the last job
        self.graphs = Graphs() if policy.device.type == "cuda" else None

    def cache_dtype(self) -> torch.dtype:
        return self.policy.dtype

    def write(
        self, groups: list[list[Request]], sampling: Sampling, respond: Respond | None = None
    ) -> None:
        if not (going := going_on(groups)):
            return
        if respond:  # users' code
            respond = torch.autocast(self.policy.device.type, enabled=False)(respond)
        with self.job_for(groups, sampling) as job:
            if self.is_static:  # for finished replies too, so that a resumed run has as many slots
                self.slots = self.slots_for(groups, job)
                self.decode_in_slots(self.slots, going, job, respond)
            elif respond or any(group[0].reply.ids for group in going):
                count = min(job.batch, sum(map(len, going)))
                sizes = count, longest_prompt(going) + len(going[0][0].draws), self.one_token(job)
                slots = Ragged(*sizes, self.cache_dtype(), has_turns=respond is not None)
                self.decode_in_slots(slots, going, job, respond)
            else:
                for batch in distributed.pack(going, job.batch):
                    self.decode(batch, job)

    def slots_for(self, groups: list[list[Request]], job: Job) -> Slots:
        """The last job's if they will do, so that their graphs stay. New ones serve it too."""
        slots, reply = self.slots, len(groups[0][0].draws)
        replies, prompt = sum(map(len, groups)), longest_prompt(groups)
        if slots:
            replies = max(replies, slots.count)
        if slots and prompt + reply <= slots.capacity:
            prompt = slots.capacity - reply
            # Free memory varies a little, and is not taken to the last byte.
            if 1 / HEADROOM <= self.batch_size(replies, prompt) / slots.count <= HEADROOM:
                return slots
        else:
            prompt = int(HEADROOM * prompt) + STOP_CHECK
        count = self.batch_size(replies, prompt)
        return Slots(count, prompt + reply, self.one_token(job), self.cache_dtype())

    def one_token(self, job: Job) -> Packed:
        row = pack([[0]], self.policy.device, self.policy.kernel or "sdpa")
        last_states(self.policy, row, [0], job.budget)
        return row

    def decode(self, groups: list[list[Request]], job: Job) -> None:
        prompts = self.begin(groups, job)
        requests = [request for group in groups for request in group]
        layout = Decoding(prompts, [len(group) for group in groups], len(requests[0].draws))
        del prompts  # the layout has its own copy of their K and V
        self.run(layout, partial(self.next_tokens, layout, job.sampling), requests, job)

    def decode_in_slots(
        self, slots: Slots, groups: list[list[Request]], job: Job, respond: Respond | None
    ) -> None:
        count = slots.count
        step: Step = partial(self.next_tokens, slots, job.sampling)
        with slots.allocated():
            if self.graphs and self.is_static:
                step = self.graphs.replayed(step, self.policy, slots, job.sampling)
            running: list[Request] = []
            for batch in distributed.pack(groups, count):
                prompts = self.begin(batch, job)
                waiting = [(index, r) for index, group in enumerate(batch) for r in group]
                while waiting:
                    running = self.run(slots, step, running, job, respond, until=count - 1)
                    free = count - len(running)
                    entering, waiting = waiting[:free], waiting[free:]
                    slots.admit(prompts, [index for index, _ in entering])
                    running += [request for _, request in entering]
                del prompts  # before the next batch's are recorded
            self.run(slots, step, running, job, respond)

    def begin(self, groups: list[list[Request]], job: Job) -> Packed:
        """Read each group's context, and draw the tokens that follow it."""
        contexts, logits = prefill(self.policy, groups, job.budget)
        self.work["passes"] += math.ceil(contexts.total / job.budget) - 1  # `step` counts one
        requests = [request for group in groups for request in group]
        for request in requests:
            request.cached = len(request.reply.ids)
        group_of = [index for index, group in enumerate(groups) for _ in group]
        self.step(requests, logits[group_of], job.sampling)
        return contexts

    def run(
        self,
        layout: Decoding | Slots,
        step: Step,
        requests: list[Request],
        job: Job,
        respond: Respond | None = None,
        until: int = 0,
    ) -> list[Request]:
        """Decode the layout's replies until no more than `until` are left, and return those."""
        # A recurrent layer's state cannot be taken back to where a turn ended.
        most = STOP_CHECK if self.is_static and not (respond and layout.states) else 1
        while True:
            rows = [i for i, r in enumerate(requests) if r.goes_on or (respond and r.awaits_answer)]
            # With turns, the clock decides who leaves first. Kernels round by the number of rows
            # and by a row's place, so all stay until the last is done.
            if respond and rows:
                rows = list(range(len(requests)))
            requests = [requests[row] for row in layout.keep(rows)]
            if len(requests) <= until:
                return requests
            if respond and isinstance(layout, Slots):
                self.take_answers(layout, requests, job, respond)
                lengths = [len(request.prompt) + request.cached for request in requests]
                idle = [row for row, request in enumerate(requests) if not request.goes_on]
                with layout.holding(lengths, idle):
                    self.decode_some(step, requests, layout.size, most)
            else:
                self.decode_some(step, requests, layout.size, most)

    def take_answers(
        self, slots: Slots, requests: list[Request], job: Job, respond: Respond
    ) -> None:
        """Those that have come, or the first to come if all wait."""
        if waiting := awaiting(requests):
            respond(waiting, 0 if any(request.goes_on for request in requests) else math.inf)
        for row, request in enumerate(requests):
            unread = request.reply.ids[request.cached :]  # its turn's last id, and the answer
            if request.goes_on and len(unread) - 1 > min(slots.most_fed, job.budget):
                known = len(request.prompt) + request.cached
                logits = slots.read(row, known, unread, self.policy, job.budget)
                self.work["passes"] += math.ceil(len(unread) / job.budget) - 1
                request.cached += len(unread)
                self.step([request], logits, job.sampling)

    def decode_some(self, step: Step, requests: list[Request], size: int, most: int) -> None:
        """Up to `most` passes. A row reads the ids that it is behind by, then those it draws."""
        going = [(row, request) for row, request in enumerate(requests) if request.goes_on]
        if not going:
            return
        rows = [row for row, _ in going]
        steps = min(most, *(request.limit - request.cached - 1 for _, request in going))
        # Idle rows get any input. -1 stands for the token that the pass before has drawn.
        given, draws = np.zeros((steps, size), np.int64), np.zeros((steps, size), np.float32)
        given.T[rows] = [(r.reply.ids[r.cached :] + [-1] * steps)[:steps] for _, r in going]
        draws.T[rows] = [r.draws[r.cached + 1 : r.cached + 1 + steps] for _, r in going]
        drawn: list[tuple[Tensor, Tensor]] = []
        inputs = (torch.from_numpy(x).to(self.policy.device) for x in (given, draws))
        for tokens, uniform in zip(*inputs, strict=True):
            if drawn:
                tokens = torch.where(tokens < 0, drawn[-1][0], tokens)
            drawn.append(step(tokens, uniform))
        self.work.update(passes=steps, rows=steps * size)
        # The host waits here, and cuts what follows a stop.
        ids, logprobs = (torch.stack(x, dim=1).tolist() for x in zip(*drawn, strict=True))
        for row, request in going:
            for token, logprob in zip(ids[row], logprobs[row], strict=True):
                request.cached += 1
                is_new = request.cached == len(request.reply.ids)
                if is_new and not self.extend(request, token, logprob):
                    break

    def next_tokens(
        self, layout: Decoding | Slots, sampling: Sampling, tokens: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From each row's last token and a random number, the next token and its log-prob."""
        policy, ids = self.policy, tokens[:, None]  # (N, 1)
        # Without a mask, transformers would read the positions back, to look for packed texts.
        inputs = {"position_ids": layout.advance(), "attention_mask": torch.ones_like(ids)}
        layers = policy.layers() if self.is_compiled else []
        with replaced({layer: partial(compiled_layer, layer) for layer in layers}):
            states = policy.states(ids, **inputs, layout=layout)
        return draw(policy.logits(states[:, 0]), uniform, sampling, self.is_compiled)


def prefill(policy: Policy, groups: list[list[Request]], budget: int) -> tuple[Packed, Tensor]:
    """The groups' contexts with their K and V recorded, and the logits that follow each."""
    row = pack([group[0].context for group in groups], policy.device, policy.kernel or "sdpa")
    states = last_states(policy, row, [row.paths[i][-1] for i in range(len(groups))], budget)
    return row, policy.logits(states)


def last_states(policy: Policy, row: Packed, ends: list[int], budget: int) -> Tensor:
    """Run the row, which records its K and V, and return the final states at these indices."""
    distinct, order = np.unique(ends, return_inverse=True)
    last = []
    for piece in row.pieces(budget):
        states = policy.states(piece.ids, **piece.inputs())[0]
        here = distinct - piece.start
        last.append(states[row.tensor(here[(here >= 0) & (here < len(states))])])
    return torch.cat(last)[row.tensor(order)]


class Graphs:
    """Replays a step from a CUDA graph: one launch a token, where Python would make hundreds.

    A graph reads fixed addresses, so they all stay for as long as the weights and the cache come
    back to where they were. After the first update, the allocator sees to that.
    """

    def __init__(self) -> None:
        self.addresses: Any = None
        self.captured: list[torch.cuda.CUDAGraph] = []
        self.replays: dict[Sampling, dict[int, Step]] = {}  # by number of rows
        self.problem: str | None = None  # why some number has no graph

    def replayed(self, step: Step, policy: Policy, slots: Slots, sampling: Sampling) -> Step:
        """The step, from a graph wherever there can be one. The slots must be empty."""
        tensors = chain(policy.parameters(), policy.buffers(), *slots.cache, slots.states)
        addresses = slots, [tensor.data_ptr() for tensor in tensors]
        if addresses != self.addresses:
            for graph in self.captured:  # now, since it frees cuBLAS's workspace, which they share
                graph.reset()
            self.addresses, self.captured, self.replays = addresses, [], {}
        if sampling not in self.replays:
            self.replays[sampling] = self.capture_each_size(step, slots)
        replays = self.replays[sampling]
        return lambda tokens, uniform: replays.get(len(tokens), step)(tokens, uniform)

    def capture_each_size(self, step: Step, slots: Slots) -> dict[int, Step]:
        """The largest first: compiled kernels are tuned for it, and the others fit in its memory.

        Each stands alone. On some cards, experts wait for the device only when they have many rows.
        """
        replays = {}
        for size in sorted({slots.size_for(n + 1) for n in range(slots.count)}, reverse=True):
            slots.filled, zeros = size, slots.lengths.new_zeros(size)
            inputs = zeros.long(), zeros.float()
            step(*inputs)  # compilers and libraries may wait for the device in a first call
            try:
                replays[size] = self.capture(step, inputs)
            except (RuntimeError, Unsupported) as error:
                if distributed.is_out_of_memory(error):
                    raise
                if not self.problem:
                    self.problem = str(error).strip().partition("\n")[0] or type(error).__name__
                    say(f"warning: {size} rows are decoded without a CUDA graph: {self.problem}")
            slots.keep([])
        return replays

    def capture(self, step: Step, inputs: tuple[Tensor, Tensor]) -> Step:
        # A capture that meets a wait leaves CUDA in disorder, so look for one first.
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as seen, ExitStack() as after:
            after.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode("warn")
            step(*inputs)
        if waits := [w for w in seen if "called a synchronizing" in str(w.message)]:
            raise Unsupported(f"{waits[0].filename}:{waits[0].lineno} waits for the device")
        graph = torch.cuda.CUDAGraph()
        pool = self.captured[0].pool() if self.captured else None  # only one runs at a time
        # A capture that fails does not switch back from its stream.
        own_stream = torch.cuda.stream(torch.cuda.current_stream())
        # Only this thread's calls concern the capture: NCCL has one that goes on polling.
        with own_stream, torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            tokens, logprobs = step(*inputs)  # recorded, not run
        self.captured.append(graph)

        def replay(*new: Tensor) -> tuple[Tensor, Tensor]:
            for buffer, x in zip(inputs, new, strict=True):
                buffer.copy_(x)
            graph.replay()
            return tokens.clone(), logprobs.clone()

        return replay
