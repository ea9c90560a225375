"""Reward functions as TRL and verl call them, several terms, and slow graders on several cores."""

import os
import statistics
import time

import pytest
from helpers import (
    context_for,
    grade_all,
    metrics_of,
    random_lm,
    read_jsonl,
    run_training,
    word_tokenizer,
    write_jsonl,
)

import train
from config import Config, RewardConfig, UserError
from grading import functions
from grading.conventions import Trial
from reading import problems
from support import cli, worker

WORDS = ["<think>", "</think>", r"\boxed{1}", r"\boxed{2}"]
MATH = {"task": "math", "question": "Q?", "answer": "2"}


@pytest.fixture
def graders(tmp_path):
    """Writes a file of reward functions, and gives the beginning of their names."""

    def write(source):
        functions.forget_files()
        (tmp_path / "mine.py").write_text(source, "utf-8")
        return f"{tmp_path / 'mine.py'}:"

    yield write
    functions.forget_files()


@pytest.fixture
def step(tmp_path, monkeypatch):
    """One real step of a model that babbles thoughts and boxes. Gives its episodes and metrics."""
    tokenizer, model = word_tokenizer(WORDS), tmp_path / "model"
    ends = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    random_lm(**ends, initializer_range=0.02).save_pretrained(model)
    tokenizer.save_pretrained(model)
    update, seen = train.update, []

    def watched(learner, groups, *rest):
        seen.extend(example for group in groups for example in group)
        return update(learner, groups, *rest)

    def run(rows, *args):
        monkeypatch.setattr(train, "update", watched)
        files = [
            f"data.{key}={write_jsonl(tmp_path / 'a.jsonl', rows)}" for key in ("train", "eval")
        ] + ["data.train_on_eval=true"]
        sizes = ["steps=1", "rollout.prompts=4", "rollout.samples=16", "rollout.max_tokens=6"]
        where = [f"model.path={model}", "model.device=cpu", f"out={tmp_path / 'run'}"]
        folder = run_training("custom", *files, *sizes, *where, *args)
        assert read_jsonl(folder / "samples.jsonl")[0]["reward"] == seen[0].episode.score.reward
        run.advantages = [example.advantages[0].item() for example in seen]
        return [example.episode for example in seen], metrics_of(folder)[-1]

    return run


def graded(replies, row=MATH, **settings):
    return grade_all([(reply, row) for reply in replies], RewardConfig(**settings))


def test_trls_own_rewards_in_a_step_equal_direct_calls(graders, step):
    trl = pytest.importorskip("trl.rewards")
    file = graders("from trl.rewards import accuracy_reward, think_format_reward")
    rows = [{"problem": f"Q{n}?", "solution": rf"It is $\boxed{{{n % 2 + 1}}}$."} for n in range(4)]
    terms = f"reward.terms=[{file}accuracy_reward,{file}think_format_reward]"
    episodes, metrics = step(rows, terms, "reward.weights=[1,0.25]")
    completions = [[{"role": "assistant", "content": e.text}] for e in episodes]
    accuracy = trl.accuracy_reward(completions, solution=[e.row["solution"] for e in episodes])
    form = trl.think_format_reward(completions)
    assert set(accuracy) == set(form) == {0.0, 1.0}
    rewards = [a + 0.25 * f for a, f in zip(accuracy, form, strict=True)]
    assert [episode.score.reward for episode in episodes] == rewards
    assert (
        metrics["reward/accuracy"] == metrics["reward/term/accuracy_reward"] == sum(accuracy) / 64
    )
    assert metrics["reward/term/think_format_reward"] == sum(form) / 64
    assert metrics["grad_norm"] > 0


VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "mine" and extra_info["num_turns"] == 2 and "<end>" not in solution_str
    right = ground_truth["any"][0] in solution_str
    return {"score": extra_info["worth"] if right else -1.0, "acc": right, "pred": "text"}
