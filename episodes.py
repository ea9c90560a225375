"""From rows to graded episodes: the record that joins sampling to the update."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

import data
import distributed
import objective
import reward
from config import Config
from data import Row
from reward import Score
from rollout import Reply, Sampler


@dataclass
class Episode:
    """One reply to one prompt."""

    index: int  # the prompt's place in the step, over all ranks
    row: Row
    prompt: str
    prompt_ids: list[int]
    reply: Reply
    text: str
    score: Score
    advantage: float = 0.0
    old_logprobs: Tensor | None = None  # before the step's first update, if it has several
    reference_logprobs: Tensor | None = None


Group = list[Episode]  # the replies to one prompt


def play(
    sampler: Sampler,
    rows: dict[int, Row],
    config: Config,
    step: int,
    samples: int,
    temperature: float,
) -> list[Group]:
    """Sample and grade replies to this rank's rows, which are keyed by their place in the step."""
    prompts = [data.build_prompt(config.data, sampler.tokenizer, row) for row in rows.values()]
    seeds = [data.derive_seed("reply", config.seed, step, index) for index in rows]
    sampled = sampler.sample([ids for _, ids in prompts], seeds, samples, temperature)
    groups = []
    for (index, row), (prompt, ids), replies in zip(rows.items(), prompts, sampled, strict=True):
        group = []
        for reply in replies:
            text = sampler.text(reply)
            score = reward.grade_countdown(text, row, config.reward.format)
            group.append(Episode(index, row, prompt, ids, reply, text, score))
        groups.append(group)
    return groups


def collect(sampler: Sampler, config: Config, step: int) -> list[Group]:
    """This rank's share of a training step's groups."""
    indices = distributed.my_share(config.rollout.prompts)
    rows = {index: data.training_row(config.data, config.seed, step, index) for index in indices}
    return play(sampler, rows, config, step, config.rollout.samples, config.rollout.temperature)


def assign_advantages(groups: list[Group], config: Config, step: int) -> None:
    if not groups:
        return
    rewards = [[episode.score.reward for episode in group] for group in groups]
    if config.reward.shuffle:
        for group, values in zip(groups, rewards, strict=True):
            seed = data.derive_seed("shuffle", config.seed, step, group[0].index)
            random.Random(seed).shuffle(values)
    advantages = objective.advantages(torch.tensor(rewards).float(), config.algo.advantage)
    for group, values in zip(groups, advantages.tolist(), strict=True):
        for episode, advantage in zip(group, values, strict=True):
            episode.advantage = advantage
