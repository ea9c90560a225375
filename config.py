"""Every setting, once. A field's text is its help; `python train.py --help` prints them all.

The defaults suit a pretrained model on TinyZero's puzzles. The recipes in configs/ change them,
and support/cli.py reads recipes and command lines into these classes. `validate` refuses settings
that are out of bounds or cannot work together.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any, Literal

IN_MEMORY = "<in memory>"  # how settings name a grader or rows that were passed to `train`
OWN_TERMS = TASK_TERM, ENV_TERM, MODEL_TERM = "task", "env", "model"  # in reward.terms
MAX_REPLIES = 2**20  # of a draw or an evaluation, which are all in memory at once


class UserError(Exception):
    """A problem that the user can mend. It is shown as one line, without a traceback."""


def setting(
    default: Any,
    text: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    may_change: bool = False,
    has_effect: bool = True,
) -> Any:
    """A field with its help and bounds."""
    about = {"text": text, "least": least, "above": above, "most": most}
    about |= {"may_change": may_change, "has_effect": has_effect}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=about)
    return field(default=default, metadata=about)


revisable = partial(setting, may_change=True)  # a run can resume under another value
adjustable = partial(revisable, has_effect=False)  # and its results differ by chance at most


@dataclass
class ModelConfig:
    path: str | None = setting(None, "Hub name or folder. Unset: build and warm up the tiny model")
    attention: Literal["auto", "flash", "sdpa"] = adjustable(
        "auto",
        "Kernel for shared-prompt attention. flash is flash-attn's or torch's. auto takes the "
        "first that agrees with stock attention, and trains on padded rows if none does",
    )
    device: Literal["auto", "cpu"] = adjustable("auto", "auto takes an accelerator if there is one")
    dtype: Literal["auto", "fp32", "bf16"] = revisable(
        "auto",
        "Precision of compute; trained weights and Adam state are always fp32. auto takes bf16 on "
        "GPUs that have it in hardware",
    )
    compile: Literal["auto", "on", "off"] = adjustable(
        "auto",
        "torch.compile for training and decoding. auto: in a training run on a GPU with flash "
        "attention, from 100M parameters on, if it agrees with stock attention",
    )
    recompute: bool = adjustable(False, "Activation checkpointing: run layers again in backward")
    trust_remote_code: bool = adjustable(False, "Run the Python code that comes with a model")


@dataclass
class LoraConfig:
    rank: int = setting(0, "Rank of the policy's and critic's adapters. 0: all weights", least=0)
    alpha: int | None = setting(None, "Adapters scale by alpha / rank. Unset: 2 x rank", least=1)
    targets: list[str] = setting([], "What to adapt, as [q_proj,v_proj]. Unset: all but routers")
    peft_targets: bool = setting(False, "Let peft read lora.targets, which misses many experts")


@dataclass
class TinyConfig:
    layers: int = setting(2, "Layers of the model built when model.path is unset", least=1)
    width: int = setting(64, "Its hidden size; the head size is width / heads", least=2)
    heads: int = setting(8, "Its attention heads", least=1)
    warmup_steps: int = setting(400, "Supervised steps on the answer format alone", least=0)
    format: Literal["countdown", "guess", "calculator"] = setting(
        "countdown", "The recipe whose words and format it is taught"
    )


@dataclass
class DataConfig:
    task: str | None = setting(  # one of tasks.TASKS
        None, "Unset: what a file's rows show themselves to be, and without files, countdown"
    )
    train: list[str] = revisable(  # the files may move: a resumed run compares their contents
        [],
        "Parquet, JSON, JSON Lines, CSV or TSV files, or data sets as NAME[:SUBSET][@SPLIT]. "
        "Unset: countdown and multiply generate their puzzles",
    )
    eval: list[str] = revisable([], "The same, for evaluation. Unset: rows are held out")
    weights: list[float] = setting(
        [], "One for each entry of data.train: its share of the prompts. Unset: by rows", least=0
    )
    curriculum: bool = setting(
        False, "Draw rows by their recent pass rate, so that fewer groups are all right or wrong"
    )
    columns: list[str] = setting(
        [], "Unusual or nested columns, as in [question=Frage,answer=meta.gold]"
    )
    list_answers: Literal["auto", "any", "all", "whole"] = setting(
        "auto",
        "What a gold that is a list of texts asks for: any one, all of them, or the list as it is "
        "written. auto skips the rows in which that is unclear",
    )
    decimal_comma: bool | None = setting(
        None, "Whether an answer like 1,250 has a decimal comma. CSV with semicolons needs it set"
    )
    max_prompt_tokens: int | None = setting(
        None, "Rows with longer prompts are skipped. Unset: whatever fits in the model", least=1
    )
    digits: int = setting(3, "Digits of each factor in multiply", least=1, most=100)
    numbers: list[int] = setting(
        [3, 4], "How many numbers a puzzle has; one entry is drawn for each", least=2, most=6
    )
    min_number: int = setting(1, "Smallest number in a puzzle", least=0)
    max_number: int = setting(99, "Largest number in a puzzle", least=0)
    min_target: int = setting(10, "Smallest target", least=0)
    max_target: int = setting(100, "Largest target", least=0)
    operators: str = setting(
        "+-*/", "Every puzzle can be solved with these. The grader accepts all four regardless"
    )
    prompt: str | None = setting(
        None,
        "Wording with {numbers} and {target} for countdown rows, or {question} for the others. "
        "Unset: the built-in one. A file's own prompt is kept if it says how to mark the answer",
    )
    chat_template: Literal["auto", "on", "off"] = setting(
        "auto",
        "auto applies the tokenizer's template, unless the text has chat markup or an opened "
        "assistant turn already",
    )
    system: str | None = setting(None, "A system prompt, in place of any that a row has")
    template_args: list[str] = setting(
        [], "Variables of the chat template, as [enable_thinking=false]; today=DATE sets its clock"
    )
    choice_answers: Literal["auto", "from_0", "from_1", "text"] = setting(
        "auto",
        "What a number is as a multiple-choice answer: the choice's place, or its text. auto takes "
        "the reading that fits every row",
    )
    transfer: bool = adjustable(
        True, "Whether a run may train on generated puzzles while data.eval holds another task"
    )
    train_on_eval: bool = setting(False, "Do not leave the problems of data.eval out of data.train")


@dataclass
class RolloutConfig:
    backend: Literal["auto", "vllm", "shared", "hf"] = adjustable(
        "auto",
        "Sampler: vLLM, shared-prompt decoding or stock generate. auto takes the first that works",
    )
    prompts: int = setting(32, "Prompts a step, over all ranks", least=1)
    samples: int = setting(8, "Replies to each prompt", least=1)
    max_tokens: int = setting(1024, "Longest reply, in tokens, with any observations", least=1)
    temperature: float = setting(1.0, "Temperature of sampling and of all log-probs", above=0)
    stop: list[str] = setting(["</answer>"], "Strings that end a turn and stay part of it")
    max_batch: int | None = adjustable(
        None,
        "Most replies that a rank decodes at once; on a GPU, fewer if memory is short. Unset: 256, "
        "or up to 1024 with rollout.partial or on a GPU with room for them",
        least=1,
    )
    tensor_parallel_size: int | None = adjustable(
        None,
        "Ranks that share one vLLM engine. Unset: ROLLOUT_TP_SIZE from the environment, else 1",
        least=1,
    )
    vllm_memory: float = adjustable(
        0.4, "vLLM's share of a GPU while it samples; less if training leaves less", above=0, most=1
    )
    static: Literal["auto", "on", "off"] = adjustable(
        "auto",
        "Fixed-shape decoding in the shared sampler, as CUDA graphs on a GPU. auto: on where "
        "graphs can be captured",
    )
    env: str | None = setting(
        None,
        "file.py:Class, or the built-in guess or guess_blind. Each reply gets a Class(row), whose "
        "step(text) returns (observation, reward, done); or a Class() with reset(**row) and "
        "methods as tools, as TRL's environment_factory takes it",
    )
    tools: list[str] = setting(
        [], "What a reply may call: each a file.py:function, or the built-in python or calculator"
    )
    max_turns: int = setting(8, "Most turns of a reply, with rollout.env or tools", least=1)
    max_observation: int = setting(
        512, "Tokens of an observation, beyond which its middle is cut out", least=16
    )
    tool_timeout: float = setting(10.0, "Seconds for one call of a tool", above=0, most=3600)
    workers: int | None = adjustable(
        None,
        "Most tool calls or slow environment steps that a rank runs at once. Unset: its share of "
        "the cores, but at least 8",
        least=1,
    )
    lag: int = setting(
        0, "Step t is sampled with the weights after step t - 1 - lag", least=0, most=1000
    )
    partial: bool = setting(
        False,
        "With lag: write a batch over lag + 1 steps, in pieces of max_tokens / (lag + 1) tokens, "
        "each with the newest weights",
    )

    def is_static_on(self, device_type: str) -> bool:
        return device_type == "cuda" if self.static == "auto" else self.static == "on"

    @property
    def pieces(self) -> int:
        """The steps that write a batch, and so the batches that are written at once."""
        return self.lag + 1 if self.partial else 1

    @property
    def batch_limit(self) -> int:
        return self.max_batch or min(256 * self.pieces, 1024)

    @property
    def has_turns(self) -> bool:
        return bool(self.env or self.tools)

    @property
    def ranks_per_engine(self) -> int:
        text = str(self.tensor_parallel_size or os.environ.get("ROLLOUT_TP_SIZE") or 1).strip()
        require(text.isdecimal() and int(text), f"ROLLOUT_TP_SIZE must be 1 or more, not {text!r}")
        return int(text)


@dataclass
class RewardConfig:
    function: str | None = setting(
        None, "file.py:name of your own grade(reply, row), or of a TRL or verl reward function"
    )
    format: float | None = setting(
        None,
        "Reward for a wrong answer in the right form. Unset: 0.1 in countdown and multiply, and 0 "
        "in math and code",
        least=0,
        most=1,
    )
    timeout: float = setting(
        5.0, "Seconds to compare two math answers, or for one run of a program", above=0, most=3600
    )
    memory_mb: int = revisable(1024, "Memory for a program, or for a call of a tool", least=64)
    unsafe_code: bool = adjustable(
        False,
        "Run the model's programs without bubblewrap, with your files and network open to them",
    )
    model: str | None = setting(
        None,
        "Hub name or folder of a sequence classifier. Its score replaces the grader's reward, or "
        "is the term `model` of reward.terms",
    )
    shuffle: bool = setting(False, "A control: deal each group's rewards out at random")
    terms: list[str] = setting(
        [],
        "Several rewards to add up: each a file.py:name, `task` for the built-in grader, `env` or "
        "`model`. The first that applies to a reply decides whether it is correct",
    )
    weights: list[float] = setting(
        [], "One for each of reward.terms. Unset: all 1", least=-1e6, most=1e6
    )
    sources: list[str] = setting(
        [], "Terms that are only for some sources, as in [judge=poems,judge=essays,task=gsm8k]"
    )
    completions: Literal["auto", "text", "messages", "with_prompt"] = setting(
        "auto",
        "What a function of TRL's gets: text or messages; or one of verl's: text, or with_prompt "
        "before it. auto tries the function at start-up",
    )
    workers: int | None = adjustable(
        None,
        "Most replies that a rank grades at once. Unset: its share of the cores for the built-in "
        "graders, and 1 for a function of yours, which above 1 runs in worker processes",
        least=1,
    )
    check: bool = adjustable(
        True,
        "Refuse a file in which right replies go unpaid, or replies that solve nothing are paid",
    )

    @property
    def functions(self) -> list[str]:
        """The user's own."""
        return [self.function] if self.function else [t for t in self.terms if t not in OWN_TERMS]

    def sources_of(self, term: str) -> set[str]:
        """Those that the term of this name is limited to. Empty: it is for all."""
        pairs = (entry.partition("=") for entry in self.sources)
        return {source.strip() for name, _, source in pairs if name.strip() == term}

    def applies(self, term: str, source: str) -> bool:
        return source in (self.sources_of(term) or {source})


