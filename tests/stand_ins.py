"""What only a GPU has, written plainly from its documentation: flash kernels and CUDA graphs."""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decode import Graphs, SharedSampler


def sequences(q, k, cu_q, cu_k, max_q, max_k, causal, scale, window, used=None):
    """Each one's queries and keys, and its attention weights. Masks align bottom-right."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and q.dtype == k.dtype
    assert q.dim() == k.dim() == 3 and q.stride(-1) == k.stride(-1) == 1
    assert (cu_q[0], cu_k[0], cu_q[-1], cu_k[-1]) == (0, 0, len(q), len(k))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    used = cu_k.diff() if used is None else used
    assert used.dtype == torch.int32 and (used <= cu_k.diff()).all()
    left, right = window[0], 0 if causal else window[1]
    for first, last, start, count in zip(cu_q[:-1], cu_q[1:], cu_k[:-1], used, strict=True):
        rows, keys = slice(first, last), slice(start, start + count)
        ahead = torch.arange(count) - torch.arange(count - (last - first), count)[:, None]
        hidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), repeated(k[keys], q)) * scale
        yield rows, keys, scores.masked_fill(hidden, -torch.inf).softmax(dim=-1)


def repeated(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def attend(q, k, v, *layout):
    with torch.autocast("cpu", enabled=False):
        parts = sequences(q, k, *layout)
        outputs = [torch.einsum("hqk,khd->qhd", p, repeated(v[keys], q)) for _, keys, p in parts]
    return torch.cat(outputs).to(q.dtype)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    """These are the first arguments of flash-attn's function, from 2.3 to 2.8."""
    assert not dropout_p
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return attend(q, k, v, *sizes, causal, softmax_scale, window_size)


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    assert not (dropout or debug)
    window = options.pop("window_size_left"), options.pop("window_size_right")
    rest = causal, options.pop("scale"), window, options.pop("seqused_k", None)
    assert not options
    unused = [torch.zeros(q.shape[1], len(q)) for _ in range(4)]
    return attend(q, k, v, cu_q, cu_k, max_q, max_k, *rest), *unused


def flash_backward(outer, q, k, v, _, __, cu_q, cu_k, max_q, max_k, dropout, causal, *___, **given):
    scale, window = given["scale"], (given["window_size_left"], given["window_size_right"])
    d_q, d_k, d_v = (torch.zeros(len(x), *q.shape[1:]) for x in (q, k, v))
    for rows, keys, p in sequences(q, k, cu_q, cu_k, max_q, max_k, causal, scale, window):
        d_p = torch.einsum("qhd,khd->hqk", outer[rows].float(), repeated(v[keys], q))
        d_scores = scale * p * (d_p - (p * d_p).sum(dim=-1, keepdim=True))
        d_q[rows] = torch.einsum("hqk,khd->qhd", d_scores, repeated(k[keys], q))
        d_k[keys] = torch.einsum("hqk,qhd->khd", d_scores, q[rows].float())
        d_v[keys] = torch.einsum("hqk,qhd->khd", p, outer[rows].float())
    d_k, d_v = (x.unflatten(1, (k.shape[1], -1)).sum(dim=2) for x in (d_k, d_v))
    return tuple(x.to(q.dtype) for x in (d_q, d_k, d_v))


@contextmanager
def torch_flash():
    """CPU kernels for torch's flash operators. Their schemas and varlen_attn are torch's own."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield


class Transfers(TorchFunctionMode):
    """Calls `report` at whatever would make the host wait for a GPU."""

    READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__")
    READS += ("__array__", "equal", "allclose", "nonzero", "unique", "masked_select", "bincount")
    READS += ("tensor", "as_tensor", "new_tensor")  # copies to the device wait too

    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        is_index = name in ("__getitem__", "__setitem__") and any(
            isinstance(x, list) or getattr(x, "dtype", None) == torch.bool
            for x in (args[1] if isinstance(args[1], tuple) else [args[1]])
        )
        if name in self.READS or is_index or (name == "where" and len(args) == 1):
            self.report(name)
        return func(*args, **kwargs or {})


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the same memory, and runs no Python of ours."""

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.overwritten, self.replays = [], set(), [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable and address(args[0]) not in self.made:
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **kwargs or {})
        given = set(map(address, tensors_in(args, kwargs)))
        self.made |= set(map(address, tensors_in(result))) - given
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                anew = func(*args, **kwargs)
                for kept, new in zip(tensors_in(result), tensors_in(anew), strict=True):
                    if address(kept) != address(new):
                        kept.copy_(new)

    def described(self):
        """Each operator with its numbers and shapes, and the place of what it did not make."""

        def describe(x):
            if not isinstance(x, torch.Tensor):
                return x
            return x.shape, x.stride(), x.dtype, address(x) in self.made or x.data_ptr()

        return [(func, [*map(describe, tree_leaves(given))]) for func, *given, _ in self.calls]


def use_cuda_graphs(monkeypatch):
    """Let rollout.py capture on a CPU. Returns the list that its graphs go into."""
    graphs, watching = [], ExitStack()

    @contextmanager
    def capture(graph, capture_error_mode):
        with graph:
            yield
        for tensor, before in reversed(graph.overwritten):  # a capture runs nothing
            tensor.copy_(before)
        graphs.append(graph)

    def warn(_):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)

    def set_mode(mode):
        watching.enter_context(Transfers(warn)) if mode == "warn" else watching.close()

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "set_sync_debug_mode": set_mode}
    stand_ins |= {"get_sync_debug_mode": int, "current_stream": object, "stream": nullcontext}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    start = SharedSampler.__init__

    def on_a_gpu(sampler, *args, **options):
        start(sampler, *args, **options)
        sampler.graphs = Graphs(torch.device("cuda"))

    monkeypatch.setattr(SharedSampler, "__init__", on_a_gpu)
    monkeypatch.setattr("support.linear.can_pack", lambda: False)  # no GPU has packed weights
    return graphs
