"""The shape of the code: which files there are, and which may import which."""

import ast
import graphlib

import pytest
from helpers import ROOT, python

from support.imports import PACKAGES

COMMANDS = {"train", "evaluate", "compare", "launch", "ranks"}
COMPONENTS = {"rollout", "model", "distributed", "reward", "attention", "objective", "episodes"}
COMPONENTS |= {"update", "data", "tasks", "config", "environment", "decode", "lora"}
COMPONENTS |= {"hf_sampler", "vllm_sampler", "layer_kinds", "curriculum"}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for folder in (".", *PACKAGES)
    for path in (ROOT / folder).glob("[!_]*.py")
}


def imported(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found


IMPORTS = {name: imported(path) & FILES.keys() for name, path in FILES.items()}


def layer(name):
    """The folders by subject stand beside the components that they serve."""
    if name == "config":
        return 0
    return 3 if name in COMMANDS else 2 if name.startswith("harness.") else 1


def test_the_top_level_has_a_file_for_each_component_and_command():
    assert {name for name in FILES if "." not in name} == COMMANDS | COMPONENTS


def test_imports_go_from_commands_to_harness_to_components_to_config():
    upward = [(a, b) for a, names in IMPORTS.items() for b in names if layer(b) > layer(a)]
    assert not upward
    outside = {b for a in IMPORTS if a.startswith("support.") for b in IMPORTS[a]}
    outside = {name for name in outside if "support." not in name}
    assert outside == {"config", "reading.gym", "reading.readers"}
    assert "support.logprobs" in IMPORTS["model"]  # the graph is read at all
    graphlib.TopologicalSorter(IMPORTS).prepare()  # raises on a cycle


def test_graders_data_and_comparisons_need_no_torch():
    assert (
        python(
            "-c", "import sys, data, reward, compare; sys.exit('torch' in sys.modules)"
        ).returncode
        == 0
    )


STATE = """
import gc, importlib, os, random, signal, sys
import matplotlib.figure, torch, transformers
from transformers import AttentionInterface, AttentionMaskInterface, LlamaForCausalLM
import torch.distributed.fsdp

def state():
    return (
        torch.backends.cuda.cudnn_sdp_enabled(), transformers.logging.is_progress_bar_enabled(),
        list(AttentionInterface()), list(AttentionMaskInterface()), torch.get_num_threads(),
        torch.get_rng_state().tolist(), random.getstate(), dict(os.environ), list(sys.path),
        gc.get_freeze_count(), gc.get_threshold(), signal.getsignal(signal.SIGINT),
    )

before = state()
for name in sys.argv[1:]:
    importlib.import_module(name)
    assert state() == before, name
"""


def test_importing_changes_no_global_state():
    # That script is a process of its own, and nothing imports it: its library does change some.
    assert not any("grading.gym_worker" in names for names in IMPORTS.values())
    result = python("-c", STATE, *(name for name in FILES if name != "grading.gym_worker"))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("script", ["train.py", "evaluate.py", "support/__init__.py"])
def test_an_old_python_gets_one_line(script):
    old = f"import runpy, sys; sys.version_info = (3, 10); runpy.run_path({script!r})"
    result = python("-S", "-c", old)  # and without any library
    assert result.stderr.startswith("error: flatzero needs Python 3.11 or newer")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
