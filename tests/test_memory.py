import re

import pytest
import torch
from helpers import prepared, run_training

import cli
import train
from attention import Decoding
from config import UserError


def test_the_estimate_is_what_a_step_allocates(job, capsys, monkeypatch):
    caches, advance = [], Decoding.advance
    monkeypatch.setattr(Decoding, "advance", lambda d: caches.append(d.reply_cache) or advance(d))
    config = cli.load_config([*job, "algo/grpo", "steps=1", "eval.every=0"])
    run = prepared(config)
    shown = {k: float(v) * 1e6 for k, v in re.findall(r"(\w+) (\S+) MB", capsys.readouterr().out)}
    train.loop(run, config)
    weights = sum(parameter.nbytes for parameter in run.learner.policy.parameters())
    state = run.learner.own_state(run.learner.policy).values()
    found = {
        "weights": 2 * weights,  # with the reference
        "gradients": weights,
        "optimizer": sum(kinds["exp_avg"].nbytes + kinds["exp_avg_sq"].nbytes for kinds in state),
        "cache": sum(tensor.nbytes for layer in caches[-1] for tensor in layer),
    }
    assert shown == pytest.approx(found, rel=0.01)


def test_running_out_of_memory_names_the_settings(job, monkeypatch):
    monkeypatch.setattr(train, "update", lambda *_: torch.empty(2**58))
    with pytest.raises(UserError, match=r"out of memory.*optim\.micro_batch_tokens"):
        run_training(*job)
