import itertools
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, command, metrics_of, python, run_training, write_jsonl
from matplotlib.image import imread

import compare
from benchmarks.verdicts import WORLDS, false_verdicts, simulated
from config import UserError
from harness import checkpoint, records
from support import cli


def test_students_quantiles():
    found = [compare.t_quantile(freedom, 0.05) for freedom in (1, 2, 4, 29, 10_000)]
    assert found == pytest.approx([12.7062, 4.3027, 2.7764, 2.0452, 1.9602], abs=1e-4)
    assert compare.t_quantile(4, 0.001) == pytest.approx(8.6103, abs=1e-3)


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("problems", [30, 500])
@pytest.mark.parametrize("seeds", [3, 5])
def test_with_no_true_difference_the_interval_holds_zero(seeds, problems, world):
    rng = np.random.default_rng(0)
    pairs = [list(simulated(rng, seeds, problems, world)) for _ in range(2000)]
    paired = np.mean([abs((b - a).mean()) <= compare.paired_margin(b - a, 0.05) for a, b in pairs])
    assert 0.94 <= paired < 1
    assert (
        np.mean([abs((b - a).mean()) <= compare.unpaired_margin(a, b, 0.05) for a, b in pairs])
        >= 0.94
    )


@pytest.mark.parametrize(("groups", "repeats"), [(2, 32), (5, 1), (14, 4)])
def test_a_whole_table_of_equal_groups_seldom_has_a_verdict(groups, repeats):
    assert false_verdicts(groups, 3, 30, repeats, "problems", studies=300) <= 0.05


def test_more_groups_widen_each_interval_and_repeats_do_not_narrow_it(fake):
    def margin(groups, times):
        runs = []
        for lr, n in itertools.product(range(groups), range(3)):
            own = {"solved": range(5 + n + 4 * lr), "posed": [*range(20)] * times}
            runs.append(fake(f"{groups}-{times}-{lr}-{n}", f"seed={n}", f"optim.lr={lr}", **own))
        found = compared(*runs)[0][1]["difference"]
        return found["high"] - found["mean"], found["problems"]

    assert margin(2, 1) == pytest.approx(margin(2, 8))
    assert margin(5, 1)[0] > 1.2 * margin(2, 2)[0]


@pytest.mark.parametrize(
    "key", ["rollout.workers", "rollout.max_batch", "rollout.tensor_parallel_size"]
)
def test_seeds_are_not_split_by_how_they_were_run(key, fake):
    groups, _ = compared(*(fake(str(n), f"seed={n}", f"{key}={n + 1}") for n in range(3)))
    assert [group["seeds"] for group in groups] == [[0, 1, 2]]


def test_a_true_difference_is_found_and_pairing_helps():
    rng = np.random.default_rng(0)
    pairs = [list(simulated(rng, 5, 500, "all", gain=0.7)) for _ in range(200)]
    paired = np.mean([(b - a).mean() > compare.paired_margin(b - a, 0.05) for a, b in pairs])
    assert (
        paired
        > 0.8
        > 0.3
        > np.mean([(b - a).mean() > compare.unpaired_margin(a, b, 0.05) for a, b in pairs])
    )


@pytest.fixture
def fake(tmp_path):
    """A run folder in which the problems `solved` were, of those `posed`."""

    def write(name, *args, solved=range(5), posed=range(20), last=20, **provenance):
        run, config = tmp_path / name, cli.load_config(["steps=20", *args])
        (run / "eval").mkdir(parents=True)
        checkpoint.write_config(config, run / "config.yaml")
        lines = [
            {"step": n, "time/step": 2, "time/tokens_per_second": 50} for n in range(1, last + 1)
        ]
        lines.insert(0, {"step": 0})
        for step in range(0, last + 1, 10):
            replies = [{"row": data_row(n), "correct": step > 0 and n in solved} for n in posed]
            write_jsonl(run / f"eval/step-{step}.jsonl", replies)
            lines[step]["eval/accuracy"] = statistics.fmean(reply["correct"] for reply in replies)
        write_jsonl(run / "metrics.jsonl", lines)
        start = {"step": 0, "source": "abc", "graders": "usual"}
        write_jsonl(run / records.PROVENANCE, [start | provenance])
        return str(run)

    return write


def data_row(number):
    return {"task": "math", "question": f"Problem {number}"}


def compared(*paths, **options):
    result = compare.compare(list(map(str, paths)), compare.Options(**options))
    return result["groups"], "\n".join(result["warnings"])


