import statistics

import pytest
import torch
from helpers import CPU, TOKENIZER, metrics_of, random_lm, read_jsonl, run_training, save_lm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import cli
import fast_paths
import tiny
from config import DataConfig, UserError
from critic import load_critic
from pretrained import Source
from reward import grade_countdown
from reward_model import RewardModel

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
    found = RewardModel(Source(str(tmp_path)), CPU, torch.float32).score(EXCHANGES)
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_chat_reward_model_gets_its_own_template(tmp_path):
    classifier = save_classifier(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, "utf-8")
    (found,) = RewardModel(Source(str(tmp_path)), CPU, torch.float32).score([("1 2", "3")])
    assert found == pytest.approx(stock_logits(classifier, "( 1 2 )( 3 )").item(), abs=1e-5)


def test_a_text_that_is_too_long_keeps_its_end_with_a_warning(tmp_path, capsys):
    classifier = save_classifier(tmp_path, "gpt2", max_position_embeddings=4)
    (found,) = RewardModel(Source(str(tmp_path)), CPU, torch.float32).score([("1 2 3", "4 5 6")])
    assert found == pytest.approx(stock_logits(classifier, "3 4 5 6").item(), abs=1e-5)
    assert "only the last 4 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_critic_from_a_reward_model_starts_at_its_scores(family, tmp_path):
    classifier = save_classifier(tmp_path, family)
    critic = load_critic(Source(str(tmp_path)), CPU, torch.float32)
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
