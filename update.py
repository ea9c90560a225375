"""A step's updates: mini-batches, the policy's and the critic's losses, and their metrics."""

import math
from collections import Counter
from functools import partial
from typing import NamedTuple

from torch import Tensor

import distributed
import objective
from advantage import kl_to_reference
from config import Config
from critic import Critic
from episodes import Episode, Group, by_episode, flatten, joined, lengths_of
from learner import Learner, apply_gradient, lr_factor
from objective import Counts
from passes import accumulate_gradient, logprobs_under, pairs, tokens

Metrics = dict[str, float]


class Minibatch(NamedTuple):
    groups: list[Group]  # this rank's part, which may be empty
    counts: Counts

    def balanced(self) -> "Minibatch":
        """Losses are sums over global counts, so it does not matter which rank has a group."""
        return Minibatch(distributed.balance(self.groups, tokens), self.counts)


def update(
    learner: Learner, groups: list[Group], drawn: list[Group], config: Config, step: int
) -> Metrics:
    """Learn from `groups`, which are among the groups that this rank has `drawn`."""
    minibatches = cut(groups, config)
    factor = lr_factor(config.optim, step, config.steps)
    for_policy = minibatches if step > config.algo.critic_warmup else []
    metrics = update_policy(learner, for_policy, drawn, factor * config.optim.lr, config)
    if learner.critic is not None and minibatches:
        lr = factor * (config.optim.lr if config.critic.lr is None else config.critic.lr)
        metrics |= update_critic(learner, learner.critic, minibatches, lr, config)
    if learner.reference is not None and minibatches:
        metrics |= control_kl(learner, flatten(groups), config)
    return metrics


