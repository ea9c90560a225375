"""Sampling ahead of training (rollout.lag), and on ranks of its own (parallel.sampler_ranks).

Step t is sampled with the weights after step t - 1 - lag. So while the trainers hold the weights
after step t - 1, and learn from batch t, the samplers write batch t + lag with the same weights:

    lag 1      step 1         step 2      step 3
    samplers   B1  B2         B3          B4
    trainers       learn B1   learn B2    learn B3

One process does the two in turn. Sampler ranks do them at once, and the sides meet after each step
to swap a batch for new weights. Timing never decides which weights sample what: if a stop breaks
off the batch that an update overlaps, the checkpoint keeps the samplers' weights to finish it with.
"""

import copy
import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

import distributed
from config import Config
from data import Data
from episodes import Actor, Batch, Episode, Group, State, choose_row, flatten
from model import Policy
from parallel.link import Link
from parallel.stopping import Stops
from reading.rows import Row
from reward import Score
from rollout import Reply, Sampling
from support import precision, worker
from support.console import Clock, Interrupted, Reason
from update import Metrics, as_examples, logprobs_under, mean_over_ranks, sampler_logprobs

GAP_GROUPS = 4  # of a step, on which logprob_gap is measured under lag


class Sampled(NamedTuple):
    """A batch in flight."""

    batch: Batch
    state: State  # Learner.state as it was when the batch's rows were chosen


Batches = dict[int, Batch]  # by step


class Order(Protocol):
    """Work for the ranks that sample, each of which does its share."""

    def carry_out(self, actor: Actor, policy: Policy) -> Batches: ...


class Collect(NamedTuple):
    step: int
    state: State

    def carry_out(self, actor: Actor, policy: Policy) -> Batches:
        batch = actor.collect(self.step, self.state)
        return {self.step: measured(batch, policy, actor.config)}


class Play(NamedTuple):
    rows: dict[int, Row]
    step: int
    samples: int
    sampling: Sampling

    def carry_out(self, actor: Actor, policy: Policy) -> Batches:
        mine = {index: self.rows[index] for index in distributed.my_share(len(self.rows))}
        return {self.step: (actor.play(mine, self.step, self.samples, self.sampling), [])}


def measured(batch: Batch, policy: Policy, config: Config) -> Batch:
    """By its step the weights will have moved, so logprob_gap needs its training pass now."""
    if not config.rollout.lag:
        return batch
    first = [group for group in batch[0] if group[0].index < GAP_GROUPS]
    grown = [[e for e in group if len(e.fresh_logprobs) < e.reply.length] for group in first]
    fresh = logprobs_under(policy, as_examples(list(filter(None, grown))), config)

    def with_fresh(episode: Episode) -> Episode:
        known, own = episode.fresh_logprobs, fresh.get((episode.index, episode.sample))
        if own is None:
            return episode
        return replace(episode, fresh_logprobs=known + own[len(known) :].tolist())

    drawn, kept = ([list(map(with_fresh, group)) for group in part] for part in batch)
    return drawn, kept


def staleness(gap: float, drawn: list[Group], lag: int, step: int) -> Metrics:
    """The `gap` that the update saw is mostly the weights' own change."""
    metrics = {"staleness/steps": min(lag, step - 1), "staleness/gap": gap}
    if step > 1:  # the first step's own gap checks the weights' transfer too
        measured = [e for e in flatten(as_examples(drawn)) if e.episode.fresh_logprobs]
        fresh = torch.tensor(flatten(e.episode.fresh_logprobs for e in measured))
        metrics["logprob_gap"] = mean_over_ranks((fresh - sampler_logprobs(measured)).abs())
    return metrics


def unsampled(in_flight: dict[int, Sampled], step: int, lag: int) -> list[int]:
    """The steps that the weights before `step` must sample: lag + 1 at first, and then one.

    Some lie past the run's end, so that it can go on if `steps` is raised.
    """
    return [due for due in range(step, step + lag + 1) if due not in in_flight]


class Ahead(ABC):
    """An actor with batches in flight, which a checkpoint holds."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.in_flight: dict[int, Sampled] = {}  # by step
        self.rounds: list[int] = []  # see pieces.py

    @abstractmethod
    def ask(self, order: Order) -> Batches:
        """This rank's share of what the order gives."""

    def order_for(self, step: int, state: State) -> Order:
        """What puts this step's batch in flight."""
        return Collect(step, state)

    def sample_ahead(self, step: int, state: State) -> None:
        self.keep(self.ask(self.order_for(step, state)), state)

    def keep(self, batches: Batches, state: State) -> None:
        """`state` has chosen the rows of those that are new."""
        for step, batch in batches.items():
            own = self.in_flight[step].state if step in self.in_flight else copy.deepcopy(state)
            self.in_flight[step] = Sampled(batch, own)