Advantage = Literal["grpo", "centered", "rloo", "maxrl", "batch", "reinforce", "gae", "none"]


@dataclass
class AlgoConfig:
    advantage: Advantage = setting(
        "grpo",
        "R minus the group's mean, over its std (grpo), 1 (centered), its mean (maxrl) or the std "
        "of the step's such differences (batch); R minus the others' mean (rloo); the rewards to "
        "come (reinforce); GAE, with a critic; or none, to learn from teacher.path alone",
    )
    whiten: bool = setting(False, "Scale advantages to mean 0 and variance 1 over a step's tokens")
    gamma: float = setting(1.0, "Discount for each token, for reinforce and gae", least=0, most=1)
    gae_lambda: float = setting(1.0, "GAE's lambda", least=0, most=1)

    loss: Literal["clip", "cispo", "sapo", "dppo", "sft"] = setting(
        "clip",
        "PPO's clipped surrogate; log-probs weighted by the clipped ratio (cispo); a soft gate for "
        "the clip (sapo); a mask on the change in probability (dppo); or cross-entropy on the "
        "rows' own replies, with no sampling (sft)",
    )
    ratio: Literal["token", "reply"] = setting(
        "token", "The ratio to the old policy: each token's own, or their geometric mean (GSPO)"
    )
    clip_low: float = setting(0.2, "The ratio is clipped below 1 - clip_low", least=0, most=1)
    clip_high: float = setting(0.2, "The ratio is clipped above 1 + clip_high", least=0)
    average: Literal["reply", "token", "constant", "sum", "group"] = setting(
        "reply",
        "The loss is the mean over replies of their tokens' mean (reply), their sum (sum) or "
        "their sum over rollout.max_tokens (constant); the mean over all tokens; or the mean over "
        "groups of their tokens' mean",
    )
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus", least=0)
    importance_cap: float | None = setting(
        None, "Weight tokens by trainer's / sampler's probability, up to this. Often 2", above=0
    )
    minibatches: int = setting(1, "Updates an epoch, each on its share of the replies", least=1)
    epochs: int = setting(1, "Passes over a rollout", least=1)

    kl_coef: float = setting(0.0, "Weight of the KL term. At 0 no reference is loaded", least=0)
    kl_estimator: Literal["k1", "k2", "k3"] = setting(
        "k3", "In the loss, k1's gradient is zero on average: it belongs in the reward"
    )
    kl_in: Literal["loss", "reward"] = setting("loss", "Where the KL term goes")
    kl_target: float | None = setting(
        None, "Adapt kl_coef so that the KL a token approaches this. Unset: fixed", above=0
    )
    kl_horizon: int = setting(10_000, "Replies over which kl_coef adapts by up to 20%", least=1)
    kl_stop: float | None = setting(
        None,
        "End a step's policy updates once the KL a token from the old policy passes this",
        above=0,
    )

    value_clip: float | None = setting(0.5, "Clip on the change of the critic's values", above=0)
    critic_warmup: int = setting(0, "Steps at the start in which only the critic learns", least=0)

    dynamic_sampling: bool = setting(
        False, "Drop groups that are all right or all wrong, and draw more prompts instead"
    )
    max_rounds: int = setting(
        10, "Most draws of rollout.prompts a step; then it trains on what it has", least=1
    )
    overlong_buffer: float = setting(
        0.0, "Share of rollout.max_tokens, at its end, that is penalised. 0: none", least=0, most=1
    )
    overlong_penalty: float = setting(0.5, "That penalty at rollout.max_tokens", least=0)
    mask_cut_off: bool = setting(False, "Leave replies that were cut off out of the losses")
    drop_tied: bool = setting(False, "Leave groups whose rewards are all equal out of the losses")

    dual_clip: float | None = setting(
        None, "Where the advantage is negative, the ratio counts up to this. Often 3", above=1
    )
    importance_range: list[float] = setting(
        [], "Weight by trainer's / sampler's probability if in [low,high], and else by 0", least=0
    )
    importance_level: Literal["token", "reply"] = setting(
        "token", "Whether that is each token's probability, or its whole reply's"
    )
    sapo_tau: list[float] = setting(
        [1.0, 1.05], "Steepness of SAPO's gate, for positive and for negative advantages", above=0
    )
    dppo_divergence: Literal["tv", "kl"] = setting(
        "tv", "How DPPO measures a token's change in probability: total variation or KL"
    )
    dppo_delta: float = setting(0.15, "DPPO masks beyond this change. For kl, often 0.05", above=0)

    @property
    def is_supervised(self) -> bool:
        return self.loss == "sft"

    @property
    def uses_rewards(self) -> bool:
        return self.advantage != "none" and not self.is_supervised

    @property
    def compares_replies(self) -> bool:
        """Whether the advantage is one number a reply, from the rewards of its group."""
        return self.uses_rewards and self.advantage not in ("reinforce", "gae")