def cut(groups: list[Group], config: Config) -> list[Minibatch]:
    """Even shares of the replies, in their order over all ranks. All get the same number."""
    everyone = sorted(
        distributed.gather([(e.index, e.sample, len(e.reply.ids)) for e in flatten(groups)])
    )
    count = min(config.algo.minibatches, len(everyone))
    minibatches = []
    for number in range(count):
        share = everyone[len(everyone) * number // count : len(everyone) * (number + 1) // count]
        members = {(index, sample) for index, sample, _ in share}
        mine = ([e for e in group if (e.index, e.sample) in members] for group in groups)
        counts = Counts(len(share), sum(n for _, _, n in share), config.rollout.max_tokens)
        minibatches.append(Minibatch([group for group in mine if group], counts))
    return minibatches


def worth_scoring(groups: list[Group], config: Config) -> list[Group]:
    """Leave out replies without an advantage, unless another term needs their log-probs."""
    algo = config.algo
    if (algo.kl_coef and algo.kl_in == "loss") or algo.entropy_coef or algo.kl_stop:
        return groups
    useful = ([episode for episode in group if any(episode.advantages)] for group in groups)
    return [group for group in useful if group]


def update_policy(
    learner: Learner, minibatches: list[Minibatch], drawn: list[Group], lr: float, config: Config
) -> Metrics:
    policy, algo = learner.policy, config.algo
    minibatches = [Minibatch(worth_scoring(part, config), n).balanced() for part, n in minibatches]
    # The first mini-batch meets the weights that sampled it, and needs no pass for old log-probs.
    scored = [group for groups, _ in minibatches for group in groups]
    ahead = [group for groups, _ in minibatches[1:] for group in groups]
    if not any(distributed.gather([bool(scored)])):
        scored = ahead = [group for group in drawn if group[0].index == 0]  # to measure the gap
    for episode, logprobs in logprobs_under(policy, ahead, config):
        episode.old_logprobs = logprobs

    totals: Counter[str] = Counter()
    norms: list[float] = []
    for groups, counts in minibatches * algo.epochs:
        loss_function = partial(policy_batch_loss, learner, counts, config)
        sums = accumulate_gradient(policy, groups, loss_function, config)
        if algo.kl_stop and sums["drift"] / counts.tokens > algo.kl_stop:
            policy.zero_grad()
            break
        norms.append(apply_gradient(policy, learner, sums["loss"], lr, config.optim.max_grad_norm))
        totals.update({**sums, "tokens": counts.tokens})
    return {
        "loss": totals["loss"] / max(len(norms), 1),
        "clip_fraction": totals["clipped"] / max(totals["tokens"], 1),
        "logprob_gap": logprob_gap(flatten(scored)),
        "lr": lr,
        "updates": len(norms),
        **gradient_metrics(norms),
    }


def policy_batch_loss(
    learner: Learner, counts: Counts, config: Config, batch: list[Episode]
) -> tuple[Tensor, dict[str, Tensor]]:
    policy, algo, device = learner.policy, config.algo, learner.policy.device
    logprobs, entropy = policy(pairs(batch), config.rollout.temperature, algo.entropy_coef > 0)
    if not batch[0].old_logprobs:
        for episode, own in by_episode(batch, logprobs.detach()):
            episode.old_logprobs = own
    old = joined((episode.old_logprobs for episode in batch), device)
    advantages = joined((episode.advantages for episode in batch), device)
    lengths = lengths_of(batch, device)

    ratio = objective.ratio(logprobs, old, lengths, algo.ratio)
    losses, clipped = objective.policy_loss(logprobs, ratio, advantages, algo)
    if algo.importance_cap is not None:
        sampled = joined((episode.reply.logprobs for episode in batch), device)
        losses = losses * objective.importance_weights(old, sampled, algo.importance_cap)
    if learner.kl_coef and algo.kl_in == "loss":
        reference = joined((episode.reference_logprobs for episode in batch), device)
        losses = losses + learner.kl_coef * objective.kl(logprobs, reference, algo.kl_estimator)
    losses = losses - algo.entropy_coef * entropy

    logged = {"clipped": clipped, "drift": objective.kl(old, logprobs.detach(), "k3")}
    return objective.average(losses, lengths, counts, algo.average), logged


def update_critic(
    learner: Learner, critic: Critic, minibatches: list[Minibatch], lr: float, config: Config
) -> Metrics:
    losses, norms = [], []
    for groups, counts in [minibatch.balanced() for minibatch in minibatches] * config.algo.epochs:
        loss_function = partial(critic_batch_loss, critic, counts, config)
        losses.append(accumulate_gradient(critic, groups, loss_function, config)["loss"])
        norms.append(apply_gradient(critic, learner, losses[-1], lr, config.optim.max_grad_norm))
    metrics = {"loss": sum(losses) / len(losses), "lr": lr, **gradient_metrics(norms)}
    return {f"critic/{name}": value for name, value in metrics.items()}


def critic_batch_loss(
    critic: Critic, counts: Counts, config: Config, batch: list[Episode]
) -> tuple[Tensor, dict[str, Tensor]]:
    old = joined((episode.values for episode in batch), critic.device)
    returns = joined((episode.returns for episode in batch), critic.device)
    losses = objective.value_loss(critic(pairs(batch)), old, returns, config.algo.value_clip)
    return objective.average(losses, lengths_of(batch, critic.device), counts, "token"), {}


def gradient_metrics(norms: list[float]) -> Metrics:
    return {
        "grad_norm": sum(norms) / max(len(norms), 1),
        "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
    }


def control_kl(learner: Learner, episodes: list[Episode], config: Config) -> Metrics:
    """Measure the rollout's KL to the reference, and adapt the coefficient for the next step."""
    algo, coef = config.algo, learner.kl_coef
    estimates = kl_to_reference(episodes, algo.kl_estimator)
    totals = distributed.sum_over_ranks(
        {"kl": estimates.double().sum().item(), "tokens": len(estimates), "replies": len(episodes)}
    )
    kl, replies = totals["kl"] / totals["tokens"], int(totals["replies"])
    if algo.kl_target is not None and math.isfinite(kl):
        learner.kl_coef = objective.adapted_kl_coef(
            coef, kl, algo.kl_target, replies, algo.kl_horizon
        )
    return {"kl": kl, "kl_coef": coef}


def logprob_gap(episodes: list[Episode]) -> float:
    """The mean distance between the sampler's and the trainer's log-probs, where both are known."""
    scored = [episode for episode in episodes if episode.old_logprobs]
    gaps = joined(e.old_logprobs for e in scored) - joined(e.reply.logprobs for e in scored)
    totals = distributed.sum_over_ranks({"gap": gaps.abs().sum().item(), "tokens": len(gaps)})
    return totals["gap"] / totals["tokens"]
