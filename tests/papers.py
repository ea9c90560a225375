"""The papers' formulas as plain loops over replies and tokens. Shares no code with the product."""

import copy
import math
import statistics
from types import SimpleNamespace

import torch
from helpers import stock_distributions


def record(example):
    """An episode with lists of numbers beside it, to be filled in."""
    lists = {name: x.tolist() for name, x in vars(example).items() if isinstance(x, torch.Tensor)}
    return SimpleNamespace(**vars(copy.deepcopy(example.episode)), **{"values": []} | lists)


def kl(difference, estimator):
    difference = torch.as_tensor(difference)
    estimates = {
        "k1": difference,
        "k2": difference**2 / 2,
        "k3": (-difference).exp() - 1 + difference,
    }
    return estimates[estimator]


def token_rewards(episode, config):
    algo, length, limit = config.algo, len(episode.reply.ids), config.rollout.max_tokens
    rewards = [0.0] * length
    if algo.kl_coef and algo.kl_in == "reward":
        for t in range(length):
            difference = episode.old_logprobs[t] - episode.reference_logprobs[t]
            rewards[t] -= algo.kl_coef * kl(difference, algo.kl_estimator).item()
    rewards[-1] += episode.score.reward
    buffer = algo.overlong_buffer * limit
    if length > limit - buffer:
        rewards[-1] -= algo.overlong_penalty * (length - (limit - buffer)) / buffer
    return rewards


def advantages_of(episode, group, config):
    algo, rewards = config.algo, token_rewards(episode, config)
    length = len(rewards)
    if algo.loss == "sft" or algo.advantage == "none":
        return [float(algo.loss == "sft")] * length
    if algo.advantage == "reinforce":
        return [sum(algo.gamma**k * r for k, r in enumerate(rewards[t:])) for t in range(length)]
    if algo.advantage == "gae":
        values = [*episode.values, 0.0]
        errors = [rewards[t] + algo.gamma * values[t + 1] - values[t] for t in range(length)]
        decay = algo.gamma * algo.gae_lambda
        return [sum(decay**k * error for k, error in enumerate(errors[t:])) for t in range(length)]
    own, totals = sum(rewards), [sum(token_rewards(e, config)) for e in group]
    others = [sum(token_rewards(e, config)) for e in group if e is not episode]
    mean = statistics.mean(totals)
    by_estimator = {
        "grpo": (own - mean) / (statistics.stdev(totals) + 1e-6),
        "centered": own - mean,
        "batch": own - mean,
        "rloo": own - statistics.mean(others),
        "maxrl": (own - mean) / (mean + 1e-6),
    }
    return [by_estimator[algo.advantage]] * length


def assign(groups, config):
    """Fill in advantages and returns, and list the episodes that are trained on."""
    kept = []
    if config.algo.drop_tied:
        groups = [group for group in groups if statistics.stdev(e.score.reward for e in group)]
    for group in groups:
        for episode in group:
            episode.advantages = advantages_of(episode, group, config)
            episode.returns = [
                a + v for a, v in zip(episode.advantages, episode.values, strict=False)
            ]
            if episode.reply.stopped or not config.algo.mask_cut_off:
                kept.append(episode)
    if config.algo.advantage == "batch":
        std = statistics.stdev(episode.advantages[0] for group in groups for episode in group)
        for episode in kept:
            episode.advantages = [advantage / (std + 1e-6) for advantage in episode.advantages]
    if config.algo.whiten:
        tokens = [advantage for episode in kept for advantage in episode.advantages]
        mean, scale = statistics.mean(tokens), (statistics.variance(tokens) + 1e-8) ** 0.5
        for episode in kept:
            episode.advantages = [(advantage - mean) / scale for advantage in episode.advantages]
    for episode in kept if config.teacher.path else ():
        for t, teachers in enumerate(episode.teacher_logprobs):
            episode.advantages[t] += config.teacher.coef * (teachers - episode.reply.logprobs[t])
    return kept


