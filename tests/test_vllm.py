"""The vLLM sampler, and what it must do just as ours do."""

import copy
import operator
import os
import re
import statistics
import sys
from unittest import mock

import pytest
import torch
import vllm_kernels
import yaml
from helpers import (
    ENVIRONMENT,
    EOS,
    ROOT,
    SEARCHED,
    SMALL_TINY,
    TOKENIZER,
    VOCAB,
    large_bias_lm,
    metrics_of,
    python,
    random_ids,
    random_lm,
    read_jsonl,
    run_training,
    save_lm,
    stock_logprobs,
    torchrun,
)
from safetensors.torch import load_file, save_file
from test_layer_kinds import LARGE_GEMMA4
from transformers import AutoConfig, AutoModelForImageTextToText

import attention
import distributed
import evaluate
import vllm_sampler
from config import RolloutConfig, UserError
from decode import SharedSampler
from harness import fast_paths, tiny
from harness.loading import Source, load_policy, without_weights
from model import Policy
from rollout import Reply, Sampling, make_requests
from support import cli


def write_stand_in(folder, source):
    (folder / "vllm").mkdir()
    (folder / "vllm/__init__.py").write_text(source, "utf-8")
    (folder / "vllm/distributed.py").write_text("cleanup_dist_env_and_memory = list", "utf-8")


def choose(policy, backend="auto"):
    fast_paths.choose_attention(policy, "auto")
    config = RolloutConfig(backend=backend, max_tokens=6)
    return fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "it is not installed"),
        ("raise OSError('no libcuda')", "OSError: no libcuda"),
        ("SamplingParams = None\ndef LLM(**_): raise RuntimeError('no engine')", "no engine"),
    ],
)
def test_a_vllm_that_cannot_start_is_one_warning_or_an_error(
    source, reason, tmp_path, monkeypatch, capsys
):
    if source is None:
        monkeypatch.setitem(sys.modules, "vllm", None)
    else:
        write_stand_in(tmp_path, source)
        monkeypatch.syspath_prepend(tmp_path)
        for name in ("vllm", "vllm.distributed"):
            monkeypatch.setitem(sys.modules, name, None)  # so that the stand-in is gone afterwards
            del sys.modules[name]
    assert type(choose(Policy(random_lm()))[0]) is SharedSampler
    expected = f"warning: .*not vLLM: .*{reason}\n" if source else ""  # it is optional
    assert re.fullmatch(expected, capsys.readouterr().out)
    with pytest.raises(UserError, match=rf"rollout\.backend=vllm cannot be used: .*{reason}"):
        choose(Policy(random_lm()), backend="vllm")


def test_vllm_is_told_to_send_no_statistics_unless_the_user_has_chosen(monkeypatch):
    engine = mock.Mock(__spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "vllm", engine)
    for chosen, expected in [({}, "1"), ({"VLLM_NO_USAGE_STATS": "0"}, "0")]:
        with mock.patch.dict(os.environ, chosen, clear=True):
            vllm_sampler.import_vllm()
            assert os.environ["VLLM_NO_USAGE_STATS"] == expected


def test_vllm_is_not_started_in_a_share_that_cannot_hold_its_weights(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(total_memory=24e9))
    policy = mock.Mock(device=torch.device("cuda"), dtype=torch.bfloat16)
    policy.lm.num_parameters.return_value = 7.6e9
    vllm_sampler.check_room_for_vllm(
        policy, RolloutConfig(tensor_parallel_size=4, vllm_memory=0.25)
    )
    with pytest.raises(attention.Unsupported, match=r"15\.2 GB.* 6\.0 GB \(rollout\.vllm_memory"):
        vllm_sampler.check_room_for_vllm(policy, RolloutConfig(vllm_memory=0.25))


