"""QuantizeI8, GemmI8, and the pipeline that DequantI32 ends."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import golden
from support.arrays import layouts
from support.numerics import (
    BF16,
    F32,
    WIDE,
    assert_ulps,
    cast,
    every_value,
    leading_axes,
    normal,
    random_bits,
    relative_l2,
    seeds,
    wide,
)

from iron import QuantizedWeight
from iron.errors import IronTypeError, IronValueError
from iron.limits import MAX_K, MAX_K_INT8
from iron.operators import DequantI32, DynamicInt8Matmul, GemmI8, QuantizeI8

pytestmark = pytest.mark.variants

each_dtype = pytest.mark.parametrize("dtype", WIDE.values(), ids=WIDE)


def assert_quantized(result, x):
    codes, scales = result
    assert (codes.dtype, codes.shape) == (np.int8, x.shape)
    amax = np.abs(wide(x)).max(axis=-1, keepdims=True, initial=0)
    assert_ulps(scales, cast(np.maximum(amax / 127, 2.0**-126), F32))
    assert np.abs(codes - wide(x) / scales).max(initial=0) <= 0.51


def exact_product(a, b):
    return (a.astype(np.int64) @ b.astype(np.int64).T).astype(np.int32)


@each_dtype
def test_quantizing_every_value(dtype, place):
    values, op = every_value(dtype), QuantizeI8(**place)
    values = values[np.isfinite(wide(values))]
    for x in (values.reshape(-1, 256), values.reshape(256, -1), values[::37, None]):
        assert_quantized(op(x), x)
    for amax in (1, 127, 1e-4, 60000):
        x = np.append(values[np.abs(wide(values)) < amax], cast(-amax, dtype))
        assert_quantized(op(x), x)


@each_dtype
def test_zero_and_non_finite_rows_leave_their_neighbours_alone(dtype, place):
    x = normal((40, 300), dtype)
    x[1], x[2, 299], x[3, 0] = 0, np.nan, -np.inf
    op = QuantizeI8(**place)
    codes, scales = op(x)
    assert not codes[1:4].any()
    assert 0 < scales[1, 0] < np.inf and np.isnan(scales[2, 0]) and scales[3, 0] == np.inf
    others = np.r_[0, 4:40]
    assert_quantized((codes[others], scales[others]), x[others])
    assert op.check((codes, scales), x).ok


@pytest.mark.parametrize("channels", [1, 2])
@given(leading_axes, st.integers(0, 1500), st.sampled_from(list(WIDE.values())), layouts, seeds)
def test_quantizing_any_shape(channels, place, rows, k, dtype, layout, seed):
    x = normal((*rows, k), dtype, seed)
    assert_quantized(QuantizeI8(num_channels=channels, **place)(layout(x)), x)


def test_the_longest_row(place):
    x = normal((1, MAX_K), BF16)
    x[0, -1] = 9
    assert_quantized(QuantizeI8(**place, num_aie_columns=1)(x), x)


def test_golden_w8a8(on):
    v = golden.vectors("w8a8")
    acc = GemmI8(**on)(v["x.codes"], v["w.codes"])
    assert_ulps(acc, v["acc"])
    y = DequantI32(-1, **on)(acc, v["x.scale"], column_scales=v["w.scale"][:, 0])
    assert_ulps(y, cast(v["y"], BF16), 1)
    assert_quantized(QuantizeI8(**on)(v["x"]), v["x"])
    # The tool divides by 127.5, so its codes differ from ours by a step here and there.
    fused = DynamicInt8Matmul(**on)
    packed = fused.repack(QuantizedWeight.from_int8(v["w.codes"], v["w.scale"]))
    exact = wide(v["x"]) @ (v["w.codes"] * wide(v["w.scale"])).T
    assert relative_l2(fused(v["x"], packed), exact) < 1.25 * relative_l2(v["y"], exact)


@given(st.integers(0, 270), st.integers(0, 300), st.integers(0, 400), layouts, seeds)
def test_multiplying_any_shape(place, m, n, k, layout, seed):
    a, b = random_bits((m, k), np.int8, seed), random_bits((n, k), np.int8, seed + 1)
    op = GemmI8(**place)
    assert_ulps(op(layout(a), layout(b)), exact_product(a, b))
    assert_ulps(op(layout(a), op.repack(layout(b))), exact_product(a, b))


@pytest.mark.parametrize("rows", [(), (2, 3), (2, 0)], ids=str)
def test_multiplying_any_rank(rows, place):
    a, b = random_bits((*rows, 50), np.int8), random_bits((9, 50), np.int8, 1)
    assert_ulps(GemmI8(**place)(a, b), exact_product(a, b))


@pytest.mark.parametrize("k", [14336, MAX_K_INT8])
def test_the_largest_sums_are_exact(k, place):
    a = np.concatenate([np.int8([[-128], [127]]).repeat(k, axis=1), random_bits((1, k), np.int8)])
    op = GemmI8(num_aie_columns=1, num_channels=1, **place)
    assert_ulps(op(a, a), exact_product(a, a))
    assert_ulps(op(a[:2], op.repack(a)), exact_product(a[:2], a))


@pytest.mark.parametrize("rows", [1, 2, 3, 131])
def test_the_pipeline_agrees_with_the_fused_operator(rows, place):
    x, weight = normal((rows, 700), BF16), QuantizedWeight.quantize(normal((77, 700), seed=1), "int8")
    codes, scales = QuantizeI8(**place)(x)
    acc = GemmI8(**place)(codes, weight.codes)
    y = DequantI32(-1, **place)(acc, scales, column_scales=weight.scales[:, 0].astype(F32))
    fused = DynamicInt8Matmul(**place)
    assert_ulps(fused(x, fused.repack(weight)), y, 1)


A = np.zeros((2, 8), np.int8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QuantizeI8()(A), IronTypeError, "float32.*int8"),
        (lambda: QuantizeI8()(np.float32(1)), IronValueError, r"at least 1.*\(\)"),
        (lambda: GemmI8()(A.view(np.uint8), A), IronTypeError, "a must be int8.*uint8"),
        (lambda: GemmI8()(A, A.T), IronValueError, r"\[N, K\].*\(2, 8\) and \(8, 2\)"),
        (lambda: GemmI8().repack(A[0]), IronValueError, r"\[N, K\].*\(8,\)"),
        (lambda: GemmI8()(A, GemmI8().repack(A.T)), IronValueError, r"\(2, 8\) and \(8, 2\)"),
        (lambda: GemmI8()(A, A[0]), IronValueError, r"\(8,\)"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
