name: Tests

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

jobs:
  quick:
    name: Quick tests on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          # Under CI=true a skipped test fails. Only Linux has a wheel for every extra, so tests may skip elsewhere.
          - os: ubuntu-latest
            extras: dev,onnx,tune,atari,envpool,highway,minigrid,mlflow,panda,ray,trackio,wandb
            no_skips: true
          - os: macos-latest
            extras: dev,onnx,tune
            no_skips: false
          - os: windows-latest
            extras: dev,onnx,tune
            no_skips: false
    defaults:
      run:
        shell: bash
    steps:
      - name: Keep line endings as they are stored
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install a torch without CUDA, and a renderer that needs no display
        if: runner.os == 'Linux'
        run: |
          python -m pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
          sudo apt-get update
          sudo apt-get install --yes libegl1 libgl1 libgl1-mesa-dri
      - name: Install zoo
        run: python -m pip install --constraint constraints.txt --editable '.[${{ matrix.extras }}]'
      - name: Run the quick tests
        run: CI=${{ matrix.no_skips }} python -m pytest --quiet --numprocesses 2 --dist loadfile
