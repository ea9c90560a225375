"""Every objective on the tiny task: one table, and one plot of held-out accuracy.

    python benchmarks/objectives.py --plot docs/objectives.png

Each run has one thread, and as many run at once as there are cores.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from learning import best_fixed_signs, guessing_accuracy

import data
from harness import tiny
from harness.log import series
from harness.metrics import read_lines
from support import cli

# What each run changes beyond `tiny algo/NAME`. Chosen on training puzzles, under another seed.
SETTINGS: dict[str, list[str]] = {
    "ppo": ["optim.lr=5e-4", "algo.entropy_coef=0.02"],
    "dapo": ["optim.lr=2e-4", "algo.entropy_coef=0.02"],
    "grpo": [],
    "dr_grpo": ["optim.lr=3e-4", "algo.entropy_coef=0.005", "steps=500"],
    "rloo": [],
    "reinforce_pp": ["algo.entropy_coef=0.03"],
    "gspo": ["optim.lr=5e-4", "algo.entropy_coef=0.02"],
    "cispo": ["optim.lr=5e-4", "algo.entropy_coef=0.03"],
}


def run(name: str, seed: int, steps: int, folder: Path) -> Path:
    out = folder / f"{name}-{seed}"
    job = ["tiny", f"algo/{name}", f"seed={seed}", f"steps={steps}", "eval.every=50"]
    job += [*SETTINGS[name], f"model.path={folder / f'init-{seed}'}", f"out={out}"]
    subprocess.run(
        [sys.executable, str(ROOT / "train.py"), *job],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    print(f"finished {out}", file=sys.stderr)
    return out


def plot(runs: dict[str, list[Path]], blind: float, path: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(2, 4, sharex=True, sharey=True).flatten()
    for axes, (name, folders) in zip(panels, runs.items(), strict=False):
        for folder in folders:
            steps, accuracy = series(read_lines(folder / "metrics.jsonl"), "eval/accuracy")
            axes.plot(steps, accuracy, label=f"seed {folder.name.rpartition('-')[2]}")
        axes.axhline(blind, color="gray", linestyle="--", label="target-blind")
        axes.set(title=name, ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    panels[0].legend(loc="upper left", fontsize="small")
    figure.supxlabel("Step")
    figure.supylabel("Held-out accuracy, greedy")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, help="default: beside the runs")
    args = parser.parse_args()
    folder = Path("runs") / time.strftime("objectives-%Y%m%d-%H%M%S")

    for seed in args.seeds:  # one warm-up serves all objectives
        tiny.create(cli.load_config([f"seed={seed}"]), folder / f"init-{seed}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            name: [pool.submit(run, name, seed, args.steps, folder) for seed in args.seeds]
            for name in args.only
        }
    runs = {name: [job.result() for job in started] for name, started in jobs.items()}

    config = cli.load_config([])
    rows = data.held_out_puzzles(config.data, config.eval.size or 0)
    blind = max(guessing_accuracy(config.data, rows), best_fixed_signs(rows))
    plot(runs, blind, args.plot or folder / "objectives.png")
    print("| Objective | Settings | " + " | ".join(f"Seed {seed}" for seed in args.seeds) + " |")
    print("|---" * (2 + len(args.seeds)) + "|")
    for name, folders in runs.items():
        settings = " ".join(f"`{setting}`" for setting in SETTINGS[name])
        last = [read_lines(out / "metrics.jsonl")[-1]["eval/accuracy"] for out in folders]
        print(f"| `{name}` | {settings} | " + " | ".join(f"{x:.1%}" for x in last) + " |")
    print(f"\nThe best target-blind policy: {blind:.1%}")


if __name__ == "__main__":
    main()
