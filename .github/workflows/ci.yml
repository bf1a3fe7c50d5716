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
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        sessions: [lint typecheck browser, tests, quick]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: pip install -c constraints.txt nox
      - name: nox
        env:
          SESSIONS: ${{ matrix.sessions }}
        run: |
          read -ra sessions <<< "$SESSIONS"
          nox -s "${sessions[@]}"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && matrix.sessions == 'quick' }}
        with:
          name: gradoracle-report
          path: gradoracle-report/quick
