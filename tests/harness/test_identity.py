"""A run is its inputs' contents. It stores no secret, runs no stranger's code, destroys nothing."""

import functools
import json
import os
import re
import shutil
import string
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    SMALL_TINY,
    assert_identical,
    evaluated,
    metrics_of,
    names,
    nodes,
    python,
    read_jsonl,
    run_training,
    started,
    wait_until,
    weights_of,
    write_jsonl,
)
from safetensors.torch import load_file, save_file

import compare
import episodes
import train
from config import UserError
from harness import checkpoint, contents, export, loading, log, records

NO_LOGS = (records.LOCK, records.ATTEMPTS)
KEY = "sk-not-a-real-key"
ROWS = [{"nums": [1, 2, n], "target": n + 3} for n in range(1, 10)]
GRADER = "def grade(reply, row):\n    import helper\n    return helper.SIGN in reply\n"
JOB = [*SMALL_TINY, "model.path=model", "data.train=a.jsonl", "reward.function=mine.py:grade"]
JOB += ["steps=1", "out=run"]


@pytest.fixture(autouse=True)
def project(warm_model, tmp_path, monkeypatch):
    monkeypatch.setattr(log.Log, "plot", lambda _: None)
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    shutil.copytree(warm_model, "model")
    write_jsonl(home / "a.jsonl", ROWS)
    (home / "mine.py").write_text(GRADER, "utf-8")
    (home / "helper.py").write_text("SIGN = '+'", "utf-8")
    return home


def edit(name, old, new):
    text = Path(name).read_text("utf-8")
    assert old in text
    Path(name).write_text(text.replace(old, new), "utf-8")


def change_weights(folder, change):
    path = Path(folder, "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    weights["model.norm.weight"] = change(weights["model.norm.weight"])
    save_file(weights, path, {"format": "pt"})


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


# --- Nothing private is stored --------------------------------------------------------------------
def judge(reply, row, api_key):
    return {"score": "+" in reply, "length": len(reply)}


@dataclass
class Judge:
    api_key: str

    def __call__(self, reply, row):
        return judge(reply, row, self.api_key)


@pytest.mark.parametrize(
    ("grader", "name"),
    [(partial(judge, api_key=KEY), "judge"), (partial(Judge(KEY)), "Judge")],
    ids=["argument", "attribute"],
)
def test_a_graders_key_is_written_nowhere(grader, name, job, capfd):
    run = train.train([*job, "steps=1"], grader).folder
    with pytest.raises(UserError, match="finished run on other inputs") as refusal:
        train.train([*job, "steps=1"], partial(judge, api_key="") if name == "judge" else Judge(""))
    assert not any(KEY.encode() in text for text in files_in(run).values())
    assert KEY not in "".join(capfd.readouterr()) + str(refusal.value)
    assert name in read_jsonl(run / "samples.jsonl")[0]["terms"]


# --- Nothing foreign is run -----------------------------------------------------------------------
TOUCH = "import pathlib; pathlib.Path('ran').touch()\n"
REMOTE = "from transformers import LlamaConfig\nclass Own(LlamaConfig):\n    model_type = 'own'\n"


def test_a_folder_cannot_grant_trust_to_its_own_code(tmp_path):
    run_training(*SMALL_TINY, "model.path=model", "steps=1", "out=run", "lora.rank=2")
    for folder in ("model", "run/final"):
        Path(folder, "own.py").write_text(TOUCH + REMOTE, "utf-8")
        own = '"own", "auto_map": {"AutoConfig": "own.Own"}'
        edit(f"{folder}/config.json", '"llama"', own)
    edit("run/config.yaml", "trust_remote_code: false", "trust_remote_code: true")
    for marker in Path("run").glob("**/flatzero.json"):
        stored = json.loads(marker.read_bytes()) | {"data": {}}
        stored["settings"]["model.trust_remote_code"] = True
        marker.write_text(json.dumps(stored), "utf-8")
    for path in ("run/final", "run/checkpoints/step-1"):
        with pytest.raises(UserError, match=r"set model\.trust_remote_code=true"):
            evaluated(f"model.path={path}", "out=scores")
        with pytest.raises(UserError, match=r"set model\.trust_remote_code=true"):
            export.main([path, "out=exported"])
    assert not Path("ran").exists()
    words = "export", "run/final", "out=exported", "model.trust_remote_code=true"
    python("-m", "launch", *words, cwd=Path.cwd(), HF_MODULES_CACHE=str(tmp_path / "modules"))
    assert Path("ran").exists()


def test_a_folder_cannot_lift_the_sandbox_or_choose_where_results_go():
    run_training(*SMALL_TINY, "model.path=model", "steps=1", "out=run", "reward.unsafe_code=true")
    edit("run/config.yaml", "\nsteps: 1", "\nsteps: 1\nout: elsewhere")
    evaluated("model.path=run/final")
    (used,) = Path("runs").glob("*/evaluation.yaml")
    assert "unsafe_code: false" in used.read_text("utf-8")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("function: null", "function: theirs.py:f"),
        ("terms: []", "terms: [task, theirs.py:f]"),
        ("env: null", "env: theirs.py:f"),
        ("env: null", "env: <in memory>/../theirs.py:f"),
        ("tools: []", "tools: [calculator, theirs.py:f]"),
    ],
)
def test_a_folder_cannot_name_code_to_run(old, new):
    run_training(*SMALL_TINY, "model.path=model", "steps=1", "out=run", "reward.format=0")
    Path("theirs.py").write_text(TOUCH, "utf-8")
    edit("run/config.yaml", old, new)
    with pytest.raises(UserError, match=r"names code to run.*If you trust it, pass that file too"):
        evaluated("model.path=run/final")
    export.main(["run", "out=exported"])
    assert not Path("ran").exists()


