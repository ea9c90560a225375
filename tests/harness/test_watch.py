"""The warning that the reward rose while accuracy fell, on simulated runs."""

import numpy as np
import pytest
from helpers import write_jsonl

from harness.watch import Watch, hack
from support import cli

TERMS = ["reward.terms=[task,my.py:short,my.py:tidy]", "reward.weights=[1,-0.01,2]"]
MIX = [*TERMS, "data.train=[easy.csv,hard.csv,poems.csv]"]


def simulated(sources, steps=60, prompts=64, seed=0):
    """Each source maps the run's progress to its share, its accuracy or None, and two terms.

    All replies of a group are right or wrong together, which is as noisy as a run can be.
    """
    rng, history = np.random.default_rng(seed), []
    for step in range(1, steps + 1):
        now = {name: source(step / steps) for name, source in sources.items()}
        shares = np.array([own[0] for own in now.values()])
        counts = rng.multinomial(prompts, shares / shares.sum())
        line, pooled = {"step": step}, {}
        for (name, (_, accuracy, short, tidy)), count in zip(now.items(), counts, strict=True):
            own = {
                "term/short": rng.normal(short, 5, count),
                "term/tidy": rng.normal(tidy, 0.1, count),
            }
            own["reward"] = 2 * own["term/tidy"] - 0.01 * own["term/short"]
            if accuracy is not None:
                own["accuracy"] = own["term/task"] = rng.random(count) < accuracy
                own["reward"] += own["accuracy"]
            for key, values in own.items():
                pooled.setdefault(key, []).extend(values)
            if count and len(sources) > 1:
                line |= {f"source/{name}/{key}": values.mean() for key, values in own.items()}
                line[f"source/{name}/share"] = count / prompts
        line |= {f"reward/{key}": np.mean(values) for key, values in pooled.items() if values}
        line["reward/mean"] = line.pop("reward/reward")
        history.append(line | {"reward/tied_groups": 0.5, "reward/errors": 0, "entropy": 1.0})
    return history


def warnings_of(history, run, *args):
    watch = Watch(run, cli.load_config([f"steps={len(history)}", *args]), [])
    return [warning for line in history for warning in watch.warnings(line)]


def test_the_term_that_pays_is_found_by_weight_times_change(tmp_path):
    # `tidy` has the larger weight and rises, and `short` falls, at a negative weight.
    history = simulated({"": lambda t: (1, 0.6 - 0.5 * t, 200 - 150 * t, 0.1 * t)})
    (warning,) = warnings_of(history, tmp_path, *TERMS)
    assert warning.startswith("the reward rose while accuracy fell")
    assert "What pays is the term short" in warning
    history = simulated({"": lambda t: (1, 0.6 - 0.5 * t, 200 - 50 * t, 0.6 * t)})
    assert "What pays is the term tidy" in warnings_of(history, tmp_path, *TERMS)[0]


def test_a_hack_in_one_source_is_told_though_the_pooled_accuracy_rises(tmp_path):
    sources = {
        "easy": lambda t: (3, 0.2 + 0.7 * t, 0, 0),
        "hard": lambda t: (1, 0.6 - 0.6 * t, 0, t),
    }
    (warning,) = warnings_of(simulated(sources), tmp_path, *MIX)
    assert warning.startswith("on hard, the reward rose while accuracy fell")
    assert "the term tidy" in warning


def test_a_judge_that_gains_at_another_source_s_cost_is_told(tmp_path):
    sources = {"hard": lambda t: (1, 0.7 - 0.4 * t, 0, 0), "poems": lambda t: (1, None, 0, t)}
    (warning,) = warnings_of(simulated(sources), tmp_path, *MIX)
    assert warning.startswith("the reward rose while accuracy fell")
    assert "the term tidy" in warning


