import json
import statistics

import pytest
import torch
from helpers import (
    CPU,
    NOT_SERVED,
    TOKENIZER,
    assert_close_in_norm,
    assert_identical,
    flat_gradient,
    metrics_of,
    prepared,
    random_lm,
    read_jsonl,
    run_training,
    save_lm,
    shared_policy,
    stock_logprobs,
    uneven_pairs,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import model
from config import DataConfig, UserError
from harness import fast_paths, loading, tiny
from harness.loading import Source, load_critic
from lora import adapters_off
from model import Policy
from reward import grade_countdown
from support import cli

PAIRS = uneven_pairs()


@pytest.mark.parametrize("family", ["gpt2", *NOT_SERVED])  # GPT-2 would show shifted positions
def test_a_padded_row_equals_the_row_alone(family):
    lm = random_lm(family)
    found, _ = Policy(lm)(PAIRS, temperature=1.3)
    expected = stock_logprobs(lm, PAIRS, temperature=1.3)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    assert_close_in_norm(flat_gradient(found.sum(), lm), flat_gradient(expected.sum(), lm))


def test_a_head_that_is_not_understood_is_left_to_the_model():
    lm = random_lm()

    def forbid_a_token(module, args, output):
        output.logits[..., 1] = -50.0

    lm.register_forward_hook(forbid_a_token)
    policy = Policy(lm)
    assert policy.head is None
    torch.testing.assert_close(policy(PAIRS, 1.0)[0], stock_logprobs(lm, PAIRS))


def test_a_bf16_checkpoint_gets_fp32_weights_and_bf16_compute(tmp_path):
    policy = loading.load_policy(
        Source(save_lm(random_lm().bfloat16(), tmp_path)), CPU, torch.bfloat16
    )
    assert {parameter.dtype for parameter in policy.parameters()} == {torch.float32}
    policy.use("sdpa")
    logprobs, _ = policy(PAIRS, 1.0)
    with policy.using(None, torch.float32):
        exact, _ = policy(PAIRS, 1.0)
    assert logprobs.dtype == torch.float32
    assert 1e-4 < (logprobs - exact).abs().mean() < 0.05


def test_a_soft_cap_on_attention_survives_loading(tmp_path):
    lm = random_lm("gemma2")
    policy = loading.load_policy(Source(save_lm(lm, tmp_path)), CPU, torch.float32)
    torch.testing.assert_close(policy(PAIRS, 1.0)[0], stock_logprobs(lm, PAIRS))


def test_a_saved_model_loads_in_stock_transformers_with_its_own_defaults(tmp_path):
    policy = shared_policy()
    policy.lm.generation_config.top_k = 1  # without do_sample, save_pretrained would refuse this
    loading.save_pretrained(policy, TOKENIZER, tmp_path)
    lm = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert lm.generation_config.top_k == 1
    assert "flatzero" not in (tmp_path / "config.json").read_text("utf-8")
    torch.testing.assert_close(stock_logprobs(lm, PAIRS), policy(PAIRS, 1.0)[0], atol=2e-5, rtol=0)
    text = "12, 3 <answer>(12+3) * 99</answer>"
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text) == TOKENIZER.encode(text)


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    weights = {name: w.clone() for name, w in weights.items() if name != "lm_head.weight"}
    save_file(weights, folder / "model.safetensors")


