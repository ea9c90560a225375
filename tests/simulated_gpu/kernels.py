"""Runs an operator on the card: CUDA's rules first, then the CPU's kernel on the same memory."""

from functools import cache

import torch

from simulated_gpu import flash, rules
from simulated_gpu.card import counts, each, hooks, host, state, tensors

aten = torch.ops.aten
# These change what a tensor points at, and launch nothing.
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
VIEWS |= {"set_", "is_set_to", "resize_"}
# Those for which the CPU has no kernel of its own, or one that takes less.
SPECIAL = {
    "copy_": aten.copy_.default,
    "mm.dtype": lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    "histc": lambda x, *rest: aten.histc(x.float(), *rest).to(x.dtype),
    "convolution": aten.convolution.default,
    "convolution_backward": aten.convolution_backward.default,
    "_grouped_mm": aten._grouped_mm.default,
    "_flash_attention_forward": flash.checked_forward,
    "_flash_attention_backward": flash.backward,
}


def view(op, *args, **kwargs):
    if op._opname == "resize_":  # the CPU's kernel would move the tensor to the host
        x, shape = args
        size = (x.storage_offset() + torch.Size(shape).numel()) * x.itemsize
        if size > x.untyped_storage().nbytes():
            x.untyped_storage().resize_(size)
    return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def launch(op, run, *args, **kwargs):
    """`run` does the arithmetic of `op`, on CPU tensors."""
    given = tensors(args) + tensors(kwargs) if kwargs else tensors(args)
    device = next(x.device for x in given if x.is_cuda)
    rules.check(op, args, kwargs, given, device)
    written = [args[i] if i < len(args) else kwargs[name] for i, name in written_arguments(op)]
    if written and kwargs:
        size_outputs(op, args, kwargs)
    counts["kernels"] += 1
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowAutograd():
        call = op, each(on_host, args), each(on_host, kwargs), run
        result = state.capture.rehearse(call, written) if state.capture else hooks.compute(*call)
        if written:
            made = []
            result = returned(op, written)
        else:
            result = each(lambda x: to_card(x, device), result)
            made = result
        if state.capture:
            state.capture.record(op, args, kwargs, run, tensors(made))
    if hooks.watch:
        hooks.watch(op, args, kwargs, result)
    return result


@cache
def written_arguments(op):
    return [
        (i, argument.name) for i, argument in enumerate(op._schema.arguments) if argument.is_write
    ]


def returned(op, written):
    count = len(op._schema.returns)
    return None if count == 0 else written[0] if count == 1 else tuple(written)


def size_outputs(op, args, kwargs):
    """An empty `out=` is sized by the kernel, which the CPU's cannot do to the card's memory."""
    outputs = [name for _, name in written_arguments(op) if name in kwargs]
    if empty := [name for name in outputs if not any(x.numel() for x in tensors(kwargs[name]))]:
        meta_args, meta_kwargs = each(on_meta, (args, kwargs))
        op(*meta_args, **meta_kwargs)
        for name in empty:
            for x, sized in zip(tensors(kwargs[name]), tensors(meta_kwargs[name]), strict=True):
                x.resize_(sized.shape)


def on_host(x):
    return host(x) if x.is_cuda else x


def on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def to_card(x, device):
    result = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    if not x.is_meta:
        host(result).copy_(x)
    return result
