"""Advantages and losses, as pure tensor functions. docs/objectives.md maps them to the papers.

Tokens lie in one flat tensor (T,), reply after reply, and `lengths` (N,) has their lengths.
A loss is a weighted sum whose weights come from counts over the whole update, so micro-batches
and ranks simply add up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from config import AlgoConfig

EPSILON = 1e-6
MAX_LOG_RATIO = 20.0  # clamped before exp: afterwards, an overflow would leave a NaN gradient
DPPO_MAX_RATIO = 1e4


class Counts(NamedTuple):
    """The size of one update, over all ranks and micro-batches."""

    replies: int
    tokens: int
    max_tokens: int  # the limit on a reply's length


def group_advantages(rewards: Tensor, estimator: str) -> Tensor:
    """Rewards (groups, samples) to advantages of the same shape."""
    mean = rewards.mean(dim=1, keepdim=True)
    # The mean of equal rewards such as 0.1 is off by rounding, and dividing would magnify that.
    all_equal = (rewards == rewards[:, :1]).all(dim=1, keepdim=True)
    centered = torch.where(all_equal, 0.0, rewards - mean)
    if estimator == "grpo":
        return centered / (rewards.std(dim=1, keepdim=True) + EPSILON)
    if estimator in ("centered", "batch"):  # the latter is then scaled over all ranks
        return centered
    if estimator == "rloo":  # R minus the mean of the others
        return centered * rewards.shape[1] / (rewards.shape[1] - 1)
    if estimator == "maxrl":  # the rarer a success, the more it counts
        return centered / (mean.abs() + EPSILON)
    raise ValueError(f"unknown advantage estimator {estimator!r}")


def gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float) -> Tensor:
    """Each token's advantage. `values[t]` is read just before token t, and is 0 after the end."""
    rewards, values = as_rows(rewards, lengths), as_rows(values, lengths)  # (N, longest)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for t in reversed(range(advantages.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages[in_reply(lengths)]


def whiten(values: Tensor, count: float, total: float, squares: float) -> Tensor:
    """To mean 0 and variance 1, given the count, sum and sum of squares over all ranks."""
    mean = total / count
    variance = max(squares - count * mean**2, 0) / max(count - 1, 1)
    return (values - mean) / (variance + 1e-8) ** 0.5


def batch_std(count: float, squares: float) -> float:
    """ScaleRL's divisor, from sums over a step's centred rewards, whose mean is 0."""
    return (squares / max(count - 1, 1)) ** 0.5 + EPSILON


def overlong_penalty(lengths: Tensor, max_tokens: int, buffer: float) -> Tensor:
    """DAPO's ramp: 0 until the last `buffer` share of max_tokens, and 1 at max_tokens."""
    return (1 - (max_tokens - lengths) / (buffer * max_tokens)).clamp(min=0)


