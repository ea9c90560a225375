"""Saving and resuming hold one tensor at a time. Under torchrun, this file is each rank's part."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    CPU,
    ROOT,
    SEARCHED,
    SMALL_TINY,
    TOKENIZER,
    TORCHRUN,
    LiveTensors,
    python,
    random_lm,
    run_training,
    save_lm,
)
from safetensors.torch import load_file

import distributed
import lora
from config import LoraConfig, UserError
from harness import checkpoint, records
from model import Policy

JOB = [*SMALL_TINY, f"reward.function={ROOT}/tests/cases/noise.py:grade", "eval.every=0", "steps=1"]
JOB += ["rollout.prompts=2", "rollout.samples=2", "rollout.max_tokens=2", "rollout.static=off"]


class HostCopies(LiveTensors):
    """Only new tensors in host memory count."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_new = not func.is_view and not func._schema.is_mutable
        is_on_host = type(result) is torch.Tensor and result.is_cpu
        return self.count(result) if is_new and is_on_host else result


def deep_model(folder):
    return save_lm(random_lm(num_hidden_layers=12), folder / "model")


def share_held(folder, *settings):
    """The most that saving holds in host memory, as a share of the weights."""
    copies = HostCopies()

    def watched(work, *inputs):
        with copies:
            work(*inputs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("save", "save_final"):
            work = getattr(checkpoint.Checkpoints, name)
            patch.setattr(checkpoint.Checkpoints, name, lambda *x, work=work: watched(work, *x))
        run_training(*JOB, f"model.path={folder / 'model'}", f"out={folder / 'run'}", *settings)
    return copies.peak / (folder / "model/model.safetensors").stat().st_size


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [[], ["lora.rank=2"], ["algo/ppo"]])
def test_saving_from_a_gpu_holds_little_in_host_memory(settings, tmp_path):
    deep_model(tmp_path)
    share = share_held(tmp_path, "model.device=auto", *settings)
    assert share < 0.2 and (share > 0 or not torch.cuda.is_available())


@pytest.mark.skipif(sys.platform == "win32", reason="it has no torchrun")
def test_so_does_saving_split_layers_and_one_full_disk_stops_both_ranks(tmp_path):
    deep_model(tmp_path)
    searched = os.pathsep.join([SEARCHED, str(ROOT / "tests")])
    launch = [*TORCHRUN, "--standalone", "--nproc-per-node=2", __file__, tmp_path]
    result = python(*launch, PYTHONPATH=searched)
    assert result.returncode == 0, result.stderr


def on_each_rank(folder):
    assert 0 < (share := share_held(folder, "parallel.tensor=2")) < 0.2, share

    def fill_the_disk(*_):
        raise OSError("No space left on device")

    if os.environ["RANK"] == "1":
        checkpoint.stream_safetensors = fill_the_disk
    with pytest.raises(UserError, match="step-2: No space"):
        share_held(folder, "parallel.tensor=2", "steps=2")


def test_a_large_tensor_is_copied_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "WRITTEN_AT_ONCE", 100)
    tensors = {"spaced": torch.randn(2100)[::2]}  # so that it is copied, as from a GPU
    with HostCopies() as copies:
        checkpoint.stream_safetensors(tmp_path / "model.safetensors", tensors, tensors.items())
    assert 0 < copies.peak <= 400
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a sparse file")
def test_a_file_larger_than_host_memory_can_be_read(tmp_path):
    size = 8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # and than any swap
    header = {
        "small@0": {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]},
        "rest@0": {"dtype": "U8", "shape": [size], "data_offsets": [8, 8 + size]},
    }
    text, path = json.dumps(header).encode(), tmp_path / "rank-0.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(8)))
    os.truncate(path, path.stat().st_size + size)
    records.write_marker(tmp_path, 1, files={path.name: 0})
    found = torch.zeros(8)
    try:
        with checkpoint.opened(tmp_path) as saved:
            checkpoint.fill(found, saved["small"])
    finally:
        path.unlink()
    assert found.tolist() == list(range(8))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("rank", [0, 2])
def test_frozen_weights_may_be_views_of_one_buffer(rank, dim, tmp_path):
    policy = Policy(random_lm("qwen2").to(CPU, torch.bfloat16).requires_grad_(False))
    groups = [[layer.mlp.gate_proj, layer.mlp.up_proj] for layer in policy.layers()]
    for attention in (layer.self_attn for layer in policy.layers()):
        groups.append([attention.q_proj, attention.k_proj, attention.v_proj])
    if rank:
        lora.add_adapters(policy, LoraConfig(rank=rank), seed=0)
        for parameter in policy.trainable():
            parameter.data.normal_()

    def saved(name):
        (tmp_path / name).mkdir()
        checkpoint.save_final(tmp_path / name, 1, policy, TOKENIZER)
        return (tmp_path / name / "final/model.safetensors").read_bytes()

    apart = saved("apart")
    for group in groups:
        joined = torch.cat([linear.weight for linear in group])
        joined = joined.T.contiguous().T if dim else joined  # side by side as columns
        sizes = [linear.out_features for linear in group]
        for linear, view in zip(group, joined.split(sizes), strict=True):
            linear.weight.data = view
    assert saved("joined") == apart


if __name__ == "__main__":
    with distributed.process_group(CPU, False, 0):
        on_each_rank(Path(sys.argv[1]))
