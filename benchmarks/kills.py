"""kill -9 a run at random moments, and compare how it ends with a run that was left alone.

    python benchmarks/kills.py [--kills 30] [--ranks 2] [key=value ...]

Every other kill waits for a save to be under way. The rest fall anywhere, from the warm-up on.
With several ranks, on Linux, each is killed in turn, and the job has to end by itself.
"""

import argparse
import os
import random
import signal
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


def process_of(rank: int, launcher: int) -> int:
    children = Path(f"/proc/{launcher}/task/{launcher}/children").read_bytes().split()
    variables = {int(pid): Path(f"/proc/{int(pid)}/environ").read_bytes() for pid in children}
    return next(pid for pid in variables if b"RANK=%d" % rank in variables[pid].split(b"\0"))


def kill_once(
    command: list[str], run: Path, during_save: bool, rng: random.Random, rank: int | None = None
) -> tuple[bool, float]:
    """Whether a half-written checkpoint was left, and the seconds that the job took to end."""
    config, began = run / "config.yaml", time.time()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait(process, lambda: config.exists() and config.stat().st_mtime > began)
        victim = process.pid if rank is None else process_of(rank, process.pid)
        time.sleep(rng.uniform(0, 0.5))
        stale = unfinished_saves(run)
        if during_save:
            wait(process, lambda: unfinished_saves(run) - stale)
        os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has only the second
        killed = time.monotonic()
    return bool(unfinished_saves(run) - stale), time.monotonic() - killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        whole, killed, rng = Path(folder, "whole"), Path(folder, "killed"), random.Random(0)
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={args.ranks}"]
        job = [
            sys.executable,
            *launcher * (args.ranks > 1),
            str(ROOT / "train.py"),
            *JOB,
            *args.settings,
        ]
        command = [*job, f"out={killed}"]
        ranks = [n // 2 % args.ranks if args.ranks > 1 else None for n in range(args.kills)]
        kills = [kill_once(command, killed, n % 2 == 1, rng, rank) for n, rank in enumerate(ranks)]
        torn, slowest = sum(is_torn for is_torn, _ in kills), max(seconds for _, seconds in kills)
        reached = read_lines(killed / "metrics.jsonl")[-1]["step"]
        for finishing in (command, [*job, f"out={whole}"]):
            subprocess.run(finishing, stdout=subprocess.DEVNULL, check=True)
        print(f"{args.kills} kills in the first {reached} steps, {torn} of them in a save")
        print(f"The job ended within {slowest:.1f} s of each")
        if contents(killed) != contents(whole):
            sys.exit("The runs differ")
        print("Weights, metrics, samples and evaluations are identical")


if __name__ == "__main__":
    main()
