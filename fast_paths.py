"""Choose the attention kernel and the sampler. A fast path must first agree with the stock one.

`auto` takes the first candidate that passes on every rank, and gives the reasons for those that
did not. An explicit choice that fails is an error.
"""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import attention
import distributed
from attention import Unsupported
from config import RolloutConfig, require
from console import say
from model import Network, Pair, Policy
from rollout import HFSampler, Sampler, SharedSampler, UncachedSampler
from vllm_sampler import VllmSampler, import_vllm

# In fp32, rounding stays far below this, and a wrong mask or position lands far above it.
TOLERANCE = 1e-3
BF16_SLACK = 4  # a bf16 kernel may be this many times further from fp32 than stock bf16 is


def choose_attention(network: Network, requested: str) -> str:
    """Switch `network` to the best kernel that works, and describe the choice."""
    rejected: list[str] = []
    for kernel in ("flash", "sdpa") if requested == "auto" else (requested,):
        problem = problem_on_any_rank(check_kernel, network, kernel)
        if problem is None:
            network.use(kernel)
            return "; ".join([f"{kernel}, prompts shared (agrees with stock attention)", *rejected])
        require(requested == "auto", f"model.attention={kernel} cannot be used: {problem}")
        rejected.append(f"not {kernel}: {problem}")
    return "; ".join(["stock, on padded rows", *rejected])


def choose_sampler(policy: Policy, tokenizer: Any, config: RolloutConfig) -> tuple[Sampler, str]:
    """The best sampler that works, and a description of the choice. It awaits its `load`."""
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


def start_vllm(
    policy: Policy, tokenizer: Any, config: RolloutConfig
) -> tuple[Sampler | None, str | None]:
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


def problem_on_any_rank(check: Callable[..., object], *args: Any) -> str | None:
    problems = []
    try:
        check(*args)
    except Unsupported as error:
        problems.append(str(error))
    except Exception as error:  # a model or library that does not fit can fail in any way
        problems.append(f"{type(error).__name__}: {error}".splitlines()[0])
    return next(iter(distributed.gather(problems)), None)


def check_flash_can_run(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda":
        raise Unsupported("it needs a CUDA GPU")
    if dtype != torch.bfloat16:
        raise Unsupported("it needs bf16")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise Unsupported("it needs an Ampere GPU or a newer one")
    try:
        import flash_attn  # noqa: F401
    except ImportError as error:
        raise Unsupported(f"flash-attn does not import ({error})") from error


def check_kernel(network: Network, kernel: str) -> None:
    if kernel == "flash":
        check_flash_can_run(network.device, network.dtype)
    attention.check_architecture(network.lm.config)
    if not network.lm._can_set_attn_implementation():
        raise Unsupported("the model has attention code of its own")
    # Whether the layout suits the model shows best in fp32, where only SDPA runs.
    exact = probe(network, None, torch.float32)
    compare(probe(network, "sdpa", torch.float32), exact, dict.fromkeys(exact, TOLERANCE))
    if network.dtype != torch.float32:
        stock = probe(network, None, network.dtype)
        bounds = {k: TOLERANCE + BF16_SLACK * distance(stock[k], exact[k]) for k in exact}
        compare(probe(network, kernel, network.dtype), exact, bounds)


def probe_pairs(network: Network) -> list[Pair]:
    """Three prompts of different lengths, two that begin alike, with two uneven replies each."""
    rng = random.Random(0)
    ids = range(min(network.vocab_size, 1000))
    opening = rng.choices(ids, k=3)
    prompts = [opening + rng.choices(ids, k=6), opening + rng.choices(ids, k=2), [ids[-1]] * 2]
    return [(prompt, rng.choices(ids, k=length)) for prompt in prompts for length in (5, 2)]


def probe(network: Network, kernel: str | None, dtype: torch.dtype) -> dict[str, Tensor]:
    """The output for a small batch, and a gradient that has come back through every layer."""
    pairs = probe_pairs(network)
    with network.using(kernel, dtype):
        if isinstance(network, Policy):
            name, output = "log-probs", network(pairs, temperature=1.0)[0]
        else:  # not its values: a new critic's are all 0
            name, output = "states", network.reply_states(pairs)[:, :8].float()
        (gradient,) = torch.autograd.grad(output.sum(), network.lm.get_input_embeddings().weight)
    return {name: output.detach(), "gradients": gradient.sum(dim=0)}


def distance(found: Tensor, expected: Tensor) -> float:
    """The root mean square of the differences, relative to the spread of the values."""
    return ((found - expected).square().mean().sqrt() / expected.std().clamp(min=1e-6)).item()


def compare(found: dict[str, Tensor], exact: dict[str, Tensor], bounds: dict[str, float]) -> None:
    for name, bound in bounds.items():
        error = distance(found[name], exact[name])
        if not error <= bound:  # NaN fails too
            raise Unsupported(f"{name} differ from stock attention's by {error:.1g}")


@torch.no_grad()
def check_sampler(sampler: Sampler, policy: Policy) -> None:
    """Sample a few tokens, in fp32 if possible, for stock attention to score. It ends asleep."""
    if isinstance(sampler, SharedSampler) and policy.kernel is None:
        raise Unsupported("it needs shared-prompt attention")
    prompts, config = [prompt for prompt, _ in probe_pairs(policy)[::2]], sampler.config
    sampler.config = replace(config, max_tokens=4, max_batch=2 * len(prompts))
    sampler.sleep()  # as before every step
    sampler.load(policy)
    with policy.using(policy.kernel and "sdpa", torch.float32):
        groups = sampler.sample(prompts, range(len(prompts)), samples=2, temperature=1.0)
    sampler.sleep()
    sampler.config = config
    pairs = [(p, reply.ids) for p, group in zip(prompts, groups, strict=True) for reply in group]
    with policy.using(None, torch.float32):
        exact, bound = policy(pairs)[0], TOLERANCE
    if isinstance(sampler, VllmSampler):  # it has only the precision that it started with
        with policy.using(None, policy.dtype):
            bound += BF16_SLACK * distance(policy(pairs)[0], exact)
    found = exact.new_tensor([x for group in groups for reply in group for x in reply.logprobs])
    compare({"log-probs": found}, {"log-probs": exact}, {"log-probs": bound})
