"""Random combinations of settings. Each must train and resume, or be refused before its first step.

    python benchmarks/combinations.py --ranks 2 --count 40 --seed 0

They run on a tiny model, on the CPU, under one launch. A refusal is shown with its cause.
"""

import argparse
import contextlib
import io
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import distributed
import train
from config import UserError
from harness import tiny
from support import cli

CASES = ROOT / "tests/cases"
GRADER = f"{CASES}/noise.py:grade"
BASE = "tiny model.device=cpu tiny.width=32 tiny.heads=4 tiny.warmup_steps=100 data.max_number=9 "
BASE += "data.max_target=27 rollout.prompts=4 rollout.samples=4 rollout.max_tokens=16 eval.size=3"
# Each line is drawn from with its chance.
CHOICES = [
    (0.8, [name for name in cli.recipes() if name.startswith("algo/")]),
    (0.3, ["teacher.path={model}"]),
    (0.6, [f"reward.function={GRADER}", f"reward.terms=[task,{GRADER}] reward.weights=[1,0.5]"]),
    (0.2, [f"rollout.env={CASES}/turns.py:Echo", f"rollout.env={CASES}/trl_envs.py:Dice"]),
    (0.15, ["rollout.tools=[calculator]"]),
    (0.5, [f"rollout.lag={k} rollout.partial={on}" for k in (1, 2) for on in ("true", "false")]),
    (0.4, ["rollout.static=on", "rollout.backend=hf", "rollout.max_batch=2"]),
    (0.3, ["lora.rank=2", "lora.rank=2 lora.targets=[q_proj,down_proj]"]),
    (0.3, ["model.dtype=bf16"]),
    (0.3, ["model.recompute=true"]),
    (0.3, ["optim.micro_batch_tokens=40"]),
    (0.3, ["algo.drop_tied=true", "algo.dynamic_sampling=true algo.max_rounds=2"]),
    (0.3, ["algo.mask_cut_off=true", "algo.whiten=true", "algo.average=group", "algo.epochs=2"]),
    (0.2, ["algo.kl_coef=0.1", "algo.kl_coef=0.1 algo.kl_in=reward", "algo.importance_cap=2"]),
    (0.3, ["eval.samples=2", "eval.samples=2 eval.top_k=3", "save.best=true"]),
    (0.1, ["data.system=Make", "rollout.prompts=1"]),
    (0.6, ["parallel.shard=optimizer", *3 * ["parallel.shard=full"]]),
    (0.2, [f"parallel.shard=full parallel.{key}" for key in ("offload=true", "reshard=false")]),
    (0.1, ["parallel.shard=full parallel.defer_reduce=true", "parallel.reduce_dtype=bf16"]),
]
LAYOUTS = {  # by the number of ranks
    1: [""],
    2: ["", "parallel.tensor=2", "parallel.tensor=2", "parallel.sampler_ranks=1"],
    3: ["", "parallel.tensor=2 parallel.sampler_ranks=1", "parallel.sampler_ranks=2"],
    4: ["parallel.tensor=2", "parallel.tensor=4", "parallel.tensor=2 parallel.sampler_ranks=2"],
}


def outcome(words: list[str], out: Path) -> str:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            for steps in (2, 3):
                metrics = train.train([*words, f"steps={steps}", f"out={out}"]).metrics
    except UserError as error:
        has_begun = (out / "metrics.jsonl").exists()
        return f"FAILED after its start: {error}" if has_begun else f"refused: {error}"
    gap = max(record.get("logprob_gap", 0) for record in metrics)
    if gap > (0.05 if "model.dtype=bf16" in words else 1e-4):
        return f"FAILED: logprob_gap is {gap}"
    if any(record.get("skipped_updates") for record in metrics):
        return "FAILED: an update was not finite"
    return "trained"


def main(folder: Path, count: int, seed: int) -> None:
    rng, totals = random.Random(seed), Counter[str]()
    for number in range(count):
        drawn = [rng.choice(own) for chance, own in CHOICES if rng.random() < chance]
        drawn.append(rng.choice(LAYOUTS[distributed.launched_ranks()]))
        words = [word.format(model=folder / "model") for word in " ".join(drawn).split()]
        found = outcome([*BASE.split(), f"model.path={folder}/model", *words], folder / str(number))
        totals[found.partition(":")[0]] += 1
        if os.environ["RANK"] == "0":
            print(f"{' '.join(words)}\n    {found}\n    so far: {dict(totals)}", flush=True)
    sys.exit(any(name.startswith("FAILED") for name in totals))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=LAYOUTS, default=1)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # given to the ranks
    args = parser.parse_args()
    if args.folder:
        with mock.patch("harness.log.Log.plot"):  # it takes longer than such a run
            main(args.folder, args.count, args.seed)
    with tempfile.TemporaryDirectory() as folder:
        tiny.create(cli.load_config(BASE.split()), Path(folder, "model"))
        command = [sys.executable, str(ROOT / "ranks.py"), str(args.ranks), *sys.argv]
        sys.exit(subprocess.run([*command, f"--folder={folder}"]).returncode)
