"""reasoning-gym's tasks as sources, against the real library."""

import importlib.util
import json
import pickle
import random

import pytest
from helpers import (
    assert_identical,
    assert_same_run,
    byte_tokenizer,
    evaluated,
    python,
    random_lm,
    read_jsonl,
    run_training,
    torchrun,
    write_jsonl,
)

import data
import tasks
from config import RewardConfig, UserError
from grading import functions
from harness import idle, preflight
from reading import gym, problems, readers
from reading.chat import Chat
from support import cli, worker

SUMS = "reasoning_gym:chain_sum:max_terms=2:max_digits=1:size=400"  # of 200 that differ
REFUSED = {
    "codeio": "runs third-party programs",
    "coin_flip": r"solves nothing \(constant 0\)",
    "complex_arithmetic": r"solves nothing \(constant nan\)",
    "composite": "refuses these options",
    "game_of_life_halting": "solves nothing",
    "puzzle24": r"solves nothing \(constant\)",
}


def loaded(*args):
    config = cli.load_config(["custom", "reward.workers=1", *args])
    return config, data.load_rows(config, lambda row: True, print, None)


def rows_of(task):
    config = cli.load_config(["custom"])
    return [row for _, row in problems.usable_rows(f"reasoning_gym:{task}", "train", config, print)]


def graded(answer, row, **settings):
    return tasks.grade(tasks.tagged(answer), row, RewardConfig(**settings))


def start_up(source, run):
    config, dataset = loaded(f"data.train={source}")
    tasks.check_graders(dataset.tasks, config.reward)
    preflight.check_rewards(config, dataset)
    graders = functions.load_graders(config, None)
    idle.check(config, Chat(config.data, byte_tokenizer()), dataset, graders, run)


def questions(rows):
    return {(pickle.loads(row) if isinstance(row, bytes) else row)["question"] for row in rows}


# --- Rows -----------------------------------------------------------------------------------------
@pytest.mark.parametrize("more", [[], [f"data.eval={SUMS.replace('400', '30')}"]])
def test_no_held_out_problem_is_trained_on_though_problems_repeat(more):
    _, dataset = loaded(f"data.train={SUMS}", *more)
    assert len(questions(dataset.held_out)) > 10
    assert len(questions(dataset.training)) < len(dataset.training)
    assert questions(dataset.held_out).isdisjoint(questions(dataset.training))


def test_seeds_and_splits_have_problems_of_their_own_and_the_runs_seed_has_not():
    source, state = "reasoning_gym:gcd:size=20", random.getstate()
    _, first = loaded(f"data.train={source}", f"data.eval=[{source},{source}:seed=1]")
    assert len(questions(first.training) | questions(first.held_out)) == 60
    assert questions(rows_of("gcd:size=20:seed=1")).isdisjoint(questions(first.training))
    _, second = loaded(f"data.train={source}", f"data.eval={source}", "seed=5")
    assert second.training == first.training
    assert random.getstate() == state


def test_another_process_gets_the_same_rows_from_generators_that_use_sets_or_global_state():
    sources = [f"reasoning_gym:{task}:size=20" for task in ("ransom_note", "list_functions")]
    script = f"from reading import readers; print(readers.digest({sources}, 'train'))"
    there = python("-c", script, PYTHONHASHSEED="7").stdout.strip()
    assert there == readers.digest(sources, "train")


def test_the_digest_and_a_saved_file_notice_other_problems(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "saved.jsonl", rows := rows_of("gcd:size=20"))
    _, dataset = loaded(f"data.train={path}")
    assert questions([*dataset.training, *dataset.held_out]) == questions(rows)
    before = readers.digest(["reasoning_gym:gcd:size=20"], "train")
    others = gym.entries("reasoning_gym:gcd:size=20:seed=1", "train")
    monkeypatch.setattr(gym, "entries", lambda source, split: others)
    assert readers.digest(["reasoning_gym:gcd:size=20"], "train") != before
    with pytest.raises(UserError, match="no problem of a source like reasoning_gym:TASK"):
        loaded(f"data.train={path}")


