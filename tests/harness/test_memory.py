import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, prepared, run_training

import train
from attention import Decoding
from config import UserError
from support import cli


def test_the_estimate_is_what_a_step_allocates(job, capsys, monkeypatch):
    caches, advance = [], Decoding.advance
    monkeypatch.setattr(Decoding, "advance", lambda d: caches.append(d.reply_cache) or advance(d))
    config = cli.load_config([*job, "algo/grpo", "steps=1", "eval.every=0"])
    actor, learner = prepared(config)
    shown = {k: float(v) * 1e6 for k, v in re.findall(r"(\w+) (\S+) MB", capsys.readouterr().out)}
    train.run_steps(config, Path(config.out), actor, learner, start=0)
    weights = sum(parameter.nbytes for parameter in learner.policy.parameters())
    state = learner.own_state(learner.policy).values()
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


# In a process of its own: the allocator's settings last.
SHARE_RETURNED = """
import os, sys, torch
from harness import startup
from support import cli

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

with startup.session(cli.load_config(sys.argv[1:])):
    torch.ones(2**22)  # left alone, glibc would keep blocks of this size from here on
    blocks = [torch.ones(2**20) for _ in range(40)]
    before = resident()
    del blocks[::2]
    print((before - resident()) / (20 * 2**22))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_blocks_go_back_to_the_system_under_full_sharding(tmp_path):
    settings = ["parallel.shard=full", "model.device=cpu", f"out={tmp_path}"]
    command = [sys.executable, "-c", SHARE_RETURNED, *settings]
    shown = subprocess.check_output(command, cwd=ROOT, text=True)
    assert float(shown.split()[-1]) == pytest.approx(1, abs=0.2)
