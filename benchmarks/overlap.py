"""Do sampler ranks and trainers really work at once? One job on two ranks, laid out in three ways.

    python benchmarks/overlap.py [--steps 100 --repeats 3 --wait 0] [CONFIG ...] [key=value ...]

The layouts take turns. A step's time is read off the clock from outside, as the run's log grows, so
it counts logging too. The first steps are left out. Keep the machine otherwise idle.
With --wait, the grader waits so many milliseconds a reply, as for a judge on another machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import reward
from harness.records import read_lines

LAYOUTS = {
    "1 + 1, lag 0": ["parallel.sampler_ranks=1"],
    "1 + 1, lag 1": ["parallel.sampler_ranks=1", "rollout.lag=1"],
    "Both ranks do both, lag 0": [],
}
PHASES = ["sample", "grade", "update", "trainer_wait", "sampler_wait", "send_weights"]
LEFT_OUT = 2


def waiting_grader(completions: list[str], nums: Any, target: Any, **_: Any) -> list[float]:
    time.sleep(len(completions) * float(os.environ["GRADER_WAIT"]) / 1000)
    rows = ({"nums": own, "target": goal} for own, goal in zip(nums, target, strict=True))
    pairs = zip(completions, rows, strict=True)
    return [reward.grade_countdown(text, row, 0.0).reward for text, row in pairs]


def measure(job: list[str], steps: int) -> dict[str, float]:
    """Mean seconds of a step, and of its phases."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with tempfile.TemporaryDirectory() as folder:
        log, seen = Path(folder, "metrics.jsonl"), []
        job = [*job, f"steps={LEFT_OUT + steps}", "eval.every=0", "save.every=0", f"out={folder}"]
        with subprocess.Popen([*launch, ROOT / "train.py", *job], stdout=sys.stderr) as process:
            for count in LEFT_OUT, LEFT_OUT + steps:
                while not log.exists() or log.read_bytes().count(b"\n") < count:
                    if process.poll() is not None:
                        sys.exit("The run failed: its error is above")
                    time.sleep(0.05)
                seen.append(time.monotonic())
        lines = read_lines(log)[LEFT_OUT:]
    phases = {key: statistics.mean(x.get(f"time/{key}", 0) for x in lines) for key in PHASES}
    return {"step": (seen[1] - seen[0]) / steps, **phases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", nargs="*", help="recipes and key=value, as for train.py")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--wait", type=float, default=0)
    args = parser.parse_args()
    if args.wait:
        os.environ["GRADER_WAIT"] = str(args.wait)
        args.config += [f"reward.function={__file__}:waiting_grader", "reward.completions=text"]
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in LAYOUTS}
    for name in list(LAYOUTS) * args.repeats:
        runs[name].append(measure([*args.config, *LAYOUTS[name]], args.steps))
    print(f"| Seconds, median | step | {' | '.join(PHASES)} | Speed in each turn |")
    print("|---" * (len(PHASES) + 3) + "|")
    for name, results in runs.items():
        medians = [f"{statistics.median(own[key] for own in results):.3f}" for key in results[0]]
        pairs = zip(runs["1 + 1, lag 0"], results, strict=True)
        speeds = ", ".join(f"{first['step'] / own['step']:.2f}" for first, own in pairs)
        print(f"| {name} | {' | '.join(medians)} | {speeds} |")


if __name__ == "__main__":
    main()
