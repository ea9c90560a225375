"""Random combinations of settings. Each must train and resume, or be refused before its first step.

    python benchmarks/combinations.py --ranks 2 --count 40 --seed 0

They run on a tiny model, on the CPU, under one launch. A refusal is shown with its cause.
"""

import argparse
import contextlib
import io
import itertools
import json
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

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import distributed
import train
from config import UserError
from harness import tiny
from support import cli

CASES = ROOT / "tests/cases"
GRADER = f"{CASES}/noise.py:grade"
FILES = "data.train=[{folder}/low.jsonl,{folder}/high.jsonl]"
GYM = "data.train=reasoning_gym:chain_sum:max_terms=2:max_digits=2:size=40 data.prompt=null"
JUDGED = "reward.model={folder}/judge reward.weights=[1,0.5]"
TWO_TERMS = f"reward.terms=[task,{GRADER}] reward.weights=[1,0.5]"
MIXTURES = ["data.weights=[3,1]", "data.weights=[1,2] data.curriculum=true"]
MIXTURES += [f"reward.function=null {TWO_TERMS} reward.sources=[grade=high]"]
MIXTURES += ["data.eval={folder}/low.jsonl data.train_on_eval=true eval.per_source=false"]
BASE = "tiny model.device=cpu tiny.width=32 tiny.heads=4 tiny.layers=3 tiny.warmup_steps=100 "
BASE += "data.max_number=9 data.max_target=27 rollout.prompts=4 rollout.samples=4 "
BASE += "rollout.max_tokens=16 eval.size=3"
# Each line is drawn from with its chance.
CHOICES = [
    (0.8, [name for name in cli.recipes() if name.startswith("algo/")]),
    (0.3, ["teacher.path={folder}/model"]),
    (0.6, [f"reward.function={GRADER}", TWO_TERMS, f"{JUDGED} reward.terms=[task,model]"]),
    (0.4, [GYM, f"{GYM} data.curriculum=true", *(f"{FILES} {own}" for own in MIXTURES)]),
    (0.2, [f"rollout.env={CASES}/turns.py:Echo", f"rollout.env={CASES}/trl_envs.py:Dice"]),
    (0.15, ["rollout.tools=[calculator]"]),
    (0.5, [f"rollout.lag={k} rollout.partial={on}" for k in (1, 2) for on in ("true", "false")]),
    (0.4, ["rollout.static=on", "rollout.backend=hf", "rollout.max_batch=2"]),
    (0.3, ["lora.rank=2", "lora.rank=2 lora.targets=[q_proj,down_proj]"]),
    (0.05, ["lora.rank=2 lora.peft_targets=true"]),
    (0.07, ["model.compile=on"]),  # seldom, since it takes a minute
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
TENSOR, STAGES, SAMPLERS = (f"parallel.{key}" for key in ("tensor", "pipeline", "sampler_ranks"))
LAYOUTS = {  # by the number of ranks
    1: [""],
    2: ["", f"{TENSOR}=2", f"{STAGES}=2", f"{STAGES}=2", f"{SAMPLERS}=1"],
    3: [f"{STAGES}=3", f"{STAGES}=2 {SAMPLERS}=1", f"{TENSOR}=2 {SAMPLERS}=1", f"{SAMPLERS}=2", ""],
    4: [f"{STAGES}=2", f"{STAGES}=2 {TENSOR}=2", f"{TENSOR}=2", f"{TENSOR}=4"],
}
LAYOUTS[4] += [f"{TENSOR}=2 {SAMPLERS}=2", f"{STAGES}=3 {SAMPLERS}=1"]


def make_inputs(folder: Path) -> None:
    tiny.create(cli.load_config(BASE.split()), folder / "model")
    judge = AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1)
    judge.save_pretrained(folder / "judge")
    AutoTokenizer.from_pretrained(folder / "model").save_pretrained(folder / "judge")
    for name, numbers in ("low", range(1, 6)), ("high", range(5, 10)):
        puzzles = itertools.combinations_with_replacement(numbers, 3)
        lines = [json.dumps({"numbers": own, "target": sum(own)}) for own in puzzles]
        (folder / f"{name}.jsonl").write_text("\n".join(lines), "utf-8")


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
        words = [word.format(folder=folder) for word in " ".join(drawn).split()]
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
        make_inputs(Path(folder))
        command = [sys.executable, str(ROOT / "ranks.py"), str(args.ranks), *sys.argv]
        sys.exit(subprocess.run([*command, f"--folder={folder}"]).returncode)