def test_runs_pair_by_seed_and_problem_in_any_order(fake):
    runs = [fake(f"a{n}", f"seed={n}", solved=range(5 * n)) for n in (1, 2, 3)]
    for n in (3, 1, 2):
        args = f"seed={n}", "optim.lr=0.002", f"log.samples={n}"
        runs.append(fake(f"b{n}", *args, solved=range(5 * n + 4), posed=range(19, -1, -1)))
    (first, second), warnings = compared(*runs)
    assert (first["name"], second["name"], warnings) == ("optim.lr=0.001", "optim.lr=0.002", "")
    assert (first["accuracy"], first["std"], second["accuracies"]) == (0.5, 0.25, [0.45, 0.7, 0.95])
    gains = np.array([[5 * n <= p < 5 * n + 4 for p in range(20)] for n in (1, 2, 3)], dtype=float)
    margin, found = compare.paired_margin(gains, 0.05), second["difference"]
    assert [found[key] for key in ("low", "mean", "high")] == pytest.approx(
        [0.2 - margin, 0.2, 0.2 + margin]
    )
    assert found["low"] > 0  # unpaired, the spread of 0.25 would hide it
    last = {key: values[-1] for key, values in first["curve"].items()}
    assert last == {
        "step": 20,
        "tokens": 2000,
        "seconds": 40,
        "mean": 0.5,
        "accuracy": 0.5,
        "low": 0.25,
        "high": 0.75,
    }


def test_one_seed_gives_no_interval_and_says_why(fake, tmp_path, capsys):
    prompts = ["data.prompt=$\\oops$ | {numbers} {target}", "data.prompt={numbers} {target}"]
    runs = fake("a", prompts[0], solved=[]), fake("b", prompts[1], solved=range(20))
    compare.main([*runs, f"out={tmp_path / 'out'}"])
    shown = capsys.readouterr().out
    assert "+100.0" in shown
    assert "one seed: cannot tell" in shown
    assert "seed's luck" in shown
    assert imread(tmp_path / "out/compare.png").std() > 0


def test_other_seeds_are_not_paired(fake):
    runs = [fake(f"{n}", f"seed={n}", f"optim.lr={1 + n // 2}", solved=range(n)) for n in range(4)]
    (_, second), warnings = compared(*runs)
    assert second["difference"]["mean"] == pytest.approx(0.1)
    assert second["difference"]["low"] < 0
    assert "not paired by seed" in warnings


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"posed": range(2, 30)}, "held-out rows differ"),
        ({"source": "def", "commit": "0123456789", "edited": True}, "def (commit 0123456, edited)"),
        ({"versions": {"torch": "2.11"}}, "differ in torch"),
        ({"graders": "other"}, "reward functions"),
        ({"last": 10}, "is unfinished, so runs are compared at step 10"),
    ],
)
def test_what_else_sets_runs_apart_is_warned_of(change, warning, fake):
    (_, second), warnings = compared(fake("a"), fake("b", "optim.lr=1", **change))
    assert warning in warnings
    assert (second["difference"]["mean"], second["step"]) == (0, change.get("last", 20))


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (["algo/grpo", "algo/dapo", "algo/dapo seed=1"], ["algo/grpo", "algo/dapo"]),
        (["algo.epochs=1", "algo.epochs=2"], ["algo.epochs=1", "algo.epochs=2"]),
        (["model.path=/r/sft-1/final seed=1", "model.path=/r/sft-2/final seed=2"], ["all runs"]),
        (["data.train=[/a,/b-1.csv] seed=1", "data.train=[/a,/b-2.csv] seed=2"], ["all runs"]),
        (
            ["data.train=/d/b-1.csv", "data.train=/d/b-2.csv"],
            ['data.train=["b-1.csv"]', 'data.train=["b-2.csv"]'],
        ),
        (
            ["model.path=q/Q-1.5B seed=1", "model.path=q/Q-0.5B"],
            ["model.path=Q-1.5B", "model.path=Q-0.5B"],
        ),
        (["log.samples=1", "log.samples=2"], ["log.samples=1", "log.samples=2"]),
    ],
)
def test_groups_are_named_by_what_differs(runs, expected, fake):
    groups, _ = compared(*(fake(str(n), "optim.lr=1", *own.split()) for n, own in enumerate(runs)))
    assert [group["name"] for group in groups] == expected


