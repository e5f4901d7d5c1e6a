# Takes every operator and some models through the pinned Peano and aiecc. It needs no NPU, and runs nothing.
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
        run: pip install --editable . --requirement requirements-toolchain.txt pytest hypothesis gguf
      - run: iron doctor
      - name: Compile every operator
        run: |
          mkdir -p build/sizes
          iron compile --all --target "$TARGET" --output build/bundle --json > build/sizes/operators.json
      - name: Compile the images of models with real shapes
        if: ${{ !cancelled() }}
        run: |
          PYTHONPATH=tests python -m support.real_shapes build/models
          status=0
          for model in build/models/*.gguf; do
            iron compile --model "$model" --target "$TARGET" --output build/bundle --json \
              > "build/sizes/$(basename "$model" .gguf).json" || status=1
          done
          exit $status
      - name: Publish each image's largest core, and what had to be given up
        if: ${{ !cancelled() }}
        run: |
          {
            echo "| For | Image | Program bytes | Stack bytes |"
            echo "|---|---|--:|--:|"
            jq -r '.sizes[] | [input_filename, .image, ([.cores[].program] | max), ([.cores[].stack] | max)]
              | "| " + (map(tostring) | join(" | ")) + " |"' build/sizes/*.json
            echo
            iron doctor --target "$TARGET" --json | jq -r '.findings[] | select(.name == "given up") | "- " + .detail'
          } >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: sizes-${{ matrix.target }}
          path: build/sizes
      - uses: actions/upload-artifact@v4
        with:
          name: bundle-${{ matrix.target }}
          path: build/bundle
      - name: Try the extreme tilings
        run: pytest tests/npu/test_real.py -m "" -k "$TARGET"
      - name: Keep the logs of failed builds
        if: ${{ !cancelled() }} # The ladder may have got past some.
        uses: actions/upload-artifact@v4
        with:
          name: logs-${{ matrix.target }}
          path: build/cache/iron-failed-*.log
          if-no-files-found: ignore
