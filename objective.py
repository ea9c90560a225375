"""Advantages and losses, as pure tensor functions.

The default is GRPO (Shao et al. 2024, arXiv 2402.03300) without its KL term. Tokens lie in one
flat tensor, reply after reply, so there are no masks. A loss is a weighted sum whose weights come
from counts over the whole update: micro-batches and ranks then simply add up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from config import AlgoConfig

EPSILON = 1e-6
MAX_LOG_RATIO = 20.0  # clamped before exp: afterwards, an overflow would leave a NaN gradient


class Counts(NamedTuple):
    """The size of one update, over all ranks and micro-batches."""

    replies: float
    tokens: float


def advantages(rewards: Tensor, estimator: str) -> Tensor:
    """Rewards (groups, samples) to advantages of the same shape."""
    mean = rewards.mean(dim=1, keepdim=True)
    # The mean of equal rewards such as 0.1 is off by rounding, and dividing would magnify that.
    all_equal = (rewards == rewards[:, :1]).all(dim=1, keepdim=True)
    centered = torch.where(all_equal, 0.0, rewards - mean)
    if estimator == "grpo":
        return centered / (rewards.std(dim=1, keepdim=True) + EPSILON)
    if estimator == "maxrl":  # arXiv 2602.02710: the rarer a success, the more it counts
        return centered / (mean.abs() + EPSILON)
    if estimator == "centered":
        return centered
    raise ValueError(f"unknown advantage estimator {estimator!r}")


def token_weights(lengths: Tensor, counts: Counts, average: str) -> Tensor:
    """Each token's share of the update's loss, from the replies' lengths."""
    own_length = lengths.repeat_interleave(lengths)  # (T,)
    if average == "reply":
        return 1 / (own_length * counts.replies)
    if average == "token":
        return torch.ones_like(own_length) / counts.tokens
    raise ValueError(f"unknown loss average {average!r}")


def clip_loss(log_ratio: Tensor, advantage: Tensor, algo: AlgoConfig) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate for each token, and where the clip removed its gradient."""
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain = ratio * advantage
    clipped = ratio.clamp(1 - algo.clip_low, 1 + algo.clip_high) * advantage
    return -torch.minimum(plain, clipped), clipped < plain


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) that is unbiased and never negative."""
    log_ratio = (reference - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.exp() - 1 - log_ratio


def token_losses(
    logprobs: Tensor,
    entropy: Tensor,
    advantage: Tensor,
    old: Tensor,
    reference: Tensor | None,
    algo: AlgoConfig,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's loss, and the values for each token whose means are logged. All are (T,)."""
    losses, was_clipped = clip_loss(logprobs - old, advantage, algo)
    logged = {"clip_fraction": was_clipped}
    if reference is not None:
        logged["kl"] = k3(logprobs, reference)
        losses = losses + algo.kl_coef * logged["kl"]
    return losses - algo.entropy_coef * entropy, logged
