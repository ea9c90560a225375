import contextlib
import functools
import os
import shutil
import subprocess
import sys

# Before torch starts: the tests run side by side, on models too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
# With more ranks than cores, this makes Gloo's calls several times faster. Only Linux has it.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
import torch
from helpers import SMALL_TINY

from harness import tiny
from support import cli

NO_SANDBOX = "bubblewrap is missing or cannot start. Install it: apt install bubblewrap"


def pytest_configure(config):
    if config.option.markexpr != "network":
        os.environ["HF_HUB_OFFLINE"] = "1"  # for the processes that tests start


def pytest_runtest_setup(item):
    has_device = torch.cuda.is_available() or os.environ.get("FLATZERO_GPU_TESTS_ON_CPU")
    if item.get_closest_marker("gpu") and not has_device:  # `make gpu-check` sets that
        pytest.skip("no CUDA GPU")
    if item.get_closest_marker("sandbox") and sys.platform == "linux" and not has_sandbox():
        if os.environ.get("CI"):
            pytest.fail(NO_SANDBOX, pytrace=False)
        pytest.skip(NO_SANDBOX)


@functools.cache
def has_sandbox():
    """Whether bubblewrap itself starts, so that a fault in our use of it is no skip."""
    probe = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]
    return bool(shutil.which("bwrap")) and subprocess.run(probe).returncode == 0


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NO_SANDBOX in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{count} sandbox tests were skipped: {NO_SANDBOX}", yellow=True
        )


@pytest.fixture(scope="session")
def warm_model(tmp_path_factory):
    """The tiny model after its warm-up, on puzzles small enough that it is often right."""
    folder = tmp_path_factory.mktemp("warm") / "model"
    tiny.create(cli.load_config([*SMALL_TINY, "tiny.warmup_steps=200"]), folder)
    return folder


@pytest.fixture(scope="module")
def base(warm_model):
    """The arguments of a short run on the warm model."""
    return [*SMALL_TINY, f"model.path={warm_model}"]


@pytest.fixture
def job(warm_model, tmp_path):
    """The same, with a folder."""
    return [*SMALL_TINY, f"model.path={warm_model}", f"out={tmp_path / 'run'}"]
