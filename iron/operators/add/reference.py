import numpy as np

from iron.formats.minifloat import to_float64


def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return to_float64(a) + to_float64(b)


def sum_bound(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """AIE2's adder rounds the smaller term, and then the sum. Either term, or the sum, may be flushed."""
    return 2.0**-22 * np.maximum(np.abs(to_float64(a)), np.abs(to_float64(b))) + 2.0**-125
