"""Run a network over episodes, in micro-batches under the token budget."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import distributed
from batching import pack
from config import Config
from episodes import Episode, Group, by_episode, flatten
from learner import Learner
from lora import adapters_off
from model import Network, Pair, Policy

DEFAULT_BUDGETS = {"cpu": 1024}  # a CPU is at its full speed well below a GPU's 4096

# A micro-batch to its share of the loss, and to tensors whose sums are wanted.
LossFunction = Callable[[list[Episode]], tuple[Tensor, dict[str, Tensor]]]


def pairs(batch: list[Episode]) -> list[Pair]:
    return [(episode.prompt_ids, episode.reply.ids) for episode in batch]


def tokens(group: Group) -> int:
    return len(group[0].prompt_ids) + sum(len(episode.reply.ids) for episode in group)


def micro_batches(network: Network, groups: list[Group], config: Config) -> Iterator[list[Episode]]:
    """Each is to get one pass. Passes that only keep a sharded network in step are made here."""
    widest = max((tokens([episode]) for episode in flatten(groups)), default=0)
    cost = tokens if network.kernel else lambda group: len(group) * widest
    budget = config.optim.micro_batch_tokens or DEFAULT_BUDGETS.get(network.device.type, 4096)
    for batch in distributed.in_lockstep(network, pack(groups, budget, cost), config.parallel):
        if batch is not None:
            yield flatten(batch)
        elif (nothing := 0 * network([([0], [0])])[0].sum()).requires_grad:
            nothing.backward()


@torch.no_grad()
def logprobs_under(
    policy: Policy, groups: list[Group], config: Config
) -> Iterator[tuple[Episode, list[float]]]:
    for batch in micro_batches(policy, groups, config):
        logprobs, _ = policy(pairs(batch), config.rollout.temperature)
        yield from by_episode(batch, logprobs)


@torch.no_grad()
def annotate(learner: Learner, groups: list[Group], config: Config) -> None:
    """Give the episodes the reference's log-probs and the critic's values, if there are such."""
    if learner.reference is not None:
        with adapters_off(learner.reference):
            for episode, logprobs in logprobs_under(learner.reference, groups, config):
                episode.reference_logprobs = logprobs
    if learner.critic is not None:
        for batch in micro_batches(learner.critic, groups, config):
            for episode, values in by_episode(batch, learner.critic(pairs(batch))):
                episode.values = values


def accumulate_gradient(
    network: Network, groups: list[Group], loss_function: LossFunction, config: Config
) -> dict[str, float]:
    """Leave one update's gradient in `.grad`, and return its sums. Both are over all ranks."""
    sums: dict[str, Tensor] = {"loss": torch.zeros((), device=network.device)}
    with distributed.summed_gradients(network.trainable(), config.parallel):
        for batch in micro_batches(network, groups, config):
            loss, logged = loss_function(batch)
            loss.backward()
            for name, values in {"loss": loss, **logged}.items():
                sums[name] = sums.get(name, 0) + values.detach().sum()
    return distributed.sum_over_ranks({name: total.item() for name, total in sums.items()})
