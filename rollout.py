"""Samplers: token ids in; token ids and log-probs out.

`shared` computes and stores each prompt once. `hf` is stock `generate`, and serves any model.
vLLM has a file of its own. Here, a reply's random numbers are fixed before decoding starts, by
its prompt's seed and its index, so the batch, the rank and the sampler change a reply only where
rounding flips a token.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import cpu
from attention import Decoding, Packed
from batching import pack
from config import RolloutConfig
from lora import merged_weights
from model import Policy
from pretrained import without_sampling_defaults
from rows import derive_seed


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)  # with the stop id or string that ended it
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # False: cut off at rollout.max_tokens


@dataclass
class Request:
    """One reply to be written."""

    prompt: list[int]
    seed: int  # for a sampler that draws its own random numbers
    draws: np.ndarray  # (max_tokens,) uniform in [0, 1), one for each token
    reply: Reply = field(default_factory=Reply)


def draw(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A token for each row, by inverse CDF, and its log-prob. Temperature 0 is greedy."""
    logprobs = (logits / (temperature or 1.0)).log_softmax(dim=-1)  # (N, V)
    if temperature == 0:
        tokens = logprobs.argmax(dim=-1, keepdim=True)
    else:
        cdf = logprobs.exp().cumsum(dim=-1)
        tokens = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[-1] - 1)  # NaN logits would land past the end
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def truncate(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Keep the top_k likeliest tokens, and of those the fewest that hold top_p of the mass."""
    ranked = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1])).values
    probabilities = (ranked / temperature).softmax(dim=-1)
    kept = (probabilities.cumsum(dim=-1) - probabilities < top_p).sum(dim=-1, keepdim=True)
    return logits.masked_fill(logits < ranked.gather(1, (kept - 1).clamp(min=0)), -torch.inf)


class Sampler(ABC):
    """`load` takes the policy's current weights, and `sample` writes replies with them."""

    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.stop_ids = stop_ids(policy, tokenizer)
        # A token has a byte or more, and the first one decoded may lose its leading space.
        self.stop_span = 1 + max((len(stop.encode()) for stop in config.stop), default=0)
        self.may_end_stop = cache(self.may_end_stop_string)
        self.known_ids = len(tokenizer)
        self.top_k, self.top_p = 0, 1.0  # only evaluate.py sets these: they would bias a gradient
        self.waits_for_ranks = False  # whether `sample` needs other ranks to call it too

    @abstractmethod
    def load(self, policy: Policy) -> None:
        """Call this on every rank after every update."""

    @abstractmethod
    def sleep(self) -> None:
        """Give back what memory can be spared until the next `load`."""

    @abstractmethod
    def write(self, groups: list[list[Request]], temperature: float) -> None:
        """Fill in each request's reply."""

    @torch.no_grad()
    def sample(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], samples: int, temperature: float
    ) -> list[list[Reply]]:
        """`samples` replies to each prompt."""
        groups = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            draws = np.random.default_rng(seed).random((samples, self.config.max_tokens), "float32")
            groups.append([Request(prompt, derive_seed(seed, i), draws[i]) for i in range(samples)])
        self.write(groups, temperature)
        return [[request.reply for request in group] for group in groups]

    def text(self, reply: Reply) -> str:
        """The reply for graders and people: all of it but a closing stop id."""
        return self.spell(reply.ids[:-1] if reply.ids[-1] in self.stop_ids else reply.ids)

    def spell(self, ids: list[int]) -> str:
        known = [token for token in ids if token < self.known_ids]  # output layers are padded
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def may_end_stop_string(self, token: int) -> bool:
        """False for most tokens, which saves decoding a reply's tail after each."""
        piece = " " + self.spell([token])  # alone, a token may lose a space or be half a character
        return "\ufffd" in piece or any(stop[-1] in piece for stop in self.config.stop)

    def extend(self, reply: Reply, token: int, logprob: float) -> bool:
        """Add a token to the reply, and say whether the reply goes on."""
        reply.ids.append(token)
        reply.logprobs.append(logprob)
        tail = self.spell(reply.ids[-self.stop_span :]) if self.may_end_stop(token) else ""
        reply.stopped = token in self.stop_ids or any(stop in tail for stop in self.config.stop)
        return not reply.stopped and len(reply.ids) < self.config.max_tokens


