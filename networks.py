"""Load the networks of a run, and fit them out: attention, LoRA, recomputation and sharding."""

from typing import Any

import torch

import activations
import distributed
import fast_paths
import lora
import pretrained
from config import Config, require
from console import say
from critic import load_critic
from learner import Learner, make_learner
from model import Network, Policy
from pretrained import Source
from reward_model import RewardModel
from rollout import Sampler
from rows import derive_seed

Hardware = tuple[torch.device, torch.dtype]  # the dtype is that of compute


def load_policy(config: Config, source: Source, hardware: Hardware) -> Policy:
    policy = pretrained.load_policy(source, *hardware)
    say(f"model      {source.path} ({policy.lm.num_parameters() / 1e6:.3g}M parameters)")
    say(f"attention  {fast_paths.choose_attention(policy, config.model.attention)}")
    if policy.head is None:
        say("logits     not in chunks: this model's last layers cannot be run apart from it")
    return policy


def load_sampler(config: Config, policy: Policy, tokenizer: Any) -> Sampler:
    sampler, choice = fast_paths.choose_sampler(policy, tokenizer, config.rollout)
    say(f"sampler    {choice}")
    return sampler


def load_reward_model(config: Config, hardware: Hardware) -> RewardModel | None:
    if config.reward.model is None:
        return None
    say(f"reward     {config.reward.model}; accuracy is still the grader's")
    return RewardModel(Source.of(config, "reward.model", config.reward.model), *hardware)


def load_learner(config: Config, source: Source, policy: Policy) -> Learner:
    """The policy must have passed its comparisons by now: they need it whole and in fp32."""
    hardware = policy.device, policy.dtype
    fit_out(policy, config)
    reference = critic = None
    if config.algo.kl_coef and config.lora.rank:
        reference = policy  # with its adapters off
    elif config.algo.kl_coef:  # from `source`, so that a resumed run is held to the same model
        reference = pretrained.load_policy(source, *hardware).requires_grad_(False)
        reference.use(policy.kernel)
        fit_out(reference, config)
    if config.algo.advantage == "gae":
        if config.critic.path:
            source = Source.of(config, "critic.path", config.critic.path)
        critic = load_critic(source, *hardware)
        require(
            critic.vocab_size >= policy.vocab_size,
            f"critic.path: {source.path} embeds fewer ids than the policy can sample",
        )
        choice = fast_paths.choose_attention(critic, config.model.attention)
        say(f"critic     {source.path}; {choice}")
        fit_out(critic, config)
    return make_learner(policy, reference, critic, config)


def fit_out(network: Network, config: Config) -> None:
    if config.lora.rank:
        lora.add_adapters(network, config.lora, derive_seed("lora", config.seed))
    if config.model.recompute:
        activations.recompute(network.layers())
    if config.parallel.shard == "full":
        distributed.shard(network, config.parallel)
    else:
        narrow_frozen_weights(network)


def narrow_frozen_weights(network: Network) -> None:
    """Autocast would round these at every use, so the results stay the same."""
    for layer in network.layers():
        for module in layer.modules():
            if type(module) is torch.nn.Linear and not module.weight.requires_grad:
                module.to(network.dtype)
