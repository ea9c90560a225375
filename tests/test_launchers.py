import os
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, command, metrics_of, python, read_jsonl

import cli

pytestmark = pytest.mark.slow

SMALL = ["steps=1", "rollout.prompts=4", "rollout.max_tokens=8", "model.device=cpu"]
POWERSHELL = shutil.which("powershell") or shutil.which("pwsh")
SHELLS = {
    "sh": (["bash"], ["--name", "my run", "--gpus", "2"]),
    "ps1": (
        [POWERSHELL, "-NoProfile", "-ExecutionPolicy", "Bypass", "-File"],
        ["-Name", "my run", "-Gpus", "2"],
    ),
}


@pytest.fixture(params=SHELLS)
def script(request, tmp_path):
    """The command that starts it, in a copy of the project whose path has a space."""
    shell, options = SHELLS[request.param]
    if shell[0] is None or (request.param == "sh" and sys.platform == "win32"):
        pytest.skip("this shell is not here")
    home = tmp_path / "my code"
    for folder in ("configs", "scripts"):
        shutil.copytree(ROOT / folder, home / folder)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, home)
    return [*shell, home / f"scripts/train_tiny_zero.{request.param}", *options]


def test_a_script_trains_on_two_ranks_and_returns_the_exit_code(script, warm_model, tmp_path):
    (data := tmp_path / "my data").mkdir()
    for name, first in [("train", 1), ("test", 2)]:
        rows = [{"nums": [first, 3, n], "target": first + 3 + n} for n in range(4, 8)]
        pq.write_table(pa.Table.from_pylist(rows), data / f"{name}.parquet")
    variables = {"BASE_MODEL": str(warm_model), "DATA_DIR": str(data), "PYTHON": sys.executable}
    variables |= {"N_GPUS": "5", "ROLLOUT_TP_SIZE": "2", "PYTHONPATH": ""}
    result = command(
        *script, *SMALL, "data.prompt={numbers} to {target}", cwd=tmp_path, **variables
    )
    assert result.returncode == 0, result.stderr
    assert "ranks      2" in result.stdout
    run = tmp_path / "runs/my run"
    assert metrics_of(run)[-1]["critic/grad_norm"] >= 0
    assert read_jsonl(run / "eval/step-1.jsonl")[0]["prompt"] == "2, 3, 4 to 9"
    assert cli.load_config([str(run / "config.yaml")]).rollout.tensor_parallel_size == 2

    result = command(*script, "stpes=1", cwd=tmp_path, **variables)
    assert (result.returncode, result.stderr.count("Did you mean steps?")) == (1, 1)


def test_the_wheel_runs_beside_a_users_own_modules(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "configs", source / "configs")
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(path, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    result = python("-m", "pip", "install", *offline, "--target", site, source)
    assert result.returncode == 0, result.stderr
    assert {name.partition("-")[0] for name in os.listdir(site)} <= {"flatzero", "bin", "Scripts"}
    for name in ("model", "config", "data"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong one')", "utf-8")
    job = [
        "algo/ppo",
        "steps=1",
        "tiny.warmup_steps=1",
        "eval.size=2",
        "model.device=cpu",
        "out=run",
    ]
    result = python("-m", "flatzero.launch", *job, cwd=tmp_path, PYTHONPATH=str(site))
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "run/final/model.safetensors").exists()
