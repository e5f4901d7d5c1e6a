"""The small float formats in plain NumPy: rounding, encoding, decoding and nibble packing."""

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from iron.errors import IronTypeError, IronValueError
from iron.formats.dtypes import BF16, E4M3, E5M2, WIDE
from iron.tensors import as_dtype

WIDE_FLOATS = (*WIDE, np.dtype(np.float64))

NAN_CODE = 0x7F  # in both fp8 formats
NAN_SCALE = 255
SCALE_BIAS = 127


@dataclass(frozen=True)
class Element:
    mantissa_bits: int
    bias: int
    emax: int
    largest: float
    dtype: np.dtype  # the ml_dtypes type, one code a byte
    bits: int = 8


ELEMENTS = {
    "e4m3": Element(3, 7, 8, 448.0, E4M3),
    "e5m2": Element(2, 15, 15, 57344.0, E5M2),
    "e2m1": Element(1, 1, 2, 6.0, np.dtype(ml_dtypes.float4_e2m1fn), bits=4),
}


def get_element(element: str | Element) -> Element:
    if isinstance(element, Element):
        return element
    if not isinstance(element, str) or element not in ELEMENTS:
        raise IronValueError(f"element must be one of {', '.join(ELEMENTS)}, but got {element!r}")
    return ELEMENTS[element]


def wide_float(dtype: Any) -> np.dtype:
    found = as_dtype(dtype)
    if found not in WIDE_FLOATS:
        raise IronTypeError(f"dtype must be bfloat16, float16, float32 or float64, but got {found}")
    return found


def to_float64(x: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # widening a signalling NaN is no mistake
        return np.asarray(x).astype(np.float64, copy=False)


def round_to(x: Any, dtype: Any) -> np.ndarray:
    """Return float64 values rounded once, to nearest even, into bf16, f16, f32 or f64. Overflow gives Inf."""
    x, dtype = to_float64(x), wide_float(dtype)
    with np.errstate(all="ignore"):
        if dtype != BF16:
            return x.astype(dtype)
        # ml_dtypes goes through float32, which rounds twice. Rounding to odd first makes that harmless.
        single = x.astype(np.float32)
        bits = single.view(np.uint32)
        inexact = single != x
        bits -= np.abs(single) > np.abs(x)
        bits |= inexact
        return single.astype(BF16)


def decode(codes: np.ndarray, element: str | Element) -> np.ndarray:
    """Return the float64 value of each code, given one code a byte."""
    return _values(get_element(element))[np.asarray(codes).view(np.uint8)]


@functools.cache
def _values(element: Element) -> np.ndarray:
    return to_float64(np.arange(1 << element.bits, dtype=np.uint8).view(element.dtype))


def encode(x: Any, element: str | Element) -> np.ndarray:
    """Return one uint8 code for each value: nearest even, gradual underflow, saturating (Inf too).

    Zero keeps its sign. NaN becomes 0x7f with its sign in fp8, and 0 in e2m1, which has no NaN.
    """
    spec, x = get_element(element), to_float64(x)
    flat = x.reshape(-1)
    nan = np.isnan(flat)
    size = np.abs(flat)
    size[nan] = 0
    np.minimum(size, spec.largest, out=size)
    first_binade = 1023 + 1 - spec.bias  # the subnormals share its step
    binade = np.maximum(size.view(np.int64) >> 52, first_binade)
    # Adding a number whose last place is one step makes the float adder do the rounding.
    magic = (binade + (52 - spec.mantissa_bits)) << 52
    size += magic.view(np.float64)
    steps = size.view(np.int64) - magic
    codes = (steps + ((binade - first_binade) << spec.mantissa_bits)).astype(np.uint8)
    codes |= np.signbit(flat).view(np.uint8) * np.uint8(1 << (spec.bits - 1))
    codes[nan] = codes[nan] | NAN_CODE if spec.bits == 8 else 0
    return codes.reshape(x.shape)


_SCALES = np.append(np.ldexp(1.0, np.arange(NAN_SCALE) - SCALE_BIAS), np.nan)


def decode_e8m0(scales: np.ndarray) -> np.ndarray:
    """Return MX scale bytes as float64: 2^(s - 127), so that 0 is 2^-127; 255 is NaN."""
    return _SCALES[np.asarray(scales).view(np.uint8)]


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Pack codes of 0..15 along the last axis, two a byte, low nibble first. An odd tail gets a 0."""
    codes = np.asarray(codes).astype(np.uint8, copy=False)
    packed = codes[..., 0::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] * np.uint8(16)
    return packed


def unpack_nibbles(packed: np.ndarray, count: int | None = None) -> np.ndarray:
    """Undo `pack_nibbles`. `count` drops the padding of an odd length."""
    pairs = np.asarray(packed).view(np.uint8).astype("<u2", order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)[..., :count]
