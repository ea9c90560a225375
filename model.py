"""The networks, policy and critic: what a forward pass does.

Trained weights are fp32; compute may be bf16, and then frozen matrices are too. Dropout is off
throughout, or the policy would differ from itself between sampling and scoring.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import attention
import layer_kinds
from support import fusion, linear, logprobs
from support.precision import extend_autocast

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
        self.split: Any = None  # a distributed.Split, once several ranks share its weights
        self.row_multiple = 1  # of a packed row's length
        self.least_reply_cost = layer_kinds.least_reply_cost(lm)  # in a packed row, in tokens
        self.is_compiled = False  # see `compiles_this_pass`
        extend_autocast(lm)
        layer_kinds.patch(lm)

    def layers(self) -> list[Any]:
        return layers_of(self.lm)

    def use(self, kernel: str | None) -> None:
        self.kernel = kernel
        if kernel:
            attention.patch(self.lm)
        else:
            attention.switch(self.lm, self.stock_attention)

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
        """Without its cache of rounded weights, which a CUDA graph would go on reading."""
        is_on = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, is_on, cache_enabled=False)

    def compiles_this_pass(self) -> bool:
        """Only training's. Each other kind of pass would need a compilation and a check too."""
        return self.is_compiled and self.kernel is not None and torch.is_grad_enabled()

    def trainable(self) -> list[nn.Parameter]:
        """But for those that only other ranks hold."""
        return [p for p in self.parameters() if p.requires_grad and not p.is_meta]

    def reply_states(self, pairs: Sequence[Pair]) -> Tensor:
        """The final state just before each reply token, reply after reply: (T, width)."""
        # A reply's last token predicts nothing, and its first is predicted by the prompt's last.
        sequences = [prompt + reply[:-1] for prompt, reply in pairs]
        with self.autocast():
            states, paths = self.packed(sequences) if self.kernel else self.padded(sequences)
        index = np.concatenate([paths[i][-len(reply) :] for i, (_, reply) in enumerate(pairs)])
        return states.flatten(0, 1).index_select(0, torch.as_tensor(index, device=self.device))

    def packed(self, sequences: list[list[int]]) -> tuple[Tensor, dict[int, np.ndarray]]:
        """Final states, (1, L, width), and where each sequence's tokens lie among them."""
        layout = attention.pack(sequences, self.device, self.kernel or "sdpa", self.row_multiple)
        with logprobs.without_products():  # here, so that the start-up comparison covers it
            states = self.states(layout.ids, **layout.inputs())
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

    for_sampling: "Policy | None" = None  # with split weights: a whole copy, which a sampler fills
    ends: Sequence[int] = ()  # with a teacher: each token that ends a reply for either

    def __init__(self, lm: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(lm, dtype)
        with self.autocast():
            self.head = measure_head(lm)  # None: only the model itself can compute its logits

    def forward(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        with_entropy: bool = False,
        ends: Sequence[int] = (),
    ) -> tuple[Tensor, Tensor | None]:
        """The log-prob of each reply token, reply after reply; and if asked for, the entropy.

        With a teacher, the `ends` of either count as one token.
        """
        states = self.reply_states(pairs)
        logprobs, entropy = self.score(states, pairs, temperature, with_entropy)
        if ends:
            tokens = [token for _, reply in pairs for token in reply]
            if places := [place for place, token in enumerate(tokens) if token in ends]:
                logprobs[places] = self.logprob_of_any(ends, states[places], temperature)
        return logprobs, entropy if with_entropy else None

    def score(
        self, states: Tensor, pairs: Sequence[Pair], temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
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

    def logprob_of_any(self, tokens: Sequence[int], states: Tensor, temperature: float) -> Tensor:
        with self.autocast():
            logits = self.logits(states) / temperature
        return logits.log_softmax(dim=-1)[:, tokens].logsumexp(dim=-1)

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

    def __init__(self, body: Any, dtype: torch.dtype) -> None:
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


# --- How a layer is run ---------------------------------------------------------------------------
def run_layer(network: Network, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if network.compiles_this_pass():
        return fusion.compiled_layer(layer, *args, **kwargs)
    return type(layer).forward(layer, *args, **kwargs)


def recompute(layers: Iterable[Any]) -> None:
    """Keep only each layer's input. transformers' own switch would need dropout to be on too."""

    def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)
