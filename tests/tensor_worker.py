"""Started by test_tensor_parallel.py: short runs with split layers, under one launch."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import CPU, ROOT, SMALL_TINY, random_lm, run_training, save_lm, steady_adam

import distributed
from config import Config, UserError
from harness import loading
from parallel import tensor_parallel

PPO = "algo/ppo algo.epochs=2"  # only a second update reaches a new critic's body
JOB = [*SMALL_TINY, f"reward.function={ROOT}/tests/cases/noise.py:grade", "eval.every=0", "steps=1"]
JOB += ["rollout.prompts=3", "rollout.samples=3", "rollout.max_tokens=10"]
JOB += ["optim.micro_batch_tokens=30", "algo.entropy_coef=0", "algo.minibatches=1"]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 256, "initializer_range": 0.05}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"intermediate_size": 50}),  # whose halves do not shard evenly
    "wide": ("qwen3", WIDE),  # from this width on, backward makes some activations again
    "phi3": ("phi3", {}),  # fused layers, whose outputs its plan gathers
    "gemma": ("gemma3_text", {}),
    "padded": ("llama", {"attention_chunk_size": 99}),  # which shared prompts refuse
}
CASES = {
    f"{name}-{objective}": (name, settings)
    for name in ("llama", "qwen2", "qwen3")
    for objective, settings in [("grpo", "algo/grpo"), ("ppo", PPO)]
}
DEFERRED = "parallel.shard=full parallel.reshard=false parallel.defer_reduce=true"
OTHERS = {  # on four ranks only
    "wide": ("wide", "algo/grpo"),
    "gathered": ("phi3", "algo/grpo lora.rank=2 algo.epochs=2"),
    "padded": ("padded", PPO),
    "lora": ("qwen3", f"{PPO} lora.rank=2 model.recompute=true"),
    "recompute": ("gemma", f"{PPO} model.recompute=true algo.entropy_coef=0.02"),
    "deferred": ("qwen3", f"algo/grpo {DEFERRED}"),
    "zero1": ("qwen3", "algo/grpo parallel.shard=optimizer"),
    "offload": ("qwen3", "algo/grpo parallel.shard=full parallel.offload=true"),
    "idle": ("qwen3", f"{PPO} rollout.prompts=1 rollout.backend=hf"),
    "teacher": ("qwen3", "teacher.path={models}/llama rollout.lag=1"),
    "sft": ("qwen3", "algo/sft eval.every=1 eval.size=3"),
}
RESUMED = ("qwen3", "algo/ppo eval.size=3 eval.every=3")


def save_models(folder):
    for name, (family, changes) in MODELS.items():
        lm = random_lm(family, **changes)
        for parameter in lm.parameters():  # biases begin as zeros, and norms as ones
            parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
        save_lm(lm, folder / name)


def run(folder, out, case, *args):
    """`folder` has the models."""
    name, settings = case
    words = [word.format(models=folder) for word in settings.split()]
    words += [f"model.path={folder / name}", *args, f"out={folder / out}"]
    with steady_adam():
        return run_training(*JOB, *words)


def main(folder, layout):
    tensor, full = "parallel.tensor=2", "parallel.shard=full"
    if layout == "2+1":
        apart = "parallel.sampler_ranks=1", "rollout.lag=1"
        run(folder, "2+1/apart", RESUMED, tensor, *apart, "steps=3")
        return
    own = [tensor] if layout == "2" else [tensor, full]
    for name, case in (OTHERS if layout == "2x2-others" else CASES).items():
        run(folder, f"{layout}/{name}", case, *([tensor] if name == "zero1" else own))
    if layout == "2":
        with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="once it is"):
            patch.setattr(tensor_parallel, "split", split_off_by_one_head)
            run(folder, "2/wrong", CASES["llama-grpo"], *own)
        check_copies_stay_equal_and_no_filler_is_padded(folder)
    if layout != "2x2":
        return
    run(folder, "2x2/copies", CASES["qwen3-ppo"], tensor)  # two groups, each with all weights
    run(folder, "2x2/bf16", CASES["qwen3-ppo"], *own, "model.dtype=bf16")
    for out, steps in [("whole", 3), ("paused", 2), ("resumed", 2), ("resumed", 3), ("moved", 3)]:
        run(folder, f"2x2/{out}", RESUMED, *own, f"steps={steps}", "eval.every=1")


def check_copies_stay_equal_and_no_filler_is_padded(folder):
    config = Config()
    config.parallel.tensor = 2
    with distributed.process_group(CPU, False, 0):
        policy = loading.load_policy(loading.Source(str(folder / "padded")), CPU, torch.float32)
        loading.prepare_for_training(policy, config)
        norm, shapes = policy.layers()[0].input_layernorm, []

        def round_differently(_, __, output):
            shapes.append(output.shape[:2])
            output.register_hook(lambda gradient: gradient * (1 + distributed.rank()))

        norm.register_forward_hook(round_differently)
        mine = [[([3, 4, 5], [6, 7])]] * distributed.rank()
        distributed.in_lockstep(policy, mine, lambda own: policy(own)[0].sum().backward(), list)
        first, second = distributed.gather([norm.weight.grad.to_local()])
    assert shapes == [(1, 4)] and first.norm() > 0 and torch.equal(first, second)


def split_off_by_one_head(lm, layer, mesh, split=tensor_parallel.split):
    weight = layer.self_attn.o_proj.weight
    weight.data = weight.data.roll(layer.self_attn.head_dim, dims=1)
    split(lm, layer, mesh)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
