import os

# Before torch starts: the tests run side by side, on models too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from helpers import SMALL_TINY

import cli
import tiny


def pytest_configure(config):
    if config.option.markexpr != "network":
        os.environ["HF_HUB_OFFLINE"] = "1"  # for the processes that tests start


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(scope="session")
def warm_model(tmp_path_factory):
    """The tiny model after its warm-up, on puzzles small enough that it is often right."""
    folder = tmp_path_factory.mktemp("warm") / "model"
    tiny.create(cli.load_config([*SMALL_TINY, "tiny.warmup_steps=200"]), folder)
    return folder


@pytest.fixture
def job(warm_model, tmp_path):
    """The arguments of a short run on the warm model."""
    return [*SMALL_TINY, f"model.path={warm_model}", f"out={tmp_path / 'run'}"]
