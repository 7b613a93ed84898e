name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.12"]
        versions: [-c constraints.txt]
        include:
          - os: ubuntu-latest # the oldest that are supported
            python: "3.11"
            versions: '"torch==2.11.*" "transformers==5.17.*"'
          - os: ubuntu-latest # the newest
            python: "3.13"
            versions: --upgrade
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: pip install ${{ matrix.versions }} -e ".[dev]"
      - run: pytest -q -n 2 --dist loadfile --no-loadscope-reorder

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: make lint
