import copy
import math
import signal
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from helpers import (
    SMALL_TINY,
    TORCHRUN,
    assert_identical,
    is_running,
    metrics_of,
    names,
    prepared,
    python,
    random_lm,
    read_jsonl,
    run_training,
    save_lm,
    started,
    torchrun,
    wait_until,
    weights_of,
    write_jsonl,
)
from matplotlib.image import imread
from transformers import AutoModelForCausalLM, AutoTokenizer

import data
import evaluate
import reward
import rollout
import tasks
import train
import update
from config import Config, UserError
from harness import checkpoint, watch
from harness.records import ENTRIES
from rollout import Sampling
from support import cli
from update import as_examples, assign_advantages

STEP_METRICS = {"step", "reward/mean", "reward/accuracy", "reward/format", "reply/length"}
STEP_METRICS |= {"grad_norm", "logprob_gap", "time/step", "entropy", "lr"}
REPLY_FIELDS = {"row", "prompt", "reply", "reward", "correct", "source", "terms"}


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
    more = {"step", "problem", "group", "sample", "advantage", "length", "ended"}
    assert [sample.keys() for sample in samples] == [REPLY_FIELDS | more] * (3 * 4 * 8)
    assert imread(run / "curves.png").std() > 0
    assert set(names(run)) == set(ENTRIES) - {"tensorboard", "wandb", "finals", "attempts"}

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
        assert data.is_held_out(record["row"])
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
    grade = tasks.grade
    monkeypatch.setattr(
        tasks, "grade", lambda *args: replace(grade(*args), reward=-grade(*args).reward)
    )
    before, after = accuracy_change(job)
    assert after < before / 4


def test_shuffled_rewards_say_nothing_about_the_reply(job):
    config = cli.load_config([*job, "rollout.prompts=200", "algo.advantage=centered"])
    groups, _ = prepared(config)[0].collect(1, {})

    def assigned(shuffle):
        config.reward.shuffle = shuffle
        found = assign_advantages(as_examples(groups), 0, config, step=1)
        return torch.tensor([[example.advantages[0] for example in group] for group in found])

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
    (actor, learner), row = prepared(config), tasks.countdown_row([1, 2, 3], 6)
    assert (learner.reference, learner.critic) == (None, None)
    replies = [
        tuple(episode.reply.ids)
        for seed in (0, 1)
        for step in (1, 2)
        for group in replace(actor, config=replace(config, seed=seed)).play(
            {0: row, 1: row}, step, 3, Sampling(9.0)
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

    monkeypatch.setattr(rollout.ModelSampler, "sync_weights", keep_the_first_weights)
    steps = metrics_of(run_training(*job, "optim.lr=0.01", "eval.every=0"))
    assert steps[0]["logprob_gap"] < 1e-5 < watch.MAX_HEALTHY_GAP < steps[1]["logprob_gap"]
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


OVERLAYS = [name for name in cli.recipes() if name.startswith("algo/")]


@pytest.mark.parametrize("overlay", [o for o in OVERLAYS if cli.load_config([o]).algo.uses_rewards])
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
    before, after = accuracy_change(job, "model.device=auto", "rollout.backend=shared")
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


# Real signals and real processes. benchmarks/kills.py does the same at random moments.
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals and /proc")
TWO_RANKS = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
FAULTY_GRADER = """
import os, pathlib, reward
def grade(reply, row):
    run = pathlib.Path(__file__).with_name("run")
    if os.environ["RANK"] == "1" and (run / "checkpoints/step-2/flatzero.json").exists():
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            FAULT
    return reward.grade_countdown(reply, row)
"""


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.parametrize(
    ("owner", "name", "saved"), [(tasks, "grade", 1), (update, "split_minibatches", 2)]
)
def test_ctrl_c_breaks_off_sampling_and_lets_an_update_finish(
    owner, name, saved, job, tmp_path, monkeypatch, capsys
):
    job, run, work = [*job, "save.every=0"], tmp_path / "run", getattr(owner, name)

    def interrupt_step_two(*args):
        if steps_logged(run) == 2:
            signal.raise_signal(signal.SIGINT)
        return work(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupt_step_two)
        run_training(*job)
    assert checkpoint.complete_steps(run) == [saved]
    assert "To resume" in capsys.readouterr().out
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))