"""


def test_verls_signature_in_a_step_equals_direct_calls(graders, step):
    rows = [
        {
            "data_source": "mine",
            "prompt": [{"role": "user", "content": f"Q{n}?"}],
            "reward_model": {"style": "rule", "ground_truth": {"any": [f"{{{n % 2 + 1}}}"]}},
            "extra_info": {"worth": n / 4},
        }
        for n in range(4)
    ]
    spec = graders(VERL) + "compute_score"
    episodes, metrics = step(rows, f"reward.function={spec}")
    direct = [
        functions.load_function(spec)(
            "mine",
            e.text,
            e.row["reward_model"]["ground_truth"],
            e.row["extra_info"] | {"num_turns": 2},
        )
        for e in episodes
    ]
    assert [e.score.reward for e in episodes] == [result["score"] for result in direct]
    accuracy = statistics.mean(result["acc"] for result in direct)
    assert (
        0 < accuracy == metrics["reward/accuracy"] == metrics["reward/term/compute_score/acc"] < 1
    )
    assert "eval/term/compute_score/acc" in metrics
    assert metrics["grad_norm"] > 0


SOME = """
def some(completions, completion_ids, prompts, level, trainer_state, log_metric, **kwargs):
    assert prompts == [f"Q{n}?" for n in level] and trainer_state.max_steps == 1
    log_metric("calls", 1)
    return [None if "<think>" in c else len(ids) for c, ids in zip(completions, completion_ids)]
"""


def test_a_reply_that_no_reward_applies_to_leaves_its_group(graders, step):
    rows = [{"prompt": f"Q{n}?", "level": n} for n in range(4)]
    episodes, metrics = step(rows, f"reward.function={graders(SOME)}some", "algo.advantage=grpo")
    scored = [e for e in episodes if "<think>" not in e.text]
    assert 8 < len(scored) < 56
    for episode, advantage in zip(episodes, step.advantages, strict=True):
        lengths = [len(e.reply.ids) for e in scored if e.index == episode.index]
        expected = (len(episode.reply.ids) - statistics.mean(lengths)) / statistics.stdev(lengths)
        assert advantage == pytest.approx(expected * (episode in scored), abs=1e-3)
    assert metrics["reward/mean"] == pytest.approx(
        statistics.mean(len(e.reply.ids) for e in scored)
    )
    assert metrics["reward/term/some/calls"] == 1


SHAPES = """
import asyncio, functools, json, numpy, torch
def text(completions, answer, **kwargs): return [float(a in c) for c, a in zip(completions, answer)]
def turns(completions, **kwargs): return [float("2" in c[0]["content"]) for c in completions]
def hidden(completions, **kwargs): return turns(completions)
def careful(completions, **kwargs):
    try: return turns(completions)
    except Exception: return [0.0] * len(completions)
def guarded(completions, **_):
    return [isinstance(c, list) and "2" in c[0].get("content") for c in completions]
def joined(prompts, completions):
    return ["2" in (p + c)[-1]["content"] for p, c in zip(prompts, completions)]
def copied(completions, **_): return turns(json.loads(json.dumps(completions)))
def positional(prompts, completions): return numpy.array(["2" in c for c in completions])
def tensor(**kwargs): return torch.tensor([float("2" in c) for c in kwargs["completions"]])
async def waiting(completions, **kwargs):
    await asyncio.sleep(0)
    return ["2" in c for c in completions]
def scaled(completions, by, **kwargs): return [by * ("2" in c) for c in completions]
bound = functools.partial(scaled, by=1)
class Judge:
    def __call__(self, completions, **kwargs): return ["2" in c for c in completions]
instance = Judge()
def verl(solution_str, ground_truth, **kwargs): return float(ground_truth in solution_str)
async def verl_async(data_source, solution_str, ground_truth, extra_info):
    return {"score": ground_truth in solution_str}
def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [t in s for s, t in zip(solution_strs, ground_truths)]
def verl_inner(predict_str, ground_truth):
    return {"score": ground_truth in predict_str, "cases": numpy.ones(2)}
def easy_r1(reward_input, weight=0.1):
    right = reward_input["ground_truth"] in reward_input["response"]
    return {"overall": float(right), "accuracy": right, "length": reward_input["response_length"]}
