import math
import platform
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    CPU,
    NOT_SERVED,
    ROOT,
    SERVED,
    prepared,
    random_lm,
    run_training,
    save_lm,
    write_jsonl,
)
from transformers import AutoConfig

import train
from config import UserError
from decode import Decoding, SharedSampler
from harness import loading, memory, optimizers
from harness.loading import Source
from support import cli


def test_the_estimate_is_what_a_step_allocates(job, capsys, monkeypatch):
    caches, advance = [], Decoding.advance
    monkeypatch.setattr(Decoding, "advance", lambda d: caches.append(d.reply_cache) or advance(d))
    monkeypatch.setattr(train, "run_steps", run_steps := Mock(wraps=train.run_steps))
    run_training(*job, "algo/grpo", "steps=1", "eval.every=0")
    learner = run_steps.call_args.args[1]
    shown = {k: float(v) * 1e6 for k, v in re.findall(r"(\w+) (\S+) MB", capsys.readouterr().out)}
    weights = sum(parameter.nbytes for parameter in learner.policy.parameters())
    state = optimizers.own_state(learner.optimizers[learner.policy]).values()
    found = {
        "weights": 2 * weights,  # with the reference
        "gradients": weights,
        "optimizer": sum(kinds["exp_avg"].nbytes + kinds["exp_avg_sq"].nbytes for kinds in state),
        "cache": sum(tensor.nbytes for layer in caches[-1] for tensor in layer),
    }
    assert shown == pytest.approx(found, rel=0.01)


def job_for(config, room=math.inf, device=CPU, dtype=torch.float32, ranks=1):
    source = Source(config.model.path)
    job = memory.describe(config, source, 150, CPU, dtype)
    return job._replace(room=room, host_room=math.inf, device=device, ranks=ranks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "args", ["algo/grpo", "algo/ppo", "algo/ppo lora.rank=4", "lora.rank=2 lora.targets=[q_proj]"]
)
def test_the_forecast_from_shapes_is_what_gets_loaded(args, dtype, job):
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    config = cli.load_config([*job, *args.split(), f"model.dtype={precision}"])
    learner = prepared(config)[1]
    networks = {n for n in (learner.policy, learner.reference, learner.critic) if n}
    trained = [sum(p.nbytes for p in network.trainable()) for network in learner.optimizers]
    found = [
        sum(p.nbytes for n in networks for p in n.parameters()),
        max(trained),
        2 * sum(trained),
    ]
    parts = memory.forecast(config, job_for(config, dtype=dtype)).parts
    assert [*parts.values()][:3] == pytest.approx(found, rel=0.02)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("args", ["targets=[]", "targets=[q_proj,up_proj]", "peft_targets=true"])
def test_the_forecast_counts_the_adapters_of_experts(family, args, job, tmp_path):
    path = save_lm(random_lm(family), tmp_path / "model")
    config = cli.load_config([*job, f"model.path={path}", "lora.rank=2", f"lora.{args}"])
    found = sum(parameter.nbytes for parameter in prepared(config)[1].policy.trainable())
    assert memory.forecast(config, job_for(config)).parts["gradients"] == found


