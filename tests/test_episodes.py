import pytest
from helpers import metrics_of, prepared, run_training

from harness import metrics
from support import cli
from support.console import Clock


def collected(job, *args):
    config = cli.load_config([*job, "algo/dapo", "rollout.samples=3", *args])
    return config, *prepared(config)[0].collect(1, {})


def right(group):
    return sum(episode.score.correct for episode in group)


def test_dynamic_sampling_keeps_the_first_groups_with_right_and_wrong_replies(job):
    _, drawn, kept = collected(
        job, "reward.format=0.1", "rollout.temperature=1.5", "algo.max_rounds=50"
    )
    mixed = [group for group in drawn if 0 < right(group) < 3]
    assert [group[0].index for group in drawn] == list(range(len(drawn)))
    assert kept == mixed[:8]
    assert len(kept) == 8
    assert kept[-1][0].index >= len(drawn) - 8 > 0  # it refilled, and no more than it had to
    assert len({str(group[0].row) for group in drawn}) > 8
    # What counts is accuracy: a group whose rewards differ only by format is dropped.
    assert any(right(g) == 0 and len({e.score.reward for e in g}) > 1 for g in drawn)


def test_refills_are_bounded(job):
    config, drawn, kept = collected(
        job, "algo.max_rounds=2", "rollout.prompts=40", "rollout.samples=2"
    )
    assert len(drawn) == 80
    assert 0 < len(kept) < 40
    found = metrics.summarize_step(drawn, Clock(), config)
    assert {key: found[key] for key in found if key.startswith("sampling/")} == {
        "sampling/rounds": 2,
        "sampling/dropped_groups": 1 - len(kept) / 80,
        "sampling/kept_groups": len(kept),
    }


def test_metrics_come_from_before_the_filter(job, tmp_path):
    args = [*job, "algo/dapo", "steps=1", "algo.max_rounds=1", "rollout.samples=3"]
    filtered = metrics_of(run_training(*args))[-1]
    plain = metrics_of(run_training(*args, "algo.dynamic_sampling=no", f"out={tmp_path / 'b'}"))[-1]
    assert filtered["sampling/dropped_groups"] > 0
    for key in ("reward/mean", "reward/accuracy", "reply/length", "reply/cut_off"):
        assert filtered[key] == pytest.approx(plain[key])
