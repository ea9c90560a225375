import pytest
import torch

import objective
from config import AlgoConfig

ESTIMATORS = ["grpo", "centered", "maxrl"]


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("centered", [0.75, -0.25, -0.25, -0.25]),
        ("grpo", [1.5, -0.5, -0.5, -0.5]),
        ("maxrl", [3.0, -1.0, -1.0, -1.0]),
    ],
)
def test_advantages_of_one_success_in_four(estimator, expected):
    found = objective.advantages(torch.tensor([[1.0, 0, 0, 0], [1, 1, 1, 1]]), estimator)
    assert found.tolist() == [pytest.approx(expected, rel=1e-5), [0, 0, 0, 0]]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_rewards_have_exactly_no_advantage(estimator):
    for samples in range(2, 20):
        rewards = torch.tensor([[0.1], [0.0], [0.7]]).expand(-1, samples)
        assert not objective.advantages(rewards, estimator).any()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_negated_rewards_negate_the_advantages(estimator):
    rewards = torch.tensor([[1.0, 0.1, 0.0]])
    negated = objective.advantages(-rewards, estimator)
    assert torch.equal(negated, -objective.advantages(rewards, estimator))


def test_the_clip_removes_only_gradients_that_push_further_out():
    log_ratio = torch.tensor([0.7, 0.85, 1.25, 1.4] * 2).log().requires_grad_()
    advantage = torch.tensor([1.0] * 4 + [-1.0] * 4)
    algo = AlgoConfig(clip_low=0.2, clip_high=0.3)
    losses, clipped = objective.clip_loss(log_ratio, advantage, algo)
    losses.sum().backward()
    assert log_ratio.grad.tolist() == pytest.approx([-0.7, -0.85, -1.25, 0, 0, 0.85, 1.25, 1.4])
    assert clipped.nonzero().flatten().tolist() == [3, 4]


def test_k3_averages_to_the_kl_divergence():
    policy, reference = torch.tensor([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]])
    estimate = policy @ objective.k3(policy.log(), reference.log())
    torch.testing.assert_close(estimate, policy @ (policy / reference).log())


def test_huge_log_ratios_give_finite_gradients():
    logprobs = torch.tensor([-200.0, 0.0] * 2, requires_grad=True)
    other, advantage = torch.tensor([0.0, -200.0] * 2), torch.tensor([1.0, 1.0, -1.0, -1.0])
    losses, _ = objective.token_losses(
        logprobs, torch.zeros(4), advantage, other, other, AlgoConfig(kl_coef=0.1)
    )
    losses.sum().backward()
    assert losses.isfinite().all()
    assert logprobs.grad.isfinite().all()