@pytest.mark.parametrize("static", ["on", "off"])
def test_the_forecast_counts_the_longest_prompt_and_its_copies(static, job, tmp_path, monkeypatch):
    rows = [{"prompt": "1 " * length + "2", "answer": "1"} for length in (3, 400, 5, 7)]
    args = ["data.task=math", f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    args += ["rollout.prompts=4", "rollout.samples=64", "optim.micro_batch_tokens=64"]
    config = cli.load_config([*job, *args, f"rollout.static={static}", "eval.every=0"])
    monkeypatch.setattr(memory, "pass_bytes", lambda *_: 0)  # so that the peak is sampling's
    monkeypatch.setattr(memory, "report", report := Mock())
    actor, _ = prepared(config)
    expected = memory.forecast(*report.call_args.args)

    def stop_with_size(_, layout, *__):
        caches = layout.cache if static == "on" else layout.prompt_cache + layout.reply_cache
        sys.exit(sum(tensor.nbytes for layer in caches for tensor in layer))

    monkeypatch.setattr(SharedSampler, "next_tokens", stop_with_size)
    with pytest.raises(SystemExit) as stopped:
        actor.collect(1, {})
    found = stopped.value.code
    assert found <= expected.peak - expected.held <= 1.6 * found


@pytest.mark.parametrize("family", [*SERVED, *NOT_SERVED, "bart", "gemma3n_text"])
def test_any_family_gets_a_forecast(family, tmp_path):
    kinds = {"layer_types": ["conv", "full_attention"] * 16} if family == "lfm2_moe" else {}
    AutoConfig.for_model(family, **kinds).save_pretrained(tmp_path)  # it has no default for them
    config = cli.load_config(["countdown", "algo/ppo", f"model.path={tmp_path}"])
    job = job_for(config)
    assert memory.forecast(config, job).peak > 28 * job.critic.parameters > 0
    assert (job.policy.cache > 0) == (family != "mamba")


@pytest.fixture
def qwen_7b(tmp_path):
    """Its config alone: a forecast reads no weights."""
    shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    shape |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152_064}
    AutoConfig.for_model("qwen2", **shape).save_pretrained(tmp_path)
    return ["countdown", f"model.path={tmp_path}"]


def warning_for(args, capsys, *machine, host_room=math.inf):
    config = cli.load_config(args)
    memory.report(config, job_for(config, *machine)._replace(host_room=host_room))
    return capsys.readouterr().out.partition("warning: this run is not expected to fit: ")[2]


@pytest.mark.parametrize(
    ("card", "ranks", "remedy"),
    [
        (24e9, 1, "lora.rank=32 model.recompute=true"),
        (80e9, 8, "parallel.shard=full"),
        (80e9, 1, "parallel.shard=full parallel.offload=true"),
    ],
)
def test_what_cannot_fit_is_told_what_it_needs_and_has(card, ranks, remedy, qwen_7b, capsys):
    config, machine = cli.load_config(qwen_7b), (card, torch.device("cuda"), torch.bfloat16, ranks)
    peak = memory.forecast(config, job_for(config, *machine)).peak
    assert warning_for(qwen_7b, capsys, *machine) == (
        f"a rank needs about {peak / 1e9:.2f} GB on its device (cuda), "
        f"where {card / 1e9:.2f} GB is left. {memory.ADVICE}\n"
    )
    assert all(setting in memory.ADVICE for setting in remedy.split())
    assert not warning_for([*qwen_7b, *remedy.split()], capsys, *machine)


def test_the_warning_knows_of_loading_on_the_host(qwen_7b, capsys):
    sharded, cards = [*qwen_7b, "parallel.shard=full"], (torch.device("cuda"), torch.bfloat16, 8)
    assert not warning_for(sharded, capsys, 60e9, *cards, host_room=32e9 / 8)  # one copy among them
    in_shares = warning_for(sharded, capsys, 60e9, *cards, host_room=24e9 / 8)
    assert in_shares.startswith("a rank needs about 3.81 GB in host memory, where 3.00 GB is left.")
    whole = "30.46 GB in host memory, where 16.00 GB is left."
    assert f"about {whole}" in warning_for(qwen_7b, capsys, 200e9, *cards, host_room=128e9 / 8)
    both = warning_for(qwen_7b, capsys, 60e9, *cards, host_room=128e9 / 8)
    assert f"on its device (cuda), where 60.00 GB is left, and {whole}" in both


