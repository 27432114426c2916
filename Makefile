PYTHON ?= python3
REPORT ?= build/gpu-check
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --no-compile --quiet --disable-pip-version-check
DEMO_EXTRAS = models$(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo ,cuda)

# Hundreds of tests start an interpreter, which must not compile all its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint demo gpu-check capi

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

demo: $(VENV)/.demo
	$(BIN)/cobia classify examples/photo.jpg

# Installs nothing, so it works with no network: PYTHON must already have the `test` extra's packages.
gpu-check:
	PYTHONPATH=src $(PYTHON) tools/gpu_check.py --report $(REPORT) $(ARGS)

# Needs no Python. CMake is the system's, or else the one that `make test` installs.
capi: CMAKE ?= $(or $(shell command -v cmake),$(BIN)/cmake)
capi:
	$(CMAKE) -S capi -B build/capi $(ARGS)
	$(CMAKE) --build build/capi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# PyTorch goes in first and alone, so that a local build of it is used where pip has one.
$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(INSTALL) torch==2.13.0
	$(INSTALL) -e ".[test]"
	touch $@

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$(DEMO_EXTRAS)]"
	touch $@
