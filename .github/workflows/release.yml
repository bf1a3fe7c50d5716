# The release profile: one job for each family, gated against the last sweep that passed.
name: Release sweep

on:
  workflow_dispatch:

permissions:
  actions: read
  contents: read

jobs:
  sweep:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        family: [projection, normalization, tiling, clipping, kfac, accumulation]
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
      - name: Fetch this family's report from the last sweep that passed
        env:
          GH_TOKEN: ${{ github.token }}
          FAMILY: ${{ matrix.family }}
        run: |
          last=$(gh run list --workflow release.yml --status success --limit 1 \
            --json databaseId --jq '.[0].databaseId // empty')
          if [ -z "$last" ] || ! gh run download "$last" --name "report-$FAMILY" --dir baseline; then
            echo "::warning::There is no baseline, so this sweep must conform by itself."
          fi
      - name: nox
        env:
          FAMILY: ${{ matrix.family }}
        run: |
          baseline=()
          if [ -d baseline ]; then baseline=(--baseline baseline); fi
          nox -s release -- --family "$FAMILY" "${baseline[@]}"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.family }}
          path: gradoracle-report/release

  merge:
    needs: sweep
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -c constraints.txt .
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          path: parts
      # Status 1 is a failing cell, which the sweep's gate has already judged.
      - run: gradoracle report parts/* --out merged || [ $? -eq 1 ]
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gradoracle-report
          path: merged
