"""From graded groups to new weights: advantages, passes over the networks, and optimizer steps.

A step calls `annotate`, `assign_advantages` and `update`, in that order. A flat tensor (T,) holds
the sampled tokens of its replies, reply after reply. The equations are in objective.py.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

import distributed
import lora
import objective
from config import AlgoConfig, Config, OptimConfig, derive_seed, require
from distributed import make_optimizer
from episodes import Episode, Group, State, flatten, is_tied
from model import Critic, Network, Pair, Policy
from objective import Counts
from support.precision import rounded_once

Metrics = dict[str, float]


@dataclass
class Learner:
    """The networks, and all that training changes and a checkpoint holds."""

    policy: Policy
    reference: Policy | None  # only with a KL term; under LoRA, the policy itself
    critic: Critic | None  # only with GAE
    teacher: Policy | None  # only with teacher.path
    optimizers: dict[Network, list[Optimizer]]
    kl_coef: float  # algo.kl_coef, until algo.kl_target adapts it
    # For a fork's own use. It must be JSON and the same on all ranks, and `choose_row` gets it.
    state: State = field(default_factory=dict)
    updated: set[Network] = field(default_factory=set)  # by this process

    def trained(self) -> dict[str, Network]:
        networks = {"policy": self.policy, "critic": self.critic}
        return {role: network for role, network in networks.items() if network is not None}


def make_optimizers(network: Network, lr: float, config: Config) -> list[Optimizer]:
    """Any number, with any parameter groups. The schedule scales each group's own rate."""
    optim, parameters = config.optim, network.trainable()
    adamw = {"lr": lr, "betas": tuple(optim.betas), "weight_decay": optim.weight_decay}
    return [make_optimizer(AdamW, parameters, config.parallel, **adamw, fused=True)]


def make_learner(
    policy: Policy,
    reference: Policy | None,
    critic: Critic | None,
    teacher: Policy | None,
    config: Config,
) -> Learner:
    learner = Learner(policy, reference, critic, teacher, {}, config.algo.kl_coef)
    for role, network in learner.trained().items():
        has_own_rate = role == "critic" and config.critic.lr is not None
        lr: Any = config.critic.lr if has_own_rate else config.optim.lr
        learner.optimizers[network] = make_optimizers(network, lr, config)
        groups = parameter_groups(learner.optimizers[network])
        require(
            Counter(p for group in groups for p in group["params"]) == Counter(network.trainable()),
            f"make_optimizers must give each of the {role}'s trained weights to one optimizer",
        )
        for group in groups:
            group["initial_lr"] = group["lr"]
    return learner