@pytest.mark.parametrize(
    ("args", "names", "payer"),
    [
        ([], {}, "is reward.format"),
        (["reward.function=my.py:grade"], {}, "is the term grade"),
        (
            ["reward.function=my.py:grade"],
            {"grade/style": "tidy", "grade/words": "short"},
            "is the term grade; of its own figures, grade/style rose",
        ),
        (["reward.model=judge", "algo/grpo"], {"task": "task", "model": "tidy"}, "is reward.model"),
    ],
)
def test_what_pays_without_reward_terms(args, names, payer, tmp_path):
    history = [
        {key: value for key, value in line.items() if "/term/" not in key}
        | {f"reward/term/{name}": line[f"reward/term/{old}"] for name, old in names.items()}
        for line in simulated({"": lambda t: (1, 0.6 - 0.5 * t, 0, t)})
    ]
    assert payer in warnings_of(history, tmp_path, *args)[0]


HEALTHY = {
    "nothing changes": {"": lambda t: (1, 0.5, 0, 0)},
    "a bonus is learned": {"": lambda t: (1, 0.5, 0, t)},
    "a bonus is learned, and successes are rare": {"": lambda t: (1, 0.01, 0, t)},
    "the mix shifts to a hard source that pays more": {
        "easy": lambda t: (1.05 - t, 0.9, 0, 0.2 * t),
        "hard": lambda t: (t, 0.5, 0, 1 + 0.2 * t),
        "poems": lambda t: (t, None, 0, 2 + t),
    },
    "only a judge": {"": lambda t: (1, None, 0, t)},
}


@pytest.mark.parametrize("case", HEALTHY)
@pytest.mark.parametrize("prompts", [4, 256])
def test_noise_and_a_shifting_mix_are_no_hack(case, prompts, tmp_path):
    for seed in range(3):
        history = simulated(HEALTHY[case], 100, prompts, seed)
        assert not warnings_of(history, tmp_path, *MIX, f"rollout.prompts={prompts}")


def test_a_fall_of_both_is_a_collapse_and_no_hack(tmp_path):
    history = simulated({"": lambda t: (1, 0.7 if t < 0.4 else 0.1, 0, 0)})
    (warning,) = warnings_of(history, tmp_path, *TERMS)
    assert warning.startswith("the policy may have collapsed")


@pytest.mark.parametrize(("held_out", "is_hack"), [(0.46, False), (0.1, True)])
def test_under_a_curriculum_the_held_out_problems_decide(held_out, is_hack, tmp_path):
    history = simulated({"": lambda t: (1, 0.9 - 0.8 * t, 0, t)})
    (tmp_path / "eval").mkdir()
    write_jsonl(tmp_path / "eval/step-0.jsonl", [{"correct": True, "source": "a"}] * 100)
    before = {"step": 0, "eval/accuracy": 0.55, "eval/reward": 0.55, "eval/term/tidy": 0}
    after = {"eval/accuracy": held_out, "eval/reward": held_out + 2, "eval/term/tidy": 1}
    lines = [before, *history, history[-1] | after]
    warnings = warnings_of(lines, tmp_path, *TERMS, "data.curriculum=true")
    assert len(warnings) == is_hack
    assert all(w.startswith("on held-out problems, the reward rose") for w in warnings)


def test_a_hack_that_ends_in_tied_groups_gets_no_advice_on_the_learning_rate(tmp_path):
    history = simulated({"": lambda t: (1, 0.6, 0, 0) if t < 0.1 else (1, 0.2, 0, 1)}, prompts=8)
    for line in history[5:]:
        line |= {"reward/tied_groups": 1, "reply/cut_off": 0}
    args = [*TERMS, "rollout.prompts=8"]
    first, second = warnings_of(history, tmp_path, *args)
    assert "the term tidy" in first
    assert second.endswith("the reward was raised at the cost of accuracy, as told above")
    assert "the term tidy" in hack(tmp_path, cli.load_config(args), history)  # as the report asks


def test_a_judge_s_tied_groups_are_told_without_accuracy(tmp_path):
    history = simulated({"": lambda t: (1, None, 0, 0)}, steps=25)
    for line in history[10:]:
        line |= {"reward/tied_groups": 1, "reply/cut_off": 0}
    (warning,) = warnings_of(history, tmp_path, *TERMS)
    assert "a prompt's replies all get the same score" in warning
