"""From graded groups to new weights: advantages, passes over the networks, and optimizer steps.

A step calls `annotate`, `assign_advantages` and `update`, in that order. A flat tensor (T,) holds
the sampled tokens of its episodes, reply after reply. The equations are in objective.py.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

import distributed
import lora
import objective
from config import AlgoConfig, Config, OptimConfig, derive_seed, require
from episodes import Episode, Group, by_episode, flatten, is_tied, joined, lengths_of
from model import Critic, Network, Pair, Policy
from objective import Counts
from parallel.tensor_parallel import FILLER

Metrics = dict[str, float]
# A micro-batch to its share of the loss, and to values to log: see `accumulate_gradient`.
LossFunction = Callable[[list[Episode]], tuple[Tensor, dict[str, Tensor]]]


@dataclass
class Learner:
    """What training changes and a checkpoint holds: networks, optimizers and the KL weight."""

    policy: Policy
    reference: Policy | None  # only with a KL term; under LoRA, the policy itself
    critic: Critic | None  # only with GAE
    optimizers: dict[Network, torch.optim.Optimizer]
    kl_coef: float  # algo.kl_coef, until algo.kl_target adapts it
    teacher: Policy | None = None  # only with teacher.path

    def trained(self) -> dict[str, Network]:
        networks = {"policy": self.policy, "critic": self.critic}
        return {role: network for role, network in networks.items() if network is not None}

    def splits_state(self, network: Network) -> bool:
        """ZeRO-1: each rank has an inner optimizer, for some of the parameters."""
        return hasattr(self.optimizers[network], "optim")

    def own_state(self, network: Network) -> dict[Tensor, dict[str, Tensor]]:
        """Adam's state, for each parameter that this rank updates."""
        optimizer = getattr(self.optimizers[network], "optim", self.optimizers[network])
        return {p: optimizer.state[p] for p in optimizer.param_groups[0]["params"]}


def make_learner(
    policy: Policy, reference: Policy | None, critic: Critic | None, config: Config
) -> Learner:
    learner = Learner(policy, reference, critic, {}, config.algo.kl_coef)
    adamw = {"betas": tuple(config.optim.betas), "weight_decay": config.optim.weight_decay}
    for network in learner.trained().values():
        learner.optimizers[network] = distributed.make_adamw(
            network.trainable(), config.parallel, **adamw, fused=True
        )
    return learner


# --- Advantages -----------------------------------------------------------------------------------
@torch.no_grad()
def annotate(learner: Learner, groups: list[Group], config: Config) -> None:
    """Give the episodes the reference's and teacher's log-probs and the critic's values, if any."""
    if learner.teacher is not None:
        for episode, logprobs in logprobs_under(learner.teacher, groups, config):
            episode.teacher_logprobs = logprobs
    if learner.reference is not None:
        with lora.adapters_off(learner.reference):
            for episode, logprobs in logprobs_under(learner.reference, groups, config):
                episode.reference_logprobs = logprobs
    # With the sampler's log-probs, its rounding or its lag would become part of the advantage.
    has_kl_reward = learner.reference is not None and config.algo.kl_in == "reward"
    if has_kl_reward or (learner.teacher is not None and config.rollout.lag):
        for episode, logprobs in logprobs_under(learner.policy, groups, config):
            episode.old_logprobs = logprobs
    if learner.critic is not None:
        for batch in micro_batches(learner.critic, groups, config):
            values = at_sampled(batch, learner.critic(pairs(batch)))
            for episode, own in by_episode(batch, values):
                episode.values = own


def assign_advantages(
    groups: list[Group], kl_coef: float, config: Config, step: int
) -> list[Group]:
    """Fill in the episodes' advantages, and return the groups without their masked replies."""
    algo = config.algo
    if algo.drop_tied:
        groups = [group for group in groups if not is_tied(group)]
    if not algo.uses_rewards:
        for episode in flatten(groups):
            episode.advantages = [float(algo.is_supervised)] * episode.reply.length
    elif groups:
        estimate_advantages(groups, kl_coef, config, step)
    if algo.advantage == "batch":
        scale_by_batch([episode for episode in flatten(groups) if episode.score.applies])
    if algo.mask_cut_off:  # only now: they still count towards their group's baseline
        finished = ([episode for episode in group if episode.reply.stopped] for group in groups)
        groups = [group for group in finished if group]
    if algo.whiten:
        whiten_advantages([episode for episode in flatten(groups) if episode.score.applies])
    if config.teacher.path and groups:  # last, since it is neither centred nor scaled
        add_teaching(flatten(groups), config.teacher.coef, config.rollout.lag)
    return groups


