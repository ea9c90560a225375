name: tests
on: [push, pull_request]

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, transformers: "5.27.1" }
          - { os: ubuntu-latest, transformers: "5.17.0" }
          - { os: windows-latest, transformers: "5.27.1" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - if: runner.os == 'Linux'  # the image has Chrome and chromedriver, for the report's tests
        run: |
          sudo apt-get update && sudo apt-get install --yes bubblewrap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - run: python -m pip install transformers==${{ matrix.transformers }}
      - run: python -m pytest --numprocesses=2 --dist=loadfile -m "not (network or vllm)"
