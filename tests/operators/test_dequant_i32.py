import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import golden
from support.arrays import layouts
from support.numerics import (
    BF16,
    F16,
    F32,
    assert_ulps,
    cast,
    every_value,
    is_subnormal,
    leading_axes,
    normal,
    random_bits,
    seeds,
    wide,
)

from iron.dataflow import COLUMNS
from iron.errors import IronTypeError, IronValueError
from iron.formats.minifloat import round_to
from iron.operators import DequantI32
from iron.operators.dequant_i32_bf16 import op as module

pytestmark = pytest.mark.variants

EXTREMES = [0, 1, -1, 255, 257, 65535, -65535, 65537, 2**24 + 1, 16842753, 2**31 - 1, -(2**31), 1 - 2**31]


def exact(acc, *factors):
    values = wide(acc)
    with np.errstate(invalid="ignore"):
        for factor in factors:
            values = values * wide(factor)
    return round_to(values, BF16)


def small(shape, seed=0):
    return np.random.default_rng(seed).integers(1 - 2**16, 2**16, shape, np.int32)


def test_golden_vectors(on):
    v = golden.vectors("int32_dequant")
    y = DequantI32(**on)(v["x"], v["scales"])
    assert_ulps(y, v["y"], 1)
    assert_ulps(y, exact(v["x"], v["scales"].repeat(32)), 1)


