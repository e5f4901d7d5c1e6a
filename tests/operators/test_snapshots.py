"""Small designs that aiecc accepted.

To renew them after a change, put mlir-aie's aiecc on PATH and run
`IRON_UPDATE_SNAPSHOTS=1 pytest tests/operators/test_snapshots.py`. Only text that aiecc accepts is written.
"""

import os
import subprocess
from pathlib import Path

import pytest
from support.registry import example

from iron.backends.npu import build
from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.toolchain import find_mlir_aie
from iron.operators import (
    Attention,
    CombineBackwardMX,
    DequantI32,
    DynamicInt8Matmul,
    QuantizeI8,
    WeightOnlyMatmul,
)

FOLDER = Path(__file__).parent / "snapshots"
MLIR_AIE = find_mlir_aie()
SNAPSHOTS = {
    "dequant_i32_bf16": (DequantI32, "npu1"),
    "combine_backward_mx": (CombineBackwardMX, "npu2"),
    "quantize_i8": (QuantizeI8, "npu1"),
    "weight_only_gemv": (WeightOnlyMatmul, "npu2"),
    "int8_gemm": (DynamicInt8Matmul, "npu2"),
    "attention": (Attention, "npu1"),
}


def assert_aiecc_accepts(text, folder):
    assert not isinstance(MLIR_AIE, Obstacle), "this needs mlir-aie's aiecc"
    (folder / "design.mlir").write_text(text)
    command = build.aiecc_command(MLIR_AIE.root, folder, build.INSTRUCTION_FLAGS)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    assert (folder / build.INSTRUCTIONS).stat().st_size > 0


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_the_text_is_the_one_that_aiecc_accepted(name, tmp_path):
    (operator, device), path = SNAPSHOTS[name], FOLDER / f"{name}.mlir"
    op, inputs = example(operator, (64, 256), target=device, num_aie_columns=1, num_channels=1)
    text = op.mlir(*inputs)
    if os.environ.get("IRON_UPDATE_SNAPSHOTS"):
        assert_aiecc_accepts(text, tmp_path)
        path.write_text(text)
    assert text == path.read_text(), "the top of this file says how to renew a snapshot"


@pytest.mark.skipif(isinstance(MLIR_AIE, Obstacle), reason="needs mlir-aie's aiecc")
@pytest.mark.parametrize("name", SNAPSHOTS)
def test_the_installed_aiecc_accepts_it(name, tmp_path):
    assert_aiecc_accepts((FOLDER / f"{name}.mlir").read_text(), tmp_path)
