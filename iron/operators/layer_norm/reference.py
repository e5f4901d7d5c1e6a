import numpy as np

from iron.formats.minifloat import to_float64
from iron.operators.rows.accuracy import ulp

_LARGEST_DEVIATION = 2.0**50  # Beyond it, a row's squares may not fit an f32.


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, eps: float) -> np.ndarray:
    centred, deviation = _moments(x, eps)
    with np.errstate(all="ignore"):
        return centred / deviation * to_float64(weight) + (0 if bias is None else to_float64(bias))


def bound(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, eps: float) -> np.ndarray:
    """Allow for rounding the result, for the products, and for the mean, which is only an f32."""
    centred, deviation = _moments(x, eps)
    with np.errstate(all="ignore"):
        largest = np.abs(to_float64(x)).max(-1, keepdims=True, initial=0)
        spread = (2.0**-12 * np.abs(centred) + 2.0**-19 * largest) / deviation
        return ulp(layer_norm(x, weight, bias, eps)) + spread * np.abs(to_float64(weight)) + 2.0**-100


def is_in_range(x: np.ndarray, eps: float) -> np.ndarray:
    """Say of each row whether its deviation is one for which the bound holds."""
    _, deviation = _moments(x, eps)
    return ~((deviation[..., 0] > _LARGEST_DEVIATION) | (deviation[..., 0] < 1 / _LARGEST_DEVIATION))


def _moments(x: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    values, width = to_float64(x), max(x.shape[-1], 1)
    with np.errstate(all="ignore"):
        centred = values - values.sum(-1, keepdims=True) / width
        return centred, np.sqrt((centred**2).sum(-1, keepdims=True) / width + eps)
