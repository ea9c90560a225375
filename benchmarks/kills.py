"""Break a run again and again, and compare how it ends with a run that was left alone. For Linux.

    python benchmarks/kills.py [--faults 200] [--layouts one sharded sampler] [key=value ...]

One process gets half of the faults. After each, the job must end by itself, without success and
with no process left. Unless a process was killed or crashed, it must have saved every logged step.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from harness.records import MARKER, complete_steps, read_lines

JOB = ["tiny", "algo/ppo", "rollout.prompts=4", "tiny.warmup_steps=50", "save.every=7"]
JOB += ["eval.every=4", "eval.size=8", f"reward.function={ROOT / 'benchmarks/faulty.py'}:grade"]
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
LAYOUTS = {  # a share of the faults, a launcher and settings
    "one": (0.5, [], []),
    "sharded": (0.25, TWO_RANKS, ["parallel.shard=full"]),
    "sampler": (0.25, TWO_RANKS, ["parallel.sampler_ranks=1", "rollout.lag=1"]),
}
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
CANNOT_SAVE = ["kill", "kill in a save", "segfault"]
HANGS = ["hang", "regex", "deaf", "hang in a worker"]  # each is ended by a signal
FAILURES = ["raise", "nan", "none", "_exit", "segfault in a worker"]
FAULTS = [*CANNOT_SAVE, "signal", "closed pipe", "Ctrl-C under tee", *HANGS, *FAILURES]
SECONDS_TO_END = 30  # which is what torchrun allows


def contents(run: Path) -> dict[str, object]:
    files = [run / "samples.jsonl", run / "final/model.safetensors", *run.glob("eval/*")]
    found: dict[str, object] = {str(path.relative_to(run)): path.read_bytes() for path in files}
    lines = read_lines(run / "metrics.jsonl")
    effort = ("time/", "rollout/")
    found["metrics"] = [{k: v for k, v in x.items() if not k.startswith(effort)} for x in lines]
    return found


def logged(run: Path) -> int:
    return max((line["step"] for line in read_lines(run / "metrics.jsonl")), default=0)


def unfinished_saves(run: Path) -> set[Path]:
    return {folder for folder in run.glob("checkpoints/*") if not (folder / MARKER).exists()}


def processes_of(folder: Path) -> dict[int, bool]:
    """Those of the job, workers too, and whether each is a rank."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            variables = (process / "environ").read_bytes().split(b"\0")
            if f"FAULT_FOLDER={folder}".encode() in variables:
                is_training = b"train.py" in (process / "cmdline").read_bytes()
                found[int(process.name)] = is_training and b"WORLD_SIZE=2" in variables
    return found


def wait(condition: Callable[[], object], what: str, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"waited {seconds} s in vain for {what}")
        time.sleep(0.002)


class Job:
    """One start of the run in `folder`, with its output in a pipe."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self.folder, self.run, self.has_begun = folder, folder / "run", False
        variables = os.environ | {"FAULT_FOLDER": str(folder), "OMP_NUM_THREADS": "1"}
        reader, writer = os.pipe()
        self.process = subprocess.Popen(command, stdout=writer, stderr=writer, env=variables)
        os.close(writer)
        self.closing, self.closed = threading.Event(), threading.Event()
        threading.Thread(target=self.read, args=[reader], daemon=True).start()

    def read(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        with (self.folder / "screen").open("wb", buffering=0) as screen:
            while not self.closing.wait(0.01):
                with suppress(BlockingIOError):
                    screen.write(text := os.read(pipe, 2**16))
                    self.has_begun |= b"ETA" in text
        os.close(pipe)
        self.closed.set()

    def close_pipe(self) -> None:
        self.closing.set()
        self.closed.wait()

    def strike(self, fault: str, rng: random.Random) -> None:
        wait(lambda: self.has_begun, f"a step; see {self.folder / 'screen'}")
        time.sleep(rng.uniform(0, 0.4))
        if fault.startswith("kill"):
            ranks = [process for process, is_rank in processes_of(self.folder).items() if is_rank]
            victim, stale = rng.choice(ranks or [self.process.pid]), unfinished_saves(self.run)
            wait(lambda: fault == "kill" or unfinished_saves(self.run) - stale, "a save")
            os.kill(victim, signal.SIGKILL)
        elif fault in ("closed pipe", "Ctrl-C under tee"):
            self.close_pipe()
        elif fault != "signal":
            (self.folder / "struck").unlink(missing_ok=True)
            (self.folder / "armed").write_text(f"{fault.split()[0]} 1 any", "utf-8")
            wait((self.folder / "struck").exists, "the fault")
        if fault == "signal" or fault in HANGS:
            self.process.send_signal(rng.choice(SIGNALS))
        elif fault == "Ctrl-C under tee":
            self.process.send_signal(signal.SIGINT)


def suffer(command: list[str], folder: Path, fault: str, rng: random.Random) -> float:
    """The seconds from the fault until nothing of the job was left."""
    job = Job([*command, "steps=100000", f"reward.workers={1 + ('worker' in fault)}"], folder)
    try:
        job.strike(fault, rng)
        began = time.monotonic()
        wait(lambda: job.process.poll() is not None, f"the end, after {fault}", SECONDS_TO_END)
        wait(lambda: not processes_of(folder), f"its workers' end, after {fault}", 5)
    finally:
        job.process.kill()
        job.close_pipe()
    if job.process.returncode == 0:
        sys.exit(f"{fault} passed for success")
    if fault not in CANNOT_SAVE and complete_steps(job.run)[-1:] != [logged(job.run)]:
        sys.exit(f"{fault} at step {logged(job.run)} was not saved: see {folder / 'screen'}")
    return time.monotonic() - began


def try_layout(name: str, faults: int, settings: list[str], folder: Path) -> None:
    share, launcher, own = LAYOUTS[name]
    command = [sys.executable, *launcher, str(ROOT / "train.py"), *JOB, *own, *settings]
    rng, run, count = random.Random(name), folder / "run", round(share * faults)
    chosen = (FAULTS * count)[:count]
    rng.shuffle(chosen)
    seconds = [suffer([*command, f"out={run}"], folder, fault, rng) for fault in chosen]
    steps, variables = logged(run) + 3, {"FAULT_FOLDER": str(folder), "OMP_NUM_THREADS": "1"}
    for out in (run, folder / "whole"):
        words = [*command, f"steps={steps}", f"out={out}"]
        subprocess.run(words, capture_output=True, check=True, env=os.environ | variables)
    if contents(run) != contents(folder / "whole"):
        sys.exit(f"The runs in {folder} differ")
    saved = sum(fault not in CANNOT_SAVE for fault in chosen)
    print(f"{name}: {count} faults in {steps} steps: {dict(sorted(Counter(chosen).items()))}")
    print(f"  All {saved} that could save did, and each job was gone within {max(seconds):.1f} s")
    print("  Weights, metrics, samples and evaluations are identical", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    args = parser.parse_args()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the jobs would inherit nohup's
    for name in args.layouts:
        folder = Path(tempfile.mkdtemp(prefix="kills-"))  # which a failure leaves to be read
        try_layout(name, args.faults, args.settings, folder)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
