# The same make targets as .ci/run, one job each.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }} ${{ matrix.args }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: lint lint-ci docs test-unit test
          - target: test-slow
          - target: test-gpu GPUS=simulated
            args: -m gpu_sample
          # One stack a job, since both do not fit on a runner's disk.
          - target: test-versions
            args: --short --only=oldest
          - target: test-versions
            args: --short --only=newest
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install Slurm, sshd and Kubernetes' control plane
        run: sudo env "PATH=$PATH" bash .ci/install
      - name: Make .venv, with the CPU build of torch that the simulated device needs
        run: make venv
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - name: Run, as root for the network namespaces
        run: sudo env "PATH=$PATH" CI=true make ${{ matrix.target }} ARGS="${{ matrix.args }}"