class ModelSampler(Sampler):
    """Decodes on the transformers model: on the policy's own tensors, unless they are sharded."""

    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        super().__init__(policy, tokenizer, config)
        self.policy, self.has_copy = policy, False

    def use_own_copy(self) -> None:
        """Call this before the policy is sharded. The copy's weights are empty until `load`."""
        empty = {id(p): nn.Parameter(p.new_empty(0), False) for p in self.policy.parameters()}
        self.policy, self.has_copy = copy.deepcopy(self.policy, empty), True

    def load(self, policy: Policy) -> None:
        if self.has_copy:
            for name, weight in merged_weights(policy):
                self.policy.lm.get_parameter(name).data = weight.to(policy.dtype)

    def sleep(self) -> None:
        if self.has_copy:
            for parameter in self.policy.parameters():
                parameter.data = parameter.new_empty(0)

    def write(self, groups: list[list[Request]], temperature: float) -> None:
        policy, rows = self.policy, min(sum(map(len, groups)), self.config.max_batch)
        can_pack = rows and policy.device.type == "cpu" and policy.dtype == torch.float32
        # One block for all batches: either way, each weight is converted once.
        with cpu.packed_weights(policy, rows) if can_pack else policy.autocast():
            for batch in pack(groups, self.config.max_batch):
                self.decode(batch, temperature)

    def step(
        self, requests: list[Request], logits: Tensor, temperature: float
    ) -> tuple[Tensor, list[int]]:
        """Draw each request's next token. Returns the tokens, and the rows that go on."""
        if temperature and (self.top_k or self.top_p < 1):
            logits = truncate(logits, temperature, self.top_k, self.top_p)
        uniform = np.array([request.draws[len(request.reply.ids)] for request in requests])
        tokens, logprobs = draw(logits, torch.from_numpy(uniform).to(logits.device), temperature)
        drawn = enumerate(zip(requests, tokens.tolist(), logprobs.tolist(), strict=True))
        return tokens, [row for row, (request, *new) in drawn if self.extend(request.reply, *new)]

    @abstractmethod
    def decode(self, groups: list[list[Request]], temperature: float) -> None:
        """Write the replies of one batch."""


class SharedSampler(ModelSampler):
    """One prefill for a batch's prompts, then a token a pass for the replies still going."""

    def decode(self, groups: list[list[Request]], temperature: float) -> None:
        policy = self.policy
        layout, logits = self.prefill(groups)
        requests = [request for group in groups for request in group]
        while True:
            tokens, going_on = self.step(requests, logits, temperature)
            if not going_on:
                return
            if len(going_on) < len(requests):
                order = layout.keep(going_on)
                requests, tokens = [requests[row] for row in order], tokens[order]
            states = policy.states(tokens[:, None], position_ids=layout.advance(), layout=layout)
            logits = policy.logits(states[:, 0])  # (N, V)

    def prefill(self, groups: list[list[Request]]) -> tuple[Decoding, Tensor]:
        """The cache with the prompts in it, and the logits of each reply's first token."""
        policy = self.policy
        prompts = [group[0].prompt for group in groups]
        layout = Packed(prompts, policy.device, flash=policy.kernel == "flash")
        layout.recorded = []
        states = policy.states(layout.ids, position_ids=layout.positions, layout=layout)[0]
        ends = layout.tensor([layout.paths[index][-1] for index in range(len(groups))])
        decoding = Decoding(layout, [len(group) for group in groups], self.config.max_tokens)
        return decoding, policy.logits(states[ends])[decoding.prompt]


class HFSampler(ModelSampler):
    """`generate` runs greedily, on logits in which only the token drawn here is left."""

    def decode(self, groups: list[list[Request]], temperature: float) -> None:
        policy = self.policy
        requests = [request for group in groups for request in group]
        active = list(range(len(requests)))

        def force_drawn_token(_: Tensor, logits: Tensor) -> Tensor:
            forced = torch.zeros_like(logits)
            if active:
                live = [requests[row] for row in active]
                tokens, going_on = self.step(live, logits[active], temperature)
                forced[active, tokens] = 1.0
                active[:] = [active[row] for row in going_on]
            return forced

        def all_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(ids),), not active, device=ids.device)

        prompts = [request.prompt for request in requests]
        width = max(len(prompt) for prompt in prompts)
        ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        with policy.using(None, policy.dtype), without_sampling_defaults(policy.lm):
            policy.lm.generate(
                input_ids=torch.tensor(ids, device=policy.device),
                attention_mask=torch.tensor(mask, device=policy.device),
                generation_config=GenerationConfig(max_new_tokens=self.config.max_tokens),
                logits_processor=LogitsProcessorList([force_drawn_token]),
                stopping_criteria=StoppingCriteriaList([all_ended]),
            )


class UncachedSampler(ModelSampler):
    """Reruns the whole text for each token: slow, and right even where `generate` is not.

    Some models ignore its padding mask, count positions from the padding, or have a faulty cache.
    """

    def decode(self, groups: list[list[Request]], temperature: float) -> None:
        requests = [request for group in groups for request in group]
        while requests:
            with self.policy.using(None, self.policy.dtype):
                states, paths = self.policy.padded([r.prompt + r.reply.ids for r in requests])
            last = states.flatten(0, 1)[[path[-1] for path in paths.values()]]
            _, going_on = self.step(requests, self.policy.logits(last), temperature)
            requests = [requests[row] for row in going_on]


def stop_ids(policy: Policy, tokenizer: Any) -> set[int]:
    """Every EOS id. A model's three configs may each name others."""
    found: set[int] = set()
    for source in (policy.lm.generation_config, policy.lm.config.get_text_config(), tokenizer):
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    return found
