# Each target sets up what it needs in .venv. Pass options as: make run ARGS="--rounds 5"
PYTHON ?= python3
EXTRAS := analytics,dev,hf,http,lightning,plots,privacy,ray,sklearn,storage,tables,trackers
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test lint

run: .venv/core-installed
	$(BIN)/fedcore run $(ARGS)

test: .venv/all-installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/all-installed: .venv/core-installed
	$(PIP) --editable ".[$(EXTRAS)]"
	touch $@
