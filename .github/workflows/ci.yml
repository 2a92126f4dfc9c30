name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # weekly, since a new release of a dependency can break an unchanged tree

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    name: Linux, with the GPU layers
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: bash .ci/run

  # These call pytest, since Windows has no make. The tools of tests/gpu are for Linux only.
  without-gpu-layers:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: macOS, os: macos-latest, newest: false }
          - { name: Windows, os: windows-latest, newest: false }
          - { name: "Newest PyMC, Numba and nutpie", os: ubuntu-latest, newest: true }
    # Another project's release must not block a pull request. It fails the weekly run.
    continue-on-error: ${{ matrix.newest && github.event_name != 'schedule' }}
    env:
      UV_SYSTEM_PYTHON: 1
      OMP_NUM_THREADS: 1
      OPENBLAS_NUM_THREADS: 1
      PYTEST_ADDOPTS: --ignore tests/gpu -n auto --dist loadfile --no-loadscope-reorder
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python -m pip install --constraint constraints.txt uv
      - run: uv pip install --constraint constraints.txt --editable ".[dev]"
      - name: Upgrade past the caps in pyproject.toml
        if: matrix.newest
        run: uv pip install --upgrade pymc pytensor numba nutpie
      - name: Quick tests
        run: python -m pytest -m "not slow"
      - name: Slow tests
        if: ${{ !cancelled() }}
        run: python -m pytest -m slow

  versions:
    name: With ${{ matrix.with }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        with: [floors, pymc-marketing, pymc-extras, "bambi[nutpie]"]
    # As above, another project's release fails only the weekly run.
    continue-on-error: ${{ matrix.with != 'floors' && github.event_name != 'schedule' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test-versions WITH="${{ matrix.with }}"
