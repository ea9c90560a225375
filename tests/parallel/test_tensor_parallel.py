import functools
import shutil

import pytest
import torch
from helpers import (
    SMALL_TINY,
    assert_close_in_norm,
    assert_same_gradients,
    assert_same_run,
    metrics_of,
    momenta,
    python,
    random_lm,
    run_training,
    save_lm,
    torchrun,
    weights_of,
)
from tensor_worker import CASES, OTHERS, RESUMED, run, save_models

from config import UserError, check_ranks
from harness import loading
from support import cli

slow = pytest.mark.slow
LAYOUTS = ["2", pytest.param("2x2", marks=slow)]
EVERY_STEP = "eval.every=1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_models(folder := tmp_path_factory.mktemp("tensor"))
    return folder


def launched(folder, layout):
    result = launch(folder, layout)
    assert result.returncode == 0 and "unwaited" not in result.stderr, result.stderr
    return folder / layout


@functools.cache
def launch(folder, layout):
    if layout == "2x2":
        run(folder, "2x2/moved", RESUMED, "steps=2", EVERY_STEP)  # for the ranks to go on with
    ranks = {"2": 2, "2+1": 3}.get(layout, 4)
    return torchrun(ranks, "tests/tensor_worker.py", folder, layout)


def assert_same_step(found, folder, name):
    case = (CASES | OTHERS)[name]
    alone = run(folder, f"1/{name}", case, "parallel.offload=false")
    assert len(momenta(alone)) == (2 if "ppo" in case[1] else 1)
    assert_same_gradients(found, alone)
    assert metrics_of(found) == [pytest.approx(m, rel=1e-3, abs=1e-5) for m in metrics_of(alone)]
    changes = [weights_of(run / "final") - weights_of(folder / case[0]) for run in (found, alone)]
    assert_close_in_norm(*changes, 1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_split_layers_give_one_process_s_gradients_and_weights(name, layout, folder):
    assert_same_step(launched(folder, layout) / name, folder, name)


@slow
@pytest.mark.parametrize("name", OTHERS)
def test_so_they_do_with_the_other_features(name, folder):
    assert_same_step(launched(folder, "2x2-others") / name, folder, name)


@slow
def test_groups_that_are_not_sharded_sum_their_gradients(folder):
    assert_same_step(launched(folder, "2x2") / "copies", folder, "qwen3-ppo")


@slow
def test_in_bf16_the_sampler_agrees_with_the_split_policy(folder):
    (step,) = metrics_of(launched(folder, "2x2") / "bf16")
    assert 0 < step["logprob_gap"] < 0.05 and step["grad_norm"] > 0


@slow
def test_a_checkpoint_moves_between_two_by_two_and_one_process(folder):
    split = launched(folder, "2x2")
    shutil.copytree(split / "paused", folder / "1/moved")
    moved, whole = (
        run(folder, f"1/{n}", RESUMED, "steps=3", EVERY_STEP) for n in ("moved", "whole")
    )
    for found in moved, split / "moved":
        assert_same_run(found, whole)
        for ours, theirs in zip(momenta(found, 3), momenta(whole, 3), strict=True):
            assert_close_in_norm(ours, theirs, 1e-3)
    assert torch.equal(weights_of(split / "resumed/final"), weights_of(split / "whole/final"))


@slow
def test_split_trainers_feed_a_sampler_rank(folder):
    alone = run(folder, "1/apart", RESUMED, "rollout.lag=1", "steps=3")
    assert_same_run(launched(folder, "2+1") / "apart", alone)


def test_one_process_evaluates_a_split_run(folder):
    checkpoint = launched(folder, "2") / "qwen3-grpo/checkpoints/step-1"
    words = checkpoint.parent.parent / "config.yaml", f"model.path={checkpoint}"
    result = python("evaluate.py", *words, f"out={folder / 'scores'}")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("key", "family", "changes", "message"),
    [
        ("model", "gpt2", {}, "no tensor-parallel plan for gpt2"),
        ("critic", "gpt2", {}, "no tensor-parallel plan for gpt2"),
        ("teacher", "llama", {"num_key_value_heads": 1}, "4 attention heads and 1 key/value"),
        ("model", "llama", {"intermediate_size": 47}, "gate_proj is 47 wide"),
        ("model", "llama4_text", {}, "for which torch has no style"),
        ("model", "apertus", {}, r"how the ranks share mlp\.act_fn"),
    ],
)
def test_what_cannot_be_split_is_refused_before_loading(
    key, family, changes, message, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("harness.startup.check_ranks", lambda *_: None)
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("it began to load"))
    path = save_lm(random_lm(family, **changes), tmp_path / "model")
    job = [*SMALL_TINY, "algo/ppo", f"model.path={folder / 'llama'}", f"{key}.path={path}"]
    with pytest.raises(UserError, match=message):
        run_training(*job, "parallel.tensor=2", f"out={tmp_path / 'run'}")


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ("", 3, "is 2, which does not divide the 3 rank"),
        ("parallel.sampler_ranks=1", 4, "does not divide the 3 rank"),
        ("parallel.shard=full parallel.within_node=true", 6, "3 rank.s. that train on a node"),
    ],
)
def test_the_ranks_must_make_whole_groups(settings, ranks, message):
    with pytest.raises(UserError, match=message):
        check_ranks(cli.load_config(["tiny", "parallel.tensor=2", *settings.split()]), ranks, 3)
