name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CPU_TORCH_INDEX: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          # All go on PATH, and the last becomes python3.
          python-version: |
            3.10
            3.11
            3.14t
            3.15
      - run: .ci/run
      - run: .ci/run exhaustive thread