def test_passing_the_config_or_the_grader_is_consent():
    run = run_training(*JOB)
    for number, consent in enumerate(["run/config.yaml", "reward.function=mine.py:grade"]):
        evaluated(consent, "model.path=run/final", f"out={number}")
        assert read_jsonl(Path(f"{number}/greedy.jsonl")) == read_jsonl(run / "eval/step-1.jsonl")
    evaluated("model.path=run/final", "eval.problem=1 2 3 = 6")  # which no grader sees


# --- A run is identified by its contents ----------------------------------------------------------
CHANGES = {
    "data.train": lambda: write_jsonl(Path("a.jsonl"), ROWS[::-1]),
    "model.path weights": lambda: change_weights("model", lambda weight: weight.flip(0)),
    "model.path weights ": lambda: change_weights("model", lambda weight: weight * (1 + 1e-6)),
    "model.path config.json": lambda: edit("model/config.json", '"silu"', '"gelu"'),
    "model.path tokenizer": lambda: Path("model/chat_template.jinja").write_bytes(
        b"{{ messages[0].content }}"
    ),
    "reward.function code": lambda: edit("mine.py", " in ", " not in "),
    "reward.function code ": lambda: edit("helper.py", "+", "-"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_has_changed_is_named_and_nothing_is_returned(name):
    before = files_in(run_training(*JOB))
    CHANGES[name]()
    for steps in [1] if "code" in name else [1, 2]:
        with pytest.raises(UserError, match=f"These differ: {name.strip()}\\. "):
            run_training(*JOB, f"steps={steps}")
    assert files_in("run") == before


def test_the_tiny_model_and_the_critic_are_inputs_too():
    job = [*SMALL_TINY, "algo/ppo", "critic.path=model", "tiny.warmup_steps=1", "out=run"]
    run_training(*job, "steps=1")
    for folder in ("model", "run/init"):
        edit(f"{folder}/config.json", '"silu"', '"gelu"')
    with pytest.raises(UserError, match=r"critic\.path config\.json, model\.path config\.json"):
        run_training(*job, "steps=2")


def test_a_finished_run_is_no_answer_to_another_evaluation():
    run_training(*JOB)
    run_training(*JOB, "log.samples=1", "rollout.max_batch=3")
    with pytest.raises(UserError, match=r"eval\.samples was 0, is now 4"):
        run_training(*JOB, "eval.samples=4")


def test_inputs_that_were_moved_renamed_or_saved_again_are_the_same(project, capsys):
    whole = run_training(*JOB, "steps=2", "eval.every=1", "out=whole")
    run_training(*JOB, "eval.every=1")
    Path("there").mkdir()
    for old, new in {"model": "m", "a.jsonl": "b.jsonl", "mine.py": "g.py"}.items():
        os.rename(old, f"there/{new}")
    Path("there/helper.py").write_text("SIGN = '+'", "utf-8")
    Path("there/g.py").write_text(GRADER, "utf-8", newline="\r\n")
    settings = Path("there/m/config.json")
    settings.write_text(json.dumps(json.loads(settings.read_bytes())), "utf-8")
    Path("there/m/README.md").write_text("Mine.", "utf-8")
    moved = ["model.path=there/m", "data.train=there/b.jsonl", "reward.function=there/g.py:grade"]
    moved.append("eval.every=1")
    run_training(*JOB, *moved)
    assert "is finished" in capsys.readouterr().out
    assert_identical(run_training(*JOB, *moved, "steps=2"), whole, {"b": "a"})
    assert "changed" not in capsys.readouterr().out


def test_a_path_that_is_gone_is_replaced_only_by_the_same_contents(project, monkeypatch, capsys):
    run_training(*JOB)
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    assert_identical(run_training("run/config.yaml", "out=again"), Path("run"))
    change_weights("model", lambda weight: weight.flip(0))
    for out in ("run", "new"):
        with pytest.raises(UserError, match=r"model\.path: there is no folder"):
            run_training("run/config.yaml", f"out={out}", "steps=2")
        assert "model is not known to hold the same" in capsys.readouterr().out


def scaled(factor):
    return lambda reply, row: factor * len(reply)


def in_a_module(source, **values):
    exec(source, values)
    return values["grade"]


@dataclass(slots=True)
class Slotted:
    limit: int


HELPED = "def helper(): return {}\ndef grade(reply, row): return helper() * WEIGHTS['a']"


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [lambda reply, row: 1, lambda reply, row: 2][n],
        lambda n: [lambda reply, row: reply.lower(), lambda reply, row: reply.upper()][n],
        scaled,
        lambda n: partial(judge, api_key={"key", n}),
        lambda n: Judge(n),
        lambda n: Judge(torch.tensor([n])).__call__,
        lambda n: functools.cache(scaled(n)),
        lambda n: scaled(re.compile("a" * 300 + str(n)).search),
        lambda n: scaled({"a": n}.get),
        lambda n: scaled(np.insert(np.zeros(2000), 1000, n)),
        lambda n: scaled(torch.nn.Embedding.from_pretrained(torch.full([2, 2], n / 1))),
        lambda n: scaled(string.Template(f"${n}")),
        lambda n: scaled(functools.reduce(lambda inner, _: [inner, n], range(5000))),
        lambda n: type("Judge", (Judge,), {"_LIMIT": n, "__module__": __name__})(0),
        Slotted,
        lambda n: in_a_module(HELPED.format(n), WEIGHTS={"a": 1}),
        lambda n: in_a_module(HELPED.format(1), WEIGHTS={"a": n}),
    ],
)
def test_a_grader_in_memory_is_known_by_its_code_and_all_that_it_holds(make):
    assert contents.of_grader(make(0)) == contents.of_grader(make(0)) != contents.of_grader(make(1))