def parameter_groups(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


# --- What a loss needs ----------------------------------------------------------------------------
@dataclass(frozen=True)
class Example:
    """An episode, with a value for each sampled token. What the objective lacks stays None."""

    episode: Episode
    old_logprobs: Tensor | None = None  # the trainer's, before the step's first update
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None  # with all end tokens as one
    student_logprobs: Tensor | None = None  # the policy's, taken alike
    values: Tensor | None = None  # the critic's, before its first update
    returns: Tensor | None = None  # what it should have said
    advantages: Tensor | None = None
    divisor: int | None = None  # of its tokens' losses, under algo.average=group

    @property
    def key(self) -> tuple[int, int]:
        return self.episode.index, self.episode.sample


Examples = list[list[Example]]  # in their groups
ByReply = dict[tuple[int, int], Any]  # by Example.key
# Of a micro-batch: the network's output (T,), its share of the loss, and values to log.
Loss = tuple[Tensor, Tensor, dict[str, Tensor]]


def as_examples(groups: list[Group]) -> Examples:
    return [[Example(episode) for episode in group] for group in groups]


def filled(groups: Examples, name: str, found: ByReply) -> Examples:
    """Copies, in which the field `name` has what was `found`."""
    return [
        [replace(e, **{name: found[e.key]}) if e.key in found else e for e in group]
        for group in groups
    ]


def column(examples: Sequence[Example], name: str) -> Tensor:
    """One of their fields, as a flat tensor on the CPU."""
    parts = [getattr(example, name) for example in examples]
    require(all(part is not None for part in parts), f"this objective has not computed {name}")
    return torch.cat(parts) if parts else torch.zeros(0)


def by_reply(examples: Sequence[Example], tokens: Tensor) -> ByReply:
    """A flat tensor, cut into each reply's part. Cloned, or pickling one would send them all."""
    parts = tokens.cpu().split([example.episode.reply.length for example in examples])
    return {example.key: part.clone() for example, part in zip(examples, parts, strict=True)}


def lengths_of(examples: Sequence[Example]) -> Tensor:
    return torch.tensor([example.episode.reply.length for example in examples], dtype=torch.long)


def sampler_logprobs(examples: Sequence[Example]) -> Tensor:
    return torch.tensor([x for example in examples for x in example.episode.reply.logprobs])


# --- Advantages -----------------------------------------------------------------------------------
@torch.no_grad()
def annotate(learner: Learner, episodes: list[Group], config: Config) -> Examples:
    """Add the reference's and teacher's log-probs and the critic's values, if there are any."""
    groups = as_examples(episodes)
    if learner.teacher is not None:
        groups = with_teachers_logprobs(learner.teacher, learner.policy, groups, config)
    if learner.reference is not None:
        with lora.adapters_off(learner.reference):
            found = logprobs_under(learner.reference, groups, config)
        groups = filled(groups, "reference_logprobs", found)
    # With the sampler's log-probs, its rounding or its lag would become part of the advantage.
    if learner.reference is not None and config.algo.kl_in == "reward":
        groups = filled(groups, "old_logprobs", logprobs_under(learner.policy, groups, config))
    if learner.critic is not None:
        values = in_passes(learner.critic, groups, config, partial(critic_pass, learner.critic))
        groups = filled(groups, "values", values)
    return groups


def with_teachers_logprobs(
    teacher: Policy, policy: Policy, groups: Examples, config: Config
) -> Examples:
    """The two may end a reply with different tokens, so only the chance of ending is compared."""
    ends = policy.ends
    groups = filled(groups, "teacher_logprobs", logprobs_under(teacher, groups, config, ends))
    if len(ends) > 1 or config.rollout.lag:
        return filled(groups, "student_logprobs", logprobs_under(policy, groups, config, ends))
    examples = flatten(groups)
    return filled(groups, "student_logprobs", by_reply(examples, sampler_logprobs(examples)))


def assign_advantages(groups: Examples, kl_coef: float, config: Config, step: int) -> Examples:
    """The groups with their advantages, and without the replies that the objective masks."""
    algo = config.algo
    if algo.drop_tied:
        groups = [group for group in groups if not is_tied([e.episode for e in group])]
    if not algo.uses_rewards:
        tokens = int(lengths_of(flatten(groups)).sum())
        groups = with_advantages(groups, torch.full([tokens], float(algo.is_supervised)))
    elif groups:
        groups = estimate_advantages(groups, kl_coef, config, step)
    if algo.advantage == "batch":
        groups = with_advantages(groups, scaled_by_batch(flatten(groups)))
    if algo.mask_cut_off:  # only now: they still count towards their group's baseline
        finished = ([e for e in group if e.episode.reply.stopped] for group in groups)
        groups = [group for group in finished if group]
    if algo.whiten:
        groups = with_advantages(groups, whitened(flatten(groups)))
    if config.teacher.path:  # last, since it is neither centred nor scaled
        groups = with_advantages(groups, taught(flatten(groups), config))
    return groups


def with_advantages(groups: Examples, advantages: Tensor) -> Examples:
    return filled(groups, "advantages", by_reply(flatten(groups), advantages))


def estimate_advantages(groups: Examples, kl_coef: float, config: Config, step: int) -> Examples:
    algo, examples = config.algo, flatten(groups)
    lengths = lengths_of(examples)
    scores = shaped_scores(groups, config, step)  # (N,)
    penalties = torch.zeros(int(lengths.sum()))  # (T,)
    if kl_coef and algo.kl_in == "reward":
        penalties = kl_coef * kl_to_reference(examples, algo.kl_estimator)

    if algo.compares_replies:
        rewards = scores - objective.as_rows(penalties, lengths).sum(dim=1)
        rewards = rewards.view(len(groups), -1)
        each = objective.group_advantages(rewards, algo.advantage)
        for number, group in enumerate(groups):  # replies that no reward applies to do not count
            scored = [index for index, e in enumerate(group) if e.episode.score.applies]
            if 0 < len(scored) < len(group):
                others = objective.group_advantages(rewards[None, number, scored], algo.advantage)
                each[number, scored] = others[0] if len(scored) > 1 else 0.0
        advantages = each.flatten().repeat_interleave(lengths)
    else:
        rewards = -penalties
        rewards[lengths.cumsum(dim=0) - 1] += scores  # a score is paid at the reply's last token
        if algo.advantage == "gae":
            values = column(examples, "values")
            advantages = objective.gae(rewards, values, lengths, algo.gamma, algo.gae_lambda)
            groups = filled(groups, "returns", by_reply(examples, advantages + values))
        elif algo.advantage == "reinforce":  # GAE without a critic, at lambda 1
            advantages = objective.gae(rewards, torch.zeros_like(rewards), lengths, algo.gamma, 1)
        else:
            raise ValueError(f"unknown advantage estimator {algo.advantage!r}")
    return with_advantages(groups, torch.where(is_scored(examples), advantages, 0.0))


def is_scored(examples: list[Example]) -> Tensor:
    """For each token, whether any reward applies to its reply."""
    applies = torch.tensor([e.episode.score.applies for e in examples], dtype=torch.bool)
    return applies.repeat_interleave(lengths_of(examples))


def shaped_scores(groups: Examples, config: Config, step: int) -> Tensor:
    rewards = [[float(e.episode.score.reward) for e in group] for group in groups]
    if config.reward.shuffle:
        for group, values in zip(groups, rewards, strict=True):
            seed = derive_seed("shuffle", config.seed, step, group[0].episode.index)
            random.Random(seed).shuffle(values)
    scores, algo = torch.tensor(flatten(rewards)), config.algo
    if algo.overlong_buffer:
        lengths = lengths_of(flatten(groups))
        ramp = objective.overlong_penalty(lengths, config.rollout.max_tokens, algo.overlong_buffer)
        scores -= algo.overlong_penalty * ramp
    return scores


def kl_to_reference(examples: list[Example], estimator: str) -> Tensor:
    reference = column(examples, "reference_logprobs")
    return objective.kl(column(examples, "old_logprobs"), reference, estimator)


def whitened(examples: list[Example]) -> Tensor:
    advantages, scored = column(examples, "advantages"), is_scored(examples)
    counted = advantages[scored].double()
    total, squares = counted.sum().item(), counted.square().sum().item()
    mine = {"count": len(counted), "total": total, "squares": squares}
    moments = distributed.sum_over_ranks(mine)
    if len(counted):
        advantages[scored] = objective.whiten(counted, **moments).float()
    return advantages


def scaled_by_batch(examples: list[Example]) -> Tensor:
    each = [column([e], "advantages")[0].item() for e in examples if e.episode.score.applies]
    mine = {"count": len(each), "squares": sum(advantage**2 for advantage in each)}
    std = objective.batch_std(**distributed.sum_over_ranks(mine))
    return (column(examples, "advantages").double() / std).float()


def taught(examples: list[Example], config: Config) -> Tensor:
    """The advantages, with what the teacher adds."""
    own, teacher = column(examples, "student_logprobs"), column(examples, "teacher_logprobs")
    added = objective.distillation_advantages(own, teacher, config.teacher.coef)
    return column(examples, "advantages") + added


# --- Updates --------------------------------------------------------------------------------------
class Minibatch(NamedTuple):
    groups: Examples  # this rank's part, which may be empty
    counts: Counts  # over all ranks

    def balanced(self) -> "Minibatch":
        """Losses are sums over global counts, so it does not matter which rank has a group."""
        return Minibatch(distributed.balance(self.groups, token_count), self.counts)


def update(
    learner: Learner, groups: Examples, drawn: list[Group], config: Config, step: int
) -> Metrics:
    """Learn from `groups`, which are among the groups that this rank has `drawn`."""
    factor = lr_factor(config.optim, step, config.steps)
    for group in parameter_groups(flatten(learner.optimizers.values())):
        group["lr"] = factor * group["initial_lr"]
    minibatches = split_minibatches(groups, config)
    for_policy = minibatches if step > config.algo.critic_warmup else []
    metrics = update_policy(learner, for_policy, drawn, config)
    if not minibatches:
        return metrics
    examples = flatten(groups)
    if learner.critic is not None:
        metrics |= update_critic(learner, learner.critic, minibatches, config)
    if learner.teacher is not None:
        gaps = column(examples, "student_logprobs") - column(examples, "teacher_logprobs")
        metrics["teacher/kl"] = mean_over_ranks(gaps)
    if learner.reference is not None:
        metrics |= control_kl(learner, examples, config, metrics.get("kl"))
    return metrics


def split_minibatches(groups: Examples, config: Config) -> list[Minibatch]:
    """Even shares of the replies, in their order over all ranks. All get the same number."""
    lengths = dict(distributed.gather([(e.key, e.episode.reply.length) for e in flatten(groups)]))
    by_group = config.algo.average == "group"
    if by_group:  # no group is cut
        units = [list(keys) for _, keys in groupby(sorted(lengths), lambda key: key[0])]
    else:
        units = [[key] for key in sorted(lengths)]
    count = min(config.algo.minibatches, len(units))
    minibatches = []
    for number in range(count):
        own = units[len(units) * number // count : len(units) * (number + 1) // count]
        members = set(flatten(own))
        mine = [[e for e in group if e.key in members] for group in groups]
        if by_group:
            divisors = {
                key: len(own) * sum(lengths[k] for k in unit) for unit in own for key in unit
            }
            mine = filled(mine, "divisor", divisors)
        tokens = sum(lengths[key] for key in members)
        counts = Counts(len(members), tokens, config.rollout.max_tokens)
        minibatches.append(Minibatch([group for group in mine if group], counts))
    return minibatches


def needs_entropy(algo: AlgoConfig) -> bool:
    """Whether `policy_objective` gets each token's entropy, which costs time."""
    return algo.entropy_coef > 0


def worth_a_pass(groups: Examples, algo: AlgoConfig) -> Examples:
    """Leave out replies without an advantage, unless another term needs their pass."""
    if (algo.kl_coef and algo.kl_in == "loss") or needs_entropy(algo) or algo.kl_stop:
        return groups
    useful = ([e for e in group if column([e], "advantages").any()] for group in groups)
    return [group for group in useful if group]


def update_policy(
    learner: Learner, minibatches: list[Minibatch], drawn: list[Group], config: Config
) -> Metrics:
    policy, algo = learner.policy, config.algo
    minibatches = [Minibatch(worth_a_pass(part, algo), n).balanced() for part, n in minibatches]
    passed = flatten(groups for groups, _ in minibatches)
    # The first mini-batch meets the weights that sampled it, and needs no pass for old log-probs.
    later = flatten(groups for groups, _ in minibatches[1:])
    if not any(distributed.gather([bool(passed)])):  # logprob_gap still needs a pass of one group
        passed = later = as_examples([group for group in drawn if group[0].index == 0])
    old = {e.key: e.old_logprobs for e in flatten(passed) if e.old_logprobs is not None}
    old |= logprobs_under(policy, [group for group in later if group[0].key not in old], config)

    totals: Counter[str] = Counter()
    norms: list[float] = []
    for groups, counts in minibatches * algo.epochs:
        loss_function = partial(policy_batch_loss, learner, counts, config)
        groups = filled(groups, "old_logprobs", old)
        make_room_for_state(learner, policy)
        logprobs, sums = accumulate_gradient(policy, groups, loss_function, config)
        old = logprobs | old
        if algo.kl_stop and sums.get("sum/drift", 0) / counts.tokens > algo.kl_stop:
            policy.zero_grad()
            break
        norms.append(apply_gradient(policy, learner, sums["loss"], config.optim.max_grad_norm))
        totals.update({**sums, "tokens": counts.tokens})

    examples = flatten(filled(passed, "old_logprobs", old))
    metrics = {
        "loss": totals["loss"] / max(len(norms), 1),
        "clip_fraction": totals["sum/clipped"] / max(totals["tokens"], 1),
        "lr": parameter_groups(learner.optimizers[policy])[0]["lr"],
        "updates": len(norms),
        **gradient_metrics(norms),
    }
    if algo.is_supervised:
        metrics["sft/loss"] = metrics["loss"]
    else:
        gaps = column(examples, "old_logprobs") - sampler_logprobs(examples)
        metrics["logprob_gap"] = mean_over_ranks(gaps.abs())
    if algo.kl_coef and algo.kl_in == "loss" and minibatches:  # then every reply had a pass
        metrics["kl"] = mean_over_ranks(kl_to_reference(examples, algo.kl_estimator))
    for name, mean in logged_means(totals).items():
        if name not in ("clipped", "drift"):
            metrics[f"loss/{name}" if is_taken(name, metrics) else name] = mean
    return metrics


def policy_batch_loss(
    learner: Learner, counts: Counts, config: Config, batch: list[Example]
) -> Loss:
    logprobs, entropy = policy_pass(learner.policy, batch, config, needs_entropy(config.algo))
    return logprobs, *policy_objective(batch, logprobs, entropy, learner.kl_coef, counts, config)


def policy_objective(
    batch: list[Example],
    logprobs: Tensor,  # (T,)
    entropy: Tensor | None,  # (T,), if `needs_entropy`
    kl_coef: float,
    counts: Counts,
    config: Config,
) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's share of the loss, and values whose means go into the metrics."""
    algo, device = config.algo, logprobs.device
    lengths = lengths_of(batch).to(device)
    is_first_update = batch[0].old_logprobs is None  # whose pass is the old policy's too
    old = logprobs.detach() if is_first_update else column(batch, "old_logprobs").to(device)
    advantages = column(batch, "advantages").to(device)

    # Without lag or importance weights, `sampled`, `anchor` and `old` are the same.
    is_weighted = algo.importance_cap is not None or bool(algo.importance_range)
    sampled = sampler_logprobs(batch).to(device) if config.rollout.lag or is_weighted else old
    # With lag the clip must hold the policy near the weights that sampled: a cap would not.
    anchor = sampled if config.rollout.lag else old
    ratio = objective.ratio(logprobs, anchor, lengths, algo.ratio)
    losses, clipped = objective.policy_loss(logprobs, ratio, advantages, algo)
    logged = {"clipped": clipped, "drift": objective.kl(old, logprobs.detach(), "k3")}
    if is_weighted:  # the weight takes the place of the ratio's stale part, which is 1 at lag 0
        losses = losses / objective.ratio(old, anchor, lengths, algo.ratio)
    if algo.importance_cap is not None:
        losses = losses * objective.importance_weights(old, sampled, algo.importance_cap)
    if algo.importance_range:
        weights = objective.masked_weights(old, sampled, lengths, algo)
        losses, logged["masked_fraction"] = losses * weights, weights == 0
    if kl_coef and algo.kl_in == "loss":
        reference = column(batch, "reference_logprobs").to(device)
        losses = losses + kl_coef * objective.kl(logprobs, reference, algo.kl_estimator)
    if entropy is not None:
        losses = losses - algo.entropy_coef * entropy

    if algo.average == "group":
        divisors = torch.tensor([example.divisor for example in batch], device=device)
        return objective.group_average(losses, lengths, divisors), logged
    return objective.average(losses, lengths, counts, algo.average), logged


def update_critic(
    learner: Learner, critic: Critic, minibatches: list[Minibatch], config: Config
) -> Metrics:
    totals: Counter[str] = Counter()
    norms = []
    for groups, counts in [minibatch.balanced() for minibatch in minibatches] * config.algo.epochs:
        loss_function = partial(critic_batch_loss, critic, counts, config)
        make_room_for_state(learner, critic)
        _, sums = accumulate_gradient(critic, groups, loss_function, config)
        norms.append(apply_gradient(critic, learner, sums["loss"], config.optim.max_grad_norm))
        totals.update(sums)
    lr = parameter_groups(learner.optimizers[critic])[0]["lr"]
    metrics = {"loss": totals["loss"] / len(norms), "lr": lr, **gradient_metrics(norms)}
    for name, mean in logged_means(totals).items():
        metrics[f"loss/{name}" if name in metrics else name] = mean
    return {f"critic/{name}": value for name, value in metrics.items()}


def critic_batch_loss(critic: Critic, counts: Counts, config: Config, batch: list[Example]) -> Loss:
    old, returns = (column(batch, name).to(critic.device) for name in ("values", "returns"))
    values = critic_pass(critic, batch)
    losses = objective.value_loss(values, old, returns, config.algo.value_clip)
    lengths = lengths_of(batch).to(critic.device)
    return values, objective.average(losses, lengths, counts, "token"), {}


def control_kl(
    learner: Learner, examples: list[Example], config: Config, kl: float | None
) -> Metrics:
    """Adapt the coefficient for the next step to the rollout's KL, measured here if not given."""
    algo, coef = config.algo, learner.kl_coef
    if kl is None and algo.kl_in == "reward":
        kl = mean_over_ranks(kl_to_reference(examples, algo.kl_estimator))
    elif kl is None:  # while only the critic learns, the policy makes no pass
        sampled, reference = sampler_logprobs(examples), column(examples, "reference_logprobs")
        kl = mean_over_ranks(objective.kl(sampled, reference, algo.kl_estimator))
    replies = sum(distributed.gather([len(examples)]))
    if algo.kl_target is not None and math.isfinite(kl):
        controller = algo.kl_target, replies, algo.kl_horizon
        learner.kl_coef = objective.adapted_kl_coef(coef, kl, *controller)
    return {"kl": kl, "kl_coef": coef}


def lr_factor(config: OptimConfig, step: int, steps: int) -> float:
    """Rises to 1 over the warm-up. A decay would reach 0 one step after the last."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return factors[config.schedule]


def make_room_for_state(learner: Learner, network: Network) -> None:
    """Adam's state comes with the first update. It must not settle in the sampler's freed cache."""
    if network not in learner.updated and network.device.type == "cuda":
        torch.cuda.empty_cache()


def apply_gradient(network: Network, learner: Learner, loss: float, max_norm: float) -> float:
    """Clip and step, and return the norm. All ranks have one gradient, so all skip a NaN."""
    norm = distributed.clip_gradients(network.trainable(), max_norm)
    if not math.isfinite(loss):
        norm = math.nan
    if math.isfinite(norm):
        for optimizer in learner.optimizers[network]:
            optimizer.step()
        learner.updated.add(network)
    network.zero_grad()  # frees the gradients' memory for sampling
    return norm


# --- Passes, in micro-batches under the token budget ----------------------------------------------
def pairs(batch: list[Example]) -> list[Pair]:
    return [(example.episode.prompt_ids, example.episode.reply.ids) for example in batch]


def prompt_length(group: list[Example]) -> int:
    return len(group[0].episode.prompt_ids)


def token_count(group: list[Example], least: int = 0) -> int:
    return prompt_length(group) + sum(max(len(e.episode.reply.ids), least) for e in group)


def micro_batches(network: Network, groups: Examples, config: Config) -> list[list[Example]]:
    widest = max((token_count([example]) for example in flatten(groups)), default=0)
    packed = partial(token_count, least=network.least_reply_cost)
    cost = packed if network.kernel else lambda group: len(group) * widest
    budget = distributed.token_budget(config.optim.micro_batch_tokens, network.device)
    return distributed.fill(groups, budget, cost, prompt_length)


def in_passes(
    network: Network, groups: Examples, config: Config, one_pass: Callable[[list[Example]], Tensor]
) -> ByReply:
    """Each reply's part of the flat tensors that `one_pass` gives for the micro-batches."""
    batches, outputs = micro_batches(network, groups, config), []
    if network.split:
        outputs = distributed.in_lockstep(network, batches, one_pass, pairs)
    elif batches:
        with rounded_once(network, network.dtype):
            outputs = [one_pass(batch) for batch in batches]
    return by_reply(flatten(batches), torch.cat(outputs)) if batches else {}


def at_sampled(batch: list[Example], values: Tensor) -> Tensor:
    """Of a value at each reply token, those at the tokens that the policy sampled."""
    replies = [example.episode.reply for example in batch]
    if all(reply.mask is None for reply in replies):
        return values
    mask = flatten(reply.is_sampled for reply in replies)
    return values[torch.tensor(mask, device=values.device)]


def policy_pass(
    policy: Policy,
    batch: list[Example],
    config: Config,
    with_entropy: bool = False,
    ends: Sequence[int] = (),
) -> tuple[Tensor, Tensor | None]:
    temperature = 1.0 if config.algo.is_supervised else config.rollout.temperature
    logprobs, entropy = policy(pairs(batch), temperature, with_entropy, ends)
    return at_sampled(batch, logprobs), None if entropy is None else at_sampled(batch, entropy)


def critic_pass(critic: Critic, batch: list[Example]) -> Tensor:
    return at_sampled(batch, critic(pairs(batch)))


@torch.no_grad()
def logprobs_under(
    policy: Policy, groups: Examples, config: Config, ends: Sequence[int] = ()
) -> ByReply:
    return in_passes(policy, groups, config, lambda b: policy_pass(policy, b, config, ends=ends)[0])


def accumulate_gradient(
    network: Network,
    groups: Examples,
    loss_function: Callable[[list[Example]], Loss],
    config: Config,
) -> tuple[ByReply, dict[str, float]]:
    """Leave one update's gradient in `.grad`. Returns the outputs, and sums over all ranks.

    A logged tensor is summed and counted entry by entry, be those tokens or replies. A single
    number is taken for a mean over its micro-batch's tokens, and counts once for each of them.
    """
    sums: dict[str, Any] = {"loss": 0.0}

    def forward_and_backward(batch: list[Example]) -> Tensor:
        output, loss, logged = loss_function(batch)
        loss.backward()
        sums["loss"] = sums["loss"] + loss.detach()
        for name, given in logged.items():
            values = torch.as_tensor(given).detach()
            if values.dim() == 0:
                values = values.expand(len(output))
            sums[f"sum/{name}"] = sums.get(f"sum/{name}", 0) + values.sum(dtype=torch.float32)
            sums[f"count/{name}"] = sums.get(f"count/{name}", 0) + values.numel()
        return output.detach()

    with distributed.summed_gradients(network.trainable(), config.parallel):
        outputs = in_passes(network, groups, config, forward_and_backward)
    return outputs, distributed.sum_over_ranks({name: float(x) for name, x in sums.items()})


# --- Metrics --------------------------------------------------------------------------------------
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


def is_taken(name: str, metrics: Metrics) -> bool:
    """Whether the loop has a metric of its own by this name, or may come to have one."""
    families = ["reward", "reply", "eval", "time", "sampling", "critic", "teacher", "tool"]
    families += ["rollout", "staleness", "step", "entropy", "kl", "kl_coef"]
    return name in metrics or name.partition("/")[0] in families
