"""Started by test_pipeline.py: short runs in stages, under one launch."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import CPU, SERVED, WINDOWS, random_lm, save_lm
from tensor_worker import DEFERRED, PPO, run

import distributed
from config import Config, UserError
from harness import loading
from parallel import pipeline

DEEP = {"num_hidden_layers": 4}
MODELS = {
    "tied": ("qwen3", DEEP | {"tie_word_embeddings": True}),
    "untied": ("llama", {"num_hidden_layers": 3}),
    "padded": ("llama", DEEP | {"attention_chunk_size": 99}),  # which shared prompts refuse
    "gemma": ("gemma3_text", DEEP | {"layer_types": 2 * WINDOWS["layer_types"]}),
    "experts": ("qwen3_moe", DEEP),
    "hybrid": ("qwen3_5_text", {}),
}
PLAIN_GEMMA4 = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
FAMILIES = {name: (name, {}) for name in SERVED.keys() - {"gpt2", "lfm2", "lfm2_moe"}}
FAMILIES["gemma4_text"] = "gemma4_text", PLAIN_GEMMA4

GRPO = "algo/grpo algo.kl_coef=0.5 algo.epochs=2"  # in a first update, the KL has no gradient
ONE_PASS = "rollout.prompts=1 optim.micro_batch_tokens=1000"
CASES = {
    "grpo": ("tied", GRPO),
    "ppo": ("tied", PPO),
    "untied": ("untied", f"{PPO} algo.minibatches=2"),
    "one-pass-grpo": ("tied", f"{GRPO} {ONE_PASS}"),
    "one-pass-ppo": ("tied", f"{PPO} {ONE_PASS}"),
}
OTHERS = {
    "lora": ("tied", f"{PPO} lora.rank=2 model.recompute=true"),
    "lora-experts": ("experts", f"{GRPO} lora.rank=2"),
    "recompute": ("gemma", f"{PPO} model.recompute=true algo.entropy_coef=0.02"),
    "hybrid": ("hybrid", GRPO),
    "padded": ("padded", f"{PPO} rollout.backend=hf"),
    "zero1": ("tied", f"{PPO} parallel.shard=optimizer"),
    "deferred": ("tied", f"{GRPO} {DEFERRED}"),
    "offload": ("tied", f"{GRPO} parallel.shard=full parallel.offload=true"),
    "teacher": ("tied", "teacher.path={models}/untied rollout.lag=1"),
    "sft": ("tied", "algo/sft eval.every=1 eval.size=3"),
}
EACH_FAMILY = {name: (name, GRPO) for name in sorted(FAMILIES)}
RESUMED = ("tied", "algo/ppo eval.size=3 eval.every=1")
TWO = "parallel.pipeline=2"
LAYOUTS = {  # the ranks, their settings, and the cases
    "2": (2, TWO, CASES),
    "3": (3, "parallel.pipeline=3", CASES),
    "2-sharded": (4, f"{TWO} parallel.shard=full", CASES),
    "2-tensor": (4, f"{TWO} parallel.tensor=2", CASES | {"lora": OTHERS["lora"]}),
    "2-copies": (4, TWO, OTHERS),
    "families": (2, TWO, EACH_FAMILY),
    "2+1": (3, f"{TWO} parallel.sampler_ranks=1", {"lagged": ("tied", f"{PPO} rollout.lag=1")}),
    "1": (1, "", CASES),
}
# The simulated card computes in fp32 too, so that equality means something.
ON_CARD = ["model.device=auto", "model.dtype=fp32", "rollout.backend=shared"]


def save_models(folder):
    for name, (family, changes) in (MODELS | FAMILIES).items():
        save_lm(random_lm(family, **changes), folder / name)


def main(folder, layout):
    _, settings, cases = LAYOUTS[layout]
    own, is_simulated = settings.split(), torch.cuda.is_available()
    if is_simulated:
        for name, case in CASES.items():
            run(folder, f"card/{layout}/{name}", case, *own, *ON_CARD)
        return
    for name, case in cases.items():
        run(folder, f"{layout}/{name}", case, *own)
    if layout in ("2", "2-tensor"):
        for out, steps in [("whole", 3), ("paused", 2), ("resumed", 2), ("resumed", 3)]:
            run(folder, f"{layout}/{out}", RESUMED, *own, f"steps={steps}")
    if layout in ("2", "3"):
        run(folder, f"{layout}/moved", RESUMED, *own, "steps=3")
    if layout == "2":
        run(folder, "2/bf16", CASES["ppo"], *own, "model.dtype=bf16")
        with pytest.raises(UserError, match=r"a stage of parallel\.pipeline with nothing to train"):
            run(folder, "2/idle", ("hybrid", "lora.rank=2 lora.targets=[q_proj]"), *own)
        doubled = mock.patch.object(pipeline, "hand_over", hand_over_twice_as_much)
        with doubled, pytest.raises(UserError, match="does not work once it is split"):
            run(folder, "2/wrong", CASES["grpo"], *own)
        a_second_pass_is_refused(folder)
    if layout == "3":
        record_a_rank_s_share(folder)


def hand_over_twice_as_much(states, *_, **__):
    raise pipeline.Handover(2 * states)


def in_stages(folder):
    config, source = Config(), loading.Source(str(folder / "tied"))
    config.parallel.pipeline = distributed.world_size()
    policy = loading.load_policy(source, CPU, torch.float32, in_shares=True)
    loading.prepare_for_training(policy, config)
    return policy


@torch.no_grad()
def a_second_pass_is_refused(folder):
    """As in a fork's loss. The stage before would never send its input."""

    def twice(pairs):
        logprobs = policy(pairs)[0]
        with pytest.raises(UserError, match="can make only one pass"):
            policy(pairs)
        return logprobs

    with distributed.process_group(CPU, False, 0):
        policy = in_stages(folder)
        assert len(distributed.in_lockstep(policy, [[([3, 4], [5, 6])]], twice, list)) == 1


def record_a_rank_s_share(folder):
    """The weights that it holds, and the order of its passes over five batches."""
    order = []
    with distributed.process_group(CPU, False, 0):
        policy = in_stages(folder)

        def note(_, __, output):
            order.append("F")
            output.register_hook(lambda _: order.append("B"))

        def one_pass(pairs):
            logprobs = policy(pairs)[0]
            logprobs.sum().backward()
            return logprobs.detach()

        policy.split.stage.layers[0].register_forward_hook(note)
        lengths = [[2, 7, 1], [], [4, 3]][distributed.rank()]
        batches = [[([3, 4], [5] * length)] for length in lengths]
        results = distributed.in_lockstep(policy, batches, one_pass, list)
        assert list(map(len, results)) == lengths
        held = {name for name, p in policy.lm.named_parameters() if not p.is_meta}
        found = {"held": sorted({".".join(name.split(".")[1:3]) for name in held}), "order": order}
    (folder / f"3/share-{os.environ['RANK']}.json").write_text(json.dumps(found), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
