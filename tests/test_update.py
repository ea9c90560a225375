import dataclasses
import functools
import random
import statistics
from unittest import mock

import papers
import pytest
import torch
from helpers import (
    ROOT,
    TOKENIZER,
    actor_for,
    assert_close_in_norm,
    flat_gradient,
    random_ids,
    random_lm,
    shared_policy,
    stock_distributions,
    stock_logprobs,
)

import distributed
import update
from config import AlgoConfig, UserError
from decode import SharedSampler
from episodes import Episode, flatten
from harness.metrics import summarize
from model import Critic
from objective import distillation_advantages, policy_loss
from reward import Score
from rollout import Reply, Sampling
from support import cli
from tasks import countdown_row
from update import Example, annotate, as_examples, assign_advantages, lr_factor, make_learner

BASE = ["countdown", "rollout.prompts=4", "rollout.samples=3", "rollout.max_tokens=9"]
BASE += ["rollout.temperature=0.8", "optim.max_grad_norm=1e9"]
REWARDS = [[0.1, 0.1, 0.1], [1.0, 0.0, 0.1], [1.0, 1.0, 1.0], [0.0, 1.0, 1.0]]
OFF_POLICY = "algo.minibatches=2 algo.epochs=2"
NEEDS = {"algo/distill": "teacher.path=t", "algo/dppo": "algo.dppo_delta=0.005"}
OVERLAYS = [f"{name} {NEEDS.get(name, '')}" for name in cli.recipes() if name.startswith("algo/")]
OBJECTIVES = [f"{overlay} {OFF_POLICY}" for overlay in OVERLAYS] + [
    f"algo/dual_clip {OFF_POLICY} algo.dual_clip=1.01",
    f"algo/sapo {OFF_POLICY} algo.sapo_tau=[3,9]",
    f"algo/dppo {OFF_POLICY} algo.dppo_divergence=kl algo.dppo_delta=0.001",
    f"algo/masked_is {OFF_POLICY} algo.importance_range=[0.95,1.1]",
    f"algo/masked_is {OFF_POLICY} algo.importance_range=[0,1.1] algo.importance_level=reply",
    f"algo/scalerl {OFF_POLICY} algo.drop_tied=false algo.minibatches=3 algo.mask_cut_off=true",
    f"algo/ppo {OFF_POLICY} teacher.path=t teacher.coef=0.3",
    "algo.advantage=maxrl algo.average=token",  # the tiny job's
    f"algo/grpo {OFF_POLICY} algo.kl_estimator=k2 algo.importance_cap=1.1 algo.entropy_coef=0.1",
    f"algo/grpo {OFF_POLICY} algo.kl_in=reward algo.kl_coef=0.3",
    f"algo/dapo {OFF_POLICY} algo.mask_cut_off=true algo.overlong_buffer=0.5",
    f"algo/cispo {OFF_POLICY} algo.clip_high=0.05",
    f"algo/reinforce_pp {OFF_POLICY} algo.gamma=0.9 algo.kl_coef=0.3",
    f"algo/reinforce_pp {OFF_POLICY} algo.advantage=centered algo.kl_in=loss algo.kl_estimator=k2",
    f"algo/ppo {OFF_POLICY} algo.gamma=0.95 algo.gae_lambda=0.8 algo.value_clip=0.02"
    " algo.kl_coef=0.3",
    f"algo/ppo {OFF_POLICY} algo.value_clip=null algo.mask_cut_off=true",
]
STEP = 0.02  # how far each plain descent step goes: far enough to reach the clips


def uneven_groups():
    """The sampler's log-probs are a little off the policy's, as another engine's would be."""
    rng, lm, groups = random.Random(0), random_lm(), []
    for index, rewards in enumerate(REWARDS):
        prompt, group = random_ids(index, rng.randint(2, 9)), []
        for sample, value in enumerate(rewards):
            ids = random_ids(rng.random(), min(rng.randint(1, 11), 9))
            exact = stock_logprobs(lm, [(prompt, ids)], 0.8).tolist()
            reply = Reply(ids, [x + rng.gauss(0, 0.1) for x in exact], stopped=len(ids) < 9)
            group.append(
                Episode(index, sample, {}, "", prompt, reply, "", Score(value, value == 1, True))
            )
        groups.append(group)
    assert {episode.reply.stopped for episode in flatten(groups)} == {True, False}
    return groups