def test_an_engine_is_woken_before_its_memory_is_freed_and_ends_even_if_it_cannot(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", mock.Mock())
    for error in (None, RuntimeError("out of memory")):
        llm = mock.Mock(**{"wake_up.side_effect": error})
        vllm_sampler.VllmSampler.close(mock.Mock(llm=llm, can_sleep=True))
        calls = [name for name, *_ in llm.mock_calls]
        assert calls[-2:] == ["wake_up", "llm_engine.engine_core.shutdown"]


LORA_IN_BF16 = ["lora.rank=2", "model.dtype=bf16", "eval.every=0", "steps=1"]
ROUNDS_AWAY = "merged into bf16 weights, .* rounds away. Set rollout.backend=shared"


def test_adapters_in_bf16_are_not_given_to_vllm(job, monkeypatch, capsys):
    monkeypatch.setattr(fast_paths, "wants_vllm", lambda _: True)
    monkeypatch.setattr(fast_paths, "import_vllm", pytest.fail)
    run = run_training(*job, *LORA_IN_BF16)
    assert re.search(f"not vLLM: .*{ROUNDS_AWAY}.*\nsampler    shared", capsys.readouterr().out)
    with pytest.raises(UserError, match=f"backend=vllm cannot be used: .*{ROUNDS_AWAY}"):
        run_training(*job, *LORA_IN_BF16, "steps=2", "rollout.backend=vllm")

    saved = [f"model.path={run}/checkpoints/step-1", "rollout.backend=vllm", f"out={run}/scores"]
    with pytest.raises(UserError, match=ROUNDS_AWAY):
        evaluate.main(cli.load_config(cli.evaluation_arguments(saved)))


def test_a_stored_run_with_adapters_and_vllm_goes_on_under_another_backend(job):
    run = run_training(*job, *LORA_IN_BF16)
    stored = yaml.safe_load((run / "config.yaml").read_text("utf-8"))
    stored["rollout"] |= {"backend": "vllm", "tensor_parallel_size": 2}
    (run / "config.yaml").write_text(f"{cli.RUN_HEADER}\n{yaml.safe_dump(stored)}", "utf-8")
    again = [str(run / "config.yaml"), f"out={run}", "steps=2", "rollout.tensor_parallel_size=1"]
    with pytest.raises(UserError, match=ROUNDS_AWAY):
        run_training(*again)
    assert metrics_of(run_training(*again, "rollout.backend=auto"))[-1]["step"] == 2


@pytest.mark.slow
def test_a_sampler_rank_refuses_vllm_for_adapters_in_bf16_too(job):
    apart = ["parallel.sampler_ranks=1", "rollout.backend=vllm"]
    result = torchrun(2, "train.py", *job, *LORA_IN_BF16, *apart)
    assert result.returncode and re.search(ROUNDS_AWAY, result.stderr)


# An engine whose ranks meet while it starts, as vLLM's do.
FAILING_VLLM = """
import os, torch.distributed, distributed
distributed.PATIENCE = 3
SamplingParams = None
def LLM(**_):
    if os.environ["RANK"] in os.environ["FAILING"]:
        raise RuntimeError("no engine")
    torch.distributed.new_group(backend="gloo")
"""


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["1", "01"])
def test_a_rank_whose_engine_fails_leaves_no_other_waiting(failing, job, tmp_path, monkeypatch):
    write_stand_in(tmp_path, FAILING_VLLM)
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", f"{tmp_path}{os.pathsep}{SEARCHED}")
    monkeypatch.setenv("FAILING", failing)
    result = torchrun(2, "train.py", *job, "steps=1")
    if failing == "1":
        assert result.returncode and "rank 1: vLLM did not start: no engine" in result.stderr
    else:
        assert not result.returncode and "not vLLM: RuntimeError: no engine" in result.stdout


# What the loop asks of any sampler.
LONG_PROMPTS = [random_ids(0, 140) + random_ids(1, 9), random_ids(0, 140), random_ids(2, 1)]
STOP_IDS, STOP = [20, 30, 40, 50], "7 1"


