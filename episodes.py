"""Sample, grade, keep: from rows to episodes, the record that joins sampling to the update."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import data
import distributed
import tasks
from config import Config, derive_seed
from data import Data
from distributed import Signals
from grading.conventions import Context
from grading.reward_model import RewardModel
from reading.chat import end_of_turn
from reading.rows import Row
from reward import DOES_NOT_APPLY, NO_ANSWER, Score, wants_context
from rollout import Reply, Sampler
from support.console import Clock


@dataclass
class Episode:
    """One reply to one prompt. A list has an entry for each sampled token, if it is needed."""

    index: int  # the prompt's place in the step, over all ranks and rounds
    sample: int  # the reply's place in its group
    row: Row
    prompt: str
    prompt_ids: list[int]
    reply: Reply
    text: str
    score: Score = NO_ANSWER
    old_logprobs: list[float] = field(default_factory=list)  # the trainer's, for a KL reward
    reference_logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # the critic's, before its first update
    returns: list[float] = field(default_factory=list)  # what it should have said
    advantages: list[float] = field(default_factory=list)
    teacher_logprobs: list[float] = field(default_factory=list)
    divisor: int = 0  # of its tokens' losses, under algo.average=group
    turns: list[dict[str, Any]] = field(default_factory=list)  # who wrote what: see environment.py
    counts: dict[str, float] = field(default_factory=dict)  # to log, as means over the replies
    # With lag: a training pass's, under the weights that sampled it. Only logprob_gap reads them.
    fresh_logprobs: list[float] = field(default_factory=list)


Group = list[Episode]  # the replies to one prompt
Batch = tuple[list[Group], list[Group]]  # a step's groups: all those drawn, and those to learn from


def flatten(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group]


def lengths_of(episodes: Sequence[Episode], device: torch.device | None = None) -> Tensor:
    return torch.tensor([episode.reply.length for episode in episodes], device=device)


def joined(lists: Iterable[Sequence[float]], device: torch.device | None = None) -> Tensor:
    """The episodes' lists as one flat tensor."""
    return torch.tensor([value for values in lists for value in values], device=device)


def by_episode(episodes: Sequence[Episode], tokens: Tensor) -> list[tuple[Episode, list[float]]]:
    """A flat tensor, cut back into each episode's list."""
    parts = tokens.cpu().split([episode.reply.length for episode in episodes])
    return [(episode, part.tolist()) for episode, part in zip(episodes, parts, strict=True)]


@dataclass
class Actor:
    """Samples replies and has them graded."""

    sampler: Sampler
    reward_model: RewardModel | None
    data: Data
    config: Config
    clock: Clock = field(default_factory=Clock)
    signals: Signals = field(default_factory=Signals)
    in_flight: dict[int, Batch] = field(default_factory=dict)  # by step: see harness/lag.py

    def play(
        self, rows: dict[int, Row], step: int, samples: int, temperature: float
    ) -> list[Group]:
        """A group for each of this rank's rows, which are keyed by their place in the step."""
        groups = self.generate(rows, step, samples, temperature)
        with self.clock("grade"):
            self.grade(flatten(groups), step)
        return groups

    def generate(
        self, rows: dict[int, Row], step: int, samples: int, temperature: float
    ) -> list[Group]:
        config, sampler = self.config, self.sampler
        built = [data.build_prompt(config.data, sampler.tokenizer, row) for row in rows.values()]
        seeds = [derive_seed("reply", config.seed, step, index) for index in rows]
        with self.clock("sample"):
            sampled = sampler.sample([ids for _, ids in built], seeds, samples, temperature)
        return [
            [
                Episode(index, sample, row, *prompt, reply, sampler.text(reply))
                for sample, reply in enumerate(replies)
            ]
            for (index, row), prompt, replies in zip(rows.items(), built, sampled, strict=True)
        ]

    def stopping_point(self) -> AbstractContextManager[None]:
        return self.signals.stopping_point(break_off=not self.sampler.waits_for_ranks)

    def demonstrate(self, rows: dict[int, Row]) -> list[Group]:
        """For supervised steps: each row's own reply, as a group of one."""
        tokenizer, groups = self.sampler.tokenizer, []
        turn_end = end_of_turn(tokenizer)
        for index, row in rows.items():
            prompt = data.build_prompt(self.config.data, tokenizer, row)
            text, ids = data.build_reply(self.config.data, tokenizer, row, prompt[0], turn_end)
            reply = Reply(ids, stopped=True)
            groups.append([Episode(index, 0, row, *prompt, reply, text, DOES_NOT_APPLY)])
        return groups

    def grade(self, episodes: list[Episode], step: int = 0) -> None:
        replies, graders = [(e.text, e.row) for e in episodes], self.config.reward
        context = [self.context(episodes, step)] if wants_context(graders) else []
        scores = tasks.grade_all(replies, graders, *context)
        if self.reward_model is not None:  # accuracy and format stay the grader's
            exchanges = [(data.question(self.config.data, e.row), e.text) for e in episodes]
            values = self.reward_model.score(exchanges)
            scores = [replace(s, reward=value) for s, value in zip(scores, values, strict=True)]
        for episode, score in zip(episodes, scores, strict=True):
            episode.score = score

    def context(self, episodes: list[Episode], step: int) -> Context:
        """For users' reward functions that are written for TRL or verl."""
        asked = [data.conversation(self.config.data, episode.row) for episode in episodes]
        added = self.sampler.tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        ids = [episode.reply.sampled_ids for episode in episodes]
        steps = max(step, self.config.steps)  # lag samples past the run's end
        return Context(asked, ids, special, step, steps)

    def draw_round(self, step: int, round_number: int) -> list[Group]:
        rollout = self.config.rollout
        first = round_number * rollout.prompts
        indices = [first + index for index in distributed.my_share(rollout.prompts)]
        rows = {i: self.data.training_row(step, i) for i in indices}
        with self.stopping_point():
            if self.config.algo.is_supervised:
                return self.demonstrate(rows)
            groups = self.play(rows, step, rollout.samples, rollout.temperature)
        return groups

    def collect(self, step: int) -> Batch:
        """This rank's share of a step.

        Dynamic sampling keeps the first rollout.prompts groups, in the order drawn over all
        ranks, that have both right and wrong replies.
        """
        wanted = self.config.rollout.prompts
        if not self.config.algo.dynamic_sampling:
            groups = self.draw_round(step, 0)
            return groups, groups
        drawn: list[Group] = []
        for round_number in range(self.config.algo.max_rounds):
            drawn += self.draw_round(step, round_number)
            mine = [group[0].index for group in drawn if is_mixed(group)]
            mixed = distributed.gather(mine)
            if len(mixed) >= wanted:
                break
        kept = set(sorted(mixed)[:wanted])
        return drawn, [group for group in drawn if group[0].index in kept]


def is_mixed(group: Group) -> bool:
    return len({episode.score.correct for episode in group}) > 1


def is_tied(group: Group) -> bool:
    return len({episode.score.reward for episode in group if episode.score.applies}) <= 1