@pytest.mark.parametrize("size", [1024, 2048, 4096, 8192])
@pytest.mark.parametrize("channels", [1, 2])
def test_the_sweep_of_amd_iron_96(size, channels, on):
    acc, scales = small(size), normal(size // 32, BF16)
    for columns in (c for c in (1, 2, 4, 8) if c <= COLUMNS[on["target"]]):
        for tile_size in (None, min(size // (columns * channels), 4096)):
            op = DequantI32(32, num_aie_columns=columns, num_channels=channels, tile_size=tile_size, **on)
            assert_ulps(op(acc, scales), exact(acc, scales.repeat(32)))


def test_every_small_accumulator_is_exact(on):
    acc = np.tile(np.arange(-(2**16), 2**16, dtype=np.int32).clip(1 - 2**16), (4, 1))
    scales = normal((4, 4096), BF16)
    assert_ulps(DequantI32(**on)(acc, scales), exact(acc, scales.repeat(32, axis=1)))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_every_scale_with_extreme_accumulators(dtype, on):
    scales = every_value(dtype)[:: 3 if dtype == BF16 else 11, None]
    scales = np.concatenate([scales, cast([[np.inf], [-np.inf], [np.nan], [0], [-0.0]], dtype)])
    acc = random_bits((len(scales), 32), np.int32) >> np.arange(32, dtype=np.int32)
    acc[:, : len(EXTREMES)] = EXTREMES
    y, expected, kept = DequantI32(**on)(acc, scales), exact(acc, scales), ~is_subnormal(scales)
    assert_ulps(y, expected, 1, where=kept)
    if dtype == BF16:
        assert_ulps(y, expected, where=kept & (np.abs(wide(acc)) < 2**16))


def test_row_and_column_scales_of_any_size(place):
    sizes = [0, 1, -1.7, 1e-37, 3e-25, -1e-20, 1e-8, 1e9, -1e20, 1e30, 3e38, np.inf, -np.inf, np.nan]
    scales = cast(sizes, F32)
    acc = np.broadcast_to(np.int32(EXTREMES)[:, None, None], (len(EXTREMES), len(sizes), len(sizes)))
    rows = np.broadcast_to(scales[:, None], (*acc.shape[:2], 1))
    assert_ulps(DequantI32(-1, **place)(acc, rows, column_scales=scales), exact(acc, rows, scales), 1)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@given(
    rows=leading_axes,
    group=st.sampled_from([1, 3, 8, 32, 48, 64, 96, 128, 384, 4128]),
    count=st.integers(0, 9),
    mode=st.sampled_from(["groups", "rows", "scalar"]),
    columns=st.booleans(),
    layout=layouts,
    seed=seeds,
)
def test_any_shape_and_group(dtype, place, rows, group, count, mode, columns, layout, seed):
    k = group * count
    acc = small((*rows, k), seed)
    scales = normal({"groups": (*rows, count), "rows": (*rows, 1), "scalar": ()}[mode], dtype, seed)
    spread = scales.repeat(group, axis=-1) if mode == "groups" else scales
    op = DequantI32(-1 if mode == "rows" else group, **place)
    if columns:
        by_column = normal(k, dtype, seed + 1)
        y = op(layout(acc), layout(scales), column_scales=layout(by_column))
        assert_ulps(y, exact(acc, spread, by_column), 1)
    else:
        assert_ulps(op(layout(acc), layout(scales)), exact(acc, spread), int(dtype == F32))


@pytest.mark.parametrize(
    "scale", [0.375, 3, np.float64(0.375), np.float32(0.375), BF16.type(0.375), np.float32([0.375])], ids=repr
)
@pytest.mark.parametrize("group_size", [32, -1, 7])
def test_a_scalar_scale_needs_no_whole_groups(scale, group_size, place):
    acc, op = small((3, 50)), DequantI32(group_size, **place)
    assert_ulps(op(acc, scale), exact(acc, scale))
    assert_ulps(op.reference(acc, scale), exact(acc, scale))


def scaled_case(group, shape, dtype, column_dtype):
    """The inputs, and what they should give. A group of 0 is one scale in all."""
    (rows, k), acc = shape, random_bits(shape, np.int32) >> 8
    scales = normal((rows, k // group if group > 0 else 1) if group else (), dtype, 1)
    columns = [normal(k, column_dtype, 2)] if column_dtype else []
    return (acc, scales, *columns), exact(acc, scales.repeat(group, 1) if group > 0 else scales, *columns)


@pytest.mark.parametrize(
    ("dtype", "column_dtype"), [(F32, F32), (F32, BF16), (BF16, F32), (BF16, None)], ids=str
)
def test_long_runs_need_no_host_step_and_one_image(dtype, column_dtype, place):
    shapes = {
        -1: [(1, 32), (2999, 32), (1031, 96), (7, 4128), (3, 11008)],
        0: [(1, 32), (1031, 96), (3, 8224)],
        160: [(1, 160), (601, 480)],
    }
    for group, sizes in shapes.items():
        op, images = DequantI32(group or 32, num_aie_columns=2, **place), set()
        for shape in sizes:
            inputs, expected = scaled_case(group, shape, dtype, column_dtype)
            assert_ulps(op(*inputs), expected, 1)
            assert (op.cost(*inputs).host_steps, op.cost(*inputs).dispatches) == (0, 1)
            images |= {design.image for design in op.designs(*inputs)}
        assert len(images) == 1


@pytest.mark.parametrize("group", [-1, 0, 96, 4128])
@pytest.mark.parametrize("limit", [None, "_STEP_VALUES", "MAX_STRIDE"])
def test_wide_rows_in_panels_and_in_several_steps(group, limit, place, monkeypatch):
    if limit:
        monkeypatch.setattr(module, limit, 20_000)
    inputs, expected = scaled_case(group, (5, 8256), BF16, F32)
    assert_ulps(DequantI32(group or 32, num_channels=1, **place)(*inputs), expected, 1)


ACC, SCALES = small((2, 64)), np.ones((2, 2), BF16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DequantI32(0), IronValueError, "positive.*-1.*got 0"),
        (lambda: DequantI32(-2), IronValueError, "got -2"),
        (lambda: DequantI32(32.0), IronTypeError, "group_size.*32.0"),
        (lambda: DequantI32()(ACC.astype(np.int64), SCALES), IronTypeError, "acc.*int32.*int64"),
        (lambda: DequantI32()(ACC, SCALES.astype(F16)), IronTypeError, "bfloat16 or float32.*float16"),
        (lambda: DequantI32()(ACC[0, 0], 1.0), IronValueError, r"acc.*at least 1.*\(\)"),
        (lambda: DequantI32()(ACC, True), IronTypeError, "scales.*bool"),
        (lambda: DequantI32()(ACC, 10**400), IronTypeError, "scales"),
        (lambda: DequantI32()(ACC, SCALES[:1]), IronValueError, r"\[2, 2\].*\[1, 2\]"),
        (lambda: DequantI32()(ACC, SCALES.ravel()), IronValueError, r"\[2, 2\].*\[4\]"),
        (lambda: DequantI32(-1)(ACC, SCALES), IronValueError, r"\[2, 1\].*\[2, 2\]"),
        (lambda: DequantI32(48)(ACC, SCALES), IronValueError, r"48 must divide.*\(2, 64\)"),
        (lambda: DequantI32()(ACC, SCALES, column_scales=SCALES[0]), IronValueError, r"\[64\].*\[2\]"),
        (lambda: DequantI32()(ACC, SCALES, column_scales=ACC[0]), IronTypeError, "column_scales.*int32"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
