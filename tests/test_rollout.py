import re
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from helpers import (
    EOS,
    NOT_SERVED,
    SERVED,
    TOKENIZER,
    VOCAB,
    byte_tokenizer,
    random_ids,
    random_lm,
    run_training,
    shared_policy,
    stock_distributions,
    stock_logprobs,
)

import attention
import decode
from config import RolloutConfig, UserError
from decode import SharedSampler
from harness import fast_paths
from hf_sampler import HFSampler, UncachedSampler
from model import Policy
from reward import grade_countdown
from rollout import Sampling, draw, make_requests

PROMPTS = [random_ids(0, 3) + random_ids(1, 8), random_ids(0, 3), random_ids(2, 1)]
SEEDS = [11, 12, 13]
MANY_STOP_IDS = list(range(2, 14))  # so that replies end at all lengths

every_sampler = pytest.mark.parametrize("kind", [SharedSampler, HFSampler, UncachedSampler])


def make(kind, policy=None, tokenizer=TOKENIZER, **changes):
    config = RolloutConfig(**{"max_tokens": 12, "stop": []} | changes)
    return kind(policy or shared_policy(eos_token_id=MANY_STOP_IDS), tokenizer, config, None)


def ids_of(groups):
    return [[reply.ids for reply in group] for group in groups]


def assert_stock_logprobs(groups, lm, temperature):
    pairs = [(p, reply.ids) for p, group in zip(PROMPTS, groups, strict=True) for reply in group]
    found = torch.tensor([x for group in groups for reply in group for x in reply.logprobs])
    torch.testing.assert_close(found, stock_logprobs(lm, pairs, temperature), atol=3e-5, rtol=0)


@pytest.mark.parametrize("family", SERVED)
def test_shared_decoding_equals_stock_while_replies_leave_the_batch(family):
    sampler = make(SharedSampler, shared_policy(family, eos_token_id=MANY_STOP_IDS))
    groups = sampler.sample(PROMPTS, SEEDS, samples=5, temperature=1.0)
    assert len({len(reply.ids) for group in groups for reply in group}) > 3
    assert_stock_logprobs(groups, random_lm(family), temperature=1.0)


@every_sampler
@pytest.mark.parametrize("temperature", [0.6, 1.3])
def test_logprobs_are_at_the_temperature_and_padding_shifts_no_position(kind, temperature):
    groups = make(kind, shared_policy("gpt2")).sample(PROMPTS, SEEDS, 3, temperature)
    assert_stock_logprobs(groups, random_lm("gpt2"), temperature)


@every_sampler
def test_a_reply_depends_on_its_seed_and_index_alone(kind):
    expected = ids_of(make(SharedSampler).sample(PROMPTS, SEEDS, 5, 1.0))
    for max_batch in (1, 3, 11, 256):
        assert ids_of(make(kind, max_batch=max_batch).sample(PROMPTS, SEEDS, 5, 1.0)) == expected
    assert ids_of(make(kind).sample(PROMPTS[1:2], SEEDS[1:2], 2, 1.0)) == [expected[1][:2]]
    assert make(kind).sample([], [], 5, 1.0) == []


@every_sampler
def test_temperature_zero_is_greedy(kind):
    (reply,), *_ = make(kind, shared_policy()).sample(PROMPTS, SEEDS, 1, 0.0)
    assert reply.ids == stock_distributions(random_lm(), PROMPTS[0], reply.ids).argmax(1).tolist()


@every_sampler
def test_the_checkpoints_sampling_defaults_are_ignored(kind):
    policy = shared_policy(eos_token_id=MANY_STOP_IDS)
    expected = ids_of(make(kind, policy).sample(PROMPTS, SEEDS, 4, 1.0))
    defaults = {"do_sample": True, "top_k": 1, "top_p": 0.1, "temperature": 0.1, "num_beams": 2}
    defaults |= {"repetition_penalty": 5.0, "min_new_tokens": 9, "suppress_tokens": [20, 30, 40]}
    policy.lm.generation_config.update(**defaults)
    assert ids_of(make(kind, policy).sample(PROMPTS, SEEDS, 4, 1.0)) == expected
    assert policy.lm.generation_config.top_k == 1


@every_sampler
def test_frequencies_follow_the_softmax_despite_top_k(kind):
    policy, draws = shared_policy(), 4000
    policy.lm.generation_config.update(do_sample=True, top_k=1)
    (group,) = make(kind, policy, max_tokens=1, max_batch=draws).sample([[5]], [0], draws, 0.7)
    counts = Counter(reply.ids[0] for reply in group)
    expected = draws * stock_distributions(random_lm(), [5], [0], 0.7)[0].exp()
    found = torch.tensor([counts[token] for token in range(VOCAB)])
    chi_squared = ((found - expected) ** 2 / expected).sum()
    assert chi_squared < VOCAB + 4 * (2 * VOCAB) ** 0.5


def test_a_token_without_probability_is_never_drawn():
    logits = torch.tensor([[-torch.inf, 0.3, 0.1, -torch.inf]]).expand(2, -1)
    tokens, _ = draw(logits, torch.tensor([0.0, 1 - 2**-24]), Sampling(1.0))
    assert tokens.tolist() == [1, 2]


@every_sampler
def test_every_stop_id_ends_a_reply_and_stays_in_it(kind):
    policy = shared_policy(eos_token_id=20)
    policy.lm.generation_config.eos_token_id = [30, 40]
    sampler, stops = make(kind, policy), {EOS, 20, 30, 40}  # EOS is the tokenizer's pad id too
    replies = [reply for group in sampler.sample(PROMPTS, SEEDS, 60, 2.0) for reply in group]
    assert {reply.ids[-1] for reply in replies if reply.stopped} == stops
    assert {len(reply.ids) for reply in replies if not reply.stopped} == {12}
    for reply in replies:
        assert not stops & set(reply.ids[:-1])
        assert len(reply.logprobs) == len(reply.ids)
        assert len(sampler.text(reply).split()) == len(reply.ids) - reply.stopped


