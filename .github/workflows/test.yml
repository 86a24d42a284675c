name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test

  # Triton has wheels only for Linux, so these leave out the GPU tests. macos-15 is on Arm.
  others:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PYTHONUTF8: "1"  # the tests read the docs
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "uv>=0.13,<0.14"
      - run: uv pip install --system --editable ".[test]"
      - run: fewbits check --device cpu
      - run: pytest -n auto --dist worksteal -m "not slow" --ignore tests/backends/gpu

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - run: python -m pip install dist/*.whl
      - run: fewbits check --device cpu
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