def test_options_have_their_own_types():
    options = "operators=*:operators=+:allow_parentheses=false:format_style=simple:min_terms=6"
    text = " ".join(questions(rows_of(f"basic_arithmetic:{options}:allow_negation=no:size=9")))
    assert set(text) & set("+-*/(") == {"*", "+"}
    assert rows_of("word_sorting:transformation=uppercase:size=1")[0]["answer"].isupper()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("chainsum", "no task 'chainsum'. The nearest are chain_sum"),
        ("", "no task ''"),
        ("chain_sum:terms=2", "must be one of min_terms, max_terms.*not 'terms'"),
        ("chain_sum:max_terms", "max_terms needs a value"),
        ("chain_sum:max_terms=two", "max_terms must be a whole number"),
        ("chain_sum:max_terms=2:max_terms=3", "max_terms takes one value"),
        ("chain_sum:min_terms=9", "max_terms must be >= min_terms"),
        ("chain_sum:size=0", "size must be from 1 to"),
        ("chain_sum:size=1000000000", "size must be from 1 to"),
        ("time_intervals:min_date=2000-01-01", "min_date cannot be set"),
        ("figlet_font:static_font=none_such", "its generator keeps failing|refuses these options"),
    ],
)
def test_a_bad_name_is_refused_with_its_cause(task, message):
    with pytest.raises(UserError, match=f"^reasoning_gym:{task}: .*({message})"):
        rows_of(task)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install .reasoning-gym"):
        rows_of("lcm")


def test_it_is_no_path_and_has_no_columns_to_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reasoning_gym").mkdir()
    assert cli.portable("data.train", [SUMS]) == [SUMS]
    write_jsonl(tmp_path / "a.jsonl", [{"Q": f"What is {n} + 1?", "A": n + 1} for n in range(9)])
    _, dataset = loaded(f"data.train=[a.jsonl,{SUMS}]", "data.columns=[question=Q,answer=A]")
    assert dataset.tasks == {"math", "reasoning_gym"}
    sources = [SUMS, "reasoning_gym:gcd", "reasoning_gym:gcd:seed=1"]
    assert data.short_names(sources) == ["chain_sum", "gcd-2", "gcd-3"]


# --- Grading --------------------------------------------------------------------------------------
@pytest.mark.parametrize(
    ("reply", "reward", "formatted"),
    [
        ("<answer> {0}\n</answer>", 1, True),
        ("<answer>x</answer> No: <answer>{0}</answer>", 1, True),
        ("So \\boxed{{{0}}}", 1, True),
        ("<answer>{0}{0}</answer>", 0, True),  # the library gives 0.5
        ("<answer>{0}</answer> No: <answer>x</answer>", 0, True),
        ("<think><answer>{0}</answer></think>", 0, False),
        ("<answer></answer>", 0, False),
        ("{0}", 0, False),
    ],
)
def test_only_a_whole_last_answer_outside_thoughts_is_paid(reply, reward, formatted):
    (row,) = rows_of("spell_backward:size=1")
    score = tasks.grade(reply.format(row["answer"]), row, RewardConfig())
    assert (score.reward, score.correct, score.formatted) == (reward, reward == 1, formatted)


def test_grids_and_metadata_that_is_no_json_reach_the_scorer():
    for task in ("mini_sudoku", "gsm_symbolic", "knights_knaves"):
        first, second = json.loads(json.dumps(rows_of(f"{task}:size=2")))
        assert graded(first["answer"], first).correct
        assert not graded(first["answer"], second).correct


def test_a_task_without_answers_is_graded_by_its_scorer():
    (row,) = rows_of("graph_color:min_num_vertices=3:max_num_vertices=3:num_colors=3:size=1")
    assert row["answer"] is None
    assert graded('{"0": 1, "1": 2, "2": 3}', row).correct
    assert not graded('{"0": 1}', row).correct


def test_literals_and_formulas_are_evaluated_but_sympy_solves_nothing():
    (row,) = rows_of("spiral_matrix:size=1")
    listed = str([int(cell) for cell in row["answer"].split()])
    assert gym.score(listed, *row[gym.ENTRY], 5, 1024) > 0  # partial credit, by way of eval
    (row,) = rows_of("simple_integration:symbols=x:size=1")
    gold = row["answer"].removesuffix(" + C")
    assert graded(f"{gold} + sin(x)**2 + cos(x)**2 + 0.5", row).correct
    assert not graded(f"integrate(diff({gold}, x), x)", row).correct


