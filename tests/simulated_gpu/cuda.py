"""What `torch.cuda` has in a CUDA build, as far as we and our libraries use it."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from simulated_gpu import graphs
from simulated_gpu.card import capability, memory, shim, state
from simulated_gpu.rules import wait

NAME = "simulated GPU"
SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}


def nothing(*_, **__):
    pass


class Event:
    """There is nothing to order, since every kernel ends before the next begins."""

    __init__ = record = wait = nothing

    def synchronize(self):
        wait("synchronize")

    def query(self):
        return True


class Stream(Event):
    wait_stream = wait_event = nothing

    def record_event(self, event=None):
        return event or Event()


def get_device_properties(device=None):
    major, minor = capability
    bandwidth = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}  # an H100's
    return SimpleNamespace(
        name=NAME, total_memory=memory.total, major=major, minor=minor, **bandwidth
    )


def set_sync_debug_mode(mode):
    state.sync_debug_mode = SYNC_DEBUG_MODES.get(mode, mode)


def reset_peak_memory_stats(device=None):
    memory.peak, memory.peak_reserved = memory.used, memory.reserved


def empty_cache():
    if not state.capture:
        shim.sim_empty_cache(False)


# Each is an object of its own, since Dynamo has a rule for each name and looks it up by identity.
REPLACED = {
    "_initialized": True,
    "_lazy_init": lambda: None,
    "_lazy_call": lambda call, **_: None,
    "init": lambda: None,
    "is_available": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or capability[0] >= 8,
    "device_count": lambda: memory.gpus,
    "current_device": lambda: torch._C._accelerator_getDeviceIndex(),
    "set_device": lambda device: torch.accelerator.set_device_index(device),
    "device": lambda device: nullcontext(),
    "get_device_properties": get_device_properties,
    "get_device_name": lambda device=None: NAME,
    "get_device_capability": lambda device=None: capability,
    # The kernels draw from the CPU's generator, which callers save and restore as well.
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: None,
    "empty_cache": empty_cache,
    "mem_get_info": lambda device=None: (memory.total - memory.reserved, memory.total),
    "memory_allocated": lambda device=None: memory.used,
    "memory_reserved": lambda device=None: memory.reserved,
    "max_memory_allocated": lambda device=None: memory.peak,
    "max_memory_reserved": lambda device=None: memory.peak_reserved,
    "reset_peak_memory_stats": reset_peak_memory_stats,
    "Stream": Stream,
    "Event": Event,
    "current_stream": lambda device=None: Stream(),
    "stream": lambda stream: nullcontext(),
    "synchronize": lambda device=None: wait("synchronize"),
    "get_sync_debug_mode": lambda: state.sync_debug_mode,
    "set_sync_debug_mode": set_sync_debug_mode,
    "CUDAGraph": graphs.CUDAGraph,
    "graph_pool_handle": graphs.graph_pool_handle,
    "is_current_stream_capturing": lambda: bool(state.capture),
}


def install_storage_methods():
    """A CPU build refuses these two for a CUDA storage."""
    resize, clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resized(storage, size):
        (torch.ops.simulated_gpu.resize if storage.is_cuda else resize)(storage, size)
        return storage

    def cloned(storage):
        if not storage.is_cuda:
            return clone(storage)
        as_tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_tensor.clone().untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resized, cloned


def install():
    vars(torch.cuda).update(REPLACED)
    torch.accelerator.empty_cache = lambda: empty_cache()
    torch._C._host_emptyCache = lambda: shim.sim_empty_cache(True)
    install_storage_methods()
