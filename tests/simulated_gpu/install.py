"""Plugs the card into torch, right after torch is imported."""

import warnings
from functools import partial

import torch
import torch._dynamo  # noqa: F401  (it must see the real torch.cuda)

from simulated_gpu import collectives, cuda, inductor, kernels

LIBRARIES = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}
IN_SHIM = {"empty.memory_format", "empty_strided"}


def kernel_for(space, name):
    base, _, overload = name.partition(".")
    op = getattr(getattr(getattr(torch.ops, space), base), overload or "default")
    if space == "c10d":
        return partial(collectives.collective, op)
    if base in kernels.VIEWS:
        return partial(kernels.view, op)
    return partial(kernels.launch, op, kernels.SPECIAL.get(name, op))


def register_kernels():
    """For each operator with a CPU kernel. The others are made of those, on any device."""
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if space in LIBRARIES and name not in IN_SHIM and (has_kernel or name in kernels.SPECIAL):
            LIBRARIES[space].impl(name, kernel_for(space, name), "CUDA")
    LIBRARIES["aten"].impl("record_stream", cuda.nothing, "CUDA")


def install():
    with warnings.catch_warnings(action="ignore"):  # c10d has CUDA kernels, which ours replace
        register_kernels()
    cuda.install()
    collectives.install()
    inductor.install()
