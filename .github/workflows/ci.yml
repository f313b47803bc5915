name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.8.0", "2.13.0"] # the oldest and the newest that twin8 supports
    env:
      TWIN8_TORCH: ${{ matrix.torch }}
      # A peer that the tests compare with may not install beside the oldest.
      TWIN8_REQUIRE_TOOLCHAINS: ${{ matrix.torch == '2.8.0' && '0' || '1' }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run

  # The GPU jobs need self-hosted runners with that vendor's PyTorch. Turn each on with its
  # repository variable. They never run a pull request, whose code anyone may have written.
  cuda:
    if: github.event_name == 'push' && vars.HAS_CUDA_RUNNER == 'true'
    runs-on: [self-hosted, linux, cuda]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ci/gpu
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: cuda-reports
          path: build/reports

  rocm:
    if: github.event_name == 'push' && vars.HAS_ROCM_RUNNER == 'true'
    runs-on: [self-hosted, linux, rocm]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ci/gpu
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: rocm-reports
          path: build/reports
