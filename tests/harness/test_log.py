import json

import pytest
from helpers import metrics_of, run_training
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_shows_each_step_once_after_a_resume(job):
    run = run_training(*job, "log.tensorboard=true", "save.every=2")
    (run / "checkpoints/step-3/rank-0.safetensors").unlink()  # so that step 3 is done again
    run_training(*job, "log.tensorboard=true", "steps=4")
    points = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("entropy")
    assert [point.step for point in points] == [1, 2, 3, 4]
    assert [p.value for p in points] == pytest.approx([m["entropy"] for m in metrics_of(run)[1:]])


def test_wandb_gets_the_metrics_and_one_id(job, tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_training(*job, "log.wandb=test", "steps=2")
    run = run_training(*job, "log.wandb=test")
    logs = list(run.glob("wandb/offline-run-*/run-*.wandb"))
    assert {path.name for path in logs} == {f"run-{(run / 'wandb/id').read_text('utf-8')}.wandb"}
    written = b"".join(path.read_bytes() for path in logs)
    assert b"entropy" in written
    assert json.dumps(metrics_of(run)[-1]["entropy"]).encode() in written
