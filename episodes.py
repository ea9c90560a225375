"""Sample, grade, keep: from rows to episodes, the record that joins sampling to the update."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import curriculum
import data
import distributed
from config import Config, derive_seed, require
from data import Data
from environment import Turns
from grading.conventions import TURNS, Context
from model import Policy
from parallel.stopping import Stops
from reading.chat import Chat
from reading.conversation import Message
from reading.rows import Row
from reward import DOES_NOT_APPLY, NO_ANSWER, Graders, Score
from rollout import Reply, Sampler, Sampling
from support.console import Clock

T = TypeVar("T")


@dataclass(frozen=True)
class Episode:
    """One reply to one prompt, as it was sampled and graded."""

    index: int  # the prompt's place in the step, over all ranks and rounds
    sample: int  # the reply's place in its group
    row: Row
    prompt: str
    prompt_ids: list[int]
    reply: Reply
    text: str
    score: Score = NO_ANSWER
    turns: list[Message] = field(default_factory=list)  # who wrote what: see environment.py
    counts: dict[str, float] = field(default_factory=dict)  # to log, as means over the replies
    # With lag: a training pass's, under the weights that sampled it. Only logprob_gap reads them.
    fresh_logprobs: list[float] = field(default_factory=list)


Group = list[Episode]  # the replies to one prompt
Batch = tuple[list[Group], list[Group]]  # a step's groups: all those drawn, and those to learn from
State = dict[str, Any]  # a fork's own: see Learner.state


def flatten(groups: Iterable[list[T]]) -> list[T]:
    return [item for group in groups for item in group]


class Acting(Protocol):
    """What the loop asks of the Actor below, or of one that harness/lag.py has wrapped."""

    def collect(self, step: int, state: State) -> Batch: ...

    def play(
        self, rows: dict[int, Row], step: int, samples: int, sampling: Sampling
    ) -> list[Group]: ...

    def sleep(self) -> None: ...

    def sync_weights(self, policy: Policy) -> None: ...


def choose_row(dataset: Data, step: int, index: int, state: State) -> Row:
    """The row at a place in a step. A resumed run asks again, so go by the arguments alone."""
    if dataset.config.data.curriculum:
        return curriculum.choose_row(dataset, step, index, state)
    return dataset.training_row(step, index)


@dataclass(frozen=True)
class Actor:
    """Samples replies and has them graded."""

    config: Config
    dataset: Data
    sampler: Sampler
    graders: Graders
    chat: Chat
    clock: Clock
    stops: Stops

    def collect(self, step: int, state: State) -> Batch:
        """This rank's share of a step.

        Dynamic sampling keeps the first rollout.prompts groups, in the order drawn over all
        ranks, that have both right and wrong replies.
        """
        wanted = self.config.rollout.prompts
        if not self.config.algo.dynamic_sampling:
            groups = self.draw_round(step, 0, state)
            return groups, groups
        drawn: list[Group] = []
        for round_number in range(self.config.algo.max_rounds):
            drawn += self.draw_round(step, round_number, state)
            mine = [group[0].index for group in drawn if is_mixed(group)]
            mixed = distributed.gather(mine)
            if len(mixed) >= wanted:
                break
        kept = set(sorted(mixed)[:wanted])
        return drawn, [group for group in drawn if group[0].index in kept]

    def draw_round(self, step: int, round_number: int, state: State) -> list[Group]:
        rollout = self.config.rollout
        first = round_number * rollout.prompts
        indices = [first + index for index in distributed.my_share(rollout.prompts)]
        rows = {index: choose_row(self.dataset, step, index, state) for index in indices}
        if self.config.algo.is_supervised:
            self.stops.check()
            return demonstrate(rows, self.chat)
        return self.play(rows, step, rollout.samples, Sampling(rollout.temperature))

    def play(
        self, rows: dict[int, Row], step: int, samples: int, sampling: Sampling
    ) -> list[Group]:
        """A graded group for each of this rank's rows, which are keyed by their place."""
        stops = self.stops
        turns = stops.attempt(self.begin, rows, step, samples)
        stops.check()
        if self.sampler.waits_for_ranks:  # so only its turns can be broken off
            groups = self.generate(rows, step, samples, sampling, turns)
        else:
            groups = stops.attempt(self.generate, rows, step, samples, sampling, turns) or []
        with self.clock("grade"):
            graded = stops.attempt(self.grade, flatten(groups), step, turns) or []
        stops.check()
        scores = iter(without_guesses(graded))
        return [[replace(episode, score=next(scores)) for episode in group] for group in groups]

    def begin(self, rows: dict[int, Row], step: int, samples: int) -> Turns | None:
        """With tools or an environment. It holds the user's objects, which no Episode can."""
        if not self.config.rollout.has_turns:
            return None
        with self.clock("sample"), self.clock("act"):
            return Turns(self.chat, self.config, self.sampler, self.clock, rows, step, samples)

    def generate(
        self, rows: dict[int, Row], step: int, samples: int, sampling: Sampling, turns: Turns | None
    ) -> list[Group]:
        sampler, respond = self.sampler, turns.respond if turns else None
        prompts = turns.prompts if turns else [data.build_prompt(self.chat, rows[i]) for i in rows]
        seeds = [derive_seed("reply", self.config.seed, step, index) for index in rows]
        if respond and sampler.waits_for_ranks:  # replies that get no answer end
            respond = partial(self.stops.attempt, respond)
        with self.clock("sample"):
            ids = [ids for _, ids in prompts]
            sampled = sampler.sample(ids, seeds, samples, *sampling, respond=respond)
        self.clock.work.update(sampler.work, tokens=sum(reply.length for reply in flatten(sampled)))
        if sampler.waits_for_ranks:
            self.stops.check()
        groups = []
        for number, (index, row) in enumerate(rows.items()):
            group = []
            for sample, reply in enumerate(sampled[number]):
                episode = Episode(index, sample, row, *prompts[number], reply, sampler.text(reply))
                group.append(
                    replace(episode, **turns.outcome(number, sample)) if turns else episode
                )
            groups.append(group)
        return groups

    def grade(self, episodes: list[Episode], step: int, turns: Turns | None) -> list[Score]:
        """Evaluation draws as step 0, and learns nothing."""
        # The last turn is graded. A user's grader finds the others in its row.
        replies = [(e.text, e.row | {TURNS: e.turns} if e.turns else e.row) for e in episodes]
        scores = self.graders.grade(replies, self.context(episodes, step, turns))
        if step and self.config.algo.advantage == "maxrl":
            require(
                all(score.reward >= 0 for score in scores),
                "algo.advantage=maxrl divides by the mean reward, so it cannot take the grader's "
                "negative rewards: set algo.advantage=grpo",
            )
        return scores

    def context(self, episodes: list[Episode], step: int, turns: Turns | None) -> Context:
        chat, answers = self.chat, []
        for e in episodes:
            before = chat.before_turn(e.prompt, e.reply.ids[: e.reply.last_turn])
            answers.append(chat.template.answer(before, e.text))
        if turns:
            asked = [turns.posed[e.index].messages for e in episodes]
            envs = [game.env for games in turns.games.values() for game in games]
        else:
            asked, envs = [data.posed(chat.config, e.row).messages for e in episodes], []
        prompts, ids = [e.prompt for e in episodes], [e.reply.sampled_ids for e in episodes]
        steps = max(step, self.config.steps)  # lag samples past the run's end
        paid = [episode.score for episode in episodes]
        return Context(answers, asked, prompts, ids, chat.special, step, steps, paid, envs)

    def sleep(self) -> None:
        self.sampler.sleep()

    def sync_weights(self, policy: Policy) -> None:
        self.sampler.sync_weights(policy)


