"""QuantizeMX and DequantMX. tests/formats holds the NumPy rules to the same public vectors."""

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
    E5M2,
    F32,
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
from iron.formats.mx import SCALE_RULES, dequantize_mx, quantize_mx
from iron.operators import DequantMX, QuantizeMX

pytestmark = pytest.mark.variants

CODES = {"e4m3": E4M3, "e5m2": E5M2, "e2m1": np.dtype(np.uint8)}
each_element = pytest.mark.parametrize("element", CODES)


def assert_quantizes(op, x):
    codes, scales = op(x)
    expected_codes, expected_scales = quantize_mx(x, op.element, op.scale_rule)
    assert_ulps(scales, expected_scales)
    assert_ulps(codes, expected_codes.view(CODES[op.element]))


def decoded(codes, scales, element):
    """By ml_dtypes."""
    if element == "e2m1":
        nibbles = np.stack([codes & 15, codes >> 4], axis=-1)
        codes = nibbles.reshape(*codes.shape[:-1], 2 * codes.shape[-1]).view(ml_dtypes.float4_e2m1fn)
    factors = wide(scales.view(ml_dtypes.float8_e8m0fnu)).repeat(32, axis=-1)
    return cast(wide(codes) * factors[..., : codes.shape[-1]], BF16)  # few bits, so it rounds once


@each_element
@pytest.mark.parametrize("rule", ["floor", "rceil", "ceil", "even"])
@pytest.mark.first(3)
def test_golden_vectors(element, rule, place):
    v, op = golden.vectors(f"mx_{element}"), QuantizeMX(element, rule, **place)
    plain = [not row.startswith("special") for row in golden.edge_rows(f"mx_{element}")]
    for dtype in ("f32", "bf16"):
        for case, rows in [(f"random.{dtype}", slice(None)), (f"edge.{dtype}", plain)]:
            codes, scales = op(v[f"{case}.x"][rows])
            assert_ulps(scales, v[f"{case}.{rule}.scales"][rows])
            assert_ulps(codes.view(np.uint8), v[f"{case}.{rule}.codes"][rows])
            assert_ulps(
                DequantMX(element, **place)(codes, scales), cast(v[f"{case}.{rule}.dequant"][rows], BF16)
            )
        assert_quantizes(op, v[f"edge.{dtype}.x"])  # where torchao is not always right


@each_element
@pytest.mark.parametrize("case", ["edge.f32", "edge.bf16"])
def test_tiny_blocks_follow_gfloat(element, case, on):
    v = golden.vectors(f"mx_{element}")
    finite = np.isfinite(wide(v[f"{case}.x"])).all(axis=1)
    codes, scales = QuantizeMX(element, **on)(v[f"{case}.x"][finite])
    assert_ulps(cast(dequantize_mx(codes, scales, element), F32), v[f"{case}.gfloat.dequant"][finite])


