"""LoRA: which weights get peft's adapters, their products, and the weights with them added in."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.core_model_loading import revert_weight_conversion

import distributed
from config import LoraConfig, UserError, require
from model import Network
from support.precision import ALIGNMENT, LINEAR, is_experts

ADAPTER = "default"
FUSED = "gate_up_proj"  # the experts' gate_proj and up_proj, in one matrix
PRODUCTS = ("linear", "matmul", "mm", "bmm", "_grouped_mm", "grouped_mm_fallback")


def add_adapters(network: Network, config: LoraConfig, seed: int) -> None:
    """Freeze the model, and give it peft's adapters in place. They start as no change."""
    inject(network.lm, settings_for(network.lm, config), seed)
    network.lm.eval()
    for parameter in network.trainable():  # peft gives them the precision of their layer
        parameter.data = parameter.data.float()
    for layer in adapted_layers(network).values():
        if hasattr(layer, "parameter_name"):
            layer.forward = MethodType(forward_apart, layer)
    ends = network.lm.get_input_embeddings(), network.lm.get_output_embeddings()
    if any(hasattr(end, "base_layer") for end in ends):
        raise UserError("lora.targets cannot take the embeddings or the output layer")


def inject(lm: Any, settings: Any, seed: int = 0) -> None:
    with torch.random.fork_rng(devices=[]):  # peft draws on the CPU
        torch.default_generator.manual_seed(seed)
        try:
            import_peft("lora.rank").inject_adapter_in_model(settings, lm, ADAPTER)
        except ValueError as error:
            raise UserError(f"lora.targets: {error}") from None


def import_peft(needed_by: str) -> Any:
    try:
        import peft
    except ImportError as error:
        raise UserError(f"{needed_by} needs peft: pip install peft ({error})") from None
    return peft


# --- Which weights --------------------------------------------------------------------------------
def settings_for(lm: Any, config: LoraConfig) -> Any:
    rank, alpha = config.rank, config.alpha or 2 * config.rank
    settings = import_peft("lora.rank").LoraConfig(r=rank, lora_alpha=alpha)
    if config.peft_targets:
        settings.target_modules = set(config.targets) or "all-linear"
        return settings
    names = chosen_weights(lm, config.targets)
    return aimed(settings, lm, {name: rank * (2 if FUSED in name else 1) for name in names})


def aimed(settings: Any, lm: Any, ranks: dict[str, int]) -> Any:
    """peft's settings for just these weights, each at its own rank but all at one scale."""
    settings = copy.copy(settings)
    settings.target_modules, settings.target_parameters = set(), []
    settings.rank_pattern, settings.alpha_pattern = {}, {}
    for name, rank in ranks.items():
        owner = name.rpartition(".")[0]
        if is_linear(lm.get_submodule(owner)):
            name = owner
            settings.target_modules.add(name)
        else:
            settings.target_parameters.append(name)
        if rank != settings.r:
            settings.rank_pattern[name] = rank
            settings.alpha_pattern[name] = settings.lora_alpha * rank / settings.r
    return settings


def is_linear(module: nn.Module) -> bool:
    """Some routers derive from nn.Linear, but return more than a product."""
    return isinstance(module, LINEAR) and not type(module).__name__.endswith("Router")


def chosen_weights(lm: Any, targets: list[str]) -> list[str]:
    """Those that `targets` name. Without any, all linear layers and experts, but no router."""
    text = set((lm.get_decoder() if hasattr(lm.config, "vision_config") else lm).modules())
    names, default = {}, []  # each weight has a list of the names that it goes by
    for name, weight in lm.named_parameters():
        path, _, kind = name.rpartition(".")
        module, parent = lm.get_submodule(path), lm.get_submodule(path.rpartition(".")[0])
        if module not in text or module is lm.get_output_embeddings():
            continue
        if is_experts(module, weight):
            names[name] = names_of_experts(lm, name, weight) if targets else []
            default.append(name)
        elif {"gate", "router"} & set(path.split(".")):
            names[name] = [path] if kind == "weight" and weight.dim() == 2 else []
        elif is_linear(module) and kind == "weight":
            names[name] = [path]
            # Mamba's kernel may read this weight and never call its layer, so peft refuses it.
            if not (path.endswith(".out_proj") and hasattr(parent, "D")):
                default.append(name)
    named = []
    for target in targets:
        found = [n for n in names if any(f".{own}".endswith(f".{target}") for own in names[n])]
        require(found, f"lora.targets: {target} is no linear layer, expert or router in the blocks")
        named += found
    return named or default


