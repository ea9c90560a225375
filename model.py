"""The networks: policy and reference, critic and reward model; their attention, LoRA and loading.

`choose_attention` patches flash or SDPA attention into a network, once it has agreed with the stock
one. Trained weights are fp32; compute may be bf16, and then frozen matrices are too. Dropout is off
throughout, or the policy would differ from itself between sampling and scoring.
"""

import copy
import json
import math
import os
import random
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

import attention
import distributed
from attention import FLASH_KERNELS, Unsupported
from config import Config, LoraConfig, UserError, check_choice, derive_seed, require
from support import fusion, linear, logprobs, spread, tensor_parallel
from support.cli import is_checkpoint
from support.console import say

TOLERANCE = 1e-3  # a fast path may always differ by this; a wrong mask or position lands far above
BF16_SLACK = 4  # or, in either precision, by this many times the stock path's own noise
GRADIENT_SLACK = 12  # a gradient's noise comes from a few near ties, and so varies more
CEILING = 0.25  # but its results by no more than this: those of unrelated weights differ by about 1
NUDGE = {torch.float32: 2**-21, torch.bfloat16: 2**-8}  # relative: a rounding error or a few
KERNELS = {"flash": "flash", "varlen": "torch's flash", "sdpa": "sdpa"}  # in order of preference
LINEAR = (nn.Linear, Conv1D)  # the second is GPT-2's
ADAPTER = "default"
REWARD_BATCH_TOKENS = 4096
WORTH_COMPILING = 1e8  # parameters. A smaller model's passes wait for Python, compiled or not

Pair = tuple[list[int], list[int]]  # the ids of a prompt and of one reply to it


class Head(NamedTuple):
    """What a model does after its output layer: logits = cap * tanh(scale * output / cap)."""

    scale: float
    cap: float


def layers_of(lm: nn.Module) -> list[Any]:
    """The transformer's blocks: the model's largest list of modules."""
    lists = [module for module in lm.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda blocks: sum(map(torch.numel, blocks.parameters()))))


