PYTHON ?= python3
VENV ?= .venv
PYTHONS ?= python3.11 python3.12 python3.13
SEEDS ?= cpu 0 3000
BIN := $(VENV)/bin

# pip is spared compiling every module, so Python must keep those that it imports.
unexport PYTHONDONTWRITEBYTECODE

OLDEST_TRITON := $(VENV)/triton-3.6.0

ARM_PYTHON := $(VENV)/arm/usr/bin/emulated
ARM_TESTS := $(addprefix convert/test_,cast cast_exact quantize block_schemes) \
	matmul/test_matmul optimizers/test_steps test_fuzz

.PHONY: demo test test-all test-arm test-install fuzz lint bench bench-page gpu-test gpu-bench

demo: $(VENV)/.with-plot
	$(BIN)/fewbits compare $(MODEL)

test: lint $(OLDEST_TRITON)
	$(BIN)/pytest -n auto --maxprocesses 8 -m "not slow"
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/pytest -n auto --maxprocesses 8 tests/backends/gpu -m every_triton

test-all: test $(VENV)/.with-test-all
	$(BIN)/pytest -n auto --maxprocesses 8 -m slow

# Needs Debian's qemu-user. It leaves out the tests of the reference, and those that need torch.
test-arm: $(ARM_PYTHON)
	PYTHONPATH=src $(ARM_PYTHON) -m pytest -n auto --maxprocesses 8 -k neon $(ARM_TESTS:%=tests/ops/%.py)

# Builds a wheel, and runs it outside the checkout with each of $(PYTHONS).
test-install:
	tests/install.sh $(PYTHONS)

fuzz: $(VENV)/.with-test
	PYTHONPATH=tests/support/gpu $(BIN)/python tests/support/fuzz.py $(SEEDS)

lint: $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks --write

# Measures nothing: renders docs/performance.md and its chart from benchmarks/results.json.
bench-page: $(VENV)/.with-plot
	$(BIN)/python -m benchmarks --render

# These two install nothing: they use the torch, Triton and CuPy that $(PYTHON) has.
gpu-test:
	PYTHONPATH=src $(PYTHON) -m pytest -n auto --maxprocesses 8 tests/backends/gpu --gpu

gpu-bench:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu

$(OLDEST_TRITON): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ triton==3.6.0

$(ARM_PYTHON): | $(BIN)/python
	tests/arm/install.sh $(VENV)/arm $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with one of its extras.
$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
