import json
import statistics

import pytest
from helpers import metrics_of, read_jsonl, run_training, write_jsonl
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.log import Log, plot_curves
from harness.watch import signs_of_collapse
from support import cli


def test_tensorboard_shows_each_step_once_after_a_resume(job):
    run = run_training(*job, "log.tensorboard=true", "save.every=2")
    (run / "checkpoints/step-3/rank-0.safetensors").unlink()  # so that step 3 is done again
    run_training(*job, "log.tensorboard=true", "steps=4")
    points = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("entropy")
    assert [point.step for point in points] == [1, 2, 3, 4]
    assert [p.value for p in points] == pytest.approx([m["entropy"] for m in metrics_of(run)[1:]])


def test_wandb_gets_the_metrics_and_one_id(job, tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_training(*job, "log.wandb=test", "steps=2")
    run = run_training(*job, "log.wandb=test")
    logs = list(run.glob("wandb/offline-run-*/run-*.wandb"))
    assert {path.name for path in logs} == {f"run-{(run / 'wandb/id').read_text('utf-8')}.wandb"}
    written = b"".join(path.read_bytes() for path in logs)
    assert b"entropy" in written
    assert json.dumps(metrics_of(run)[-1]["entropy"]).encode() in written


def test_samples_are_whole_groups_with_what_was_made_of_each_reply(job, tmp_path):
    (tmp_path / "terms.py").write_text("def minus(reply, row):\n    return '-' in reply\n", "utf-8")
    terms = [f"reward.terms=[task,{tmp_path / 'terms.py'}:minus]", "reward.weights=[1,0.5]"]
    uneven = ["rollout.temperature=2", "algo.advantage=centered", "algo.mask_cut_off=true"]
    run = run_training(*job, *terms, *uneven, "log.samples=8", "steps=1")
    lines, metrics = read_jsonl(run / "samples.jsonl"), metrics_of(run)[-1]
    assert [(r["group"], r["sample"]) for r in lines] == [divmod(n, 8) for n in range(64)]
    posed = {(r["problem"], *sorted(r["row"]["nums"]), r["row"]["target"]) for r in lines}
    assert len(posed) == len({own[0] for own in posed}) == len({own[1:] for own in posed}) > 1
    assert statistics.mean(r["length"] for r in lines) == metrics["reply/length"]
    assert statistics.mean(r["ended"] == "length" for r in lines) == metrics["reply/cut_off"] > 0
    for r in lines:
        mean = statistics.mean(other["reward"] for other in lines if other["group"] == r["group"])
        assert r["terms"] == {"task": r["correct"], "minus": "-" in r["reply"]}
        assert (r["ended"] == "stop") == ("</answer>" in r["reply"])
        assert r["advantage"] == (None if r["ended"] == "length" else r["reward"] - mean)


@pytest.mark.parametrize("overlay", ["algo/dr_grpo", "algo/gspo"])
def test_a_collapse_is_told_with_its_figures_and_no_cause(overlay, job, capsys):
    args = [overlay, "optim.lr=0.1", "rollout.prompts=16", "steps=12", "eval.every=0"]
    first = metrics_of(run_training(*job, *args))[0]
    warnings = [line for line in capsys.readouterr().out.splitlines() if "taught nothing" in line]
    assert "the policy may have collapsed" in warnings[0]
    assert f"accuracy fell from {first['reward/accuracy']:.0%} at step 1 to 0% in" in warnings[0]
    assert warnings[0].endswith(". See docs/curves.md")
    assert "optim.lr" not in warnings[0]


def course(*stretches):
    """Each is steps, accuracy, share of tied groups and entropy."""
    rows = [[a, 1, a, tied, entropy] for steps, a, tied, entropy in stretches for _ in range(steps)]
    keys = ("reward/accuracy", "reward/format", "reward/mean", "reward/tied_groups", "entropy")
    return [dict(zip(keys, row, strict=True), step=step) for step, row in enumerate(rows, 1)]


@pytest.mark.parametrize(
    ("history", "is_stuck", "sign"),
    [
        (
            course((1, 0.2, 0.3, 0.5), (39, 0.13, 0.9, 0.2)),
            False,
            "entropy fell from 0.50 at step 1 to 0.20 in steps 21-40",
        ),
        (
            course((20, 0.2, 0.3, 0.5), (20, 0.7, 0.5, 0.3), (20, 0.3, 0.5, 2)),
            False,
            "70% in steps 21-40 to 30% in steps 41-60",
        ),
        (course((30, 0.2, 0.3, 0.5), (5, 0.28, 1, 0)), True, "all alike"),
        (course((20, 0.2, 0.3, 0.5), (20, 0.8, 0.9, 0.05)), False, None),  # it has learned
        (course((20, 0.2, 0.3, 0.5), (5, 1, 1, 0)), True, None),  # all of it
        (course((1, 0.002, 0.98, 3), (5, 0, 1, 1)), True, None),  # too hard, but for one fluke
    ],
)
def test_what_is_a_collapse(history, is_stuck, sign):
    signs = signs_of_collapse(history, cli.load_config([]), is_stuck)
    assert sign in ", ".join(signs) if sign else not signs


def test_a_collapse_is_told_once_and_counts_the_steps_before_a_resume(tmp_path, capsys):
    history = course((1, 0.6, 0.5, 0.3), (19, 0.8, 0.5, 0.3), (40, 0.3, 0.5, 0.3))
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 0, "eval/accuracy": 0.7}, *history[:30]])
    log = Log(tmp_path, cli.load_config([]), start=30)
    for metrics in history[30:]:
        log.warn(metrics)
    log.progress.close()
    assert capsys.readouterr().out == (
        "warning: the policy may have collapsed: reward/accuracy fell from 79% in steps 1-20 to "
        "30% in steps 21-40. See docs/curves.md\n"
    )


def test_a_judge_s_negative_rewards_are_plotted_and_summed_up(tmp_path, monkeypatch, capsys):
    history = [{"step": n, "reward/mean": n - 9.0, "eval/reward": n - 12.0} for n in (1, 2)]
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    plot_curves(history, tmp_path / "curves.png")
    reward = figures[0].axes[0]
    assert reward.get_title() == "Reward"
    assert reward.get_ylim()[0] < -11 < -7 < reward.get_ylim()[1]

    write_jsonl(tmp_path / "metrics.jsonl", history)
    with Log(tmp_path, cli.load_config([]), start=2):
        pass
    summary = capsys.readouterr().out
    assert "held-out reward    -11.000 at step 1 -> -10.000 at step 2" in summary
    assert f'flatzero report "{tmp_path}"' in summary
    assert " accuracy" not in summary
