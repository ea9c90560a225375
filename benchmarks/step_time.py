"""Time and peak memory of a training step: flatzero against TRL, on the same work.

    pip install trl==1.20.0      # for this script only
    python benchmarks/step_time.py [--prompts 4 --samples 8 --tokens 64] [key=value ...]

GRPO without KL, with random rewards, so that no group is skipped, and without EOS, so that every
reply has all its tokens. Each contender runs its own training loop in a process of its own, and its
first step is not counted. With --repeats, they take turns. Keep the machine otherwise idle.
key=value changes flatzero's settings, and --against names the others, such as TRL's set-ups.
A compiled TRL compiles again in its second step, so give it --steps 3 or more. TRL's asynchronous
trainer is left out: it needs FlashAttention-3, and a vLLM server that takes weights by NCCL.

On a GPU the model is a random one of Qwen2.5-1.5B's shape, and nothing is downloaded. The job is
32 x 8 x 1024 with --stop-every 400: one id in 400 ends a reply, so lengths are uneven, as in a real
run. Where TRL is absent, the baseline is flatzero's own `hf` sampler with padded training.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, CompileConfig

import data
import tasks
import train
from config import Config
from episodes import Actor
from harness import memory, tiny
from harness.records import read_lines
from support import cli
from vllm_sampler import VllmSampler

PHASES = ("step", "sample", "grade", "update")
# About 150 tokens, of which the first third is common to all prompts, as in TinyZero's.
PROMPT = (
    "Below, a user sets an arithmetic puzzle and an assistant solves it. The assistant is careful: "
    "it first tries out combinations of the numbers, checks the value of each, and only then "
    "commits itself to one of them as its answer.\n\n"
    f"User: {tasks.TASKS['countdown'].wording}\n\nAssistant: Let me try some combinations in turn."
)
SHAPE = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SHAPE += ["num_key_value_heads", "vocab_size"]
RANDOM_MODELS = {  # those with a size have Qwen2.5's shapes
    "random-tiny": (128, 256, 2, 2, 1, 1024),
    "random-0.5B": (896, 4864, 24, 14, 2, 151_936),
    "random-1.5B": (1536, 8960, 28, 12, 2, 151_936),
    "random-3B": (2048, 11008, 36, 16, 2, 151_936),
}
SIZES = {"prompts": 4, "samples": 8, "tokens": 64, "stop-every": 0}
SIZES |= {"steps": 3, "trl-batch": 8, "repeats": 1}
GPU_SIZES = {"prompts": 32, "tokens": 1024, "stop-every": 400}  # the `countdown` recipe's batch
# flatzero with other settings.
VARIANTS = {
    "compiled": ["model.compile=on"],
    "eager": ["model.compile=off"],
    "vllm": ["rollout.backend=vllm", "rollout.static=off"],
    "generate": ["rollout.backend=hf", "rollout.static=off"],
    "static": ["rollout.backend=shared", "rollout.static=on"],
    "not-static": ["rollout.backend=shared", "rollout.static=off"],
}
# flatzero with one technique taken out: what is patched, and with what.
WITHOUT: dict[str, tuple[str, Any]] = {
    "no-sharing": (
        "harness.fast_paths.choose_attention",
        lambda *_: "padded",
    ),  # and so the hf sampler
    "no-onednn": ("support.linear.has_onednn", lambda: False),  # and so no packing
    "no-packing": ("support.linear.can_pack", lambda: False),
    "no-dropped-products": ("support.logprobs.NARROWEST", math.inf),
    "no-slices": ("support.logprobs.LOGITS_PER_SLICE", {"cpu": 2**60, "accelerator": 2**60}),
}
STATIC = {"cache_implementation": "static"}
# TRL's set-ups: what each adds to its GRPOConfig.
TRL: dict[str, dict[str, Any]] = {
    "TRL": {},
    "TRL-compiled": {"torch_compile": True},  # which reaches only the update
    "TRL-static": STATIC,
    "TRL-all-compiled": {"torch_compile": True, **STATIC},
    "TRL-continuous": {"use_transformers_continuous_batching": True},
    "TRL-vllm": {"use_vllm": True, "vllm_mode": "colocate"},
}

Times = list[dict[str, float]]  # for each step, the seconds of each phase and a reply's mean length


def random_reward(reply: str, row: Any) -> float:
    return random.random()


def job_words(args: argparse.Namespace) -> list[str]:
    work = {"prompts": args.prompts, "samples": args.samples, "max_tokens": args.tokens, "stop": []}
    settings = [f"rollout.{key}={value}" for key, value in work.items()]
    settings += [f"model.path={args.model}", f"data.prompt={PROMPT}", f"steps={args.steps + 1}"]
    settings += [f"reward.function={__file__}:random_reward", "eval.every=0", "save.every=0"]
    if args.samples == 1:  # no group to compare within
        settings.append("algo.advantage=reinforce")
    return ["countdown", *settings, "data.chat_template=off"]


def job(args: argparse.Namespace, *more: str) -> Config:
    return cli.load_config([*job_words(args), *more])


def questions(config: Config, step: int) -> list[str]:
    rows = [data.training_puzzle(config.data, 0, step, i) for i in range(config.rollout.prompts)]
    return [data.question(config.data, row) for row in rows]


def stop_ids(args: argparse.Namespace) -> list[int]:
    """A random model draws all ids about equally often."""
    vocabulary = AutoConfig.from_pretrained(args.model).vocab_size
    return list(range(args.stop_every, vocabulary, args.stop_every)) if args.stop_every else []


def run_flatzero(args: argparse.Namespace, folder: Path, *settings: str) -> Times:
    def collect(actor: Actor, step: int, state: Any, work: Any = Actor.collect) -> Any:
        actor.config.rollout.prompts = args.prompts if step > 1 else min(args.prompts, 4)
        return work(actor, step, state)  # the first step is not counted, and can be short

    def sampling(*inputs: Any, work: Any = VllmSampler.parameters_for) -> Any:
        parameters = work(*inputs)
        parameters.ignore_eos = True  # vLLM reads the tokenizer's for itself
        return parameters

    with (
        mock.patch.object(VllmSampler, "parameters_for", sampling),
        mock.patch("rollout.stop_ids", return_value=set(stop_ids(args))),
        mock.patch("harness.checkpoint.save_final"),
        mock.patch.object(Actor, "collect", collect),
    ):
        train.train(job(args, *args.settings, *settings, f"out={folder}"))
    lines = read_lines(folder / "metrics.jsonl")
    assert all(line["grad_norm"] for line in lines)
    assert (gap := max(line["logprob_gap"] for line in lines)) < 0.05, f"logprob_gap is {gap}"
    return [
        {phase: line[f"time/{phase}"] for phase in PHASES}
        | {"length": line["reply/length"], "slots": line.get("rollout/slot_use", 0)}
        for line in lines
    ]


def trl_sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Each of its samplers has its own words for where a reply ends."""
    stops = stop_ids(args)
    if args.contender == "TRL-vllm":
        return {"ignore_eos": True, "stop_token_ids": stops}
    if args.contender == "TRL-continuous":  # which ignores min_new_tokens
        return {"eos_token_id": stops or -1}
    return {"eos_token_id": stops} if stops else {"min_new_tokens": args.tokens}


