"""Which paths each model family takes, and its step's time against an older commit's.

    python benchmarks/families.py table [NAME ...]
    python benchmarks/families.py time [NAME ...] [--against 20ed00d] [--tokens 256]

Both run on a CPU, on random models of each family's layer pattern. Nothing is downloaded.

`table` prints the table of docs/fast-paths.md. Each family goes through start-up and a step twice:
in fp32, and in bf16 with fixed shapes tried first, as on a GPU.

`time` runs step_time.py's short job. This checkout and the older commit take turns, each run in a
process of its own, whose first step is not counted. Keep the machine otherwise idle.
"""

import argparse
import io
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import step_time
import torch
from helpers import byte_tokenizer, random_lm, run_training, save_lm
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, logging

from config import RolloutConfig
from harness.records import Record, read_lines

# Each name's model type. tests/helpers.py has the tiny configs.
FAMILIES = {
    "Llama": "llama",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3-MoE": "qwen3_moe",
    "Qwen3-Next": "qwen3_next",
    "Qwen3.5": "qwen3_5_text",
    "Qwen3.5-MoE": "qwen3_5_moe_text",
    "Qwen3.5-vision": "qwen3_5_text",
    "Gemma-2": "gemma2",
    "Gemma-3": "gemma3_text",
    "Gemma-3n": "gemma3n_text",
    "Gemma-4": "gemma4_text",
    "Gemma-4-MoE": "gemma4_text",
    "Gemma-4-vision": "gemma4_text",
    "LFM2": "lfm2",
    "LFM2-MoE": "lfm2_moe",
    "gpt-oss": "gpt_oss",
    "Mistral": "mistral",
    "Mixtral": "mixtral",
    "Phi-3": "phi3",
    "OLMo-2": "olmo2",
    "OLMo-3": "olmo3",
    "OLMo-hybrid": "olmo_hybrid",
    "SmolLM3": "smollm3",
    "Granite": "granite",
    "GraniteMoE": "granitemoe",
    "Granite-hybrid": "granitemoehybrid",
    "Cohere": "cohere",
    "GLM-4.5": "glm4_moe",
    "DeepSeek-V3": "deepseek_v3",
    "Llama-4": "llama4_text",
    "GPT-NeoX": "gpt_neox",
    "GPT-2": "gpt2",
    "Bloom": "bloom",
    "Falcon": "falcon",
    "Falcon-H1": "falcon_h1",
    "Falcon-Mamba": "falcon_mamba",
    "Mamba": "mamba",
    "Mamba2": "mamba2",
    "Nemotron-H": "nemotron_h",
    "Jamba": "jamba",
    "Zamba2": "zamba2",
    "MiniMax": "minimax",
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA_EXPERTS |= {"moe_intermediate_size": 16, "num_kv_shared_layers": 0}
GEMMA_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
VARIANTS = {"Gemma-4-MoE": GEMMA_EXPERTS}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
VISION = {
    "Qwen3.5-vision": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    "Gemma-4-vision": TOWER | {"num_hidden_layers": 1, "head_dim": 4, "position_embedding_size": 4},
}
# Texts are longer than the models' windows, and than the 64 tokens of a delta rule's chunk.
TRIAL = ["tiny", "data.prompt=" + "{numbers} {target} " * 8, "steps=1", "eval.every=0"]
TRIAL += ["rollout.prompts=3", "rollout.samples=4", "rollout.max_tokens=80", "model.device=cpu"]
TRIAL += [f"reward.function={step_time.__file__}:random_reward", "save.every=0"]
# Remarks of start-up that go without saying in the table.
IMPLIED = re.compile("agrees with stock|needs a CUDA GPU|needs shared-prompt attention")

# For `time`: 256 wide, with each family's head sizes, and with the number of heads and the other
# widths in about the proportions of its checkpoints. The layers are whole periods of its pattern.
NARROW = {"hidden_size": 256, "vocab_size": 8192, "num_hidden_layers": 4, "num_key_value_heads": 1}
DELTA = {"num_attention_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
EXPERTS |= {"shared_expert_intermediate_size": 64}
TIMED: dict[str, dict[str, Any]] = {
    "Qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 768},
    "Qwen3.5": DELTA | {"intermediate_size": 768},
    "Qwen3.5-MoE": DELTA | EXPERTS,
    "Qwen3-Next": DELTA | EXPERTS,
    "LFM2": {
        "num_attention_heads": 4,
        "intermediate_size": 1536,  # of which it takes two thirds
        "num_hidden_layers": 6,
        "layer_types": 2 * ["conv", "conv", "full_attention"],
    },
    "Gemma-4": {
        "num_attention_heads": 2,
        "intermediate_size": 1024,
        "num_hidden_layers": 10,
        "layer_types": 2 * [*4 * ["sliding_attention"], "full_attention"],
        "num_kv_shared_layers": 5,
        "vocab_size_per_layer_input": 8192,
        "hidden_size_per_layer_input": 32,
    },
    "gpt-oss": {"num_attention_heads": 6, "intermediate_size": 256, "num_local_experts": 32},
    "Gemma-2": {"num_attention_heads": 2, "intermediate_size": 1024},
}
# As step_time.py's, but in bytes: about 144 tokens, of which the first third is common to all.
PROMPT = 48 * "a" + "{numbers} {target}" + 80 * "b"
# Both commits then get the same rewards for the same replies.
GRADER = "import random\ndef grade(reply, row): return random.Random(reply).random()"


# --- The table ------------------------------------------------------------------------------------
class Paths(NamedTuple):
    training: str
    sampler: str
    fixed_shapes: str
    reason: str  # for a fallback


def tiny_model(name: str) -> Any:
    lm = random_lm(FAMILIES[name], **VARIANTS.get(name, {}))
    if name not in VISION:
        return lm
    parts = {
        "text_config": lm.config.to_dict() | {"pad_token_id": 0},
        "vision_config": VISION[name],
    }
    whole = AutoConfig.for_model(FAMILIES[name].removesuffix("_text"), **parts)
    return AutoModelForImageTextToText.from_config(whole)


def try_step(model: str, dtype: str, out: Path) -> tuple[Paths, float]:
    """What start-up says that it chose, and the step's logprob_gap."""

    def is_static_on(config: RolloutConfig, _: str) -> bool:
        return dtype == "bf16" and config.static != "off"

    with (
        mock.patch.object(RolloutConfig, "is_static_on", is_static_on),
        mock.patch("harness.fast_paths.wants_vllm", return_value=False),
        redirect_stdout(io.StringIO()) as printed,
    ):
        run_training(*TRIAL, f"model.path={model}", f"model.dtype={dtype}", f"out={out}")
    (step,) = read_lines(out / "metrics.jsonl")
    assert step["grad_norm"] > 0
    said = dict(re.findall(r"(?m)^(attention|sampler) +(.*)", printed.getvalue()))
    sampler, _, notes = said["sampler"].partition(" (")
    remarks = said["attention"].split("; ")[1:] + notes.replace(")", "").split("; ")
    reasons = [text.removeprefix("not sdpa: ") for text in remarks if not IMPLIED.search(text)]
    paths = Paths(
        "Shared prompts" if "prompts shared" in said["attention"] else "Padded rows",
        sampler.partition(",")[0],
        "Yes" if "in fixed shapes" in sampler else "No",
        "; ".join(reasons),
    )
    return paths, step["logprob_gap"]


def print_table(names: list[str], folder: Path) -> None:
    """A row for each outcome, with the largest gaps of its families."""
    rows: dict[Paths, dict[str, tuple[float, float]]] = {}
    for name in names:
        print(name, file=sys.stderr)
        model = save_lm(tiny_model(name), folder / name)
        wide, wide_gap = try_step(model, "fp32", folder / f"{name}-fp32")
        paths, gap = try_step(model, "bf16", folder / f"{name}-bf16")
        if wide[:2] != paths[:2]:
            note = f"in fp32: {wide.training.lower()} and `{wide.sampler}`"
            paths = paths._replace(reason="; ".join(filter(None, [paths.reason, note])))
        rows.setdefault(paths, {})[name] = wide_gap, gap
    print("| Families | Training | Sampler | Fixed shapes | Gap: fp32, bf16 | Why not faster |")
    print("|---" * 6 + "|")
    for (training, sampler, fixed, reason), gaps in rows.items():
        largest = ", ".join(f"{max(column):.0e}" for column in zip(*gaps.values(), strict=True))
        print(f"| {', '.join(gaps)} | {training} | `{sampler}` | {fixed} | {largest} | {reason} |")


# --- The times ------------------------------------------------------------------------------------
def save_narrow_model(name: str, folder: Path) -> str:
    """With no end token, so that every reply has all its tokens."""
    torch.manual_seed(0)
    unset = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    shape = AutoConfig.for_model(FAMILIES[name], **NARROW | TIMED[name], **unset)
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
    tokenizer = byte_tokenizer()  # which reads alike in any class that a family's type imposes
    tokenizer.eos_token = None
    tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), shape.vocab_size)])  # to compare
    tokenizer.save_pretrained(folder)
    return str(folder)


