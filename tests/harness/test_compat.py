"""What b975e4d's users wrote and stored. `make test-released` runs that release's own tests."""

import importlib
import importlib.metadata
import inspect
import shutil
from unittest import mock

import pytest
import torch
from helpers import (
    CPU,
    ROOT,
    TOKENIZER,
    metrics_of,
    python,
    read_jsonl,
    run_training,
    shared_policy,
    torchrun,
)

import data
import model
import rollout
import update
from config import DataConfig, RolloutConfig, UserError
from harness import compat
from reward import Score

RELEASED = ROOT / "tests/released"
# A line for each function, class, member and constant: `module.name`, and any `(parameters)`.
SURFACE = (RELEASED / "b975e4d.txt").read_text("utf-8").splitlines()
MODULES = sorted({line.partition(".")[0] for line in SURFACE})
installed = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="flatzero")), reason="an install adds the hook"
)


def old(module):
    compat.install()
    return importlib.import_module(module)


def assert_resumed_as_released(run, name):
    expected = read_jsonl(RELEASED / f"format-1/{name}.resumed.jsonl")
    expected = [{k: v for k, v in line.items() if not k.startswith("time/")} for line in expected]
    assert metrics_of(run) == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in expected]


@pytest.mark.parametrize("name", ["grpo", "ppo", "lora", "two-ranks"])
def test_a_released_run_resumes_to_the_released_metrics(name, tmp_path):
    run = shutil.copytree(RELEASED / "format-1" / name, tmp_path / "run")
    job = [str(run / "config.yaml"), f"out={run}", "steps=4"]
    if name == "two-ranks":
        result = torchrun(2, "train.py", *job)
        assert result.returncode == 0, result.stderr
    else:
        run_training(*job)
    assert_resumed_as_released(run, name)


@pytest.mark.parametrize("module", MODULES)
def test_every_released_name_is_there_and_takes_its_arguments(module):
    for line in (line for line in SURFACE if line.startswith(f"{module}.")):
        path, is_called, parameters = line.removesuffix(")").partition("(")
        found = old(module)
        for name in path.split(".")[1:]:
            found = getattr(found, name)
        if is_called:
            now = list(inspect.signature(found).parameters.values())
            stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
            spelled = [
                stars.get(p.kind, "") + p.name + "=" * (p.default is not p.empty) for p in now
            ]
            before = parameters.split()
            # The same ones first, though they may have gained a default; and new ones have one.
            kept = zip(before, spelled[: len(before)], strict=True)
            assert all(new in (name, f"{name}=") for name, new in kept), line
            assert all(new.endswith("=") for new in spelled[len(before) :]), line


@installed
@pytest.mark.parametrize("module", ["cli", "grading", "rows", "flatzero.answers", "validation"])
def test_a_retired_module_can_be_a_scripts_first_import(module):
    result = python("-c", f"import sys; from {module} import *; assert 'torch' not in sys.modules")
    assert result.returncode == 0, result.stderr


@installed
def test_the_hook_answers_only_for_flatzeros_folder_and_for_free_names(tmp_path):
    assert "No module named 'cli'" in python("-c", "import cli", cwd=tmp_path, PYTHONPATH="").stderr
    (tmp_path / "metrics.py").write_text("print('mine')", "utf-8")
    (tmp_path / "cli").mkdir()  # as from out=cli
    result = python("-c", "import metrics, cli; print(cli.NULLS[1])", cwd=tmp_path)
    assert result.stdout == "mine\n~\n"


@installed
@pytest.mark.parametrize("name", ["config", "support"])
def test_a_users_file_that_hides_ours_is_named(name, tmp_path):
    (tmp_path / f"{name}.py").touch()
    last = python("-c", "import reward", cwd=tmp_path).stderr.splitlines()[-1]
    assert last.startswith(f"ImportError: {tmp_path / name}.py hides flatzero's own {name}")


def test_assigning_to_a_released_name_takes_effect_and_can_be_undone(monkeypatch):
    original = update.split_minibatches
    with mock.patch.object(old("update"), "cut", "patched"):
        assert update.split_minibatches == "patched"
    assert update.split_minibatches is original
    monkeypatch.setitem(old("prompts").WORDING, "math", "Solve {question}")
    assert data.question(DataConfig(), {"task": "math", "question": "it"}) == "Solve it"


def test_patched_prompts_and_graders_are_the_ones_trained_on(job, monkeypatch):
    monkeypatch.setattr(old("prompts"), "build_prompt", lambda *_: ("mine", [5, 6]))
    monkeypatch.setattr(
        old("grading"), "grade_all", lambda replies, _: [Score(0.5, False, True)] * len(replies)
    )
    samples = read_jsonl(run_training(*job, "steps=1") / "samples.jsonl")
    assert {(sample["prompt"], sample["reward"]) for sample in samples} == {("mine", 0.5)}


def test_assigning_to_a_wrapper_says_that_it_has_no_effect(monkeypatch):
    with pytest.warns(UserWarning, match=r"no longer uses train\.loop"):
        monkeypatch.setattr(old("train"), "loop", print)


def test_a_sampler_written_with_load_gets_the_weights():
    class Mine(old("rollout").SharedSampler):
        def load(self, policy):
            super().load(policy)
            self.loaded = policy

    policy = shared_policy()
    sampler = Mine(policy, TOKENIZER, RolloutConfig())
    rollout.check_sampler(sampler, policy)
    assert sampler.loaded is policy


def test_the_wrappers_do_a_released_step(job, tmp_path):
    config = old("cli").load_config([*job, "algo/grpo", "steps=1", "log.tensorboard=true"])
    networks, source = old("networks"), model.Source(config.model.path)
    policy = networks.load_policy(config, source, (CPU, torch.float32))
    assert type(networks.load_sampler(config, policy, TOKENIZER)) is rollout.SharedSampler
    assert networks.load_reward_model(config, (CPU, torch.float32)) is None

    (folder := tmp_path / "by hand").mkdir()
    run = old("startup").prepare(config, CPU, folder)
    drawn, groups = run.actor.collect(step=1)
    update.annotate(run.learner, groups, config)
    (minibatch,) = old("update").cut(update.assign_advantages(groups, 0.04, config, 1), config)
    episodes = [episode for group in drawn for episode in group]
    loss, _ = old("update").policy_batch_loss(run.learner, minibatch.counts, config, episodes)
    assert 0 < old("update").logprob_gap(episodes) < 1e-5
    old("train").loop(run, config)
    assert metrics_of(folder) == metrics_of(run_training(*job, "algo/grpo", "steps=1"))
    assert loss.item() == pytest.approx(metrics_of(folder)[-1]["loss"], abs=1e-6)

    trackers = old("trackers").Trackers(tmp_path, config, start=0)
    trackers.write(1, {"my/metric": 1.0})
    trackers.close(failed=False)
    assert b"my/metric" in next(tmp_path.glob("tensorboard/*")).read_bytes()
    with pytest.raises(UserError, match=r"data\.task must be one of"):
        old("cli").load_config(["data.task=chess"])
