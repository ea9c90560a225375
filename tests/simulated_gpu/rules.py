"""What CUDA refuses, and what makes the host wait for it."""

import sys
import warnings
from pathlib import Path

import torch

from simulated_gpu.card import capability, counts, state, tensors, waits

LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/"
# The host needs their result, or its size.
READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
READ_BACK |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
INDEXING = {"index", "index_put_", "_index_put_impl_"}
TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "where", "index_fill_", "searchsorted", *INDEXING}
SYNCHRONIZING = "called a synchronizing CUDA operation"


def wait(cause):
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    waits[f"{Path(file).name}:{line} {cause}"] += 1
    counts["waits"] += 1
    if state.capture:
        state.capture.has_failed = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {cause}")
    if state.sync_debug_mode == 2:
        raise RuntimeError(SYNCHRONIZING)
    if state.sync_debug_mode == 1:
        warnings.warn_explicit(SYNCHRONIZING, UserWarning, file, line)


def check_copy(target, source, non_blocking=False):
    if target.is_cuda == source.is_cuda or not target.numel():
        return
    counts[f"bytes to {target.device.type}"] += target.nbytes
    on_host = source if target.is_cuda else target
    if not (non_blocking and on_host.is_pinned()):
        wait(f"copy to {target.device.type}")


def check(op, args, kwargs, given, device):
    """`given` are the tensors among the arguments."""
    name = op._opname
    if name == "copy_":
        return check_copy(*args, **kwargs)
    indices = tensors(args[1]) if name in INDEXING and args[0].is_cuda else []
    for x in given:
        if x.device != device and not any(x is index for index in indices):
            check_host_scalar(op, x, given, device)
    if any(index.is_cpu or index.dtype == torch.bool for index in indices):
        wait("index")
    elif name in READ_BACK and kwargs.get("output_size") is None:
        wait(name)
    elif name == "_grouped_mm" and not has_grouped_kernel(args[0].dtype):
        wait(name)  # torch then reads the offsets back


def has_grouped_kernel(dtype):
    return capability[0] in (9, 10) and dtype == torch.bfloat16


def check_host_scalar(op, x, given, device):
    takes_scalars = torch.Tag.pointwise in op.tags or op._opname in TAKE_HOST_SCALARS
    is_written = op._schema.is_mutable and x is given[0]
    if not (takes_scalars and x.is_cpu and x.dim() == 0) or is_written:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} got {device} and {x.device}"
        )
