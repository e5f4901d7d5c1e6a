"""The comparison that the self-test, and an NPU's first run of an image, rely on."""

import numpy as np
import pytest
from support.numerics import BF16, E4M3, E5M2, F16, F32, cast

from iron.operators import ConvertFP8, DequantI32, DequantWeight, QuantizeI8, Verdict
from iron.operators.common.accuracy import ulps, worst_ratio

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
