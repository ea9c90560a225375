"""peft's adapter folders: merge one into a model as it loads, and write one for a run's adapters.

transformers loads only the text part of some vision-language models, such as Qwen3.5, and under
other names. An adapter may have been made for either.
"""

import copy
import math
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

import lora
from config import require
from lora import ADAPTER

PREFIX = "base_model.model."  # of every name in an adapter's file
TOLERANCE = 1e-3  # of a merge, as a share of the largest logit


def whole_model(lm: Any, config: Any) -> Any:
    """On the meta device. None unless `lm` is only the text part of what `config` describes."""
    if type(config) is type(lm.config) or not hasattr(config, "vision_config"):
        return None
    with torch.device("meta"):
        return transformers.AutoModelForImageTextToText.from_config(config)


def name_of(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def decoder_of(model: Any) -> str:
    """Its name. transformers' `get_decoder` stops short of Llama 4's."""
    return name_of(model, model.get_input_embeddings()).rpartition(".")[0]


def is_tied(lm: Any) -> bool:
    head = lm.get_output_embeddings()  # a classifier has none
    return head is not None and head.weight is lm.get_input_embeddings().weight


# --- Reading --------------------------------------------------------------------------------------
def attached(lm: Any, whole: Any, folder: str) -> Any:
    """peft's model, as the adapter was trained. It changes `lm`'s layers in place."""
    import peft

    weights = peft.load_peft_weights(folder, device="cpu")
    settings, model = peft.PeftConfig.from_pretrained(folder), lm
    fit_vocabulary(lm, weights, settings)
    decoder = lm.get_submodule(decoder_of(lm))
    own = tuple(f"{PREFIX}{name_of(lm, part)}." for part in decoder.children())
    if whole and not any(name.startswith(own) for name in weights):
        # The vision tower stays without weights, since the run does not keep it.
        whole.set_submodule(decoder_of(whole), decoder)
        whole.set_output_embeddings(lm.get_output_embeddings())
        model = whole
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        adapted = peft.PeftModel(model, settings)
        missing, unused = adapted.load_adapter(folder, ADAPTER, torch_device="cpu")
    require(not missing, f"its settings call for weights that it lacks, such as {missing[:1]}")
    used = [weights[name] for name in weights.keys() - unused]
    for name in unused:  # peft writes some weights under two names, and so does `save`
        is_copy = name in weights and any(map(weights[name].equal, used))
        require(is_copy, f"neither the model nor its settings have a place for {name}")
    return adapted


def fit_vocabulary(lm: Any, weights: dict[str, Tensor], settings: Any) -> None:
    """To the embeddings that the adapter holds. Its tokenizer says nothing of their padding."""
    layers = filter(None, [lm.get_input_embeddings(), lm.get_output_embeddings()])
    ends = "|".join(name_of(lm, layer).rpartition(".")[2] for layer in layers)
    saved = re.compile(rf"\.({ends})\.(token_adapter\.)?(base_layer\.)?weight$")
    size = len(lm.get_input_embeddings().weight)
    tokens = getattr(settings, "trainable_token_indices", None) or []
    if isinstance(tokens, dict):
        tokens = [token for own in tokens.values() for token in own]
    sizes = [len(weight) for name, weight in weights.items() if saved.search(name)]
    rows = max(sizes or [size, *(token + 1 for token in tokens)])
    if rows != size:
        before = {name: weight.shape for name, weight in lm.named_parameters()}
        with torch.random.fork_rng(devices=[]):
            lm.resize_token_embeddings(rows, mean_resizing=False)
        for name, weight in lm.named_parameters():
            if weight.shape != before[name]:  # so that a row which the adapter lacks shows
                weight.data[before[name][0] :] = math.nan


@torch.no_grad()
def merge(lm: Any, whole: Any, folder: str) -> None:
    """In place, and only if `lm` then computes what peft does with the adapter apart."""
    was_tied = is_tied(lm)
    adapted = attached(lm, whole, folder)
    kind = adapted.active_peft_config.peft_type.value
    require(hasattr(adapted.base_model, "merge_and_unload"), f"{kind} is no change of weights")
    size = lm.config.get_text_config().vocab_size
    ids = torch.linspace(0, min(size, 1000) - 1, 20).long().view(5, 4)
    expected = adapted(input_ids=ids, use_cache=False).logits

    model = adapted.get_base_model()
    if was_tied:  # each end may have a change of its own
        for layer in model.get_output_embeddings().modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.clone())
    with warnings.catch_warnings(action="ignore"):
        adapted.merge_and_unload()
    if model is whole:
        lm.set_output_embeddings(whole.get_output_embeddings())
    if was_tied:
        head, embeddings = lm.get_output_embeddings(), lm.get_input_embeddings()
        if head.weight.equal(embeddings.weight):
            head.weight = embeddings.weight
        for config in (lm.config, lm.config.get_text_config()):
            config.tie_word_embeddings = is_tied(lm)

    for name, weight in lm.requires_grad_(True).named_parameters():
        require(not weight.isnan().any(), f"it lacks the added tokens' rows of {name}, or has NaN")
    found = lm(input_ids=ids, use_cache=False).logits
    gap = (found - expected).abs().flatten(1).amax(1).median()  # rounding may reroute one row
    require(
        gap <= TOLERANCE * expected.abs().max(),
        f"the logits would be {gap:.2g} off those that peft computes with the adapter apart",
    )