@linux
def test_a_second_job_is_refused_and_a_killed_one_resumes_exactly(job, tmp_path):
    job, run = [*job, "save.every=1", "eval.every=0"], tmp_path / "run"
    with started(*TORCHRUN, "--standalone", "train.py", *job, "steps=9999") as first:
        try:
            wait_until(lambda: steps_logged(run) > 2)
            with pytest.raises(UserError, match="another job is using"):
                run_training(*job)
        finally:
            first.kill()  # the launcher alone
    wait_until(lambda: not is_running(str(run)), seconds=10)
    job.append(f"steps={steps_logged(run) + 2}")
    whole = run_training(*job, f"out={tmp_path / 'whole'}")
    assert torch.equal(weights_of(run_training(*job) / "final"), weights_of(whole / "final"))
    assert metrics_of(run) == metrics_of(whole)


@linux
def test_sigterm_saves_on_all_ranks_and_leaves_no_process(job, tmp_path):
    run = tmp_path / "run"
    with started(*TWO_RANKS, "train.py", *job, "steps=9999", "parallel.shard=full") as launcher:
        try:
            wait_until(lambda: steps_logged(run) > 2)
        finally:
            launcher.terminate()
        output, _ = launcher.communicate(timeout=60)
    assert "To resume" in output
    assert checkpoint.complete_steps(run)[-1] == metrics_of(run)[-1]["step"]
    assert not is_running(str(run))


def with_fault(job, tmp_path, fault):
    (tmp_path / "faulty.py").write_text(FAULTY_GRADER.replace("FAULT", fault), "utf-8")
    return [*job, f"reward.function={tmp_path / 'faulty.py'}:grade", "save.every=2", "steps=4"]


def test_one_ranks_error_ends_the_job_and_is_shown_as_text(job, tmp_path):
    job = with_fault(job, tmp_path, r"raise ValueError('bad \x1b[2J row')")
    result = python("ranks.py", 2, "train.py", *job)
    assert result.returncode == 1
    assert r"raised ValueError: bad \x1b[2J row" in result.stderr
    assert "Traceback" not in result.stderr


@linux
@pytest.mark.slow
def test_torchrun_restarts_from_the_last_checkpoint(job, tmp_path):
    job = with_fault(job, tmp_path, "os.kill(os.getpid(), 9)")
    result = python(*TWO_RANKS, "--max-restarts=1", "train.py", *job, timeout=200)
    assert result.returncode == 0, result.stderr
    assert "resuming after step 2" in result.stdout
    assert [line["step"] for line in metrics_of(tmp_path / "run")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("poison", [lambda x: x * math.nan, lambda x: x + math.inf])
def test_a_run_stops_after_several_non_finite_steps(poison, job, warm_model, monkeypatch):
    average = update.objective.average
    monkeypatch.setattr(update.objective, "average", lambda *args: poison(average(*args)))
    config = cli.load_config([*job, "steps=9", "eval.every=0"])
    with pytest.raises(UserError, match="5 steps in a row"):
        train.train(config)
    assert checkpoint.complete_steps(Path(config.out)) == [5]
    run = run_training(*SMALL_TINY, *job, "steps=5", "eval.every=0")
    assert [step["skipped_updates"] for step in metrics_of(run)] == [1] * 5
    assert torch.equal(weights_of(run / "final"), weights_of(warm_model))


# train(), as a notebook or a sweep calls it.
PUZZLES = [{"nums": [1, 2, n], "target": n + 3} for n in range(1, 10)]


def has_plus(reply, row):
    return "+" in reply


def test_words_and_a_config_built_by_hand_give_the_same_run(job, tmp_path):
    first = train.train([*job, "steps=2"])
    assert first == (tmp_path / "run", read_jsonl(tmp_path / "run/metrics.jsonl"))
    assert [line["step"] for line in first.metrics] == [0, 1, 2]
    assert train.train([*job, "steps=2"]) == first  # finished

    config = cli.load_config(job)
    config.out, config.steps, config.seed = tmp_path / "by hand", 2, np.int64(0)
    config.optim.lr, config.optim.betas = np.float64(1e-3), (0.9, 0.99)
    before = copy.deepcopy(config)
    assert_identical(train.train(config).folder, first.folder)
    assert config == before


@pytest.mark.parametrize(
    ("section", "name", "value", "message"),
    [
        ("rollout", "samples", 1, "at least 2"),
        ("rollout", "prompts", 2.5, "whole number"),
        ("rollout", "backend", "sglang", r"rollout\.backend must be one of .*'sglang'"),
        ("rollout", "static", "yes", r"rollout\.static must be one of .*'yes'"),
        ("model", "attention", "eager", r"model\.attention must be one of .*'eager'"),
        ("data", "task", "chess", "data.task must be one of"),
        ("algo", "advantage", None, "needs a value"),
        ("optim", "lr", float("nan"), "finite"),
        ("optim", "lrr", 0.1, r"Did you mean optim\.lr"),
        ("model", "path", "./nowhere", "no folder"),
    ],
)
def test_a_config_built_by_hand_is_validated(section, name, value, message, tmp_path):
    config = Config(out=str(tmp_path / "run"))
    setattr(getattr(config, section), name, value)
    with pytest.raises(UserError, match=message):
        train.train(config)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "rows",
    [
        PUZZLES,
        Dataset.from_list(PUZZLES),
        [{k: np.array(v) for k, v in r.items()} for r in PUZZLES],
    ],
    ids=["dicts", "data set", "arrays"],
)
def test_a_grader_and_rows_in_memory_equal_those_in_files(rows, job, tmp_path):
    (tmp_path / "mine.py").write_text("def has_plus(reply, row): return '+' in reply", "utf-8")
    files = [
        f"data.train={write_jsonl(tmp_path / 'a.jsonl', PUZZLES)}",
        f"out={tmp_path / 'files'}",
    ]
    expected = run_training(*job, *files, f"reward.function={tmp_path / 'mine.py'}:has_plus")
    assert_identical(train.train(job, has_plus, rows).folder, expected, {"rows": "a"})