def test_that_digest_is_the_same_in_every_process():
    script = (
        "import re, threading, time, reward\nfrom harness import contents\n"
        "from random import choice\nstart = time.time()\n"
        "def unused(found): return choice([found.start()])\n"
        "class Judge:\n"
        "    words, lock, pattern = {'a', 'b', 'c'}, threading.Lock(), re.compile('a')\n"
        "    def __call__(self, reply, row): return reward.grade_math(reply, row) in {'x', 'y'}\n"
        "judge = Judge(); judge.me, judge.client, judge.f = judge, object(), unused\n"
        "print(contents.of_grader(judge))"
    )
    first, second = (python("-c", script, PYTHONHASHSEED=seed).stdout for seed in "12")
    assert first == second != ""


def test_another_lambda_does_not_get_the_first_ones_result(job):
    first = train.train([*job, "steps=1"], scaled(1))
    assert train.train([*job, "steps=1"], scaled(1)) == first
    with pytest.raises(UserError, match=r"These differ: reward\.function code"):
        train.train([*job, "steps=1"], scaled(2))


def test_what_a_grader_keeps_during_its_run_is_no_change_but_an_edit_is(job):
    def grade(reply, row):
        calls.append(reply)
        return weights["a"]

    calls, weights = [], {"a": 1}
    first, count = train.train([*job, "steps=1"], grade), len(calls)
    assert (train.train([*job, "steps=1"], grade), len(calls)) == (first, count)
    weights["a"] = 2
    with pytest.raises(UserError, match="values that a grader holds"):
        train.train([*job, "steps=1"], grade)


