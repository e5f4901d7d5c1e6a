"""What block floats add to the error of attention. The exact result is that of attention/reference.py."""

import numpy as np

from iron.formats.bfp import BFP_VALUES
from iron.formats.minifloat import to_float64
from iron.operators.attention.reference import Leeway, Scoring, weighed


def leeway(q: np.ndarray, k: np.ndarray, v: np.ndarray, scoring: Scoring) -> Leeway:
    """A value's error is a share of the largest in its block, so those stand in for the values themselves."""
    each, usual = np.zeros((2, *q.shape))
    with np.errstate(all="ignore"):
        rounded = weighed(_largest(to_float64(q), 2), _largest(to_float64(k), 2), v, scoring)
        for (at, weights, values, _), (*_, reach) in zip(weighed(q, k, v, scoring), rounded, strict=True):
            wide_weights, wide_values = _largest(weights, 2), _largest(values, 0)
            drift = np.expm1(2.0**-11 * reach) * (weights @ np.abs(values))
            drift = np.fmin(drift, 2 * np.abs(values).max(0, initial=0))
            each[at] = 2.0**-6 * wide_weights @ wide_values + drift
            squares = wide_weights**2 @ values**2 + weights**2 @ wide_values**2
            usual[at] = 2.0**-7 * np.sqrt(squares / 3) + drift / 64
    return Leeway(each, usual)


def _largest(x: np.ndarray, axis: int) -> np.ndarray:
    """Replace each value by the largest size among its 8 along the axis."""
    if not x.size:
        return x
    sizes = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], BFP_VALUES), axis)
    return sizes.take(np.arange(x.shape[axis]) // BFP_VALUES, axis)
