"""Several runs through real vLLM in one process, none of which may leave anything behind.

The arguments: who makes the default group (`run` or `caller`), a folder, and the job's settings.
"""

import gc
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import pytest
import torch
import torch.distributed as dist

import train
from vllm_sampler import VllmSampler

owner, folder, *job = sys.argv[1:]
if owner == "caller":
    dist.init_process_group("gloo")
callers, destroy = dist.group.WORLD, dist.destroy_process_group


def run(name, backend):
    train.train([*job, f"out={folder}/{name}", f"rollout.backend={backend}"])


def assert_no_engine():
    assert not gc.get_freeze_count()
    gc.collect()
    modules = [type(x) for x in gc.get_objects() if issubclass(type(x), torch.nn.Module)]
    assert not [kind for kind in modules if kind.__name__ == "QKVParallelLinear"]
    assert dist.destroy_process_group is destroy


def assert_nothing_left():
    assert_no_engine()
    assert dist.group.WORLD is callers
    assert len(dist.distributed_c10d._world.pg_names) == (owner == "caller")


run("first", "vllm")
assert_nothing_left()

with mock.patch.object(VllmSampler, "sync_weights"):  # so it stays on its random weights
    run("disagrees", "auto")
assert_nothing_left()

halfway = "vllm.v1.engine.core.EngineCore._initialize_kv_caches"
with mock.patch(halfway, side_effect=RuntimeError("no cache")):
    run("does-not-start", "auto")
assert_no_engine()  # among several ranks, an error leaves its groups to end with the default one
assert dist.group.WORLD is callers

with mock.patch("train.update", lambda *_: 1 / 0), pytest.raises(ZeroDivisionError) as failure:
    run("fails", "vllm")
assert_no_engine()  # though `failure` holds the run's frames

run("last", "vllm")
assert_no_engine()
if owner == "caller":
    dist.barrier()
