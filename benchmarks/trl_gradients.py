"""Do our gradients equal TRL's? One off-policy batch goes through both, for each objective.

    pip install trl==1.20.0
    python benchmarks/trl_gradients.py

TRL's trainer samples the batch and computes its own advantages, old and reference log-probs and
loss. We take only the ids and the rewards from it. docs/objectives.md lists the conventions.
"""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import data
import objective
import update
from config import Config
from episodes import Episode, Group, flatten
from harness import loading, tiny
from harness.loading import Source
from reward import Score
from rollout import Reply
from support import cli
from update import assign_advantages, make_learner

TOLERANCE = 1e-5
TRL_STD_EPSILON = 1e-4
CPU = torch.device("cpu")
JOB = ["rollout.prompts=4", "rollout.samples=6", "rollout.max_tokens=40", "rollout.temperature=0.9"]
# TRL's loss has no soft overlong penalty, and the batch is to make a single update.
JOB += ["algo.overlong_buffer=0", "algo.minibatches=1", "optim.micro_batch_tokens=200"]


def trl_mask(mode: str, low: float | None, high: float) -> dict[str, Any]:
    settings = {"mode": mode, "clip_min": low, "clip_max": high}
    return {f"vllm_importance_sampling_{name}": value for name, value in settings.items()}


TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "grpo": {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "dual_clip": {"loss_type": "dapo", "delta": 3.0},
    "sapo": {"loss_type": "sapo"},
    "masked_is": {"loss_type": "grpo", **trl_mask("token_mask", 0.5, 5.0)},
    "masked_is algo.importance_level=reply algo.importance_range=[0,3]": {
        "loss_type": "grpo",
        **trl_mask("sequence_mask", None, 3.0),
    },
}


def make_trainer(name: str, config: Config, path: str, rewards: list[float]) -> Any:
    rollout, tokenizer = config.rollout, loading.load_tokenizer(Source(path))
    args = trl.GRPOConfig(
        output_dir=path,
        per_device_train_batch_size=len(rewards),
        num_generations=rollout.samples,
        max_completion_length=rollout.max_tokens,
        temperature=rollout.temperature,
        num_iterations=2,  # makes it keep the old log-probs
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **TRL_SETTINGS[name],
    )
    trainer = trl.GRPOTrainer(
        path,
        reward_funcs=lambda **_: rewards,
        args=args,
        train_dataset=Dataset.from_dict({"prompt": [""]}),
        processing_class=tokenizer,
    )
    trainer.current_gradient_accumulation_steps = 1  # its training loop would set this
    trainer.model.train()
    return trainer


def as_groups(batch: dict[str, Tensor], rewards: list[float], samples: int) -> list[Group]:
    episodes = []
    for i, reward in enumerate(rewards):
        prompt = batch["prompt_ids"][i][batch["prompt_mask"][i].bool()].tolist()
        reply = Reply(batch["completion_ids"][i][batch["completion_mask"][i].bool()].tolist())
        score = Score(reward, correct=False, formatted=True)
        episodes.append(Episode(i // samples, i % samples, {}, "", prompt, reply, "", score))
    return [episodes[start : start + samples] for start in range(0, len(episodes), samples)]


@torch.no_grad()
def move_alike(models: list[Any], size: float) -> None:
    for parameters in zip(*(lm.parameters() for lm in models), strict=True):
        step = size * torch.randn_like(parameters[0])
        for parameter in parameters:
            parameter += step


def gradient(lm: Any) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in lm.parameters()])


def compare(name: str, path: str) -> tuple[float, float]:
    """The relative difference of the gradients, and the share of tokens clipped or masked."""
    config = cli.load_config(["tiny", *f"algo/{name}".split(), *JOB])
    prompts, samples = config.rollout.prompts, config.rollout.samples
    rewards = random.Random(0).choices([0.0, 0.1, 1.0], k=prompts * samples)
    trainer = make_trainer(name, config, path, rewards)
    policy, reference = (loading.load_policy(Source(path), CPU, torch.float32) for _ in range(2))
    policy.use("sdpa")
    learner = make_learner(policy, reference, None, None, config)

    move_alike([trainer.model, policy.lm], 0.01)  # away from the reference
    rows = [data.training_puzzle(config.data, 0, 1, index) for index in range(prompts)]
    inputs = [{"prompt": data.question(config.data, row)} for row in rows for _ in range(samples)]
    batch = trainer._generate_and_score_completions(inputs)
    groups = update.annotate(learner, as_groups(batch, rewards, samples), config)
    groups = update.filled(groups, "old_logprobs", update.logprobs_under(policy, groups, config))
    if config.algo.importance_range:  # as if vLLM had sampled, and were far off
        mask = batch["completion_mask"].bool()
        sampled = batch["old_per_token_logps"] + 0.5 * torch.randn(mask.shape)
        batch["sampling_per_token_logps"], trainer.use_vllm = sampled, True
        for example, own, is_real in zip(flatten(groups), sampled, mask, strict=True):
            example.episode.reply.logprobs = own[is_real].tolist()
    (minibatch,) = update.split_minibatches(
        assign_advantages(groups, learner.kl_coef, config, step=1), config
    )

    move_alike([trainer.model, policy.lm], 0.1)  # away from the old policy, past every clip
    trainer.compute_loss(trainer.model, batch).backward()

    loss_function = partial(update.policy_batch_loss, learner, minibatch.counts, config)
    _, sums = update.accumulate_gradient(policy, minibatch.groups, loss_function, config)
    theirs, ours = gradient(trainer.model), gradient(policy.lm)
    changed = sums.get("sum/masked_fraction", sums["sum/clipped"]) / minibatch.counts.tokens
    return ((ours - theirs).norm() / theirs.norm()).item(), changed


def main() -> None:
    objective.EPSILON = TRL_STD_EPSILON
    with tempfile.TemporaryDirectory() as path:
        tiny.create(cli.load_config(["tiny.warmup_steps=0"]), Path(path))  # uneven, random replies
        results = {name: compare(name, path) for name in TRL_SETTINGS}
    print(f"| Against TRL {trl.__version__} | Gradient difference | Clipped or masked |")
    print("|---|---|---|")
    for name, (difference, clipped) in results.items():
        print(f"| `{name}` | {difference:.1e} | {clipped:.1%} |")
    is_reached = all(clipped for name, (_, clipped) in results.items() if name != "sapo")
    if not (is_reached and all(difference <= TOLERANCE for difference, _ in results.values())):
        sys.exit(f"A difference is above {TOLERANCE}, or a clip was never reached")


if __name__ == "__main__":
    main()
