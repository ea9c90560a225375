"""LoRA through peft. Adapters go into the model in place, so all else sees an ordinary network."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import distributed
from config import LoraConfig, UserError
from model import Network

ADAPTER = "default"


def add_adapters(network: Network, config: LoraConfig, seed: int) -> None:
    """Freeze the network's transformers model, and give it adapters that start as no change."""
    try:
        import peft
    except ImportError as error:
        raise UserError(f"lora.rank needs peft: pip install peft ({error})") from None
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=config.targets or "all-linear",
    )
    with torch.random.fork_rng(devices=[]):  # peft draws on the CPU
        torch.default_generator.manual_seed(seed)
        try:
            peft.inject_adapter_in_model(settings, network.lm, ADAPTER)
        except ValueError as error:
            raise UserError(f"lora.targets: {error}") from None
    network.lm.eval()
    lm = network.lm
    if any(
        hasattr(end, "base_layer")
        for end in (lm.get_input_embeddings(), lm.get_output_embeddings())
    ):
        raise UserError("lora.targets cannot take the embeddings or the output layer")


def adapted_layers(network: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in network.named_modules() if hasattr(layer, "lora_A")}


@contextmanager
def adapters_off(network: Network) -> Iterator[None]:
    """The first weights again. peft's own switch changes requires_grad, which FSDP has read."""
    layers = adapted_layers(network).values()
    for layer in layers:
        layer.set_scale(ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)


def merged_weights(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Each weight in turn under its stock name: whole if sharded, and with any adapter added in.

    Every rank must go through all of them.
    """
    adapted, device = adapted_layers(network.lm), network.device
    for name, parameter in network.lm.named_parameters():
        if ".lora_" in name:
            continue
        weight = distributed.whole(parameter, device)
        if layer := adapted.get(name.removesuffix(".base_layer.weight")):
            a, b = (
                distributed.whole(x[ADAPTER].weight, device) for x in (layer.lora_A, layer.lora_B)
            )
            change = layer.scaling[ADAPTER] * b @ a
            weight = weight + (change.T if layer.fan_in_fan_out else change)
        yield name.replace(".base_layer.", "."), weight
