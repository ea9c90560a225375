"""Gloo in NCCL's place, behind NCCL's rules. Each collective has finished when it returns."""

import torch
import torch.distributed as dist

from simulated_gpu.card import counts, each, host, tensors


def check(name, given):
    counts[f"nccl {name}"] += 1
    own = torch.device("cuda", torch.cuda.current_device())
    if not all(x.device == own and x.is_contiguous() for x in given):
        raise RuntimeError(f"NCCL's {name} needs contiguous tensors on this rank's GPU")


def collective(op, *args, **kwargs):
    check(op._opname, tensors((args, kwargs)))
    result = op(*each(host, args), **each(host, kwargs))
    has_outputs = isinstance(result, tuple)
    work = result[-1] if has_outputs else result
    dist.Work.unbox(work).wait()
    return (args[0], work) if has_outputs else work


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """A group that is made by hand goes past the dispatcher."""

    def broadcast(self, x, root):
        check("broadcast", [x])
        return super().broadcast(host(x), root)


def install():
    join = dist.init_process_group

    def init_process_group(backend, *args, **kwargs):
        return join(backend.replace("nccl", "gloo"), *args, **kwargs)

    dist.init_process_group, dist.ProcessGroupNCCL = init_process_group, ProcessGroupNCCL
    dist.is_backend_available = lambda name: name in ("gloo", "nccl")