def timed_run(checkout: Path, words: list[str]) -> tuple[list[Record], list[Record]]:
    """The metrics of the steps that count, and the samples."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "train.py", *words, f"out={out}"]
        result = subprocess.run(command, cwd=checkout, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stdout + result.stderr
        assert checkout != ROOT or "sampler    shared" in result.stdout, result.stdout
        return read_lines(Path(out, "metrics.jsonl"))[1:], read_lines(Path(out, "samples.jsonl"))


def print_times(names: list[str], folder: Path, args: argparse.Namespace) -> None:
    older = folder / "older"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, older], check=True)
    subprocess.run(["git", "checkout", "--quiet", args.against], cwd=older, check=True)
    (folder / "grader.py").write_text(GRADER, "utf-8")
    settings = [f"reward.function={folder / 'grader.py'}:grade", f"log.samples={args.prompts}"]
    settings += [f"data.prompt={PROMPT}", "model.device=cpu", "model.dtype=fp32"]
    settings += ["optim.lr=1e-12"]  # the same work, but rounding cannot part the two runs' weights
    columns = "Family", args.against, "Now", "Speed-up", "In sampling", "In the update"
    print(f"| {' | '.join(columns)} | Same replies |\n" + "|---" * 7 + "|")
    for name in names:
        args.model = save_narrow_model(name, folder / name)
        steps: dict[Path, list[Record]] = {older: [], ROOT: []}
        replies = {}
        for checkout in [older, ROOT] * args.repeats:
            metrics, samples = timed_run(checkout, [*step_time.job_words(args), *settings])
            for step in metrics:
                assert step["reply/length"] == args.tokens and step["grad_norm"] > 0, step
                assert step["logprob_gap"] < 1e-3, step
            steps[checkout] += metrics
            replies[checkout] = [sample["reply"] for sample in samples]
        before, now = median_times(steps[older]), median_times(steps[ROOT])
        same = statistics.mean(a == b for a, b in zip(*replies.values(), strict=True))
        cells = [name, f"{before['step']:.2f} s", f"{now['step']:.2f} s"]
        cells += [f"{before[phase] / now[phase]:.2f}x" for phase in ("step", "sample", "update")]
        print(f"| {' | '.join(cells)} | {same:.0%} |", flush=True)


def median_times(steps: list[Record]) -> dict[str, float]:
    return {
        phase: statistics.median(step[f"time/{phase}"] for step in steps)
        for phase in step_time.PHASES
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("use", choices=["table", "time"])
    parser.add_argument("names", nargs="*", help="the families to run, as the tables name them")
    parser.add_argument("--against", default="20ed00d", help="a commit")
    for size in "prompts", "samples", "tokens":
        parser.add_argument(f"--{size}", type=int, default=step_time.SIZES[size])
    parser.add_argument("--steps", type=int, default=3, help="that count, in each run")
    parser.add_argument("--repeats", type=int, default=2, help="runs of each commit")
    args = parser.parse_args()
    known = list(FAMILIES if args.use == "table" else TIMED)
    if not set(args.names) <= set(known):
        parser.error(f"the families are {', '.join(known)}")
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if args.use == "table":
            print_table(args.names or known, Path(folder))
        else:
            print_times(args.names or known, Path(folder), args)


if __name__ == "__main__":
    main()
