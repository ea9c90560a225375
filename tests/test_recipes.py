"""The recipes of docs/step.md, each applied to a copy of the project."""

import re
import sys

import pytest
import torch
from helpers import (
    ROOT,
    TORCHRUN,
    assert_close_in_norm,
    assert_identical,
    assert_same_gradients,
    copy_project,
    metrics_of,
    python,
    read_jsonl,
    run_training,
    weights_of,
)
from safetensors.torch import load_file

import data
from harness.records import read_marker
from support import cli

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="no torchrun")]
JOB = ["algo.entropy_coef=0", "reward.format=0.1", "eval.every=2", "save.every=1", "save.keep=9"]
JOB += ["eval.size=2", "optim.warmup_steps=4", "log.samples=8"]
LORA = "lora:lora.rank=2 parallel.shard=optimizer,lora-stages:lora.rank=2 parallel.pipeline=2"
STAGES = "stages:parallel.pipeline=2"
SHARDS = "two:,zero1:parallel.shard=optimizer,zero3:parallel.shard=full"


def fork(title, folder):
    copy_project(folder)
    recipe = (ROOT / "docs/step.md").read_text("utf-8").split(f"### {title}\n")[1]
    diff = re.search(r"```diff\n(.*?)```", recipe, re.S)[1]
    for hunk in diff.split("--- ")[1:]:
        header, *lines = hunk.splitlines(keepends=True)
        name, function = header.strip().split(": ")
        before, after = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
        text = (folder / name).read_text("utf-8")
        assert text.count(before) == 1
        assert re.findall(r"(?m)^def (\w+)", text.partition(before)[0])[-1] == function
        (folder / name).write_text(text.replace(before, after), "utf-8")


def forked_runs(title, base, folder, alone, on_two):
    """Each layout's run by its name, once it has resumed exactly."""
    fork(title, folder / "fork")
    launchers = {alone: [], on_two: [*TORCHRUN, "--standalone", "--nproc-per-node=2"]}
    for layouts, launcher in launchers.items():
        arguments = ROOT / "tests/recipe_worker.py", folder, layouts, *base, *JOB
        result = python(*launcher, *arguments, cwd=folder / "fork", PYTHONPATH="")
        assert result.returncode == 0, result.stderr
    names = [layout.partition(":")[0] for layout in f"{alone},{on_two}".split(",")]
    for name in names:
        assert_identical(folder / f"{name}-resumed", folder / f"{name}-whole")
    return {name: folder / f"{name}-whole" for name in names}


def after_one_step(run, kind):
    """By the parameter's name."""
    found = {}
    for path in sorted(run.glob("checkpoints/step-1/*.safetensors")):
        for key, rows in load_file(path).items():
            if f"/{kind}@" in key:
                found.setdefault(key.split("/")[1].removeprefix("lm."), []).append(rows)
    return {name: torch.cat(pieces) for name, pieces in found.items()}


def orthogonalised(x):
    """Muon's five Newton-Schulz steps, in fp64."""
    x = x.double() / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


def test_muon(base, warm_model, tmp_path):
    runs = forked_runs("Muon", base, tmp_path, "one:", f"{SHARDS},{STAGES},{LORA}")
    adapted = runs.pop("lora"), runs.pop("lora-stages")
    names, in_stages = (set(after_one_step(run, "momentum_buffer")) for run in adapted)
    assert names and names == in_stages and all(".lora_" in name for name in names)
    first, expected = load_file(warm_model / "model.safetensors"), runs["one"]
    for run in runs.values():
        momenta, weights = after_one_step(run, "momentum_buffer"), after_one_step(run, "weight")
        assert set(momenta) == {name for name in first if name.endswith("proj.weight")}
        for name, momentum in after_one_step(expected, "momentum_buffer").items():
            assert_close_in_norm(momenta[name], momentum, 1e-4)
            step = 2.5e-4 * 0.2 * max(momentum.shape) ** 0.5 * orthogonalised(momentum)
            change = first[name] * (1 - 2.5e-4 * 0.2) - weights[name]
            assert_close_in_norm(change, step, 0.25)  # in bf16, one process too is up to 17% off
        assert_same_gradients(run, expected)
        # AdamW too follows the warm-up, whose first step has a quarter of the rate.
        moved = (weights["model.norm.weight"] - first["model.norm.weight"]).abs()
        assert 0.7 < moved.median() / 2.5e-4 < 1.3


def test_no_weight_decay_on_norms(base, warm_model, tmp_path):
    runs = forked_runs("No weight decay on norms", base, tmp_path, "one:", SHARDS)
    decayed, undecayed = (
        after_one_step(run_training(*base, *JOB, f"optim.weight_decay={rate}", out), "weight")
        for rate, out in [(0.2, f"out={tmp_path / 'decayed'}"), (0, f"out={tmp_path / 'free'}")]
    )
    for name, weight in after_one_step(runs["one"], "weight").items():
        assert not torch.equal(decayed[name], undecayed[name])
        assert torch.equal(weight, (undecayed if "norm" in name else decayed)[name])
    for run in runs.values():
        assert_same_gradients(run, runs["one"])


def test_prompts_that_follow_results(base, tmp_path):
    lag, apart = "rollout.lag=1", "parallel.sampler_ranks=1"
    layouts = f"one:,lag:{lag}", f"two:,apart:{apart},lag-apart:{lag} {apart}"
    settings = cli.load_config(base).data
    for name, run in forked_runs("Prompts that follow results", base, tmp_path, *layouts).items():
        accuracies, levels = [step["reward/accuracy"] for step in metrics_of(run)[1:]], set()
        assert read_marker(run / "checkpoints/step-4")["state"] == {"solved": accuracies[-1]}
        for line in read_jsonl(run / "samples.jsonl"):
            step, index = line["step"], line["group"]
            known = [0, *accuracies][max(0, step - 1 - ("lag" in name))]
            levels.add(level := min(3, int(8 * known)))
            rows = [data.training_puzzle(settings, 0, 4 * step + n, index) for n in range(4)]
            assert line["row"] == sorted(rows, key=lambda row: row["target"])[level]
        assert len(levels) > 1


def test_an_advantage_from_each_tokens_entropy(base, tmp_path):
    title = "An advantage from each token's entropy"
    runs = forked_runs(title, base, tmp_path, "one:", "two:,zero3:parallel.shard=full")
    plain = run_training(*base, *JOB, "steps=4", f"out={tmp_path / 'plain'}")
    # The first step has the same replies, and a ratio of 1: its loss is minus the mean advantage.
    assert metrics_of(runs["one"])[1]["loss"] < metrics_of(plain)[1]["loss"] - 0.01
    assert not torch.equal(weights_of(runs["one"] / "final"), weights_of(plain / "final"))
    for run in runs.values():
        assert_same_gradients(run, runs["one"])