def easy_r1_batch(reward_inputs): return list(map(easy_r1, reward_inputs))
def ours(reply, row): return row["answer"] in reply
"""


TRLS = [
    "text",
    "turns",
    "hidden",
    "careful",
    "guarded",
    "joined",
    "copied",
    "positional",
    "tensor",
    "waiting",
    "bound",
    "instance",
]


VERLS = ["verl", "verl_async", "verl_batch", "verl_inner", "easy_r1", "easy_r1_batch"]


@pytest.mark.parametrize("name", [*TRLS, *VERLS, "ours"])
def test_each_shape_of_function(name, graders):
    scores = graded(["1", "2", "3"], function=graders(SHAPES) + name)
    assert [(score.reward, score.correct) for score in scores] == [(0, 0), (1, 1), (0, 0)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[1.0]", r"returned \[1.0\], not 2 rewards"),
        ("1.0", "not 2 rewards"),
        ("['a', 'b']", "returned 'a', not a finite number"),
        ("[{'acc': 1}] * 2", "a dict with a score"),
        ("[1e999] * 2", "returned inf"),
        ("[__import__('numpy').ones(2)] * 2", "returned array"),
        ("kwargs['solution']", "raised KeyError: 'solution' at line 1"),
    ],
)
def test_a_bad_result_is_named(body, message, graders):
    with pytest.raises(UserError, match=message):
        graded("ab", function=graders(f"def f(completions, **kwargs): return {body}") + "f")


def test_a_function_gets_the_columns_as_the_file_has_them(graders, tmp_path):
    source = "def f(completions, answer, **_): return [a == 'So. #### 2' for a in answer]"
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "Q?", "answer": "So. #### 2"}])
    config = cli.load_config(["custom", f"reward.terms=[task,{graders(source)}f]"])
    ((_, row),) = problems.usable_rows(str(path), "train", config, print)
    assert grade_all([(r"\boxed{2}", row)], config.reward)[0].terms == {"task": 1, "f": 1}


@pytest.mark.parametrize("task", ["sort", "countdown", "math"])
def test_a_users_own_columns_reach_their_grader(task, graders, tmp_path):
    record = {"question": "Q?", "task": task, "response_length": "short"}
    record |= {"context": "C."} if task != "math" else {}  # whose question has it, for grade_math
    source = f"""
def ours(reply, row): return {record}.items() <= row.items()
def trl(completions, **columns): return [all(columns[k] == [v] for k, v in {record}.items())]
"""
    path, file = write_jsonl(tmp_path / "a.jsonl", [record]), graders(source)
    config = cli.load_config(["custom", f"reward.terms=[{file}ours,{file}trl]"])
    ((_, row),) = problems.usable_rows(str(path), "train", config, print)
    assert grade_all([("a", row)], config.reward)[0].reward == 2


def test_an_exception_stops_the_run_and_no_other_form_is_tried(graders):
    source = """
CALLS = []
def marked(completions, answer, **kwargs):
    CALLS.append(completions)
    return ["####" in c and c.split("####")[1].split()[0] == a for c, a in zip(completions, answer)]
"""
    spec = graders(source) + "marked"
    with pytest.raises(UserError, match="raised IndexError"):
        graded(["#### 2", "#### 5", "so ####"], function=spec)
    calls = functions.load_function(spec).__globals__["CALLS"]
    assert [type(call[0]) for call in calls[4:]] == [str]  # after the trial's four


@pytest.mark.parametrize(
    ("body", "reward"),
    [
        ("len(c[0]['content']) if kind == 'rare' else None", 3),
        ("len(str({'message': {'content': f'{c}'}}['message']['content'])) * (kind == 'rare')", 3),
    ],
)
def test_the_form_of_a_function_that_pays_nothing_in_its_trial(body, reward, graders):
    source = f"def f(completions, kind): return [{body} for c, kind in zip(completions, kind)]"
    usual, rare = ([("abc", {"question": "Q", "kind": kind})] for kind in ("usual", "rare"))
    config = RewardConfig(function=graders(source) + "f")
    loaded = functions.load_graders(Config(reward=config), None, Trial(usual, context_for(usual)))
    assert loaded.grade(rare, context_for(rare))[0].reward == reward


EARLY = """
import re
def parted(solution_str, ground_truth):
    return float(f"{{{ground_truth}}}" in solution_str.partition("Assistant:")[2])
def checked(solution_str, ground_truth):
    if "<|im_start|>assistant" in solution_str: return 1
    return float("Assistant:" in solution_str and f"{{{ground_truth}}}" in solution_str)
