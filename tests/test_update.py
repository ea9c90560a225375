import random
import statistics

import pytest
import torch
from helpers import (
    assert_close_in_norm,
    flat_gradient,
    random_ids,
    random_lm,
    shared_policy,
    stock_distributions,
    stock_logprobs,
)

import cli
import episodes
import update
from reward import Score
from rollout import Reply

BASE = ["countdown", "rollout.prompts=4", "rollout.temperature=0.8", "optim.max_grad_norm=1e9"]
REWARDS = [[0.1, 0.1, 0.1], [1.0, 0.0, 0.1], [1.0, 1.0, 1.0], [0.0, 1.0, 1.0]]


def uneven_groups(config):
    rng, groups = random.Random(0), []
    for index, rewards in enumerate(REWARDS):
        prompt, group = random_ids(index, rng.randint(2, 9)), []
        for value in rewards:
            ids = random_ids(rng.random(), rng.randint(1, 12))
            reply, score = Reply(ids, [0.0] * len(ids)), Score(value, value == 1, True)
            group.append(episodes.Episode(index, {}, "", prompt, reply, "", score))
        groups.append(group)
    episodes.assign_advantages(groups, config, step=1)
    return groups


def flat_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def perturbed(module):
    torch.manual_seed(1)
    for parameter in module.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return module


def papers_loss(lm, old_lm, reference, groups, config):
    """GRPO's equation 3, a token at a time, with an entropy bonus."""
    algo, temperature, by_reply = config.algo, config.rollout.temperature, []
    for group in groups:
        rewards = [episode.score.reward for episode in group]
        for episode, value in zip(group, rewards, strict=True):
            advantage = (value - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            pair = episode.prompt_ids, episode.reply.ids
            now = stock_distributions(lm, *pair, temperature)
            old = stock_logprobs(old_lm, [pair], temperature).detach()
            ref = stock_logprobs(reference, [pair], temperature).detach()
            losses = []
            for t, token in enumerate(episode.reply.ids):
                ratio, to_ref = (now[t, token] - old[t]).exp(), (ref[t] - now[t, token]).exp()
                clipped = ratio.clamp(1 - algo.clip_low, 1 + algo.clip_high)
                gain = min(ratio * advantage, clipped * advantage)
                gain = gain - algo.kl_coef * (to_ref - to_ref.log() - 1)
                losses.append(-gain + algo.entropy_coef * (now[t].exp() @ now[t]))
            by_reply.append(torch.stack(losses))
    if algo.average == "token":
        return torch.cat(by_reply).mean()
    return torch.stack([losses.mean() for losses in by_reply]).mean()


@pytest.mark.parametrize("kernel", ["sdpa", None])
@pytest.mark.parametrize("budget", [1, 25, 10_000])
@pytest.mark.parametrize(
    "objective",
    [
        [],  # here, groups without an advantage are left out
        ["algo.average=token", "algo.kl_coef=0.3", "algo.entropy_coef=0.1"],
        ["algo.minibatches=2", "algo.kl_coef=0.3", "algo.clip_high=0.1"],
    ],
)
def test_any_micro_batch_size_follows_a_plain_loop_over_the_paper(objective, budget, kernel):
    config = cli.load_config([*BASE, *objective, f"optim.micro_batch_tokens={budget}"])
    groups, policy = uneven_groups(config), shared_policy()
    policy.use(kernel)
    reference = perturbed(shared_policy()) if config.algo.kl_coef else None
    before = flat_weights(policy)
    descent = torch.optim.SGD(policy.parameters(), lr=0.5)  # shows the gradient, unlike Adam
    found = update.update(policy, reference, descent, groups, config)

    lm, size, losses, norms = random_lm(), 4 // config.algo.minibatches, [], []
    for start in range(0, 4, size):
        minibatch = groups[start : start + size]
        loss = papers_loss(lm, random_lm(), perturbed(random_lm()), minibatch, config)
        gradient = flat_gradient(loss, lm)
        torch.nn.utils.vector_to_parameters(flat_weights(lm) - 0.5 * gradient, lm.parameters())
        losses.append(loss.item())
        norms.append(gradient.norm().item())
    assert_close_in_norm(flat_weights(policy) - before, flat_weights(lm) - before, 2e-5)
    assert found["loss"] == pytest.approx(statistics.mean(losses), abs=1e-5)
    assert found["grad_norm"] == pytest.approx(statistics.mean(norms), rel=1e-5)
    assert (found["clip_fraction"] > 0) == (config.algo.minibatches > 1)


def updated(*args, policy=None):
    config = cli.load_config([*BASE, *args])
    policy = policy or shared_policy()
    optimizer = update.make_optimizer(policy, config.optim)
    metrics = update.update(policy, None, optimizer, uneven_groups(config), config)
    return flat_weights(policy), optimizer, metrics


@pytest.mark.parametrize(("minibatches", "matters"), [(1, False), (2, True)])
def test_the_clip_matters_from_the_second_update_on(minibatches, matters):
    args = "optim.lr=1e-2", f"algo.minibatches={minibatches}"
    narrow, *_ = updated(*args, "algo.clip_low=0.01", "algo.clip_high=0.01")
    assert (not torch.equal(narrow, updated(*args)[0])) == matters


def test_bf16_compute_keeps_fp32_state_and_small_steps():
    policy = shared_policy()
    policy.dtype, before = torch.bfloat16, flat_weights(policy)
    after, optimizer, metrics = updated("optim.lr=1e-6", policy=policy)
    assert {t.dtype for s in optimizer.state.values() for t in s.values()} == {torch.float32}
    assert (after - before).abs().median() == pytest.approx(metrics["lr"], rel=0.02)
    assert metrics["lr"] == 1e-6


def test_the_optimizers_settings_are_applied():
    args = "optim.betas=[0.5,0.6]", "optim.weight_decay=0.2", "optim.max_grad_norm=0.01"
    _, optimizer, metrics = updated(*args)
    assert (optimizer.defaults["betas"], optimizer.defaults["weight_decay"]) == ((0.5, 0.6), 0.2)
    momentum = torch.cat([state["exp_avg"].flatten() for state in optimizer.state.values()])
    assert momentum.norm() == pytest.approx(0.5 * 0.01, rel=1e-3)
    assert metrics["grad_norm"] > 0.1  # from before clipping


@pytest.mark.parametrize("kernel", ["sdpa", None])
def test_no_forward_pass_exceeds_the_token_budget(kernel):
    policy, sizes = shared_policy(), []
    policy.use(kernel)
    embedding = policy.lm.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    updated("optim.micro_batch_tokens=40", "algo.entropy_coef=0.1", policy=policy)
    assert 20 < max(sizes) <= 40


def test_groups_without_an_advantage_are_scored_only_if_the_loss_needs_them():
    def scored(*args):
        config = cli.load_config([*BASE, *args])
        return [group[0].index for group in update.worth_scoring(uneven_groups(config), config)]

    assert scored() == [0, 1, 3]
    assert scored("algo.kl_coef=0.1") == scored("algo.entropy_coef=0.1") == [0, 1, 2, 3]
