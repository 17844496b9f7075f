name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session:
          - lint
          - types
          - tests(torch='2.11')
          - tests(torch='2.16')
          - triton
          - executorch
          - from_git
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