@dataclass
class CriticConfig:
    path: str | None = setting(
        None,
        "What the critic starts from: a causal LM or a reward model with the policy's "
        "vocabulary. Unset: the policy's first weights",
    )
    lr: float | None = setting(None, "Its learning rate. Unset: optim.lr", least=0)


@dataclass
class TeacherConfig:
    path: str | None = setting(
        None, "Hub name or folder of a model to distil from. It needs the policy's vocabulary"
    )
    coef: float = setting(
        1.0, "Each token's advantage gains this times the teacher's log-prob less its own", least=0
    )


@dataclass
class OptimConfig:
    lr: float = setting(1e-6, "AdamW's learning rate", least=0)
    warmup_steps: int = setting(0, "Steps over which learning rates rise from 0", least=0)
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How they fall to 0 between the warm-up and the end of the run"
    )
    betas: list[float] = setting([0.9, 0.999], "AdamW's two decay rates", least=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay", least=0)
    max_grad_norm: float = setting(1.0, "The gradient is clipped to this norm", above=0)
    micro_batch_tokens: int | None = adjustable(
        None,
        "Most tokens in a pass of training or prefill. Bounds memory and never changes the result. "
        "Unset: 1024 on a CPU, and on a GPU as many as fit, from 1024 to 16384",
        least=1,
    )


@dataclass
class ParallelConfig:
    shard: Literal["none", "optimizer", "full"] = adjustable(
        "none",
        "What the ranks split among them: nothing, Adam's state (ZeRO-1), or weights and gradients "
        "too (FSDP2)",
    )
    reshard: bool = adjustable(
        True,
        "With full: drop a layer's gathered weights after each use (ZeRO-3). false keeps them "
        "through an update (ZeRO-2)",
    )
    defer_reduce: bool = adjustable(
        False, "With full: hold whole gradients and sum them once an update, not once a micro-batch"
    )
    within_node: bool = adjustable(False, "With full: shard within a node, replicate across nodes")
    offload: bool = adjustable(False, "With full: weights, gradients and Adam in host memory")
    reduce_dtype: Literal["fp32", "bf16"] = adjustable(
        "fp32", "Precision in which gradients are sent and summed"
    )
    bucket_mb: float = adjustable(
        32.0,
        "Gradients, or weights for sampler ranks, sent at once. Sharded gradients go by layer",
        above=0,
    )
    data_parallel_size: int | None = adjustable(
        None,
        "Checked against ranks / rollout.tensor_parallel_size, the number of samplers",
        least=1,
    )
    sampler_ranks: int = adjustable(
        0,
        "How many of the ranks, the last ones, only sample and grade. With rollout.lag, they do so "
        "while the others train",
        least=0,
    )
    tensor: int = adjustable(
        1, "Ranks that share each layer in training. With full, such groups shard it too", least=1
    )
    pipeline: int = adjustable(
        1, "Stages that the layers are split into in training, each on its own ranks", least=1
    )

    @property
    def splits_layers(self) -> bool:
        return self.tensor > 1 or self.pipeline > 1

    @property
    def splits_weights(self) -> bool:
        return self.shard == "full" or self.splits_layers

    def in_effect(self) -> "ParallelConfig":
        """Split layers are always under FSDP, where ZeRO-1 is to stay whole through an update."""
        if self.shard == "optimizer" and self.splits_layers:
            return replace(self, shard="full", reshard=False, defer_reduce=True)
        return self


@dataclass
class EvalConfig:
    every: int = revisable(
        25,
        "Steps between evaluations, which also run before the first step and after the "
        "last. 0: none",
        least=0,
    )
    size: int | None = setting(
        None,
        "Most problems to evaluate on. Unset: all of data.eval, or else 256. At most a tenth of "
        "data.train is held out",
        least=1,
    )
    per_source: bool = setting(
        True, "Split eval.size equally among the sources. false chooses among all their rows"
    )
    samples: int = revisable(0, "Sampled replies a problem, for avg@k, pass@k and maj@k", least=0)
    temperature: float | None = revisable(None, "Their temperature. Unset: rollout's", above=0)
    top_p: float = revisable(1.0, "Their top-p", above=0, most=1)
    top_k: int = revisable(0, "Their top-k. 0: none", least=0)
    problem: str | None = adjustable(
        None, "evaluate.py: answer only this question, or puzzle like '3 7 12 = 16'"
    )


@dataclass
class SaveConfig:
    every: int = adjustable(
        50,
        "Steps between checkpoints; the last step gets one too. 0: none, but final/ is written",
        least=0,
    )
    keep: int | None = adjustable(
        None, "How many of the newest checkpoints to keep. Unset: as the run began, or 2", least=1
    )
    best: bool = adjustable(
        False, "Also keep that of the best held-out accuracy, whose score is then optimistic"
    )


@dataclass
class LogConfig:
    samples: int = adjustable(4, "Groups of replies a step written to samples.jsonl", least=0)
    show_every: int = adjustable(25, "Steps between sample replies on the screen. 0: none", least=0)
    tensorboard: bool = adjustable(False, "Write the metrics to tensorboard/ too")
    wandb: str | None = adjustable(None, "Send the metrics to this Weights & Biases project")


@dataclass
class Config:
    seed: int = setting(0, "Decides the prompts, the replies and the tiny model's weights")
    steps: int = revisable(500, "A step is one rollout and its updates", least=1)
    out: str | None = adjustable(
        None, "Run folder. Unset: a new one under runs/. If it holds a run, that run resumes"
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    tiny: TinyConfig = field(default_factory=TinyConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    save: SaveConfig = field(default_factory=SaveConfig)
    log: LogConfig = field(default_factory=LogConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)

    @property
    def terms(self) -> dict[str, float]:
        """All that the reward is the sum of, each with its weight."""
        reward, env = self.reward, self.rollout.env
        listed = reward.terms or [reward.function or (ENV_TERM if env else TASK_TERM)]
        terms = dict(zip(listed, reward.weights or [1.0] * len(listed), strict=True))
        if env and ENV_TERM not in terms:
            terms = {ENV_TERM: 1.0} | terms
        if reward.model and not reward.terms:  # the grader then only says what is correct
            terms = dict.fromkeys(terms, 0.0) | {MODEL_TERM: 1.0}
        return terms

    @property
    def grades_by_task(self) -> bool:
        """Whether the built-in graders have a say, so that rows must suit them."""
        return TASK_TERM in self.terms

    @property
    def own_code(self) -> list[str]:
        """The user's graders, environment and tools."""
        named = [self.rollout.env or "", *self.rollout.tools]
        return self.reward.functions + [spec for spec in named if ":" in spec]


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The dotted key, field and value of every setting in a config."""
    for spec in fields(section):
        value = getattr(section, spec.name)
        if is_dataclass(value):
            yield from settings(value, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, spec, value


def require(condition: object, problem: str) -> None:
    if not condition:
        raise UserError(problem)


def check_choice(key: str, value: object, options: Collection[str]) -> None:
    require(value in options, f"{key} must be one of {', '.join(options)}, not {value!r}")


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is the same on every machine and unrelated to that of other parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def validate(config: Config) -> None:
    check_bounds(config)
    check_data(config)
    check_reward(config)
    check_turns(config)
    check_objective(config)
    check_loss(config)
    check_dependent_settings(config)
    betas = config.optim.betas
    require(len(betas) == 2 and max(betas) < 1, "optim.betas must be two numbers below 1")
    if config.model.path is None:
        require(
            config.tiny.width % (2 * config.tiny.heads) == 0,
            "tiny.width must be a multiple of 2 x tiny.heads: rotary positions need an even "
            "head size",
        )
        if config.data.chat_template == "on":
            raise UserError("data.chat_template is on, but the tiny model has no chat template")


def check_bounds(config: Config) -> None:
    for key, spec, value in settings(config):
        least, above, most = (spec.metadata[bound] for bound in ("least", "above", "most"))
        items = value if isinstance(value, list) else [] if value is None else [value]
        for item in items:
            require(item != "", f"{key} cannot be empty text")
            require(least is None or item >= least, f"{key} must be at least {least}, not {item}")
            require(above is None or item > above, f"{key} must be above {above}, not {item}")
            require(most is None or item <= most, f"{key} must be at most {most}, not {item}")


def check_data(config: Config) -> None:
    data = config.data
    require(data.numbers, "data.numbers needs at least one entry, such as [3]")
    require(data.min_number <= data.max_number, "data.min_number is above data.max_number")
    require(data.min_target <= data.max_target, "data.min_target is above data.max_target")
    if not set(data.operators) <= set("+-*/"):
        raise UserError(f"data.operators takes characters from +-*/ only, not {data.operators!r}")
    prompt = data.prompt or "{question}"
    if not ("{question}" in prompt or ("{numbers}" in prompt and "{target}" in prompt)):
        raise UserError("data.prompt must contain both {numbers} and {target}, or else {question}")
    if data.weights:
        counts = f"data.weights has {len(data.weights)} entries, and data.train {len(data.train)}"
        require(len(data.weights) == len(data.train), counts)
        require(any(data.weights), "data.weights are all 0")
    require(
        config.algo.uses_rewards or not data.curriculum,
        "data.curriculum goes by rewards, which this objective does not use",
    )
    for entry in data.template_args:
        is_pair = re.match(r"\w+=.", entry)
        require(
            is_pair, f"data.template_args takes entries like enable_thinking=false, not {entry!r}"
        )


def check_reward(config: Config) -> None:
    reward, terms, weights = config.reward, config.reward.terms, config.reward.weights
    for function in reward.functions:
        key = "reward.function" if reward.function else "each of reward.terms but task, env, model"
        is_named = re.fullmatch(rf".+\.py:\w+|{IN_MEMORY}:.*", function)
        require(is_named, f"{key} must have the form file.py:name, not {function!r}")
    require(not (terms and reward.function), "give reward.terms or one reward.function, not both")
    require(reward.model or MODEL_TERM not in terms, "the term `model` needs reward.model")
    require(config.rollout.env or ENV_TERM not in terms, "the term `env` needs rollout.env")
    require(
        not (terms and reward.model) or MODEL_TERM in terms,
        "reward.model would go unused: add the term `model` to reward.terms",
    )
    require(len(set(terms)) == len(terms), "reward.terms repeats a term: give it a weight instead")
    require(
        len(weights) in (0, len(terms)),
        f"reward.weights has {len(weights)} entries, and reward.terms {len(terms)}",
    )
    names = term_names(config.terms)
    for entry in reward.sources:
        name, _, source = map(str.strip, entry.partition("="))
        form = f"TERM=SOURCE, where TERM is one of {', '.join(names)}"
        require(name in names and source, f"reward.sources takes {form}, not {entry!r}")


def term_names(specs: Iterable[str]) -> list[str]:
    """The functions' names; with their places in the list, where a name is taken."""
    names = {spec: spec.rpartition(":")[2] for spec in specs}
    counts = Counter([*OWN_TERMS, *(names[spec] for spec in names if spec not in OWN_TERMS)])
    return [
        f"{name}_{place}" if counts[name] > 1 and spec not in OWN_TERMS else name
        for place, (spec, name) in enumerate(names.items(), 1)
    ]


def check_turns(config: Config) -> None:
    env, tools, reward = config.rollout.env, config.rollout.tools, config.reward
    require(
        re.fullmatch(r".+\.py:\w+|guess|guess_blind", env or "guess"),
        f"rollout.env must have the form file.py:Class, or be guess or guess_blind, not {env!r}",
    )
    for tool in tools:
        require(
            re.fullmatch(r".+\.py:\w+|python|calculator", tool),
            f"each of rollout.tools must be a file.py:function, python or calculator, not {tool!r}",
        )
    require(
        not (env and reward.format) or config.grades_by_task,
        "rollout.env pays the rewards, so reward.format would go unused without the term `task`",
    )


def check_dependent_settings(config: Config) -> None:
    parallel, lora = config.parallel, config.lora
    sharded = {"reshard": not parallel.reshard, "defer_reduce": parallel.defer_reduce}
    sharded |= {"within_node": parallel.within_node, "offload": parallel.offload}
    for name, is_set in sharded.items():
        if is_set:
            require(parallel.shard == "full", f"parallel.{name} needs parallel.shard=full")
    require(config.eval.every or not config.save.best, "save.best needs eval.every above 0")
    require(
        config.rollout.lag or not config.rollout.partial,
        "rollout.partial writes a batch over rollout.lag + 1 steps: set rollout.lag=1 or more",
    )
    backend = config.rollout.backend
    require(
        config.rollout.static != "on" or backend in ("auto", "shared"),
        f"rollout.static=on is a mode of the shared sampler, but rollout.backend is {backend}",
    )
    require(lora.rank or not (lora.alpha or lora.targets), "lora.alpha and targets need lora.rank")


def check_ranks(config: Config, ranks: int, ranks_a_node: int) -> None:
    """Apart from `validate`, because a config does not know how many ranks will run it."""
    size, samplers = config.rollout.ranks_per_engine, config.parallel.data_parallel_size
    apart, kind = config.parallel.sampler_ranks, "rank(s)"
    require(
        apart < ranks,
        f"parallel.sampler_ranks is {apart}, which leaves none of the {ranks} rank(s) to train. "
        "Start more, or set parallel.sampler_ranks=0: the run is the same",
    )
    trainers, stages, tensor = ranks - apart, config.parallel.pipeline, config.parallel.tensor
    require(
        trainers % stages == 0,
        f"parallel.pipeline is {stages}, which does not divide the {trainers} rank(s) that train",
    )
    across, where = trainers // stages, " in a stage" if stages > 1 else ""
    if config.parallel.within_node and ranks_a_node < across:
        require(
            across % ranks_a_node == 0,
            f"parallel.within_node needs as many trainers on every node, but there are {across}"
            f"{where} for nodes of {ranks_a_node}",
        )
        across, where = ranks_a_node, " on a node"
    require(
        across % tensor == 0,
        f"parallel.tensor is {tensor}, which does not divide the {across} rank(s) that "
        f"train{where}",
    )
    if apart:
        ranks, kind = apart, "sampler rank(s)"
    require(
        ranks % size == 0,
        f"rollout.tensor_parallel_size (or ROLLOUT_TP_SIZE) is {size}, which does not divide the "
        f"{ranks} {kind}",
    )
    require(
        samplers in (None, ranks // size),
        f"parallel.data_parallel_size is {samplers}, but {ranks} {kind} at a tensor-parallel size "
        f"of {size} give {ranks // size}",
    )


def check_replies(product: str, count: int) -> None:
    limit = f"over the limit of {MAX_REPLIES:,}"
    require(count <= MAX_REPLIES, f"{product} is {count:,} replies, {limit}")


def check_objective(config: Config) -> None:
    algo, replies = config.algo, config.rollout.prompts * config.rollout.samples
    check_replies("rollout.prompts x rollout.samples", replies)
    for name, is_on in {
        f"algo.advantage={algo.advantage}": algo.compares_replies,
        "algo.dynamic_sampling": algo.dynamic_sampling,
        "algo.drop_tied": algo.drop_tied,
        "data.curriculum": config.data.curriculum,
        "reward.shuffle": config.reward.shuffle,
    }.items():
        require(
            not is_on or config.rollout.samples >= 2,
            f"rollout.samples must be at least 2: {name} works among the replies to one prompt",
        )
    for name, is_set in {
        "algo.critic_warmup": algo.critic_warmup > 0,
        "algo.gae_lambda": algo.gae_lambda != 1,
        "critic.path": config.critic.path is not None,
    }.items():
        require(not is_set or algo.advantage == "gae", f"{name} needs algo.advantage=gae")
    require(
        algo.gamma == 1 or algo.advantage in ("reinforce", "gae"),
        "algo.gamma needs algo.advantage=reinforce or gae: the others score a reply as a whole",
    )
    require(
        algo.minibatches <= replies,
        f"algo.minibatches is {algo.minibatches}, but rollout.prompts x rollout.samples gives "
        f"only {replies} replies a step",
    )
    require(
        algo.kl_stop is None or algo.minibatches * algo.epochs > 1,
        "algo.kl_stop needs several updates a step: raise algo.minibatches or algo.epochs",
    )
    if algo.kl_target is not None:
        require(algo.kl_coef > 0, "algo.kl_target needs an algo.kl_coef above 0 to start from")
        if algo.kl_horizon < replies:
            raise UserError(f"algo.kl_horizon must be at least the replies in a step ({replies})")
    penalised = algo.overlong_buffer or (algo.kl_coef and algo.kl_in == "reward")
    require(
        algo.advantage != "maxrl" or not (penalised or config.reward.model),
        "algo.advantage=maxrl divides by the mean reward, so it cannot take the negative rewards "
        "of reward.model, algo.overlong_buffer or algo.kl_in=reward",
    )


def check_loss(config: Config) -> None:
    """Refuse a setting that the chosen loss would pass over."""
    algo, usual = config.algo, AlgoConfig()
    changed = [name for name, value in vars(algo).items() if value != getattr(usual, name)]
    losses = {"dual_clip": "clip", "sapo_tau": "sapo"}
    losses |= {"dppo_divergence": "dppo", "dppo_delta": "dppo"}
    for name in losses.keys() & changed:
        require(algo.loss == losses[name], f"algo.{name} needs algo.loss={losses[name]}")
    require(len(algo.sapo_tau) == 2, "algo.sapo_tau must be two numbers, as [1,1.05]")
    require(algo.loss != "dppo" or algo.ratio == "token", "algo.loss=dppo needs algo.ratio=token")
    if bounds := algo.importance_range:
        is_range = len(bounds) == 2 and bounds[0] < 1 < bounds[1]
        require(is_range, "algo.importance_range must be two numbers around 1, as [0.5,5]")
        require(not algo.importance_cap, "give algo.importance_cap or importance_range, not both")
    else:
        require(algo.importance_level == "token", "algo.importance_level needs importance_range")
    if algo.is_supervised:
        read = ("loss", "average", "minibatches", "epochs")
        idle = [f"algo.{name}" for name in changed if name not in read]
        others = {
            "teacher.path": config.teacher.path,
            "reward.shuffle": config.reward.shuffle,
            "rollout.lag": config.rollout.lag,
            "parallel.sampler_ranks": config.parallel.sampler_ranks,
        }
        idle += [name for name, value in others.items() if value]
        require(not idle, f"supervised steps have no use for {', '.join(idle)}: see algo/sft")
    elif algo.advantage == "none":
        for name in {"whiten", "overlong_buffer", "kl_in"}.intersection(changed):
            raise UserError(f"algo.{name} acts on rewards, which algo.advantage=none does not use")
