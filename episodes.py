"""Sample, grade, keep: from rows to episodes, the record that joins sampling to the update."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import curriculum
import data
import distributed
from config import Config, derive_seed, require
from data import Data
from environment import Place, Turns
from grading.conventions import TURNS, Context
from model import Policy
from parallel.stopping import Stops
from reading.chat import Chat
from reading.conversation import Message
from reading.rows import Row
from reward import DOES_NOT_APPLY, NO_ANSWER, Graders, Score
from rollout import Reply, Request, Respond, Sampler, Sampling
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
    step: int = 0  # that learns from it. 0: evaluation

    @property
    def place(self) -> Place:
        return self.step, self.index, self.sample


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

    @cached_property
    def turns(self) -> Turns | None:
        """With tools or an environment. It holds the user's objects, which no Episode can."""
        has_turns = self.config.rollout.has_turns
        return Turns(self.chat, self.config, self.sampler, self.clock) if has_turns else None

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

    def rows_of(self, step: int, round_number: int, state: State) -> dict[int, Row]:
        prompts = self.config.rollout.prompts
        indices = [round_number * prompts + index for index in distributed.my_share(prompts)]
        return {index: choose_row(self.dataset, step, index, state) for index in indices}

    def draw_round(self, step: int, round_number: int, state: State) -> list[Group]:
        rollout, rows = self.config.rollout, self.rows_of(step, round_number, state)
        if self.config.algo.is_supervised:
            self.stops.check()
            return demonstrate(rows, self.chat)
        return self.play(rows, step, rollout.samples, Sampling(rollout.temperature))

    def play(
        self, rows: dict[int, Row], step: int, samples: int, sampling: Sampling
    ) -> list[Group]:
        """A graded group for each of this rank's rows, which are keyed by their place."""
        stops = self.stops  # `attempt` keeps a failure until `check`, where all ranks stop together
        groups = stops.attempt(self.begin, rows, step, samples) or []
        groups = self.generate_or_stop(groups, sampling, {})
        with self.clock("grade"):
            graded = stops.attempt(self.grade, flatten(groups), step) or []
        stops.check()
        if self.turns:
            self.turns.forget(episode.place for episode in flatten(groups))
        scores = iter(without_guesses(graded))
        return [[replace(episode, score=next(scores)) for episode in group] for group in groups]

    def begin(self, rows: dict[int, Row], step: int, samples: int) -> list[Group]:
        """Groups whose replies are still empty."""
        groups = []
        with self.clock("sample"):
            for index, row in rows.items():
                if self.turns:
                    prompt = self.turns.begin(row, step, index, samples)
                else:
                    prompt = data.build_prompt(self.chat, row)
                empty = Episode(index, 0, row, *prompt, Reply(), "", step=step)
                groups.append([replace(empty, sample=sample) for sample in range(samples)])
        return groups

    def generate_or_stop(
        self, groups: list[Group], sampling: Sampling, limits: Mapping[int, int]
    ) -> list[Group]:
        """`generate`, on all ranks. If there is a reason to stop, the next check raises."""
        self.stops.check()
        if self.sampler.waits_for_ranks:  # so only its turns can be broken off
            return self.generate(groups, sampling, limits)
        return self.stops.attempt(self.generate, groups, sampling, limits) or []

    def generate(
        self, groups: list[Group], sampling: Sampling, limits: Mapping[int, int]
    ) -> list[Group]:
        """The groups with their replies written.

        In a plain step the replies begin empty, there are no `limits` at which harness/pieces.py
        has them pause, and there are no `turns`.
        """
        sampler, turns, firsts = self.sampler, self.turns, [group[0] for group in groups]
        prompts, samples = [e.prompt_ids for e in firsts], max(map(len, groups), default=0)
        seeds = [derive_seed("reply", self.config.seed, e.step, e.index) for e in firsts]
        longest = sampler.config.max_tokens
        begun = [([e.reply for e in g], limits.get(g[0].step, longest)) for g in groups]
        places = [[episode.place for episode in group] for group in groups]
        with self.clock("sample"), turns.answering(places) if turns else nullcontext() as respond:
            if respond and sampler.waits_for_ranks:
                respond = partial(self.respond_or_end, respond)
            sampled = sampler.sample(
                prompts, seeds, samples, *sampling, respond=respond, begun=begun
            )
        tokens = sum(reply.length for reply in flatten(sampled))
        tokens -= sum(episode.reply.length for episode in flatten(groups))
        self.clock.work.update(sampler.work, tokens=tokens)

        def written(episode: Episode, reply: Reply) -> Episode:
            outcome = turns.outcome(episode.place) if turns else {}
            return replace(episode, reply=reply, text=sampler.text(reply), **outcome)

        return [list(map(written, *pair)) for pair in zip(groups, sampled, strict=True)]

    def respond_or_end(self, respond: Respond, requests: list[Request], seconds: float) -> None:
        self.stops.attempt(respond, requests, seconds)
        if self.stops.reasons:
            for request in requests:
                request.reply.is_over = True

    def grade(self, episodes: list[Episode], step: int) -> list[Score]:
        # The last turn is graded. A user's grader finds the others in its row.
        replies = [(e.text, e.row | {TURNS: e.turns} if e.turns else e.row) for e in episodes]
        scores = self.graders.grade(replies, self.context(episodes, step))
        if step and self.config.algo.advantage == "maxrl":  # step 0 is evaluation
            require(
                all(score.reward >= 0 for score in scores),
                "algo.advantage=maxrl divides by the mean reward, so it cannot take the grader's "
                "negative rewards: set algo.advantage=grpo",
            )
        return scores

    def context(self, episodes: list[Episode], step: int) -> Context:
        chat, answers = self.chat, []
        for e in episodes:
            before = chat.before_turn(e.prompt, e.reply.ids[: e.reply.last_turn])
            answers.append(chat.template.answer(before, e.text))
        if self.turns:
            dialogues = [self.turns.dialogues[e.place] for e in episodes]
            asked = [dialogue.posed.messages for dialogue in dialogues]
            envs = [dialogue.game.env for dialogue in dialogues if dialogue.game]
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
