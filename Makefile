# Each target sets up what it needs in .venv. Pass options as: make run ARGS="--rounds 5"
PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
VERSIONS ?= .versions
USER_EXTRAS := analytics,hf,http,lightning,plots,privacy,ray,sklearn,storage,tables,trackers
EXTRAS := $(USER_EXTRAS),dev,docs
UV := $(VERSIONS)/uv/bin/uv --quiet
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-versions test-lowest test-newest lint docs

run: .venv/core-installed
	$(BIN)/fedcore run $(ARGS)

test: .venv/all-installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# A short suite that uses the dependencies, except Ray: on the lowest versions that pyproject.toml
# allows, and on the newest Python with the newest versions. Each venv takes several GB.
test-versions: test-lowest test-newest

test-lowest test-newest: test-%: $(VERSIONS)/%/installed
	$(VERSIONS)/$*/bin/python -m pytest @tests/versions.txt $(ARGS)

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, in site/. A broken link or a public name without a docstring fails the build.
docs: .venv/all-installed
	PATH="$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/all-installed: .venv/core-installed
	$(PIP) --editable ".[$(EXTRAS)]"
	touch $@

$(VERSIONS)/uv/bin/uv:
	$(PYTHON) -m pip install --quiet --target $(VERSIONS)/uv uv

# The tests' own tools have no lower bounds, so they are chosen afterwards, to fit.
$(VERSIONS)/lowest/installed: pyproject.toml | $(VERSIONS)/uv/bin/uv
	$(UV) venv --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip compile pyproject.toml --python $(@D) --extra $(USER_EXTRAS) \
		--resolution lowest-direct > $(@D)/lowest.txt
	$(UV) pip install --python $(@D) --constraint $(@D)/lowest.txt --editable ".[$(EXTRAS)]"
	touch $@

$(VERSIONS)/newest/installed: pyproject.toml | $(VERSIONS)/uv/bin/uv
	$(UV) venv --allow-existing --python $(NEWEST_PYTHON) $(@D)
	$(UV) pip install --python $(@D) --upgrade --editable ".[$(EXTRAS)]"
	touch $@
