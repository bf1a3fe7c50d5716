# Copy this to .github/workflows/ in your library's repository, and edit the three lines in `env`.
# It checks the base of a pull request and then its head, and fails if the head is worse.
name: Gradients

on:
  pull_request:

permissions:
  contents: read

env:
  # The repository that you take gradoracle from, and a commit or tag of it.
  GRADORACLE_REPOSITORY: OWNER/gradoracle
  GRADORACLE_REF: main
  # A built-in backend's name, or MODULE:OBJECT for an adapter that your package installs.
  BACKEND: deepspeed

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          path: head
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          repository: ${{ env.GRADORACLE_REPOSITORY }}
          ref: ${{ env.GRADORACLE_REF }}
          path: suite
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # A run's status 1 is a failing cell. Whether that is new is for the gate to say.
      - name: Check the base
        run: |
          pip install ./suite ./base
          GITHUB_STEP_SUMMARY='' gradoracle run --backend "$BACKEND" --out reports/base \
            || [ $? -eq 1 ]
      - name: Check the head
        run: |
          pip install ./head
          pip install --force-reinstall --no-deps ./head
          gradoracle run --backend "$BACKEND" --baseline reports/base --out reports/head \
            || [ $? -eq 1 ]
      - name: Gate
        run: gradoracle gate reports/base reports/head

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gradoracle-reports
          path: reports
