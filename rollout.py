"""Samplers: token ids in; token ids and log-probs out.

vLLM is optional. Without it, `shared` decodes on the trainer's model and computes each prompt once;
and `hf`, which is stock `generate`, serves any model. In those two, a reply's random numbers are
fixed before decoding starts, by its prompt's seed and its index, so the batch, the rank and the
sampler change a reply only where rounding flips a token.
"""

import copy
import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import distributed
import model
from attention import Decoding, Packed, Unsupported
from config import RolloutConfig, check_choice, derive_seed, require
from model import Policy, merged_weights, problem_on_any_rank, without_sampling_defaults
from support.console import say
from support.logprobs import packed_weights

CPU_CACHE_BYTES = 2**30  # left to itself, vLLM takes most of the machine's memory


def import_vllm() -> Any:
    if importlib.util.find_spec("vllm") is None:
        raise Unsupported("it is not installed")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, so tensors need no copy
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # or fp32 attention would be TF32
    from vllm import LLM, SamplingParams

    return LLM, SamplingParams


def choose_sampler(policy: Policy, tokenizer: Any, config: RolloutConfig) -> "tuple[Sampler, str]":
    """The first that agrees with stock transformers, and the reasons. It has no weights yet."""
    check_choice("rollout.backend", config.backend, ("auto", "vllm", "shared", "hf"))
    if config.backend in ("auto", "vllm"):
        vllm, problem = start_vllm(policy, tokenizer, config)
        if vllm is not None:
            return vllm, f"vllm, {config.ranks_per_engine} rank(s) an engine (agrees with stock)"
        require(config.backend == "auto", f"rollout.backend=vllm cannot be used: {problem}")
        say(f"warning: sampling with the transformers model, not vLLM: {problem}")
    reason = "as set"
    if config.backend != "hf":
        shared = SharedSampler(policy, tokenizer, config)
        if (problem := problem_on_any_rank(check_sampler, shared, policy)) is None:
            return shared, "shared (agrees with stock attention)"
        require(config.backend == "auto", f"rollout.backend=shared cannot be used: {problem}")
        reason = f"not shared: {problem}"
    hf = HFSampler(policy, tokenizer, config)
    if (problem := problem_on_any_rank(check_sampler, hf, policy)) is None:
        return hf, f"hf ({reason})"
    reason += f"; not generate: {problem}"
    return UncachedSampler(policy, tokenizer, config), f"hf without a cache, slow ({reason})"


@dataclass
class Reply:
    """`mask` is False at ids that the policy did not sample, which are context and no more."""

    ids: list[int] = field(default_factory=list)  # with the stop id or string that ended it
    logprobs: list[float] = field(default_factory=list)  # of the sampled ids
    stopped: bool = False  # False: cut off at rollout.max_tokens
    mask: list[bool] | None = None  # for each id. None: it sampled them all

    @property
    def length(self) -> int:
        """In sampled tokens, which are all that losses, penalties and metrics count."""
        return len(self.ids) if self.mask is None else sum(self.mask)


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
    """`sync_weights` takes the policy's weights, and `sample` writes replies with them."""

    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.stop_ids = stop_ids(policy, tokenizer)
        # A token has a byte or more, and the first one decoded may lose its leading space.
        self.stop_span = 1 + max((len(stop.encode()) for stop in config.stop), default=0)
        self.may_end_stop = cache(self.may_end_stop_string)
        self.known_ids = len(tokenizer)
        self.decode_ids = lru_cache(256)(tokenizer.decode)  # replies often agree, and end alike
        self.top_k, self.top_p = 0, 1.0  # others are for evaluation: they would bias a gradient
        self.waits_for_ranks = False  # whether `sample` needs other ranks to call it too

    @abstractmethod
    def sync_weights(self, policy: Policy) -> None:
        """Call this on every rank after every update."""

    @abstractmethod
    def sleep(self) -> None:
        """Give back what memory can be spared until the next `sync_weights`."""

    @abstractmethod
    def write(self, groups: list[list[Request]], temperature: float) -> None:
        """Fill in each request's reply."""

    def with_settings(self, top_k: int = 0, top_p: float = 1.0, **sizes: Any) -> Self:
        """The same engine and weights, to `sample` from. `sizes` are max_tokens and max_batch."""
        other = copy.copy(self)
        other.top_k, other.top_p, other.config = top_k, top_p, replace(self.config, **sizes)
        return other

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
        return self.decode_ids(tuple(known), clean_up_tokenization_spaces=False)

    def may_end_stop_string(self, token: int) -> bool:
        """False for most tokens, which saves decoding a reply's tail after each."""
        piece = " " + self.spell([token])  # alone, a token may lose a space or be half a character
        return "\ufffd" in piece or any(stop[-1] in piece for stop in self.config.stop)

    def extend(self, reply: Reply, token: int, logprob: float) -> bool:
        """Add a token to the reply, and say whether the reply goes on."""
        reply.ids.append(token)
        reply.logprobs.append(logprob)
        if reply.mask is not None:
            reply.mask.append(True)
        reply.stopped = token in self.stop_ids
        if not reply.stopped and self.may_end_stop(token):
            tail = self.spell(reply.ids[-self.stop_span :])
            reply.stopped = any(stop in tail for stop in self.config.stop)
        return not reply.stopped and len(reply.ids) < self.config.max_tokens


