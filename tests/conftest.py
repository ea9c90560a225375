import contextlib
import functools
import gc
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
import simulated_gpu
import torch
import transformers
from helpers import SMALL_TINY
from packaging.version import Version

from harness import tiny
from support import cli

NO_SANDBOX = "bubblewrap is missing or cannot start. Install it: apt install bubblewrap"


def pytest_configure(config):
    if config.option.markexpr != "network":
        os.environ["HF_HUB_OFFLINE"] = "1"  # for the processes that tests start


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("no CUDA GPU: `make gpu-check` simulates one")
        # Earlier tests' blocks, if collected during this one, would move what its graphs read.
        gc.collect()
        torch.cuda.empty_cache()
    if "lfm2" in item.name and Version(transformers.__version__) < Version("5.22"):
        pytest.skip("LFM2 does not pass the layout on to its convolution in this transformers")
    if item.get_closest_marker("sandbox") and sys.platform == "linux" and not has_sandbox():
        skip_but_fail_in_ci(NO_SANDBOX)


def skip_but_fail_in_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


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
def simulator():
    """The folder that Python runs to put a script on the simulated GPU."""
    if sys.platform != "linux":
        pytest.skip(simulated_gpu.why_not())
    if reason := simulated_gpu.why_not():
        skip_but_fail_in_ci(reason)
    return "tests/simulated_gpu"


@pytest.fixture
def card():
    """The simulated GPU's counters and hooks, for a `gpu` test that a real card must skip."""
    if not simulated_gpu.IS_ON:
        pytest.skip("it needs the simulated GPU")
    from simulated_gpu import card

    card.counts.clear()
    card.waits.clear()
    return card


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