def flat_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def perturbed(module):
    torch.manual_seed(1)
    for parameter in module.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return module


def new_critic():
    return perturbed(Critic(random_lm().model, torch.float32))


def plain_descent(parameters, lr, **_):
    """Adam would hide the gradient's scale."""
    return torch.optim.SGD(parameters, lr)


def learner_for(config, kernel="sdpa", optimizer=torch.optim.AdamW):
    reference = perturbed(shared_policy()) if config.algo.kl_coef else None
    critic = new_critic() if config.algo.advantage == "gae" else None
    teacher = perturbed(perturbed(shared_policy())) if config.teacher.path else None
    with mock.patch("update.AdamW", optimizer):
        learner = make_learner(shared_policy(), reference, critic, teacher, config)
    for network in filter(None, (learner.policy, reference, critic, learner.teacher)):
        network.use(kernel)
    return learner


def run_step(learner, config, step=1):
    drawn = uneven_groups()
    groups = assign_advantages(annotate(learner, drawn, config), learner.kl_coef, config, step)
    return update.update(learner, groups, drawn, config, step), flatten(groups)


def descend(module, loss_of, episodes, config, lr):
    """Plain gradient descent over the mini-batches. Returns the change, mean loss and mean norm."""
    count, before, losses, norms = config.algo.minibatches, flat_weights(module), [], []
    for k in list(range(count)) * config.algo.epochs:
        share = episodes[len(episodes) * k // count : len(episodes) * (k + 1) // count]
        if config.algo.average == "group":  # no group is cut
            groups = sorted({episode.index for episode in episodes})
            groups = groups[len(groups) * k // count : len(groups) * (k + 1) // count]
            share = [episode for episode in episodes if episode.index in groups]
        loss = loss_of(module, share, config)
        gradient = flat_gradient(loss, module)
        torch.nn.utils.vector_to_parameters(
            flat_weights(module) - lr * gradient, module.parameters()
        )
        losses.append(loss.item())
        norms.append(gradient.norm().item())
    return flat_weights(module) - before, statistics.mean(losses), statistics.mean(norms)


@functools.cache
def by_the_papers(objective):
    config = cli.load_config([*BASE, *objective.split()])
    groups = [list(map(papers.record, group)) for group in as_examples(uneven_groups())]
    lm, reference, critic = random_lm(), perturbed(random_lm()), new_critic()
    teacher = perturbed(perturbed(random_lm()))
    for episode in flatten(groups):
        pair = episode.prompt_ids, episode.reply.ids
        episode.old_logprobs = stock_logprobs(lm, [pair], 0.8).tolist()
        episode.reference_logprobs = stock_logprobs(reference, [pair], 0.8).tolist()
        episode.teacher_logprobs = stock_logprobs(teacher, [pair], 0.8).tolist()
        if config.algo.advantage == "gae":
            episode.values = [value.item() for value in papers.values_of(critic, episode)]
    episodes = papers.assign(groups, config)
    lr = 5 * STEP / flat_gradient(papers.policy_loss(lm, episodes, config), lm).norm().item()
    results = {"": descend(lm, papers.policy_loss, episodes, config, lr)}
    if config.algo.advantage == "gae":
        results["critic/"] = descend(critic, papers.critic_loss, episodes, config, STEP)
    return episodes, lr, results


@pytest.mark.parametrize(
    ("budget", "kernel"), [(1, "sdpa"), (25, "sdpa"), (999, "sdpa"), (40, None)]
)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_any_micro_batch_size_follows_a_plain_loop_over_the_paper(objective, budget, kernel):
    expected_episodes, lr, expected = by_the_papers(objective)
    rates = [f"optim.lr={lr}", f"critic.lr={STEP}", f"optim.micro_batch_tokens={budget}"]
    config = cli.load_config([*BASE, *objective.split(), *rates])
    learner = learner_for(config, kernel, plain_descent)
    before = {network: flat_weights(network) for network in learner.optimizers}
    metrics, episodes = run_step(learner, config)

    for found, plain in zip(episodes, expected_episodes, strict=True):
        assert found.advantages.tolist() == pytest.approx(plain.advantages, abs=2e-5)
        returns = [] if found.returns is None else found.returns.tolist()
        assert returns == pytest.approx(plain.returns, abs=2e-5)
    for network, (prefix, (change, loss, norm)) in zip(before, expected.items(), strict=True):
        assert_close_in_norm(flat_weights(network) - before[network], change, 2e-5)
        assert metrics[f"{prefix}loss"] == pytest.approx(loss, abs=1e-5)
        assert metrics[f"{prefix}grad_norm"] == pytest.approx(norm, rel=2e-5)
    algo = config.algo
    if algo.minibatches > 1 and algo.clip_high < 1 and algo.loss not in ("sapo", "sft"):
        assert metrics["clip_fraction"] > 0
    if algo.importance_range and algo.importance_range[1] < 2:
        assert 0.1 < metrics["masked_fraction"] < 0.9
    if config.teacher.path:
        gaps = [
            ours - theirs
            for episode in expected_episodes
            for ours, theirs in zip(episode.reply.logprobs, episode.teacher_logprobs, strict=True)
        ]
        assert metrics["teacher/kl"] == pytest.approx(statistics.mean(gaps), abs=1e-5)


def test_the_dual_clip_bounds_only_what_has_a_negative_advantage():
    ratio, advantages = torch.tensor([5.0, 2.0, 5.0, 0.1]), torch.tensor([-2.0, -2.0, 2.0, -2.0])
    losses, clipped = policy_loss(ratio, ratio, advantages, AlgoConfig(dual_clip=3))
    assert losses.tolist() == pytest.approx([6, 4, -2.4, 1.6])
    assert clipped.tolist() == [True, False, True, True]


def test_distillation_descends_the_kl_to_the_teacher():
    logits, teacher = torch.randn(5, requires_grad=True), torch.randn(5).log_softmax(0)
    student = logits.log_softmax(0)
    (exact,) = torch.autograd.grad(student.exp() @ (student - teacher), logits, retain_graph=True)
    advantages = distillation_advantages(student.detach(), teacher, coef=1)
    (expected,) = torch.autograd.grad(-student.exp().detach() @ (advantages * student), logits)
    assert_close_in_norm(expected, exact)


@pytest.mark.parametrize("budget", [1, 25, 999])
def test_what_a_forkers_loss_logs_is_averaged_over_its_own_count(budget, monkeypatch):
    usual = update.policy_objective

    def forked(batch, logprobs, *args):
        loss, logged = usual(batch, logprobs, *args)
        logged["lengths"] = torch.tensor([example.episode.reply.length for example in batch])
        logged |= {"each": logprobs, "mean": logprobs.mean(), "low": logprobs[logprobs < -5]}
        return loss, logged | {"entropy": -logprobs, "plain": 2.5}

    monkeypatch.setattr(update, "policy_objective", forked)
    args = "algo/grpo", "algo.epochs=2", "algo.minibatches=3", "optim.lr=0"
    _, metrics = updated(*args, f"optim.micro_batch_tokens={budget}")
    tokens = stock_logprobs(
        random_lm(), update.pairs(flatten(as_examples(uneven_groups()))), 0.8
    ).detach()
    expected = {"lengths": len(tokens) / 12, "each": tokens.mean(), "mean": tokens.mean()}
    expected |= {"low": tokens[tokens < -5].mean(), "loss/entropy": -tokens.mean(), "plain": 2.5}
    for key, value in expected.items():
        assert metrics[key] == pytest.approx(float(value), rel=1e-5), key


def updated(*args):
    config = cli.load_config([*BASE, *args])
    learner = learner_for(config)
    metrics, _ = run_step(learner, config)
    return learner, metrics


@pytest.mark.parametrize(
    ("updates", "matters"),
    [("algo.epochs=1", False), ("algo.epochs=2", True), ("algo.minibatches=2", True)],
)
def test_the_clip_matters_from_the_second_update_on(updates, matters):
    wide, _ = updated("optim.lr=1e-2", updates, "algo.clip_low=1", "algo.clip_high=9")
    narrow, _ = updated("optim.lr=1e-2", updates, "algo.clip_low=0.01", "algo.clip_high=0.01")
    assert (not torch.equal(flat_weights(narrow.policy), flat_weights(wide.policy))) == matters


def test_bf16_compute_keeps_fp32_state_and_small_steps():
    config = cli.load_config([*BASE, "algo/ppo", "algo.minibatches=1", "optim.lr=1e-6"])
    learner = learner_for(config)
    before = {network: flat_weights(network) for network in learner.optimizers}
    learner.policy.dtype = learner.critic.dtype = torch.bfloat16
    run_step(learner, config)
    for network, (optimizer,) in learner.optimizers.items():
        assert {t.dtype for s in optimizer.state.values() for t in s.values()} == {torch.float32}
        assert (flat_weights(network) - before[network]).abs().median() == pytest.approx(1e-6, 0.02)


def test_the_optimizers_settings_are_applied():
    args = "optim.betas=[0.5,0.6]", "optim.weight_decay=0.2", "optim.max_grad_norm=0.01"
    learner, metrics = updated(*args)
    (optimizer,) = learner.optimizers[learner.policy]
    assert (optimizer.defaults["betas"], optimizer.defaults["weight_decay"]) == ((0.5, 0.6), 0.2)
    momentum = torch.cat([state["exp_avg"].flatten() for state in optimizer.state.values()])
    assert momentum.norm() == pytest.approx(0.5 * 0.01, rel=1e-3)
    assert metrics["grad_norm"] > 0.1  # from before clipping


def test_the_logged_lr_is_the_applied_lr():
    learner, metrics = updated("optim.lr=1e-3", "optim.warmup_steps=4")
    moved = (flat_weights(learner.policy) - flat_weights(random_lm())).abs().median().item()
    assert metrics["lr"] == 2.5e-4 == pytest.approx(moved, rel=0.01)  # Adam's first step is lr long


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_schedules(schedule, decay):
    optim = cli.load_config([f"optim.schedule={schedule}", "optim.warmup_steps=2"]).optim
    assert [lr_factor(optim, step, 5) for step in range(1, 6)] == pytest.approx([0.5, 1, *decay])


def test_early_stop_drops_the_update_that_drifted_and_spares_the_critic():
    args = "algo/ppo", "optim.lr=1e-2", "algo.minibatches=1"
    stopped, metrics = updated(*args, "algo.epochs=3", "algo.kl_stop=1e-3")
    assert metrics["updates"] == 1
    assert torch.equal(flat_weights(stopped.policy), flat_weights(updated(*args)[0].policy))
    free, metrics = updated(*args, "algo.epochs=3", "algo.kl_stop=1e9")
    assert metrics["updates"] == 3
    assert torch.equal(flat_weights(stopped.critic), flat_weights(free.critic))


@pytest.mark.parametrize(("target", "factor"), [("null", 1), ("1e-6", 1.1), ("1e6", 0.9)])
def test_the_kl_coefficient_adapts_towards_the_target(target, factor):
    learner, metrics = updated("algo/grpo", f"algo.kl_target={target}", "algo.kl_horizon=24")
    assert (metrics["kl_coef"], learner.kl_coef) == (0.04, pytest.approx(0.04 * factor))


def forward_passes(*args, kernel="sdpa"):
    """The policy's: whether each had gradients on, its replies, and its tokens."""
    config = cli.load_config([*BASE, *args])
    learner, calls, sizes = learner_for(config, kernel), [], []
    learner.policy.register_forward_pre_hook(
        lambda _, args: calls.append((torch.is_grad_enabled(), len(args[0])))
    )
    embedding = learner.policy.lm.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    run_step(learner, config)
    return calls, sizes


@pytest.mark.parametrize("kernel", ["sdpa", None])
def test_no_forward_pass_exceeds_the_token_budget(kernel):
    _, sizes = forward_passes("optim.micro_batch_tokens=40", "algo.entropy_coef=0.1", kernel=kernel)
    assert 20 < max(sizes) <= 40


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("algo.kl_coef=0", [(True, 6)]),  # half of the replies have no advantage
        ("algo/grpo", [(True, 12)]),
        ("algo.entropy_coef=0.1", [(True, 12)]),
        ("algo/rloo", [(False, 12), (True, 12)]),  # KL in the reward takes the trainer's log-probs
        ("algo/rloo algo.minibatches=2", [(False, 12), (True, 6), (True, 6)]),
        ("algo.epochs=2", [(True, 6), (True, 6)]),
        ("algo.minibatches=2", [(False, 3), (True, 3), (True, 3)]),
    ],
)
def test_no_needless_forward_pass(objective, expected):
    assert forward_passes(*objective.split())[0] == expected