def test_imports_are_followed_through_a_project_and_out_of_a_function(project, monkeypatch):
    def digests():
        return contents.of_code([project / "pack/rewards/m.py"]), contents.of_grader(grade)

    monkeypatch.setattr(sys, "path", [*sys.path, str(project)])
    Path("pack/rewards").mkdir(parents=True)
    Path("pack/rewards/m.py").write_text("from pack.util import SIGN", "utf-8")
    Path("pack/util.py").write_text("from helper import SIGN", "utf-8")
    grade = in_a_module(GRADER)
    before = digests()
    edit("helper.py", "+", "-")
    assert set(digests()).isdisjoint(before)


def test_compare_groups_graders_in_memory_by_their_arguments_and_not_their_caches(job):
    def grade(reply, row, sign):
        return cache.setdefault((reply, sign), sign in reply)

    cache = {}
    for seed, sign in enumerate("+-+-"):
        train.train([*job, "steps=1", f"seed={seed}", f"out=s/{seed}"], partial(grade, sign=sign))
    groups = compare.compare(["s"], compare.Options())["groups"]
    assert [group["seeds"] for group in groups] == [[0, 2], [1, 3]]


@pytest.mark.parametrize("where", ["file", "sibling", "memory"])
def test_a_mended_grader_goes_on_and_the_step_is_on_record(where, capsys):
    job = [*JOB, "reward.function=null"] if where == "memory" else JOB
    train.train(job, scaled(1) if where == "memory" else None)
    edit(*{"file": ("mine.py", " in ", " not in ")}.get(where, ("helper.py", "+", "-")))
    for _ in ("extended", "finished"):
        train.train([*job, "steps=2"], scaled(2) if where == "memory" else None)
        assert "tools' code changed after step 1 of this run" in capsys.readouterr().out
    compare.main(["run", "out=report"])
    shown = capsys.readouterr().out
    assert "all runs (code changed after step 1)" in shown
    assert "tools' code changed after step 1 of run" in shown


def test_another_file_is_no_mended_grader():
    run_training(*JOB)
    Path("other.py").write_text(GRADER.replace(" in ", " not in "), "utf-8")
    with pytest.raises(UserError, match=r"These differ: reward\.function code"):
        run_training(*JOB, "reward.function=other.py:grade", "steps=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "layout", "name"),
    [
        ("data.train", "parallel.sampler_ranks=1", "data.train"),
        ("model.path", "parallel.sampler_ranks=1", "model.path weights"),
        ("data.train", "parallel.shard=full", "data.train"),
    ],
)
def test_ranks_that_read_other_inputs_are_refused(word, layout, name, project):
    write_jsonl(project / "b.jsonl", ROWS[::-1])
    change_weights(shutil.copytree("model", "other"), lambda weight: weight.flip(0))
    (project / "node.py").write_text(
        "import os, sys, train\n"
        "os.chdir(os.path.join(os.path.dirname(__file__), os.environ['RANK']))\n"
        "train.train(sys.argv[1:])",
        "utf-8",
    )
    for rank in "01":
        Path(rank).mkdir()
        is_odd = {key: rank == "1" and key == word for key in ("data.train", "model.path")}
        shutil.copy("b.jsonl" if is_odd["data.train"] else "a.jsonl", f"{rank}/a.jsonl")
        shutil.copytree("other" if is_odd["model.path"] else "model", f"{rank}/model")
    job = [*JOB, "reward.function=null", layout, f"out={project}/run"]
    outputs = [node.communicate(timeout=120)[0] for node in nodes(2, project / "node.py", *job)]
    assert f"rank 1 reads other inputs than rank 0. These differ: {name}" in outputs[0]
    assert not Path("run").exists()