def estimate_advantages(groups: list[Group], kl_coef: float, config: Config, step: int) -> None:
    algo, episodes = config.algo, flatten(groups)
    lengths = lengths_of(episodes)
    scores = shaped_scores(groups, config, step)  # (N,)
    penalties = torch.zeros(int(lengths.sum()))  # (T,)
    if kl_coef and algo.kl_in == "reward":
        penalties = kl_coef * kl_to_reference(episodes, algo.kl_estimator)

    if algo.compares_replies:
        rewards = scores - objective.as_rows(penalties, lengths).sum(dim=1)
        rewards = rewards.view(len(groups), -1)
        by_reply = objective.group_advantages(rewards, algo.advantage)
        for number, group in enumerate(groups):  # replies that no reward applies to do not count
            scored = [index for index, episode in enumerate(group) if episode.score.applies]
            if 0 < len(scored) < len(group):
                others = objective.group_advantages(rewards[None, number, scored], algo.advantage)
                by_reply[number, scored] = others[0] if len(scored) > 1 else 0.0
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
        episode.advantages = own if episode.score.applies else [0.0] * len(own)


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
    """For each token. The sampler's log-probs serve only where the trainer has made no pass."""
    sampled = joined(episode.old_logprobs or episode.reply.logprobs for episode in episodes)
    reference = joined(episode.reference_logprobs for episode in episodes)
    return objective.kl(sampled, reference, estimator)


def whiten_advantages(episodes: list[Episode]) -> None:
    advantages = joined(episode.advantages for episode in episodes).double()
    total, squares = advantages.sum().item(), advantages.square().sum().item()
    mine = {"count": len(advantages), "total": total, "squares": squares}
    moments = distributed.sum_over_ranks(mine)
    if episodes:
        for episode, own in by_episode(episodes, objective.whiten(advantages, **moments)):
            episode.advantages = own


def scale_by_batch(episodes: list[Episode]) -> None:
    mine = {"count": len(episodes), "squares": sum(e.advantages[0] ** 2 for e in episodes)}
    std = objective.batch_std(**distributed.sum_over_ranks(mine))
    for episode in episodes:
        episode.advantages = [advantage / std for advantage in episode.advantages]


def add_teaching(episodes: list[Episode], coef: float, lag: int) -> None:
    sampled = joined(e.old_logprobs if lag else e.reply.logprobs for e in episodes)
    teacher = joined(episode.teacher_logprobs for episode in episodes)
    advantages = joined(episode.advantages for episode in episodes)
    advantages += objective.distillation_advantages(sampled, teacher, coef)
    for episode, own in by_episode(episodes, advantages):
        episode.advantages = own


# --- Updates --------------------------------------------------------------------------------------
class Minibatch(NamedTuple):
    groups: list[Group]  # this rank's part, which may be empty
    counts: Counts

    def balanced(self) -> "Minibatch":
        """Losses are sums over global counts, so it does not matter which rank has a group."""
        return Minibatch(distributed.balance(self.groups, token_count), self.counts)


def update(
    learner: Learner, groups: list[Group], drawn: list[Group], config: Config, step: int
) -> Metrics:
    """Learn from `groups`, which are among the groups that this rank has `drawn`."""
    minibatches = split_minibatches(groups, config)
    factor = lr_factor(config.optim, step, config.steps)
    for_policy = minibatches if step > config.algo.critic_warmup else []
    metrics = update_policy(learner, for_policy, drawn, factor * config.optim.lr, config)
    if config.rollout.lag:  # the gap that the update saw is mostly the weights' own change
        metrics["staleness/steps"] = min(config.rollout.lag, step - 1)
        metrics["staleness/gap"] = metrics["logprob_gap"]
    if config.rollout.lag and step > 1:  # the first step's own gap checks the weights' transfer too
        metrics["logprob_gap"] = gap_to_sampler([(e, e.fresh_logprobs) for e in flatten(drawn)])
    if learner.critic is not None and minibatches:
        lr = factor * (config.optim.lr if config.critic.lr is None else config.critic.lr)
        metrics |= update_critic(learner, learner.critic, minibatches, lr, config)
    if learner.teacher is not None and minibatches:
        metrics["teacher/kl"] = kl_to_teacher(flatten(groups))
    if learner.reference is not None and minibatches:
        metrics |= control_kl(learner, flatten(groups), config, metrics.get("kl"))
    return metrics


