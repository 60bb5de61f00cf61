PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test test-slow test-all test-gpu lint bench generated

demo: $(READY)
	$(BIN)/mnlaunch demo

test: $(READY)
	$(BIN)/pytest -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-all: test test-slow

test-gpu: $(READY)
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'torch sees no CUDA device.')"
	$(BIN)/pytest -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.training $(ARGS)

generated: $(READY)
	$(BIN)/python -m scripts.record_keys
	$(BIN)/python -m scripts.generate

# torch goes first, so that a build of it that pip is configured to prefer is the one that the rest finds.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
