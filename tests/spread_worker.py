"""Started by test_spread.py, on three ranks. Each rank asserts for itself."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import CPU, TOKENIZER, LiveTensors

import distributed
import lora
from config import Config, UserError
from harness import checkpoint, fast_paths, loading
from parallel import spread


def check_loading(path, dtype):
    source = loading.Source.of(Config(), "model.path", str(path))
    whole, shared = (
        loading.load_policy(source, CPU, dtype, dtype, split) for split in (False, True)
    )
    for (name, found), expected in zip(
        lora.merged_weights(shared), whole.parameters(), strict=True
    ):
        assert found.dtype == expected.dtype and torch.equal(found, expected), name
    matrices = [p for layer in shared.layers() for p in layer.parameters() if p.dim() > 1]
    assert all(spread.is_hollow(p) and len(p.rows) <= -(-len(p) // 3) for p in matrices)
    assert fast_paths.choose_attention(shared, "auto") == fast_paths.choose_attention(whole, "auto")
    for policy in shared, whole:  # as the start-up comparison has them
        policy.requires_grad_(False)
    found, expected = (fast_paths.probe(policy, policy.kernel, dtype) for policy in (shared, whole))
    torch.testing.assert_close(found, expected)


def check_nothing_is_whole(path, run):
    config, source = Config(), loading.Source(str(path))
    config.parallel.shard = "full"
    size = 4 * loading.without_weights(source).num_parameters()
    with pytest.MonkeyPatch.context() as patch:
        read = []
        patch.setattr(spread, "keep_rows", lambda lm, *_: read.extend(lm.parameters()))
        loading.load_weights(loading.AutoModelForCausalLM, source, torch.float32, CPU)
    assert sum(distributed.local_rows(p)[0].nbytes for p in read) < 0.36 * size

    policy = loading.load_policy(source, CPU, torch.float32, torch.float32, in_shares=True)
    with LiveTensors() as live:
        assert fast_paths.choose_attention(policy, "sdpa")
    assert live.peak < 0.3 * size
    loading.prepare_for_training(policy, config)

    live = LiveTensors()
    with pytest.MonkeyPatch.context() as patch:
        whole = distributed.whole
        patch.setattr(distributed, "whole", lambda *args: live.count(whole(*args)))
        checkpoint.save_final(run, 1, policy, TOKENIZER)
    assert 0 < live.peak < 0.3 * size

    def fill_the_disk(path, shapes, tensors):
        next(tensors)
        raise OSError("No space left on device")

    checkpoint.stream_safetensors = fill_the_disk
    with pytest.raises(UserError, match="final: No space"):  # on every rank
        checkpoint.save_final(run, 2, policy, TOKENIZER)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with distributed.process_group(CPU, False, 0):
        for path in sorted(folder.glob("models/*")):
            check_loading(path, torch.float32)
        sources = [loading.Source(f"{folder}/models/{name}") for name in ("experts", "few-experts")]
        assert [*map(loading.can_read_rows, sources)] == [True, False]
        check_loading(folder / "models/adapter", torch.bfloat16)
        check_loading(folder / "models/tied", torch.bfloat16)
        check_nothing_is_whole(folder / "deep", folder)
