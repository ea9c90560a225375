"""Partial rollouts (rollout.partial): a batch is written in lag + 1 pieces, one a step.

    lag 1      step 1            step 2       step 3
    writes     B1 all, B2 to ½   B2 on to 1   B3 on to 1       of rollout.max_tokens,
                                 B3 to ½      B4 to ½          in the same passes
    learns     B1                B2           B3

So the few long replies of a batch share their passes with the next one's. Each piece is written
with the newest weights, which read the earlier ones again, and each token keeps the log-prob of
the weights that wrote it. Lengths alone decide where a piece ends.
"""

import math
import sys
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import distributed
from environment import Turns
from episodes import Actor, Batch, Group, State, flatten
from harness import lag
from harness.lag import Batches, Sampled
from model import Policy
from reading.rows import Row
from rollout import Request, Sampling, awaiting
from support import console

RECENT_STEPS = 8  # dynamic sampling begins a batch with the most rounds that one of these needed


class Finishing(Actor):
    """The same actor, which draws a round from these written groups if they have it."""

    written: list[Group]

    def __init__(self, actor: Actor, written: list[Group]) -> None:
        vars(self).update(vars(actor), turns=actor.turns, written=written)

    def begin(self, rows: dict[int, Row], step: int, samples: int) -> list[Group]:
        own = [group for group in self.written if group[0].index in rows]
        return own or super().begin(rows, step, samples)


class Advance(NamedTuple):
    """This step's piece of each of these batches. The step's own is then whole, and is graded."""

    step: int
    in_flight: dict[int, Sampled]  # a new batch has no groups yet
    rounds: int  # to begin a new batch with

    def carry_out(self, actor: Actor, policy: Policy) -> Batches:
        config, rollout = actor.config, actor.config.rollout
        groups = actor.stops.attempt(self.groups, actor) or []
        limits = {
            due: math.ceil(rollout.max_tokens * (1 - Fraction(due - self.step, rollout.pieces)))
            for due in self.in_flight
        }
        groups = actor.generate_or_stop(groups, Sampling(rollout.temperature), limits)
        actor.stops.check()
        batches: Batches = {due: ([g for g in groups if g[0].step == due], []) for due in limits}
        if self.step in batches:
            written, state = batches[self.step][0], self.in_flight[self.step].state
            batches[self.step] = Finishing(actor, written).collect(self.step, state)
            if actor.turns:  # those of rounds that it did not need
                actor.turns.forget(episode.place for episode in flatten(written))
        return {due: lag.measured(batch, policy, config) for due, batch in batches.items()}

    def groups(self, actor: Actor) -> list[Group]:
        """This rank's, the oldest first."""
        rollout, groups = actor.config.rollout, list[Group]()
        place = distributed.rank(), distributed.world_size(), rollout.prompts
        for due, (batch, state) in sorted(self.in_flight.items()):
            begun, _ = lag.share_of(batch, *place)
            groups += with_dialogues(actor, actor.turns, begun) if actor.turns else begun
            for round_number in range(0 if begun else self.rounds):
                groups += actor.begin(actor.rows_of(due, round_number, state), due, rollout.samples)
        return groups


class InPieces(lag.Ahead):
    """What is in flight changes only once a piece is done, so a stop within it loses nothing."""

    def advance(self, step: int, dues: range, state: State, rounds: list[int]) -> Advance:
        in_flight = {due: self.in_flight.get(due, Sampled(([], []), state)) for due in dues}
        if isinstance(self, lag.Remote):  # a sampler's share is not that of any one trainer
            for due, own in in_flight.items():
                in_flight[due] = own._replace(batch=lag.merged(distributed.gather([own.batch])))
        return Advance(step, in_flight, max(rounds[-RECENT_STEPS:], default=1))

    def finish(self, step: int, dues: range, state: State) -> None:
        """Write pieces of these batches, and so the last of this step's."""
        self.keep(self.ask(self.advance(step, dues, state, self.rounds)), state)
        if self.config.algo.dynamic_sampling:
            drawn = sum(distributed.gather([len(self.in_flight[step].batch[0])]))
            self.rounds = [*self.rounds[-RECENT_STEPS:], drawn // self.config.rollout.prompts]

    def order_for(self, step: int, state: State) -> Advance:
        """The other pieces of the step that begins this batch, after `finish` has left them out."""
        now = step - self.config.rollout.lag
        return self.advance(now, range(now + 1, step + 1), state, self.rounds[:-1])


class Lagged(InPieces, lag.Lagged):
    def collect(self, step: int, state: State) -> Batch:
        self.finish(step, range(step, step + self.config.rollout.pieces), state)
        return self.in_flight.pop(step).batch


class Remote(InPieces, lag.Remote):
    """The trainers wait only for their batch's last piece. The others overlap their update."""

    def collect(self, step: int, state: State) -> Batch:
        self.finish(step, range(step, step + 1), state)
        return self.overlapped(step, state)


# --- Turns after a resume -------------------------------------------------------------------------
def with_dialogues(actor: Actor, turns: Turns, groups: list[Group]) -> list[Group]:
    """No checkpoint holds a user's environment, so a new one is taken through the stored turns."""
    if all(group[0].place in turns.dialogues for group in groups):
        return groups

    def begin(group: Group) -> Group:
        return actor.begin({group[0].index: group[0].row}, group[0].step, len(group))[0]

    def as_stored(group: Group) -> list[object]:
        return [(episode.prompt_ids, episode.reply) for episode in group]

    replayed = replay(actor, turns, groups, list(map(begin, groups)))
    is_same = [as_stored(a) == as_stored(b) for a, b in zip(groups, replayed, strict=True)]
    if anew := is_same.count(False):
        notice = "warning: rollout.env does not answer as it did before the stop"
        console.write(
            f"{notice}, so {anew} groups of step {groups[0][0].step} begin anew", sys.stdout
        )
    return [group if same else begin(group) for group, same in zip(groups, is_same, strict=True)]


def replay(actor: Actor, turns: Turns, stored: list[Group], empty: list[Group]) -> list[Group]:
    """Each reply says what it said before. Tools have no state, so they are not run again."""
    draws, scripts = np.empty(actor.config.rollout.max_tokens), {}
    for number, group in enumerate(stored):
        for e in group:
            turns.dialogues[e.place].recalled = [turn for turn in e.turns if turn["role"] == "tool"]
            request = Request((number, e.sample), e.prompt_ids, 0, draws, len(draws))
            scripts[request] = zip(e.reply.sampled_ids, e.reply.logprobs, strict=True)
    with turns.answering([[e.place for e in group] for group in stored]) as respond:
        while True:
            for request, script in scripts.items():
                while request.goes_on and (said := next(script, None)):
                    actor.sampler.extend(request, *said)
            if not (waiting := awaiting(list(scripts))):
                break
            respond(waiting, math.inf)
    replies = (request.reply for request in scripts)
    return [[replace(episode, reply=next(replies)) for episode in group] for group in empty]
