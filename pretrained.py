"""Load and save Hugging Face models, with errors that name the setting at fault."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from config import Config, UserError, require
from model import Policy

transformers.logging.disable_progress_bar()


class Source(NamedTuple):
    path: str  # a hub name or a folder
    key: str = "model.path"  # the setting that names it
    trusted: bool = False  # whether code that comes with it may run

    @classmethod
    def of(cls, config: Config, key: str, path: str) -> "Source":
        return cls(os.path.expanduser(path), key, config.model.trust_remote_code)


def load(kind: Any, source: Source, **options: Any) -> Any:
    path, key, trusted = source
    require(
        not Path(path).is_dir() or Path(path, "config.json").is_file(),
        f"{key}: {path} holds no config.json. A run's model is in its final/ folder",
    )
    try:
        return kind.from_pretrained(path, trust_remote_code=trusted, **options)
    except Exception as error:  # transformers, the hub and safetensors each have their own types
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own. To run that, set model.trust_remote_code=true"
        raise UserError(f"{key}: cannot load {path}: {cause}") from error


def context_length(source: Source) -> int | None:
    length = getattr(load(AutoConfig, source).get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def load_tokenizer(source: Source) -> Any:
    load(AutoConfig, source)  # if the model is missing, this has the clearer error
    tokenizer = load(AutoTokenizer, source)
    # Without its files, a tokenizer may come up empty instead of failing.
    has_words = tokenizer.encode("1", add_special_tokens=False)
    require(has_words, f"{source.key}: {source.path} has no tokenizer")
    return tokenizer


def load_weights(kind: Any, source: Source) -> Any:
    lm, report = load(kind, source, dtype=torch.float32, output_loading_info=True)
    # transformers would make them up, differently on every rank.
    missing = ", ".join(sorted(report["missing_keys"])[:3])
    require(not missing, f"{source.key}: {source.path} lacks weights, such as {missing}")
    if getattr(lm.config.get_text_config(), "attn_logit_softcapping", None):
        lm.set_attn_implementation("eager")  # stock SDPA drops the cap or refuses it
    return lm


def is_classifier(source: Source) -> bool:
    names = load(AutoConfig, source).architectures or []
    return any(name.endswith("ForSequenceClassification") for name in names)


def load_policy(source: Source, device: torch.device, dtype: torch.dtype) -> Policy:
    return Policy(load_weights(AutoModelForCausalLM, source).to(device), dtype)


@contextmanager
def without_sampling_defaults(lm: Any) -> Iterator[None]:
    """Hide the checkpoint's top-k, penalties and the like, which fill any option left unset."""
    defaults, lm.generation_config = lm.generation_config, GenerationConfig()
    try:
        yield
    finally:
        lm.generation_config = defaults


def save_pretrained(
    policy: Policy, tokenizer: Any, folder: Path, weights: dict[str, torch.Tensor] | None = None
) -> None:
    """`weights` take the place of the model's parameters, which may be shards or have adapters."""
    if weights is not None:
        buffers = dict(policy.lm.named_buffers())
        weights = weights | {
            name: buffers[name] for name in policy.lm.state_dict() if name in buffers
        }
    # transformers loads generation configs that it refuses to save, such as top_k without
    # do_sample. That must not cost a run its model.
    with without_sampling_defaults(policy.lm):
        policy.lm.save_pretrained(folder, state_dict=weights)
    policy.lm.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
