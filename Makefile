# Each target sets up what it needs. For another torch or Python: make test TORCH=2.11.0 PYTHON=python3.12
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv-$(TORCH)
# A CPU build of torch does not ask for the Triton that goes with it.
TRITON_2.13.0 := triton==3.7.1
BIN := $(VENV)/bin

.PHONY: demo test test-all lint venv

demo: $(VENV)/ready
	$(BIN)/python examples/demo.py

test: $(VENV)/ready
	$(BIN)/python -m pytest -n 2 -m "not gpu and not slow"
	$(BIN)/python -m pytest -n 2 -m "gpu and not slow"

test-all: $(VENV)/ready
	$(BIN)/python -m pytest -n 2 -m "not gpu"
	$(BIN)/python -m pytest -n 2 -m gpu

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

venv: $(VENV)/ready

# pip would compile on one core. Some packages have files for a newer Python, so compiling may fail.
$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch==$(TORCH) $(TRITON_$(TORCH)) --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true
	touch $@