def kl(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """Schulman's estimates of KL(policy, reference), at tokens that the policy sampled."""
    difference = logprobs - reference
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference**2 / 2
    if estimator == "k3":
        difference = difference.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return (-difference).expm1() + difference
    raise ValueError(f"unknown KL estimator {estimator!r}")


def adapted_kl_coef(coef: float, kl: float, target: float, replies: int, horizon: int) -> float:
    """The controller of Ziegler et al. (arXiv 1909.08593), after a step of `replies` replies."""
    return coef * (1 + min(max(kl / target - 1, -0.2), 0.2) * replies / horizon)


def ratio(logprobs: Tensor, old: Tensor, lengths: Tensor, level: str) -> Tensor:
    """The policy's probability over the old policy's, for each token."""
    log_ratio = logprobs - old
    if level == "reply":  # GSPO: the reply's mean as the value, the token's own gradient
        mean = as_rows(log_ratio.detach(), lengths).sum(dim=1) / lengths
        log_ratio = logprobs - logprobs.detach() + mean.repeat_interleave(lengths)
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def policy_loss(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, algo: AlgoConfig
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the clip changed it."""
    plain = ratio * advantages
    clipped = ratio.clamp(1 - algo.clip_low, 1 + algo.clip_high) * advantages
    if algo.loss == "clip":
        gains = torch.minimum(plain, clipped)
        if algo.dual_clip is not None:
            gains = torch.where(advantages < 0, gains.maximum(algo.dual_clip * advantages), gains)
        return -gains, gains != plain
    if algo.loss == "cispo":  # the clip bounds a weight, so every token keeps a gradient
        return -clipped.detach() * logprobs, clipped != plain
    never = torch.zeros_like(ratio, dtype=torch.bool)
    if algo.loss == "sapo":  # the gate's slope is 1 at a ratio of 1, and fades on either side
        tau = torch.where(advantages > 0, algo.sapo_tau[0], algo.sapo_tau[1])
        return -advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1)), never
    if algo.loss == "dppo":
        now = logprobs.detach().exp()
        before = (now / ratio.detach()).clamp(max=1)
        is_far = binary_divergence(before, now, algo.dppo_divergence) > algo.dppo_delta
        masked = is_far & (advantages * (now - before) > 0)  # a way back stays open
        weights = ratio.detach().clamp(max=DPPO_MAX_RATIO) * ~masked
        return -weights * advantages * logprobs, masked
    if algo.loss == "sft":
        return -advantages * logprobs, never
    raise ValueError(f"unknown loss {algo.loss!r}")


def binary_divergence(q: Tensor, p: Tensor, kind: str) -> Tensor:
    """Between two probabilities of one token, with all other tokens taken as one."""
    if kind == "tv":
        return (p - q).abs()
    others = (1 - q + 1e-8) / (1 - p + 1e-8)  # in fp32, a sure token's probability is 1
    return q * (q / p).log() + (1 - q) * others.log()


def importance_weights(old: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, for a sampler that differs from the trainer."""
    return (old - sampled).exp().clamp(max=cap)


def masked_weights(old: Tensor, sampled: Tensor, lengths: Tensor, algo: AlgoConfig) -> Tensor:
    """Masked importance sampling: where the two differ too much, nothing is learned."""
    log_ratio, (low, high) = old - sampled, algo.importance_range
    if algo.importance_level == "reply":
        log_ratio = as_rows(log_ratio, lengths).sum(dim=1).repeat_interleave(lengths)
    weights = log_ratio.exp()
    return torch.where((low <= weights) & (weights <= high), weights, 0.0)


def distillation_advantages(sampled: Tensor, teacher: Tensor, coef: float) -> Tensor:
    """With these, the policy gradient descends KL(policy, teacher) at each sampled position."""
    return -coef * (sampled - teacher)


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    errors = (values - returns) ** 2
    if clip is not None:
        errors = torch.maximum(errors, (values.clamp(old - clip, old + clip) - returns) ** 2)
    return errors / 2


def average(losses: Tensor, lengths: Tensor, counts: Counts, method: str) -> Tensor:
    """These tokens' share of the update's loss."""
    if method == "reply":
        return (losses / lengths.repeat_interleave(lengths)).sum() / counts.replies
    if method == "token":
        return losses.sum() / counts.tokens
    if method == "constant":
        return losses.sum() / (counts.replies * counts.max_tokens)
    if method == "sum":
        return losses.sum() / counts.replies
    raise ValueError(f"unknown loss average {method!r}")


def group_average(losses: Tensor, lengths: Tensor, divisors: Tensor) -> Tensor:
    """ScaleRL's. A reply's divisor (N,) is its group's tokens times the update's groups."""
    return (losses / divisors.repeat_interleave(lengths)).sum()


def in_reply(lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]  # (N, L)


def as_rows(tokens: Tensor, lengths: Tensor) -> Tensor:
    """(T,) to (N, L): a row for each reply, with zeros after its end."""
    mask = in_reply(lengths)
    return tokens.new_zeros(mask.shape).masked_scatter(mask, tokens)