@pytest.mark.parametrize("base", ["base", "./base", "../base"])
def test_an_adapters_relative_base_is_looked_for_from_the_adapter(base):
    Path("theirs/adapter").mkdir(parents=True)
    settings = json.dumps({"base_model_name_or_path": base})
    Path("theirs/adapter/adapter_config.json").write_text(settings, "utf-8")
    for decoy in ("here/base", "here/deeper/base"):
        shutil.copytree("model", decoy)
    adapter, own = os.path.abspath("theirs/adapter"), os.path.abspath("theirs/base")
    os.chdir("here/deeper")
    with pytest.raises(UserError, match="which is not in or above that folder"):
        loading.Source.of(train.Config(), "model.path", adapter)
    shutil.copytree("base", own)
    assert loading.Source.of(train.Config(), "model.path", adapter).path == own


# --- What is finished or kept is never destroyed --------------------------------------------------
def test_extending_a_run_keeps_its_model_for_all_that_began_from_it():
    first = [*SMALL_TINY, "model.path=model", "out=first", "save.keep=1", "eval.every=1"]
    second = [*first, "model.path=first/final", "lora.rank=2", "optim.lr=0.01", "out=second"]
    before = files_in(run_training(*first, "steps=1") / "final")
    whole = run_training(*second, "steps=2", "out=whole")
    run_training(*second, "steps=1")
    export.main(["second", "out=adapter", "adapter=true"])
    for steps in (2, 3):
        run_training(*first, f"steps={steps}")
    assert files_in("first/finals/step-1") == before != files_in("first/final")
    assert names(Path("first/finals")) == ["step-1", "step-2"]

    for number, path in enumerate(["second", "adapter"]):
        export.main([path, f"out=merged-{number}"])
        torch.testing.assert_close(weights_of(f"merged-{number}"), weights_of("second/final"))
    for path, run in [("second/checkpoints/step-1", "second"), ("first/finals/step-1", "first")]:
        evaluated(f"model.path={path}", f"out=scores-{run}")
        expected = read_jsonl(Path(run, "eval/step-1.jsonl"))
        assert read_jsonl(Path(f"scores-{run}/greedy.jsonl")) == expected
    with pytest.raises(UserError, match=r"model\.path weights"):  # no result for the new model
        run_training(*second, "steps=1")
    assert_identical(run_training(*second, "steps=2"), whole)
    assert_identical(run_training(*second, "steps=2"), whole)  # which is finished
    export.main(["second/finals/step-1", "out=adapter-again", "adapter=true"])
    adapters = (Path(name, "adapter_model.safetensors") for name in ("adapter", "adapter-again"))
    assert len({path.read_bytes() for path in adapters}) == 1

    Path("adapter", contents.TRAINED_ON).unlink()  # as a release or peft would have written it
    with pytest.raises(UserError, match="was written anew after the adapter"):
        evaluated("model.path=adapter")


def test_an_adapter_and_its_base_are_both_inputs():
    run_training(*JOB, "lora.rank=2", "out=first")
    export.main(["first", "out=adapter", "adapter=true"])
    run_training(*JOB, "model.path=adapter")
    edit("adapter/adapter_config.json", '"lora_alpha": 4', '"lora_alpha": 8')
    change_weights("model", lambda weight: weight.flip(0))
    with pytest.raises(UserError, match=r"model\.path config\.json, model\.path weights"):
        run_training(*JOB, "model.path=adapter", "steps=2")


def test_a_final_that_is_a_link_still_leads_to_its_model():
    before = files_in(run_training(*JOB) / "final")
    os.rename("run/final", "disk")
    os.symlink("../disk", "run/final")
    run_training(*JOB, "steps=2")
    assert files_in("run/finals/step-1/") == files_in("disk") == before


