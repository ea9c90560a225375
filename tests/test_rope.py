"""Rotary frequencies that go by a pass's longest text: a run stays on one side of the change."""

import re

import pytest
import torch
from helpers import (
    TOKENIZER,
    WINDOWS,
    evaluated,
    metrics_of,
    random_ids,
    random_lm,
    run_training,
    save_lm,
    stock_logprobs,
    write_jsonl,
)

import vllm_sampler
from config import RolloutConfig, UserError
from decode import SharedSampler
from harness import fast_paths
from hf_sampler import HFSampler, UncachedSampler
from model import Policy

SWITCH = 40
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LONG |= {"rope_theta": 1e4, "original_max_position_embeddings": SWITCH, "factor": 4.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
ROPES = {
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": SWITCH},
    "gemma3_text": {
        "rope_parameters": dict(zip(WINDOWS["layer_types"], [PLAIN, LONG], strict=True))
    },
}


def long_lm(family="phi3"):
    return random_lm(family, **ROPES[family], max_position_embeddings=4 * SWITCH)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return save_lm(long_lm(), tmp_path_factory.mktemp("phi"))


def rows(path, *lengths, reply=1):
    """A file of prompts with so many tokens."""
    texts = [" ".join([str(number)] * length) for number, length in enumerate(lengths)]
    answer = " ".join(["7"] * reply)
    return write_jsonl(path, [{"prompt": text, "completion": answer} for text in texts])


@pytest.fixture
def job(phi, tmp_path):
    """Its prompts leave exactly the room for a reply."""
    (tmp_path / "f.py").write_text("def f(reply, row): return len(reply)", "utf-8")
    words = [f"model.path={phi}", f"out={tmp_path / 'run'}", f"reward.function={tmp_path}/f.py:f"]
    words += [f"data.train={rows(tmp_path / 'train.jsonl', 3, 32)}", "data.task=custom"]
    words += [f"data.eval={rows(tmp_path / 'eval.jsonl', 9)}", "reward.check=false"]
    return [*words, "rollout.max_tokens=8", "rollout.prompts=2", "steps=1", "model.device=cpu"]


@pytest.mark.parametrize("lengths", [(3, SWITCH - 8), (SWITCH + 1, SWITCH + 9)])
@pytest.mark.parametrize(
    ("kind", "static"),
    [(SharedSampler, "off"), (SharedSampler, "on"), (HFSampler, "off"), (UncachedSampler, "off")],
)
def test_on_either_side_sampler_and_trainer_equal_stock(kind, static, lengths):
    policy, prompts = Policy(long_lm()), [random_ids(n, n) for n in lengths]
    policy.use("sdpa")
    sampler = kind(policy, TOKENIZER, RolloutConfig(max_tokens=8, static=static), budget=16)
    groups = sampler.sample(prompts, [0, 1], 2, 1.0)
    pairs = [(p, reply.ids) for p, group in zip(prompts, groups, strict=True) for reply in group]
    sampled = torch.tensor([x for group in groups for reply in group for x in reply.logprobs])
    for found in sampled, policy(pairs)[0]:
        torch.testing.assert_close(found, stock_logprobs(long_lm(), pairs), atol=5e-5, rtol=0)


def test_a_run_one_token_over_is_refused_with_settings_that_work(job):
    with pytest.raises(UserError, match=r"model\.path has LongRoPE.* past 40 tokens") as refusal:
        run_training(*job, "rollout.max_tokens=9")
    advice = re.findall(r"\S+=\d+", str(refusal.value))[-2:]
    assert advice == ["data.max_prompt_tokens=31", "rollout.max_tokens=9"]
    assert metrics_of(run_training(*job, *advice))[-1]["logprob_gap"] < 1e-5


def test_a_run_that_just_fits_trains(job):
    assert metrics_of(run_training(*job))[-1]["logprob_gap"] < 1e-5


def test_a_run_is_above_only_if_every_prompt_is(job, tmp_path, monkeypatch):
    job += [f"data.train={rows(tmp_path / 'long.jsonl', SWITCH + 1, 60)}"]
    with pytest.raises(UserError, match="both sides"):
        run_training(*job, f"data.eval={rows(tmp_path / 'edge.jsonl', SWITCH)}")
    assert metrics_of(run_training(*job, "eval.every=0"))[-1]["logprob_gap"] < 1e-5
    monkeypatch.setattr(fast_paths, "wants_vllm", lambda _: True)
    with pytest.raises(UserError, match=r"vLLM is held below.*rollout\.backend=shared"):
        run_training(*job, "eval.every=0", f"out={tmp_path / 'other'}")


@pytest.mark.parametrize("words", [["algo/ppo", "critic.path"], ["algo/distill", "teacher.path"]])
def test_a_critics_and_a_teachers_switch_count_too(words, job, tmp_path):
    other = save_lm(long_lm("gemma3_text"), tmp_path / "other")
    job += [f"model.path={save_lm(random_lm(), tmp_path / 'plain')}", "rollout.max_tokens=9"]
    with pytest.raises(UserError, match=f"{words[1]} has LongRoPE"):
        run_training(words[0], *job, f"{words[1]}={other}")


def test_generated_prompts_count_at_their_longest(phi, tmp_path):
    job = ["tiny", f"model.path={phi}", f"out={tmp_path}", "eval.every=0", "data.numbers=[2,6]"]
    with pytest.raises(UserError, match=r"prompts of up to 12 tokens"):
        run_training(*job, "data.prompt={numbers} {target}", "rollout.max_tokens=29")


def test_a_supervised_row_is_skipped_if_its_reply_crosses(job, tmp_path, capsys):
    files = [rows(tmp_path / f"{n}.jsonl", 10, reply=n) for n in (29, 30)]  # and an end token
    run_training("algo/sft", *job, f"data.train=[{files[0]},{files[1]}]", "eval.every=0")
    assert re.search("skips 1 row.* over the model's 40 tokens", capsys.readouterr().out)


def test_an_evaluation_is_held_by_the_rows_that_it_answers(job, tmp_path):
    for words in ["rollout.max_tokens=32"], ["eval.problem=x", "rollout.max_tokens=31"]:
        with pytest.raises(UserError, match="both sides"):
            evaluated(*job, *words)
    evaluated(*job, "rollout.max_tokens=31")


def test_vllm_is_given_the_length_at_which_it_takes_the_short_frequencies():
    for lm, length in (long_lm("gemma3_text"), SWITCH), (random_lm(), -1):
        assert vllm_sampler.engine_options(Policy(lm), RolloutConfig())["max_model_len"] == length


def test_dynamic_scaling_never_begins(job, tmp_path, capsys):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    lm = random_lm(rope_parameters=rope, max_position_embeddings=SWITCH)
    job += [f"data.train={rows(tmp_path / 'more.jsonl', 3, 32, 33)}", "rollout.prompts=3"]
    run = run_training(*job, f"model.path={save_lm(lm, tmp_path / 'dynamic')}")
    assert "skipped 1 row" in capsys.readouterr().out
    assert metrics_of(run)[-1]["logprob_gap"] < 1e-5