def test_a_file_that_changed_between_runs_is_warned_of(fake, tmp_path):
    for seed in (0, 1):
        args = f"seed={seed}", "data.train=/a.csv", f"optim.micro_batch_tokens={100 + seed}"
        (final := tmp_path / fake(str(seed), *args) / "final").mkdir()
        records.write_marker(final, 20, data={"data.train": f"9 rows, hash {seed}"})
    groups, warnings = compared(tmp_path)
    assert len(groups) == 1
    assert "what it holds changed" in warnings


def test_a_repeat_is_no_further_seed_but_an_edit_is_a_group(fake, tmp_path):
    fake("a"), fake("b"), fake("c", source="def")
    groups, warnings = compared(tmp_path, tmp_path / "a")
    assert [(g["name"], g["seeds"]) for g in groups] == [("code=abc", [0]), ("code=def", [0])]
    assert f"{tmp_path / 'b'} is left out: it repeats" in warnings


def test_damaged_replies_are_not_misread(fake, tmp_path):
    runs = [
        fake(f"{n}", f"seed={n % 2}", f"optim.lr={n // 2}", solved=range(n * n)) for n in range(4)
    ]
    path = tmp_path / "3/eval/step-20.jsonl"
    path.write_bytes(path.read_bytes()[100:])
    (_, second), warnings = compared(*runs)
    assert second["difference"]["mean"] == pytest.approx(0.3)
    assert "missing or damaged" in warnings


@pytest.mark.parametrize(
    ("args", "error"),
    [
        (["step=15"], "not evaluated at 15"),
        (["source=aime"], "has no eval/aime/accuracy"),
        (["replies=sampled"], r"no eval\.samples"),
        (["ignore=[optim.l]"], r"Did you mean optim\.lr"),
        (["nowhere"], "there is no folder nowhere"),
        (["ot=x"], "nor one of out="),
        (["metric=eval/acuracy"], "nearest metrics: eval/accuracy"),
        (["metric=tokens"], "nearest metrics: time/tokens_per_second"),
        (["metric=time/step", "source=a"], "source= is for eval/"),
        (["metric=time/step", "replies=sampled"], "give only one"),
        (["metric=time/step", "after=20"], "below the step, 20"),
        (["metric=time/step", "step=21"], "not logged at 21"),
        (["after=0"], "for training metrics"),
        (["reach=60"], "is a share"),
        (["labels=[a,b]"], r"2 name\(s\) for 1 group\(s\): \(1\) all runs"),
        ([r'labels=["$\beta$"]'], "no line of text"),
    ],
)
def test_bad_input_is_named(args, error, fake):
    with pytest.raises(UserError, match=error):
        compare.main([fake("a"), *args])


def with_metric(run, metric, value):
    """Log `value(step)` at each of the run's steps."""
    path = Path(run) / "metrics.jsonl"
    lines = records.read_lines(path)
    write_jsonl(path, [line | {metric: value(line["step"])} for line in lines])
    return run


def study(fake, metric, value, last=20):
    """Two groups of three seeds, with `value(group, seed, step)`."""
    return [
        with_metric(
            fake(f"{g}{n}", f"seed={n}", f"optim.lr={g}", f"steps={last}", last=last),
            metric,
            lambda step, g=g, n=n: value(g, n, step),
        )
        for g, n in itertools.product(range(2), range(3))
    ]


def test_a_training_metric_is_a_stated_mean_in_its_own_units(fake, tmp_path, capsys):
    runs = study(fake, "reward/mean", lambda g, n, step: -step - g * (30 + n), last=200)
    compare.main([*runs, "metric=reward/mean", f"out={tmp_path}"])
    shown = capsys.readouterr().out
    assert "over seeds alone" in shown
    assert "points" not in shown
    cells = [cell.strip() for cell in shown.splitlines()[6].split("|")[3:-1]]
    assert cells == ["181 to 200", "-221.5", "1", "-31", "-33.48 to -28.52", "lower"]
    (first, _), warnings = compared(*runs, metric="reward/mean", after=0, step=100)
    assert (first["values"], warnings, "accuracy" in first) == ([-50.5] * 3, "", False)
    assert first["curve"]["step"] == list(range(0, 201, 8))
    assert first["curve"]["mean"][1:3] == [-4.5, -12.5]


def test_steps_without_the_metric_are_no_zeros(fake):
    runs = study(fake, "kl", lambda g, n, step: step if step % 3 == n and step < 19 else None)
    (first, _), warnings = compared(*runs, metric="kl", after=12)
    assert first["values"] == [16.5, 14.5, 15.5]
    assert "kl in 2 of the steps 13 to 20" in warnings
    with pytest.raises(UserError, match="kl in 0 of the steps 19 to 20"):
        compared(*runs, metric="kl")


