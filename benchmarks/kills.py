"""kill -9 a run at random moments, and compare how it ends with a run that was left alone.

    python benchmarks/kills.py [--kills 30] [key=value ...]

Every other kill waits for a save to be under way. The rest fall anywhere, from the warm-up on.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from harness.checkpoint import MARKER
from harness.records import read_lines

JOB = ["tiny", "algo/ppo", "steps=150", "rollout.prompts=8", "tiny.warmup_steps=50"]
JOB += ["save.every=3", "eval.every=4", "eval.size=20"]


def contents(run: Path) -> dict[str, object]:
    files = [run / "samples.jsonl", run / "final/model.safetensors", *run.glob("eval/*")]
    found: dict[str, object] = {str(path.relative_to(run)): path.read_bytes() for path in files}
    lines = read_lines(run / "metrics.jsonl")
    found["metrics"] = [{k: v for k, v in line.items() if "time/" not in k} for line in lines]
    return found


def unfinished_saves(run: Path) -> set[Path]:
    return {folder for folder in run.glob("checkpoints/*") if not (folder / MARKER).exists()}


def wait(process: subprocess.Popen[bytes], condition: Callable[[], object]) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"the run ended by itself, with exit code {process.returncode}: raise steps")
        time.sleep(0.001)


def kill_once(command: list[str], run: Path, during_save: bool, rng: random.Random) -> bool:
    """Whether a half-written checkpoint was left."""
    config, began = run / "config.yaml", time.time()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait(process, lambda: config.exists() and config.stat().st_mtime > began)
        time.sleep(rng.uniform(0, 0.5))
        stale = unfinished_saves(run)
        if during_save:
            wait(process, lambda: unfinished_saves(run) - stale)
        process.kill()
    return bool(unfinished_saves(run) - stale)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--kills", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        whole, killed, rng = Path(folder, "whole"), Path(folder, "killed"), random.Random(0)
        job = [sys.executable, str(ROOT / "train.py"), *JOB, *args.settings]
        command = [*job, f"out={killed}"]
        torn = sum(kill_once(command, killed, n % 2 == 1, rng) for n in range(args.kills))
        reached = read_lines(killed / "metrics.jsonl")[-1]["step"]
        for finishing in (command, [*job, f"out={whole}"]):
            subprocess.run(finishing, stdout=subprocess.DEVNULL, check=True)
        print(f"{args.kills} kills in the first {reached} steps, {torn} of them in a save")
        if contents(killed) != contents(whole):
            sys.exit("The runs differ")
        print("Weights, metrics, samples and evaluations are identical")


if __name__ == "__main__":
    main()
