"""The card's state, which tests and benchmarks may read and set. Only a simulated process has it.

counts   "kernels" that Python launched, "replayed kernels", "waits", "captures", "replays",
         "bytes to cpu", "bytes to cuda", and "nccl <collective>"
waits    by "file:line cause"
memory   see `Memory`
hooks    compute(op, args, kwargs, run) stands for a kernel's arithmetic, `run(*args, **kwargs)`.
         It gets CPU tensors, and may return meta tensors for results that it leaves out.
         watch(op, args, kwargs, result) sees each kernel that Python launches or captures.
"""

import ctypes
import os
from collections import Counter
from types import SimpleNamespace

import torch

from simulated_gpu.build import SHIM_VARIABLE


class Memory(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "total",  # bytes, as are the next six
            "used",
            "peak",
            "reserved",
            "peak_reserved",
            "pinned",  # in use or cached
            "ever_pinned",
            "poison",  # whether new memory is filled with NaN. Without it, no page is touched
            "allocations",  # so far
            "capture_pool",
            "gpus",
        )
    )


shim = ctypes.PyDLL(os.environ[SHIM_VARIABLE])
shim.sim_allocation_at.argtypes = [ctypes.c_int64, ctypes.c_int64]
shim.sim_pool_at.argtypes = shim.sim_poison_after.argtypes = [ctypes.c_int64]
shim.sim_join_pool.argtypes = shim.sim_leave_pool.argtypes = [ctypes.c_int64]
shim.sim_allocation_at.restype = shim.sim_pool_at.restype = ctypes.c_int64
shim.sim_join_pool.restype = ctypes.c_bool

memory = Memory.in_dll(shim, "sim_memory")
memory.total = int(float(os.environ.get("SIMULATED_GPU_GB", 85)) * 1e9)
memory.gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # one for each rank
memory.poison = True
capability = divmod(int(os.environ.get("SIMULATED_GPU_SM", 90)), 10)

counts, waits = Counter(), Counter()
hooks = SimpleNamespace(compute=lambda op, args, kwargs, run: run(*args, **kwargs), watch=None)
state = SimpleNamespace(capture=None, sync_debug_mode=0)

host = torch.ops.simulated_gpu.host.default._op  # a CPU tensor at the same addresses


def each(function, value):
    """Applies a function to every tensor in an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list):
        return [each(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple([each(function, item) for item in value])
    if isinstance(value, dict):
        return {name: each(function, item) for name, item in value.items()}
    return value


def tensors(value):
    found = []
    each(found.append, value)
    return found