class ModelSampler(Sampler):
    """Decodes on the transformers model: on the policy's own tensors, unless they are sharded."""

    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        super().__init__(policy, tokenizer, config)
        self.policy, self.has_copy = policy, False

    def use_own_copy(self) -> None:
        """Call this before the policy is sharded. The copy is empty until `sync_weights`."""
        empty = {id(p): nn.Parameter(p.new_empty(0), False) for p in self.policy.parameters()}
        self.policy, self.has_copy = copy.deepcopy(self.policy, empty), True

    def sync_weights(self, policy: Policy) -> None:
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
        with packed_weights(policy, rows) if can_pack else policy.autocast():
            for batch in distributed.pack(groups, self.config.max_batch):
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


class VllmSampler(Sampler):
    """In this rank's process. It starts on random weights, so its check shows that ours arrive."""

    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        super().__init__(policy, tokenizer, config)
        engine, self.parameters = import_vllm()
        options = engine_options(policy, config)
        precision, threads = torch.get_float32_matmul_precision(), torch.get_num_threads()
        try:
            self.llm = engine(**options)
        finally:  # it sets these for the whole process
            torch.set_float32_matmul_precision(precision)
            torch.set_num_threads(threads)
        self.can_sleep, self.is_asleep = options.get("enable_sleep_mode", False), False
        self.waits_for_ranks = config.ranks_per_engine > 1

    def sleep(self) -> None:
        if self.can_sleep and not self.is_asleep:
            self.llm.sleep(level=2)  # drops the weights and the cache
            self.is_asleep = True

    def sync_weights(self, policy: Policy) -> None:
        if self.is_asleep:
            torch.accelerator.empty_cache()  # vLLM cannot use what torch's allocator holds on to
            self.llm.wake_up(tags=["weights"])
        weights = merged_weights(policy)
        self.llm.apply_model(lambda engine_model: engine_model.load_weights(weights))
        for _ in weights:  # gathering a shard takes every rank, wanted or not
            pass
        if self.is_asleep:
            self.llm.wake_up(tags=["kv_cache"])
        self.is_asleep = False
        self.llm.reset_prefix_cache()  # it holds keys and values of the old weights

    def write(self, groups: list[list[Request]], temperature: float) -> None:
        requests = [request for group in groups for request in group]
        me = distributed.rank()
        jobs = [(me, request.prompt, request.seed) for request in requests]
        if self.waits_for_ranks:  # the ranks of one engine must all submit the same
            jobs = distributed.gather(jobs, "engine")
        needed = max((len(prompt) for _, prompt, _ in jobs), default=0) + self.config.max_tokens
        room = self.llm.llm_engine.model_config.max_model_len
        require(
            needed <= room,
            f"vLLM has room for {room} tokens, and a prompt with its reply needs {needed}: raise "
            "rollout.vllm_memory, or lower data.max_prompt_tokens or rollout.max_tokens",
        )
        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for _, prompt, _ in jobs],
            [self.sampling(seed, temperature) for _, _, seed in jobs],
            use_tqdm=False,
        )
        mine = [out.outputs[0] for job, out in zip(jobs, outputs, strict=True) if job[0] == me]
        for request, output in zip(requests, mine, strict=True):
            for token, logprobs in zip(output.token_ids, output.logprobs, strict=True):
                if not self.extend(request.reply, token, logprobs[token].logprob):
                    break

    def sampling(self, seed: int, temperature: float) -> Any:
        """A request for each reply: with n > 1, neighbouring seeds would repeat replies."""
        return self.parameters(
            seed=seed,
            temperature=temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            max_tokens=self.config.max_tokens,
            stop=self.config.stop,
            stop_token_ids=sorted(self.stop_ids),
            skip_special_tokens=False,  # a stop string may be one
            detokenize=bool(self.config.stop),
            logprobs=0,
        )