def demonstrate(rows: dict[int, Row], chat: Chat) -> list[Group]:
    """For supervised steps: each row's own turns, as a group of one."""
    groups = []
    for index, row in rows.items():
        prompt, prompt_ids, ids, mask, turns = data.build_lesson(chat, row)
        reply = Reply(ids, stopped=True, mask=None if all(mask) else mask)
        text, turns = turns[-1]["content"], turns if len(turns) > 1 else []
        groups.append(
            [Episode(index, 0, row, prompt, prompt_ids, reply, text, DOES_NOT_APPLY, turns)]
        )
    return groups


def without_guesses(scores: list[Score]) -> list[Score]:
    """On rows without an answer, 0 and 1 are verdicts only if the grader gave nothing else."""
    if all(distributed.gather([all(score.is_guess for score in scores)])):
        return scores
    return [replace(score, correct=None) if score.is_guess else score for score in scores]


def is_mixed(group: Group) -> bool:
    """Whether it has right and wrong replies; or without verdicts, better and worse ones."""
    verdicts = {episode.score.correct for episode in group if episode.score.applies}
    return not is_tied(group) if None in verdicts else len(verdicts) > 1


def is_tied(group: Group) -> bool:
    return len({episode.score.reward for episode in group if episode.score.applies}) <= 1
