"""The memory that a run will need, and what to change when there is too little."""

import ctypes
import math
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

import distributed
from config import Config, UserError
from model import Network
from update import Learner

M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
ADVICE = (
    "out of memory. For activations, lower optim.micro_batch_tokens or set model.recompute=true. "
    "For the cache, lower rollout.max_batch, rollout.max_tokens or rollout.vllm_memory. For "
    "weights and Adam's state, set parallel.shard=full, parallel.offload=true or lora.rank=32"
)


@contextmanager
def explained_shortage() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_cpu = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if on_cpu or isinstance(error, torch.OutOfMemoryError):
            raise UserError(f"{ADVICE}. The cause: {str(error)[:300]}") from error
        raise


def return_freed_memory() -> None:
    """Gathering and freeing layers leaves holes in the heap that outweigh what sharding saves."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)


def local_bytes(parameters: Iterable[Tensor]) -> int:
    return sum(distributed.local_rows(parameter)[0].nbytes for parameter in parameters)


def cache_bytes(policy: Network, config: Config) -> int:
    """Of the replies' keys and values. The prompts' come on top, once for each group."""
    shape, rollout = policy.lm.config.get_text_config(), config.rollout
    heads = getattr(shape, "num_attention_heads", 0)  # none in a state-space model
    size = heads and (getattr(shape, "head_dim", None) or shape.hidden_size // heads)
    kv_heads = getattr(shape, "num_key_value_heads", 0) or heads
    per_token = 2 * len(policy.layers()) * kv_heads * size
    replies = math.ceil(rollout.prompts / distributed.world_size("samplers")) * rollout.samples
    return min(replies, rollout.max_batch) * rollout.max_tokens * per_token * policy.dtype.itemsize


def peak_bytes() -> int | None:
    """Of this process so far: on the accelerator, if it has used one."""
    device = torch.accelerator.current_accelerator(check_available=True)
    most = getattr(torch.get_device_module(device or "cpu"), "max_memory_allocated", None)
    if most and most():
        return most()
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def readable(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def estimate(learner: Learner, config: Config, with_vllm: bool) -> str:
    """What this rank holds, activations aside."""
    policy, optimizers = learner.policy, learner.optimizers
    networks = {network for network in (policy, learner.reference, learner.critic) if network}
    sizes = {
        "weights": sum(local_bytes(network.parameters()) for network in networks),
        "gradients": max(local_bytes(network.trainable()) for network in optimizers),
        "optimizer": 2 * sum(local_bytes(learner.own_state(network)) for network in optimizers),
    }
    if not with_vllm:
        sizes["cache"] = cache_bytes(policy, config)
        if config.parallel.shard == "full":
            sizes["sampler's weights"] = policy.lm.num_parameters() * policy.dtype.itemsize
    parts = [f"{name} {readable(size)}" for name, size in sizes.items()]
    if with_vllm:
        parts.append("vLLM's own weights and cache")
    place = " (the first three in host memory)" if config.parallel.offload else ""
    return f"{', '.join(parts)} a rank{place}, and activations"