class Network(nn.Module, ABC):
    """A transformers model and the way it is run. It starts on stock attention."""

    def __init__(self, lm: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.lm = lm.eval()
        self.device: torch.device = lm.device  # of compute: offloaded weights rest elsewhere
        self.dtype = dtype
        self.kernel: str | None = None  # a key of KERNELS; None stands for padded rows
        self.stock_attention = lm.config._attn_implementation
        self.vocab_size = lm.config.get_text_config().vocab_size
        self.tensor_group: Any = None  # the ranks that share its layers, under parallel.tensor
        self.row_multiple = 1  # of a packed row's length
        self.is_compiled = False  # see `compiles_this_pass`
        extend_autocast(lm)

    def layers(self) -> list[Any]:
        return layers_of(self.lm)

    def use(self, kernel: str | None) -> None:
        self.kernel = kernel
        if kernel:
            attention.patch(self.lm)
        else:
            self.lm.set_attn_implementation(self.stock_attention)

    @contextmanager
    def using(self, kernel: str | None, dtype: torch.dtype) -> Iterator[None]:
        before = self.kernel, self.dtype
        self.use(kernel)
        self.dtype = dtype
        try:
            yield
        finally:
            self.use(before[0])
            self.dtype = before[1]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def compiles_this_pass(self) -> bool:
        """Only training's. Each other kind of pass would need a compilation and a check too."""
        return self.is_compiled and self.kernel is not None and torch.is_grad_enabled()

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def reply_states(self, pairs: Sequence[Pair]) -> Tensor:
        """The final state just before each reply token, reply after reply: (R, width)."""
        if self.tensor_group:
            return tensor_parallel.pooled(self.run_body, list(pairs), self.tensor_group)
        return self.run_body(pairs)

    def run_body(self, pairs: Sequence[Pair]) -> Tensor:
        # A reply's last token predicts nothing, and its first is predicted by the prompt's last.
        sequences = [prompt + reply[:-1] for prompt, reply in pairs]
        with self.autocast():
            states, paths = self.packed(sequences) if self.kernel else self.padded(sequences)
        index = np.concatenate([paths[i][-len(reply) :] for i, (_, reply) in enumerate(pairs)])
        return states.flatten(0, 1).index_select(0, torch.as_tensor(index, device=self.device))

    def packed(self, sequences: list[list[int]]) -> tuple[Tensor, dict[int, np.ndarray]]:
        """Final states, (1, T, width), and where each sequence's tokens lie among them."""
        layout = attention.Packed(sequences, self.device, self.kernel or "sdpa", self.row_multiple)
        with logprobs.without_products():  # here, so that the start-up comparison covers it
            states = self.states(layout.ids, position_ids=layout.positions, layout=layout)
        logprobs.release_holes(states)
        return states, layout.paths

    def padded(self, sequences: list[list[int]]) -> tuple[Tensor, dict[int, np.ndarray]]:
        """The same on stock attention, (B, L, width). Padding on the right shifts no position."""
        width = max(len(sequence) for sequence in sequences)
        ids = [sequence + [0] * (width - len(sequence)) for sequence in sequences]
        mask = [[1] * len(sequence) + [0] * (width - len(sequence)) for sequence in sequences]
        inputs = torch.tensor([ids, mask], device=self.device)
        paths = {i: i * width + np.arange(len(sequence)) for i, sequence in enumerate(sequences)}
        return self.states(inputs[0], attention_mask=inputs[1]), paths

    @abstractmethod
    def states(self, ids: Tensor, **inputs: Any) -> Tensor:
        """The final states of `ids`, given the model's other inputs."""


class Policy(Network):
    """A causal LM: the policy, or its reference."""

    for_sampling: "Policy | None" = None  # once it is sharded, an `empty_copy` from before

    def __init__(self, lm: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(lm, dtype)
        with self.autocast():
            self.head = measure_head(lm)  # None: only the model itself can compute its logits

    def forward(
        self, pairs: Sequence[Pair], temperature: float = 1.0, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Log-prob and entropy (0 unless asked for) at each reply token, reply after reply."""
        states = self.reply_states(pairs)
        targets = torch.tensor([token for _, reply in pairs for token in reply], device=self.device)
        head, layer = self.head, self.lm.get_output_embeddings()
        if head is None:
            return logprobs.from_logits(states.float() / temperature, targets, with_entropy)

        def logits(*inputs: Tensor) -> Tensor:
            with self.autocast():
                output = finish_logits(linear.fp32_linear(*inputs), head)
            return output if temperature == 1 else output / temperature

        inputs = states.to(self.dtype), *layer.parameters()  # rounded once, and not for each slice
        fuse = self.compiles_this_pass()
        return logprobs.from_states(logits, targets, with_entropy, *inputs, fuse=fuse)

    def states(self, ids: Tensor, **inputs: Any) -> Tensor:
        """What the model feeds to its output layer, which is given nothing to compute instead."""
        if self.head is None:
            with self.fp32_logits():
                return self.lm(input_ids=ids, use_cache=False, **inputs).logits
        captured = []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            captured.append(args[0])
            return args[0][:, :0]

        with self.lm.get_output_embeddings().register_forward_pre_hook(intercept):
            self.lm(input_ids=ids, use_cache=False, **inputs)
        return captured[0]

    def logits(self, states: Tensor) -> Tensor:
        if self.head is None:
            return states.float()
        with self.fp32_logits():
            return finish_logits(self.lm.get_output_embeddings()(states), self.head)

    def fp32_logits(self) -> AbstractContextManager[None]:
        layer = self.lm.get_output_embeddings()
        rounds = type(layer) is nn.Linear and self.dtype != torch.float32
        return linear.replaced({layer: partial(linear.fp32_forward, layer)} if rounds else {})


def finish_logits(output: Tensor, head: Head) -> Tensor:
    scaled = output if head.scale == 1 else output * head.scale
    return scaled if head.cap == math.inf else head.cap * torch.tanh(scaled / head.cap)


@torch.no_grad()
def measure_head(lm: Any) -> Head | None:
    """Find a model's logit scale and cap by passing known values through its last lines.

    Granite, Cohere and Gemma each keep these under another config key, with another meaning.
    """
    layer = lm.get_output_embeddings()
    if type(layer) is not nn.Linear:
        return None
    small, large = 2.0**-10, 2.0**30
    ramp = torch.linspace(-50, 50, layer.out_features, device=lm.device)
    ramp[0], ramp[1] = small, large
    with layer.register_forward_hook(lambda _, __, output: ramp.expand_as(output).clone()):
        ids = torch.zeros((1, 2), dtype=torch.long, device=lm.device)
        logits = lm(input_ids=ids, use_cache=False).logits[0, -1]
    scale, top = logits[0].item() / small, logits[1].item()
    head = Head(scale, cap=top if top < scale * large / 2 else math.inf)
    fits = logits.shape == ramp.shape and logits.allclose(finish_logits(ramp, head), atol=1e-4)
    return head if fits else None


class Critic(Network):
    """PPO's critic: a language model's body with a scalar head."""

    def __init__(self, body: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(body, dtype)
        with torch.no_grad():
            width = self.reply_states([([0], [0])]).shape[-1]
        # Zeros, not random numbers: every rank gets the same head, and the first values are 0.
        self.weight = nn.Parameter(torch.zeros(width, device=self.device))
        self.bias = nn.Parameter(torch.zeros(1, device=self.device))

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        """The value just before each reply token, reply after reply."""
        return self.reply_states(pairs).float() @ self.weight.float() + self.bias

    def states(self, ids: Tensor, **inputs: Any) -> Tensor:
        return self.lm(input_ids=ids, use_cache=False, **inputs).last_hidden_state


class RewardModel:
    """A sequence classifier. It reads text, not ids, so its tokenizer need not be the policy's."""

    def __init__(self, source: "Source", device: torch.device, dtype: torch.dtype) -> None:
        name = f"reward.model: {source.path}"
        require(is_classifier(source), f"{name} is no sequence classifier")
        self.tokenizer = load_tokenizer(source)
        self.model = load_weights(transformers.AutoModelForSequenceClassification, source, dtype)
        self.model.to(device).eval().requires_grad_(False)
        extend_autocast(self.model)
        self.dtype = dtype
        config = self.model.config.get_text_config()
        labels = self.model.config.num_labels
        require(labels <= 2, f"{name} has {labels} labels, and a reward needs 1 or 2")
        if config.pad_token_id is None:
            config.pad_token_id = -1  # nothing is padded, but transformers batches only with one
        limits = [context_length(source), self.tokenizer.model_max_length, 2**31]
        self.limit = min(limit for limit in limits if limit)
        self.tokenizer.truncation_side = "left"  # the answer is at the end
        self.warned_of_length = False

    def encode(self, question: str, reply: str) -> list[int]:
        text, chat = f"{question}\n{reply}", bool(self.tokenizer.chat_template)
        if chat:
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            text = self.tokenizer.apply_chat_template(turns, tokenize=False)
        ids = self.tokenizer.encode(
            text, add_special_tokens=not chat, truncation=True, max_length=self.limit
        )
        if len(ids) == self.limit and not self.warned_of_length:
            self.warned_of_length = True
            say(f"warning: reward.model reads only the last {self.limit} tokens of a longer text")
        return ids

    @torch.no_grad()
    def score(self, exchanges: Sequence[tuple[str, str]]) -> list[float]:
        """For each question and reply, the one logit, or the log-odds of the second label."""
        texts = [self.encode(question, reply) for question, reply in exchanges]
        by_length = defaultdict(list)  # texts of one length need no padding
        for index, ids in enumerate(texts):
            by_length[len(ids)].append(index)
        scores, device = torch.zeros(len(texts)), self.model.device
        for length, indices in by_length.items():
            for batch in torch.tensor(indices).split(max(1, REWARD_BATCH_TOKENS // length)):
                inputs = torch.tensor([texts[index] for index in batch], device=device)
                with torch.autocast(device.type, torch.bfloat16, self.dtype == torch.bfloat16):
                    output = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs))
                logits = output.logits.float().cpu()  # (B, labels)
                scores[batch] = logits[:, 0] if logits.shape[1] == 1 else logits.diff()[:, 0]
        return scores.tolist()


# --- Precision ------------------------------------------------------------------------------------
def is_matrix(module: nn.Module, parameter: Tensor) -> bool:
    """Whether bf16 compute rounds it at every use, so that storing it in bf16 changes no result.

    A linear layer's bias counts too. A norm's weights do not, nor those of an unknown layer.
    """
    is_experts = type(module).__name__.endswith("Experts") and parameter.dim() == 3
    return is_experts or type(module) in (*LINEAR, nn.Embedding)


def matrices(model: nn.Module) -> list[nn.Parameter]:
    owned = [(module, p) for module in model.modules() for p in module.parameters(recurse=False)]
    others = {p for module, p in owned if not is_matrix(module, p)}  # tied ones have two owners
    return [parameter for parameter in model.parameters() if parameter not in others]


def extend_autocast(lm: nn.Module) -> None:
    """To the matrices that it leaves out: embeddings, and the fused experts of a mixture."""
    narrow = set(matrices(lm))
    norms = [m for m in lm.modules() if not narrow.issuperset(m.parameters(recurse=False))]
    for module in lm.modules():
        if type(module) is nn.Embedding:
            module.register_forward_hook(partial(round_embeddings, norms[-1:]))
    if any(parameter.dim() == 3 for parameter in narrow):
        autocast_experts()


def round_embeddings(last_norm: list[nn.Module], _: nn.Module, __: Any, output: Tensor) -> Tensor:
    """They begin the residual stream, which has the norms' precision: fp32, except under FSDP."""
    if not torch.is_autocast_enabled(output.device.type):
        return output
    stream = next((p.dtype for norm in last_norm for p in norm.parameters()), torch.float32)
    return output.to(torch.bfloat16).to(stream)


@cache
def autocast_experts() -> None:
    for device in ("cpu", "cuda"):
        torch.library.register_autocast("aten::_grouped_mm", device, torch.bfloat16)


def narrow_frozen_weights(network: Network) -> None:
    for parameter in matrices(network):
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(network.dtype)


@contextmanager
def narrowed_copy(policy: Policy) -> Iterator[Policy]:
    """For decoding, which would else convert each matrix at each token. All else is shared.

    Adapters stay apart, as in training: merged into a bf16 matrix, small updates would round away.
    """
    wide = [] if policy.dtype == torch.float32 else matrices(policy)
    narrow = {id(p): nn.Parameter(p.data.to(policy.dtype), False) for p in wide}
    shared = {id(x): x for x in (*policy.parameters(), *policy.buffers())} if wide else {}
    try:
        yield copy.deepcopy(policy, shared | narrow) if wide else policy
    finally:  # the copy may have cycles, and the update cannot wait for Python to find them
        for parameter in narrow.values():
            parameter.data = parameter.new_empty(0)


def empty_copy(policy: Policy) -> Policy:
    """Its layers and adapters, for a sampler to fill with whole weights."""
    empty = {id(p): nn.Parameter(p.new_empty(0), False) for p in policy.parameters()}
    return copy.deepcopy(policy, empty)


def precisions(network: Network) -> list[torch.dtype]:
    """To compare in: the run's own, and fp32 if the weights allow, where any fault shows best."""
    is_wide = all(parameter.dtype == torch.float32 for parameter in network.parameters())
    is_wide &= not distributed.units(network)  # FSDP gathers them in the run's precision
    return list(dict.fromkeys([torch.float32] * is_wide + [network.dtype]))


# --- Flash or SDPA --------------------------------------------------------------------------------
def choose_attention(network: Network, requested: str) -> str:
    """Take the first kernel that agrees with stock attention on every rank, and say why."""
    check_choice("model.attention", requested, ("auto", "flash", "sdpa"))
    rejected: list[str] = []
    for kernel in {"auto": KERNELS, "flash": FLASH_KERNELS, "sdpa": ["sdpa"]}[requested]:
        # First by itself: this can fail on one rank, and a comparison may need them all.
        problem = problem_on_any_rank(
            attention.check_can_run, kernel, network.device, network.dtype
        )
        problem = problem or problem_on_any_rank(check_kernel, network, kernel)
        if problem is None:
            network.use(kernel)
            choice = f"{KERNELS[kernel]}, prompts shared (agrees with stock attention)"
            return "; ".join([choice, *rejected])
        if kernel != "varlen" or problem not in rejected[-1]:  # or "not flash" has said it
            rejected.append(f"not {KERNELS[kernel]}: {problem}")
    reasons = "; ".join(rejected)
    require(requested == "auto", f"model.attention={requested} cannot be used: {reasons}")
    return f"stock, on padded rows; {reasons}"


def problem_on_any_rank(check: Callable[..., object], *args: Any) -> str | None:
    problems = []
    try:
        check(*args)
    except Unsupported as error:
        problems.append(str(error))
    except Exception as error:  # a model or library that does not fit can fail in any way
        if distributed.is_out_of_memory(error):
            raise  # a slower path would need more
        problems.append(f"{type(error).__name__}: {error}".splitlines()[0])
    is_awaited = problems and any(
        isinstance(x, Network) and distributed.is_in_pieces(x) for x in args
    )
    with distributed.unless_alone(problems[0]) if is_awaited else nullcontext():
        return next(iter(distributed.gather(problems)), None)


def check_kernel(network: Network, kernel: str) -> None:
    attention.check_can_run(kernel, network.device, network.dtype)
    attention.check_architecture(network.lm.config)
    if not network.lm._can_set_attn_implementation():
        raise Unsupported("the model has attention code of its own")
    with ExitStack() as after:
        for parameter in network.trainable():  # their own gradients would take memory
            after.callback(parameter.requires_grad_(False).requires_grad_)
        for dtype in precisions(network):
            found = probe(network, kernel_in(dtype, kernel), dtype)
            if network.lm._supports_sdpa:  # as loaded by default; eager rounds its scores to bf16
                network.stock_attention = "sdpa"
            compare_with_stock(network, dtype, found, partial(probe, network, None, dtype))


def kernel_in(dtype: torch.dtype, kernel: str | None) -> str | None:
    return "sdpa" if kernel and dtype == torch.float32 else kernel  # flash has no fp32


def probe_pairs(network: Network) -> list[Pair]:
    """Three prompts of different lengths, two that begin alike, with two uneven replies each."""
    rng = random.Random(0)
    ids = range(min(network.vocab_size, 1000))
    opening = rng.choices(ids, k=3)
    prompts = [opening + rng.choices(ids, k=6), opening + rng.choices(ids, k=2), [ids[-1]] * 2]
    return [(prompt, rng.choices(ids, k=length)) for prompt in prompts for length in (5, 2)]


def probe(
    network: Network, kernel: str | None, dtype: torch.dtype, pairs: list[Pair] | None = None
) -> dict[str, Tensor]:
    """The output for a small batch, and a gradient that has come back through every layer."""
    pairs, embeddings = pairs or probe_pairs(network), network.lm.get_input_embeddings()
    learning = [p for p in network.layers()[0].parameters() if p.requires_grad]
    offset = torch.zeros(embeddings.weight.shape[1], device=network.device, requires_grad=True)
    with (
        network.using(kernel, dtype),
        embeddings.register_forward_hook(lambda _, __, x: (x + offset).to(x)),
    ):
        if isinstance(network, Policy):
            name, output = "log-probs", network(pairs, temperature=1.0)[0]
        else:  # not its values: a new critic's are all 0
            name, output = "states", network.reply_states(pairs)[:, :8].float()
        gradients = torch.autograd.grad(output.sum(), [offset, *learning], materialize_grads=True)
    return {name: output.detach(), "gradients": torch.cat([g.flatten() for g in gradients])}


def compare_with_stock(
    network: Network,
    dtype: torch.dtype,
    found: dict[str, Tensor],
    run_stock: Callable[[], dict[str, Tensor]],
    rounds_alike: bool = True,
) -> None:
    """Within a few times the stock path's noise: how far it moves if nudged by a rounding error.

    Its distance from fp32 would be no measure of that. Large biases put bf16 far from fp32, by
    rounding the first layer's queries and keys. Paths that round those alike must still agree, so
    for them the nudges begin after that layer. In fp32, the rounding of scores is what differs.
    """
    nudged, by_layer = network.layers(), rounds_alike and dtype != torch.float32
    if not by_layer:
        nudged = [m for layer in nudged for m in layer.modules() if type(m) in LINEAR]
    generator = torch.Generator().manual_seed(0)

    def nudge(_: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
        x = output[0] if isinstance(output, tuple) else output
        computed = x - inputs[0] if by_layer else x  # a layer only adds to the residual stream
        x = x + computed * (NUDGE[dtype] * torch.randn(x.shape, generator=generator)).to(x)
        return (x, *output[1:]) if isinstance(output, tuple) else x

    stock = run_stock()
    bounds = dict.fromkeys(stock, TOLERANCE)
    for _ in range(3):  # one sample of the noise can be small by chance
        agree = [distance(found[name], stock[name]) <= bounds[name] for name in stock]
        if all(distributed.gather(agree) if distributed.is_in_pieces(network) else agree):
            return
        with ExitStack() as hooks:
            for module in nudged:
                hooks.enter_context(module.register_forward_hook(nudge))
            for name, noisy in run_stock().items():
                noise, is_gradient = distance(noisy, stock[name]), name == "gradients"
                bound = GRADIENT_SLACK * noise if is_gradient else min(BF16_SLACK * noise, CEILING)
                bounds[name] = max(bounds[name], bound)
    if not distributed.is_in_pieces(network):
        compare(found, stock, bounds)
    elif problem := problem_on_any_rank(compare, found, stock, bounds):
        raise Unsupported(problem)


def distance(found: Tensor, expected: Tensor) -> float:
    """The root mean square of the differences, relative to the spread of the values."""
    return ((found - expected).square().mean().sqrt() / expected.std().clamp(min=1e-6)).item()


def compare(found: dict[str, Tensor], exact: dict[str, Tensor], bounds: dict[str, float]) -> None:
    for name, bound in bounds.items():
        error = distance(found[name], exact[name])
        if not error <= bound:  # NaN fails too
            raise Unsupported(f"{name} differ from stock attention's by {error:.1g}")


# --- torch.compile --------------------------------------------------------------------------------
def compile_setting(network: Network, requested: str) -> str:
    """model.compile, with `auto` turned `off` where it would not pay."""
    is_worth_it = network.kernel in FLASH_KERNELS and network.lm.num_parameters() >= WORTH_COMPILING
    return "off" if requested == "auto" and not is_worth_it else requested


def run_layer(network: Network, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if network.compiles_this_pass():
        return fusion.compiled_layer(layer, *args, **kwargs)
    return type(layer).forward(layer, *args, **kwargs)


def choose_compiled(network: Network, config: Config) -> None:
    """Compile training's passes if they then agree with stock attention's, and say which."""
    budget = distributed.token_budget(config.optim.micro_batch_tokens, network.device)
    problem = problem_on_any_rank(check_compiled, network, budget)
    network.is_compiled = problem is None
    if problem is None:
        say("training   compiled (agrees with stock attention)")
    else:
        require(config.model.compile == "auto", f"model.compile=on cannot be used: {problem}")
        say(f"training   not compiled: {problem}")


def check_compiled(network: Network, tokens: int) -> None:
    if network.kernel is None:
        raise Unsupported("it needs shared-prompt attention")
    network.is_compiled, kernel, dtype = True, network.kernel, network.dtype
    # Kernels are tuned for the first size that they meet, so that is a whole micro-batch.
    rng, ids = random.Random(0), range(min(network.vocab_size, 1000))
    many = [(rng.choices(ids, k=2), rng.choices(ids, k=15)) for _ in range(1 + tokens // 16)]
    probe(network, kernel, dtype, many)
    found = probe(network, kernel, dtype)
    compare_with_stock(network, dtype, found, partial(probe, network, None, dtype))


# --- LoRA, recomputation and sharding -------------------------------------------------------------
def prepare_for_training(network: Network, config: Config) -> None:
    """Only after `choose_attention`: FSDP cannot recover from a kernel that fails."""
    parallel, unsplit = config.parallel, None
    if parallel.tensor > 1:
        network.row_multiple = tensor_parallel.ROW_MULTIPLE
        unsplit = last_layer_states(network)
    for layer in network.layers():
        if any(map(spread.is_hollow, layer.parameters())):
            del layer.forward  # which gathered it
    if config.lora.rank:
        add_adapters(network, config.lora, derive_seed("lora", config.seed))
    if parallel.splits_weights and isinstance(network, Policy):
        vars(network)["for_sampling"] = empty_copy(network)  # in this way, it is no submodule
    compiles = compile_setting(network, config.model.compile) != "off" and network.trainable()
    if compiles and not parallel.splits_weights:
        for layer in network.layers():
            layer.forward = partial(run_layer, network, layer)
    if config.model.recompute:
        recompute(network.layers())
    narrow_frozen_weights(network)
    if network.dtype == torch.float32 and parallel.tensor == 1:
        linear.use_onednn(network)
    if parallel.splits_weights:
        distributed.shard(network, parallel)
    if compiles and parallel.splits_weights:
        say("training   not compiled: split layers could not fall back if that failed")
    elif compiles:
        choose_compiled(network, config)
    if unsplit:
        split = partial(last_layer_states, network)
        problem = problem_on_any_rank(
            compare_with_stock, network, network.dtype, unsplit, split, False
        )
        name = network.lm.name_or_path
        require(not problem, f"parallel.tensor: {name} does not work once it is split: {problem}")


@torch.no_grad()
def last_layer_states(network: Network) -> dict[str, Tensor]:
    """For a small batch. Unlike its values, they tell something of a new critic too."""
    pairs, seen = probe_pairs(network), []
    with network.layers()[-1].register_forward_hook(lambda _, __, output: seen.append(output)):
        network(pairs)
    distributed.reshard(network)
    states = seen[0][0] if isinstance(seen[0], tuple) else seen[0]  # (rows, L, width)
    return {"states": nn.functional.normalize(states[: len(pairs)].float(), dim=-1)}


def recompute(layers: Iterable[Any]) -> None:
    """Keep only each layer's input. transformers' own switch would need dropout to be on too."""

    def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)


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


# --- Loading and saving, with errors that name the setting at fault -------------------------------
class Source(NamedTuple):
    path: str  # a hub name or a folder
    key: str = "model.path"  # the setting that names it
    trusted: bool = False  # whether code that comes with it may run
    adapter: str | None = None  # a peft adapter's folder, to be merged into the model at `path`

    @classmethod
    def of(cls, config: Config, key: str, path: str) -> "Source":
        path, trusted = os.path.expanduser(path), config.model.trust_remote_code
        settings = Path(path, "adapter_config.json")
        if not settings.is_file() or any(Path(path).glob("model*.safetensors")):
            return cls(path, key, trusted)
        try:
            base = json.loads(settings.read_bytes())["base_model_name_or_path"]
        except (ValueError, KeyError, TypeError):
            base = None
        require(base, f"{key}: {settings} names no base_model_name_or_path")
        name = f"{key} (the base of the adapter {path})"
        return cls(os.path.expanduser(base), name, trusted, adapter=path)


def from_pretrained(kind: Any, source: Source, **options: Any) -> Any:
    with explained_failure(source):
        return kind.from_pretrained(source.path, trust_remote_code=source.trusted, **options)


@contextmanager
def explained_failure(source: Source) -> Iterator[None]:
    path, key = source.path, source.key
    require(
        not is_checkpoint(path),
        f"{key}: {path} is a checkpoint. Make it a model first: flatzero export {path} out=DIR",
    )
    require(
        not Path(path).is_dir() or Path(path, "config.json").is_file(),
        f"{key}: {path} holds no config.json. A run's model is in its final/ folder",
    )
    try:
        yield
    except Exception as error:  # transformers, the hub and safetensors each have their own types
        if distributed.is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own. To run that, set model.trust_remote_code=true"
        raise UserError(f"{key}: cannot load {path}: {cause}") from error


def without_weights(source: Source, kind: Any = AutoModelForCausalLM) -> Any:
    """The model's shapes, on the meta device."""
    config = from_pretrained(AutoConfig, source)
    with explained_failure(source), torch.device("meta"):
        return kind.from_config(config, trust_remote_code=source.trusted)


def check_tensor_plans(config: Config, policy: Source) -> None:
    """Before any weight is read."""
    paths = {"critic.path": config.critic.path, "teacher.path": config.teacher.path}
    for source in [policy, *(Source.of(config, key, path) for key, path in paths.items() if path)]:
        lm = without_weights(source, kind_of(source))
        tensor_parallel.check(lm, layers_of(lm), config.parallel.tensor, source.path)


def context_length(source: Source) -> int | None:
    shape = from_pretrained(AutoConfig, source).get_text_config()
    length = getattr(shape, "max_position_embeddings", None)
    return length if length and length > 0 else None


def load_tokenizer(source: Source) -> Any:
    config = from_pretrained(AutoConfig, source)  # if the model is missing, the clearer error
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    require(
        is_causal or hasattr(config, "auto_map") or not hasattr(config, "vision_config"),
        f"{source.key}: {source.path} is a vision-language model ({config.model_type}) whose text "
        "part transformers cannot load by itself. Take a text model",
    )
    if source.adapter and Path(source.adapter, "tokenizer_config.json").is_file():
        with explained_failure(source):
            return AutoTokenizer.from_pretrained(
                source.adapter, config=config, trust_remote_code=source.trusted
            )
    tokenizer = from_pretrained(AutoTokenizer, source)
    # Without its files, a tokenizer may come up empty instead of failing.
    has_words = tokenizer.encode("1", add_special_tokens=False)
    require(has_words, f"{source.key}: {source.path} has no tokenizer")
    return tokenizer


def load_weights(
    kind: Any,
    source: Source,
    stored: torch.dtype = torch.float32,
    share_on: torch.device | None = None,
) -> Any:
    """In fp32, but with the matrices in `stored`. No wider copy of them all is ever held.

    With a device to `share_on`, this rank keeps only its share of the layers: see spread.py.
    """
    if share_on is None:
        return read_weights(kind, source, stored)
    with spread.reading_rows() if can_read_rows(source, kind) else distributed.in_turn():
        narrower = precision_of_files(source) if stored == torch.float32 else stored
        lm = read_weights(kind, source, narrower)
        spread.keep_rows(lm, layers_of(lm), share_on, stored)
    spread.make_ends_whole(lm, layers_of(lm))
    for layer in layers_of(lm):
        layer.forward = spread.gathered(layer)(layer.forward)
    recompute(layers_of(lm))  # or backward would keep them all
    return lm


def precision_of_files(source: Source) -> torch.dtype:
    """bf16 if that rounds no weight. transformers then maps the files, and copies nothing."""
    kinds = set()
    with explained_failure(source):
        folder = Path(transformers.utils.cached_file(source.path, "config.json")).parent
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return torch.bfloat16 if kinds == {"BF16"} and not source.adapter else torch.float32


def can_read_rows(source: Source, kind: Any = AutoModelForCausalLM) -> bool:
    return not source.adapter and spread.can_read_rows(without_weights(source, kind))


def read_weights(kind: Any, source: Source, stored: torch.dtype) -> Any:
    def narrow(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        # As the model is built: transformers reads each weight into its placeholder's dtype.
        is_new = parameter.is_meta and not hasattr(module, name)
        if is_new and is_matrix(module, parameter) and not source.adapter:
            parameter.data = parameter.data.to(stored)

    with register_module_parameter_registration_hook(narrow):
        lm, report = from_pretrained(kind, source, dtype=torch.float32, output_loading_info=True)
    # transformers would make them up, differently on every rank.
    missing = ", ".join(sorted(report["missing_keys"])[:3])
    require(not missing, f"{source.key}: {source.path} lacks weights, such as {missing}")
    if source.adapter:
        lm = with_adapter(lm, source)  # in fp32, or much of it would round away
        for parameter in matrices(lm):
            parameter.data = parameter.data.to(stored)
    if getattr(lm.config.get_text_config(), "attn_logit_softcapping", None):
        lm.set_attn_implementation("eager")  # stock SDPA drops the cap or refuses it
    return lm


def with_adapter(lm: Any, source: Source) -> Any:
    name = f"{source.key.partition(' ')[0]}: the adapter {source.adapter}"
    try:
        import peft
    except ImportError:
        raise UserError(f"{name} needs peft: pip install peft") from None
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("error", "Found missing adapter keys")  # peft would go on
            adapted = peft.PeftModel.from_pretrained(lm, source.adapter, torch_device="cpu")
            merged = adapted.merge_and_unload()
    except Exception as error:  # peft, torch and safetensors each have their own types
        raise UserError(f"{name} cannot be merged into {source.path}: {error!s:.300}") from error
    return merged.requires_grad_(True)


def fingerprint(lm: Any, tokenizer: Any) -> str:
    """Of the weights as bf16 has them, the vocabulary and the template, however they are stored."""
    total = 0
    for parameter in lm.parameters():
        for piece in distributed.whole(parameter, parameter.device).flatten().split(2**22):
            total += int(piece.bfloat16().view(torch.int16).sum(dtype=torch.int64))
    vocabulary = sorted(tokenizer.get_vocab().items())
    return f"hash {derive_seed(total, vocabulary, tokenizer.chat_template):016x}"


def end_of_turn(tokenizer: Any) -> list[int]:
    """The added token with which the chat template closes a reply, if it has one."""
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Goodbye"}]
    with suppress(Exception):  # no template, or one that raises whatever it likes
        after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("Goodbye")[2]
        added = tokenizer.get_added_vocab()
        closing = [token for token in added if token.strip() and after.lstrip().startswith(token)]
        return [added[max(closing, key=len)]] if closing else []
    return []


def is_classifier(source: Source) -> bool:
    names = from_pretrained(AutoConfig, source).architectures or []
    return any(name.endswith("ForSequenceClassification") for name in names)


def kind_of(source: Source) -> Any:
    classifier = transformers.AutoModelForSequenceClassification
    return classifier if is_classifier(source) else AutoModelForCausalLM


def load_policy(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    stored: torch.dtype = torch.float32,
    in_shares: bool = False,
) -> Policy:
    """Matrices that will not be trained can be `stored` in `dtype`, the precision of compute."""
    lm = load_weights(AutoModelForCausalLM, source, stored, device if in_shares else None)
    if hasattr(lm.config, "vision_config"):  # weight decay would wear down the part that is idle
        lm.requires_grad_(False)
        lm.get_decoder().requires_grad_(True)
        lm.get_output_embeddings().requires_grad_(True)
    return Policy(lm.to(device), dtype)


def load_critic(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    stored: torch.dtype = torch.float32,
    in_shares: bool = False,
) -> Critic:
    """From a causal LM, with a new head, or from a reward model, with that model's head."""
    lm = load_weights(kind_of(source), source, stored, device if in_shares else None)
    if not is_classifier(source):
        body = lm.model if lm.base_model is lm else lm.base_model  # Llama 4 misnames its own
        return Critic(body.to(device), dtype)
    head: Any = getattr(lm, "score", None)  # what transformers' causal classifiers call it
    require(
        isinstance(head, nn.Linear) and head.out_features == 1,
        f"{source.key}: a critic can start only from a causal classifier with one output, and "
        f"{source.path} is not one",
    )
    critic = Critic(lm.base_model.to(device), dtype)
    with torch.no_grad():
        critic.weight.copy_(head.weight[0])
        if head.bias is not None:
            critic.bias.copy_(head.bias)
    return critic


def load_teacher(config: Config, policy: Policy, tokenizer: Any) -> tuple[Policy, str]:
    """With its fingerprint."""
    source = Source.of(config, "teacher.path", str(config.teacher.path))
    in_shares = config.parallel.splits_weights
    teacher = load_policy(source, policy.device, policy.dtype, policy.dtype, in_shares)
    require(
        teacher.vocab_size >= policy.vocab_size,
        f"teacher.path: {source.path} has a smaller vocabulary, of {teacher.vocab_size:,} ids, "
        f"than the {policy.vocab_size:,} that the policy can sample",
    )
    say(f"teacher    {source.path}; {choose_attention(teacher, config.model.attention)}")
    mark = fingerprint(teacher.lm, tokenizer)
    prepare_for_training(teacher.requires_grad_(False), replace(config, lora=LoraConfig()))
    return teacher, mark


def load_reward_model(
    config: Config, device: torch.device, dtype: torch.dtype
) -> RewardModel | None:
    if config.reward.model is None:
        return None
    say(f"reward     {config.reward.model}; accuracy is still the grader's")
    return RewardModel(Source.of(config, "reward.model", config.reward.model), device, dtype)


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
        weights = weights | saved_buffers(policy.lm)
    # transformers loads generation configs that it refuses to save, such as top_k without
    # do_sample. That must not cost a run its model.
    with without_sampling_defaults(policy.lm):
        policy.lm.save_pretrained(folder, state_dict=weights)
    generation = copy.deepcopy(policy.lm.generation_config)
    ends = generation.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    if new := [token for token in end_of_turn(tokenizer) if token not in ends]:
        generation.eos_token_id = ends + new  # the model has learned to stop there
    generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def saved_buffers(lm: Any) -> dict[str, Tensor]:
    buffers = dict(lm.named_buffers())
    return {name: buffers[name] for name in lm.state_dict() if name in buffers}
