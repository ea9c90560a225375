"""Refuse settings that are out of bounds or cannot work together. Needs no model or ranks."""

import re

from config import Config, require, settings


def validate(config: Config) -> None:
    check_bounds(config)
    check_data(config)
    check_objective(config)
    check_dependent_settings(config)
    betas = config.optim.betas
    require(len(betas) == 2 and max(betas) < 1, "optim.betas must be two numbers below 1")
    if config.model.path is None:
        require(
            config.tiny.width % (2 * config.tiny.heads) == 0,
            "tiny.width must be a multiple of 2 x tiny.heads: rotary positions need an even "
            "head size",
        )
        require(
            config.data.chat_template != "on",
            "data.chat_template is on, but the tiny model has no chat template",
        )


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
    require(
        set(data.operators) <= set("+-*/"),
        f"data.operators takes characters from +-*/ only, not {data.operators!r}",
    )
    if (prompt := data.prompt) is not None:
        require(
            ("{numbers}" in prompt and "{target}" in prompt) or "{question}" in prompt,
            "data.prompt must contain both {numbers} and {target}, or else {question}",
        )
    if (function := config.reward.function) is not None:
        require(
            re.fullmatch(r".+\.py:\w+", function),
            f"reward.function must have the form file.py:name, not {function!r}",
        )


def check_dependent_settings(config: Config) -> None:
    parallel, lora = config.parallel, config.lora
    for name, is_set in {
        "reshard": not parallel.reshard,
        "defer_reduce": parallel.defer_reduce,
        "within_node": parallel.within_node,
        "offload": parallel.offload,
    }.items():
        require(
            not is_set or parallel.shard == "full", f"parallel.{name} needs parallel.shard=full"
        )
    require(lora.rank or not (lora.alpha or lora.targets), "lora.alpha and targets need lora.rank")


def check_ranks(config: Config, ranks: int) -> None:
    """Apart from `validate`, because a config does not know how many ranks will run it."""
    size, samplers = config.rollout.ranks_per_engine, config.parallel.data_parallel_size
    require(
        ranks % size == 0,
        f"rollout.tensor_parallel_size (or ROLLOUT_TP_SIZE) is {size}, which does not divide the "
        f"{ranks} rank(s)",
    )
    require(
        samplers in (None, ranks // size),
        f"parallel.data_parallel_size is {samplers}, but {ranks} rank(s) at a tensor-parallel size "
        f"of {size} give {ranks // size}",
    )


def check_objective(config: Config) -> None:
    algo, replies = config.algo, config.rollout.prompts * config.rollout.samples
    for name, is_on in {
        f"algo.advantage={algo.advantage}": algo.compares_replies,
        "algo.dynamic_sampling": algo.dynamic_sampling,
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
        algo.gamma == 1 or not algo.compares_replies,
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
        require(
            algo.kl_horizon >= replies,
            f"algo.kl_horizon must be at least the replies in a step ({replies})",
        )
    penalised = algo.overlong_buffer or (algo.kl_coef and algo.kl_in == "reward")
    require(
        algo.advantage != "maxrl" or not (penalised or config.reward.model),
        "algo.advantage=maxrl divides by the mean reward, so it cannot take the negative rewards "
        "of reward.model, algo.overlong_buffer or algo.kl_in=reward",
    )