def test_runs_without_evaluations_compare_by_training_metrics(fake):
    run = with_metric(fake("a", "eval.every=0"), "eval/accuracy", lambda step: None)
    with_metric(run, "reward/accuracy", lambda step: step / 100)
    assert compared(run, metric="reward/accuracy")[0][0]["mean"] == pytest.approx(0.195)
    with pytest.raises(UserError, match="nearest metrics: reward/accuracy"):
        compared(run)


def test_only_shares_are_in_percent():
    shares = "reward/tied_groups eval/a/pass@4 source/a/accuracy clip_fraction reply/cut_off"
    shares += " curriculum/solved"
    others = "entropy eval/a/reward reward/term/format eval/term/accuracy sampling/kept_groups"
    assert all(compare.describe(name)["is_share"] for name in shares.split())
    assert not any(compare.describe(name)["is_share"] for name in others.split())


def test_a_run_without_accuracy_is_compared_by_reward_over_problems(fake):
    rewards = np.random.default_rng(0).normal(0, 5, (2, 3, 21)) - [[[0]], [[20]]]
    runs = study(fake, "eval/poems/reward", lambda g, n, step: rewards[g, n].mean())
    for run, own in zip(runs, rewards.reshape(6, -1), strict=True):
        lines = [{"row": data_row(p), "source": "poems", "reward": r} for p, r in enumerate(own)]
        lines.append({"row": data_row(99), "source": "sums", "reward": 1, "correct": True})
        write_jsonl(Path(run) / "eval/step-20.jsonl", lines)
    with_metric(runs[0], "eval/poems/accuracy", lambda step: 0.5)
    result = compare.compare(runs, compare.Options(source="poems"))
    assert (result["metric"], result["warnings"]) == ("eval/poems/reward", [])
    gains, found = rewards[1] - rewards[0], result["groups"][1]["difference"]
    assert found["low"] == pytest.approx(gains.mean() - compare.paired_margin(gains, 0.05))
    assert result == compare.compare(runs, compare.Options(metric="eval/poems/reward"))


def test_tokens_to_reach_a_value(fake):
    curves = [[0.2, 0.7, 0.3], [0.2, 0.4, 0.6], [0.9, 0.1, 0.9], [0.1, 0.2, 0.5]]
    runs = study(fake, "eval/accuracy", lambda g, n, s: None if s % 10 else curves[g + n][s // 10])
    result = compare.compare(runs, compare.Options(reach=0.6))
    assert [group["reach"] for group in result["groups"]] == [
        {"tokens": [800, 2000, 0], "mean": pytest.approx(2800 / 3), "never": []},
        {"tokens": [2000, 0, None], "mean": None, "never": [2]},
    ]
    assert "2.0k, 0.0, seed 2 never" in compare.table(result)
    assert compared(*runs, reach=0.6, step=10)[0][0]["reach"]["never"] == [1]
    assert compared(*runs, reach=0.05)[0][0]["reach"]["mean"] == 0
    falling = with_metric(runs[0], "entropy", lambda step: 20 - step)
    assert compared(falling, metric="entropy", reach=4.5)[0][0]["reach"]["tokens"] == [1550]


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="apt install poppler-utils")
def test_the_pdf_holds_labels_as_text_and_is_the_same_each_time(fake, tmp_path):
    labels = ["_a | $x^$, b", "Награда β", "W" * 90]
    runs = [fake(str(lr), f"optim.lr={lr}") for lr in range(3)]
    args = [*runs, f"labels={json.dumps(labels, ensure_ascii=False)}"]
    compare.main([*args, f"out={tmp_path / 'a'}"])
    assert r"| _a \| $x^$, b " in python("compare.py", *args, f"out={tmp_path / 'b'}").stdout
    groups = records.read_json(tmp_path / "a/compare.json")["groups"]
    assert [group["name"] for group in groups] == labels
    pdf = tmp_path / "a/compare.pdf"
    assert pdf.read_bytes() == (tmp_path / "b/compare.pdf").read_bytes()
    text = "".join(command("pdftotext", pdf, "-").stdout.split())  # of what is on the page
    assert all(label.replace(" ", "") in text for label in labels)
    fonts = command("pdffonts", pdf).stdout.splitlines()[2:]
    assert {" ".join(font.split()[1:5]) for font in fonts} == {"CID TrueType Identity-H yes"}


def test_real_runs_compare_by_source_and_by_sampled_replies(job, tmp_path):
    rows = [[{"nums": [1, k, n], "target": 1 + k + n} for n in range(1, 10)] for k in (1, 2)]
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", own) for name, own in zip("ab", rows, strict=True)
    ]
    args = [*job, f"data.eval=[{files[0]},{files[1]}]", "eval.samples=3", "steps=1"]
    runs = [run_training(*args, f"seed={seed}", f"out={tmp_path}/runs/{seed}") for seed in (0, 1)]
    result = python(
        "compare.py", tmp_path / "runs/*", "source=b", "replies=sampled", f"out={tmp_path}"
    )
    assert (result.returncode, "warning" in result.stdout) == (0, False), result.stderr
    (group,) = json.loads((tmp_path / "compare.json").read_text("utf-8"))["groups"]
    assert group["accuracies"] == [metrics_of(run)[-1]["eval/b/avg@3"] for run in runs]
    (line,) = records.read_lines(runs[0] / records.PROVENANCE)
    assert line["versions"].keys() >= {"python", "torch", "transformers"}


