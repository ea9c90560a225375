"""Sampler, advantage, loss and correction together, against the true gradient of the reward."""

import functools

import pytest
import torch

import episodes
from benchmarks import oracle
from benchmarks.oracle import EXACT, NO_CLIP
from config import UserError
from rollout import Sampling

FRESH, LAG, PARTIAL = "rollout.lag=0", "rollout.lag=2", "rollout.lag=2 rollout.partial=true"
JOB = ["rollout.temperature=0.8", "rollout.samples=16", "rollout.max_tokens=4"]
STEPS = 40
ROLLOUT = oracle.config_of(JOB).rollout
SIGMAS = 3


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A steeper ascent than the benchmark's, so that a few steps show what lag does."""
    return oracle.make_world(tmp_path_factory.mktemp("oracle"), ROLLOUT, steps=10, lr=5e-3)


@pytest.fixture(scope="module")
def measure(world):
    @functools.cache
    def batches(replies):
        return oracle.sample(world, [*JOB, *replies.split()], STEPS)

    def verdict(objective, replies):
        settings = [*JOB, *objective.split(), *replies.split()]
        return oracle.judge(oracle.estimates(world, settings, batches(replies)), world.gradient)

    return verdict


def is_unbiased(verdict, scale=1):
    print(verdict)
    has_scale = abs(verdict.scale - scale) < SIGMAS * verdict.scale_error
    return has_scale and verdict.bias < SIGMAS * verdict.floor


def test_the_replies_are_all_that_there_are():
    for prompt in oracle.PROMPTS:
        assert oracle.chances(oracle.new_model(), prompt, ROLLOUT).sum().item() == pytest.approx(1)


def test_scale_bias_and_noise_are_told_apart():
    noise = torch.randn(10_000, 3, generator=torch.Generator().manual_seed(0))
    verdict = oracle.judge(torch.tensor([4.0, 1, 0]) + noise, truth=torch.tensor([2.0, 0, 0]))
    assert verdict == pytest.approx((2, 1 / 200, 1 / 4, 2**0.5 / 400, 3 / 16), rel=0.05)


@pytest.mark.parametrize(
    ("objective", "replies", "scale"),
    [
        ("algo/rloo", FRESH, 1),
        ("algo.advantage=reinforce algo.average=sum", FRESH, 1),
        # The group's mean holds the reply's own reward, and the loss is over max_tokens.
        ("algo/dr_grpo", FRESH, (1 - 1 / ROLLOUT.samples) / ROLLOUT.max_tokens),
        (f"algo/rloo {EXACT}", LAG, 1),
        (f"algo/rloo {EXACT}", PARTIAL, 1),
    ],
)
def test_an_unbiased_objective_has_the_true_gradient_as_its_mean(
    objective, replies, scale, measure
):
    verdict = measure(objective, replies)
    assert is_unbiased(verdict, scale)
    assert verdict.scale_error < 0.1 * scale and verdict.floor < 0.2  # or anything would pass


@pytest.mark.parametrize(
    ("objective", "replies"),
    [
        ("algo/grpo", FRESH),
        ("algo/rloo", LAG),
        (f"algo/rloo {NO_CLIP}", LAG),  # a token's ratio leaves out the rest of its reply
    ],
)
def test_a_biased_objective_is_found_out_whatever_its_scale(objective, replies, measure):
    verdict = measure(objective, replies)
    print(verdict)
    assert verdict.bias > SIGMAS * verdict.floor


@pytest.mark.parametrize("replies", [LAG, PARTIAL])
def test_a_missing_correction_is_found_out(replies, measure, monkeypatch):
    monkeypatch.setattr("objective.masked_weights", lambda old, *_: torch.ones_like(old))
    assert not is_unbiased(measure(f"algo/rloo {EXACT}", replies))


def test_a_sampler_at_another_temperature_is_found_out_and_can_be_corrected(world, monkeypatch):
    monkeypatch.setattr(episodes, "Sampling", lambda _: Sampling(temperature=2.0))
    batches = oracle.sample(world, [*JOB, FRESH], STEPS)
    for correction, is_right in ("", False), (EXACT, True):
        steps = oracle.estimates(world, [*JOB, FRESH, "algo/rloo", *correction.split()], batches)
        assert is_unbiased(oracle.judge(steps, world.gradient)) == is_right


def test_the_command_prints_a_row_for_each_kind_of_replies(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["oracle.py", "algo/ppo", "--steps=2", "rollout.lag=1"])
    oracle.main()
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [[f"| {kind}", "algo/ppo rollout.lag=1"] for kind in oracle.REPLIES]


@pytest.mark.parametrize("settings", ["algo.advantage=none", "lora.rank=2", "rollout.lag=99"])
def test_what_it_cannot_measure_is_refused(settings):
    with pytest.raises(UserError):
        oracle.config_of([settings])