def test_a_run_with_a_grader_and_rows_in_memory_goes_on_only_with_them(job, tmp_path):
    run = train.train([*job, "steps=1"], has_plus, PUZZLES).folder
    again = [str(run / "config.yaml"), f"out={run}", "steps=2"]
    for arguments, message in [
        ((again, None, PUZZLES), "pass the grader has_plus"),
        ((again, has_plus), "pass the rows"),
        ((again, has_plus, PUZZLES[1:]), r"These differ: data\.train"),
        (([*job, "steps=1"], has_plus, PUZZLES[1:]), "finished run on other"),
        ((job, None, PUZZLES), "reward.function was"),
    ]:
        with pytest.raises(UserError, match=message):
            train.train(*arguments)
    with pytest.raises(UserError, match="pass the grader has_plus"):
        evaluate.main(cli.load_config([*again, f"model.path={run}/final", f"out={tmp_path}/e"]))
    assert train.train(again, has_plus, PUZZLES).metrics[-1]["step"] == 2


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        ([], {"rows": []}, "has no rows"),
        ([], {"rows": {"train": PUZZLES}}, "a data set's split, but row 1 is 'train'"),
        ([], {"rows": Path("a.csv")}, "but row 1 is .*a.csv"),
        (["data.train=a.csv"], {"rows": PUZZLES}, "not both"),
        (["reward.function=a.py:f"], {"grader": has_plus}, "not both"),
        ([], {"grader": "a.py:f"}, "must be a function"),
        ([], {"grader": lambda reply, row: row["gold"]}, r"KeyError: 'gold' at line \d+"),
    ],
)
def test_bad_arguments_to_train(words, options, message, job):
    with pytest.raises(UserError, match=message):
        train.train([*job, *words], **options)


def test_a_second_run_has_the_edited_grader_and_leaves_the_process_as_it_was(job, tmp_path):
    for value in (1, 2):
        source = f"from config import X\ndef grade(reply, row): return X + 0.{value}"
        (tmp_path / "mine.py").write_text(source, "utf-8")
        (tmp_path / "config.py").write_text(f"X = {value}", "utf-8")
        grader = f"reward.function={tmp_path / 'mine.py'}:grade"
        result = train.train([*job, grader, "steps=1", f"out={tmp_path / str(value)}"])
        assert result.metrics[-1]["reward/mean"] == pytest.approx(1.1 * value)
    assert str(tmp_path) not in sys.path
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert transformers.logging.is_progress_bar_enabled()


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [[*TORCHRUN, "--standalone", "--nproc-per-node=2"], ["ranks.py", 2]]
)
def test_two_ranks_can_train_again_and_again(launcher, job, tmp_path):
    (tmp_path / "sweep.py").write_text(
        "import sys, train\n"
        "for n, shard in enumerate(['full', 'none', 'full']):\n"
        "    words = [*sys.argv[2:], f'parallel.shard={shard}', f'out={sys.argv[1]}/{n}']\n"
        "    assert len(train.train(words).metrics) == 4\n",
        "utf-8",
    )
    result = python(*launcher, tmp_path / "sweep.py", tmp_path, *job, timeout=200)
    assert result.returncode == 0, result.stderr
    assert_identical(tmp_path / "2", tmp_path / "0")
