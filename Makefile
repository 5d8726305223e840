# Each target sets up what it needs. For another torch or Python: make test TORCH=2.11.0 PYTHON=python3.12
PYTHON ?= python3
TORCH ?= 2.13.0
NEWEST_TORCH := 2.14.1
OLDEST_TORCH := 2.11.0
VENV ?= .venv-$(TORCH)
# A CPU build of torch does not ask for the Triton that goes with it.
TRITON_2.13.0 := triton==3.7.1
BIN := $(VENV)/bin
# What runs on a CPU for the newest and the oldest torch: budgets, masks and tiles, under both compilers.
SAMPLE := tests/step/test_budget.py tests/tiling/test_attention.py
ON_THE_NULL_GPU := tests/nullgpu tests/gpu/test_attention_kernels.py

.PHONY: demo test test-all test-newest test-oldest test-wheel lint venv

demo: $(VENV)/ready
	$(BIN)/python examples/demo.py

test: $(VENV)/ready
	$(BIN)/python -m pytest -n 2 -m "not gpu and not slow"
	$(BIN)/python -m pytest -n 2 -m "gpu and not slow"

test-all: $(VENV)/ready
	$(BIN)/python -m pytest -n 2 -m "not gpu"
	$(BIN)/python -m pytest -n 2 -m gpu
	$(MAKE) test-newest SELECTED=gpu
	$(MAKE) test-oldest

test-newest:
	$(MAKE) test-wheel TORCH=$(NEWEST_TORCH)

test-oldest:
	$(MAKE) test-wheel TORCH=$(OLDEST_TORCH)

# For a CUDA wheel of torch. The null GPU is one card in each process, so the two run side by side.
SELECTED ?= gpu and not slow
test-wheel: $(VENV)/ready-for-tests
	$(BIN)/python -m pytest -n 2 -m "not gpu and not slow" $(SAMPLE)
	$(MAKE) -j2 --output-sync null-h100 null-rtx4090

null-%: $(VENV)/ready-for-tests
	REMAT_NULL_GPU=$* $(BIN)/python -m pytest -m "$(SELECTED)" $(ON_THE_NULL_GPU)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

venv: $(VENV)/ready

# pip would compile on one core. Some packages have files for a newer Python, so compiling may fail. A sample of the
# tests imports too little to gain from it.
$(VENV)/ready: EXTRAS := dev
$(VENV)/ready-for-tests: EXTRAS := test
$(VENV)/ready $(VENV)/ready-for-tests: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch==$(TORCH) $(TRITON_$(TORCH)) --editable ".[$(EXTRAS)]"
	$(if $(filter dev,$(EXTRAS)),$(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true)
	touch $@