def test_the_warning_comes_before_any_weight_is_loaded(job, monkeypatch, capsys):
    monkeypatch.setattr(memory, "host_bytes", lambda _: memory.process_bytes() + 10**9)
    monkeypatch.setattr("harness.loading.load_weights", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        run_training(
            *job, "rollout.prompts=9999", "rollout.max_batch=99999", "rollout.max_tokens=99"
        )
    assert f"(cpu), where 1.00 GB is left. {memory.ADVICE}" in capsys.readouterr().out


def test_vllm_gets_no_more_than_the_critic_and_adam_will_leave(qwen_7b, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=80e9))
    shares = []
    for objective in ("algo/grpo", "algo/ppo"):
        config = cli.load_config([*qwen_7b, objective, "parallel.shard=full"])
        job = job_for(config, 79e9, torch.device("cuda"), torch.bfloat16, ranks=4)
        shares.append(memory.vllm_share(config, job))
    assert shares == [0.4, pytest.approx((79 - (7.62 * 14 + 7.07 * 12) / 4) / 80 - 0.1, abs=0.01)]


def on_gpus(args, room, ranks=1):
    config = cli.load_config(args)
    return config, job_for(config, room, torch.device("cuda"), torch.bfloat16, ranks)


@pytest.mark.parametrize("ranks", [1, 3])
def test_offloaded_weights_and_gradients_are_pinned_in_powers_of_two(ranks, qwen_7b):
    offload = ["algo/grpo", "parallel.shard=full", "parallel.offload=true"]
    config, job = on_gpus([*qwen_7b, *offload], 80e9, ranks)
    lm = loading.without_weights(Source(config.model.path))
    shards = [math.ceil(len(p) / ranks) * p[0].numel() for p in lm.parameters()]  # as FSDP pads
    pinned = sum(2 ** math.ceil(math.log2(size)) for size in shards)
    expected = (4 + 4 + 2) * pinned + 8 * sum(shards)  # with the reference; Adam's is not pinned
    assert memory.forecast(config, job).host == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(
    ("settings", "ranks", "layers", "holders"),
    [
        ("parallel.pipeline=2", 2, 14, 1),
        ("parallel.pipeline=2", 4, 14, 1),
        ("parallel.pipeline=2 parallel.shard=full", 4, 14, 2),
        ("parallel.pipeline=2 parallel.shard=optimizer", 4, 14, 2),
        ("parallel.pipeline=4", 4, 6, 1),  # the embeddings count as over two layers: 6, 8, 8, 6
    ],
)
def test_a_rank_is_forecast_its_share_of_the_largest_stage(
    settings, ranks, layers, holders, qwen_7b
):
    config, job = on_gpus([*qwen_7b, *settings.split()], 80e9, ranks)
    stage = 152_064 * 3584 + layers * job.policy.in_layers / 28
    parts = memory.forecast(config, job).parts
    assert parts["optimizer"] == pytest.approx(8 * stage / holders, rel=1e-4)
    assert parts["sampler's weights"] == 2 * job.policy.parameters
    assert memory.choose_sizes(config, job._replace(room=500e9))[BUDGET] == 4096


def test_the_graphs_of_the_largest_batch_stay_through_the_update(qwen_7b):
    def added(*args, held_out=0):
        updates = []
        for static in ("auto", "off"):
            config, job = on_gpus([*qwen_7b, *args, f"rollout.static={static}"], 80e9)
            updates.append(memory.forecast(config, job._replace(held_out=held_out)).update)
        return (updates[0] - updates[1]) / (4 * 4 * 152_064)

    few = ["rollout.prompts=4", "rollout.samples=8", "rollout.max_batch=512"]
    assert added(*few) == pytest.approx(32)
    assert added(*few, "eval.samples=2", held_out=100) == pytest.approx(200)
    assert added(*few, held_out=1000) == pytest.approx(512)
    assert added("rollout.backend=vllm") == added("parallel.sampler_ranks=1") == 0


BATCH, BUDGET = "rollout.max_batch", "optim.micro_batch_tokens"


