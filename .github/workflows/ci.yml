name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install "nox[uv]"
      - run: nox --session "tests(torch='$TORCH')"
        env:
          TORCH: ${{ matrix.torch }}

  workflows:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run nox --session workflows --force-venv-backend conda

  others:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, docs, build, triton, executorch, subset, uninstall, from_git]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # from_git clones this checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "nox[uv]"
      - run: nox --session "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