def become_an_image_model(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "vit"}), "utf-8")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot load"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"torn"), "cannot load"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (drop_a_weight, "lacks weights, such as lm_head.weight"),
        (become_an_image_model, "cannot load"),
    ],
)
def test_a_damaged_model_is_explained(damage, message, tmp_path):
    path = save_lm(random_lm(), tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=f"^model.path: .*{message}"):
        loading.load_tokenizer(Source(path))
        loading.load_policy(Source(path), CPU, torch.float32)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_trusted(job, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    folder, ran = tmp_path / "model", tmp_path / "ran"
    save_lm(random_lm(), folder)
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close(){OWN_CODE}", "utf-8")
    settings = json.loads((folder / "config.json").read_text("utf-8")) | {"model_type": "own"}
    settings["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(settings), "utf-8")
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        run_training(*job, f"model.path={folder}")
    assert not ran.exists()
    run = run_training(*job, f"model.path={folder}", "model.trust_remote_code=true", "steps=1")
    assert ran.exists()
    assert (run / "final/own.py").exists()


EXCHANGES = [("1, 2 3", "1 + 2"), ("4 4", "<answer> 4 </answer>"), ("1, 2 3", "2 - 1"), ("7", "")]
TEMPLATE = "{% for m in messages %}( {{ m.content }} ){% endfor %}"


def save_classifier(folder, family="llama", tokenizer=TOKENIZER, labels=1, **changes):
    config = random_lm(family, num_labels=labels, vocab_size=len(tokenizer), **changes).config
    classifier = AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return classifier


def stock_logits(classifier, text, tokenizer=TOKENIZER):
    return classifier(torch.tensor([tokenizer.encode(text)])).logits[0]


@pytest.mark.parametrize(("family", "labels"), [("llama", 1), ("gpt2", 1), ("bert", 2)])
def test_scores_are_the_classifiers_on_each_text_alone(family, labels, tmp_path):
    classifier = save_classifier(tmp_path, family, labels=labels)
    logits = [stock_logits(classifier, f"{question}\n{reply}") for question, reply in EXCHANGES]
    expected = [(x[0] if labels == 1 else x[1] - x[0]).item() for x in logits]
    found = loading.load_reward_model(Source(str(tmp_path)), CPU, torch.float32).score(EXCHANGES)
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_chat_reward_model_gets_its_own_template(tmp_path):
    classifier = save_classifier(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, "utf-8")
    (found,) = loading.load_reward_model(Source(str(tmp_path)), CPU, torch.float32).score(
        [("1 2", "3")]
    )
    assert found == pytest.approx(stock_logits(classifier, "( 1 2 )( 3 )").item(), abs=1e-5)


def test_a_text_that_is_too_long_keeps_its_end_with_a_warning(tmp_path, capsys):
    classifier = save_classifier(tmp_path, "gpt2", max_position_embeddings=4)
    (found,) = loading.load_reward_model(Source(str(tmp_path)), CPU, torch.float32).score(
        [("1 2 3", "4 5 6")]
    )
    assert found == pytest.approx(stock_logits(classifier, "3 4 5 6").item(), abs=1e-5)
    assert "only the last 4 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_critic_from_a_reward_model_starts_at_its_scores(family, tmp_path):
    classifier = save_classifier(tmp_path, family)
    critic = load_critic(Source(str(tmp_path)), CPU, torch.float32, torch.float32, False)
    assert fast_paths.choose_attention(critic, "auto").startswith("sdpa")
    values = critic([(TOKENIZER.encode("1 2"), TOKENIZER.encode("3 + 4"))])
    expected = torch.cat([stock_logits(classifier, text) for text in ("1 2", "1 2 3", "1 2 3 +")])
    torch.testing.assert_close(values, expected, atol=1e-5, rtol=0)


def test_ppo_climbs_a_reward_model_with_another_tokenizer(job, tmp_path):
    other = tiny.build_tokenizer(DataConfig(max_target=300))
    classifier = save_classifier(tmp_path / "rm", tokenizer=other)
    args = ["algo/ppo", f"reward.model={tmp_path / 'rm'}", "steps=20", "rollout.prompts=16"]
    run = run_training(*job, *args)
    for record in read_jsonl(run / "samples.jsonl")[:8] + read_jsonl(run / "eval/step-0.jsonl"):
        expected = stock_logits(classifier, f"{record['prompt']}\n{record['reply']}", other)
        assert record["reward"] == pytest.approx(expected.item(), abs=1e-5)
        assert record["correct"] == grade_countdown(record["reply"], record["row"]).correct
    steps = metrics_of(run)[1:]
    late = statistics.mean(step["reward/mean"] for step in steps[-3:])
    assert late > steps[0]["reward/mean"] + 0.5 * steps[0]["reward/std"]


def test_ppo_with_the_reward_model_as_its_first_critic(job, warm_model, tmp_path, capsys):
    folder = tmp_path / "rm"
    save_classifier(folder, "gpt2", AutoTokenizer.from_pretrained(warm_model))
    run = run_training(*job, "algo/ppo", f"reward.model={folder}", f"critic.path={folder}")
    assert f"critic     {folder}; sdpa" in capsys.readouterr().out
    assert metrics_of(run)[-1]["critic/loss"] > 0


def test_models_that_cannot_serve_are_explained(job, tmp_path):
    def refused(message, *args):
        with pytest.raises(UserError, match=message):
            run_training(*job, "algo/ppo", *args)
        assert not (tmp_path / "run").exists()

    own = tiny.build_tokenizer(cli.load_config(job).data)
    save_classifier(tmp_path / "three", tokenizer=own, labels=3)
    save_classifier(tmp_path / "encoder", "bert", own)
    lm = save_lm(random_lm(), tmp_path / "lm")
    refused("reward.model: .* is no sequence classifier", f"reward.model={lm}")
    refused("reward.model: .* has 3 labels", f"reward.model={tmp_path / 'three'}")
    refused("critic.path: .* another vocabulary", f"critic.path={lm}")
    refused("critic.path: .* only from a causal classifier", f"critic.path={tmp_path / 'encoder'}")


LORA = ["lora.rank=4", "algo.kl_coef=0.1", "optim.lr=0.01", "eval.every=0"]


@pytest.mark.parametrize(  # GPT-2 ties weights and transposes others; experts are fused
    ("family", "shard"),
    [("llama", "none"), ("gpt2", "none"), ("qwen3_moe", "none"), ("qwen3_moe", "full")],
)
def test_final_is_the_merged_model_and_the_reference_the_first_one(family, shard, job, tmp_path):
    args = [*job, *LORA, f"model.path={save_lm(random_lm(family), tmp_path / 'model')}"]
    run = run_training(*args, f"parallel.shard={shard}")
    learner = prepared(cli.load_config(args))[1]
    assert learner.reference is learner.policy
    assert [step["kl"] > 1e-9 for step in metrics_of(run)] == [False, True, True]

    final, report = AutoModelForCausalLM.from_pretrained(run / "final", output_loading_info=True)
    assert not (
        report["missing_keys"]
        or report["unexpected_keys"]
        or (run / "final/adapter_config.json").exists()
    )
    first, trained = stock_logprobs(random_lm(family), PAIRS), stock_logprobs(final, PAIRS)
    assert (trained - first).abs().mean() > 0.01
    with adapters_off(learner.policy):
        torch.testing.assert_close(learner.policy(PAIRS)[0], first, atol=3e-5, rtol=0)
    torch.testing.assert_close(learner.policy(PAIRS)[0], trained, atol=3e-5, rtol=0)


def test_only_adapters_are_saved_and_they_resume_exactly(job, tmp_path):
    args = [*job, *LORA, "algo/ppo", "eval.every=1"]
    run_training(*args, "steps=2")
    run = run_training(*args)
    assert_identical(run, run_training(*args, f"out={tmp_path / 'whole'}"))
    header = (run / "checkpoints/step-3/rank-0.safetensors").read_bytes()
    assert (b"lora_B" in header, b"base_layer" in header) == (True, False)


def test_frozen_weights_take_half_the_memory_in_bf16_and_give_the_same_result(job):
    plain, adapted = (
        prepared(cli.load_config([*job, "model.dtype=bf16", *args]))[1].policy
        for args in ([], LORA)
    )
    assert adapted.layers()[0].mlp.up_proj.base_layer.weight.dtype == torch.bfloat16
    assert {parameter.dtype for parameter in adapted.trainable()} == {torch.float32}
    pairs = [([5, 6, 7], [8, 9])]
    assert torch.equal(adapted(pairs)[0], plain(pairs)[0])


@pytest.mark.parametrize("target", ["nowhere", "lm_head"])
def test_bad_targets(target, job):
    with pytest.raises(UserError, match=r"lora\.targets"):
        run_training(*job, *LORA, f"lora.targets={target}")


@pytest.mark.parametrize("kernel", ["sdpa", None])
def test_recomputation_happens_and_changes_nothing(kernel):
    gradients, calls = [], []
    for recompute in (False, True):
        policy = shared_policy("gpt2", attn_pdrop=0.1, resid_pdrop=0.1)
        policy.use(kernel)
        if recompute:
            model.recompute(policy.layers())
        policy.layers()[0].attn.register_forward_hook(lambda *_, r=recompute: calls.append(r))
        gradients.append(flat_gradient(policy(uneven_pairs())[0].sum(), policy))
    assert calls == [False, True, True]
    assert torch.equal(*gradients)
