"""Every setting, once. A field's text is its help; `python train.py --help` prints them all.

The defaults suit a pretrained model on TinyZero's puzzles. The recipes in configs/ change them,
and cli.py reads recipes and command lines into these classes.
"""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any, Literal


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
) -> Any:
    """A field with its help and bounds. With `may_change`, a run can resume under another value."""
    about = {"text": text, "least": least, "above": above, "most": most, "may_change": may_change}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=about)
    return field(default=default, metadata=about)


@dataclass
class ModelConfig:
    path: str | None = setting(None, "Hub name or folder. Unset: build and warm up the tiny model")
    attention: Literal["auto", "flash", "sdpa"] = setting(
        "auto",
        "Kernel for shared-prompt attention. auto takes the first that agrees with stock "
        "attention, and trains on padded rows if neither does",
        may_change=True,
    )
    device: Literal["auto", "cpu"] = setting(
        "auto", "auto takes the accelerator if there is one", may_change=True
    )
    dtype: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "Precision of compute; weights and Adam state are always fp32. auto takes bf16 on GPUs "
        "that have it in hardware",
        may_change=True,
    )


@dataclass
class TinyConfig:
    layers: int = setting(2, "Layers of the model built when model.path is unset", least=1)
    width: int = setting(64, "Its hidden size; the head size is width / heads", least=2)
    heads: int = setting(8, "Its attention heads", least=1)
    warmup_steps: int = setting(400, "Supervised steps on the answer format alone", least=0)


@dataclass
class DataConfig:
    task: Literal["countdown"] = setting("countdown", "The task")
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
        None, "Prompt text, in which {numbers} and {target} are filled in. Unset: the built-in one"
    )
    chat_template: Literal["auto", "on", "off"] = setting(
        "auto",
        "auto applies the tokenizer's template, unless the text has chat markup or an opened "
        "assistant turn already",
    )


@dataclass
class RolloutConfig:
    backend: Literal["auto", "shared", "hf"] = setting(
        "auto",
        "Sampler: shared-prompt decoding or stock generate. auto takes the first that works",
        may_change=True,
    )
    prompts: int = setting(32, "Prompts a step, over all ranks", least=1)
    samples: int = setting(8, "Replies to each prompt", least=1)
    max_tokens: int = setting(1024, "Longest reply, in tokens", least=1)
    temperature: float = setting(1.0, "Temperature of sampling and of all log-probs", above=0)
    stop: list[str] = setting(["</answer>"], "Strings that end a reply and stay part of it")
    max_batch: int = setting(
        256, "Most replies that a rank decodes at once; bounds the cache", least=1, may_change=True
    )


@dataclass
class RewardConfig:
    format: float = setting(0.1, "Reward for a wrong answer in answer tags", least=0, most=1)
    shuffle: bool = setting(False, "A control: deal each group's rewards out at random")


@dataclass
class AlgoConfig:
    advantage: Literal["grpo", "centered", "maxrl"] = setting(
        "grpo", "R minus the group's mean, over its std (grpo), 1 (centered) or its mean (maxrl)"
    )
    average: Literal["reply", "token"] = setting(
        "reply", "What weighs the same in the loss: every reply, or every token"
    )
    minibatches: int = setting(1, "Updates a rollout, each on its share of the prompts", least=1)
    clip_low: float = setting(0.2, "The ratio is clipped below 1 - clip_low", least=0, most=1)
    clip_high: float = setting(0.2, "The ratio is clipped above 1 + clip_high", least=0)
    kl_coef: float = setting(0.0, "Weight of the k3 KL loss. At 0 no reference is loaded", least=0)
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus", least=0)


@dataclass
class OptimConfig:
    lr: float = setting(1e-6, "AdamW's learning rate, constant", least=0)
    betas: list[float] = setting([0.9, 0.999], "AdamW's two decay rates", least=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay", least=0)
    max_grad_norm: float = setting(1.0, "The gradient is clipped to this norm", above=0)
    micro_batch_tokens: int = setting(
        4096,
        "Most tokens in a forward pass. Bounds memory and never changes the result",
        least=1,
        may_change=True,
    )


@dataclass
class EvalConfig:
    every: int = setting(
        25,
        "Steps between greedy evaluations, which also run before the first step and after the "
        "last. 0: none",
        least=0,
        may_change=True,
    )
    size: int = setting(256, "Held-out puzzles to evaluate on", least=1)


@dataclass
class SaveConfig:
    every: int = setting(
        50,
        "Steps between checkpoints; the last step gets one too. 0: none, but final/ is written",
        least=0,
        may_change=True,
    )
    keep: int = setting(2, "How many of the newest checkpoints to keep", least=1, may_change=True)


@dataclass
class LogConfig:
    samples: int = setting(
        4, "Training replies a step written to samples.jsonl", least=0, may_change=True
    )
    show_every: int = setting(
        25, "Steps between sample replies on the screen. 0: none", least=0, may_change=True
    )


@dataclass
class Config:
    seed: int = setting(0, "Decides the prompts, the replies and the tiny model's weights")
    steps: int = setting(500, "A step is one rollout and its updates", least=1, may_change=True)
    out: str | None = setting(
        None,
        "Run folder. Unset: a new one under runs/. If it holds a run, that run resumes",
        may_change=True,
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    tiny: TinyConfig = field(default_factory=TinyConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    save: SaveConfig = field(default_factory=SaveConfig)
    log: LogConfig = field(default_factory=LogConfig)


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


def validate(config: Config) -> None:
    """Refuse values that are out of bounds or cannot work together."""
    for key, spec, value in settings(config):
        least, above, most = (spec.metadata[bound] for bound in ("least", "above", "most"))
        for item in value if isinstance(value, list) else [value]:
            require(item != "", f"{key} cannot be empty text")
            require(least is None or item >= least, f"{key} must be at least {least}, not {item}")
            require(above is None or item > above, f"{key} must be above {above}, not {item}")
            require(most is None or item <= most, f"{key} must be at most {most}, not {item}")

    data, rollout, betas = config.data, config.rollout, config.optim.betas
    require(data.numbers, "data.numbers needs at least one entry, such as [3]")
    require(data.min_number <= data.max_number, "data.min_number is above data.max_number")
    require(data.min_target <= data.max_target, "data.min_target is above data.max_target")
    require(
        set(data.operators) <= set("+-*/"),
        f"data.operators takes characters from +-*/ only, not {data.operators!r}",
    )
    require(
        data.prompt is None or ("{numbers}" in data.prompt and "{target}" in data.prompt),
        "data.prompt must contain both {numbers} and {target}",
    )
    require(
        rollout.samples >= 2,
        "rollout.samples must be at least 2: an advantage compares the replies to one prompt",
    )
    require(
        config.algo.minibatches <= rollout.prompts,
        f"algo.minibatches cannot be more than rollout.prompts ({rollout.prompts})",
    )
    require(len(betas) == 2 and max(betas) < 1, "optim.betas must be two numbers below 1")
    if config.model.path is None:
        require(
            config.tiny.width % (2 * config.tiny.heads) == 0,
            "tiny.width must be a multiple of 2 x tiny.heads: rotary positions need an even "
            "head size",
        )
        require(
            data.chat_template != "on",
            "data.chat_template is on, but the tiny model has no chat template",
        )
