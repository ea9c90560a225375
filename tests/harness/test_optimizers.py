"""A fork's optimizer and state are resumed exactly, or refused. See test_recipes.py for ranks."""

import pytest
import torch
from helpers import assert_identical, metrics_of, run_training

import train
import update
from config import UserError


class Odd(torch.optim.Optimizer):
    """Each kind of state changes its steps."""

    def __init__(self, parameters, lr, extra=None):
        super().__init__(parameters, {"lr": lr, "count": 0})
        self.extra = extra

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                state["narrow"] = state.get("narrow", 0) + p.grad.bfloat16()
                state["pair"] = state.get("pair", 0) + p.grad.flatten()[:2].abs()
                state["one"] = state.get("one", 1) + p.grad.norm()
                scale = state["step"] + group["count"] + state["pair"].sum() + state["one"]
                p -= group["lr"] * state["narrow"] / scale
        if self.extra:
            self.extra(self, p)


def use(monkeypatch, kind, **options):
    def make(network, lr, config):
        return [kind(network.trainable(), lr, **options)]

    monkeypatch.setattr(update, "make_optimizers", make)


@pytest.mark.parametrize("kind", [Odd, torch.optim.Adafactor, torch.optim.NAdam, torch.optim.SGD])
def test_any_state_is_resumed_exactly(kind, job, tmp_path, monkeypatch):
    use(monkeypatch, kind)
    job = [*job, "algo/ppo", "eval.every=1"]
    run_training(*job, "steps=1")
    assert_identical(run_training(*job), run_training(*job, f"out={tmp_path / 'whole'}"))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda own, p: own.state[p].update(past=[p.grad]), "past is neither a tensor nor JSON"),
        (lambda own, p: own.state.update(k=1), r"state\['k'\] belongs to no weight"),
        (lambda own, p: own.param_groups[0].update(d=p.grad), "groups must be JSON"),
    ],
)
def test_what_cannot_be_saved_is_refused_after_one_step(extra, message, job, tmp_path, monkeypatch):
    use(monkeypatch, Odd, extra=extra)
    with pytest.raises(UserError, match=message):
        run_training(*job, "eval.every=0")
    assert len(metrics_of(tmp_path / "run")) == 1


def test_split_weights_refuse_state_of_another_shape(job, monkeypatch):
    use(monkeypatch, torch.optim.SGD)
    step = torch.optim.SGD.step

    def with_rows(own):
        own.state[own.param_groups[0]["params"][0]]["rows"] = torch.zeros(3)
        step(own)

    monkeypatch.setattr(torch.optim.SGD, "step", with_rows)
    with pytest.raises(UserError, match=r"rows has another shape .* parallel\.shard=optimizer"):
        run_training(*job, "parallel.shard=full")


def test_a_run_does_not_resume_with_another_optimizer(job, monkeypatch):
    run_training(*job, "steps=1")
    use(monkeypatch, torch.optim.NAdam)
    with pytest.raises(UserError, match=r"by AdamW with 1 group\(s\), and now has NAdam"):
        run_training(*job)


def test_a_weight_that_no_optimizer_has_is_refused(job, monkeypatch):
    use(monkeypatch, lambda parameters, lr: torch.optim.SGD(parameters[1:], lr))
    with pytest.raises(UserError, match="each of the policy's trained weights"):
        run_training(*job)


@pytest.mark.parametrize("value", [{1: 0.5}, (1, 2), {"a"}, [float("nan"), {1: 0}]])
def test_own_state_that_a_resume_would_change_is_refused(value, job, monkeypatch):
    def keeping(learner, *rest):
        learner.state["mine"] = value
        return update.update(learner, *rest)

    monkeypatch.setattr(train, "update", keeping)
    with pytest.raises(UserError, match=r"Learner\.state is not JSON"):
        run_training(*job)
