PYTHON ?= python3
REPORT ?= build/gpu-check
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --no-compile --quiet --disable-pip-version-check
DEMO_EXTRAS = models$(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo ,cuda)

# Hundreds of tests start an interpreter, which must not compile all its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint demo gpu-check capi

test: $(VENV)/.test build/headers build/makers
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
capi: build/headers
	$(CMAKE) -S capi -B build/capi $(ARGS)
	$(CMAKE) --build build/capi --parallel

# The C library's two header-only dependencies. If the system lacks them, Debian's are unpacked, with no root.
build/headers: APT = apt-get -qq -oDir::State::Lists="$$PWD/lists" -oDir::Cache="$$PWD/cache"
build/headers:
	rm -rf $@.part && mkdir -p $@.part/lists/partial $@.part/cache
	cd $@.part && if command -v apt-get && ! $(CXX) -xc++ -E -include nlohmann/json.hpp -include xxhash.h /dev/null; \
	then $(APT) update && $(APT) download nlohmann-json3-dev libxxhash-dev && for each in *.deb; do dpkg -x $$each .; done; \
	fi >log 2>&1 || { cat log; false; }
	rm -rf $@.part/lists $@.part/cache $@.part/*.deb && mv $@.part $@

# The tests pack checkpoints with these packages' own Python. They pin an old PyTorch, so they are not installed.
build/makers: | $(BIN)/python
	rm -rf $@.part
	$(INSTALL) --no-deps --only-binary=:all: --python-version 3.11 --platform manylinux2014_x86_64 \
		--target $@.part autoawq==0.2.7.post3 auto-gptq==0.7.1
	rm -rf $@.part/*.so $@.part/*.libs && mv $@.part $@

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
