name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  PYTHON: python

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint

  test:
    name: ${{ matrix.target }}, Python ${{ matrix.python }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test-all, python: "3.11", torch: pinned }
          - { target: test, python: "3.11", torch: "==2.6.0" }
          - { target: test, python: "3.13", torch: ">=2.6" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the programs that some tests skip without
        run: sudo apt-get update && sudo apt-get install --yes espeak-ng fish zsh
      - name: Choose another torch, which brings its own Triton
        if: matrix.torch != 'pinned'
        run: sed -i -e 's/^torch==.*/torch${{ matrix.torch }}/' -e '/^triton==/d' constraints.txt
      - run: make ${{ matrix.target }}

  package:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: runner.os == 'Windows'
        run: choco install make --no-progress
      - run: make package-check
