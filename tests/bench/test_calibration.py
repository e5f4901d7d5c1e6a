"""The slot counts, against the cycles that mlir-aie reports from the chips for loops of the same work."""

import statistics
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.host_designs import run_design
from support.slots import busiest

from iron.backends import get_backend
from iron.backends.host import profile
from iron.dataflow import Kernel, KernelSource
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid
from iron.program.timing import COMPUTE_FACTOR, NPUS

SOURCE = KernelSource(Path(__file__).parent / "kernels" / "calibration.cc")

CLOCK_HZ = {"npu1": 1.03e9, "npu2": 1.8e9}

# The loop, the NPU, its bound as the slots' widths give it, that slot, and the fewest cycles measured.
# Where a matmul's measurement states no shape, it is taken as 64x32x64, that of mlir-aie's default test.
CALIBRATION = [
    ("scale_int16", "npu1", 64, "S", 72),
    ("multiply_bf16", "npu1", 64, "V", 78),
    ("narrow_f32", "npu1", 128, "A", 144),
    ("matmul_int8", "npu1", 512, "V", 1449),
    ("matmul_bf16", "npu1", 1024, "V", 1881),
    ("zero_floats", "npu2", 256, "S", 262),
    ("narrow_f32", "npu2", 64, "A", 88),
    ("expand_uint4", "npu2", 64, "V", 162),
    ("matmul_int8", "npu2", 256, "V", 605),
    # Each 8 of 512 mmuls spread out two left operands and four right ones, in 2 * 17 + 4 * 8 moves.
    ("matmul_bf16", "npu2", 4224, "M", 5497),
]


def tiles(matrix, rows):
    return matrix.reshape(-1, rows, matrix.shape[1] // 8, 8).swapaxes(1, 2).ravel()


def inputs_and_result(loop):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 1024), np.float32)
    a, b = rng.integers(-8, 8, (64, 32)), rng.integers(-8, 8, (32, 64))
    codes, scales = rng.integers(0, 16, 1024, np.uint8), x[:32].astype(bfloat16)
    short = rng.integers(-1000, 1000, 1024, np.int16)
    return {
        "scale_int16": (short, 3 * short),
        "multiply_bf16": (x.astype(bfloat16), y.astype(bfloat16), x.astype(bfloat16) * y.astype(bfloat16)),
        "narrow_f32": (x, x.astype(bfloat16)),
        "zero_floats": (x, np.zeros(4096, np.float32)),
        "expand_uint4": (codes[::2] | codes[1::2] << 4, scales, codes.astype(bfloat16) * scales.repeat(32)),
        "matmul_int8": (tiles(a, 8).astype("i1"), tiles(b, 8).astype("i1"), tiles(a @ b, 8).astype("i2")),
        "matmul_bf16": tuple(t.astype(bfloat16) for t in (tiles(a, 4), tiles(b, 8), tiles(a @ b, 4))),
    }[loop]


@pytest.mark.parametrize(("loop", "npu", "bound", "slot", "measured"), CALIBRATION)
def test_sim_counts_the_slot_bound(loop, npu, bound, slot, measured):
    *inputs, expected = inputs_and_result(loop)
    result = np.empty_like(expected)
    stream = Stream(Kernel(loop, SOURCE), tuple(x.nbytes for x in inputs), (result.nbytes,))
    with profile() as runs:
        run_design(get_backend("sim", npu), stream_design(stream, Grid(npu, 1, 1), 1), [*inputs, result])
    assert np.array_equal(result, expected)
    (core,) = runs[0].cores.values()
    assert core.cycles == bound
    assert slot in busiest(core.kernels.values())


def test_the_modelled_time_of_these_bounds_is_near_the_chips_and_errs_on_the_slow_side():
    ratios = [
        (COMPUTE_FACTOR * bound / NPUS[npu].clock_hz) / (measured / CLOCK_HZ[npu])
        for _, npu, bound, _, measured in CALIBRATION
    ]
    assert min(ratios) > 1 / 2 and max(ratios) < 2
    assert 1 < statistics.geometric_mean(ratios) < 1.5