def test_a_real_mixture_compares_by_each_source(job, tmp_path):
    sums = [{"nums": [1, 2, n], "target": 3 + n} for n in range(1, 41)]
    poems = [{"question": f"{n} {n}"} for n in range(40)]
    files = [write_jsonl(tmp_path / f"{k}.jsonl", v) for k, v in [("sums", sums), ("poems", poems)]]
    (tmp_path / "judge.py").write_text("def judge(reply, row): return -len(reply) / 3", "utf-8")
    args = [*job, f"data.train=[{files[0]},{files[1]}]", "data.weights=[1,1]", "steps=1"]
    args += ["data.task=null", f"reward.terms=[task,{tmp_path / 'judge.py'}:judge]"]
    run = run_training(*args, "reward.sources=[task=sums,judge=poems]", "algo.advantage=grpo")
    for options, metric, over in [
        ({}, "eval/accuracy", "seeds and problems"),
        ({"source": "sums"}, "eval/sums/accuracy", "seeds and problems"),
        ({"source": "poems"}, "eval/poems/reward", "seeds and problems"),
        ({"metric": "eval/reward"}, "eval/reward", "seeds and problems"),
        ({"metric": "eval/length", "source": "poems"}, "eval/poems/length", "seeds alone"),
        ({"metric": "source/poems/reward"}, "source/poems/reward", "seeds alone"),
    ]:
        result = compare.compare([str(run)], compare.Options(**options))
        assert result["groups"][0]["mean"] == metrics_of(run)[-1][metric]
        assert (result["metric"], result["interval_over"]) == (metric, over)


def test_replies_that_no_term_scored_do_not_pass_for_damaged(job, tmp_path):
    code = "def odd(completions, target, **_): return [t if t % 2 else None for t in target]"
    (tmp_path / "odd.py").write_text(code, "utf-8")
    run = run_training(*job, f"reward.function={tmp_path / 'odd.py'}:odd", "steps=1")
    assert {} in [line["terms"] for line in records.read_lines(run / "eval/step-1.jsonl")]
    for metric in ("eval/reward", "eval/accuracy"):
        result = compare.compare([str(run)], compare.Options(metric=metric))
        assert result["interval_over"] == "seeds and problems"


def test_released_runs_compare_beside_new_ones(tmp_path):
    old = ROOT / "tests/released/format-1"
    new = run_training(str(old / "grpo/config.yaml"), "seed=5", f"out={tmp_path / 'new'}")
    groups, warnings = compared(old / "grpo", old / "ppo", new)
    assert [len(group["seeds"]) for group in groups] == [2, 1]
    assert groups[1]["difference"]["problems"] == 5
    assert "do not record their code" in warnings
    assert "rows differ" not in warnings


@pytest.mark.skipif(not shutil.which("git"), reason="no git")
def test_a_run_knows_its_commit_and_whether_it_was_edited(tmp_path):
    def git(*args):
        return command("git", "-c", "user.name=a", "-c", "user.email=a@b", *args, cwd=tmp_path)

    (tmp_path / "train.py").write_text("1", "utf-8")
    git("init")
    assert records.git_state(tmp_path) == (None, None)
    git("add", "."), git("commit", "-m", "first")
    commit = git("rev-parse", "HEAD").stdout.strip()
    assert records.git_state(tmp_path) == (commit, False)
    (tmp_path / "train.py").write_text("2", "utf-8")
    assert records.git_state(tmp_path) == (commit, True)
