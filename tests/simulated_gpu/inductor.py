"""torch.compile on the simulated card, with the costs that Inductor's code would have on an H100.

Dynamo, AOTAutograd, and Inductor's passes, scheduler and code generator are all the real ones, and
so are their guards. The Triton code is never built. Values come from the graph's operators, one by
one, and the counters get Inductor's kernels in their place. counts["compilations"] is of graphs,
forward and backward. The peak of allocated memory leaves out what a fused kernel does not store,
but reserved memory and counts["replayed kernels"] are those of the operators.
"""

from collections import Counter
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import sympy
import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.virtualized import V
from torch.utils import _triton

from simulated_gpu.card import counts, hooks, memory

H100 = {
    "multi_processor_count": 132,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "max_threads_per_block": 1024,
    "warp_size": 32,
    "gcnArchName": "",  # a build without a CUDA version is taken for AMD's
}
FUSED = SimpleNamespace(_opname="fused")  # for `hooks.watch`, with the graph's inputs and its bytes


def install():
    plain_properties, plain_compile = torch.cuda.get_device_properties, torch.compile

    def properties(device=None):
        return SimpleNamespace(**vars(plain_properties(device)) | H100)

    def compile(*args, **kwargs):
        patch_inductor()  # no sooner, since it takes a second to import
        return plain_compile(*args, **kwargs)

    torch.cuda.get_device_properties, torch.compile = properties, compile
    CudaInterface.get_device_properties = staticmethod(properties)
    CudaInterface.current_device = staticmethod(torch.cuda.current_device)


@cache
def patch_inductor():
    from torch._inductor import compile_fx, scheduler

    def compile_graph(module, inputs, **options):
        if not any(device.type == "cuda" for device in compile_fx.get_all_devices(module)):
            return on_cpu(module, inputs, **options)
        counts["compilations"] += 1
        return Compiled(module, inputs, options["is_inference"], options["is_backward"])

    on_cpu, compile_fx._compile_fx_inner = compile_fx._compile_fx_inner, compile_graph
    scheduler.has_triton = lambda: True
    _triton.triton_hash_with_backend = lambda: "simulated"
    torch._functorch.config.enable_autograd_cache = False  # it can store only built code


@contextmanager
def lowered(module, inputs, is_inference, is_backward):
    """Inductor's own steps, up to the source code. They change `module` in place."""
    from torch._inductor import compile_fx

    shapes = module.shape_env or compile_fx.shape_env_from_inputs(inputs)
    compile_fx.view_to_reshape(module)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(module, inputs)
    compile_fx._recursive_record_original_output_strides(module)
    with V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
        graph = compile_fx.GraphLowering(
            module, inputs, shapes, is_inference=is_inference, is_backward=is_backward
        )
        graph.freeze_runtime_asserts()
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            yield graph, graph.codegen()[0].value


def bytes_of(graph, name):
    buffer = graph.try_get_buffer(name)
    if name in graph.removed_buffers or buffer is None or not buffer.has_tensor_output():
        return 0  # it lives in a kernel's registers, or is no tensor
    return buffer.get_numel() * buffer.get_dtype().itemsize


def traffic(graph, kernel):
    """What it reads and writes of each buffer, and of none more than all, in each direction.

    Inductor's own estimate takes a fused kernel to touch the whole of a buffer that it slices.
    """
    total = sympy.S.Zero
    for accesses in (kernel.read_writes.reads, kernel.read_writes.writes):
        touched = Counter()
        for access in accesses:
            if isinstance(access, torch._inductor.dependencies.MemoryDep):
                count = sympy.prod(access.size) if access.is_indirect() else access.get_numel()
                touched[access.name] += count * graph.get_dtype(access.name).itemsize
        for name, size in touched.items():
            stored = graph.scheduler.mutation_real_name.get(name, name)
            total += sympy.Min(size, bytes_of(graph, stored))
    return graph.sizevars.remove_precomputed_replacements(total)


def bytes_held(graph):
    """At each kernel: those of the buffers that the graph has made and not yet freed."""
    live = {}
    for node in graph.scheduler.nodes:
        for buffer in node.get_outputs():
            if not buffer.get_aliases() and not buffer.get_mutations():
                live[buffer.get_name()] = bytes_of(graph, buffer.get_name())
        yield sympy.Add(*live.values())
        for name in node.last_usage:
            live.pop(name, None)


class Compiled(torch.fx.Interpreter):
    """One graph. `source` is the code that Inductor would have run."""

    def __init__(self, module, inputs, is_inference, is_backward):
        with lowered(module, inputs, is_inference, is_backward) as (graph, source):
            self.source, nodes = source, graph.scheduler.nodes
            self.traffic = [traffic(graph, node) for node in nodes if is_triton_kernel(node)]
            self.held = list(bytes_held(graph))
            # Such as cuBLAS and flash attention, which are counted as in eager code.
            self.called = {node.node.fx_node for node in nodes if node.is_extern()}
        super().__init__(module)
        self.examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self.figures = cache(self.figures)
        self._boxed_call = True  # it takes a list, and empties it so that inputs can be freed

    def figures(self, sizes):
        """Each fused kernel's bytes, and the most memory that a call adds."""
        values = {}
        for symbolic, size in zip(sizes_of(self.examples), sizes, strict=True):
            if isinstance(symbolic, torch.SymInt):
                values |= dict.fromkeys([symbolic.node._expr, symbolic.node.expr], size)
        moved = [int(x.subs(values)) for x in self.traffic]
        return moved, max((int(x.subs(values)) for x in self.held), default=0)

    def __call__(self, inputs):
        moved, most = self.figures(tuple(sizes_of(inputs)))
        for size in moved:
            counts["kernels"] += 1
            if hooks.watch:
                hooks.watch(FUSED, (inputs, size), {}, None)
        peak = max(memory.peak, memory.used + most)
        outputs = self.boxed_run(inputs)
        self.env.clear()  # or it would keep them alive
        memory.peak = peak
        return outputs

    def run_node(self, node):
        if node in self.called:
            return super().run_node(node)
        kernels, watch = counts["kernels"], hooks.watch
        hooks.watch = None
        try:
            return super().run_node(node)
        finally:
            counts["kernels"], hooks.watch = kernels, watch


def is_triton_kernel(node):
    does_nothing = isinstance(node, torch._inductor.scheduler.NopKernelSchedulerNode)
    return node.is_gpu() and not node.is_extern() and not does_nothing


def sizes_of(inputs):
    for x in inputs:
        if isinstance(x, torch.Tensor):
            yield from x.shape
        elif isinstance(x, int | torch.SymInt):
            yield x