def engine_options(policy: Policy, config: RolloutConfig) -> dict[str, Any]:
    options = {
        "model": policy.lm.name_or_path,
        "load_format": "dummy",
        "dtype": str(policy.dtype).removeprefix("torch."),
        "trust_remote_code": policy.lm.is_remote_code(),  # it was, if this model could be loaded
        "distributed_executor_backend": "external_launcher"
        if distributed.world_size() > 1
        else "uni",
        "tensor_parallel_size": config.ranks_per_engine,
        "max_num_seqs": config.max_batch,
        "max_model_len": -1,  # the longest that fits in the cache
        "enable_prefix_caching": True,
        "generation_config": "vllm",  # not the checkpoint's top-k and penalties
        "logprobs_mode": "processed_logprobs",  # the default leaves the temperature out
        "seed": 0,
        "disable_log_stats": True,
    }
    if policy.device.type == "cpu":
        return options | {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
    return options | {
        "gpu_memory_utilization": config.vllm_memory,
        "enable_sleep_mode": policy.device.type == "cuda",
        "enable_extensible_kv_cache": False,  # or it would grow into the trainer's memory
    }


def start_vllm(policy: Policy, tokenizer: Any, config: RolloutConfig) -> tuple[Any, str | None]:
    """The sampler or the problem. The ranks agree after each stage, so that none waits alone."""
    started: list[Sampler] = []
    problem = (
        problem_on_any_rank(import_vllm)
        or problem_on_any_rank(lambda: started.append(VllmSampler(policy, tokenizer, config)))
        or problem_on_any_rank(check_sampler, started[0], policy)
    )
    if problem and started:
        started.pop().sleep()
    return next(iter(started), None), problem


@torch.no_grad()
def check_sampler(sampler: Sampler, policy: Policy) -> None:
    """Sample a few tokens, in fp32 if possible, for stock attention to score. It ends asleep."""
    if isinstance(sampler, SharedSampler) and policy.kernel is None:
        raise Unsupported("it needs shared-prompt attention")
    prompts = [prompt for prompt, _ in model.probe_pairs(policy)[::2]]
    sampler.sleep()  # as before every step
    sampler.sync_weights(policy)
    with policy.using(policy.kernel and "sdpa", torch.float32):
        short = sampler.with_settings(max_tokens=4, max_batch=2 * len(prompts))
        groups = short.sample(prompts, range(len(prompts)), samples=2, temperature=1.0)
    sampler.sleep()
    pairs = [(p, reply.ids) for p, group in zip(prompts, groups, strict=True) for reply in group]
    with policy.using(None, torch.float32):
        exact, bound = policy(pairs)[0], model.TOLERANCE
    if isinstance(sampler, VllmSampler):  # it has only the precision that it started with
        with policy.using(None, policy.dtype):
            bound += model.BF16_SLACK * model.distance(policy(pairs)[0], exact)
    found = exact.new_tensor([x for group in groups for reply in group for x in reply.logprobs])
    model.compare({"log-probs": found}, {"log-probs": exact}, {"log-probs": bound})


def stop_ids(policy: Policy, tokenizer: Any) -> set[int]:
    """Every EOS id. A model's three configs may each name others."""
    found: set[int] = set()
    for source in (policy.lm.generation_config, policy.lm.config.get_text_config(), tokenizer):
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    return found
