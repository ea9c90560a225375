import copy
import statistics
from dataclasses import replace

import pytest
import torch
from helpers import (
    SMALL_TINY,
    metrics_of,
    names,
    prepared,
    python,
    random_lm,
    read_jsonl,
    run_training,
    save_lm,
    torchrun,
    weights_of,
)
from matplotlib.image import imread
from transformers import AutoModelForCausalLM, AutoTokenizer

import cli
import grading
import log
import puzzles
import reward
import rollout
import run_folder
from advantage import assign_advantages
from config import UserError

STEP_METRICS = {"step", "reward/mean", "reward/accuracy", "reward/format", "reply/length"}
STEP_METRICS |= {"grad_norm", "logprob_gap", "time/step", "entropy", "lr"}
REPLY_FIELDS = {"row", "prompt", "reply", "reward", "correct"}


def test_the_default_job_under_python_and_torchrun(tmp_path):
    args = ["train.py", *SMALL_TINY, "tiny.warmup_steps=40", "eval.every=2", "log.show_every=3"]
    run, other = tmp_path / "with space", tmp_path / "other"
    result = python(*args, f"out={run}")
    assert (result.returncode, result.stderr) == (0, "")
    for text in ("sdpa, prompts shared", "sampler    shared", "| Make ", "ETA", "step 3 sample"):
        assert text in result.stdout
    assert "held-out accuracy" in result.stdout.partition("Finished")[2]

    lines = read_jsonl(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert all(line.keys() >= STEP_METRICS for line in lines[1:])
    assert [line["step"] for line in lines if "eval/accuracy" in line] == [0, 2, 3]
    samples = read_jsonl(run / "samples.jsonl")
    assert [sample.keys() for sample in samples] == [REPLY_FIELDS | {"step"}] * 12
    assert imread(run / "curves.png").std() > 0
    assert set(names(run)) == set(run_folder.ENTRIES) - {"tensorboard", "wandb"}

    result = torchrun(2, *args, f"out={other}")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Finished") == 1
    assert torch.equal(weights_of(run / "init"), weights_of(other / "init"))
    assert read_jsonl(other / "samples.jsonl") == samples


def test_stock_transformers_repeats_the_last_evaluation_from_final(job):
    run = run_training(*job, "reward.format=0.25")
    assert not (run / "init").exists()
    lm = AutoModelForCausalLM.from_pretrained(run / "final")
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    records = read_jsonl(run / "eval/step-3.jsonl")
    for record in records:
        assert record.keys() == REPLY_FIELDS
        assert puzzles.is_held_out(record["row"])
        ids = torch.tensor([tokenizer.encode(record["prompt"])])
        reply = tokenizer.decode(lm.generate(ids, max_new_tokens=7)[0, ids.shape[1] :])
        assert reply == record["reply"]
        assert record["reward"] == reward.grade_countdown(reply, record["row"], 0.25).reward
    last = metrics_of(run)[-1]
    assert last["eval/accuracy"] == sum(record["correct"] for record in records) / 20
    assert last["reward/mean"] == pytest.approx(
        0.75 * last["reward/accuracy"] + 0.25 * last["reward/format"]
    )


def accuracy_change(job, *args):
    """On sums alone, which take seconds to learn. The warm-up taught + and - alike."""
    grpo = ["algo.advantage=grpo", "algo.entropy_coef=0", "optim.lr=1e-3", "rollout.prompts=16"]
    run = run_training(*job, *grpo, "data.operators=+", "steps=40", "eval.every=0", *args)
    accuracy = [line["reward/accuracy"] for line in metrics_of(run)]
    return statistics.mean(accuracy[:2]), statistics.mean(accuracy[-10:])


def test_reward_rises(job):
    before, after = accuracy_change(job)
    assert after > before + 0.3


def test_reward_falls_when_negated(job, monkeypatch):
    grade = grading.grade
    monkeypatch.setattr(
        grading, "grade", lambda *args: replace(grade(*args), reward=-grade(*args).reward)
    )
    before, after = accuracy_change(job)
    assert after < before / 4


def test_shuffled_rewards_say_nothing_about_the_reply(job):
    config = cli.load_config([*job, "rollout.prompts=200", "algo.advantage=centered"])
    groups, _ = prepared(config).actor.collect(step=1)

    def assigned(shuffle):
        config.reward.shuffle = shuffle
        assign_advantages(groups, 0, config, step=1)
        return torch.tensor([[episode.advantages[0] for episode in group] for group in groups])

    true, shuffled = assigned(False), assigned(True)
    assert torch.equal(true.sort().values, shuffled.sort().values)
    assert torch.cosine_similarity(true.flatten(), shuffled.flatten(), dim=0).abs() < 0.15


@pytest.mark.parametrize("backend", ["shared", "hf"])
@pytest.mark.parametrize("temperature", [0.6, 1.3])
def test_sampler_policy_and_reference_agree_despite_dropout(temperature, backend, job, tmp_path):
    path = save_lm(random_lm("gpt2", attn_pdrop=0.1, resid_pdrop=0.1), tmp_path / "model")
    args = [f"rollout.temperature={temperature}", f"rollout.backend={backend}", "algo.kl_coef=0.1"]
    steps = metrics_of(run_training(*job, *args, f"model.path={path}", "eval.every=0"))
    assert steps[0]["kl"] < 1e-10  # the square of rounding
    assert steps[1]["kl"] > 1e-5
    assert max(step["logprob_gap"] for step in steps) < 1e-5


def test_a_model_that_shared_cannot_serve_trains_through_hf(job, tmp_path, capsys):
    path = save_lm(random_lm("bloom"), tmp_path / "model")
    run = run_training(*job, f"model.path={path}")
    shown = capsys.readouterr().out
    assert "attention  stock, on padded rows" in shown
    assert "sampler    hf (not shared" in shown
    assert metrics_of(run)[-1]["logprob_gap"] < 1e-5
    assert not torch.equal(weights_of(run / "final"), weights_of(path))


def test_replies_differ_by_seed_step_prompt_and_sample(job):
    config = cli.load_config([*job, "rollout.stop=[]"])
    run, row = prepared(config), puzzles.countdown_row([1, 2, 3], 6)
    assert (run.learner.reference, run.learner.critic) == (None, None)
    replies = [
        tuple(episode.reply.ids)
        for seed in (0, 1)
        for step in (1, 2)
        for group in replace(run.actor, config=replace(config, seed=seed)).play(
            {0: row, 1: row}, step, samples=3, temperature=9.0
        )
        for episode in group
    ]
    assert len(set(replies)) == len(replies) == 24


def test_a_run_without_signal_warns_once_and_names_the_cause(job, capsys):
    run = run_training(*job, "rollout.max_tokens=3", "algo.entropy_coef=0", "steps=8")
    assert capsys.readouterr().out.count("cut off before they answer") == 1
    assert metrics_of(run)[-1]["reply/cut_off"] == 1


def test_a_sampler_with_stale_weights_is_noticed(job, monkeypatch, capsys):
    def keep_the_first_weights(self, policy):
        if self.policy is policy:
            self.policy = copy.deepcopy(policy)

    monkeypatch.setattr(rollout.ModelSampler, "load", keep_the_first_weights)
    steps = metrics_of(run_training(*job, "optim.lr=0.01", "eval.every=0"))
    assert steps[0]["logprob_gap"] < 1e-5 < log.MAX_HEALTHY_GAP < steps[1]["logprob_gap"]
    assert capsys.readouterr().out.count("warning: the sampler's") == 1


@pytest.mark.parametrize("model", [[], ["model.path=null"]], ids=["loaded", "built"])
@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model.attention=flash", "needs a CUDA GPU"),
        ("rollout.max_tokens=9000", "do not fit in the model's 8192 positions"),
        ("eval.size=5000", "held-out puzzles were found"),
        ("data.chat_template=on", "no chat template"),
    ],
)
def test_bad_input_leaves_no_run_folder(argument, message, model, job, tmp_path):
    with pytest.raises(UserError, match=message):
        run_training(*job, *model, argument)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("overlay", [name for name in cli.recipes() if name.startswith("algo/")])
