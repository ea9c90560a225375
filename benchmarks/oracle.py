"""Each objective's bias and variance, against the true gradient of the expected reward.

    python benchmarks/oracle.py                              # every overlay that uses rewards
    python benchmarks/oracle.py algo/cispo algo.clip_high=1  # one objective, as for train.py

A very small Llama must reply with digits that have the same sum as its prompt's. There are so few
replies that stock transformers can give the chance of each, and so the true gradient. It is
compared with the gradients of many real steps, all taken at the same weights: the last of a short
ascent, whose earlier weights write the stale replies. docs/objectives.md explains the figures.
"""

import argparse
import copy
import io
import itertools
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from config import Config, RolloutConfig, require
from episodes import Batch
from harness import startup
from harness.records import write_lines
from reading.rows import Row
from support import cli
from update import Learner, annotate, assign_advantages, update

END, DIGITS = 0, (1, 2, 3)  # a digit is its own id
PROMPTS = [(1, 2), (2, 3), (3, 3, 1), (3, 3, 3)]  # whose replies differ in length and pass rate
ASCENT_STEPS, ASCENT_SAMPLES = 40, 8  # the samples are for each prompt
LONGEST = 8  # 9,841 replies to each prompt
JOB = ["rollout.prompts=16", "rollout.samples=8", "rollout.max_tokens=5", "rollout.lag=4"]
# No update moves the weights, and no gradient is clipped.
FIXED = ["optim.lr=0", "optim.max_grad_norm=1e30", "model.device=cpu", "eval.every=0"]
FIXED += ["data.prompt={question}", "data.train_on_eval=true", "reward.check=false"]
REPLIES = {
    "fresh": ["rollout.partial=false", "rollout.lag=0"],
    "lag": ["rollout.partial=false"],
    "partial": ["rollout.partial=true"],
}
DEFAULT_JOB = "algo.advantage=maxrl algo.average=token"
NO_CLIP = "algo.clip_low=1 algo.clip_high=1e9"
EXACT = f"{NO_CLIP} algo.importance_level=reply algo.importance_range=[0,1e9]"
CORRECTIONS = ["algo.importance_cap=2", NO_CLIP, f"{NO_CLIP} algo.importance_cap=2", EXACT]

Weights = dict[str, Tensor]


# --- The truth, without any of our passes ---------------------------------------------------------
def grade(reply: str, row: Row) -> float:
    return float(sum(map(int, reply.split())) == int(row["answer"]))


def all_replies(max_tokens: int) -> list[tuple[int, ...]]:
    cut_off = list(itertools.product(DIGITS, repeat=max_tokens))
    shorter = [digits for n in range(max_tokens) for digits in itertools.product(DIGITS, repeat=n)]
    return cut_off + [(*digits, END) for digits in shorter]


def chances(lm: Any, prompt: Sequence[int], rollout: RolloutConfig) -> Tensor:
    """Of each of `all_replies`."""
    replies, longest = all_replies(rollout.max_tokens), rollout.max_tokens
    ids = torch.tensor([[*prompt, *reply] + [END] * (longest - len(reply)) for reply in replies])
    logits = lm(ids[:, :-1]).logits[:, -longest:].double() / rollout.temperature
    logprobs = logits.log_softmax(dim=-1).gather(2, ids[:, -longest:, None])[:, :, 0]
    in_reply = torch.arange(longest) < torch.tensor([[len(reply)] for reply in replies])
    return (logprobs * in_reply).sum(dim=1).exp()


def rewards(prompt: Sequence[int], rollout: RolloutConfig) -> Tensor:
    return torch.tensor([float(sum(r) == sum(prompt)) for r in all_replies(rollout.max_tokens)])


def expected_reward(lm: Any, rollout: RolloutConfig) -> Tensor:
    rates = [(chances(lm, prompt, rollout) * rewards(prompt, rollout)).sum() for prompt in PROMPTS]
    return torch.stack(rates).mean()


