"""Samplers: token ids in; token ids and log-probs out.

This is what they share. `shared` (decode.py) decodes on the trainer's model, with each prompt
computed once. `hf` (hf_sampler.py) is stock `generate`, and vLLM (vllm_sampler.py) is optional.
In the first two, a reply's random numbers are fixed before decoding starts, by its prompt's seed
and its index, so the batch, the rank and the sampler change a reply only where rounding flips a
token.
"""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import attention
import distributed
from config import RolloutConfig, derive_seed
from layer_kinds import state_width
from model import Policy
from reading import chat
from support.fusion import compiled
from support.linear import for_decoding
from support.precision import room_for, rounded_once

CACHE_SHARE = 0.8  # of a GPU's free memory; the rest is for a pass's activations
DRAWING_BYTES = 16  # for each row and id, in fp32: logits, scaled ones, probabilities and the CDF


@dataclass
class Reply:
    """`mask` is False at ids that the policy did not sample, which are context and no more."""

    ids: list[int] = field(default_factory=list)  # with the stop id or string that ended it
    logprobs: list[float] = field(default_factory=list)  # of the sampled ids
    stopped: bool = False  # False: cut off at rollout.max_tokens
    mask: list[bool] | None = None  # for each id. None: it sampled them all
    last_turn: int = 0  # where that begins
    is_over: bool = False  # with turns: the last one has had its answer, and no other follows

    def copy(self) -> "Reply":
        mask = self.mask and list(self.mask)
        return replace(self, ids=list(self.ids), logprobs=list(self.logprobs), mask=mask)

    def observe(self, ids: list[int]) -> None:
        """Add what the policy is told, and let it take another turn."""
        self.mask = self.is_sampled + [False] * len(ids)
        self.ids += ids
        self.last_turn, self.stopped = len(self.ids), False

    @property
    def is_sampled(self) -> list[bool]:
        return self.mask or [True] * len(self.ids)

    @property
    def length(self) -> int:
        """In sampled tokens, which are all that losses, penalties and metrics count."""
        return len(self.ids) if self.mask is None else sum(self.mask)

    @property
    def sampled_ids(self) -> list[int]:
        return self.ids if self.mask is None else list(compress(self.ids, self.mask))


@dataclass(eq=False)
class Request:
    """One reply to be written."""

    place: tuple[int, int]  # of its prompt among the call's, and of itself in that prompt's group
    prompt: list[int]
    seed: int  # for a sampler that draws its own random numbers
    draws: np.ndarray  # uniform in [0, 1): one for each token that the reply may have
    limit: int  # the length that it is written to: less than it may have, in harness/pieces.py
    reply: Reply = field(default_factory=Reply)
    cached: int = 0  # how many of the reply's ids decode.py has read

    @property
    def context(self) -> list[int]:
        """What the next token follows: the prompt, and all that came since."""
        return self.prompt + self.reply.ids

    @property
    def room(self) -> int:
        return self.limit - len(self.reply.ids)

    @property
    def goes_on(self) -> bool:
        reply = self.reply
        return not (reply.stopped or reply.is_over) and len(reply.ids) < self.limit

    @property
    def awaits_answer(self) -> bool:
        reply = self.reply
        return not reply.is_over and (reply.stopped or len(reply.ids) == len(self.draws))


class Sampling(NamedTuple):
    temperature: float  # 0 is greedy
    top_k: int = 0  # these two are for evaluation: they would bias a gradient
    top_p: float = 1.0


# Gets the requests that await an answer, and the most seconds to wait for the first. A reply that
# is answered will `observe` or be over. It gets the others again.
Respond = Callable[[list[Request], float], None]


def make_requests(
    prompts: Sequence[list[int]], seeds: Sequence[int], samples: int, max_tokens: int
) -> list[list[Request]]:
    groups = []
    for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        draws = np.random.default_rng(seed).random((samples, max_tokens), "float32")
        groups.append(
            [
                Request((number, i), prompt, derive_seed(seed, i), own, max_tokens)
                for i, own in enumerate(draws)
            ]
        )
    return groups


def going_on(groups: list[list[Request]]) -> list[list[Request]]:
    """The requests to be continued, in groups that have one context."""
    found = []
    for group in groups:
        going = [request for request in group if request.goes_on]
        if any(request.reply.ids for request in group):
            found += [[request] for request in going]
        elif going:
            found.append(going)
    return found


