"""Run folders as releases wrote them.

Each was stopped after step 2. NAME.resumed.jsonl has the metrics with which its release went on.
"""

import shutil

import pytest
from helpers import ROOT, metrics_of, read_jsonl, run_training, torchrun

STORED = ROOT / "tests/released/format-1"
BY_B975E4D = ["grpo", "ppo", "lora", "two-ranks"]
BY_20ED00D = ["lag", "turns", "teacher"]  # the first two have batches in flight


@pytest.mark.parametrize("name", BY_B975E4D + BY_20ED00D)
def test_a_released_run_resumes_to_the_released_metrics(name, tmp_path, monkeypatch):
    lines = read_jsonl(STORED / f"{name}.resumed.jsonl")
    run = shutil.copytree(STORED / name, tmp_path / "run")
    job = [str(run / "config.yaml"), f"out={run}", f"steps={lines[-1]['step']}"]
    if name == "teacher":  # which has moved with the project
        monkeypatch.chdir(STORED)
        job.append("teacher.path=grpo/final")
    if name == "two-ranks":
        result = torchrun(2, "train.py", *job)
        assert result.returncode == 0, result.stderr
    else:
        run_training(*job)
    expected = [{k: v for k, v in line.items() if not k.startswith("time/")} for line in lines]
    assert metrics_of(run) == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in expected]
