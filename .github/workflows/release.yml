# Makes the distributions, and leaves them among the run's artifacts. It uploads to no index.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  distributions:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install build cibuildwheel==4.4.0
      - run: pyproject-build --sdist --outdir dist
      # pyproject.toml says which wheels, and how each is tested.
      - run: cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v7
        with:
          name: distributions
          path: |
            dist/*.tar.gz
            wheelhouse/*.whl
          if-no-files-found: error