def run_trl(args: argparse.Namespace, folder: Path) -> Times:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config, replies, on_gpu = job(args), args.prompts * args.samples, torch.cuda.is_available()
    texts = [text for step in range(config.steps) for text in questions(config, step + 1)]
    if args.samples == 1:  # TRL insists on two replies a prompt, but it shares nothing between them
        texts = texts[::2]
    batch = min(args.trl_batch, replies)
    settings = GRPOConfig(
        output_dir=str(folder),
        max_steps=config.steps,
        num_generations=max(args.samples, 2),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=replies // batch,
        max_completion_length=args.tokens,
        generation_kwargs=trl_sampling(args),
        beta=0.0,
        gradient_checkpointing=False,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        shuffle_dataset=False,
        report_to=[],
        save_strategy="no",
        **TRL[args.contender],
    )
    if not on_gpu:  # or each step fills half of the memory. Small pages can be shared by a group
        pages = {"page_size": 16, "num_blocks": replies * (256 + args.tokens) // 16}
        settings.transformers_continuous_batching_config = pages | {"max_batch_tokens": 256}
    if settings.use_vllm and not on_gpu:  # TRL has no settings for these
        from trl.generation import vllm_generation

        options = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**30}
        vllm_generation.LLM = partial(vllm_generation.LLM, **options)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    lengths = []

    def random_rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.append(statistics.mean(map(len, completion_ids)))
        return [random.random() for _ in completion_ids]

    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        random_rewards,
        settings,
        Dataset.from_dict({"prompt": texts}),
        processing_class=tokenizer,
    )
    if args.contender == "TRL-all-compiled":  # TRL forbids it, and transformers skips it on a CPU
        trainer.generation_config.disable_compile = False
        trainer.generation_config.compile_config = CompileConfig()
        trainer.generation_config.compile_config._compile_all_devices = True
    spans: dict[str, list[tuple[float, float]]] = {}

    def timed(owner: Any, method: str) -> list[tuple[float, float]]:
        work: Callable[..., Any] = getattr(owner, method)

        def wrapper(*inputs: Any, **options: Any) -> Any:
            began, result = time.perf_counter(), work(*inputs, **options)
            if on_gpu:
                torch.cuda.synchronize()
            spans[method].append((began, time.perf_counter()))
            return result

        setattr(owner, method, wrapper)
        return spans.setdefault(method, [])

    sampling, grading = timed(trainer, "_generate"), timed(trainer, "_calculate_rewards")
    ends = timed(trainer.callback_handler, "on_step_end")
    trainer.train()
    return [
        {"step": end - a, "sample": b - a, "grade": d - c, "update": end - d, "length": length}
        for (a, b), (c, d), (end, _), length in zip(sampling, grading, ends, lengths, strict=True)
    ]