# --- Writing --------------------------------------------------------------------------------------
def lora_layers(lm: Any) -> dict[str, Any]:
    """Those whose factors can be joined with others, by the names of their weights."""
    from peft.tuners.lora import Linear, ParamWrapper

    return {
        lora.weight_name(name, layer): layer
        for name, layer in lm.named_modules()
        if isinstance(layer, Linear | ParamWrapper) and layer is not lm.get_output_embeddings()
    }


def joined(layers: list[Any], scale: float) -> tuple[Tensor, Tensor]:
    """A and B of one adapter at `scale` that does what these do together. Their ranks add up."""
    a, b = [], []
    for layer in layers:
        experts = getattr(layer, "num_experts", 1)
        a.append(layer.lora_A[ADAPTER].weight.unflatten(0, (experts, -1)))
        own = layer.lora_B[ADAPTER].weight * (layer.scaling[ADAPTER] / scale)
        b.append(own.unflatten(1, (-1, experts)))
    return torch.cat(a, dim=1).flatten(0, 1), torch.cat(b, dim=1).flatten(1)


def unexplained(lm: Any, base: Any, layers: dict[str, Any]) -> dict[str, Tensor]:
    """The frozen weights of `lm` that are not those of `base` with these adapters added."""
    found = {}
    for name, weight in lm.named_parameters(remove_duplicate=False):
        if ".lora_" not in name:
            name = lora.stock_name(name)
            expected = base.get_parameter(name).float()
            if name in layers:
                expected = expected + lora.adapter_change(layers[name], weight.device)
            if weight.shape != expected.shape or not weight.allclose(expected, atol=1e-7):
                found[name] = weight
    return found


@torch.no_grad()
def save(
    lm: Any, base: Any, first: Any, whole: Any, path: str, dtype: torch.dtype, folder: Path
) -> None:
    """One adapter that turns `base`, the model at `path`, into `lm`. It changes `base`.

    `first` is another copy of the base, with the adapter that the run began from, or None.
    """
    settings, own = lm.peft_config[ADAPTER], lora_layers(lm)
    earlier = lora_layers(first) if first else {}
    changed = unexplained(lm, base, earlier) if first else {}
    layers = {name: [layer] for name, layer in own.items()}
    for name in sorted(earlier.keys() - changed.keys()):
        layers.setdefault(name, []).append(earlier[name])

    # Within the decoder, the text part and the whole model have the same names.
    root = f"{decoder_of(base)}." if whole else ""
    ranks = {n.removeprefix(root): sum(x.r[ADAPTER] for x in layers[n]) for n in layers}
    settings = lora.aimed(settings, base.get_submodule(root[:-1]), ranks)
    settings.base_model_name_or_path = path
    settings.task_type, settings.inference_mode = "CAUSAL_LM", True
    lora.inject(base, copy.deepcopy(settings))  # for peft's own names
    head = name_of(base, base.get_output_embeddings())
    if is_tied(base) and not is_tied(lm):  # only in this way does peft untie them
        settings.modules_to_save = [head]
        changed[f"{head}.weight"] = lm.get_output_embeddings().weight
    settings.save_pretrained(folder)

    weights: dict[str, Tensor] = {}
    for name, layer in lora.adapted_layers(base).items():
        a, b = joined(layers[lora.weight_name(name, layer)], layer.scaling[ADAPTER])
        weights |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    for name, _ in base.named_parameters(remove_duplicate=False):
        if lora.stock_name(name) in changed:
            weights[name] = changed[lora.stock_name(name)]
    if whole:  # peft renames nothing, and only warns if no name fits
        twins = {root: f"{decoder_of(whole)}.", head: name_of(whole, whole.get_output_embeddings())}
        for old, new in twins.items():
            weights |= {new + n[len(old) :]: w for n, w in weights.items() if n.startswith(old)}
    named = {PREFIX + name: weight.to(dtype, copy=True) for name, weight in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
