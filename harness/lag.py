"""Sampling ahead of training (rollout.lag), and on ranks of its own (parallel.sampler_ranks).

Step t is sampled with the weights after step t - 1 - lag. So while the trainers hold the weights
after step t - 1, and learn from batch t, the samplers write batch t + lag with the same weights:

    lag 1      step 1         step 2      step 3
    samplers   B1  B2         B3          B4
    trainers       learn B1   learn B2    learn B3

One process does the two in turn. Sampler ranks do them at once, and the sides meet after each step
to swap a batch for new weights. Timing never decides which weights sample what.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

import distributed
from config import Config
from data import Data
from distributed import Interrupted, Signals
from episodes import Actor, Batch, Episode, Group
from model import Policy
from parallel.link import Link
from reading.rows import Row
from reward import Score
from rollout import Reply
from support import precision
from update import logprobs_under

GAP_GROUPS = 4  # of a step, on which logprob_gap is measured under lag


def collect_ahead(actor: Actor, policy: Policy, step: int) -> Batch:
    """By its step the weights will have moved, so logprob_gap needs its training pass now."""
    drawn, kept = actor.collect(step)
    if actor.config.rollout.lag:
        first = [group for group in drawn if group[0].index < GAP_GROUPS]
        for episode, logprobs in logprobs_under(policy, first, actor.config):
            episode.fresh_logprobs = logprobs
    return drawn, kept


def unsampled(actor: Actor, step: int) -> list[int]:
    """The steps that the weights before `step` must sample: lag + 1 at first, and then one.

    Some lie past the run's end, so that it can go on if `steps` is raised.
    """
    ahead = range(step, step + actor.config.rollout.lag + 1)
    return [due for due in ahead if due not in actor.in_flight]


@dataclass
class LaggedActor(Actor):
    """For ranks that both sample and train."""

    actor: Actor = field(kw_only=True)  # which does the work, on the same clock and signals
    policy: Policy = field(kw_only=True)

    @classmethod
    def around(cls, actor: Actor, policy: Policy) -> "LaggedActor":
        shared = {own.name: getattr(actor, own.name) for own in fields(Actor)}
        return cls(**shared, actor=actor, policy=policy)

    def play(self, *job: Any, **named: Any) -> list[Group]:
        return replace(self.actor, sampler=self.sampler).play(*job, **named)

    def collect(self, step: int) -> Batch:
        for due in unsampled(self, step):
            self.in_flight[due] = collect_ahead(self.actor, self.policy, due)
        return self.in_flight.pop(step)


# --- What the trainers ask of the sampler ranks, and their answer ---------------------------------
class Collect(NamedTuple):
    step: int
    is_awaited: bool  # or else an update is under way, after which no other weights can sample it


class Play(NamedTuple):
    job: tuple[dict[int, Row], int, int, float]  # Actor.play's arguments
    top_k: int
    top_p: float


class Load(NamedTuple):
    layout: list[tuple[str, torch.Size, torch.dtype]]  # of the bucket of weights that follows
    is_last: bool


class Answer(NamedTuple):
    """From one sampler to one trainer."""

    batch: Batch
    seconds: dict[str, float]
    signals: list[int]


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
@dataclass
class RemoteSampler:
    """What the loop and the evaluation use of a sampler."""

    tokenizer: Any
    sync_weights: Callable[[Policy], None]
    top_k: int = 0
    top_p: float = 1.0
    waits_for_ranks = True

    def with_settings(self, top_k: int, top_p: float) -> "RemoteSampler":
        return replace(self, top_k=top_k, top_p=top_p)

    def sleep(self) -> None:
        """Its memory is its own."""


@dataclass
class RemoteActor(Actor):
    sampler: Any  # a RemoteSampler
    link: Link = field(kw_only=True)
    under_way: int | None = None  # the step that is being sampled during this update

    @classmethod
    def over(cls, link: Link, tokenizer: Any, dataset: Data, config: Config) -> "RemoteActor":
        actor = cls(None, None, dataset, config, link=link)
        actor.sampler = RemoteSampler(tokenizer, actor.swap)
        return actor

    def play(
        self, rows: dict[int, Row], step: int, samples: int, temperature: float
    ) -> list[Group]:
        """A trainer gets its share of the groups, which need not be those of its own rows."""
        job = dict(distributed.gather(list(rows.items()))), step, samples, temperature
        self.link.tell(Play(job, self.sampler.top_k, self.sampler.top_p))
        return self.receive()[0]

    def collect(self, step: int) -> Batch:
        ahead = unsampled(self, step)
        self.under_way = ahead.pop() if self.config.rollout.lag else None
        for due in ahead:
            with self.stopping_point():
                self.link.tell(Collect(due, is_awaited=True))
                batch = self.receive()
            self.in_flight[due] = batch
        if self.under_way:
            self.signals.stop_if_received()
            self.link.tell(Collect(self.under_way, is_awaited=False))
        return self.in_flight.pop(step)

    def receive(self) -> Batch:
        with self.clock("trainer_wait"):
            answers: list[Answer] = self.link.answers()
        slowest = max(answers, key=lambda answer: answer.seconds["sampler_busy"])
        for phase, seconds in slowest.seconds.items():
            self.clock.add(phase, seconds)
        self.signals.received += [number for answer in answers for number in answer.signals]
        return merged(answer.batch for answer in answers)

    def swap(self, policy: Policy) -> None:
        """After an update: take the batch that was sampled meanwhile, and send the new weights."""
        if self.under_way:
            self.in_flight[self.under_way] = self.receive()
        busy = self.clock.seconds.pop("sampler_busy", 0)
        self.clock.add("sampler_wait", max(0, self.clock.read()["step"] - busy))
        with self.clock("send_weights"):
            send_weights(self.link, policy, self.config)


def send_weights(link: Link, policy: Policy, config: Config) -> None:
    """The trained ones, rounded as the trainer's passes round them."""
    trained = {name: p for name, p in policy.lm.named_parameters() if p.requires_grad}
    rounded = set(
        trained.values() if config.parallel.splits_weights else precision.matrices(policy)
    )
    if config.lora.rank:  # for vLLM, adapters are added to the weights first
        rounded.clear()
    dtypes = {name: policy.dtype if p in rounded else p.dtype for name, p in trained.items()}
    sizes = {name: p.numel() * dtypes[name].itemsize for name, p in trained.items()}
    budget = config.parallel.bucket_mb * 2**20
    buckets = distributed.pack([[name] for name in trained], budget, lambda own: sizes[own[0]])
    for bucket in buckets:
        names = [name for (name,) in bucket]
        whole = [distributed.whole(trained[name], policy.device).to(dtypes[name]) for name in names]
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
                actor.sampler.sync_weights(policy)
        else:
            carry_out(link, actor, policy, order)


