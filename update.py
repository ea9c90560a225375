"""The optimizer's part of a step: mini-batches, micro-batches, one sum over ranks, AdamW."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

import distributed
import objective
from batching import pack
from config import Config, OptimConfig
from episodes import Episode, Group
from model import Pair, Policy
from objective import Counts


def make_optimizer(policy: Policy, config: OptimConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        [parameter for parameter in policy.parameters() if parameter.requires_grad],
        lr=config.lr,
        betas=(config.betas[0], config.betas[1]),
        weight_decay=config.weight_decay,
        fused=True,
    )


def update(
    policy: Policy,
    reference: Policy | None,
    optimizer: torch.optim.Optimizer,
    groups: list[Group],
    config: Config,
) -> dict[str, float]:
    """Learn from this rank's `groups`, together with the other ranks. Returns the metrics."""
    # Cut from the order over all ranks, so that their number does not matter.
    minibatches: list[list[Group]] = [[] for _ in range(config.algo.minibatches)]
    for group in groups:
        minibatches[group[0].index * len(minibatches) // config.rollout.prompts].append(group)

    # The first mini-batch meets the weights that sampled it, and needs no pass for old log-probs.
    later = [group for minibatch in minibatches[1:] for group in minibatch]
    for episode, logprobs in score_replies(policy, worth_scoring(later, config), config):
        episode.old_logprobs = logprobs
    if reference is not None:
        for episode, logprobs in score_replies(reference, groups, config):
            episode.reference_logprobs = logprobs

    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=policy.device))
    norms = []
    for minibatch in minibatches:
        accumulate_gradient(policy, minibatch, config, sums)
        norms.append(apply_gradient(policy, optimizer, config.optim.max_grad_norm))

    totals = distributed.sum_over_ranks({name: value.item() for name, value in sums.items()})
    tokens, scored, loss, gap = (totals.pop(name) for name in ("tokens", "scored", "loss", "gap"))
    return {
        "loss": loss / len(minibatches),
        "grad_norm": torch.stack(norms).mean().item(),
        "skipped_updates": sum(not norm.isfinite() for norm in norms),
        "lr": optimizer.param_groups[0]["lr"],
        "logprob_gap": gap / scored,
        **{name: total / tokens for name, total in totals.items()},
    }


def accumulate_gradient(
    policy: Policy, groups: list[Group], config: Config, sums: dict[str, Tensor]
) -> None:
    """Leave one update's gradient, summed over ranks, in `.grad`, and add its metrics to `sums`."""
    lengths = [len(episode.reply.ids) for group in groups for episode in group]
    counts = Counts(**distributed.sum_over_ranks({"replies": len(lengths), "tokens": sum(lengths)}))
    sums["tokens"] += sum(lengths)
    with distributed.summed_gradients([p for p in policy.parameters() if p.requires_grad]):
        for batch in micro_batches(policy, worth_scoring(groups, config), config):
            loss, logged = batch_loss(policy, batch, counts, config)
            loss.backward()
            for name, values in logged.items():
                sums[name] += values.detach().sum()


def batch_loss(
    policy: Policy, batch: list[Episode], counts: Counts, config: Config
) -> tuple[Tensor, dict[str, Tensor]]:
    algo, device = config.algo, policy.device
    logprobs, entropy = policy(pairs(batch), config.rollout.temperature, algo.entropy_coef > 0)
    lengths = torch.tensor([len(episode.reply.ids) for episode in batch], device=device)
    advantage = logprobs.new_tensor([e.advantage for e in batch]).repeat_interleave(lengths)
    sampled = logprobs.new_tensor([value for e in batch for value in e.reply.logprobs])
    reference = joined([episode.reference_logprobs for episode in batch])
    old = joined([episode.old_logprobs for episode in batch])
    if old is None:
        old = logprobs.detach()

    losses, logged = objective.token_losses(logprobs, entropy, advantage, old, reference, algo)
    loss = (losses * objective.token_weights(lengths, counts, algo.average)).sum()
    return loss, {**logged, "loss": loss, "gap": (old - sampled).abs(), "scored": lengths}


def apply_gradient(policy: Policy, optimizer: torch.optim.Optimizer, max_norm: float) -> Tensor:
    """Clip and step. The gradient is the same on all ranks, so all skip a non-finite one."""
    norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), max_norm)
    if norm.isfinite():
        optimizer.step()
    optimizer.zero_grad()  # frees the gradients' memory for sampling
    return norm


def worth_scoring(groups: list[Group], config: Config) -> list[Group]:
    """Without KL or entropy terms, a group with no advantage adds exactly nothing to the gradient.

    The step's first group always stays, so that the gap to the sampler is always measured.
    """
    if config.algo.kl_coef or config.algo.entropy_coef:
        return groups
    return [g for g in groups if g[0].index == 0 or any(episode.advantage for episode in g)]


def micro_batches(policy: Policy, groups: list[Group], config: Config) -> list[list[Episode]]:
    widest = max((len(e.prompt_ids) + len(e.reply.ids) for g in groups for e in g), default=0)

    def tokens(group: Group) -> int:
        if policy.kernel is None:
            return len(group) * widest
        return len(group[0].prompt_ids) + sum(len(episode.reply.ids) for episode in group)

    batches = pack(groups, config.optim.micro_batch_tokens, tokens)
    return [[episode for group in batch for episode in group] for batch in batches]


@torch.no_grad()
def score_replies(
    policy: Policy, groups: list[Group], config: Config
) -> list[tuple[Episode, Tensor]]:
    scored: list[tuple[Episode, Tensor]] = []
    for batch in micro_batches(policy, groups, config):
        logprobs, _ = policy(pairs(batch), config.rollout.temperature)
        scored += zip(batch, logprobs.split([len(e.reply.ids) for e in batch]), strict=True)
    return scored


def pairs(batch: list[Episode]) -> list[Pair]:
    return [(episode.prompt_ids, episode.reply.ids) for episode in batch]


def joined(parts: Sequence[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None
