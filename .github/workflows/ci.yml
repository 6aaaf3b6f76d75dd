name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  no-gpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        part: [core, arm, cuda, rocm, sycl]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.part == 'rocm' || matrix.part == 'sycl'
      - run: sudo apt-get update -qq && sudo apt-get install -qq -y --no-install-recommends g++-aarch64-linux-gnu qemu-user
        if: matrix.part == 'arm' # .ci/run would install them, but only as root
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/strata-ci/home
            ~/.cache/libsycl_cache
          key: ${{ matrix.part }}-${{ hashFiles('backends/**', 'strata_core/backend/**') }}
          restore-keys: ${{ matrix.part }}-
      - run: .ci/run ${{ matrix.part }}
        env:
          CI_TYPES: all # each part has a runner to itself, and so the time

  # Optional: set the repository variable GPU_RUNNERS to the labels of your own runners, as in ["cuda", "rocm"].
  # Each has its vendor's prerequisites installed. They never run code from a pull request.
  gpu:
    if: vars.GPU_RUNNERS != '' && github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.GPU_RUNNERS || '["none"]') }}
    runs-on: [self-hosted, "${{ matrix.backend }}"]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: make test GPU=${{ matrix.backend }}
        env:
          STRATA_TEST_BACKENDS: ${{ matrix.backend }}
