"""CUDA graphs. A replay runs the captured kernels on the same addresses, and no other Python."""

import itertools
import weakref

import torch

from simulated_gpu.card import counts, each, hooks, host, memory, shim, state, tensors
from simulated_gpu.kernels import on_meta

POOLS = itertools.count(1)


def graph_pool_handle():
    return 0, next(POOLS)


def extent(x):
    """A tensor's first address, and the one after its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def is_by_address(x):
    """A scalar from the host is passed by value instead."""
    return x.is_cuda or x.is_pinned()


class Capture:
    def __init__(self, pool):
        self.pool, self.allocations_before = pool, memory.allocations
        self.calls = []
        self.outside = {}  # the extents that it uses beyond its pool, each with an operator
        self.has_failed = False

    def is_new(self, x):
        return x.is_cuda and shim.sim_allocation_at(*extent(x)) > self.allocations_before

    def rehearse(self, call, written):
        """A capture runs nothing. This runs only to learn shapes, and changes no older memory."""
        op, args, kwargs, _ = call
        if not all(map(self.is_new, tensors(written))):
            return None
        try:
            return hooks.compute(*call)
        except (IndexError, RuntimeError):  # perhaps from inputs that are not filled in yet
            if op._opname.startswith("_flash"):  # its meta kernel would skip our checks
                raise
            return op(*each(on_meta, args), **each(on_meta, kwargs))

    def record(self, op, args, kwargs, run, made):
        for x in tensors((args, kwargs)):
            if is_by_address(x) and x.numel() and shim.sim_pool_at(x.data_ptr()) != self.pool:
                self.outside[extent(x)] = op
        args, kwargs = each(lambda x: host(x) if is_by_address(x) else x.clone(), (args, kwargs))
        self.calls.append(((op, args, kwargs, run), each(host, made)))


class CUDAGraph:
    """torch's own `torch.cuda.graph` drives it, and so empties the caches first."""

    def __init__(self, keep_graph=False):
        self.captured, self.leave_pool = None, lambda: None

    def capture_begin(self, pool=None, **_):
        if self.captured or state.capture:
            raise RuntimeError("This CUDAGraph has been captured, or another capture is underway")
        _, number = pool or graph_pool_handle()
        if not shim.sim_join_pool(number):
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: this pool has no graph left")
        self.leave_pool = weakref.finalize(self, shim.sim_leave_pool, number)
        state.capture, memory.capture_pool = Capture(number), number
        counts["captures"] += 1

    def capture_end(self):
        capture, state.capture, memory.capture_pool = state.capture, None, 0
        shim.sim_poison_after(capture.allocations_before)
        if capture.has_failed:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        self.captured = capture

    def pool(self):
        return 0, self.captured.pool

    def reset(self):
        self.captured = None
        self.leave_pool()

    def replay(self):
        if not self.captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        for (start, end), op in self.captured.outside.items():
            if not shim.sim_allocation_at(start, end):
                # A real card says nothing, so this is no RuntimeError, which a fallback may catch.
                raise SystemError(f"a CUDA graph uses memory that was freed, in {op}")
        counts["replays"] += 1
        counts["replayed kernels"] += len(self.captured.calls)
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowAutograd():
            for call, made in self.captured.calls:
                for kept, new in zip(made, tensors(hooks.compute(*call)), strict=False):
                    if not new.is_meta:
                        kept.copy_(new)
