"""Load a Hugging Face causal LM, and compute the log-probs of replies under it.

Weights are fp32 and compute may be bf16. Dropout is off throughout, or the policy would differ
from itself between sampling and scoring.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import attention
from config import UserError, require

LOGITS_PER_CHUNK = 2**24  # 64 MB in fp32

Pair = tuple[list[int], list[int]]  # the ids of a prompt and of one reply to it

transformers.logging.disable_progress_bar()


class Head(NamedTuple):
    """What a model does after its output layer: logits = cap * tanh(scale * output / cap)."""

    scale: float
    cap: float


class Policy(nn.Module):
    """A causal LM and the way it is computed. It starts on stock attention; see fast_paths.py."""

    def __init__(self, lm: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.lm = lm.eval()
        self.dtype = dtype
        self.kernel: str | None = None  # "flash" or "sdpa"; None stands for padded rows
        self.stock_attention = lm.config._attn_implementation
        self.head = measure_head(lm)  # None: only the model itself can compute its logits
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

    def forward(
        self, pairs: Sequence[Pair], temperature: float, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Log-prob and entropy (0 unless asked for) at each reply token, reply after reply."""
        # A reply's last token predicts nothing, and its first is predicted by the prompt's last.
        sequences = [prompt + reply[:-1] for prompt, reply in pairs]
        targets = torch.tensor([token for _, reply in pairs for token in reply], device=self.device)
        with self.autocast():
            states, paths = self.packed(sequences) if self.kernel else self.padded(sequences)
            index = np.concatenate([paths[i][-len(reply) :] for i, (_, reply) in enumerate(pairs)])
            states = states.flatten(0, 1).index_select(0, targets.new_tensor(index))  # (R, width)

            rows = max(1, LOGITS_PER_CHUNK // self.vocab_size)
            if len(targets) <= rows:
                return self.score(states, targets, temperature, with_entropy)
            # Each chunk's logits are dropped, and computed again in backward.
            chunks = [
                checkpoint(self.score, *chunk, temperature, with_entropy, use_reentrant=False)
                for chunk in zip(states.split(rows), targets.split(rows), strict=True)
            ]
        logprobs, entropy = zip(*chunks, strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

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


@contextmanager
def loading(path: str) -> Iterator[None]:
    """transformers, the hub and safetensors report a bad model with many types of exception."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"model.path: cannot load {path}: {cause}") from error


def context_length(path: str) -> int | None:
    """How many positions the model has. Call this first: it has the clearest errors."""
    require(
        not Path(path).is_dir() or Path(path, "config.json").is_file(),
        f"model.path: {path} holds no config.json. A run's model is in its final/ folder",
    )
    with loading(path):
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def load_tokenizer(path: str) -> Any:
    with loading(path):
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    # Without its files, a tokenizer may come up empty instead of failing.
    require(tokenizer.encode("1", add_special_tokens=False), f"model.path: {path} has no tokenizer")
    return tokenizer


def load_policy(path: str, device: torch.device, dtype: torch.dtype) -> Policy:
    with loading(path):
        lm, report = AutoModelForCausalLM.from_pretrained(
            path, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    # transformers would make them up, differently on every rank.
    missing = sorted(report["missing_keys"])
    require(not missing, f"model.path: {path} lacks weights, such as {', '.join(missing[:3])}")
    if getattr(lm.config.get_text_config(), "attn_logit_softcapping", None):
        lm.set_attn_implementation("eager")  # stock SDPA drops the cap or refuses it
    return Policy(lm.to(device), dtype)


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
