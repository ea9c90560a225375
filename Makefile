# make run [ARGS="smollm2 seed=1"], make test, make lint. Each sets up .venv first if it must.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

# Prints a target for each optional library that a run's settings call for.
define EXTRAS
import contextlib, os, sys
from reading import gym, readers
from support import cli
with contextlib.suppress(cli.UserError):  # train.py reports it
    config = cli.load_config(sys.argv[1:])
    sources = config.data.train + config.data.eval
    is_file = lambda name: os.path.isfile(name) or name.endswith(readers.SUFFIXES)
    is_adapter = os.path.isfile(os.path.expanduser(f"{config.model.path}/adapter_config.json"))
    needed = {"lora": config.lora.rank or is_adapter, "reasoning-gym": any(map(gym.task_of, sources))}
    needed |= {"datasets": not all(is_file(name) or gym.task_of(name) for name in sources)}
    needed |= {"tensorboard": config.log.tensorboard, "wandb": config.log.wandb}
    print(*(f".venv/with-{name}" for name in needed if needed[name]))
endef
export EXTRAS

.PHONY: run test gpu-check lint

run: .venv/runnable
	@$(MAKE) --silent .venv/runnable $$($(BIN)/python -c "$$EXTRAS" $(ARGS))
	$(BIN)/torchrun train.py $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

# It installs nothing, so that it works offline: in .venv if there is one, else in $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py grading harness parallel reading support benchmarks/*.py

.venv/runnable: pyproject.toml constraints.txt
	@$(PYTHON) -B support/__init__.py  # refuses an old Python
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/with-%: .venv/runnable
	$(INSTALL) ".[$*]"
	touch $@

.venv/installed: .venv/runnable
	$(INSTALL) ".[dev]"
	touch $@
