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
from torch.utils.checkpoint import checkpoint

import attention

LOGITS_PER_CHUNK = 2**24  # 64 MB in fp32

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
        self.dtype = dtype
        self.kernel: str | None = None  # "flash" or "sdpa"; None stands for padded rows
        self.stock_attention = lm.config._attn_implementation
        self.vocab_size = lm.config.get_text_config().vocab_size

    @property
    def device(self) -> torch.device:
        return self.lm.device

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
        return self.states(layout.ids, position_ids=layout.positions, layout=layout), layout.paths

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
        self, pairs: Sequence[Pair], temperature: float, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Log-prob and entropy (0 unless asked for) at each reply token, reply after reply."""
        states = self.reply_states(pairs)
        targets = torch.tensor([token for _, reply in pairs for token in reply], device=self.device)
        rows = max(1, LOGITS_PER_CHUNK // self.vocab_size)
        with self.autocast():
            if len(targets) <= rows:
                return self.score(states, targets, temperature, with_entropy)
            # Each chunk's logits are dropped, and computed again in backward.
            chunks = [
                checkpoint(self.score, *chunk, temperature, with_entropy, use_reentrant=False)
                for chunk in zip(states.split(rows), targets.split(rows), strict=True)
            ]
        logprobs, entropy = zip(*chunks, strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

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

    def score(
        self, states: Tensor, targets: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        logprobs = (self.logits(states) / temperature).log_softmax(dim=-1)  # (rows, V)
        chosen = logprobs.gather(1, targets[:, None])[:, 0]
        if not with_entropy:
            return chosen, torch.zeros_like(chosen)
        return chosen, -(logprobs.exp() * logprobs).sum(dim=-1)


def finish_logits(output: Tensor, head: Head) -> Tensor:
    scaled = output if head.scale == 1 else output * head.scale
    return scaled if head.cap == math.inf else head.cap * torch.tanh(scaled / head.cap)


@torch.no_grad()
def measure_head(lm: Any) -> Head | None:
    """Find a model's logit scale and cap by passing known values through its last lines.

    Granite, Cohere and Gemma each keep these under another config key, with another meaning.
    """
    layer = lm.get_output_embeddings()
    if not isinstance(layer, nn.Linear):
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
