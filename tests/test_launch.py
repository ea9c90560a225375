import os
import re
import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import command, copy_project, metrics_of, read_jsonl

from support import cli
from support.imports import PACKAGES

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
    copy_project(home, "scripts")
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


USERS_SCRIPT = """
import sys
path = list(sys.path)
import config, model
from flatzero.config import UserError
from flatzero.reward import Score
from flatzero.train import train
assert sys.path == path and not {"reward", "support", "harness"} & set(sys.modules)
import distributed
assert config.MINE and model.MINE and distributed.MINE
job = "algo/ppo steps=1 tiny.warmup_steps=1 eval.size=2 model.device=cpu".split()
first = train(job, grader=lambda reply, row: Score(0.25, False, True))
second = train([*job, "reward.function=reward.py:grade"])
assert [run.metrics[-1]["reward/mean"] for run in (first, second)] == [0.25, 0.5]
"""
USERS_GRADER = """
import config, support
from flatzero.support import answers
from flatzero.reward import NO_ANSWER
from reward import Score
def grade(reply, row):
    return Score(config.MINE * support.MINE / 2, answers.final_answer(reply) == "", True)
"""


@pytest.mark.parametrize("how", ["wheel", "editable"])
def test_an_install_runs_beside_a_users_own_modules(how, tmp_path):
    source, home = tmp_path / "source", tmp_path / "home"
    copy_project(source, "pyproject.toml", "README.md", "LICENSE")
    # An environment of its own, which borrows this one's libraries but not its flatzero.
    venv.create(tmp_path / "env")
    own = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()), "utf-8")
    scripts = Path(sysconfig.get_path("scripts", "venv", {"base": tmp_path / "env"}))

    def succeeds(program, *args):
        result = command(scripts / program, *args, cwd=home, PYTHONPATH="")
        assert result.returncode == 0, result.stderr

    home.mkdir()
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    succeeds("python", "-m", "pip", "install", *offline, *["-e"] * (how == "editable"), source)
    assert not [p for p in os.listdir(own) if not re.search("flatzero|borrowed|__pycache__", p)]
    assert how == "editable" or [path.name for path in own.glob("*.pth")] == ["borrowed.pth"]
    for name in ("config", "model", "data", "distributed", "tasks", *PACKAGES):
        (home / f"{name}.py").write_text("MINE = 1", "utf-8")
    (home / "reward.py").write_text(USERS_GRADER, "utf-8")
    succeeds("python", "-c", USERS_SCRIPT)
    job = ["steps=1", "tiny.warmup_steps=1", "eval.size=2", "reward.function=reward.py:grade"]
    succeeds("flatzero", *job, "out=one")
    succeeds("flatzero", "report", "one")
    two = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "flatzero.launch"]
    ranks = ["-m", "torch.distributed.run", *two] if sys.platform != "win32" else two[-2:]
    succeeds("python", *ranks, *job, "model.device=cpu", "out=two")
    assert [metrics_of(home / run)[-1]["reward/mean"] for run in ("one", "two")] == [0.5, 0.5]