@each_element
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.first(3)
def test_encoding_every_value(element, dtype, place):
    """Among its neighbours, among values of any size, and under a largest element that fixes the scale."""
    values, op = every_value(WIDE[dtype]), QuantizeMX(element, **place)
    assert_quantizes(op, values)
    assert_quantizes(op, np.random.default_rng(0).permutation(values))
    for amax in (2.0**-120, 2.0**-14, 1, 60000, 3e38):
        below = values[np.abs(wide(values)) <= amax]
        blocks = np.resize(below, (-(-len(below) // 31), 31))
        assert_quantizes(op, np.insert(blocks, 5, cast(amax, values.dtype), axis=1))


@each_element
@pytest.mark.parametrize("rule", SCALE_RULES)
@pytest.mark.first(3)
def test_every_value_as_the_largest_of_a_block(element, rule, place):
    op = QuantizeMX(element, rule, **place)
    for dtype in WIDE.values() if element == "e4m3" else [F32]:
        largest = every_value(dtype)
        if dtype == F32:  # every threshold, and one ulp to either side
            upper = np.arange(0, 1 << 15, 8, dtype=np.uint32)[:, None] << 16
            largest = (upper + np.uint32([0, 1, 0xFFFFFFFF])).view(F32).ravel()
        largest = largest[: 1 << 15 : 1 if dtype == F32 else 4]
        x = np.zeros((len(largest), 32), dtype)
        lanes = np.arange(len(x))
        x[lanes, lanes % 32], x[lanes, (lanes + 7) % 32] = (
            largest,
            cast(np.nan_to_num(wide(largest)) * -0.3, dtype),
        )
        assert_quantizes(op, x)


@each_element
def test_zero_nan_and_infinite_blocks(element, on):
    x = np.ones((4, 32), BF16)
    x[0], x[1], x[2, 9], x[3, 9] = 0, -0.0, np.nan, -np.inf
    codes, scales = QuantizeMX(element, **on)(x)
    assert scales.ravel().tolist() == [0, 0, 255, 255 - {"e4m3": 8, "e5m2": 15, "e2m1": 2}[element]]
    assert set(codes[0].tobytes()) == {0}
    assert set(codes[1].tobytes()) == {0x88 if element == "e2m1" else 0x80}
    back = wide(DequantMX(element, **on)(codes, scales))
    assert not back[:2].any() and np.isnan(back[2]).all() and back[3, 9] == -np.inf


@each_element
def test_decoding_the_golden_codes(element, on):
    v = golden.vectors(f"mx_{element}")
    assert_ulps(
        DequantMX(element, **on)(v["decode.codes"], v["decode.scales"]), cast(v["decode.dequant"], BF16)
    )


@each_element
def test_decoding_every_code_under_every_scale(element, on):
    codes = np.tile(np.arange(256, dtype=np.uint8), (256, 1)).view(CODES[element])
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(16 if element == "e2m1" else 8, axis=1)
    op, expected = DequantMX(element, **on), decoded(codes, scales, element)
    assert_ulps(op(codes, scales), expected)
    assert_ulps(op(codes.view(np.uint8), scales.view(ml_dtypes.float8_e8m0fnu)), expected)


def test_gpt_oss_blocks(on):
    v, op = golden.vectors("gpt_oss_mxfp4"), DequantMX("e2m1", **on)
    expected = v["dequant"].swapaxes(1, 2)
    assert_ulps(op(v["blocks"], v["scales"]), expected)
    assert_ulps(op(v["blocks"].reshape(2, 16, 64), v["scales"]), expected)
    assert_ulps(op(v["blocks"], v["scales"][..., None]).reshape(expected.shape), expected)


@each_element
@given(leading_axes, st.integers(0, 700), st.sampled_from(list(WIDE.values())), layouts, seeds)
def test_quantizing_any_shape(element, place, rows, k, dtype, layout, seed):
    x = layout(normal((*rows, k), dtype, seed))
    codes, scales = QuantizeMX(element, **place)(x)
    expected = quantize_mx(normal((*rows, k), dtype, seed), element)
    assert scales.shape == (*rows, -(-k // 32))
    assert_ulps(codes.view(np.uint8), expected[0])
    assert_ulps(scales, expected[1])


@each_element
@given(leading_axes, st.integers(0, 700), layouts, seeds)
def test_decoding_any_shape(element, place, rows, width, layout, seed):
    codes = random_bits((*rows, width), CODES[element], seed)
    scales = random_bits((*rows, -(-width // (16 if element == "e2m1" else 32))), np.uint8, seed + 1)
    y = DequantMX(element, **place)(layout(codes), layout(scales))
    assert_ulps(y, decoded(codes, scales, element))


BYTES, SCALES = np.zeros((2, 64), np.uint8), np.zeros((2, 2), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QuantizeMX("e3m2"), IronValueError, "'e4m3', 'e5m2', 'e2m1'.*'e3m2'"),
        (lambda: QuantizeMX(["e4m3"]), IronValueError, "element"),
        (lambda: QuantizeMX(scale_rule="round"), IronValueError, "'floor'.*'amax'.*'round'"),
        (lambda: QuantizeMX()(np.zeros(32)), IronTypeError, "bfloat16, float16 or float32.*float64"),
        (lambda: QuantizeMX()(np.float32(1)), IronValueError, r"at least 1.*\(\)"),
        (lambda: DequantMX("int8"), IronValueError, "'int8'"),
        (lambda: DequantMX()(BYTES.view(E5M2), SCALES), IronTypeError, "e4m3fn.*e5m2"),
        (lambda: DequantMX()(BYTES, SCALES.astype(F32)), IronTypeError, "uint8.*e8m0.*float32"),
        (lambda: DequantMX()(BYTES, SCALES[:1]), IronValueError, r"\[2, 2\].*\[1, 2\]"),
        (lambda: DequantMX("e2m1")(BYTES, SCALES), IronValueError, r"\[2, 4\].*\[2, 2\]"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