def measure(args: argparse.Namespace) -> None:
    """One contender, in this process."""
    name, folder = args.contender, args.folder / args.contender
    if name in TRL:
        times = run_trl(args, folder)
    else:
        with mock.patch(*WITHOUT[name]) if name in WITHOUT else contextlib.nullcontext():
            times = run_flatzero(args, folder, *VARIANTS.get(name, []))
    assert args.stop_every or all(step["length"] == args.tokens for step in times)
    result = {key: statistics.median(step[key] for step in times[1:]) for key in times[0]}
    result["peak"] = (memory.peak_bytes() or math.nan) / 1e9
    folder.with_suffix(".json").write_text(json.dumps(result), "utf-8")


def save_random_model(folder: Path, name: str) -> str:
    sizes = dict(zip(SHAPE, RANDOM_MODELS[name], strict=True))
    # Qwen2's shape in Llama's class, beside which the tokenizer is loaded as it was saved.
    shape = AutoConfig.for_model("llama", **sizes, tie_word_embeddings=True, eos_token_id=None)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
    tiny.build_tokenizer(
        cli.load_config(["countdown", f"data.prompt={PROMPT}"]).data
    ).save_pretrained(folder)
    return str(folder)


def floor_seconds(args: argparse.Namespace) -> float:
    """The work's products, with each prompt computed once, at a large product's rate."""
    with torch.device("meta"):
        lm = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
    head, body = (
        lm.get_output_embeddings().weight.numel(),
        lm.base_model.num_parameters(False, True),
    )
    encoded = AutoTokenizer.from_pretrained(args.model)(questions(job(args), 1))["input_ids"]
    goes_on = 1 - 1 / args.stop_every if args.stop_every else 1
    length = sum(goes_on**position for position in range(args.tokens))  # on average
    asked, replied = sum(map(len, encoded)), args.prompts * args.samples * length
    flops = (2 + 6) * (body * (asked + replied) + head * replied)  # sampling, then training
    on_gpu = torch.cuda.is_available()
    x = torch.randn(8192, 8192).cuda().bfloat16() if on_gpu else torch.randn(2048, 2048)
    rate = 0.0
    for _ in range(10):
        began = time.perf_counter()
        (x @ x)[0, 0].item()
        rate = max(rate, 2 * len(x) ** 3 / (time.perf_counter() - began))
    del x
    torch.cuda.empty_cache()  # the contenders need the card
    print(
        f"{args.prompts} prompts of {asked / args.prompts:.0f} tokens x {args.samples} replies x "
        f"{length:.0f} tokens: {flops / 1e12:.2f} TFLOP, or {flops / rate:.1f} s at "
        f"{rate / 1e9:.0f} GFLOP/s on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}\n"
    )
    return flops / rate


