# make run [ARGS="smollm2 seed=1"], make test, make lint. Each sets up .venv first if it must.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# The optional libraries that ARGS shows a run to need.
EXTRAS := $(foreach name,lora tensorboard wandb,$(if $(findstring $(name),$(ARGS)),$(name)))
EXTRAS += $(if $(filter gsm8k math,$(ARGS)),datasets)

.PHONY: run test test-released lint

run: .venv/runnable $(EXTRAS:%=.venv/with-%)
	$(BIN)/torchrun train.py $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

test-released: .venv/installed
	bash tests/released/run.sh $(abspath $(BIN))/python $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py harness support benchmarks/*.py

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
