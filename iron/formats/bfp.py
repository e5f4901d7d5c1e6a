"""Block floats, as AIE2P holds them: bfp16ebs8.

A block is 9 bytes: an exponent E, and then 8 signed mantissas m, each worth m * 2^(E - 133).
"""

import numpy as np

from iron.formats.dtypes import I8, U8
from iron.formats.minifloat import to_float64

BFP_VALUES, BFP_BYTES = 8, 9
_BIAS = 133
_LARGEST = 127 * 2.0**121  # The next bf16 would round up to an exponent of 255.


def quantize_bfp(x: np.ndarray) -> np.ndarray:
    """Encode [..., K] as uint8 [..., K / 8 * 9]. K must be a multiple of 8.

    A block takes its largest exponent, and one more if a mantissa then rounds up to 128; -128 fits.
    Subnormals flush. The format has no infinity and no NaN, so those saturate, by their sign.
    """
    wide = to_float64(x)
    wide = np.copysign(np.fmin(np.abs(wide), _LARGEST), np.where(np.signbit(x), -1, 1))
    blocks = np.where(np.abs(wide) < 2.0**-126, 0, wide).reshape(
        *x.shape[:-1], x.shape[-1] // BFP_VALUES, BFP_VALUES
    )
    peaks = np.abs(blocks).max(axis=-1, keepdims=True)
    exponents = np.where(peaks > 0, np.frexp(peaks)[1] + 126, 0)
    exponents += (np.rint(np.ldexp(blocks, _BIAS - exponents)) == 128).any(axis=-1, keepdims=True)
    mantissas = np.rint(np.ldexp(blocks, _BIAS - exponents)).astype(I8)
    encoded = np.concatenate([exponents.astype(U8), mantissas.view(U8)], axis=-1)
    return encoded.reshape(*x.shape[:-1], blocks.shape[-2] * BFP_BYTES)


def dequantize_bfp(data: np.ndarray) -> np.ndarray:
    """Decode uint8 [..., 9 * blocks] to float64 [..., 8 * blocks]."""
    count = data.shape[-1] // BFP_BYTES
    blocks = data.reshape(*data.shape[:-1], count, BFP_BYTES)
    values = np.ldexp(blocks[..., 1:].astype(I8).astype(np.float64), blocks[..., :1].astype(int) - _BIAS)
    return values.reshape(*data.shape[:-1], count * BFP_VALUES)
