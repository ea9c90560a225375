"""The policy: the log-probs of replies under a Hugging Face causal LM.

Weights are fp32 and compute may be bf16. Dropout is off throughout, or the policy would differ
from itself between sampling and scoring.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import activations
import attention
import logprobs

Pair = tuple[list[int], list[int]]  # the ids of a prompt and of one reply to it


class Head(NamedTuple):
    """What a model does after its output layer: logits = cap * tanh(scale * output / cap)."""

    scale: float
    cap: float


class Network(nn.Module, ABC):
    """A transformers model and the way it is run. It starts on stock attention: see fast_paths."""

    def __init__(self, lm: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.lm = lm.eval()
        self.device: torch.device = lm.device  # of compute: offloaded weights rest elsewhere
        self.dtype = dtype
        self.kernel: str | None = None  # "flash" or "sdpa"; None stands for padded rows
        self.stock_attention = lm.config._attn_implementation
        self.vocab_size = lm.config.get_text_config().vocab_size

    def layers(self) -> list[Any]:
        """The transformer's blocks: the model's largest list of modules."""
        lists = [module for module in self.lm.modules() if isinstance(module, nn.ModuleList)]
        return list(max(lists, key=lambda blocks: sum(map(torch.numel, blocks.parameters()))))

    def use(self, kernel: str | None) -> None:
        self.kernel = kernel
        self.lm.set_attn_implementation(attention.NAME if kernel else self.stock_attention)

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

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def reply_states(self, pairs: Sequence[Pair]) -> Tensor:
        """The final state just before each reply token, reply after reply: (R, width)."""
        # A reply's last token predicts nothing, and its first is predicted by the prompt's last.
        sequences = [prompt + reply[:-1] for prompt, reply in pairs]
        with self.autocast():
            states, paths = self.packed(sequences) if self.kernel else self.padded(sequences)
        index = np.concatenate([paths[i][-len(reply) :] for i, (_, reply) in enumerate(pairs)])
        return states.flatten(0, 1).index_select(0, torch.as_tensor(index, device=self.device))

    def packed(self, sequences: list[list[int]]) -> tuple[Tensor, dict[int, np.ndarray]]:
        """Final states, (1, T, width), and where each sequence's tokens lie among them."""
        layout = attention.Packed(sequences, self.device, flash=self.kernel == "flash")
        with activations.without_products():  # here, so that the start-up comparison covers it
            states = self.states(layout.ids, position_ids=layout.positions, layout=layout)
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

    def __init__(self, lm: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(lm, dtype)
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
                output = finish_logits(nn.functional.linear(*inputs).float(), head)
            return output if temperature == 1 else output / temperature

        return logprobs.from_states(logits, targets, with_entropy, states, *layer.parameters())

    def states(self, ids: Tensor, **inputs: Any) -> Tensor:
        """What the model feeds to its output layer, which is given nothing to compute instead."""
        if self.head is None:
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
        return finish_logits(self.lm.get_output_embeddings()(states).float(), self.head)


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
