import numpy as np

from iron.formats.minifloat import to_float64


def quantize_i8(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = to_float64(x)
    with np.errstate(invalid="ignore"):
        amax = np.abs(values).max(axis=-1, keepdims=True, initial=0)
        scales = np.maximum(amax / 127, 2.0**-126).astype(np.float32)
        codes = np.where(np.isfinite(scales), np.rint(values / scales), 0)
    return codes.astype(np.int8), scales
