"""That the simulated card refuses what a real one would, and then the main layouts on it."""

import json
import sys

import pytest
import torch
from helpers import SMALL_TINY, metrics_of, python, random_lm, torchrun, weights_of
from simulated_gpu import flash
from simulated_worker import LAYOUTS

from harness.fast_paths import choose_attention
from model import Policy

MB = 2**20


@pytest.fixture
def memory(card):
    return card.memory


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def captured(step, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = step()
    return graph, result


# --- Kernels --------------------------------------------------------------------------------------
@pytest.mark.gpu
def test_devices_do_not_mix_but_for_scalars_and_indices(card):
    x = torch.ones(3, device="cuda")
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
    for mixed in (torch.add, torch.dot, lambda a, b: torch.cat([a, b])):
        with pytest.raises(RuntimeError, match="on the same device"):
            mixed(x, torch.ones(3))
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.tensor(1.0).add_(x[0])


@pytest.mark.gpu
def test_memory_that_was_never_written_reads_as_nan(card):
    torch.zeros(9, device="cuda")  # the next one gets its block
    assert torch.empty(9, device="cuda").isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "waits", [lambda x: x[0].item(), lambda x: x.tolist(), lambda x: x[x > 0], lambda x: x[[0]]]
)
def test_a_wait_is_counted_is_warned_of_and_spoils_a_capture(waits, card, monkeypatch):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="during capture"):
        captured(lambda: waits(x))
    card.waits.clear()
    monkeypatch.setattr(card.state, "sync_debug_mode", 0)  # to have it restored
    torch.cuda.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="called a synchronizing CUDA operation"):
        waits(x)
    line = f"test_simulated_gpu.py:{waits.__code__.co_firstlineno} "
    assert card.waits and all(place.startswith(line) for place in card.waits)


@pytest.mark.gpu
def test_only_a_copy_of_pinned_memory_need_not_wait(card):
    torch.ones(5).pin_memory().to("cuda", non_blocking=True)
    assert (card.counts["waits"], card.counts["bytes to cuda"]) == (0, 20)
    torch.ones(5).to("cuda", non_blocking=True)
    assert (card.counts["waits"], card.counts["bytes to cuda"]) == (1, 40)


@pytest.mark.gpu
def test_hooks_can_leave_out_the_arithmetic_of_tensors_larger_than_the_host(card, monkeypatch):
    seen = []
    monkeypatch.setattr(card.memory, "poison", False)
    monkeypatch.setattr(card.hooks, "compute", lambda op, args, *_: args[0].to("meta"))
    monkeypatch.setattr(card.hooks, "watch", lambda op, *_: seen.append(op))
    assert allocate(2 * 10**10).neg().is_cuda
    assert seen == [torch.ops.aten.neg.default] and card.counts["kernels"] == 1


@pytest.mark.gpu
def test_dynamo_can_trace_on_the_card(card):
    doubled = torch.compile(lambda x: 2 * x, backend="eager", fullgraph=True)
    assert doubled(torch.ones(1, device="cuda")).item() == 2


@pytest.mark.gpu
def test_flash_attn_has_a_stand_in_with_the_real_kernel_s_limits(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", flash)
    policy = Policy(random_lm("qwen2").cuda(), torch.bfloat16)
    assert choose_attention(policy, "auto").startswith("flash, ")
    x, ends = torch.ones(2, 1, 8, device="cuda"), torch.tensor([0, 2]).int().cuda()
    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        flash.flash_attn_varlen_func(x, x, x, ends, ends, 2, 2)


# --- Memory ---------------------------------------------------------------------------------------
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "used", "reserved"),
    [(1, 512, 2 * MB), (MB + 1, MB + 512, 20 * MB), (11 * MB + 1, 12 * MB, 12 * MB)],
)
def test_sizes_are_rounded_into_blocks_and_segments(size, used, reserved, memory):
    before = memory.used, memory.reserved
    graph, block = captured(lambda: allocate(size))  # a new pool has no room left by other tests
    assert (memory.used - before[0], memory.reserved - before[1]) == (used, reserved)
    assert torch.cuda.mem_get_info()[0] == memory.total - torch.cuda.memory_reserved()
    del block
    torch.cuda.empty_cache()
    assert memory.reserved > before[1]  # the pool lives as long as its graph
    del graph
    torch.cuda.empty_cache()
    assert (memory.used, memory.reserved) == before


@pytest.mark.gpu
def test_cached_blocks_are_reused_by_best_fit_split_and_merged(memory):
    large, small = allocate(64 * MB), allocate(24 * MB)
    addresses = large.data_ptr(), small.data_ptr()
    del large, small
    assert allocate(22 * MB).data_ptr() == addresses[1]
    first, second = allocate(30 * MB), allocate(30 * MB)
    assert (first.data_ptr(), second.data_ptr()) == (addresses[0], addresses[0] + 30 * MB)
    del first
    torch.cuda.empty_cache()  # which cannot free a part of a segment
    del second
    assert allocate(64 * MB).data_ptr() == addresses[0]
    torch.cuda.empty_cache()
    assert allocate(64 * MB).data_ptr() not in addresses


