import re
import sys

import pytest
import torch
from helpers import NOT_SERVED, SERVED, TOKENIZER, random_ids, random_lm, stock_logprobs

import attention
import distributed
import fast_paths
from config import RolloutConfig, UserError
from model import Policy
from rollout import HFSampler, SharedSampler, UncachedSampler


def choose(policy, kernel="auto", backend="auto"):
    reasons = fast_paths.choose_attention(policy, kernel)
    config = RolloutConfig(backend=backend, max_tokens=6)
    sampler, more = fast_paths.choose_sampler(policy, TOKENIZER, config)
    return sampler, f"{reasons} {more}"


def sampling_gap(sampler, lm):
    prompts = [random_ids(0, 12), random_ids(1, 3)]
    groups = sampler.sample(prompts, [0, 1], samples=2, temperature=1.0)
    pairs = [(p, reply.ids) for p, group in zip(prompts, groups, strict=True) for reply in group]
    found = torch.tensor([x for group in groups for reply in group for x in reply.logprobs])
    return (found - stock_logprobs(lm, pairs)).abs().mean()


@pytest.mark.parametrize("family", SERVED)
def test_auto_takes_the_fast_paths(family):
    sampler, reasons = choose(Policy(random_lm(family)))
    assert (sampler.policy.kernel, type(sampler)) == ("sdpa", SharedSampler)
    assert "not flash: it needs a CUDA GPU" in reasons


@pytest.mark.parametrize("family", NOT_SERVED)
def test_auto_falls_back_to_padded_rows_and_hf_and_says_why(family):
    sampler, reasons = choose(Policy(random_lm(family)))
    assert (sampler.policy.kernel, type(sampler)) == (None, HFSampler)
    assert re.search(f"padded rows.*not sdpa: .*({NOT_SERVED[family][1]})", reasons)
    assert sampling_gap(sampler, random_lm(family)) < 1e-5


def test_a_model_that_generate_gets_wrong_is_sampled_without_it():
    shape = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
    lm = random_lm("bart", **shape, init_std=0.15, pad_token_id=1)  # counts padding as positions
    sampler, reasons = choose(Policy(lm))
    assert type(sampler) is UncachedSampler
    assert "not generate: log-probs differ" in reasons
    assert sampling_gap(sampler, lm) < 1e-5


def test_an_explicit_choice_is_obeyed_or_is_an_error():
    assert type(choose(Policy(random_lm()), backend="hf")[0]) is HFSampler
    with pytest.raises(UserError, match=r"model\.attention=flash .* CUDA"):
        choose(Policy(random_lm()), kernel="flash")
    with pytest.raises(UserError, match=r"model\.attention=sdpa .* conv"):
        choose(Policy(random_lm("lfm2")), kernel="sdpa")
    with pytest.raises(UserError, match=r"rollout\.backend=shared"):
        choose(Policy(random_lm("lfm2")), backend="shared")


def test_the_comparison_alone_catches_layers_that_mix_tokens_outside_attention(monkeypatch):
    monkeypatch.setattr(attention, "check_architecture", lambda config: None)
    assert choose(Policy(random_lm("lfm2")))[0].policy.kernel is None


def test_the_comparison_catches_a_wrong_mask(monkeypatch):
    monkeypatch.setattr(attention, "causal_mask", lambda distance, window: distance * 0.0)
    assert "not sdpa: log-probs differ" in choose(Policy(random_lm()))[1]


def test_the_comparison_catches_a_wrong_gradient_behind_right_logprobs(monkeypatch):
    attend = attention.Packed.attend
    monkeypatch.setattr(
        attention.Packed,
        "attend",
        lambda self, q, k, *rest, **more: attend(self, q, k.detach(), *rest, **more),
    )
    assert "not sdpa: gradients differ" in choose(Policy(random_lm()))[1]


def test_the_comparison_catches_wrong_decoding(monkeypatch):
    advance = attention.Decoding.advance
    monkeypatch.setattr(attention.Decoding, "advance", lambda self: advance(self) + 1)
    sampler, reasons = choose(Policy(random_lm()))
    assert (sampler.policy.kernel, type(sampler)) == ("sdpa", HFSampler)
    assert "not shared: log-probs differ" in reasons


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_bf16_rounding_passes_the_comparison(family):
    sampler, _ = choose(Policy(random_lm(family), torch.bfloat16))
    assert (sampler.policy.kernel, type(sampler)) == ("sdpa", SharedSampler)
    assert 1e-5 < sampling_gap(sampler, random_lm(family)) < 0.05


def test_a_wrong_flash_kernel_loses_to_sdpa(monkeypatch):
    monkeypatch.setattr(fast_paths, "check_flash_can_run", lambda device, dtype: None)
    monkeypatch.setattr(attention.FlashPlan, "attend", lambda self, q, *_: q)
    sampler, reasons = choose(Policy(random_lm(), torch.bfloat16))
    assert sampler.policy.kernel == "sdpa"
    assert "not flash: log-probs differ" in reasons


@pytest.mark.parametrize(
    ("dtype", "generation", "reason"),
    [
        (torch.float32, 8, "needs bf16"),
        (torch.bfloat16, 7, "Ampere"),
        (torch.bfloat16, 8, "does not import"),
    ],
)
def test_why_flash_cannot_run_on_a_gpu(dtype, generation, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 5))
    with pytest.raises(attention.Unsupported, match=reason):
        fast_paths.check_flash_can_run(torch.device("cuda"), dtype)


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
        (tmp_path / "vllm.py").write_text(source, "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, "vllm", None)  # so that the stand-in is gone afterwards
        del sys.modules["vllm"]
    assert type(choose(Policy(random_lm()))[0]) is SharedSampler
    (warning,) = capsys.readouterr().out.splitlines()
    assert re.fullmatch(f"warning: .*not vLLM: .*{reason}", warning)
    with pytest.raises(UserError, match=rf"rollout\.backend=vllm cannot be used: .*{reason}"):
        choose(Policy(random_lm()), backend="vllm")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["sdpa", "flash"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_fast_paths_pass_on_a_gpu(family, kernel):
    if kernel == "flash":
        pytest.importorskip("flash_attn")
    device = torch.device("cuda")
    dtype, _ = distributed.choose_dtype("auto", device)
    sampler, _ = choose(Policy(random_lm(family).to(device), dtype), kernel, "shared")
    assert sampling_gap(sampler, random_lm(family)) < 0.05
