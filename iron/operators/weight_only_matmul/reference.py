import numpy as np

from iron.formats.dtypes import BF16
from iron.formats.minifloat import round_to, to_float64


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """Form the product in float64, and round it once."""
    with np.errstate(invalid="ignore"):
        return round_to(to_float64(x) @ weight.T + (0 if bias is None else bias), dtype)


def bound(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """At most two of x, the weight and the result are rounded to bf16, and each of K sums to f32."""
    return (2.0**-7 + 2.0**-10 + x.shape[-1] * 2.0**-23) * (np.abs(x) @ np.abs(weight).T + np.abs(bias))


def moved(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Work out what rounding x to bf16 does to each element, and then what rounding the weights does."""
    narrow = to_float64(round_to(x, BF16))
    return np.abs((narrow - x) @ weight.T) + np.abs(narrow @ (to_float64(weight.astype(BF16)) - weight).T)