@pytest.mark.parametrize("task", ["spiral_matrix", "string_insertion", "simple_integration"])
def test_a_reply_is_not_run_as_a_program(task, tmp_path):
    (row,) = rows_of(f"{task}:size=1")
    touch = f"open({str(tmp_path / 'touched')!r}, 'w')"
    for answer in (touch, repr(touch), f"sin({touch!r})", "entry['answer']", "oracle_answer"):
        assert not graded(answer, row).correct
    assert not list(tmp_path.iterdir())


def test_a_scorer_that_hangs_or_raises_fails_that_reply_alone():
    (row,) = rows_of("simple_integration:size=1")
    assert graded("9**9**9**9", row, timeout=0.5).failure == "timeout"
    assert graded(row["answer"], row, timeout=0.5).correct  # the new worker starts off the clock
    (row,) = rows_of("prime_factorization:size=1")
    assert graded("x", row).failure == "error"
    assert graded(row["answer"], row).correct


@pytest.mark.parametrize("task", ["coin_flip", "complex_arithmetic", "codeio"])
def test_start_up_refuses_what_cannot_be_trusted(task, tmp_path):
    with pytest.raises(UserError, match=REFUSED[task]):
        start_up(f"reasoning_gym:{task}:size=12", tmp_path)


@pytest.mark.slow
def test_all_of_the_librarys_tasks(tmp_path):
    """docs/tasks.md states the count."""
    from reasoning_gym.factory import DATASETS

    def problems(source):
        return [(e.question, e.answer) for e in gym.entries(source, "train").values()]

    made, marker = {}, tmp_path / "touched"
    for task in DATASETS:
        source = f"reasoning_gym:{task}:size=12"
        if task in REFUSED:
            with pytest.raises(UserError, match=REFUSED[task]):
                start_up(source, tmp_path)
            continue
        start_up(source, tmp_path)
        made[source], rows = problems(source), rows_of(f"{task}:size=12")
        for row in rows:
            if row["answer"] and "Integral(" not in row["answer"]:
                assert graded(row["answer"], row).correct, row
            assert not graded(f"open({str(marker)!r}, 'w')", row).correct, row
    assert not marker.exists()
    assert (len(made), len(DATASETS)) == (100, 106)
    worker.dismiss(gym.WORKER)
    gym.entries.cache_clear()
    for source in reversed(made):
        assert problems(source) == made[source], source


# --- Runs -----------------------------------------------------------------------------------------
@pytest.mark.slow
def test_a_run_is_the_same_when_resumed_or_on_two_ranks_and_can_be_evaluated(tmp_path, capsys):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<eos>"})
    tokenizer.save_pretrained(tmp_path / "lm")
    random_lm(vocab_size=257, eos_token_id=256).save_pretrained(tmp_path / "lm")
    job = ["custom", f"model.path={tmp_path}/lm", "model.device=cpu", "algo.entropy_coef=0.02"]
    job += [f"data.train=[{SUMS},reasoning_gym:ransom_note:size=50]", "eval.size=4", "steps=3"]
    job += ["rollout.prompts=4", "rollout.samples=2", "rollout.max_tokens=4", "eval.every=1"]
    whole = run_training(*job, f"out={tmp_path}/whole")
    sources = {line["source"] for line in read_jsonl(whole / "eval/step-3.jsonl")}
    assert sources == {"chain_sum", "ransom_note"}
    run_training(*job, f"out={tmp_path}/resumed", "steps=1")
    assert_identical(run_training(*job, f"out={tmp_path}/resumed"), whole)
    result = torchrun(2, "train.py", *job, f"out={tmp_path}/ranks")
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "ranks", whole)
    capsys.readouterr()
    evaluated(f"model.path={whole}/final", "data.eval=reasoning_gym:gcd:size=3")
    assert "3 problems" in capsys.readouterr().out