def split_minibatches(groups: list[Group], config: Config) -> list[Minibatch]:
    """Even shares of the replies, in their order over all ranks. All get the same number."""
    replies = [(e.index, e.sample, e.reply.length) for e in flatten(groups)]
    everyone = sorted(distributed.gather(replies))
    uncut = 1 if config.algo.average == "group" else 2  # by index, or by index and sample
    units = [list(unit) for _, unit in groupby(everyone, lambda reply: reply[:uncut])]
    count = min(config.algo.minibatches, len(units))
    minibatches = []
    for number in range(count):
        own = units[len(units) * number // count : len(units) * (number + 1) // count]
        share = list(chain(*own))
        members = {(index, sample) for index, sample, _ in share}
        mine = ([e for e in group if (e.index, e.sample) in members] for group in groups)
        counts = Counts(len(share), sum(n for _, _, n in share), config.rollout.max_tokens)
        minibatches.append(Minibatch([group for group in mine if group], counts))
        for group in minibatches[-1].groups if config.algo.average == "group" else ():
            for episode in group:
                episode.divisor = len(own) * sum(e.reply.length for e in group)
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
    scored = [group for groups, _ in minibatches for group in groups]
    # The first mini-batch meets the weights that sampled it, and needs no pass for old log-probs.
    ahead = [group for groups, _ in minibatches[1:] for group in groups]
    if not any(distributed.gather([bool(scored)])):
        scored = ahead = [group for group in drawn if group[0].index == 0]  # to measure the gap
    old = {id(episode): episode.old_logprobs for episode in flatten(scored)}
    ahead = [group for group in ahead if not group[0].old_logprobs]
    old |= {id(episode): own for episode, own in logprobs_under(policy, ahead, config)}

    def loss_function(counts: Counts, batch: list[Episode]) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs, entropy = policy_pass(policy, batch, config, algo.entropy_coef > 0)
        if not old[id(batch[0])]:
            old.update((id(episode), own) for episode, own in by_episode(batch, logprobs.detach()))
        before = joined((old[id(episode)] for episode in batch), policy.device)
        kl_coef, lag = learner.kl_coef, config.rollout.lag
        return policy_objective(batch, logprobs, before, entropy, kl_coef, counts, algo, lag)

    totals: Counter[str] = Counter()
    norms: list[float] = []
    for groups, counts in minibatches * algo.epochs:
        sums = accumulate_gradient(policy, groups, partial(loss_function, counts), config)
        if algo.kl_stop and sums["drift"] / counts.tokens > algo.kl_stop:
            policy.zero_grad()
            break
        norms.append(apply_gradient(policy, learner, sums["loss"], lr, config.optim.max_grad_norm))
        totals.update({**sums, "tokens": counts.tokens})
    metrics = {
        "loss": totals["loss"] / max(len(norms), 1),
        "clip_fraction": totals["clipped"] / max(totals["tokens"], 1),
        "lr": lr,
        "updates": len(norms),
        **gradient_metrics(norms),
    }
    if algo.is_supervised:
        metrics["sft/loss"] = metrics["loss"]
    else:
        metrics["logprob_gap"] = gap_to_sampler([(e, old[id(e)]) for e in flatten(scored)])
    if algo.kl_coef and algo.kl_in == "loss" and minibatches:  # then every reply was scored
        episodes = [replace(episode, old_logprobs=old[id(episode)]) for episode in flatten(scored)]
        metrics["kl"] = mean_kl(episodes, algo.kl_estimator)
    for name, mean in logged_means(totals).items():
        if name not in ("clipped", "drift"):
            metrics[f"loss/{name}" if is_taken(name, metrics) else name] = mean
    return metrics


def is_taken(name: str, metrics: Metrics) -> bool:
    """Whether the loop has a metric of its own by this name, or may come to have one."""
    families = ["reward", "reply", "eval", "time", "sampling", "critic", "teacher", "tool"]
    families += ["staleness", "step", "entropy", "kl", "kl_coef"]
    return name in metrics or name.partition("/")[0] in families


def policy_objective(
    batch: list[Episode],
    logprobs: Tensor,  # (T,)
    old: Tensor,  # (T,), from before the step's first update
    entropy: Tensor,  # (T,)
    kl_coef: float,
    counts: Counts,
    algo: AlgoConfig,
    lag: int = 0,
) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's share of the loss, and values whose means go into the metrics."""
    device = logprobs.device
    advantages = joined((episode.advantages for episode in batch), device)
    lengths = lengths_of(batch, device)

    # With lag, the ratio goes back to the weights that sampled, unless an importance weight does.
    is_weighted = algo.importance_cap is not None or bool(algo.importance_range)
    sampled = old
    if lag or is_weighted:
        sampled = joined((episode.reply.logprobs for episode in batch), device)
    ratio = objective.ratio(logprobs, old if is_weighted else sampled, lengths, algo.ratio)
    losses, clipped = objective.policy_loss(logprobs, ratio, advantages, algo)
    logged = {"clipped": clipped, "drift": objective.kl(old, logprobs.detach(), "k3")}
    if algo.importance_cap is not None:
        losses = losses * objective.importance_weights(old, sampled, algo.importance_cap)
    if algo.importance_range:
        weights = objective.masked_weights(old, sampled, lengths, algo)
        losses, logged["masked_fraction"] = losses * weights, weights == 0
    if kl_coef and algo.kl_in == "loss":
        reference = joined((episode.reference_logprobs for episode in batch), device)
        losses = losses + kl_coef * objective.kl(logprobs, reference, algo.kl_estimator)
    losses = losses - algo.entropy_coef * entropy

    if algo.average == "group":
        divisors = torch.tensor([episode.divisor for episode in batch], device=device)
        return objective.group_average(losses, lengths, divisors), logged
    return objective.average(losses, lengths, counts, algo.average), logged


def update_critic(
    learner: Learner, critic: Critic, minibatches: list[Minibatch], lr: float, config: Config
) -> Metrics:
    totals: Counter[str] = Counter()
    norms = []
    for groups, counts in [minibatch.balanced() for minibatch in minibatches] * config.algo.epochs:
        loss_function = partial(critic_batch_loss, critic, counts, config)
        sums = accumulate_gradient(critic, groups, loss_function, config)
        norms.append(apply_gradient(critic, learner, sums["loss"], lr, config.optim.max_grad_norm))
        totals.update(sums)
    metrics = {"loss": totals["loss"] / len(norms), "lr": lr, **gradient_metrics(norms)}
    for name, mean in logged_means(totals).items():
        metrics[f"loss/{name}" if name in metrics else name] = mean
    return {f"critic/{name}": value for name, value in metrics.items()}


def critic_batch_loss(
    critic: Critic, counts: Counts, config: Config, batch: list[Episode]
) -> tuple[Tensor, dict[str, Tensor]]:
    old = joined((episode.values for episode in batch), critic.device)
    returns = joined((episode.returns for episode in batch), critic.device)
    values = at_sampled(batch, critic(pairs(batch)))
    losses = objective.value_loss(values, old, returns, config.algo.value_clip)
    return objective.average(losses, lengths_of(batch, critic.device), counts, "token"), {}


def logged_means(totals: Counter[str]) -> Metrics:
    names = sorted(key.removeprefix("count/") for key in totals if key.startswith("count/"))
    return {n: totals[f"sum/{n}"] / totals[f"count/{n}"] for n in names if totals[f"count/{n}"]}


def gradient_metrics(norms: list[float]) -> Metrics:
    return {
        "grad_norm": sum(norms) / max(len(norms), 1),
        "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
    }


def mean_over_ranks(tokens: Tensor) -> float:
    sums = {"total": tokens.double().sum().item(), "tokens": len(tokens)}
    totals = distributed.sum_over_ranks(sums)
    return totals["total"] / totals["tokens"]


def mean_kl(episodes: list[Episode], estimator: str) -> float:
    return mean_over_ranks(kl_to_reference(episodes, estimator))


def kl_to_teacher(episodes: list[Episode]) -> float:
    sampled = joined(episode.reply.logprobs for episode in episodes)
    return mean_over_ranks(sampled - joined(episode.teacher_logprobs for episode in episodes))


def control_kl(
    learner: Learner, episodes: list[Episode], config: Config, kl: float | None = None
) -> Metrics:
    """Adapt the coefficient for the next step to the rollout's KL, measured here if not given."""
    algo, coef = config.algo, learner.kl_coef
    kl = mean_kl(episodes, algo.kl_estimator) if kl is None else kl
    replies = sum(distributed.gather([len(episodes)]))
    if algo.kl_target is not None and math.isfinite(kl):
        controller = algo.kl_target, replies, algo.kl_horizon
        learner.kl_coef = objective.adapted_kl_coef(coef, kl, *controller)
    return {"kl": kl, "kl_coef": coef}


def gap_to_sampler(scored: list[tuple[Episode, list[float]]]) -> float:
    """The mean distance between the trainer's log-probs, where known, and the sampler's."""
    known = [(ours, episode.reply.logprobs) for episode, ours in scored if ours]
    gaps = joined(ours for ours, _ in known) - joined(theirs for _, theirs in known)
    return mean_over_ranks(gaps.abs())


def lr_factor(config: OptimConfig, step: int, steps: int) -> float:
    """Rises to 1 over the warm-up. A decay would reach 0 one step after the last."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return factors[config.schedule]


def apply_gradient(
    network: Network, learner: Learner, loss: float, lr: float, max_norm: float
) -> float:
    """Clip and step, and return the norm. All ranks have one gradient, so all skip a NaN."""
    optimizer = learner.optimizers[network]
    norm = distributed.clip_gradients(network.trainable(), max_norm)
    if not math.isfinite(loss):
        norm = math.nan
    if math.isfinite(norm):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    network.zero_grad()  # frees the gradients' memory for sampling
    return norm


# --- Passes, in micro-batches under the token budget ----------------------------------------------
def pairs(batch: list[Episode]) -> list[Pair]:
    return [(episode.prompt_ids, episode.reply.ids) for episode in batch]


def token_count(group: Group) -> int:
    return len(group[0].prompt_ids) + sum(len(episode.reply.ids) for episode in group)


def micro_batches(network: Network, groups: list[Group], config: Config) -> Iterator[list[Episode]]:
    """Each is to get one pass. Passes that only keep a sharded network in step are made here."""
    widest = max((token_count([episode]) for episode in flatten(groups)), default=0)
    cost = token_count if network.kernel else lambda group: len(group) * widest
    budget = distributed.token_budget(config.optim.micro_batch_tokens, network.device)
    pieces = [distributed.split(group, budget, cost) for group in groups]
    remainders = [own.pop() for own in pieces if len(own) > 1]  # last, where they can share passes
    batches = distributed.pack([*chain(*pieces), *remainders], budget, cost)
    for batch in distributed.in_lockstep(network, batches, config.parallel):
        if batch is not None:
            yield flatten(batch)
        elif (nothing := 0 * network(FILLER)[0].sum()).requires_grad:
            nothing.backward()


def at_sampled(batch: list[Episode], values: Tensor) -> Tensor:
    """Of a value at each reply token, those at the tokens that the policy sampled."""
    if all(episode.reply.mask is None for episode in batch):
        return values
    return values[joined((episode.reply.is_sampled for episode in batch), values.device)]


def policy_pass(
    policy: Policy, batch: list[Episode], config: Config, with_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    temperature = 1.0 if config.algo.is_supervised else config.rollout.temperature
    logprobs, entropy = policy(pairs(batch), temperature, with_entropy)
    return at_sampled(batch, logprobs), at_sampled(batch, entropy)


@torch.no_grad()
def logprobs_under(
    policy: Policy, groups: list[Group], config: Config
) -> Iterator[tuple[Episode, list[float]]]:
    for batch in micro_batches(policy, groups, config):
        yield from by_episode(batch, policy_pass(policy, batch, config)[0])


def accumulate_gradient(
    network: Network, groups: list[Group], loss_function: LossFunction, config: Config
) -> dict[str, float]:
    """Leave one update's gradient in `.grad`, and return its sums. Both are over all ranks.

    A logged tensor is summed and counted entry by entry, be those tokens or replies. A single
    number is taken for a mean over its micro-batch's tokens, and counts once for each of them.
    """
    sums: dict[str, Any] = {"loss": torch.zeros((), device=network.device)}
    with distributed.summed_gradients(network.trainable(), config.parallel):
        for batch in micro_batches(network, groups, config):
            loss, logged = loss_function(batch)
            loss.backward()
            sums["loss"] = sums["loss"] + loss.detach()
            for name, given in logged.items():
                values = torch.as_tensor(given).detach()
                if values.dim() == 0:
                    values = values.expand(sum(episode.reply.length for episode in batch))
                sums[f"sum/{name}"] = sums.get(f"sum/{name}", 0) + values.sum(dtype=torch.float32)
                sums[f"count/{name}"] = sums.get(f"count/{name}", 0) + values.numel()
    totals = distributed.sum_over_ranks({k: float(total) for k, total in sums.items()})
    plain = {key.removeprefix("sum/"): totals[key] for key in totals if key.startswith("sum/")}
    return plain | totals
