import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import golden
from support.arrays import layouts
from support.numerics import (
    BF16,
    E4M3,
    F32,
    FLOATS,
    WIDE,
    assert_ulps,
    cast,
    every_value,
    leading_axes,
    normal,
    random_bits,
    seeds,
    wide,
)

from iron.errors import IronTypeError, IronValueError
from iron.operators import ConvertFP8

pytestmark = pytest.mark.variants

POWERS = [1.0, -1.0, 2.0**-7, -(2.0**20), 2.0**-90, 2.0**100, 2.0**-126, 2.0**126]
OTHERS = [0.0213, -3.0, 1 + 2**-23, 2 - 2**-23, 1e-30, -7e30]


def assert_converts(op, x, scale):
    """The promise holds for values above 2^-100; smaller ones must still stay tiny."""
    y, expected = op(x, scale), op.reference(x, scale)
    tiny_input = (np.abs(wide(x)) < 2.0**-100) & (wide(x) != 0)
    tiny_result = (np.abs(wide(expected)) < 2.0**-100) & (wide(expected) != 0)
    allowed = 0 if scale in POWERS or scale == 0 else 2 if y.dtype == F32 else 1
    assert_ulps(y, expected, allowed, where=~tiny_input & ~tiny_result)
    assert (np.abs(wide(y)[tiny_result]) <= 2.0**-99).all()
    assert not np.isnan(wide(y)[tiny_input]).any()


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.first(3)
def test_casts_match_cuda(element, dtype, place):
    v = golden.vectors("fp8_cast")
    x = v[f"{element}.f32.x"] if dtype == "f32" else every_value(WIDE[dtype])
    assert_ulps(ConvertFP8(element, **place)(x), v[f"{element}.{dtype}.saturating"].view(FLOATS[element]))
    back = ConvertFP8(dtype, **place)(every_value(FLOATS[element]))
    assert_ulps(back, cast(v[f"{element}.decode"], WIDE[dtype]))


@pytest.mark.parametrize("wanted", ["e4m3", *WIDE])
@pytest.mark.parametrize("source", ["e4m3", *WIDE])
@pytest.mark.first(3)
def test_golden_conversions(source, wanted, place):
    v, op = golden.vectors("fp8_convert"), ConvertFP8(wanted, **place)
    x = v[f"x.{source}"].view(FLOATS[source])
    for scale, expected in zip(v["scales"], v[f"{source}_to_{wanted}"].view(FLOATS[wanted]), strict=True):
        allowed = 0 if np.frexp(scale)[0] == 0.5 else 2 if wanted == "f32" else 1
        assert_ulps(op(x, scale), expected, allowed)
        assert_ulps(op.reference(x, scale), expected, min(allowed, 1))


@pytest.mark.parametrize("wanted", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.first(3)
def test_every_value_under_odd_scales(source, wanted, place):
    x, op = every_value(FLOATS[source]), ConvertFP8(wanted, **place)
    assert_converts(op, x, 1.0)
    if len(x) > 256:
        specials = cast([0, -0.0, np.inf, -np.inf, np.nan], x.dtype)
        x = np.concatenate([specials, x[:: len(x) // 5000], random_bits(5000, x.dtype)])
    multiplies = source not in WIDE or wanted in WIDE
    for scale in POWERS + OTHERS + ([0.0, 3.4e38] if multiplies else []):
        assert_converts(op, x, scale)
    assert op.check(op(x, 0.3), x, 0.3).ok


def test_the_values_that_other_converters_get_wrong(on):
    x = cast([256, 448, 1000, np.inf, -np.inf, 1.5 * 2**-10, 2.5 * 2**-9, 0.0155, -0.0, -1e-9], F32)
    assert ConvertFP8("e4m3", **on)(x).tobytes().hex(" ") == "78 7e 7e 7e fe 01 02 08 80 80"


def test_only_wide_to_fp8_divides(place):
    for source, wanted, result in [
        ("f32", "e5m2", 2),
        ("e5m2", "f32", 32),
        ("e4m3", "e5m2", 32),
        ("f16", "bf16", 32),
    ]:
        assert wide(ConvertFP8(wanted, **place)(cast([8], FLOATS[source]), scale=4)) == result


@given(leading_axes, st.lists(st.integers(0, 5000), max_size=1), layouts, seeds)
def test_any_shape(on, rows, last, layout, seed):
    x = normal((*rows, *last), BF16, seed)
    assert_ulps(ConvertFP8("e4m3", **on)(layout(x), 0.25), cast(wide(x) * 4, E4M3))


def test_a_scalar(place):
    op, x = ConvertFP8("bf16", **place), np.float32(1.5)
    assert_ulps(op(x, 2), cast(3, BF16))
    assert op.check(op.reference(x, 2), x, 2).ok and not op.check(cast(4, BF16), x, 2).ok


@pytest.mark.parametrize("dtype", ["e4m3", "float8_e4m3fn", E4M3, ml_dtypes.float8_e4m3fn], ids=repr)
@pytest.mark.parametrize("scale", [2, np.float16(2), BF16.type(2), np.array([2.0]), np.int64(2)], ids=repr)
def test_ways_to_name_the_dtype_and_the_scale(dtype, scale):
    assert_ulps(ConvertFP8(dtype)(np.ones(3, BF16), scale), np.full(3, 0.5, E4M3))


X = np.ones(4, F32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ConvertFP8(np.float64), IronValueError, "bf16, f16, f32, e4m3, e5m2.*float64"),
        (lambda: ConvertFP8(ml_dtypes.float8_e4m3fnuz), IronValueError, "fnuz"),
        (lambda: ConvertFP8(None), IronValueError, "None"),
        (lambda: ConvertFP8("e9m9"), IronValueError, "'e9m9'"),
        (lambda: ConvertFP8("f32")(X.view(np.uint8)), IronTypeError, "e4m3fn.*uint8"),
        (lambda: ConvertFP8("e4m3")(X, 0.0), IronValueError, "divide.*0.0"),
        (lambda: ConvertFP8("f32")(X, np.nan), IronValueError, "finite.*nan"),
        (lambda: ConvertFP8("f32")(X, 1e39), IronValueError, r"finite.*1e\+39"),
        (lambda: ConvertFP8("f32")(X, X), IronValueError, r"one real number.*\(4,\)"),
        (lambda: ConvertFP8("f32")(X, "2"), IronTypeError, "scale.*str"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