def test_every_objective_raises_the_reward(overlay, job):
    sums = ["data.operators=+", "rollout.prompts=16", "steps=20", "eval.every=0", "optim.lr=5e-4"]
    steps = metrics_of(run_training(*job, overlay, *sums, "algo.entropy_coef=0"))
    accuracy = [step["reward/accuracy"] for step in steps]
    assert statistics.mean(accuracy[-3:]) > accuracy[0] + 0.15
    assert ("critic/loss" in steps[0]) == (overlay == "algo/ppo")


def test_tinyzeros_recipe_starts_on_a_cpu(warm_model, tmp_path):
    small = ["rollout.prompts=4", "rollout.max_tokens=8", "eval.size=4", "steps=2"]
    run = run_training("tinyzero", *small, f"model.path={warm_model}", f"out={tmp_path}")
    last = metrics_of(run)[-1]
    assert (last["updates"], last["lr"], last["critic/lr"]) == (4, 1e-6, 1e-5)


def test_only_the_critic_learns_during_its_warm_up(job, warm_model):
    run = run_training(*job, "algo/ppo", "algo.critic_warmup=3", "eval.every=0")
    assert torch.equal(weights_of(run / "final"), weights_of(warm_model))
    for step in metrics_of(run):
        assert (step["updates"], step["critic/grad_norm"] > 0) == (0, True)
        assert 0 < step["logprob_gap"] < 1e-5
    assert (
        metrics_of(run_training(*job, "algo/ppo", "algo.critic_warmup=3", "steps=4"))[-1]["updates"]
        == 4
    )


@pytest.mark.parametrize("objective", ["algo/dapo", "algo/ppo", "algo/grpo"])
def test_a_step_with_nothing_to_learn_from_changes_nothing(objective, job, warm_model, capsys):
    cut_off = ["rollout.max_tokens=3", "algo.mask_cut_off=true", "algo.max_rounds=2", "steps=5"]
    run = run_training(*job, objective, *cut_off, "rollout.temperature=0.3", "eval.every=0")
    assert torch.equal(weights_of(run / "final"), weights_of(warm_model))
    assert [step["updates"] for step in metrics_of(run)] == [0] * 5
    assert "cut off before they answer" in capsys.readouterr().out


@pytest.mark.gpu
def test_reward_rises_on_a_gpu(job):
    before, after = accuracy_change(job, "model.device=auto")
    assert after > before + 0.3


@pytest.mark.network
@pytest.mark.parametrize("name", ["SmolLM2-135M", "SmolLM2-135M-Instruct"])
def test_a_pretrained_model_trains_on_the_fast_path(name, tmp_path, capsys):
    small = ["steps=1", "rollout.prompts=2", "rollout.samples=2", "rollout.max_tokens=8"]
    model = [f"model.path=HuggingFaceTB/{name}", "model.device=cpu"]
    run = run_training("countdown", *model, *small, "eval.every=0", f"out={tmp_path}")
    shown = capsys.readouterr().out
    assert "sampler    shared" in shown
    assert ("<|im_start|>assistant" in shown) == name.endswith("Instruct")
    assert metrics_of(run)[0]["logprob_gap"] < 1e-4