def dppo_mask(p, q, advantage, algo):
    kl = q * math.log(q / p) + (1 - q) * math.log((1 - q) / (1 - p))
    divergence = abs(p - q) if algo.dppo_divergence == "tv" else kl
    return 0 if advantage * (p - q) > 0 and divergence > algo.dppo_delta else 1


def policy_loss(lm, episodes, config):
    algo, by_reply = config.algo, []
    for episode in episodes:
        ids = episode.reply.ids
        temperature = 1 if algo.loss == "sft" else config.rollout.temperature
        now = stock_distributions(lm, episode.prompt_ids, ids, temperature)
        log_ratios = [now[t, token] - episode.old_logprobs[t] for t, token in enumerate(ids)]
        losses = []
        for t, (token, advantage) in enumerate(zip(ids, episode.advantages, strict=True)):
            ratio = (sum(log_ratios) / len(ids) if algo.ratio == "reply" else log_ratios[t]).exp()
            clipped = ratio.clamp(1 - algo.clip_low, 1 + algo.clip_high)
            if algo.loss == "cispo":
                loss = -clipped.detach() * advantage * now[t, token]
            elif algo.loss == "sapo":
                tau = algo.sapo_tau[0] if advantage > 0 else algo.sapo_tau[1]
                loss = -advantage * (4 / tau) / (1 + (-tau * (ratio - 1)).exp())
            elif algo.loss == "dppo":
                p, q = now[t, token].exp().item(), math.exp(episode.old_logprobs[t])
                loss = -dppo_mask(p, q, advantage, algo) * (p / q) * advantage * now[t, token]
            elif algo.loss == "sft":
                loss = -now[t, token]
            else:
                loss = -min(ratio * advantage, clipped * advantage)
                if algo.dual_clip and advantage < 0:
                    loss = min(loss, -algo.dual_clip * advantage + 0 * loss)
            if algo.importance_range:
                places = range(len(ids)) if algo.importance_level == "reply" else [t]
                r = math.exp(
                    sum(episode.old_logprobs[i] - episode.reply.logprobs[i] for i in places)
                )
                loss = loss * r * (algo.importance_range[0] <= r <= algo.importance_range[1])
            if algo.importance_cap:
                mismatch = torch.tensor(episode.old_logprobs[t] - episode.reply.logprobs[t]).exp()
                loss = loss * min(mismatch, algo.importance_cap)
            if algo.kl_coef and algo.kl_in == "loss":
                difference = now[t, token] - episode.reference_logprobs[t]
                loss = loss + algo.kl_coef * kl(difference, algo.kl_estimator)
            losses.append(loss + algo.entropy_coef * (now[t].exp() @ now[t]))
        by_reply.append(torch.stack(losses))
    total, replies = torch.cat(by_reply).sum(), len(by_reply)
    by_group = {}
    for episode, losses in zip(episodes, by_reply, strict=True):
        by_group.setdefault(episode.index, []).append(losses)
    return {
        "group": sum(torch.cat(own).mean() for own in by_group.values()) / len(by_group),
        "reply": sum(losses.mean() for losses in by_reply) / replies,
        "token": total / sum(len(losses) for losses in by_reply),
        "constant": total / (replies * config.rollout.max_tokens),
        "sum": total / replies,
    }[algo.average]


def values_of(critic, episode):
    """V_t is read from the text before token t, alone."""
    texts = [episode.prompt_ids + episode.reply.ids[:t] for t in range(len(episode.reply.ids))]
    states = [critic.lm(torch.tensor([text])).last_hidden_state[0, -1] for text in texts]
    return [state @ critic.weight + critic.bias[0] for state in states]


def critic_loss(critic, episodes, config):
    clip, losses = config.algo.value_clip or torch.inf, []
    for e in episodes:
        for value, old, target in zip(values_of(critic, e), e.values, e.returns, strict=True):
            clipped = value.clamp(old - clip, old + clip)
            losses.append(0.5 * max((value - target) ** 2, (clipped - target) ** 2))
    return torch.stack(losses).mean()
