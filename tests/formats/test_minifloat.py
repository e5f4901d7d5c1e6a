from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn
from numpy.testing import assert_array_equal
from support import golden

from iron.errors import IronTypeError, IronValueError
from iron.formats.minifloat import (
    decode,
    decode_e8m0,
    encode,
    pack_nibbles,
    round_to,
    to_float64,
    unpack_nibbles,
)

EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_every_fp8_code_decodes(element):
    values, expected = (
        decode(np.arange(256, dtype=np.uint8), element),
        golden.vectors("fp8_cast")[f"{element}.decode"],
    )
    assert_array_equal(values, expected)
    assert np.signbit(values[0x80])


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize("source", ["f16", "bf16", "f32"])
def test_fp8_encoding_matches_cuda(element, source):
    vectors = golden.vectors("fp8_cast")
    inputs = {"f16": EVERY_PATTERN.view(np.float16), "bf16": EVERY_PATTERN.view(bfloat16)}
    x = to_float64(inputs.get(source, vectors[f"{element}.f32.x"]))
    # CUDA drops a NaN's sign; we keep it.
    expected = np.where(np.isnan(x) & np.signbit(x), 0xFF, vectors[f"{element}.{source}.saturating"])
    assert_array_equal(encode(x, element), expected)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_fp4_encoding_matches_ml_dtypes(dtype):
    x = to_float64(EVERY_PATTERN.view(dtype))
    real = ~np.isnan(x)
    codes = encode(x, "e2m1")
    assert_array_equal(codes[real], np.clip(x[real], -6, 6).astype(float4_e2m1fn).view(np.uint8))
    assert not codes[~real].any()


def test_encoding_rounds_the_float64_value_once():
    assert decode(encode([1.0625, 1.0625 + 2.0**-40], "e4m3"), "e4m3").tolist() == [1.0, 1.125]
    assert encode(-0.0, "e2m1") == 8


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_round_to_is_right_on_and_beside_every_tie(dtype):
    grid = to_float64(EVERY_PATTERN[: 1 << 15].view(dtype))
    grid = grid[np.isfinite(grid)]
    ties = (grid + np.append(grid[1:], 2 * grid[-1] - grid[-2])) / 2
    lower = np.arange(len(grid))
    for x, expected in [
        (np.nextafter(ties, 0), lower),
        (ties, lower + lower % 2),
        (ties * (1 + 2.0**-50), lower + 1),
    ]:
        assert_array_equal(round_to(x, dtype).view(np.uint16), expected)
        assert_array_equal(round_to(-x, dtype).view(np.uint16), expected | 0x8000)


def test_round_to_keeps_special_values():
    rounded = to_float64(round_to([np.nan, np.inf, -1e300, 1e-300], bfloat16))
    assert_array_equal(rounded, [np.nan, np.inf, -np.inf, 0])
    assert round_to(1.5, bfloat16) == 1.5


def test_scale_bytes():
    values = decode_e8m0(np.arange(256, dtype=np.uint8))
    assert [Fraction(v) for v in values[:255]] == [Fraction(2) ** e for e in range(-127, 128)]
    assert np.isnan(values[255])


def test_nibbles_come_low_first():
    codes = np.array([[1, 2, 15]], np.uint8)
    assert pack_nibbles(codes).tolist() == [[0x21, 0x0F]]
    assert_array_equal(unpack_nibbles(pack_nibbles(codes), 3), codes)


def test_unknown_formats_are_refused():
    with pytest.raises(IronValueError, match=r"e4m3, e5m2, e2m1.*e3m2"):
        encode([1.0], "e3m2")
    with pytest.raises(IronTypeError, match="int8"):
        round_to([1.0], np.int8)