def test_the_remainders_of_split_groups_share_their_passes():
    config = cli.load_config([*BASE, "optim.micro_batch_tokens=75"])
    episode = uneven_groups()[0][0]
    episode = dataclasses.replace(episode, prompt_ids=[5] * 2, reply=Reply([6] * 10))
    groups = [[Example(episode) for _ in range(8)] for _ in range(6)]
    batches = list(update.micro_batches(shared_policy(), groups, config))
    assert [len(batch) for batch in batches] == [7] * 6 + [6]
    assert sorted(map(id, flatten(batches))) == sorted(map(id, flatten(groups)))


@pytest.mark.parametrize(("prompt", "cuts", "least"), [(140, 1, 0.9), (1000, 0, 0.7)])
def test_passes_are_filled_and_a_group_is_cut_only_where_that_pays(prompt, cuts, least):
    rng, episode = random.Random(0), uneven_groups()[0][0]

    def example(index):
        reply = Reply([6] * min(1024, 1 + int(rng.lognormvariate(5.7, 0.7))))
        own = dataclasses.replace(episode, index=index, prompt_ids=[5] * prompt, reply=reply)
        return Example(own)

    groups = [[example(index) for _ in range(8)] for index in range(64)]
    batches = distributed.fill(groups, 4096, update.token_count, update.prompt_length)
    assert sorted(map(id, flatten(batches))) == sorted(map(id, flatten(groups)))
    prompts = [len({e.episode.index for e in batch}) for batch in batches]
    replies = [sum(e.episode.reply.length for e in batch) for batch in batches]
    sizes = [count * prompt + tokens for count, tokens in zip(prompts, replies, strict=True)]
    assert max(sizes) <= 4096 and statistics.mean(sizes) > least * 4096
    needed = sum(len(distributed.split(group, 4096, update.token_count)) for group in groups)
    assert sum(prompts) <= needed + cuts * len(batches)


