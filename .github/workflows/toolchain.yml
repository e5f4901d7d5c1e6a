# Takes every operator through the pinned Peano and aiecc. It needs no NPU, and runs nothing.
name: NPU toolchain

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compile:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        target: [npu1, npu2]
    env:
      IRON_CACHE_DIR: ${{ github.workspace }}/build/cache
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install xclbinutil
        run: |
          sudo add-apt-repository --yes ppa:amd-team/xrt
          sudo apt-get install --yes libxrt-utils
      - name: Install the library and the pinned wheels
        run: pip install --editable . --requirement requirements-toolchain.txt pytest hypothesis
      - run: iron doctor
      - run: iron compile --all --target "$TARGET" --output build/bundle
      - uses: actions/upload-artifact@v4
        with:
          name: bundle-${{ matrix.target }}
          path: build/bundle
      - name: Try the extreme tilings
        run: pytest tests/npu/test_real.py -m "" -k "$TARGET"
      - name: Keep the logs of failed builds
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs-${{ matrix.target }}
          path: build/cache/iron-failed-*.log
          if-no-files-found: ignore
