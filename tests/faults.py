"""Faults to plant in the fast paths. Each function returns a patch, to be used in a `with`."""

from unittest import mock

import attention
import decode
import layer_kinds
from model import Network

WINDOW_FAULTS = {  # what a layer uses, given its own window and the model's
    "wide": lambda own, _: own and own + 1,
    "narrow": lambda own, _: own and own - 1,
    "ignored": lambda own, _: None,
    "misplaced": lambda own, models: None if own else models,
}


def wrong_window(kind, fault, lm, only_flash=False):
    attend = kind.attend

    def planted(self, q, k, v, scores):
        if not only_flash or self.flash:
            window = WINDOW_FAULTS[fault](scores.window, lm.config.sliding_window)
            scores = scores._replace(window=window)
        return attend(self, q, k, v, scores)

    return mock.patch.object(kind, "attend", planted)


def shifted_positions(shift, where):
    """Of a row's tokens at the indices `where(row)`. Masks stay right."""
    inputs = attention.Packed.inputs

    def planted(row):
        positions = row.positions.clone()
        positions[0, where(row)] += shift
        return inputs(row) | {"position_ids": positions}

    return mock.patch.object(attention.Packed, "inputs", planted)


def shifted_in_training(shift):
    reply_states = Network.reply_states

    def planted(self, pairs):
        def replies(row):
            return list({i for n, pair in enumerate(pairs) for i in row.paths[n][len(pair[0]) :]})

        with shifted_positions(shift, replies):
            return reply_states(self, pairs)

    return mock.patch.object(Network, "reply_states", planted)


def shifted_in_decoding(kind, shift):
    advance = kind.advance
    return mock.patch.object(kind, "advance", lambda self: (advance(self) + shift).clamp(min=0))


def shifted_in_later_turns(shift):
    read = decode.Slots.read

    def planted(*args):
        with shifted_positions(shift, lambda _: slice(None)):
            return read(*args)

    return mock.patch.object(decode.Slots, "read", planted)


def with_leak(row, x, share):
    """Each segment's first token gets a share of the one before it in the row: (T, ...)."""
    if row.recorded is not None:
        return x
    first = row.tensor([path[-new] for path, new in row.segments[1:]])
    return x.index_add(0, first, share * (x[first - 1] - x[first]))


def leak_in_attention(kernel, share):
    attend = attention.Packed.attend

    def planted(row, q, k, v, scores):
        if row.kernel == kernel:
            v = with_leak(row, v.transpose(0, 2), share).transpose(0, 2)
        return attend(row, q, k, v, scores)

    return mock.patch.object(attention.Packed, "attend", planted)


def leak_in_convolution(share):
    convolve = layer_kinds.packed_convolution

    def planted(row, x, *rest):
        return convolve(row, with_leak(row, x, share), *rest)

    return mock.patch.object(layer_kinds, "packed_convolution", planted)


def leak_in_state(share):
    scan = layer_kinds.packed_delta_rule

    def planted(row, q, k, v, *rest):
        return scan(row, q, k, with_leak(row, v, share), *rest)

    return mock.patch.object(layer_kinds, "packed_delta_rule", planted)


def state_lost_after(chunks):
    scan = layer_kinds.chunked_scan

    def planted(spans, state, q, k, v, g, beta):
        if later := spans.tokens.split(spans.sizes)[chunks:]:
            g = g.index_fill(0, later[0][:, 0], -30.0)  # the first token keeps none of it
        return scan(spans, state, q, k, v, g, beta)

    return mock.patch.object(layer_kinds, "chunked_scan", planted)


def leak_in_decoding(kind, only_flash=False):
    """In one step of a batch, each reply stores the key and value of another row's token."""
    advance, attend = kind.advance, kind.attend

    def counted(self):
        self.steps = getattr(self, "steps", 0) + 1
        return advance(self)

    def planted(self, q, k, v, scores):
        if self.steps == 2 and (not only_flash or self.flash):
            k, v = k.roll(1, 0), v.roll(1, 0)
        return attend(self, q, k, v, scores)

    return mock.patch.multiple(kind, advance=counted, attend=planted)


def leak_in_decoded_states(dimensions):
    """Each reply has a tenth of another's state: a convolution's has 3, a delta rule's 4."""
    next_state = decode.Decoder.next_state

    def planted(self):
        state = next_state(self)
        return state.lerp_(state.roll(1, 0), 0.1) if state.dim() == dimensions else state

    return mock.patch.object(decode.Decoder, "next_state", planted)