def awaiting(requests: list[Request]) -> list[Request]:
    return [request for request in requests if request.awaits_answer]


def longest_prompt(groups: list[list[Request]]) -> int:
    return max(len(group[0].prompt) for group in groups)


def draw(
    logits: Tensor, uniform: Tensor, sampling: Sampling, fuse: bool = False
) -> tuple[Tensor, Tensor]:
    """A token for each row, by inverse CDF, and its log-prob."""
    # The running sum stays torch's own: a compiled one adds in an order that varies between runs.
    softmax = compiled(probabilities, split_reductions=False) if fuse else probabilities
    chances = softmax(logits, sampling)  # (N, V)
    if sampling.temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True)
    else:
        cdf = chances.cumsum(dim=-1)
        tokens = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[-1] - 1)  # NaN logits would land past the end
    return tokens[:, 0], chances.gather(1, tokens)[:, 0].log()


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    temperature = sampling.temperature
    if temperature and (sampling.top_k or sampling.top_p < 1):
        logits = truncate(logits, *sampling)
    return (logits if temperature in (0, 1) else logits / temperature).softmax(dim=-1)


def truncate(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Keep the top_k likeliest tokens, and of those the fewest that hold top_p of the mass."""
    ranked = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1])).values
    chances = (ranked / temperature).softmax(dim=-1)
    kept = (chances.cumsum(dim=-1) - chances < top_p).sum(dim=-1, keepdim=True)
    return logits.masked_fill(logits < ranked.gather(1, (kept - 1).clamp(min=0)), -torch.inf)


class Sampler(ABC):
    """`sync_weights` takes the policy's weights, and `sample` writes replies with them."""

    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.stop_ids = stop_ids(policy, tokenizer)
        # A token has a byte or more, and the first one decoded may lose its leading space.
        self.stop_span = 1 + max((len(stop.encode()) for stop in config.stop), default=0)
        self.may_end_stop = cache(self.may_end_stop_string)
        self.known_ids = len(tokenizer)
        self.decode_ids = lru_cache(256)(tokenizer.decode)  # replies often agree, and end alike
        self.waits_for_ranks = False  # whether `sample` needs other ranks to call it too
        self.work: Counter[str] = Counter()  # in the last `sample`: its passes, and their rows

    @abstractmethod
    def sync_weights(self, policy: Policy) -> None:
        """Call this on every rank after every step."""

    @abstractmethod
    def sleep(self) -> None:
        """Give back what memory can be spared until the next `sync_weights`."""

    @abstractmethod
    def write(
        self, groups: list[list[Request]], sampling: Sampling, respond: Respond | None = None
    ) -> None:
        """Continue each request's context, by `extend`, until it neither goes on nor awaits."""

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        samples: int,
        temperature: float,
        top_k: int = 0,
        top_p: float = 1.0,
        respond: Respond | None = None,
        begun: Sequence[tuple[list[Reply], int]] = (),
    ) -> list[list[Reply]]:
        """`samples` replies to each prompt. With `respond`, they can have several turns.

        `begun` has for each prompt the replies to go on from, and the length at which they pause.
        """
        groups = make_requests(prompts, seeds, samples, self.config.max_tokens)
        for group, (replies, limit) in zip(groups, begun, strict=False):
            for request, reply in zip(group, replies, strict=True):
                request.reply, request.limit = reply.copy(), limit
        self.work = Counter()
        self.write(groups, Sampling(temperature, top_k, top_p), respond)
        return [[request.reply for request in group] for group in groups]

    def text(self, reply: Reply) -> str:
        """The reply's last turn, for graders and people: all of it but a closing stop id."""
        ids = reply.ids[reply.last_turn :]
        return self.spell(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def spell(self, ids: list[int]) -> str:
        known = [token for token in ids if token < self.known_ids]  # output layers are padded
        return self.decode_ids(tuple(known), clean_up_tokenization_spaces=False)

    def may_end_stop_string(self, token: int) -> bool:
        """False for most tokens, which saves decoding a reply's tail after each."""
        piece = " " + self.spell([token])  # alone, a token may lose a space or be half a character
        return "\ufffd" in piece or any(stop[-1] in piece for stop in self.config.stop)

    def extend(self, request: Request, token: int, logprob: float) -> bool:
        """Add a token to the request's reply, and say whether that goes on."""
        reply = request.reply
        reply.ids.append(token)
        reply.logprobs.append(logprob)
        if reply.mask is not None:
            reply.mask.append(True)
        reply.stopped = token in self.stop_ids
        if not reply.stopped and self.may_end_stop(token):
            tail = self.spell(reply.ids[max(reply.last_turn, len(reply.ids) - self.stop_span) :])
            reply.stopped = any(stop in tail for stop in self.config.stop)
        return request.goes_on


class Job(NamedTuple):
    """What one call of a ModelSampler decodes with."""

    batch: int  # the most replies at once
    budget: int  # the most tokens in a pass over prompts
    sampling: Sampling


class ModelSampler(Sampler):
    """Decodes on the transformers model: on the policy's own tensors, unless they are sharded."""

    joins_layers = False  # Q, K and V as one product, and so gate and up
    is_compiled = False  # its decoding steps; prefill never is

    def __init__(
        self, policy: Policy, tokenizer: Any, config: RolloutConfig, budget: int | None
    ) -> None:
        """`budget` is the most tokens in a pass over prompts."""
        super().__init__(policy, tokenizer, config)
        self.policy, self.has_copy = policy.for_sampling or policy, bool(policy.for_sampling)
        self.budget = distributed.token_budget(budget, policy.device)

    def sync_weights(self, policy: Policy) -> None:
        if self.has_copy:
            self.sleep()
            # Adapters last, or they would lie between the matrices that are joined.
            weights = dict(sorted(policy.lm.named_parameters(), key=lambda x: ".lora_" in x[0]))
            rooms = room_for(list(weights.values()), policy.dtype, policy.device)
            for (name, weight), room in zip(weights.items(), rooms, strict=True):
                whole = distributed.whole(weight, policy.device, policy.dtype)
                self.policy.lm.get_parameter(name).data = room.copy_(whole)

    def sleep(self) -> None:
        if self.has_copy:
            for parameter in self.policy.parameters():
                parameter.data = parameter.new_empty(0)

    @contextmanager
    def job_for(self, groups: list[list[Request]], sampling: Sampling) -> Iterator[Job]:
        """In the block, the policy's matrices are as decoding needs them."""
        policy, budget = self.policy, self.budget
        longest = max(len(group[0].context) for group in groups)
        if any(longest > switch for switch in attention.rope_switches(policy.lm.config)):
            budget = sys.maxsize  # or a prompt's first pieces would count as short texts
        with rounded_once(policy, policy.dtype), policy.autocast():
            # By the memory that the rounded weights leave.
            batch = self.batch_size(sum(map(len, groups)), longest_prompt(groups))
            with for_decoding(policy, batch, self.joins_layers, self.is_compiled):
                yield Job(batch, budget, sampling)

    def batch_size(self, replies: int, longest: int) -> int:
        """How many of the replies to decode at once, given the length of their longest prompt."""
        policy = self.policy
        tokens = 2 * longest + self.config.max_tokens  # a prompt is recorded, and then copied
        if self.config.partial:  # and so are earlier pieces
            tokens += self.config.max_tokens
        cache = tokens * attention.cache_width(policy.lm) * self.cache_dtype().itemsize
        cache += 2 * 4 * state_width(policy.lm)  # in fp32, and as recorded too
        drawing = DRAWING_BYTES * policy.vocab_size
        room = CACHE_SHARE * distributed.free_bytes(policy.device) / (cache + drawing)
        return int(min(self.config.batch_limit, replies, max(room, 1)))

    def cache_dtype(self) -> torch.dtype:
        return torch.float32  # as `generate` keeps it

    def step(
        self, requests: list[Request], logits: Tensor, sampling: Sampling
    ) -> tuple[Tensor, list[int]]:
        """Draw each request's next token. Returns the tokens, and the rows that go on."""
        self.work.update(passes=1, rows=len(requests))
        uniform = np.array([request.draws[len(request.reply.ids)] for request in requests])
        tokens, logprobs = draw(logits, logits.new_tensor(uniform), sampling)
        drawn = zip(requests, tokens.tolist(), logprobs.tolist(), strict=True)
        going = [self.extend(*new) for new in drawn]
        return tokens, [row for row, goes_on in enumerate(going) if goes_on]


def stop_ids(policy: Policy, tokenizer: Any) -> set[int]:
    """Every EOS id. A model's three configs and its chat template may each name others."""
    configs = policy.lm.generation_config, policy.lm.config.get_text_config(), tokenizer
    return set(chat.end_ids(tokenizer, *configs))