@pytest.mark.gpu
def test_memory_runs_out_only_once_the_cache_is_emptied(memory, monkeypatch):
    monkeypatch.setattr(memory, "total", memory.reserved + 50 * MB)
    allocate(30 * MB)
    held = allocate(40 * MB)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        held.clone()


@pytest.mark.gpu
def test_pinned_memory_is_cached_in_powers_of_two_until_a_capture(card):
    captured(lambda: None)
    before = card.memory.pinned
    for size in (5 * MB, 7 * MB):
        assert torch.empty(size, dtype=torch.uint8, pin_memory=True).is_pinned()
        assert card.memory.pinned == before + 8 * MB
    captured(lambda: None)
    assert card.memory.pinned == before


# --- Graphs ---------------------------------------------------------------------------------------
@pytest.mark.gpu
def test_a_capture_runs_nothing_and_a_replay_runs_no_python(card):
    x, factors = torch.ones(2, device="cuda"), [2, 3]
    graph, y = captured(lambda: x.add_(1) * factors.pop())
    assert x.tolist() == [1, 1] and y.isnan().all()
    graph.replay()
    graph.replay()
    assert x.tolist() == [3, 3] and y.tolist() == [9, 9]
    assert (card.counts["captures"], card.counts["replays"]) == (1, 2)


@pytest.mark.gpu
def test_a_capture_needs_no_values_in_its_inputs(card):
    table, index = torch.arange(5, device="cuda"), torch.empty(1, dtype=torch.long, device="cuda")
    graph, found = captured(lambda: table.index_select(0, index))
    index.fill_(3)
    graph.replay()
    assert found.tolist() == [3]


@pytest.mark.gpu
def test_a_replay_reads_addresses_and_refuses_those_that_are_free(memory):
    held = [allocate(30 * MB)]
    graph, last = captured(lambda: held[0][-1] + 1)
    for other in (None, 22 * MB):  # that one begins at the same address, but ends too soon
        held.clear()
        held.append(other and allocate(other))
        with pytest.raises(SystemError, match="memory that was freed"):
            graph.replay()
    held.clear()
    held.append(allocate(30 * MB).fill_(6))
    graph.replay()
    assert last.item() == 7


@pytest.mark.gpu
def test_graphs_that_share_a_pool_overwrite_each_other(memory):
    x, pool = torch.ones(4, device="cuda"), torch.cuda.graph_pool_handle()
    first, kept = captured(lambda: x * 5 + 1, pool)
    reserved = memory.reserved
    second, y = captured(lambda: x * 2, first.pool())  # y lies where x * 5 did
    assert memory.reserved == reserved
    second.replay()
    assert y.tolist() == [2] * 4
    first.replay()
    assert y.tolist() == [5] * 4 and kept.tolist() == [6] * 4
    del first, second
    with pytest.raises(RuntimeError, match="use_count > 0"):
        captured(lambda: None, pool)


# --- Whole runs. A fault on a fast path becomes a quiet fallback, so each asserts its path --------
@pytest.fixture(scope="module")
def runs(simulator, warm_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    job = [*SMALL_TINY, f"model.path={warm_model}", "model.device=auto", "rollout.backend=shared"]
    job += ["model.compile=off", "steps=4", "eval.every=0"]
    worker = [simulator, "tests/simulated_worker.py", folder, *job]
    for result in (python(*worker), torchrun(2, *worker)):
        assert result.returncode == 0, result.stderr
    return folder


def counts_of(runs, layout):
    """By step, for each rank that samples."""
    ranks = [json.loads(path.read_text("utf-8")) for path in runs.glob(f"{layout}-?.json")]
    assert len(ranks) == LAYOUTS[layout][0] and any(ranks)
    return filter(None, ranks)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_trains_on_the_fast_paths(layout, runs, warm_model):
    shown = "".join(path.read_text("utf-8") for path in runs.glob(f"{layout}-?.txt"))
    expected = ["device     cuda", "compute    bfloat16", "attention  torch's flash"]
    expected += ["as CUDA graphs"] + ["over nccl"] * (LAYOUTS[layout][0] > 1)
    expected += ["training   compiled", "; compiled"] * (layout == "compiled")
    expected += ["not compiled: split layers", "; compiled"] * (layout == "compiled-full")
    assert [text for text in expected if text not in shown] == [], shown
    assert "warning:" not in shown
    for counts in counts_of(runs, layout):
        assert counts["4"]["replays"] > counts["3"]["replays"] > 0
    metrics = metrics_of(runs / layout)
    assert len(metrics) == 4
    assert all(step["logprob_gap"] < 0.02 and step["grad_norm"] > 0 for step in metrics)
    change = weights_of(runs / layout / "final") - weights_of(warm_model)
    assert 0 < change.abs().max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_captures_and_compiles_nothing_after_step_2(layout, runs):
    for counts in counts_of(runs, layout):
        assert counts["4"]["captures"] == counts["2"]["captures"]
        assert counts["4"].get("compilations") == counts["2"].get("compilations")
