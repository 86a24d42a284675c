PYTHON ?= python3
VENV ?= .venv
PYTHONS ?= python3.11 python3.12 python3.13
SEEDS ?= cpu 0 3000
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# The installer is spared compiling every module, so Python must keep those that it imports.
unexport PYTHONDONTWRITEBYTECODE

OLDEST_TRITON := $(VENV)/triton-3.6.0
OLDEST_TORCH := $(VENV)/torch-2.11.0

# uv installs the tests' packages in a quarter of pip's time. It reads none of pip's settings, so
# those that say where packages are, such as a CPU build of torch, are handed on.
from_pip = $(shell $(BIN)/python -m pip config list | \
	sed -nE "s/^[^=]*\.$(1)='(.+)'/\1/p" | sed 's/\\n/ /g' | head -n 1)
UV_INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python --prerelease disallow \
	$(foreach key,index-url find-links constraint,$(addprefix --$(key)=,$(call from_pip,$(key))))

ARM_PYTHON := $(VENV)/arm/usr/bin/emulated
ARM_TESTS := $(addprefix convert/test_,cast cast_exact quantize block_schemes) \
	matmul/test_matmul matmul/test_integer_products optimizers/test_steps test_fuzz

WINDOWS_PYTHON := $(VENV)/windows/emulated
WINDOWS_TESTS := $(addprefix backends/cpu/test_,runtime faults) \
	$(addprefix checkpoints/test_,gguf load save) \
	$(addprefix ops/convert/test_,cast cast_exact quantize block_schemes layouts) \
	$(addprefix ops/functions/test_,fuse reductions ufuncs) \
	$(addprefix ops/,matmul/test_matmul matmul/test_integer_products optimizers/test_steps) \
	ops/test_attention ops/test_fuzz
# The safetensors that runs under Wine lacks some dtypes, and torch crashes there when it raises.
NOT_UNDER_WINE := FP8-e8m0 or FP8-fp4 or plain_narrow_tensors or everything_comes_back \
	or (too_large_a_result and torch)

.PHONY: demo docs lint fuzz bench bench-page gpu-test gpu-bench gpu-report
.PHONY: test test-quick test-all test-arm test-windows test-install
.PHONY: test-oldest-triton test-oldest-torch

demo: $(VENV)/.with-plot
	$(BIN)/fewbits compare $(MODEL)

# Side by side, so that no core waits for mypy, or for the last test of a run.
test: $(VENV)/.with-test
	$(MAKE) --no-print-directory --jobs 3 lint test-quick test-oldest-triton docs

test-quick: $(VENV)/.with-test
	$(PYTEST) -m "not slow"

# Its output is held back, to keep it out of the other run's.
test-oldest-triton: $(VENV)/.with-test $(OLDEST_TRITON)
	output=$$(PYTHONPATH=$(OLDEST_TRITON) $(BIN)/pytest --quiet tests/backends/gpu \
		-m "every_triton and not slow" 2>&1); status=$$?; printf '\n%s\n' "$$output"; exit $$status

# Downloads 3 GB: the CUDA build, with the oldest Triton.
test-oldest-torch: $(VENV)/.with-test $(OLDEST_TORCH)
	PYTHONPATH=$(OLDEST_TORCH) $(PYTEST) -m "not slow"

test-all: test $(VENV)/.with-test-all
	$(PYTEST) -m slow
	PYTHONPATH=$(OLDEST_TRITON) $(PYTEST) tests/backends/gpu -m "every_triton and slow"

# Needs Debian's qemu-user. It leaves out the tests of the reference, and those that need torch.
test-arm: $(ARM_PYTHON)
	PYTHONPATH=src $(ARM_PYTHON) -m pytest -n auto --maxprocesses 8 -k neon $(ARM_TESTS:%=tests/ops/%.py)

# Needs Debian's wine and wine64, and micromamba. It leaves out the tests that need transformers.
test-windows: $(WINDOWS_PYTHON)
	PYTHONPATH=$(CURDIR)/src $(WINDOWS_PYTHON) -m pytest -m "not slow" \
		-k "not ($(NOT_UNDER_WINE))" $(WINDOWS_TESTS:%=tests/%.py)

# Builds a wheel, and runs it outside the checkout with each of $(PYTHONS).
test-install:
	tests/install.sh $(PYTHONS)

fuzz: $(VENV)/.with-test
	PYTHONPATH=tests:tests/support/gpu $(BIN)/python tests/support/fuzz.py $(SEEDS)

lint: $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual and its API reference into site/. A broken link is an error.
docs: $(VENV)/.with-test
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks --write

# Measures nothing: renders the tables and the chart in docs/ from benchmarks/results.json.
bench-page: $(VENV)/.with-plot
	$(BIN)/python -m benchmarks --render

# These three install nothing: they use the torch, Triton and CuPy that $(PYTHON) has.
gpu-test:
	PYTHONPATH=src $(PYTHON) -m pytest -n auto --maxprocesses 8 tests/backends/gpu --gpu

gpu-bench:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu

# Takes under 8 minutes, and writes gpu-report.json, or $(REPORT).
gpu-report:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu_report $(REPORT)

$(OLDEST_TRITON): | $(BIN)/uv
	$(UV_INSTALL) --no-deps --target $@ triton==3.6.0

$(OLDEST_TORCH): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ torch==2.11.0

$(ARM_PYTHON): | $(BIN)/python
	tests/arm/install.sh $(VENV)/arm $(BIN)/python

$(WINDOWS_PYTHON): | $(BIN)/uv
	tests/windows/install.sh $(VENV)/windows $(BIN)/uv

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile "uv>=0.13,<0.14"

$(VENV)/.with-test: pyproject.toml | $(BIN)/uv
	$(UV_INSTALL) --editable ".[test]"
	touch $@

# Installs the project with one of its extras.
$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