@pytest.fixture(
    scope="module", params=["shared", "hf", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def backend(request, tmp_path_factory):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    lm = random_lm(**shape, initializer_range=0.08, vocab_size=VOCAB + 9, eos_token_id=STOP_IDS)
    lm.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    source = Source(save_lm(lm, tmp_path_factory.mktemp("contract")))
    policy = load_policy(source, distributed.choose_device("auto")[0], torch.float32)
    policy.use("sdpa")
    config = RolloutConfig(backend=request.param, max_tokens=12, stop=[STOP])
    sampler, choice = fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")
    assert choice.startswith(request.param)
    sampler.sync_weights(policy)
    yield sampler, policy
    vllm_sampler.shut_down()


def gap(groups, lm, temperature):
    pairs = [
        (p, reply.ids) for p, group in zip(LONG_PROMPTS, groups, strict=True) for reply in group
    ]
    found = torch.tensor([x for group in groups for reply in group for x in reply.logprobs])
    return (found - stock_logprobs(lm, pairs, temperature).cpu()).abs().max()


def test_logprobs_are_the_current_weights_at_the_temperature(backend):
    sampler, policy = backend
    policy.use(None)
    before = copy.deepcopy(policy.lm)
    policy.use("sdpa")
    assert gap(sampler.sample(LONG_PROMPTS, [1, 2, 3], 3, 0.7), before, 0.7) < 1e-3
    sampler.sleep()
    for parameter in policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    sampler.sync_weights(policy)
    groups = sampler.sample(LONG_PROMPTS, [1, 2, 3], 3, 0.7)
    with policy.using(None, torch.float32):
        assert gap(groups, policy.lm, 0.7) < 1e-3 < 0.1 < gap(groups, before, 0.7)


def test_replies_follow_from_their_seeds_and_differ_between_them(backend):
    sampler, _ = backend
    first, again = (sampler.sample(LONG_PROMPTS[:1] * 2, [7, 8], 6, 1.0) for _ in range(2))
    ids = [tuple(reply.ids) for group in first for reply in group]
    assert ids == [tuple(reply.ids) for group in again for reply in group]
    assert len(set(ids)) >= 11
    assert sampler.sample([], [], 2, 1.0) == []


def test_a_reply_pauses_at_its_limit_and_goes_on_with_new_weights(backend):
    def stock(group):
        with policy.using(None, torch.float32):
            return [stock_logprobs(policy.lm, [(prompt, r.ids)], 0.7).tolist() for r in group]

    (sampler, policy), prompt = backend, LONG_PROMPTS[0]
    (begun,) = sampler.sample([prompt], [1], 8, 0.7, begun=[([Reply()] * 8, 5)])
    assert {len(reply.ids) for reply in begun if not reply.stopped} == {5}
    old = stock(begun)
    sampler.sleep()
    for parameter in policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    sampler.sync_weights(policy)
    ended, fresh = sampler.sample(
        [prompt] * 2, [1, 2], 8, 0.7, begun=[(begun, 12), ([Reply()] * 8, 5)]
    )
    assert [max(len(reply.ids) for reply in group) for group in (begun, ended, fresh)] == [5, 12, 5]
    for first, reply, before, now in zip(begun, ended, old, stock(ended), strict=True):
        assert reply.ids[:5] == first.ids
        assert reply.logprobs == pytest.approx(before + now[5:], abs=1e-3)


def test_temperature_zero_and_top_k_one_are_greedy(backend):
    sampler, _ = backend
    ((greedy,),) = sampler.sample(LONG_PROMPTS[:1], [0], 1, 0.0)
    (narrow,) = sampler.sample(LONG_PROMPTS[:1], [1], 2, 1.0, top_k=1)
    (free,) = sampler.sample(LONG_PROMPTS[:1], [1], 2, 1.0)
    assert [reply.ids == greedy.ids for reply in narrow + free] == [True, True, False, False]


def test_a_reply_ends_at_its_first_stop_id_or_string_or_at_the_limit(backend):
    sampler, _ = backend
    replies, endings = sampler.sample(LONG_PROMPTS[2:], [0], 150, 2.0)[0], set()
    for reply in replies:
        assert not {EOS, *STOP_IDS} & set(reply.ids[:-1])
        assert STOP not in sampler.spell(reply.ids[:-1])
        by_id, by_text = reply.ids[-1] in (EOS, *STOP_IDS), STOP in sampler.text(reply)
        assert reply.stopped == (by_id or by_text)
        assert reply.stopped or len(reply.ids) == 12
        endings.add(reply.ids[-1] if by_id else by_text)
    assert endings >= {*STOP_IDS, True, False}
    assert any(token >= VOCAB for reply in replies for token in reply.ids)


@torch.no_grad()
def test_later_turns_see_all_that_came_before_and_draw_anew(backend, monkeypatch):
    sampler, policy = backend
    monkeypatch.setattr(sampler, "stop_ids", set(range(0, VOCAB, 3)))

    def respond(requests, seconds):
        if {len(own) for own in turns.values()} != {3} or len(turns) < len(groups[0]) * 3 - 1:
            requests = [r for r in requests if r.place != (0, 0) or (0, 0) in turns]  # it is slow
        for place, reply in ((request.place, request.reply) for request in requests):
            turns.setdefault(place, []).append(reply.ids[reply.last_turn])
            if len(turns[place]) < 3:
                reply.observe(random_ids(len(reply.ids), 60))
            else:
                reply.is_over = True

    groups, turns = make_requests(LONG_PROMPTS, [1, 2, 3], 8, 200), {}
    sampler.write(groups, Sampling(2.0), respond)  # so hot that the random numbers mostly decide
    assert {len(firsts) for firsts in turns.values()} == {3}
    assert sum(len(set(firsts)) == 3 for firsts in turns.values()) >= 20

    groups, turns = make_requests(LONG_PROMPTS, [1, 2, 3], 3, 200), {}
    sampler.write(groups, Sampling(0.7), respond)
    with policy.using(None, torch.float32):
        for request in (request for group in groups for request in group):
            stock = stock_logprobs(policy.lm, [(request.prompt, request.reply.ids)], 0.7)
            assert request.reply.logprobs == pytest.approx(
                stock[request.reply.mask].tolist(), abs=1e-3
            )


# Real vLLM: `pytest -m vllm`. An engine takes a while to start.

# vLLM caches blocks of 128 tokens on a CPU, so only a longer opening could show stale ones.
LONG_PROMPT = "data.prompt=" + "Make from " * 70 + "Make {target} from {numbers}:"
SHAPE = ["tiny.width=128", "tiny.heads=2", "model.device=auto", "model.dtype=fp32"]


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "model"
    tiny.create(cli.load_config([*SMALL_TINY, *SHAPE]), folder)
    return folder


def trained(path, run, ranks, *args):
    job = [*SMALL_TINY, *SHAPE, f"model.path={path}", f"out={run}", "rollout.temperature=0.7"]
    job = ["train.py", *job, "rollout.backend=vllm", *args]
    result = python(*job) if ranks == 1 else torchrun(ranks, *job)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "sampler    vllm" in result.stdout
    steps = metrics_of(run)[1:]
    assert max(step["logprob_gap"] for step in steps) < 1e-3
    assert min(step["grad_norm"] for step in steps) > 0
    return steps


TEXT = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TEXT |= {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": VOCAB}
TEXT |= {"max_position_embeddings": 512, "initializer_range": 0.08}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
TOWERS = {
    "gemma3": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},  # loaded with its tower
    "qwen3_5": TOWER | {"depth": 1, "num_heads": 2},  # loaded without
}


def logits_of_engine(model):
    weight = next(parameter for parameter in model.parameters() if parameter.dim() == 2)
    return model.compute_logits(weight.new_ones(1, TEXT["hidden_size"]))


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["llama", *TOWERS])
def test_the_engine_runs_the_trainers_text_model_with_fp32_logits(family, tmp_path):
    if family in TOWERS:
        pytest.importorskip("torchvision")  # which vLLM's classes for them import
        text = TEXT | {"layer_types": ["full_attention"] * 2}
        shape = AutoConfig.for_model(family, text_config=text, vision_config=TOWERS[family])
        lm = AutoModelForImageTextToText.from_config(shape)
    else:
        lm = random_lm(family, **TEXT)
    device = distributed.choose_device("auto")[0]
    policy = load_policy(Source(save_lm(lm, tmp_path)), device, torch.bfloat16)
    try:
        sampler, _ = choose(policy, backend="vllm")  # which compares it with stock
        sampler.sync_weights(policy)
        (logits,) = sampler.llm.apply_model(logits_of_engine)
    finally:
        vllm_sampler.shut_down()
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.vllm
def test_the_engine_takes_longropes_short_frequencies(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
    rope |= {"rope_theta": 1e4, "original_max_position_embeddings": 128}
    lm = random_lm(**TEXT, rope_parameters=rope)
    device = distributed.choose_device("auto")[0]
    policy = load_policy(Source(save_lm(lm, tmp_path)), device, torch.float32)
    try:
        choose(policy, backend="vllm")  # which compares it with stock, on short texts
    finally:
        vllm_sampler.shut_down()


WIDE_EXPERTS = {"moe_intermediate_size": 64}
WIDE_STATES = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
WIDE_GEMMA4 = {"global_head_dim": 128, "num_hidden_layers": 5, "pad_token_id": 0}
GEMMA4_TOWER = TOWERS["gemma3"] | {"num_key_value_heads": 2}
LOADED = {  # the text model's family, its changes, and any vision tower
    "gemma2": ("gemma2", {}, None),
    "gemma4": ("gemma4_text", WIDE_GEMMA4, None),
    "gemma4_large": ("gemma4_text", WIDE_GEMMA4 | LARGE_GEMMA4 | WIDE_EXPERTS, None),
    "gemma4_vision": ("gemma4_text", WIDE_GEMMA4, GEMMA4_TOWER),
    "gpt_oss_mxfp4": ("gpt_oss", {}, None),
    "lfm2": ("lfm2", {"num_hidden_layers": 3, "conv_dim": 128, "block_dim": 128}, None),
    "lfm2_moe": ("lfm2_moe", {"num_hidden_layers": 3} | WIDE_EXPERTS, None),
    "qwen3_next": ("qwen3_next", {"num_hidden_layers": 4} | WIDE_STATES | WIDE_EXPERTS, None),
    "qwen3_5_moe_vision": (
        "qwen3_5_moe_text",
        {"num_hidden_layers": 4} | WIDE_STATES | WIDE_EXPERTS,
        TOWERS["qwen3_5"],
    ),
}


def save_checkpoint(name, folder):
    family, changes, tower = LOADED[name]
    lm = random_lm(family, **TEXT | changes)
    if tower:
        pytest.importorskip("torchvision")
        whole = family.removesuffix("_text")
        shape = AutoConfig.for_model(whole, text_config=lm.config, vision_config=tower)
        lm = AutoModelForImageTextToText.from_config(shape)
    if name.endswith("mxfp4"):
        lm.config.quantization_config = {"quant_method": "mxfp4", "dequantize": True}
    save_lm(lm, folder)
    if name.endswith("mxfp4"):
        weights = load_file(folder / "model.safetensors")
        for key in [key for key in weights if key.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(key).shape
            blocks = experts, outputs, inputs // 32
            weights[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            weights[f"{key}_scales"] = torch.full(blocks, 122, dtype=torch.uint8)
        save_file(weights, folder / "model.safetensors")
    return str(folder)


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def loaded_by_vllm(settings, path):
    """A second model like the engine's, read from files as by a server that starts."""
    from vllm.config import LoadConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    settings.model_config.model = path
    settings.compilation_config.static_forward_context.clear()  # its layers' names are taken
    with set_current_vllm_config(settings):
        return get_model(vllm_config=settings, load_config=LoadConfig())


@pytest.mark.vllm
@pytest.mark.parametrize("name", LOADED)
def test_a_sync_leaves_the_engine_as_if_it_had_loaded_the_saved_model(name, tmp_path, monkeypatch):
    device = distributed.choose_device("auto")[0]
    dtype = torch.bfloat16 if "qwen" in name else torch.float32  # vLLM's delta rule takes no fp32
    policy = load_policy(Source(save_checkpoint(name, tmp_path / "first")), device, dtype)
    vllm_sampler.import_vllm()
    # Most of a start goes to a process that inspects the class, to garbage and to the cache.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", operator.call)
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    monkeypatch.setattr(vllm_sampler, "CPU_CACHE_BYTES", 2**26)
    if device.type == "cpu":
        vllm_kernels.install(monkeypatch)
    try:
        sampler, _ = choose(policy, backend="vllm")  # which syncs, and compares it with stock
        for tensor in policy.lm.state_dict().values():
            tensor += 0.05 * torch.randn_like(tensor)
        sampler.sync_weights(policy)
        (found,) = sampler.llm.apply_model(tensors_of)
        path = save_lm(policy.lm, tmp_path / "changed")
        expected = tensors_of(loaded_by_vllm(sampler.llm.llm_engine.vllm_config, path))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    finally:
        vllm_sampler.shut_down()


@pytest.mark.parametrize("family", TOWERS)
def test_vllm_is_told_to_build_the_class_that_transformers_has_loaded(family, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    whole = f"{family.capitalize()}ForConditionalGeneration"
    lm = without_weights(Source(str(tmp_path)))
    options = vllm_sampler.engine_options(mock.Mock(lm=lm), RolloutConfig())
    told = options["hf_overrides"](AutoConfig.for_model(family, architectures=[whole]))
    assert (told.model_type, told.architectures) == (lm.config.model_type, [type(lm).__name__])


@pytest.mark.vllm
@pytest.mark.parametrize(("ranks", "owner"), [(1, "run"), (2, "run"), (2, "caller")])
def test_one_process_trains_again_after_any_end_of_an_engine(ranks, owner, wide_model, tmp_path):
    if ranks == 2 and torch.cuda.device_count() == 1:
        pytest.skip("two ranks need two GPUs")
    job = [*SMALL_TINY, *SHAPE, f"model.path={wide_model}", "steps=1", "eval.every=0"]
    split = [f"rollout.tensor_parallel_size={ranks}"] if owner == "caller" else []
    job = ["tests/engine_worker.py", owner, str(tmp_path), *job, *split]
    result = python(*job) if ranks == 1 else torchrun(ranks, *job)
    assert result.returncode == 0, result.stdout + result.stderr
    chosen = re.findall(r"^sampler +(\w+)", result.stdout, re.MULTILINE)
    assert chosen == ["vllm", "shared", "shared", "vllm", "vllm"]


@pytest.mark.vllm
def test_the_task_is_learned_through_vllm(wide_model, tmp_path):
    sums = ["data.operators=+", "rollout.prompts=16", "eval.size=10", "optim.lr=3e-4", "steps=25"]
    accuracy = [step["reward/accuracy"] for step in trained(wide_model, tmp_path, 1, *sums)]
    assert statistics.mean(accuracy[-5:]) > statistics.mean(accuracy[:2]) + 0.3


@pytest.mark.vllm
def test_vllm_follows_large_biases_in_bf16_without_a_warning_for_each_weight(tmp_path):
    path = save_lm(large_bias_lm(20, 100), tmp_path / "model")
    job = [*SMALL_TINY, f"model.path={path}", "model.device=auto", "model.dtype=bf16"]
    result = python("train.py", *job, "rollout.backend=vllm", "eval.every=0", f"out={tmp_path}/run")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "load weight" not in result.stdout + result.stderr
    assert max(step["logprob_gap"] for step in metrics_of(tmp_path / "run")) < 0.05


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs")
@pytest.mark.vllm
def test_one_rank_two_replicas_and_a_split_engine_resume_each_others_run(wide_model, tmp_path):
    job = [LONG_PROMPT, "lora.rank=4", "optim.lr=3e-3", "rollout.prompts=3", "eval.size=1"]
    trained(wide_model, tmp_path, 2, *job, "parallel.data_parallel_size=2", "steps=3")
    trained(wide_model, tmp_path, 1, *job, "steps=6")
    split = ["rollout.tensor_parallel_size=2", "parallel.shard=full", "steps=9"]
    steps = trained(wide_model, tmp_path, 2, *job, *split)
    assert len(steps) == 9
    assert len({sample["reply"] for sample in read_jsonl(tmp_path / "samples.jsonl")}) > 9


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs")
@pytest.mark.vllm
def test_a_split_engine_plays_turns_though_its_ranks_finish_apart(wide_model, tmp_path):
    turns = [f"rollout.env={ROOT}/tests/cases/turns.py:Echo", "rollout.max_turns=3"]
    job = [*turns, "rollout.max_tokens=30", "rollout.prompts=3", "eval.size=1"]
    job += ["rollout.lag=1", "rollout.partial=true"]
    steps = trained(wide_model, tmp_path, 2, *job, "rollout.tensor_parallel_size=2")
    assert min(step["reply/turns"] for step in steps) > 1.5


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs")
@pytest.mark.vllm
def test_a_split_engine_follows_a_trainer_with_split_layers(tmp_path):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64}
    path = save_lm(random_lm("qwen3", **shape, initializer_range=0.08), tmp_path / "model")
    job = [
        "parallel.tensor=2",
        "rollout.tensor_parallel_size=2",
        "rollout.prompts=3",
        "eval.size=1",
    ]
    assert len(trained(path, tmp_path / "run", 2, *job, "optim.lr=3e-3")) == 3


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs")
@pytest.mark.vllm
@pytest.mark.parametrize("settings", ["rollout.tensor_parallel_size=2", "lora.rank=4"])
def test_engines_follow_a_trainer_in_stages(settings, tmp_path):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64}
    lm = random_lm("qwen3", **shape, initializer_range=0.08, tie_word_embeddings=True)
    job = ["parallel.pipeline=2", settings, "rollout.prompts=3", "eval.size=1", "optim.lr=3e-3"]
    assert len(trained(save_lm(lm, tmp_path / "model"), tmp_path / "run", 2, *job)) == 3


@pytest.mark.skipif(torch.cuda.device_count() in (1, 2), reason="three ranks need three GPUs")
@pytest.mark.vllm
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, "parallel.sampler_ranks=1"),
        (3, "parallel.sampler_ranks=2 rollout.tensor_parallel_size=2 lora.rank=4 rollout.lag=1"),
        (2, "parallel.sampler_ranks=1 rollout.lag=1 rollout.partial=true"),
    ],
)
def test_vllm_on_sampler_ranks_follows_the_trainer(ranks, settings, wide_model, tmp_path):
    job = [LONG_PROMPT, "optim.lr=3e-3", "rollout.prompts=3", "eval.size=1", "steps=5"]
    steps = trained(wide_model, tmp_path, ranks, *job, *settings.split())
    if "lag" in settings:  # the weights moved, and the engine kept up
        assert min(step["staleness/gap"] for step in steps[1:]) > 1e-3 > steps[0]["staleness/gap"]
