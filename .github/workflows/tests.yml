# The tests on real machines of each kind. .ci/run only emulates those that are not x86-64 Linux.
name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-24.04, python: "3.14" }
          - { system: ubuntu-24.04-arm, python: "3.12", pins: "numpy==1.26.4 scipy==1.11.4" }
          - { system: ubuntu-24.04-arm, python: "3.14" }
          - { system: macos-15, python: "3.13" }
          - { system: windows-2025, python: "3.13" }
          - { system: windows-11-arm, python: "3.13" }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install from wheels alone
        run: python -m pip install --only-binary ":all:" --editable ".[plot,test-core]" ${{ matrix.pins }}
      - run: factree solve examples/streets.g2o
      - run: python -m pytest --numprocesses=logical --dist=worksteal
