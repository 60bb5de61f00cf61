# CONTRIBUTING.md says what each target is for.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
ACTIONLINT := build/actionlint/bin/actionlint
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo venv test-unit test test-slow test-all test-sweeps test-soak test-versions version-venvs test-example
.PHONY: test-gpu bench-gpu wheels unpack-wheels lint lint-ci bench generated docs

demo: $(READY)
	$(BIN)/mnlaunch demo

venv: $(READY)

QUICK := not slow and not sweep and not gpu

test-unit: $(READY)
	$(BIN)/pytest --unit -m "$(QUICK)" -rfE $(ARGS)

test: $(READY)
	$(BIN)/pytest -m "$(QUICK)" $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m "slow and not sweep and not gpu" $(ARGS)

test-all: test test-slow

test-sweeps: $(READY)
	$(BIN)/pytest -m "sweep and not soak and not gpu" $(ARGS)

# In parts with ARGS="-k fsdp2-3". SOAK_SEED=N deals other faults.
test-soak: $(READY)
	$(BIN)/pytest tests/soak -m soak $(ARGS)

# From a wheel, beside the oldest and the newest libraries. ARGS=--short is the form for CI.
test-versions: $(READY)
	$(BIN)/python -m scripts.check_versions $(ARGS)

# Only downloads what test-versions needs, which CI does while other targets run.
version-venvs: $(READY)
	$(BIN)/python -m scripts.check_versions --install-only

test-example: $(READY)
	$(BIN)/python -m scripts.check_example $(ARGS)

# GPUS is all, a list as in CUDA_VISIBLE_DEVICES, simulated, or none for CPUs.
GPUS ?= $(or $(CUDA_VISIBLE_DEVICES),all)
ifeq ($(GPUS),simulated)
  # The simulated device is built for the pinned torch.
  GPU_NEEDS := $(READY)
  GPU_PYTHON := $(BIN)/python
else
  # No .venv is made: they run on $(PYTHON)'s own torch, with the rest from wheels/ if that is there.
  GPU_NEEDS := $(if $(wildcard wheels/*.whl),unpack-wheels)
  GPU_PYTHON := PYTHONPATH="$(CURDIR):$(CURDIR)/wheels/site-packages$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
endif

test-gpu: $(GPU_NEEDS)
	CUDA_VISIBLE_DEVICES= $(GPU_PYTHON) -m pytest tests/gpu --gpus=$(GPUS) --durations=5 $(ARGS)

bench-gpu: $(GPU_NEEDS)
	$(GPU_PYTHON) -m benchmarks.gpu --gpus=$(GPUS) $(ARGS)

# What test-gpu and bench-gpu need on a machine with Python 3.12, torch and no network.
wheels: $(READY)
	$(BIN)/python -m scripts.wheels pack $(ARGS)

unpack-wheels:
	$(PYTHON) -m scripts.wheels unpack

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-ci: $(READY) $(ACTIONLINT)
	$(ACTIONLINT) .github/workflows/*.yml
	shellcheck .ci/*
	$(BIN)/pre-commit validate-config .pre-commit-config.yaml

$(ACTIONLINT):
	micromamba create -y -q -p "$(CURDIR)/build/actionlint" -c conda-forge actionlint

bench: $(READY)
	$(BIN)/python -m benchmarks.training $(ARGS)

generated: $(READY)
	$(BIN)/python -m scripts.record_keys
	$(BIN)/python -m scripts.generate
	$(BIN)/python -m scripts.reference

# The manual as a searchable site in site/. A broken link or anchor fails it.
docs: $(READY)
	$(BIN)/zensical build --clean --strict

# torch goes first, so that a build of it that pip is configured to prefer is the one that the rest finds.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