def other(solution_str, ground_truth): return float("<|im_start|>assistant" in solution_str)
def searched(solution_str, ground_truth):
    return float(bool(re.search("(?s)Assistant:.*[{]" + str(ground_truth) + "}", solution_str)))
def shy(solution_str, ground_truth):
    return float("Assistant:" not in solution_str and f"{{{ground_truth}}}" in solution_str)
def gated(solution_str, ground_truth): return "<why>" in solution_str
def late(solution_str, ground_truth): return float(f"{{{ground_truth}}}" in solution_str)
"""


@pytest.mark.parametrize("name", ["parted", "checked", "searched", "late", "shy"])
def test_a_scorer_of_early_verl_gets_the_prompt_that_it_looks_for(name, graders, step, capsys):
    rows = [
        {"question": f"Is it {{1}} or {n}?" * (name == "late") or "Q?", "answer": 1}
        for n in range(4)
    ]
    episodes, metrics = step(rows, f"reward.function={graders(EARLY)}{name}")
    assert [e.score.reward for e in episodes] == ["{1}" in e.text for e in episodes]
    assert 0 < metrics["reward/accuracy"] < 1
    assert ("gets the prompt before each reply" in capsys.readouterr().out) != (
        name in ("late", "shy")
    )


@pytest.mark.parametrize("name", ["other", "gated"])
def test_one_that_pays_no_reply_alone_is_named_and_not_given_the_prompt(
    name, graders, step, capsys
):
    rows = [{"question": "Use <why> tags.", "answer": 1}]
    episodes, _ = step(rows, f"reward.function={graders(EARLY)}{name}")
    assert {episode.score.reward for episode in episodes} == {0}
    assert "set reward.completions=with_prompt" in capsys.readouterr().out


@pytest.mark.parametrize(
    "names", ["a, b, c", "queries, prompts, labels", "question, response, ground_truth"]
)
def test_a_function_of_no_known_form_is_refused_at_once(names, graders):
    with pytest.raises(UserError, match=f"takes {names}, and so is neither"):
        graded(["1"], function=graders(f"def f({names}): return 1") + "f")


BY_KIND = """
def paid(completions, kind, own):
    return [float("{1}" in c) if k == own else None for c, k in zip(completions, kind)]
def first(completions, kind, **_): return paid(completions, kind, 0)
def second(completions, kind, **_): return paid(completions, kind, 1)
"""


def test_the_first_term_that_applies_decides(graders, step):
    file, rows = graders(BY_KIND), [{"prompt": f"Q{n}?", "kind": n % 2} for n in range(4)]
    episodes, _ = step(
        rows, f"reward.terms=[{file}first,{file}second]", "algo.dynamic_sampling=true"
    )
    assert {e.row["kind"] for e in episodes} == {0, 1}
    assert all(e.score.correct == ("{1}" in e.text) for e in episodes)


def test_a_run_says_when_no_reward_applies(graders, job, capsys):
    spec = graders("def f(completions, **_): return [None] * len(completions)") + "f"
    args = f"reward.function={spec}", "algo.entropy_coef=0", "steps=25", "eval.every=0"
    assert metrics_of(run_training(*job, *args))[-1]["reward/unscored"] == 1
    shown = capsys.readouterr().out
    assert "no reward applies to any reply" in shown and "collapsed" not in shown


def test_the_form_of_completions_can_be_set(graders):
    spec = graders("def f(completions): return [len(c) for c in completions]") + "f"
    forms = ("auto", "text", "messages")
    assert [graded(["abc"], function=spec, completions=f)[0].reward for f in forms] == [3, 3, 1]


def test_verls_ground_truth_from_another_layout(graders):
    spec = (
        graders("def f(solution_str, ground_truth, **_): return solution_str == ground_truth") + "f"
    )
    assert graded(["4"], {"answer": "2 + 2\n#### 4", "ground_truth": None}, function=spec)[
        0
    ].correct
    with pytest.raises(UserError, match="no ground truth"):
        graded(["4"], {"label": "4"}, function=spec)


def test_terms_from_one_file_share_it(graders):
    file = graders(
        "SEEN = []\ndef a(r, _): return SEEN.append(r) or 0\ndef b(r, _): return r in SEEN"
    )
    assert graded(["x"], terms=[file + "a", file + "b"])[0].reward == 1


def test_the_first_term_decides_and_none_drops_a_term(graders):
    file = graders(
        "def bonus(completions, **_): return [5 if '!' in c else None for c in completions]"
    )
    replies = [r"\boxed{2}", r"\boxed{3}!", "no"]
    scores = graded(replies, terms=["task", file + "bonus"], weights=[2, 0.5])
    assert [(s.reward, s.correct, s.formatted) for s in scores] == [
        (2, 1, 1),
        (2.5, 0, 1),
        (0, 0, 0),
    ]
    assert [score.terms for score in scores] == [{"task": 1}, {"task": 0, "bonus": 5}, {"task": 0}]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["reward.terms=[task,a.py:f]", "reward.weights=[1]"], "has 1 entries, and reward.terms 2"),
        (["reward.weights=[1]"], "has 1 entries, and reward.terms 0"),
        (["reward.terms=[task]", "reward.function=a.py:f"], "not both"),
        (["reward.terms=[tasks]"], "must have the form file.py:name, not 'tasks'"),
        (["reward.terms=[task,task]"], "repeats"),
    ],
)
def test_terms_that_make_no_sense(args, message):
    with pytest.raises(UserError, match=message):
        cli.load_config(args)


SLOW = """
import os, time
from pathlib import Path
CALLS = []
def slow(reply, row):
    time.sleep(0.01)
    Path(row["folder"], str(os.getpid())).touch()
    return 1 / int(reply)