@pytest.mark.parametrize("objective", ["algo/grpo", f"algo/ppo {OFF_POLICY}"])
def test_the_update_leaves_the_episodes_as_they_were(objective):
    config = cli.load_config([*BASE, *objective.split()])
    learner, drawn = learner_for(config), uneven_groups()
    groups = assign_advantages(annotate(learner, drawn, config), learner.kl_coef, config, step=1)
    before = list(map(papers.record, flatten(groups)))
    assert update.update(learner, groups, drawn, config, step=1)["grad_norm"] > 0
    assert list(map(papers.record, flatten(groups))) == before
    assert drawn == uneven_groups()


def test_what_was_not_computed_is_absent():
    config = cli.load_config(BASE)
    learner = learner_for(config)
    examples = flatten(annotate(learner, uneven_groups(), config))
    assert update.policy_pass(learner.policy, examples, config)[1] is None
    with pytest.raises(UserError, match="has not computed reference_logprobs"):
        update.column(examples, "reference_logprobs")


def with_context(episode, lm):
    """Three tokens that the policy did not sample, after the reply's first."""
    first, *rest = episode.reply.ids
    ids, mask = [first, *random_ids(9, 3), *rest], [True] + [False] * 3 + [True] * len(rest)
    logprobs = stock_logprobs(lm, [(episode.prompt_ids, ids)], 0.8)[torch.tensor(mask)].tolist()
    return dataclasses.replace(episode, reply=Reply(ids, logprobs, episode.reply.stopped, mask))


