"""What training changes and a checkpoint holds: the networks, their optimizers, the KL weight."""

import math
from dataclasses import dataclass

import torch

from config import Config, OptimConfig
from critic import Critic
from model import Network, Policy


@dataclass
class Learner:
    policy: Policy
    reference: Policy | None  # never trained; only with a KL term
    critic: Critic | None  # only with GAE
    optimizers: dict[Network, torch.optim.Optimizer]
    kl_coef: float  # algo.kl_coef, until algo.kl_target adapts it


def make_learner(
    policy: Policy, reference: Policy | None, critic: Critic | None, config: Config
) -> Learner:
    optimizers: dict[Network, torch.optim.Optimizer] = {
        network: torch.optim.AdamW(
            network.trainable(),
            betas=(config.optim.betas[0], config.optim.betas[1]),
            weight_decay=config.optim.weight_decay,
            fused=True,
        )
        for network in (policy, critic)
        if network is not None
    }
    return Learner(policy, reference, critic, optimizers, config.algo.kl_coef)


def lr_factor(config: OptimConfig, step: int, steps: int) -> float:
    """Rises to 1 over the warm-up. A decay would reach 0 one step after the last."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return factors[config.schedule]


def apply_gradient(network: Network, learner: Learner, lr: float, max_norm: float) -> float:
    """Clip and step, and return the norm. All ranks have one gradient, so all skip a NaN."""
    optimizer = learner.optimizers[network]
    norm = torch.nn.utils.clip_grad_norm_(network.trainable(), max_norm).item()
    if math.isfinite(norm):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    optimizer.zero_grad()  # frees the gradients' memory for sampling
    return norm