def test_unset_sizes_grow_with_the_free_memory_and_leave_a_margin(qwen_7b):
    found = []
    for room in range(22, 220, 6):
        config, job = on_gpus([*qwen_7b, "lora.rank=32"], room * 1e9)
        sizes = memory.choose_sizes(config, job)
        found.append((sizes[BATCH], sizes[BUDGET]))
        sized = memory.forecast(cli.with_values(config, sizes), job)
        a_pass = memory.pass_bytes(config, job, job.policy, sizes[BUDGET] * 5 // 4)
        assert sizes[BUDGET] == 1024 or sized.update + a_pass < 0.9 * job.room
    assert found == sorted(found)
    assert [set(sizes) for sizes in zip(*found, strict=True)] == [
        set(memory.BATCHES),
        set(memory.BUDGETS),
    ]


def test_sizes_are_chosen_only_if_unset_on_a_gpu_and_for_this_ranks_work(qwen_7b):
    config, job = on_gpus([*qwen_7b, f"{BATCH}=7", f"{BUDGET}=9"], 500e9)
    assert not memory.choose_sizes(config, job)
    config, job = on_gpus([*qwen_7b, "parallel.sampler_ranks=1"], 500e9)
    assert memory.choose_sizes(config, job) == {BUDGET: 16384}
    assert memory.choose_sizes(config, job._replace(only_samples=True)) == {BATCH: 1024}
    assert not memory.choose_sizes(config, job._replace(device=CPU))


def test_the_rank_with_the_least_room_decides_the_sizes(qwen_7b, monkeypatch):
    config, job = on_gpus([*qwen_7b, "rollout.backend=shared"], 500e9)
    theirs = iter([512, 2048])
    monkeypatch.setattr("distributed.gather", lambda mine: [*mine, next(theirs)])
    assert memory.choose_sizes(config, job) == {BATCH: 512, BUDGET: 2048}


def test_vllms_batch_is_sized_by_its_own_share(qwen_7b):
    job = [*qwen_7b, "parallel.shard=full", "rollout.backend=vllm"]
    small, large = (on_gpus([*job, f"rollout.vllm_memory={x}"], 80e9, 8) for x in (0.3, 0.9))
    assert (memory.largest_batch(*small), memory.largest_batch(*large)) == (256, 1024)


@pytest.mark.parametrize(("flash", "budget"), [(["sdpa"], 16384), ([], 1024)])
def test_chosen_sizes_are_used_and_shown_but_not_stored(flash, budget, job, monkeypatch, capsys):
    monkeypatch.setattr(memory, "choose_sizes", lambda *_: {BATCH: 512, BUDGET: 16384})
    monkeypatch.setattr("attention.FLASH_KERNELS", flash)  # without, it is the device's usual one
    monkeypatch.setattr(train, "run_steps", run_steps := Mock(wraps=train.run_steps))
    run = run_training(*job, f"{BATCH}=", f"{BUDGET}=", "steps=1", "eval.every=0")
    inputs, _, actor, _ = run_steps.call_args.args
    assert inputs.config.optim.micro_batch_tokens == actor.sampler.budget == budget
    assert actor.sampler.config.batch_limit == 512
    assert re.findall(rf"{BUDGET}=(\d+)", capsys.readouterr().out)[-1] == str(budget)
    stored = cli.load_config([str(run / "config.yaml")])
    assert stored.rollout.max_batch is stored.optim.micro_batch_tokens is None


def test_running_out_of_memory_names_the_settings(job, monkeypatch):
    monkeypatch.setattr(train, "update", lambda *_: torch.empty(2**58))
    with pytest.raises(UserError, match=r"out of memory.*optim\.micro_batch_tokens"):
        run_training(*job)


# In a process of its own: the allocator's settings last.
SHARE_RETURNED = """
import os, sys, torch
from harness import startup
from support import cli

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

with startup.session(cli.load_config(sys.argv[1:])):
    torch.ones(2**22)  # left alone, glibc would keep blocks of this size from here on
    blocks = [torch.ones(2**20) for _ in range(40)]
    before = resident()
    del blocks[::2]
    print((before - resident()) / (20 * 2**22))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_blocks_go_back_to_the_system_under_full_sharding(tmp_path):
    settings = ["parallel.shard=full", "model.device=cpu", f"out={tmp_path}"]
    command = [sys.executable, "-c", SHARE_RETURNED, *settings]
    shown = subprocess.check_output(command, cwd=ROOT, text=True)
    assert float(shown.split()[-1]) == pytest.approx(1, abs=0.2)