class Lagged(Ahead):
    """For ranks that both sample and train."""

    def __init__(self, actor: Actor, policy: Policy) -> None:
        super().__init__(actor.config)
        self.actor, self.policy = actor, policy

    def ask(self, order: Order) -> Batches:
        return order.carry_out(self.actor, self.policy)

    def collect(self, step: int, state: State) -> Batch:
        for due in unsampled(self.in_flight, step, self.config.rollout.lag):
            self.sample_ahead(due, state)
        return self.in_flight.pop(step).batch

    def play(
        self, rows: dict[int, Row], step: int, samples: int, sampling: Sampling
    ) -> list[Group]:
        return self.actor.play(rows, step, samples, sampling)

    def sleep(self) -> None:
        self.actor.sleep()

    def sync_weights(self, policy: Policy) -> None:
        self.actor.sync_weights(policy)


# --- What else the trainers ask of the sampler ranks, and their answer ----------------------------
class Load(NamedTuple):
    layout: list[tuple[str, torch.Size, torch.dtype]]  # of the bucket of weights that follows
    is_last: bool


class HandBack(NamedTuple):
    name: str  # of a weight, which the first sampler sends to the first trainer


class Answer(NamedTuple):
    """From one sampler to one trainer."""

    batches: Batches | None  # None: it was broken off
    seconds: dict[str, float]
    work: Counter[str]
    reasons: list[Reason]  # to stop


@contextmanager
def shared_folder(link: Link, claim: AbstractContextManager[Path]) -> Iterator[Path]:
    """The trainers claim it and write to it. When they are done with it, so are the samplers."""
    if link.is_sampler:
        yield link.hear()
        return
    with claim as folder:
        link.tell(folder)
        try:
            yield folder
        except Interrupted as stop:
            link.tell(stop)
            raise
        link.tell(None)


# --- On the trainers ------------------------------------------------------------------------------
class Remote(Ahead):
    """Stands for the actors on the sampler ranks."""

    def __init__(self, link: Link, config: Config, clock: Clock, stops: Stops) -> None:
        super().__init__(config)
        self.link, self.clock, self.stops = link, clock, stops
        self.under_way: tuple[int, State] | None = None  # what is ordered for during this update
        self.broken_off: tuple[int, State] | None = None  # the samplers then keep their weights

    def play(
        self, rows: dict[int, Row], step: int, samples: int, sampling: Sampling
    ) -> list[Group]:
        """A trainer gets its share of the groups, which need not be those of its own rows."""
        all_rows = dict(distributed.gather(list(rows.items())))
        return self.ask(Play(all_rows, step, samples, sampling))[step][0]

    def collect(self, step: int, state: State) -> Batch:
        lag = self.config.rollout.lag
        for due in unsampled(self.in_flight, step, max(lag - 1, 0)):
            self.sample_ahead(due, state)
        self.stops.check()
        return self.overlapped(step, state)

    def overlapped(self, step: int, state: State) -> Batch:
        """This step's batch. While the trainers learn from it, the samplers go on."""
        batch = self.in_flight.pop(step).batch
        if lag := self.config.rollout.lag:
            self.under_way = step + lag, copy.deepcopy(state)
            self.link.tell(self.order_for(*self.under_way))
        return batch

    def ask(self, order: Order) -> Batches:
        self.stops.check()
        self.link.tell(order)
        batches = self.receive()
        self.stops.check()
        assert batches  # or there was a reason to stop
        return batches

    def receive(self) -> Batches | None:
        with self.clock("trainer_wait"):  # on a thread, since Gloo's wait is deaf to signals
            (answers,) = worker.side_by_side(Link.answers, [self.link], threads=1)
        slowest = max(answers, key=lambda answer: answer.seconds["sampler_busy"])
        for phase, seconds in slowest.seconds.items():
            self.clock.add(phase, seconds)
        self.clock.work += slowest.work
        self.stops.reasons += [reason for answer in answers for reason in answer.reasons]
        parts = [answer.batches for answer in answers]
        if None in parts:
            return None
        return {step: merged(part[step] for part in parts) for step in parts[0]}

    def sleep(self) -> None:
        """Their memory is their own."""

    def sync_weights(self, policy: Policy) -> None:
        """After an update: take the batch that was sampled meanwhile, and send the new weights."""
        if self.under_way:
            batches = self.receive()
            if batches is None:
                self.broken_off = self.under_way
                return
            self.keep(batches, self.under_way[1])
        busy = self.clock.seconds.pop("sampler_busy", 0)
        self.clock.add("sampler_wait", max(0, self.clock.read()["step"] - busy))
        with self.clock("send_weights"):
            send_weights(self.link, policy, self.config)

    def samplers_weight(self, name: str) -> torch.Tensor:
        """For the first trainer alone."""
        self.link.tell(HandBack(name))
        return self.link.receive(self.link.samplers[0])


