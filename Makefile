# make run [ARGS="smollm2 seed=1"], make test, make lint. Each sets up .venv first if it must.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: run test lint

run: .venv/installed
	$(BIN)/torchrun train.py $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py benchmarks/*.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