@every_sampler
def test_a_reply_ends_at_its_first_stop_string(kind):
    policy, stops = shared_policy(), ["0 4", "+", "77 "]
    free = make(kind, policy).sample(PROMPTS, SEEDS, 30, 2.0)
    sampler = make(kind, policy, stop=stops)

    def cut(ids):
        texts = [TOKENIZER.decode(ids[: end + 1]) for end in range(len(ids))]
        ends = [end for end, text in enumerate(texts) if any(stop in text for stop in stops)]
        return ids[: ends[0] + 1] if ends else ids

    groups = sampler.sample(PROMPTS, SEEDS, 30, 2.0)
    assert ids_of(groups) == [[cut(ids) for ids in group] for group in ids_of(free)]
    texts = [sampler.text(reply) for group in groups for reply in group]
    assert all(any(stop in text for text in texts) for stop in stops)


@pytest.mark.parametrize("stop", ["</answer>", "終わり", "\n\n", " x "])
def test_a_stop_string_is_found_across_byte_tokens(stop):
    tokenizer = byte_tokenizer()
    sampler = make(SharedSampler, shared_policy(), tokenizer, stop=[stop], max_tokens=99)
    ((request,),) = make_requests([[5]], [0], 1, 99)
    reply = request.reply
    for token in tokenizer.encode(f"é , a{stop}more"):
        if not sampler.extend(request, token, 0.0):
            break
    assert (sampler.text(reply), reply.stopped) == (f"é , a{stop}", True)


@every_sampler
def test_ids_beyond_the_tokenizer_survive_decoding_grading_and_scoring(kind):
    policy = shared_policy(vocab_size=3 * VOCAB)
    sampler = make(kind, policy, stop=["</answer>"])
    ((reply,),) = sampler.sample(PROMPTS[:1], SEEDS[:1], 1, 1.0)
    assert max(reply.ids) >= VOCAB
    assert grade_countdown(sampler.text(reply), {"nums": [1, 2], "target": 3}).reward == 0
    logprobs, _ = policy([(PROMPTS[0], reply.ids)], 1.0)
    torch.testing.assert_close(logprobs, torch.tensor(reply.logprobs), atol=3e-5, rtol=0)


def test_shared_computes_each_prompt_once_and_only_unfinished_replies():
    sampler, passes, caches = make(SharedSampler, max_batch=10), [], set()

    def record(module, args, kwargs):
        passes.append(tuple(kwargs["input_ids"].shape))
        if hasattr(layout := kwargs["layout"], "reply_cache"):
            caches.add((len(layout.prompt_cache[0][0]), layout.reply_cache[0][0].data_ptr()))

    sampler.policy.lm.register_forward_pre_hook(record, with_kwargs=True)
    prompts = [random_ids(seed, 9) for seed in (1, 2, 3)]
    groups = sampler.sample(prompts, SEEDS, 5, 1.0)
    assert [width for _, width in passes if width > 1] == [18, 9]
    decoded = [rows for rows, width in passes if width == 1]
    assert max(decoded) <= 10
    assert sum(decoded) == sum(len(reply.ids) - 1 for group in groups for reply in group)
    assert sorted(prompts for prompts, _ in caches) == [1, 2]  # one allocation for each batch


def choose(policy, kernel="auto", backend="auto"):
    reasons = fast_paths.choose_attention(policy, kernel)
    config = RolloutConfig(backend=backend, max_tokens=6)
    sampler, more = fast_paths.choose_sampler(policy, TOKENIZER, config, None, "off")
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
    with pytest.raises(UserError, match=r"model\.attention=sdpa .* linear_attention"):
        choose(Policy(random_lm("jamba")), kernel="sdpa")
    with pytest.raises(UserError, match=r"rollout\.backend=shared"):
        choose(Policy(random_lm("jamba")), backend="shared")


def test_the_comparison_alone_catches_layers_that_mix_tokens_outside_attention(monkeypatch):
    monkeypatch.setattr(attention, "check_architecture", lambda lm: None)
    assert choose(Policy(random_lm("jamba")))[0].policy.kernel is None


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
    advance = decode.Decoding.advance
    monkeypatch.setattr(decode.Decoding, "advance", lambda self: advance(self) + 1)
    sampler, reasons = choose(Policy(random_lm()))
    assert (sampler.policy.kernel, type(sampler)) == ("sdpa", HFSampler)
    assert "not shared: log-probs differ" in reasons


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_bf16_rounding_passes_the_comparison(family):
    sampler, _ = choose(Policy(random_lm(family), torch.bfloat16))
    assert (sampler.policy.kernel, type(sampler)) == ("sdpa", SharedSampler)
    assert 1e-5 < sampling_gap(sampler, random_lm(family)) < 0.05


def test_a_wrong_flash_kernel_loses_to_sdpa(monkeypatch):
    monkeypatch.setattr(attention, "check_flash_can_run", lambda device, dtype: None)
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
        attention.check_flash_can_run(torch.device("cuda"), dtype)


@pytest.mark.parametrize("layout", [attention.Packed, decode.Decoding])
@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("CUDA Error: out of memory at cumem_allocator")],
)
def test_running_out_of_memory_in_a_comparison_picks_no_slower_path(
    layout, error, job, monkeypatch
):
    monkeypatch.setattr(layout, "attend", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match=r"out of memory.*rollout\.vllm_memory"):
        run_training(*job)
