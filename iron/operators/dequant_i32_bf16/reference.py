import ml_dtypes
import numpy as np

from iron.formats.minifloat import round_to, to_float64


def dequant_i32(acc: np.ndarray, scales: np.ndarray, column_scales: np.ndarray | None = None) -> np.ndarray:
    factor = to_float64(scales)
    if scales.ndim:
        factor = np.repeat(factor, acc.shape[-1] // max(scales.shape[-1], 1), axis=-1)
    with np.errstate(invalid="ignore"):
        exact = (
            acc.astype(np.float64) * factor * (1.0 if column_scales is None else to_float64(column_scales))
        )
    return round_to(exact, ml_dtypes.bfloat16)