def send_weights(link: Link, policy: Policy, config: Config) -> None:
    """The trained ones, rounded as the trainer's passes round them."""
    trained = {name: p for name, p in policy.lm.named_parameters() if p.requires_grad}
    rounded = set(
        trained.values() if config.parallel.splits_weights else precision.matrices(policy)
    )
    dtypes = {name: policy.dtype if p in rounded else p.dtype for name, p in trained.items()}
    sizes = {name: p.numel() * dtypes[name].itemsize for name, p in trained.items()}
    budget = config.parallel.bucket_mb * 2**20
    buckets = distributed.pack([[name] for name in trained], budget, lambda own: sizes[own[0]])
    for bucket in buckets:
        names = [name for (name,) in bucket]
        whole = [distributed.whole(trained[name], policy.device, dtypes[name]) for name in names]
        layout = [(name, trained[name].shape, dtypes[name]) for name in names]
        link.tell(Load(layout, is_last=bucket is buckets[-1]))
        link.broadcast(torch.cat([weight.flatten().view(torch.uint8) for weight in whole]))


# --- On the sampler ranks -------------------------------------------------------------------------
def serve(link: Link, actor: Actor, policy: Policy) -> None:
    """Do as the trainers ask, until they are done."""
    while order := link.hear():
        if isinstance(order, Load):
            receive_weights(link, policy, order)
            if order.is_last:
                actor.sync_weights(policy)
        elif not isinstance(order, HandBack):
            carry_out(link, actor, policy, order)
        elif distributed.rank() == 0:
            link.send(policy.get_parameter(order.name).detach().cpu(), to=0)


def receive_weights(link: Link, policy: Policy, load: Load) -> None:
    sizes = [shape.numel() * dtype.itemsize for _, shape, dtype in load.layout]
    bucket = torch.empty(sum(sizes), dtype=torch.uint8, device=policy.device)
    link.broadcast(bucket)
    for (name, shape, dtype), piece in zip(load.layout, bucket.split(sizes), strict=True):
        parameter = policy.lm.get_parameter(name)  # in place, where the sampler's graphs read it
        parameter.data = parameter.data.to(dtype).copy_(piece.clone().view(dtype).view(shape))


def carry_out(link: Link, actor: Actor, policy: Policy, order: Order) -> None:
    actor.clock.reset()
    batches: Batches | None = None
    with actor.clock("sampler_busy"), suppress(Interrupted):  # the answer tells the trainers
        batches = order.carry_out(actor, policy)

    def part(trainer: int) -> Answer:
        place = trainer, link.trainers, actor.config.rollout.prompts
        own = batches and {step: share_of(batch, *place) for step, batch in batches.items()}
        return Answer(own, actor.clock.seconds, actor.clock.work, actor.stops.reasons)

    link.answer(part)


# --- Batches among the ranks, and in a checkpoint -------------------------------------------------
def share_of(batch: Batch, rank: int, ranks: int, prompts: int) -> Batch:
    """The groups that this rank of so many would have drawn itself."""
    drawn, kept = ([g for g in part if g[0].index % prompts % ranks == rank] for part in batch)
    return drawn, kept


def merged(batches: Iterable[Batch]) -> Batch:
    parts = zip(*batches, strict=True)
    drawn, kept = (sorted(chain(*own), key=lambda group: group[0].index) for own in parts)
    return drawn, kept


def packed(in_flight: dict[int, Sampled]) -> bytes:
    """This rank's groups in flight, as JSON. Rows may be no JSON, so they are chosen again."""
    batches = []
    for step, ((drawn, kept), state) in in_flight.items():
        groups = [[replace(episode, row={}) for episode in group] for group in drawn]
        batches.append((step, groups, [group[0].index for group in kept], state))
    text = json.dumps(batches, default=lambda x: vars(x) if is_dataclass(x) else str(x))
    return text.encode() if batches else b""


def unpacked(texts: Iterable[bytes], dataset: Data) -> dict[int, Sampled]:
    """This rank's share of what all ranks had `packed`."""

    def episode(step: int, state: State, stored: dict[str, Any]) -> Episode:
        # Stored runs may have more fields, which are empty until the update.
        stored["step"] = step  # and they may lack this
        own = {known.name: stored[known.name] for known in fields(Episode)}
        own |= {"reply": Reply(**own["reply"]), "score": Score(**own["score"])}
        own["row"] = choose_row(dataset, step, own["index"], state)
        return Episode(**own)

    parts, states = defaultdict(list), {}
    place = distributed.rank(), distributed.world_size(), dataset.config.rollout.prompts
    for step, groups, kept, *state in chain.from_iterable(map(json.loads, texts)):
        states[step] = state[0] if state else {}  # stored runs may have none
        drawn = [[episode(step, states[step], own) for own in group] for group in groups]
        parts[step].append(share_of((drawn, [g for g in drawn if g[0].index in kept]), *place))
    return {step: Sampled(merged(parts[step]), states[step]) for step in parts}
