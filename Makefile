# Each target sets up what it needs. For another torch or Python: make test TORCH=2.11.0 PYTHON=python3.12
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin

.PHONY: demo test test-all lint

demo: $(VENV)/ready
	$(BIN)/python examples/demo.py

test: $(VENV)/ready
	$(BIN)/python -m pytest -n 2 -m "not slow"

test-all: $(VENV)/ready
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch==$(TORCH) --editable ".[dev]"
	touch $@
