"""What WeightOnlyMatmul and DynamicInt8Matmul compute, against `QuantizedWeight.dequantize` in float64."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import golden
from support.arrays import layouts
from support.numerics import (
    BF16,
    F16,
    F32,
    WIDE,
    assert_identical,
    assert_ulps,
    cast,
    leading_axes,
    normal,
    relative_l2,
    seeds,
    wide,
)
from support.weights import (
    FORMATS,
    INTEGER_FORMATS,
    LAYERS,
    assert_dynamic_int8,
    assert_weight_only,
    product,
    random_weight,
)

from iron import QuantizedWeight, load_weights
from iron.errors import IronValueError
from iron.limits import MAX_K_INT8
from iron.operators import DynamicInt8Matmul, WeightOnlyMatmul
from iron.operators.matmul import packed as packing

pytestmark = pytest.mark.variants

PROMISES = {WeightOnlyMatmul: assert_weight_only, DynamicInt8Matmul: assert_dynamic_int8}
ONE_CORE = {"num_aie_columns": 1, "num_channels": 1}  # so that `sim` computes little padding

each_matmul = pytest.mark.parametrize("matmul", PROMISES)
each_design = pytest.mark.parametrize("rows", [1, 9], ids=["gemv", "gemm"])
each_format = pytest.mark.parametrize(
    ("matmul", "kind"),
    [(WeightOnlyMatmul, kind) for kind in FORMATS] + [(DynamicInt8Matmul, kind) for kind in INTEGER_FORMATS],
)


def assert_multiplies(op, x, weight, bias=None):
    y = op(x, op.repack(weight, bias))
    PROMISES[type(op)](y, x, weight, bias)
    return y


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_golden_checkpoints(name, place):
    weights, expected = load_weights(golden.checkpoint(name)), golden.expected(name)
    weight_only, dynamic = (matmul(num_aie_columns=2, **place) for matmul in PROMISES)
    for layer in LAYERS:
        weight, dense = weights[layer], expected[f"{layer}.weight"]
        for rows in (2, 12):
            x = normal((rows, weight.shape[1]), BF16)
            y = assert_multiplies(weight_only, x, weight)
            assert relative_l2(y, product(x, weight)[0]) < 0.005
            assert relative_l2(y, wide(x) @ wide(dense).T) < 0.005
            if weight.scheme.startswith("int"):
                assert_multiplies(dynamic, x, weight)
            else:
                with pytest.raises(IronValueError, match=f"{weight.scheme}.*WeightOnlyMatmul"):
                    dynamic.repack(weight)


@each_format
@settings(max_examples=12)
@given(
    m=st.sampled_from([3, 1, 2, 0, 8, 31, 33, 128, 129, 260]),
    n=st.integers(0, 300),
    k=st.integers(0, 600),
    has_bias=st.booleans(),
    seed=seeds,
)
def test_any_shape(matmul, kind, place, m, n, k, has_bias, seed):
    weight, bias = random_weight((n, k), **FORMATS[kind], seed=seed), normal(n) if has_bias else None
    assert_multiplies(
        matmul(**place, num_aie_columns=2, num_channels=2), normal((m, k), BF16, seed), weight, bias
    )


@each_matmul
@pytest.mark.parametrize("dtype", WIDE.values(), ids=WIDE)
@settings(max_examples=12)
@given(leading_axes, st.sampled_from(["int4 g128", "int8"]), layouts, seeds)
def test_any_rank_dtype_and_layout(matmul, dtype, place, rows, kind, layout, seed):
    weight, bias = random_weight((45, 200), **FORMATS[kind]), normal(45, dtype)
    op, x = matmul(**place, **ONE_CORE), normal((*rows, 200), dtype, seed)
    PROMISES[matmul](op(layout(x), op.repack(weight, layout(bias))), x, weight, bias)


@each_format
@each_design
def test_each_weight_meets_its_own_activation(matmul, kind, rows, place):
    """With one term in each sum, a misplaced weight cannot hide within the bound."""
    weight, op = random_weight((70, 290), **FORMATS[kind]), matmul(**place, **ONE_CORE)
    packed, x = op.repack(weight), np.eye(290, dtype=BF16)
    y = op(x, packed) if rows > 1 else np.stack([op(row, packed) for row in x])
    assert_ulps(y, weight.dequantize(BF16).T, 1)


@each_format
@each_design
@pytest.mark.first(3)
def test_a_long_sum_with_outliers(matmul, kind, rows, place):
    weight, op = random_weight((32, 14336), **FORMATS[kind]), matmul(**ONE_CORE, **place)
    x = normal((rows, 14336), BF16)
    x[0, 5::2000] *= 1000
    y, exact = assert_multiplies(op, x, weight), product(x, weight)[0]
    assert matmul is DynamicInt8Matmul or max(map(relative_l2, y, exact)) < 0.005


@each_design
@pytest.mark.parametrize("dtype", WIDE.values(), ids=WIDE)
@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8", "mxfp8", "mxfp4"])
def test_relative_l2_error_when_activations_have_a_mean(scheme, dtype, rows, place):
    """A zero point that is taken out after the sum would cancel badly here."""
    weight = QuantizedWeight.quantize(normal((32, 2048)) / 50, scheme)
    x, op = cast(normal((rows, 2048), seed=1) + 20, dtype), WeightOnlyMatmul(**place, **ONE_CORE)
    assert relative_l2(assert_multiplies(op, x, weight), product(x, weight)[0]) < 0.005


@each_matmul
@each_design
def test_sums_stay_in_f32(matmul, rows, on):
    """Equal terms: a bf16 sum would stop growing after 256 of them."""
    k = 14336
    codes, scales = np.full((3, k // 2), 0x99, np.uint8), np.ones((3, k // 128), F16)
    op, x = matmul(**ONE_CORE, **on), np.full((rows, k), 127, F32)
    y = op(x, op.repack(QuantizedWeight((3, k), "int4", codes, scales, None, 128)))
    assert_identical(y, np.full((rows, 3), 127 * k, F32))


@each_format
@each_design
def test_weights_that_are_zero_give_exactly_zero(matmul, kind, rows, place):
    weight = random_weight((8, 256), **FORMATS[kind])
    zeros = None if weight.zeros is None else np.full_like(weight.zeros, 7)
    byte = 0 if zeros is None else 0x77 if weight.scheme == "int4" else 7
    codes = np.full(weight.codes.shape, byte, np.uint8).view(weight.codes.dtype)
    op, x = matmul(**place, **ONE_CORE), cast(np.exp(8 * normal((rows, 256))), BF16)
    assert not wide(op(x, op.repack(replace(weight, codes=codes, zeros=zeros)))).any()


@each_matmul
@each_design
@pytest.mark.parametrize("order", [None, "shuffled", "uneven"])
def test_any_group_size_and_order(matmul, rows, order, place):
    op = matmul(**place, **ONE_CORE)
    for scheme, sizes in [("int4", (1, 7, 16, 48, 64, 96, 160, 256, 1000, -1)), ("int8", (32, 128, 200, -1))]:
        for group_size in sizes:
            for k in (50, 384, 517):
                weight = random_weight((9, k), scheme, group_size, order=order)
                assert_multiplies(op, normal((rows, k), BF16), weight, normal(9))


@each_matmul
@each_design
@pytest.mark.parametrize("kind", ["int4 g128", "int8"])
@pytest.mark.parametrize(
    ("dtype", "scale", "size_of_x"),
    [
        (F16, 6e-8, 1),
        (F16, -60000, 1),
        (BF16, 1e-25, 1e20),
        (F32, 1e25, 1e-20),
        (F32, 1e-12, 1e-12),
        (F32, 0, 1),
    ],
    ids=str,
)
def test_extreme_scales_and_activations(matmul, rows, kind, dtype, scale, size_of_x, place):
    weight = random_weight((8, 256), **FORMATS[kind])
    weight = replace(weight, scales=np.full(weight.scales.shape, scale, dtype))
    assert_multiplies(matmul(**place, **ONE_CORE), cast(normal((rows, 256)) * size_of_x, BF16), weight)


@each_design
@pytest.mark.parametrize("kind", ["mxfp8", "mxfp4"])
def test_mx_scale_bytes(kind, rows, place):
    scales = np.r_[30:230, 255].astype(np.uint8)[:, None]
    weight = replace(random_weight((len(scales), 32), **FORMATS[kind]), scales=scales)
    op, x = WeightOnlyMatmul(**place, **ONE_CORE), normal((rows, 32), BF16)
    y = op(x, op.repack(weight))
    assert np.isnan(wide(y[:, -1])).all()
    assert_weight_only(
        y[:, :-1], x, replace(weight, shape=(200, 32), codes=weight.codes[:-1], scales=scales[:-1])
    )


@each_format
@pytest.mark.parametrize("rows", [2, 9], ids=["gemv", "gemm"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_activation_spoils_its_row_alone(matmul, kind, rows, value, place):
    weight, op = random_weight((8, 200), **FORMATS[kind]), matmul(**place, **ONE_CORE)
    x = normal((rows, 200), BF16)
    x[0, 199] = value
    y = op(x, op.repack(weight))
    assert not np.isfinite(wide(y[0])).any()
    PROMISES[matmul](y[1:], x[1:], weight)


@each_matmul
@each_design
@pytest.mark.parametrize("kind", ["int4 g128", "int8"])
def test_a_non_finite_scale_spoils_its_channel_alone(matmul, rows, kind, place):
    weight, op = random_weight((8, 200), **FORMATS[kind]), matmul(**place, **ONE_CORE)
    scales, x = weight.scales.copy(), normal((rows, 200), BF16)
    scales[:2, -1] = np.nan, np.inf
    y = op(x, op.repack(replace(weight, scales=scales)))
    assert not np.isfinite(wide(y[:, :2])).any()
    assert_identical(y[:, 2:], op(x, op.repack(weight))[:, 2:])


@each_matmul
@each_design
def test_fp16_results_overflow_and_underflow_gradually(matmul, rows, place):
    op = matmul(**ONE_CORE, **place)
    bias = np.array([1e5, -1e5, 65504, 2.0**-24, -3 * 2.0**-20, 1 + 2.0**-11, np.inf, np.nan])
    y = op(np.zeros((rows, 128), F16), op.repack(random_weight((8, 128)), bias))
    assert_ulps(y, cast(np.tile(bias, (rows, 1)), F16))


@each_matmul
@pytest.mark.parametrize(("columns", "channels"), [(1, 4), (2, 3), (3, 1), (3, 4)])
def test_any_grid_and_tile_size(matmul, columns, channels, place):
    op = matmul(**place, tile_size=12288, num_aie_columns=columns, num_channels=channels)
    for rows in (2, 19):
        assert_multiplies(op, normal((rows, 900), BF16), random_weight((200, 900)), normal(200))


@each_matmul
@each_design
@pytest.mark.parametrize("rounds", [64, 65, 129, 200])
def test_more_rounds_than_one_transfer_repeats(matmul, rows, rounds, place):
    n = 128 * rounds - 69
    op = matmul(**place, num_aie_columns=2, num_channels=1)
    assert_multiplies(op, normal((rows, 128), BF16), random_weight((n, 128)), normal(n))


@each_matmul
@each_design
def test_a_weight_too_large_for_one_step(matmul, rows, place, monkeypatch):
    monkeypatch.setattr(packing, "_SLAB_BYTES", 1 << 15)
    op, weight = matmul(**place, num_aie_columns=3, num_channels=1), random_weight((700, 256))
    x = normal((rows, 256), BF16)
    assert len(op.repack(weight).slabs) > 1
    assert_multiplies(op, x, weight, normal(700))


@each_matmul
def test_more_rows_than_one_step_takes(matmul):
    assert_multiplies(matmul(), normal((8193, 32), BF16), random_weight((64, 32)))


@pytest.mark.parametrize("n", [1 << 17, (1 << 20) + 64])
def test_rows_of_the_result_that_are_further_apart_than_a_stride_reaches(n):
    x, weight = normal((19 if n < 1 << 20 else 3, 32), F32), random_weight((n, 32), group_size=32)
    assert_multiplies(WeightOnlyMatmul(), x, weight)


def test_int8_sums_that_would_overflow_an_int32(place):
    k = MAX_K_INT8 + 10000
    weight = QuantizedWeight.from_int8(np.full((2, k), -128, np.int8), 0.5)
    assert_multiplies(DynamicInt8Matmul(**place, **ONE_CORE), np.ones((1, k), BF16), weight)
