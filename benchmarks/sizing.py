"""The memory estimate: the sizing table that it gives, and how it compares with measured peaks.

    python benchmarks/sizing.py table                # computed, so it needs no GPU and no model
    python benchmarks/sizing.py loading algo/ppo     # a rank's peak while the networks load
    python benchmarks/sizing.py step parallel.shard=full parallel.tensor=2

The last two run on the CPU, on a random model of SmolLM2-360M's size with heads that divide by 4.
A peak is the highest resident size of any of the 4 trainers, less what it had before loading.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import distributed
import train
from config import Config
from harness import loading, memory, tiny
from rollout import CACHE_SHARE
from support import cli
from support.console import say

SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers"]
SIZES += ["num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"]
QWEN = {  # Qwen2.5's, from its configs
    "0.5B": (896, 4864, 24, 14, 2, 151_936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151_936, True),
    "3B": (2048, 11008, 36, 16, 2, 151_936, True),
    "7B": (3584, 18944, 28, 28, 4, 152_064, False),
    "14B": (5120, 13824, 48, 40, 8, 152_064, False),
    "32B": (5120, 27648, 64, 40, 8, 152_064, False),
}
MEASURED = (960, 2560, 32, 12, 4, 49_152, True)
# Ways to need less memory, by their letters in the table. A layout takes one entry of each dict.
# The later dicts cost less time, so they are tried first.
WAYS = [
    {"": ""} | {f"T{n}": f"parallel.tensor={n}" for n in (2, 4, 8)},
    {"": ""}
    | {f"V{n}": f"rollout.backend=vllm rollout.tensor_parallel_size={n}" for n in (2, 4, 8)},
    {"": "", "O": "parallel.shard=optimizer", "F": "parallel.shard=full"},
    {"": "", "R": "model.recompute=true"},
    {"": "", "M": "optim.micro_batch_tokens=1024"},
]
NODE = 8  # cards
TRAINERS = 4
JOB = ["tiny", "model.device=cpu", "steps=2", "rollout.prompts=4", "rollout.samples=4"]
JOB += ["rollout.max_tokens=48", "algo.entropy_coef=0.01", "eval.every=0", "save.every=0"]


def smallest_layout(path: str, card: float, given: list[str]) -> str:
    """The fewest cards, and on those the cheapest settings. Past one node, also in stages."""
    base = ["countdown", "algo/grpo", f"model.path={path}", "rollout.max_batch=32", *given]
    source, cpu = loading.Source(path), torch.device("cpu")
    job = memory.describe(cli.load_config(base), source, 150, cpu, torch.bfloat16)
    job = job._replace(device=torch.device("cuda"), room=memory.USABLE * card)
    ways = [dict(way) for way in itertools.product(*(own.items() for own in WAYS))]
    configs = {}
    for way in ways:
        with suppress(cli.UserError):
            configs[" ".join(filter(None, way))] = cli.load_config(
                base + " ".join(way.values()).split()
            )

    def fewest(in_stages: bool) -> str:
        for cards in (1, 2, 4, 8, 16, 32, 64):
            stages = max(1, cards // NODE) if in_stages else 1
            for name, config in configs.items():
                config.parallel.pipeline = stages
                if fits(config, job._replace(ranks=cards)):
                    letters = f"P{stages} {name}".strip() if stages > 1 else name
                    return f"{cards}: {letters}" if letters else str(cards)
        return "over 64"

    plain, staged = fewest(in_stages=False), fewest(in_stages=True)
    return plain if staged == plain else f"{plain}; or {staged}"


def fits(config: Config, job: memory.Job) -> bool:
    """With the cache of a whole batch, which a run would shrink if it had to."""
    expected, tensor = memory.forecast(config, job), config.parallel.tensor
    sampling = expected.parts.get("sampler's weights", 0) + expected.parts["cache"] / CACHE_SHARE
    sampling += expected.parts.get("graphs", 0)
    if config.rollout.backend == "vllm":
        if config.lora.rank:  # which it refuses in bf16
            return False
        sampling = sampling / CACHE_SHARE
    divides = job.ranks % config.rollout.ranks_per_engine == job.ranks % tensor == 0
    return divides and max(expected.peak, expected.held + sampling) <= job.room


def table() -> None:
    print("| Qwen2.5 | 24 GB | 24 GB, LoRA | 80 GB | 80 GB, LoRA |\n|---|---|---|---|---|")
    for name, sizes in QWEN.items():
        with tempfile.TemporaryDirectory() as path:
            AutoConfig.for_model("qwen2", **dict(zip(SIZES, sizes, strict=True))).save_pretrained(
                path
            )
            ways = [(card, given) for card in (24e9, 80e9) for given in ([], ["lora.rank=32"])]
            print(f"| {name} | {' | '.join(smallest_layout(path, *way) for way in ways)} |")


def measure(part: str, settings: list[str]) -> None:
    """On each rank. `whole` is `loading` with every network read whole, and then sharded."""
    seen: dict[str, float] = {}

    def before_loading(config: Config, job: memory.Job) -> None:
        seen.update(bare=memory.process_bytes(), estimate=memory.forecast(config, job).peak)

    def report(*_: object, **__: object) -> None:
        peak = max(distributed.gather([memory.process_bytes() - seen["bare"]]))
        estimate = f", estimate {seen['estimate'] / 1e9:.2f} GB" if part == "step" else ""
        say(f"RESULT {part}: peak {peak / 1e9:.2f} GB{estimate}")
        if part != "step":
            sys.exit()

    load = loading.load_weights
    with (
        mock.patch("harness.memory.report", before_loading),
        mock.patch(
            "harness.checkpoint.save_final" if part == "step" else "update.make_learner", report
        ),
        mock.patch(
            "harness.loading.load_weights", (lambda *a: load(*a[:3])) if part == "whole" else load
        ),
    ):
        train.train(settings)


def launch(part: str, settings: list[str]) -> None:
    if sys.platform == "linux":  # with more ranks than cores, Gloo is several times faster so
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    config = cli.load_config([*JOB, *settings])
    with tempfile.TemporaryDirectory() as folder:
        shape = AutoConfig.for_model("llama", **dict(zip(SIZES, MEASURED, strict=True)))
        AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
        tiny.tokenizer_for(config).save_pretrained(folder)
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += [f"--nproc-per-node={TRAINERS + config.parallel.sampler_ranks}", __file__]
        job = [*JOB, f"model.path={folder}", "parallel.shard=full", *settings]
        for own in ["whole", "loading"] if part == "loading" else [part]:
            subprocess.run([*command, own, *job, f"out={folder}/{own}"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["table", "loading", "whole", "step"])
    parser.add_argument("settings", nargs="*")
    args = parser.parse_args()
    if args.part == "table":
        table()
    else:
        (measure if "RANK" in os.environ else launch)(args.part, args.settings)
