"""OCP microscaling (MX) in plain NumPy: 32 elements along the last axis share a power-of-two scale."""

import numpy as np

from iron.errors import IronValueError
from iron.formats.minifloat import (
    NAN_CODE,
    NAN_SCALE,
    SCALE_BIAS,
    Element,
    decode,
    decode_e8m0,
    encode,
    get_element,
    pack_nibbles,
    to_float64,
    unpack_nibbles,
)
from iron.formats.packing import ceil_div

BLOCK = 32
SCALE_RULES = ("floor", "rceil", "ceil", "even", "amax")


def quantize_mx(
    x: np.ndarray, element: str = "e4m3", scale_rule: str = "floor"
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(codes, scales)`, both uint8, with e2m1 codes two a byte. The last block may be short."""
    spec, x = get_element(element), to_float64(x)
    if scale_rule not in SCALE_RULES:
        raise IronValueError(f"scale_rule must be one of {', '.join(SCALE_RULES)}, but got {scale_rule!r}")
    if x.ndim == 0:
        raise IronValueError("x must have at least one axis, but got a scalar")
    *outer, length = x.shape
    count = ceil_div(length, BLOCK)
    if length % BLOCK:
        x = np.pad(x, [(0, 0)] * len(outer) + [(0, -length % BLOCK)])
    blocks = x.reshape(*outer, count, BLOCK)

    nan = np.isnan(blocks)
    scales = _scale_codes(np.where(nan, 0, np.abs(blocks)).max(axis=-1), spec, scale_rule)
    with np.errstate(all="ignore"):
        codes = encode(blocks / decode_e8m0(scales)[..., None], spec)
    if scale_rule != "amax" or spec.bits == 4:
        poisoned = nan.any(axis=-1)
        scales[poisoned] = NAN_SCALE
        codes[poisoned] = NAN_CODE if spec.bits == 8 else 0

    codes = codes.reshape(x.shape)[..., :length]
    return pack_nibbles(codes) if spec.bits == 4 else np.ascontiguousarray(codes), scales


def _scale_codes(amax: np.ndarray, spec: Element, rule: str) -> np.ndarray:
    fraction, exponent = np.frexp(np.where(np.isinf(amax), 2.0**128, amax))
    mantissa, exponent = 2 * fraction, exponent - 1
    if rule == "rceil":
        exponent = np.where(mantissa > spec.largest / 2**spec.emax, exponent + 1, exponent)
    elif rule == "ceil":
        exponent = np.where(mantissa > 1, exponent + 1, exponent)
    elif rule == "even":
        exponent = np.where(mantissa >= 2 - 0.5 ** (spec.mantissa_bits + 1), exponent + 1, exponent)
    if rule != "amax":
        exponent -= spec.emax
    return np.where(amax == 0, 0, np.clip(exponent + SCALE_BIAS, 0, NAN_SCALE - 1)).astype(np.uint8)


def dequantize_mx(codes: np.ndarray, scales: np.ndarray, element: str = "e4m3") -> np.ndarray:
    """Return the exact float64 values. Each byte of e2m1 codes gives two."""
    spec = get_element(element)
    values = decode(unpack_nibbles(codes) if spec.bits == 4 else codes, spec)
    length = values.shape[-1]
    expected = (*values.shape[:-1], ceil_div(length, BLOCK))
    if scales.shape != expected:
        raise IronValueError(f"scales must have shape {list(expected)}, but got {list(scales.shape)}")
    return values * np.repeat(decode_e8m0(scales), BLOCK, axis=-1)[..., :length]