def spliced_groups(config):
    lm = random_lm()
    return [[with_context(e, lm) if e.sample else e for e in group] for group in uneven_groups()]


def played_groups(config):
    """As the shared sampler writes them with an environment, in one to three turns."""
    config.rollout.env, config.rollout.max_turns = f"{ROOT}/tests/cases/turns.py:Echo", 3
    config.rollout.max_tokens, config.data.prompt = 14, "{numbers} {target}"
    sampler = SharedSampler(
        shared_policy(eos_token_id=list(range(2, 40))), TOKENIZER, config.rollout, None
    )
    actor = actor_for(config, sampler)
    groups = actor.play({n: countdown_row([n, 7], 9) for n in range(4)}, 1, 3, Sampling(0.8))
    assert {episode.counts["reply/turns"] for episode in flatten(groups)} == {1, 2, 3}
    return groups


@pytest.mark.parametrize("make_groups", [spliced_groups, played_groups])
@pytest.mark.parametrize("objective", ["algo/grpo", "algo/ppo algo.gae_lambda=0.8 algo.gamma=0.9"])
def test_masked_tokens_are_context_and_no_more(objective, make_groups):
    extras = [
        "algo.minibatches=1",
        "algo.entropy_coef=0.1",
        "algo.overlong_buffer=0.5",
        "optim.lr=1",
    ]
    config, lm = cli.load_config([*BASE, *objective.split(), *extras]), random_lm()
    learner, drawn = learner_for(config, optimizer=plain_descent), make_groups(config)
    annotated = annotate(learner, drawn, config)
    groups = assign_advantages(annotated, learner.kl_coef, config, step=1)
    episodes = list(map(papers.record, flatten(groups)))

    # By the papers, on stock transformers' outputs at the sampled tokens alone.
    plain, losses, errors = [list(map(papers.record, group)) for group in annotated], [], []
    for episode in flatten(plain):
        episode.reply.ids = episode.reply.ids[: len(episode.reply.logprobs)]  # only counted
    for found, expected in zip(episodes, papers.assign(plain, config), strict=True):
        assert found.advantages == pytest.approx(expected.advantages, abs=2e-5)
        ids = found.reply.ids
        mask = torch.tensor(found.reply.mask or [True] * len(ids))
        full = stock_distributions(lm, found.prompt_ids, ids, 0.8)
        now, entropy = full[range(len(ids)), ids][mask], -(full.exp() * full).sum(dim=1)[mask]
        reference = stock_logprobs(perturbed(random_lm()), [(found.prompt_ids, ids)], 0.8)[mask]
        assert found.reference_logprobs == pytest.approx(reference.tolist(), abs=2e-5)
        if make_groups is played_groups:
            assert found.reply.logprobs == pytest.approx(now.tolist(), abs=2e-5)
        loss = -(now - now.detach()).exp() * torch.tensor(expected.advantages) - 0.1 * entropy
        if learner.critic is None:
            loss = (loss + 0.04 * papers.kl(now - reference.detach(), "k3")).mean()[None]
        else:
            values = torch.stack(papers.values_of(new_critic(), found))[mask]
            assert found.values == pytest.approx(values.tolist(), abs=2e-5)
            errors.append((values - torch.tensor(expected.returns)) ** 2 / 2)
        losses.append(loss)

    before = flat_weights(learner.policy)
    metrics = update.update(learner, groups, drawn, config, step=1)
    gradient = flat_gradient(torch.cat(losses).mean(), lm)
    assert_close_in_norm(before - flat_weights(learner.policy), gradient, 2e-5)
    if errors:
        assert metrics["critic/loss"] == pytest.approx(torch.cat(errors).mean().item(), abs=1e-5)
    sampled = sum(len(episode.reply.logprobs) for episode in episodes)
    assert summarize(drawn, config)[""]["reply/length"] == sampled / len(episodes)
