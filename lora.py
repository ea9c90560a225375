"""LoRA: peft's adapters on a network, and its weights with them added in."""

import copy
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
    """Freeze the model, and give it peft's adapters in place. They start as no change."""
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
    for parameter in network.trainable():  # peft gives them the precision of their layer
        parameter.data = parameter.data.float()
    ends = network.lm.get_input_embeddings(), network.lm.get_output_embeddings()
    if any(hasattr(end, "base_layer") for end in ends):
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
    adapted = {  # fused experts have a wrapper for each of their parameters, one inside the other
        stock_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"): layer
        for name, layer in adapted_layers(network.lm).items()
    }
    for name, parameter in stock_parameters(network.lm).items():
        weight = distributed.whole(parameter, network.device)
        if layer := adapted.get(name):
            weight = weight + adapter_change(layer, network.device)
        yield name, weight


def stock_parameters(lm: nn.Module) -> dict[str, nn.Parameter]:
    return {stock_name(name): p for name, p in lm.named_parameters() if ".lora_" not in name}


def stock_name(name: str) -> str:
    return name.replace(".base_layer", "")


def adapter_change(layer: Any, device: torch.device) -> Tensor:
    """What an adapter adds to its weight. peft computes it, on a copy whose factors are whole."""
    factors = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    whole = {id(p): nn.Parameter(distributed.whole(p, device), False) for p in factors}
    copied = copy.deepcopy(layer, whole | {id(layer.base_layer): layer.base_layer})
    return copied.get_delta_weight(ADAPTER).to(device, torch.float32)
