"""Faults to plant in the fast paths. Each function returns a patch, to be used in a `with`."""

import inspect
from unittest import mock

import attention
import decode
from model import Network

WINDOW_FAULTS = {  # what a layer uses, given its own window and the model's
    "wide": lambda own, _: own and own + 1,
    "narrow": lambda own, _: own and own - 1,
    "ignored": lambda own, _: None,
    "misplaced": lambda own, models: None if own else models,
}


def wrong_window(kind, fault, lm, only_flash=False):
    attend = kind.attend

    def planted(self, *args, **options):
        call = inspect.signature(attend).bind(self, *args, **options)
        if not only_flash or self.flash:
            windows = call.arguments["window"], lm.config.sliding_window
            call.arguments["window"] = WINDOW_FAULTS[fault](*windows)
        return attend(*call.args, **call.kwargs)

    return mock.patch.object(kind, "attend", planted)


def shifted_in_training(shift):
    """The positions of the replies' tokens. Masks stay right."""
    run_body, pack = Network.run_body, attention.pack

    def planted(self, pairs):
        def shifted(*args):
            layout = pack(*args)
            layout.positions = layout.positions.clone()
            replies = {i for n, pair in enumerate(pairs) for i in layout.paths[n][len(pair[0]) :]}
            layout.positions[0, list(replies)] += shift
            return layout

        with mock.patch.object(attention, "pack", shifted):
            return run_body(self, pairs)

    return mock.patch.object(Network, "run_body", planted)


def shifted_in_decoding(kind, shift):
    advance = kind.advance
    return mock.patch.object(kind, "advance", lambda self: (advance(self) + shift).clamp(min=0))


def shifted_in_later_turns(shift):
    continued = decode.History.continued

    def planted(*args):
        row = continued(*args)
        pieces = row.pieces

        def shifted(budget):
            for piece in pieces(budget):
                piece.positions = piece.positions + shift
                yield piece

        row.pieces = shifted
        return row

    return mock.patch.object(decode.History, "continued", planted)


def leak_in_training(plan, share=1.0):
    """A sequence's first value of its own has a share of its neighbour's last."""
    attend = attention.Packed.attend

    def planted(self, q, k, v, *args, **options):
        if type(self.plan) is plan and self.recorded is None:
            first = self.tensor([path[-new] for path, new in self.segments[1:]])
            v = v.index_add(2, first, share * (v[:, :, first - 1] - v[:, :, first]))
        return attend(self, q, k, v, *args, **options)

    return mock.patch.object(attention.Packed, "attend", planted)


def leak_in_decoding(kind, only_flash=False):
    """In one step of a batch, each reply stores the key and value of the next row's token."""
    advance, attend = kind.advance, kind.attend

    def counted(self):
        self.steps = getattr(self, "steps", 0) + 1
        return advance(self)

    def planted(self, q, k, v, *args, **options):
        if self.steps == 2 and (not only_flash or self.flash):
            k, v = k.roll(1, 0), v.roll(1, 0)
        return attend(self, q, k, v, *args, **options)

    return mock.patch.multiple(kind, advance=counted, attend=planted)
