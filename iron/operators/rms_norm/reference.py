import numpy as np

from iron.formats.minifloat import to_float64
from iron.operators.rows.accuracy import TINY, flushed, ulp


def inverse_rms(x: np.ndarray, eps: float) -> np.ndarray:
    """A row that is not all finite gives NaN."""
    with np.errstate(all="ignore"):
        mean = np.square(flushed(x)).sum(axis=-1, keepdims=True) / x.shape[-1]
        return np.where(np.isfinite(mean), 1 / np.sqrt(mean + eps), np.nan)


def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return flushed(x) * inverse_rms(x, eps) * to_float64(weight)


def bound(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    """Allow 2 ulp, and what it would change if x, the weight or a product of theirs moved by 2^-126."""
    inverse, size = inverse_rms(x, eps), np.abs(to_float64(weight))
    with np.errstate(invalid="ignore"):
        moved = np.where(inverse > 2.0**60, 0, inverse * size) + size + np.abs(flushed(x)) * inverse + 1
        return 2 * ulp(rms_norm(x, weight, eps)) + TINY * moved