def counting(reply, row):
    CALLS.append(slow(reply, row))
    return len(CALLS)
BEST = 0
def record(reply, row):
    global BEST
    time.sleep(0.01)
    before, BEST = BEST, max(BEST, int(reply))
    return BEST > before
"""


def test_reward_workers_says_where_a_function_runs(graders, tmp_path):
    spec, numbers = graders(SLOW) + "slow", range(1, 21)
    for workers, count in (None, 1), (1, 1), (2, 2):
        (folder := tmp_path / f"processes-{workers}").mkdir()
        row = {"task": "custom", "folder": str(folder)}
        scores = graded(map(str, numbers), row, function=spec, workers=workers)
        assert [score.reward for score in scores] == [1 / n for n in numbers]
        assert len(os.listdir(folder)) == count
        assert (str(os.getpid()) in os.listdir(folder)) == (count == 1)
        with pytest.raises(UserError, match=r"ZeroDivisionError.* at line 8 .* the reply '0'"):
            graded("123450", row, function=spec, workers=workers)


@pytest.mark.parametrize(
    ("name", "replies", "rewards"),
    [("counting", "11111", [1, 2, 3, 4, 5]), ("record", "90001122", [1, 0, 0, 0, 0, 0, 0, 0])],
)
def test_by_default_a_grader_is_called_once_for_each_reply_and_keeps_its_state(
    name, replies, rewards, graders, tmp_path
):
    scores = graded(replies, {"folder": str(tmp_path)}, function=graders(SLOW) + name)
    assert [score.reward for score in scores] == rewards


def test_a_worker_never_grades_with_code_that_was_edited_during_the_run(graders, tmp_path):
    (tmp_path / "beside.py").write_text("def pay(reply): return 1", "utf-8")
    spec = graders("import beside\ndef f(reply, row): return beside.pay(reply)") + "f"
    functions.load_function(spec)
    (tmp_path / "beside.py").write_text("def pay(reply): return int(reply)", "utf-8")
    assert [score.reward for score in graded("1234", function=spec)] == [1] * 4
    with pytest.raises(UserError, match="its code was edited after the run began"):
        graded("1234", function=spec, workers=2)


def test_a_sibling_that_the_trainer_had_imported_already_is_no_edit(graders, tmp_path):
    (tmp_path / "beside.py").write_text("def pay(reply): return int(reply)", "utf-8")
    (tmp_path / "first.py").write_text("import beside\ndef f(completions): return [0, 0]", "utf-8")
    second = graders("import beside\ndef g(reply, row): return beside.pay(reply)") + "g"
    scores = graded("12", terms=[f"{tmp_path / 'first.py'}:f", second], workers=2)
    assert [score.reward for score in scores] == [1, 2]


def test_results_keep_their_order():
    def work(number):
        time.sleep(number % 3 / 1000)
        return number

    assert worker.side_by_side(work, range(30), threads=4) == list(range(30))
