"""The comparison that the self-test, and an NPU's first run of an image, rely on."""

import numpy as np
import pytest
from support.numerics import BF16, E4M3, E5M2, F16, F32, cast

from iron.formats import QuantizedWeight
from iron.operators import (
    ConvertFP8,
    DequantI32,
    DequantWeight,
    DynamicInt8Matmul,
    QuantizeI8,
    Verdict,
    WeightOnlyMatmul,
)
from iron.operators.common.accuracy import lean, ulps, worst_ratio

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("dtype", "actual", "expected", "distance"),
    [
        (BF16, 1 + 2**-7, 1, 1),
        (BF16, 2 - 2**-7, 2 + 2**-6, 2),
        (F16, 1 + 3 * 2**-10, 1, 3),
        (F32, -1, -1 - 2**-23, 1),
        (F16, -(2**-24), 2**-24, 2),
        (F16, 0, 2**-24, 1),
        (F16, INF, 65504, 1),
        (BF16, -0.0, 0, 0),
        (E4M3, -0.0, 0, 1),
        (E5M2, 0, -0.0, 1),
        (E4M3, 0, 2**-9, 1),
        (BF16, 0, 2**-127, 0),
        (BF16, 0, 2**-126 + 2**-133, 129),
        (BF16, 2**-133, 0, 1),
        (BF16, NAN, -NAN, 0),
        (BF16, NAN, INF, INF),
        (E4M3, 448, NAN, INF),
        (np.int8, -128, 127, 255),
        (np.uint8, 0, 255, 255),
        (np.int32, -(2**31), 2**31 - 1, 2**32 - 1),
    ],
)
def test_distances(dtype, actual, expected, distance):
    assert ulps(cast([1, actual], dtype), cast([1, expected], dtype)) == distance
    assert ulps(cast(actual, dtype), cast(expected, dtype)) == distance


def test_other_shapes_and_dtypes_are_infinitely_far():
    zeros = np.zeros(4, F16)
    assert ulps(zeros, zeros[None]) == ulps(zeros, zeros.view(BF16)) == INF
    assert ulps(zeros[:0], zeros[:0]) == 0


def test_worst_ratio():
    assert worst_ratio(np.array([1.0, 3.0]), np.array([4.0, 2.0])) == 1.5
    assert worst_ratio(np.array([0.0, NAN]), 1) == INF
    assert worst_ratio(np.zeros(0), 1) == 0


def test_a_verdict():
    assert [Verdict(worst, 1, "ulp").ok for worst in (1, 1.001, NAN)] == [True, False, False]
    assert str(Verdict(2, 1, "ulp")) == "2 ulp (allowed: 1)"


def test_what_is_allowed_follows_the_inputs():
    def allowed(op, *inputs):
        return op.check(op.reference(*inputs), *inputs).allowed

    small, x = np.full(32, 1 - 2**16, np.int32), np.ones(4, BF16)
    assert allowed(DequantI32(), small, x[:1]) == 0
    assert allowed(DequantI32(), small - 1, x[:1]) == allowed(DequantI32(), small, np.ones(1, F32)) == 1
    assert [allowed(ConvertFP8(dtype), x, 0.3) for dtype in ("e4m3", "bf16", "f32")] == [1, 1, 2]
    assert allowed(ConvertFP8("f32"), x, -0.25) == 0
    op = DequantWeight()
    assert [allowed(op, *op.example((2, 128), scales=s)) for s in ("f16", "bf16", "f32")] == [0, 0, 1]


def test_quantize_i8_is_held_to_0_51_of_a_step():
    scales, codes = np.ones(1, F32), np.array([127, 1], np.int8)
    for value, ok in [(0.495, True), (0.48, False)]:
        assert QuantizeI8().check((codes, scales), np.array([127, value], F32)).ok == ok


@pytest.mark.parametrize("operator", [WeightOnlyMatmul, DynamicInt8Matmul])
@pytest.mark.parametrize("k", [128, 14336, 53248])
def test_a_matmul_check_refuses_3_percent_at_any_depth(operator, k):
    op = operator()
    x, packed = op.example((32, k))
    y = op(x, packed)
    assert op.check(y, x, packed).ok
    assert not op.check(cast(y.astype(F32) * 0.97, BF16), x, packed).ok


@pytest.mark.parametrize("operator", [WeightOnlyMatmul, DynamicInt8Matmul])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_matmul_check_accepts_roundings_that_all_fall_one_way(operator, rows):
    """Every x is just short of a tie, and the sums cancel, so the error dwarfs the result."""
    op, half = operator(), 2048
    x = np.tile(np.repeat(cast([1 + 2**-8 - 2**-20, 1], F32), half), (rows, 1))
    dense = np.repeat(cast([1, -1], F32), half) * np.linspace(1, 2, 32, dtype=F32)[:, None]
    packed = op.repack(QuantizedWeight.quantize(dense, "int8"))
    assert op.check(op(x, packed), x, packed).ok


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_fp8_from_a_scale_that_is_3_percent_off_is_refused(dtype):
    op = ConvertFP8(dtype)
    x, scale = op.example((4, 64))
    assert not op.check(op.reference(x, scale * 1.03), x, scale).ok


def test_lean_counts_errors_to_one_side():
    exact = np.resize([1.0, -1.0], 1024)
    step = np.resize([2**-7, 2**-7, 0, 0], 1024)
    assert lean(cast(exact - step, BF16), cast(exact, BF16)) == 0.5
    assert lean(cast(exact * (1 - step), BF16), cast(exact, BF16)) == 0.5
    assert (
        lean(cast(exact + np.resize([2**-7, 2**-7, -(2**-7), -(2**-7)], 1024), BF16), cast(exact, BF16)) == 0
    )
    assert lean(cast(exact - 2**-23, F32), cast(exact, F32)) == 0
