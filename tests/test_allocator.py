"""Freed memory is kept for speed, except under full sharding, whose purpose is memory."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

# In a process of its own: the allocator's settings last.
SHARE_RETURNED = """
import os, sys, torch, cli, startup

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
@pytest.mark.parametrize(("shard", "share"), [("none", 0), ("full", 1)])
def test_freed_blocks_go_back_to_the_system_only_when_sharding(shard, share, tmp_path):
    settings = [f"parallel.shard={shard}", "model.device=cpu", f"out={tmp_path}"]
    command = [sys.executable, "-c", SHARE_RETURNED, *settings]
    shown = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    assert float(shown.split()[-1]) == pytest.approx(share, abs=0.2)
