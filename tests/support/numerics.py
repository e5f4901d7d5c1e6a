"""Inputs and comparisons for the operators' tests, written apart from the library's own."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

BF16, F16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
WIDE = {"bf16": BF16, "f16": F16, "f32": F32}
FLOATS = WIDE | {"e4m3": E4M3, "e5m2": E5M2}

seeds = st.integers(0, 2**32 - 1)
leading_axes = st.lists(st.sampled_from([1, 2, 3, 7, 0]), max_size=3).map(tuple)


def wide(array):
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(np.float64)


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def normal(shape, dtype=F32, seed=0):
    return cast(np.random.default_rng(seed).standard_normal(shape), dtype)


def random_bits(shape, dtype, seed=0):
    """Every bit pattern is as likely as any other."""
    size = np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256**size, shape, f"u{size}").view(dtype)


def every_value(dtype):
    """In the order of their bits. For f32, each upper half with four lower halves, ties among them."""
    if dtype != F32:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    lower = np.resize(np.array([0, 1, 0x8000, 0x1000, 0xFFFF], np.uint32), 5 << 16)
    return (np.arange(1 << 16, dtype=np.uint32).repeat(5) << 16 | lower).view(F32)


def is_subnormal(array):
    """Below 2^-126, where the chip may read or write a zero instead."""
    size = np.abs(wide(array))
    return (size > 0) & (size < 2.0**-126)


def unless_flushed(actual, exact):
    """For `where`: a value just below 2^-126 may flush, although it would round up to 2^-126."""
    return ~(is_subnormal(exact) & (wide(actual) == 0))


def _rank(array):
    bits = array.view(f"u{array.itemsize}").astype(np.int64)
    sign = 1 << (8 * array.itemsize - 1)
    keeps_signed_zero = array.itemsize == 1
    return np.where(bits < sign, bits, sign - bits - keeps_signed_zero)


def assert_ulps(actual, expected, allowed=0, where=True):
    """The same dtype and shape, and for floats at most `allowed` representable values apart."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.kind in "iu":
        wrong = actual != expected
    else:
        a, e = wide(actual), wide(expected)
        may_flush = is_subnormal(e) | ((np.abs(e) == 2.0**-126) & (allowed > 0))  # one ulp less is subnormal
        wrong = (np.abs(_rank(actual) - _rank(expected)) > allowed) & ~(may_flush & (a == 0))
        wrong = np.where(np.isnan(a) | np.isnan(e), np.isnan(a) != np.isnan(e), wrong)
    wrong = wrong & where
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[:4].tolist()}: "
        f"got {actual[wrong][:4]}, expected {expected[wrong][:4]}"
    )


def assert_identical(actual, expected):
    """Bit for bit, for one result or a tuple of them."""
    for a, e in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        assert a.tobytes() == e.tobytes()


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def relative_l2(actual, exact):
    return np.linalg.norm(wide(actual) - exact) / np.linalg.norm(exact)


def bf16_ulps(actual, exact):
    """How far each bf16 is from a float64 value, in units of bf16's spacing at that value."""
    assert (actual.dtype, actual.shape) == (BF16, exact.shape)
    return np.abs(wide(actual) - exact) / 2.0 ** (np.floor(np.log2(np.maximum(np.abs(exact), 2.0**-126))) - 7)