def names_of_experts(lm: Any, name: str, weight: Tensor) -> list[str]:
    """Their own, their parts', and those in the model's files, such as Mixtral's w1, w2 and w3."""
    stored = revert_weight_conversion(lm, {name: torch.empty(weight.shape, device="meta")})
    names = [name, name.replace(FUSED, "gate_proj"), name.replace(FUSED, "up_proj"), *stored]
    # One expert cannot be adapted alone, so its number is no part of a name.
    return [re.sub(r"(?<=experts)\.\d+|\.weight$", "", own) for own in names]


# --- Experts' adapters, apart from their weights --------------------------------------------------
@torch.compiler.disable  # which cannot follow `Adapted` into a grouped product
def forward_apart(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """peft's own would add the change into the weight, where bf16 rounds most of it away."""
    owner, weight = layer.get_base_layer(), layer.get_param()
    left, right, scale = layer.get_delta_factors(ADAPTER)
    if weight.dim() == 2:  # a router's, whose factors peft gives as one expert's, transposed
        left, right = right[0].T, left[0].T
    padding = -left.shape[-1] % ALIGNMENT  # grouped products take no other rank
    left, right = F.pad(left, (0, padding)), F.pad(right * scale, (0, 0, 0, padding))
    vars(owner)[layer.parameter_name] = Adapted(weight, left.contiguous(), right.contiguous())
    try:
        return layer.base_layer(*args, **kwargs)
    finally:
        del vars(owner)[layer.parameter_name]


class Adapted:
    """Stands for `weight + left @ right` in a model's own code, which so keeps its own kernels.

    A product with it is the weight's plus the factors'. Its other methods are the fp32 sum's.
    """

    def __init__(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        self.weight, self.left, self.right = weight, left, right
        self.dtype, self.device, self.shape = weight.dtype, weight.device, weight.shape
        self.requires_grad = left.requires_grad

    def numel(self) -> int:
        return self.weight.numel()

    def __getitem__(self, experts: Any) -> "Adapted":
        return Adapted(self.weight[experts], self.left[experts], self.right[experts])

    def transpose(self, *last_two: int) -> "Adapted":
        return Adapted(*(x.transpose(*last_two) for x in (self.weight, self.right, self.left)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.weight.float() + self.left @ self.right, name)

    @classmethod
    def __torch_function__(
        cls, product: Callable[..., Tensor], _: Any, args: Any, kwargs: Any = None
    ) -> Tensor:
        if product.__name__ not in PRODUCTS:
            raise NotImplementedError(f"LoRA cannot follow a weight through {product.__name__}")
        first, second, *rest = args
        kwargs = kwargs or {}
        if isinstance(first, Adapted):
            base = product(first.weight, second)
            change = product(first.left, product(first.right, second))
        elif product is F.linear:  # which transposes
            base = product(first, second.weight, *rest, **kwargs)
            change = product(product(first, second.right), second.left)
        else:
            base = product(first, second.weight, *rest, **kwargs)
            change = product(first, second.left, *rest, **kwargs)
            change = product(change, second.right, *rest, **kwargs)
        return base.float() + change  # the base is rounded already, so a small change would vanish


# --- The adapted model ----------------------------------------------------------------------------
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
    adapted = {weight_name(*item): item[1] for item in adapted_layers(network.lm).items()}
    for name, parameter in stock_parameters(network.lm).items():
        weight = distributed.whole(parameter, network.device)
        if layer := adapted.get(name):
            weight = weight + adapter_change(layer, network.device)
        yield name, weight


def as_in_files(lm: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A layer at a time, as the model's files hold them: experts may not be fused there, say.

    The buffers that files hold too come last.
    """
    for _, layer in groupby(weights, lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        yield from revert_weight_conversion(lm, dict(layer)).items()
    yield from revert_weight_conversion(lm, saved_buffers(lm)).items()


def saved_buffers(lm: Any) -> dict[str, Tensor]:
    buffers = dict(lm.named_buffers())
    return {stock_name(name): buffers[name] for name in lm.state_dict() if name in buffers}


def weight_name(name: str, layer: Any) -> str:
    """Fused experts have a wrapper for each of their parameters, one inside the other."""
    return stock_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}")


def stock_parameters(lm: nn.Module) -> dict[str, nn.Parameter]:
    return {stock_name(name): p for name, p in lm.named_parameters() if ".lora_" not in name}


def stock_name(name: str) -> str:
    return name.replace(".base_layer", "")


def adapter_change(layer: Any, device: torch.device) -> Tensor:
    """What an adapter adds to its weight. peft computes it, on a copy whose factors are whole."""
    factors = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    whole = {id(p): nn.Parameter(distributed.whole(p, device), False) for p in factors}
    copied = copy.deepcopy(layer, whole | {id(layer.base_layer): layer.base_layer})
    if hasattr(layer, "parameter_name"):  # or peft would round the change as the weight is rounded
        copied.get_param = lambda: torch.empty(0, device=device)
    return copied.get_delta_weight(ADAPTER).to(device, torch.float32)