def receive_weights(link: Link, policy: Policy, load: Load) -> None:
    sizes = [shape.numel() * dtype.itemsize for _, shape, dtype in load.layout]
    bucket = torch.empty(sum(sizes), dtype=torch.uint8, device=policy.device)
    link.broadcast(bucket)
    for (name, shape, dtype), piece in zip(load.layout, bucket.split(sizes), strict=True):
        policy.lm.get_parameter(name).data = piece.clone().view(dtype).view(shape)


def carry_out(link: Link, actor: Actor, policy: Policy, order: Collect | Play) -> None:
    actor.clock.reset()
    batch: Batch = [], []
    with actor.clock("sampler_busy"), suppress(Interrupted):  # the answer tells the trainers
        if isinstance(order, Collect):
            signals = actor.signals if order.is_awaited else Signals()  # one that gets none
            batch = collect_ahead(replace(actor, signals=signals), policy, order.step)
        else:
            rows, step, samples, temperature = order.job
            mine = {index: rows[index] for index in distributed.my_share(len(rows))}
            sampler = actor.sampler.with_settings(order.top_k, order.top_p)
            with actor.stopping_point():
                batch = replace(actor, sampler=sampler).play(mine, step, samples, temperature), []

    def part(trainer: int) -> Answer:
        own = share_of(batch, trainer, link.trainers, actor.config.rollout.prompts)
        return Answer(own, actor.clock.seconds, actor.signals.received)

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


def packed(actor: Actor) -> bytes:
    """This rank's groups in flight, as JSON. Rows follow from the step, and may be no JSON."""
    batches = [
        (step, [[replace(e, row={}) for e in group] for group in drawn], [g[0].index for g in kept])
        for step, (drawn, kept) in actor.in_flight.items()
    ]
    text = json.dumps(batches, default=lambda x: vars(x) if is_dataclass(x) else str(x))
    return text.encode() if batches else b""


def unpack(actor: Actor, texts: Iterable[bytes]) -> None:
    """Give this rank its share of what all ranks had `packed`."""

    def episode(step: int, own: dict[str, Any]) -> Episode:
        own |= {"reply": Reply(**own["reply"]), "score": Score(**own["score"])}
        own["row"] = actor.data.training_row(step, own["index"])
        return Episode(**own)

    by_step = defaultdict(list)
    place = distributed.rank(), distributed.world_size(), actor.config.rollout.prompts
    for step, groups, kept in chain.from_iterable(map(json.loads, texts)):
        drawn = [[episode(step, own) for own in group] for group in groups]
        by_step[step].append(share_of((drawn, [g for g in drawn if g[0].index in kept]), *place))
    actor.in_flight = {step: merged(parts) for step, parts in by_step.items()}
