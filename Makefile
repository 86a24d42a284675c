PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

OLDEST_TRITON := $(VENV)/triton-3.6.0

.PHONY: demo test lint bench gpu-test gpu-bench

demo: $(VENV)/.with-plot
	$(BIN)/fewbits compare $(MODEL)

test: lint $(OLDEST_TRITON)
	$(BIN)/pytest -n auto --maxprocesses 8
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/pytest -n auto --maxprocesses 8 tests/gpu -m every_triton

lint: $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks

# These two install nothing: they use the torch, Triton and CuPy that $(PYTHON) has.
gpu-test:
	PYTHONPATH=src $(PYTHON) -m pytest -n auto --maxprocesses 8 tests/gpu --gpu

gpu-bench:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu

$(OLDEST_TRITON): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with one of its extras.
$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
