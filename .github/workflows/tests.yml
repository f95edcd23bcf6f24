# The README's test command on each kind of GPU driver, and the wheels. `cargo xtask systems` lints this file.
name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: "0"

jobs:
  test:
    name: test (${{ matrix.driver }})
    strategy:
      fail-fast: false
      matrix:
        include:
          # The test command installs Mesa's software driver.
          - { system: ubuntu-24.04, driver: vulkan }
          - { system: macos-15, driver: metal }
          # The runner has no GPU, so the adapter is DX12's software one, WARP.
          - { system: windows-2025, driver: dx12 }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    env:
      WGPU_BACKEND: ${{ matrix.driver }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup default 1.94.0
      - run: cargo xtask test

  wheel:
    name: wheel (${{ matrix.system }})
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: "2_28"
          rust-toolchain: 1.94.0
      - name: Run a model with the wheel
        run: |
          python -m pip install dist/*.whl
          python -m unspool run tests/data/lstm.safetensors --input tests/data/batch.npz --output results.npz
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.system }}
          path: dist/*.whl
          if-no-files-found: error
