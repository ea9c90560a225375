"""Started by test_distributed.py: short runs in every shard mode, under one launch."""

import shutil
import sys
from pathlib import Path

from helpers import CPU, run_training, steady_adam
from rank_worker import VARIANTS
from torch import nn

import distributed
from harness import loading

FULL = "parallel.shard=full"
SMALL_PASSES = "optim.micro_batch_tokens=50"  # so that the ranks make unequal numbers of them
MODES = {
    "zero1": ["parallel.shard=optimizer", "parallel.bucket_mb=0.01"],
    "zero2": [FULL, "parallel.reshard=false", "parallel.defer_reduce=true"],
    "zero3": [FULL],
    "offload": [FULL, "parallel.offload=true", "model.recompute=true"],
}
OBJECTIVES = {name: [*VARIANTS[name], SMALL_PASSES] for name in ("plain", "ppo", "idle-ppo")}
OBJECTIVES["lora"] = [*OBJECTIVES["ppo"], "lora.rank=2"]
LAYOUTS = {"none": [], "zero1": MODES["zero1"], "zero3": [FULL]}
LAYOUTS |= {"2+1": [FULL, "parallel.sampler_ranks=1"], "1+2": ["parallel.sampler_ranks=2"]}
LAYOUTS["tensor"] = ["parallel.tensor=2", "parallel.sampler_ranks=1"]


def one_step(job, folder, *args):
    run_training(*job, *args, "steps=1", "eval.every=0", f"out={folder}")


def load_with_a_rarely_used_weight(*args, load=loading.load_policy):
    """Like an expert's: it gets no gradient from a pass over few tokens."""
    policy = load(*args)
    layer = policy.layers()[0].mlp
    layer.rare = nn.Parameter(layer.up_proj.weight.new_zeros(1))
    layer.register_forward_hook(lambda m, _, y: y + m.rare * y if y.shape[1] > 2 else y)
    return policy


def all_modes(folder, job):
    for mode, settings in MODES.items():
        for name, args in OBJECTIVES.items():
            one_step(job, folder / f"{mode}-{name}", *args, *settings)
    one_step(job, folder / "bf16", *OBJECTIVES["plain"], "parallel.reduce_dtype=bf16")
    one_step(job, folder / "bf16-full", *OBJECTIVES["ppo"], FULL, "model.dtype=bf16")
    for mode in ("zero1", "zero3"):
        args = [*job, *OBJECTIVES["ppo"], *MODES[mode]]
        run_training(*args, f"out={folder}/{mode}-whole")
        for name, steps in [("paused", 2), ("resumed", 2), ("resumed", 3)]:
            run_training(*args, f"steps={steps}", "eval.every=1", f"out={folder}/{mode}-{name}")
    run_training(*job, *OBJECTIVES["lora"], FULL, f"out={folder}/lora-whole")

    if distributed.world_size() == 3:  # what two ranks have saved, in the other mode
        for saved, mode in [("zero1", "zero3"), ("zero3", "zero1")]:
            moved = folder / f"{saved}-moved"
            distributed.main_only(shutil.copytree)(folder.parent / f"2/{saved}-paused", moved)
            run_training(*job, *OBJECTIVES["ppo"], *MODES[mode], "eval.every=1", f"out={moved}")

    loading.load_policy = load_with_a_rarely_used_weight
    one_step(job, folder / "rare", *OBJECTIVES["idle-ppo"], FULL)


def main(part, folder, *job):
    if part == "layouts":  # each run makes its own groups
        for name, settings in LAYOUTS.items():
            run_training(*job, *settings, f"out={folder}/{name}")
        return
    with distributed.process_group(CPU, False, 0):
        if part == "modes":
            all_modes(Path(folder), job)
        else:
            first, pair = distributed.rank() // 2 * 2, distributed.neighbours(2)
            assert distributed.gather([distributed.rank()], pair) == [first, first + 1]
            one_step(job, f"{folder}/none", *OBJECTIVES["ppo"])
            one_step(job, f"{folder}/hybrid", *OBJECTIVES["ppo"], FULL, "parallel.within_node=true")


if __name__ == "__main__":
    with steady_adam():
        main(*sys.argv[1:])