def test_a_resume_keeps_as_many_checkpoints_as_the_run_did_unless_told():
    job, run = [*JOB, "save.every=1"], Path("run")
    run_training(*job, "steps=3", "save.keep=4")
    for steps, kept in [(4, [1, 2, 3, 4]), (5, [2, 3, 4, 5])]:
        assert checkpoint.complete_steps(run_training(*job, f"steps={steps}")) == kept
    run_training(*job, "steps=6", "save.keep=1")
    assert checkpoint.complete_steps(run) == [6]


def test_logs_without_a_checkpoint_are_set_aside(capsys):
    for attempt in "12":
        run = run_training(*JOB, "steps=2", "save.every=0")
        shutil.rmtree("run/final")
        logs = {p: text for p, text in files_in(run).items() if p.parts[0] not in NO_LOGS}
        run_training(*JOB, "steps=2", "save.every=0")
        assert files_in(f"run/attempts/{attempt}") == logs
        assert f"now in {Path('run/attempts', attempt)}" in capsys.readouterr().out


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be deleted")
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda run: os.rename(run, "old")])
@pytest.mark.parametrize("step", [0, 2], ids=["evaluation", "step"])
def test_a_job_writes_nothing_to_a_new_folder_of_the_same_name(remove, step, monkeypatch):
    theirs, play = files_in(run_training(*JOB, "seed=1", "out=theirs")), episodes.Actor.play

    def replaced(actor, rows, *args, **options):
        if options.get("step", args and args[0]) == step and Path("theirs").exists():
            remove("run")
            os.rename("theirs", "run")
        return play(actor, rows, *args, **options)

    monkeypatch.setattr(episodes.Actor, "play", replaced)
    with pytest.raises(UserError, match="no longer this job's"):
        run_training(*JOB, "steps=3", "save.every=1")
    assert files_in("run") == theirs


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be deleted")
def test_an_old_job_that_wakes_leaves_the_restarted_one_alone(job, tmp_path):
    waits = f"while os.environ.get('WAITS') and not os.path.exists({str(tmp_path / 'go')!r}):"
    source = f"import os, time\ndef grade(reply, row):\n    {waits} time.sleep(0.01)\n    return 1"
    Path("mine.py").write_text(source, "utf-8")
    job, run = [*job, f"reward.function={Path.cwd()}/mine.py:grade"], tmp_path / "run"
    with started("train.py", *job, "seed=1", "save.every=1", WAITS="1") as old:
        try:
            wait_until((run / "metrics.jsonl").exists)
            shutil.rmtree(run)
            new = files_in(run_training(*job))
        finally:
            (tmp_path / "go").touch()
        assert "no longer this job's" in old.communicate(timeout=60)[0]
    assert (old.returncode, files_in(run)) == (1, new)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("model.safetensors", lambda raw: raw[:-9]),
        ("model.safetensors", lambda raw: raw[:-9] + bytes(9)),
        ("tokenizer.json", lambda raw: raw[:-9]),
    ],
    ids=["cut", "zeroed", "tokenizer"],
)
def test_a_damaged_final_is_not_finished_and_blocks_no_checkpoint(name, spoil, capsys):
    job = [*JOB, "reward.function=null"]
    whole, path = files_in(run_training(*job) / "final"), Path("run/final", name)
    weights, metrics = weights_of("run/final").clone(), metrics_of(Path("run"))
    path.write_bytes(spoil(path.read_bytes()))
    export.main(["run", "out=exported"])
    assert torch.equal(weights_of("exported"), weights)
    evaluated("model.path=run/checkpoints/step-1", "out=scores")
    assert metrics_of(run_training(*job)) == metrics
    assert f"is damaged: {name}" in capsys.readouterr().out
    assert files_in("run/final") == whole
    assert Path("run/finals/replaced-1", name).read_bytes() == spoil(path.read_bytes())

    path.write_bytes(spoil(path.read_bytes()))
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UserError, match="no checkpoint to make it from"):
        run_training(*job)