def compare(args: argparse.Namespace, folder: Path) -> None:
    if args.model is None:
        args.model = "random-1.5B" if torch.cuda.is_available() else "HuggingFaceTB/SmolLM2-135M"
    if args.model in RANDOM_MODELS:
        args.model = save_random_model(folder / "model", args.model)
    usual = ["TRL" if importlib.util.find_spec("trl") else "no-sharing"]
    others = usual if args.against is None else args.against
    floor = floor_seconds(args)
    columns = "Step", "Sampling", "Grading", "Update", "Peak memory", "Floor's share", "Length"
    print(f"| | {' | '.join(columns)} | Slot use |\n" + "|---" * 9 + "|")

    def show(name: str, result: dict[str, float]) -> None:
        times = " | ".join(f"{result[phase]:.2f} s" for phase in PHASES)
        rest = f"{result['peak']:.2f} GB | {floor / result['step']:.0%} | {result['length']:.0f}"
        slots = f"{result['slots']:.0%}" if result.get("slots") else "-"
        print(f"| {name} | {times} | {rest} | {slots} |", flush=True)

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ["flatzero", *others]}
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = card  # in one process, TRL refuses to see several
    for name in list(runs) * args.repeats:
        own = [f"--contender={name}", f"--folder={folder}", f"--model={args.model}"]
        if subprocess.run([sys.executable, *sys.argv, *own], stdout=sys.stderr).returncode:
            print(f"| {name} | failed |", flush=True)
            continue
        runs[name].append(json.loads((folder / f"{name}.json").read_text("utf-8")))
        show(name, runs[name][-1])
        shutil.rmtree(folder / name, ignore_errors=True)  # or the next turn would resume it
    medians = {
        name: {key: statistics.median(result[key] for result in results) for key in results[0]}
        for name, results in runs.items()
        if len(results) == args.repeats
    }
    for name, result in medians.items() if args.repeats > 1 else ():
        show(f"{name}, median", result)
    for name in (name for name in others if {name, "flatzero"} <= medians.keys()):
        ratio = {key: medians[name][key] / medians["flatzero"][key] for key in ("step", "sample")}
        share = medians["flatzero"]["peak"] / medians[name]["peak"]
        print(
            f"\n{ratio['step']:.2f} times the speed of {name}, {ratio['sample']:.2f} times in "
            f"sampling, in {share:.0%} of its memory"
        )
    if len(medians) < len(runs):
        sys.exit("A contender failed: its error is above")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", help="key=value, for flatzero")
    for name, default in (SIZES | GPU_SIZES if torch.cuda.is_available() else SIZES).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--model", help=f"a hub name, a folder, or {', '.join(RANDOM_MODELS)}")
    parser.add_argument("--against", nargs="*", choices=[*TRL, *VARIANTS, *WITHOUT])
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        measure(args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, Path(folder))


if __name__ == "__main__":
    main()
