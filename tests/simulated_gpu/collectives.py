"""Gloo in NCCL's place, behind NCCL's rules. Each collective has finished when it returns.

So has a send or a receive, unless it is in a batch. Ranks that would block each other's streams
therefore hang here too.
"""

from functools import partial

import torch
import torch.distributed as dist

from simulated_gpu.card import counts, each, host, tensors

started = set()  # the names of the groups that have had a collective on the card
batches = []  # the one under way, if any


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
    if not batches:
        group = next(x for x in args if isinstance(x, torch.ScriptObject))
        started.add(dist.ProcessGroup.unbox(group).group_name)
        dist.Work.unbox(work).wait()
    return (args[0], work) if has_outputs else work


def batch_isend_irecv(real, operations):
    if operations[0].group.group_name not in started:
        raise RuntimeError("NCCL's first call in a group needs all of its ranks")
    batches.append(operations)
    for work in real(operations):
        work.wait()
    batches.pop()
    return []  # Gloo's would wait for another message if they were asked again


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
    dist.batch_isend_irecv = partial(batch_isend_irecv, dist.batch_isend_irecv)
    dist.is_backend_available = lambda name: name in ("gloo", "nccl")
