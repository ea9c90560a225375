"""What training changes and a checkpoint holds: the networks, their optimizers, the KL weight."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import distributed
from config import Config, OptimConfig
from critic import Critic
from model import Network, Policy


@dataclass
class Learner:
    policy: Policy
    reference: Policy | None  # only with a KL term; under LoRA, the policy itself
    critic: Critic | None  # only with GAE
    optimizers: dict[Network, torch.optim.Optimizer]
    kl_coef: float  # algo.kl_coef, until algo.kl_target adapts it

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
    optimizers: dict[Network, torch.optim.Optimizer] = {
        network: distributed.make_adamw(
            network.trainable(),
            config.parallel,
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
