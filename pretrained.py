"""Load and save Hugging Face models, with errors that name the setting at fault."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from config import UserError, require
from model import Policy

transformers.logging.disable_progress_bar()


def load(kind: Any, path: str, key: str, **options: Any) -> Any:
    """`kind.from_pretrained`, for the hub name or folder in the setting `key`."""
    path = os.path.expanduser(path)
    require(
        not Path(path).is_dir() or Path(path, "config.json").is_file(),
        f"{key}: {path} holds no config.json. A run's model is in its final/ folder",
    )
    try:
        return kind.from_pretrained(path, trust_remote_code=False, **options)
    except Exception as error:  # transformers, the hub and safetensors each have their own types
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"{key}: cannot load {path}: {cause}") from error


def context_length(path: str, key: str = "model.path") -> int | None:
    config = load(AutoConfig, path, key).get_text_config()
    length = getattr(config, "max_position_embeddings", None)
    return length if length and length > 0 else None


def load_tokenizer(path: str, key: str = "model.path") -> Any:
    load(AutoConfig, path, key)  # if the model is missing, this has the clearer error
    tokenizer = load(AutoTokenizer, path, key)
    # Without its files, a tokenizer may come up empty instead of failing.
    require(tokenizer.encode("1", add_special_tokens=False), f"{key}: {path} has no tokenizer")
    return tokenizer


def load_weights(kind: Any, path: str, key: str) -> Any:
    lm, report = load(kind, path, key, dtype=torch.float32, output_loading_info=True)
    # transformers would make them up, differently on every rank.
    missing = sorted(report["missing_keys"])
    require(not missing, f"{key}: {path} lacks weights, such as {', '.join(missing[:3])}")
    if getattr(lm.config.get_text_config(), "attn_logit_softcapping", None):
        lm.set_attn_implementation("eager")  # stock SDPA drops the cap or refuses it
    return lm


def is_classifier(path: str, key: str) -> bool:
    names = load(AutoConfig, path, key).architectures or []
    return any(name.endswith("ForSequenceClassification") for name in names)


def load_policy(path: str, device: torch.device, dtype: torch.dtype) -> Policy:
    return Policy(load_weights(AutoModelForCausalLM, path, "model.path").to(device), dtype)


@contextmanager
def without_sampling_defaults(lm: Any) -> Iterator[None]:
    """Hide the checkpoint's top-k, penalties and the like, which fill any option left unset."""
    defaults, lm.generation_config = lm.generation_config, GenerationConfig()
    try:
        yield
    finally:
        lm.generation_config = defaults


def save_pretrained(policy: Policy, tokenizer: Any, folder: Path) -> None:
    # transformers loads generation configs that it refuses to save, such as top_k without
    # do_sample. That must not cost a run its model.
    with without_sampling_defaults(policy.lm):
        policy.lm.save_pretrained(folder)
    policy.lm.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
