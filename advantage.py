"""From graded groups to an advantage for each token: penalties, the estimator, whitening."""

import random

import torch
from torch import Tensor

import distributed
import objective
from config import Config, require
from episodes import Episode, Group, by_episode, flatten, joined, lengths_of
from rows import derive_seed


def assign_advantages(
    groups: list[Group], kl_coef: float, config: Config, step: int
) -> list[Group]:
    """Fill in the episodes' advantages, and return the groups without their masked replies."""
    if groups:
        estimate(groups, kl_coef, config, step)
    if config.algo.mask_cut_off:  # only now: they still count towards their group's baseline
        finished = ([episode for episode in group if episode.reply.stopped] for group in groups)
        groups = [group for group in finished if group]
    if config.algo.whiten:
        whiten(flatten(groups))
    return groups


def estimate(groups: list[Group], kl_coef: float, config: Config, step: int) -> None:
    algo, episodes = config.algo, flatten(groups)
    lengths = lengths_of(episodes)
    scores = shaped_scores(groups, config, step)  # (N,)
    penalties = torch.zeros(int(lengths.sum()))  # (T,)
    if kl_coef and algo.kl_in == "reward":
        penalties = kl_coef * kl_to_reference(episodes, algo.kl_estimator)

    if algo.compares_replies:
        rewards = scores - objective.as_rows(penalties, lengths).sum(dim=1)
        by_reply = objective.group_advantages(rewards.view(len(groups), -1), algo.advantage)
        advantages = by_reply.flatten().repeat_interleave(lengths)
    else:
        rewards = -penalties
        rewards[lengths.cumsum(dim=0) - 1] += scores  # a score is paid at the reply's last token
        if algo.advantage == "gae":
            values = joined(episode.values for episode in episodes)
            advantages = objective.gae(rewards, values, lengths, algo.gamma, algo.gae_lambda)
            for episode, returns in by_episode(episodes, advantages + values):
                episode.returns = returns
        elif algo.advantage == "reinforce":  # GAE without a critic, at lambda 1
            advantages = objective.gae(rewards, torch.zeros_like(rewards), lengths, algo.gamma, 1)
        else:
            raise ValueError(f"unknown advantage estimator {algo.advantage!r}")
    for episode, own in by_episode(episodes, advantages):
        episode.advantages = own


def shaped_scores(groups: list[Group], config: Config, step: int) -> Tensor:
    rewards = [[float(episode.score.reward) for episode in group] for group in groups]
    if config.reward.shuffle:
        for group, values in zip(groups, rewards, strict=True):
            seed = derive_seed("shuffle", config.seed, step, group[0].index)
            random.Random(seed).shuffle(values)
    scores, algo = joined(rewards), config.algo
    require(
        algo.advantage != "maxrl" or scores.min() >= 0,
        "algo.advantage=maxrl divides by the mean reward, so it cannot take the grader's negative "
        "rewards: set algo.advantage=grpo",
    )
    if algo.overlong_buffer:
        lengths = lengths_of(flatten(groups))
        ramp = objective.overlong_penalty(lengths, config.rollout.max_tokens, algo.overlong_buffer)
        scores -= algo.overlong_penalty * ramp
    return scores


def kl_to_reference(episodes: list[Episode], estimator: str) -> Tensor:
    """For each token. The sampler's log-probs stand for the policy's, which saves a pass."""
    sampled = joined(episode.reply.logprobs for episode in episodes)
    reference = joined(episode.reference_logprobs for episode in episodes)
    return objective.kl(sampled, reference, estimator)


def whiten(episodes: list[Episode]) -> None:
    advantages = joined(episode.advantages for episode in episodes).double()
    moments = distributed.sum_over_ranks(
        {
            "count": len(advantages),
            "total": advantages.sum().item(),
            "squares": advantages.square().sum().item(),
        }
    )
    if episodes:
        for episode, own in by_episode(episodes, objective.whiten(advantages, **moments)):
            episode.advantages = own
