"""Holding a result to a bound on its distance from the float64 value."""

from numbers import Real
from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.minifloat import to_float64
from iron.operators.common.accuracy import largest

TINY = 2.0**-126
_HUGE = 2.0**128  # where infinity would be, if the exponent had room


def checked_eps(eps: Any) -> float:
    is_number = isinstance(eps, Real) and not isinstance(eps, bool)
    if not is_number or not (eps == 0 or TINY <= eps <= 2**32):
        raise IronValueError(f"eps must be 0, or a number from 2^-126 to 2^32, but got {eps!r}")
    return float(eps)


def flushed(x: np.ndarray) -> np.ndarray:
    """Convert to float64, without the subnormals that the chip cannot be trusted with."""
    values = to_float64(x)
    return np.where(np.abs(values) < TINY, 0, values)


def ulp(exact: np.ndarray) -> np.ndarray:
    """Give the spacing of bf16 at each value."""
    return np.ldexp(1.0, np.frexp(np.clip(np.abs(exact), TINY, _HUGE))[1] - 8)


def share_of(allowed: np.ndarray, actual: np.ndarray, exact: np.ndarray) -> float:
    """Give the worst error as a share of what is allowed. Only a finite value may have a finite result."""
    values, finite = to_float64(actual), np.isfinite(exact)
    error = np.abs(np.clip(values, -_HUGE, _HUGE) - np.clip(exact, -_HUGE, _HUGE))
    with np.errstate(all="ignore"):
        shares = np.where(finite, error / allowed, np.where(np.isfinite(values), np.inf, 0))
    return largest(shares, values, exact)
