name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test, python: "3.11" }
          - { target: lowest, python: "3.11" }
          - { target: newest, python: "3.15" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}

  # The quick tests. The slow ones need a C++ compiler and the layout of a POSIX environment.
  others:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    env:
      OMP_NUM_THREADS: "1"
      PYTHONUTF8: "1"
      TORCHSETS_DEVICE: cpu  # Or "auto" would be MPS on macOS.
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install --editable ".[test]"
      - run: pytest --numprocesses auto --dist worksteal -m "not slow"
