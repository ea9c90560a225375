import pytest
import torch

import objective
from config import AlgoConfig

ESTIMATORS = ["grpo", "centered", "rloo", "maxrl"]


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("centered", [0.75, -0.25, -0.25, -0.25]),
        ("grpo", [1.5, -0.5, -0.5, -0.5]),
        ("rloo", [1.0, -1 / 3, -1 / 3, -1 / 3]),
        ("maxrl", [3.0, -1.0, -1.0, -1.0]),
    ],
)
def test_advantages_of_one_success_in_four(estimator, expected):
    found = objective.group_advantages(torch.tensor([[1.0, 0, 0, 0], [1, 1, 1, 1]]), estimator)
    assert found.tolist() == [pytest.approx(expected, rel=1e-5), [0, 0, 0, 0]]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_rewards_have_exactly_no_advantage(estimator):
    for samples in range(2, 20):
        rewards = torch.tensor([[0.1], [0.0], [0.7]]).expand(-1, samples)
        assert not objective.group_advantages(rewards, estimator).any()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_negated_rewards_negate_the_advantages(estimator):
    rewards = torch.tensor([[1.0, 0.1, 0.0]])
    negated = objective.group_advantages(-rewards, estimator)
    assert torch.equal(negated, -objective.group_advantages(rewards, estimator))


def test_the_clip_removes_only_gradients_that_push_further_out():
    log_ratio = torch.tensor([0.7, 0.85, 1.25, 1.4] * 2).log().requires_grad_()
    advantage = torch.tensor([1.0] * 4 + [-1.0] * 4)
    algo = AlgoConfig(clip_low=0.2, clip_high=0.3)
    losses, clipped = objective.policy_loss(log_ratio, log_ratio.exp(), advantage, algo)
    losses.sum().backward()
    assert log_ratio.grad.tolist() == pytest.approx([-0.7, -0.85, -1.25, 0, 0, 0.85, 1.25, 1.4])
    assert clipped.nonzero().flatten().tolist() == [3, 4]


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    logprobs = torch.zeros(3, requires_grad=True)
    ratio = logprobs.exp() * torch.tensor([0.01, 2.0, 9.0])
    algo = AlgoConfig(loss="cispo", clip_low=1, clip_high=4)
    objective.policy_loss(logprobs, ratio, torch.ones(3), algo)[0].sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.01, -2, -5])


def test_what_the_kl_estimators_estimate():
    logits = torch.tensor([0.2, 1.1, 0.3], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([0.6, 0.1, 0.3]).log()
    forward, reverse = policy.exp() @ (policy - reference), reference.exp() @ (reference - policy)
    mean = {
        k: policy.exp().detach() @ objective.kl(policy, reference, k) for k in ("k1", "k2", "k3")
    }

    def gradient(value):
        return torch.autograd.grad(value, logits, retain_graph=True)[0]

    torch.testing.assert_close([mean["k1"], mean["k3"]], [forward, forward])
    expected = [torch.zeros(3), gradient(forward), gradient(reverse)]
    torch.testing.assert_close([gradient(value) for value in mean.values()], expected)


@pytest.mark.parametrize("level", ["token", "reply"])
@pytest.mark.parametrize("loss", ["clip", "cispo"])
def test_huge_log_ratios_give_finite_gradients(loss, level):
    logprobs = torch.tensor([-200.0, 0.0] * 2, requires_grad=True)
    other, advantage = torch.tensor([0.0, -200.0] * 2), torch.tensor([1.0, 1.0, -1.0, -1.0])
    ratio = objective.ratio(logprobs, other, torch.ones(4, dtype=torch.long), level)
    losses, _ = objective.policy_loss(logprobs, ratio, advantage, AlgoConfig(loss=loss))
    losses = losses * objective.importance_weights(other, logprobs.detach(), cap=2)
    losses = losses + objective.kl(logprobs, other, "k3")
    losses.sum().backward()
    assert losses.isfinite().all()
    assert logprobs.grad.isfinite().all()


def test_the_overlong_ramp_at_dapos_lengths():
    lengths = torch.tensor([1, 16_384, 18_432, 20_480])
    assert objective.overlong_penalty(lengths, 20_480, 0.2).tolist() == [0, 0, 0.5, 1]


@pytest.mark.parametrize(("kl", "factor"), [(0.0, 0.98), (0.11, 1.01), (5.0, 1.02)])
def test_the_adaptive_kl_coefficient(kl, factor):
    adapted = objective.adapted_kl_coef(0.5, kl, target=0.1, replies=100, horizon=1000)
    assert adapted == pytest.approx(0.5 * factor)