def climb(lm: Any, rollout: RolloutConfig, steps: int, lr: float) -> list[Weights]:
    """Adam on REINFORCE with a baseline, so that the weights move by noise too, as in a run."""
    optimizer = torch.optim.Adam(lm.parameters(), lr, maximize=True)
    generator, ascent = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        for prompt in PROMPTS:
            each = chances(lm, prompt, rollout)
            drawn = each.multinomial(ASCENT_SAMPLES, replacement=True, generator=generator)
            paid = rewards(prompt, rollout)[drawn]
            ((paid - paid.mean()) * each[drawn].log()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ascent.append(copy.deepcopy(lm.state_dict()))
    return ascent


def flat_gradient(lm: Any) -> Tensor:
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in lm.parameters()]
    return torch.cat([part.flatten() for part in parts]).double()


def new_model() -> Any:
    shape = LlamaConfig(
        vocab_size=1 + len(DIGITS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=END,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return LlamaForCausalLM(shape)


class World(NamedTuple):
    files: list[str]  # the settings that name the model and the rows
    ascent: list[Weights]  # the last are the current weights, and the model's
    gradient: Tensor  # the true one, at those


def make_world(folder: Path, rollout: RolloutConfig, steps: int, lr: float) -> World:
    lm = new_model()
    ascent = climb(lm, rollout, steps, lr)
    expected_reward(lm, rollout).backward()

    transformers.logging.disable_progress_bar()
    lm.save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({"<eos>": END} | {str(d): d for d in DIGITS}, "<eos>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    tokenizer.save_pretrained(folder / "model")
    rows = folder / "rows.jsonl"
    write_lines(rows, [{"question": " ".join(map(str, p)), "answer": str(sum(p))} for p in PROMPTS])
    files = [f"model.path={folder / 'model'}", f"data.train={rows}", f"data.eval={rows}"]
    return World([*files, f"out={folder / 'run'}"], ascent, flat_gradient(lm))


# --- Real steps -----------------------------------------------------------------------------------
def config_of(settings: Sequence[str]) -> Config:
    config = cli.load_config([*JOB, *settings])
    is_plain = not (config.lora.rank or config.rollout.has_turns or config.teacher.path)
    require(config.algo.uses_rewards, "the oracle needs an objective that learns from rewards")
    require(is_plain, "the oracle takes no LoRA, turns or teacher")
    require(config.rollout.lag < ASCENT_STEPS, f"rollout.lag must be below {ASCENT_STEPS}")
    require(config.rollout.max_tokens <= LONGEST, f"rollout.max_tokens can be {LONGEST} at most")
    return config


@contextmanager
def started(world: World, settings: Sequence[str]) -> Iterator[tuple[startup.Inputs, Learner]]:
    """As `train` starts, but in silence."""
    job, passed = startup.configured([*JOB, *settings, *FIXED, *world.files], grade, None)
    with redirect_stdout(io.StringIO()), startup.session(job, grade) as session:
        inputs = startup.load_inputs(job, session, passed, for_training=True)
        yield inputs, startup.load_learner(inputs)


def sample(world: World, settings: Sequence[str], count: int) -> dict[int, Batch]:
    """Batches by their step, each of which was written during the ascent's last lag + 1 weights.

    The policy goes through those again and again. The batches in between span a jump back.
    """
    with started(world, settings) as (inputs, learner):
        actor = startup.load_actor(inputs, learner.policy)
        cycle = world.ascent[-1 - inputs.config.rollout.lag :]
        batches = {}
        for step, weights in enumerate(cycle * count, start=1):
            learner.policy.lm.load_state_dict(weights)
            actor.sync_weights(learner.policy)
            batch = actor.collect(step, learner.state)
            if weights is cycle[-1]:
                batches[step] = batch
        return batches


def estimates(world: World, settings: Sequence[str], batches: dict[int, Batch]) -> Tensor:
    """Each step's direction of ascent, as a mean over its updates: (steps, weights)."""
    with started(world, settings) as (inputs, learner):
        config, policy = inputs.config, learner.policy
        seen: list[Tensor] = []
        optimizer = learner.optimizers[policy][0]
        optimizer.register_step_pre_hook(lambda *_: seen.append(flat_gradient(policy.lm)))
        steps = []
        for step, (drawn, kept) in batches.items():
            groups = annotate(learner, kept, config)
            groups = assign_advantages(groups, learner.kl_coef, config, step)
            metrics = update(learner, groups, drawn, config, step)
            require(not metrics["skipped_updates"], "a loss or its gradient is not finite")
            steps.append(-sum(seen, torch.zeros_like(world.gradient)) / max(len(seen), 1))
            seen.clear()
        return torch.stack(steps)


# --- The comparison -------------------------------------------------------------------------------
class Verdict(NamedTuple):
    """The last three are relative to the mean step's part along the true gradient."""

    scale: float  # that part, over the true gradient
    scale_error: float  # its standard error
    bias: float  # the length of the rest: the tangent of the angle between the two
    floor: float  # the root mean square of that length, if it is only noise
    variance: float  # of one step, summed over the weights

    def __str__(self) -> str:
        scale = f"{self.scale:.3f} ± {self.scale_error:.3f}"
        return f"{scale} | {self.bias:.3f} | {self.floor:.3f} | {self.variance:.2f}"


def judge(steps: Tensor, truth: Tensor) -> Verdict:
    scales = steps @ truth / truth.square().sum()
    across = steps - scales[:, None] * truth
    along = scales.mean().abs() * truth.norm()
    return Verdict(
        scale=scales.mean().item(),
        scale_error=(scales.var() / len(steps)).sqrt().item(),
        bias=(across.mean(dim=0).norm() / along).item(),
        floor=((across.var(dim=0).sum() / len(steps)).sqrt() / along).item(),
        variance=(steps.var(dim=0).sum() / along**2).item(),
    )


def every_objective() -> list[str]:
    """Then RLOO again, since all of its bias under lag is the correction's."""
    overlays = [name for name in cli.recipes() if name.startswith("algo/")]
    rewarded = [name for name in overlays if name not in ("algo/sft", "algo/distill")]
    return [*rewarded, DEFAULT_JOB, *(f"algo/rloo {correction}" for correction in CORRECTIONS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", help="recipes and key=value, as for train.py")
    parser.add_argument("--steps", type=int, default=300, help="that each figure is a mean of")
    parser.add_argument("--lr", type=float, default=1e-3, help="of the ascent: how stale lag is")
    parser.add_argument("--replies", nargs="+", choices=REPLIES, default=list(REPLIES))
    args = parser.parse_intermixed_args()
    require(args.steps >= 2, "--steps must be at least 2")
    objectives = [args.settings] if args.settings else [o.split() for o in every_objective()]
    with tempfile.TemporaryDirectory() as folder:
        world = make_world(Path(folder), config_of(objectives[0]).rollout, ASCENT_STEPS, args.lr)
        print("| Replies | Objective | Scale | Bias | Floor | Variance |\n" + "|---" * 6 + "|")
        for kind in args.replies:
            batches: dict[bool, dict[int, Batch]] = {}  # only dynamic sampling draws its own
            for objective in objectives:
                settings = [*objective, *REPLIES[kind]]
                is_dynamic = config_of(settings).algo.dynamic_sampling
                if is_dynamic not in batches:
                    batches[is_dynamic] = sample(world, settings, args.steps)
                verdict = judge(estimates(world, settings, batches[is_dynamic]), world.gradient)
                print(f"| {kind} | {' '.join(objective)} | {verdict} |", flush=True)


if __name__ == "__main__":
    with cli.plain_errors():
        main()
