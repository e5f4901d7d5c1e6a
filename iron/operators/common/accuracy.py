"""Comparing a result with its reference."""

from dataclasses import dataclass

import numpy as np

from iron.formats.dtypes import BF16, F16, F32
from iron.formats.minifloat import to_float64


@dataclass(frozen=True)
class Verdict:
    """The worst error, and the most that the operator's promise allows."""

    worst: float
    allowed: float
    unit: str

    @property
    def ok(self) -> bool:
        return self.worst <= self.allowed

    def __str__(self) -> str:
        return f"{self.worst:.3g} {self.unit} (allowed: {self.allowed:.3g})"


def ulps(actual: np.ndarray, expected: np.ndarray) -> float:
    """Count the most representable values between any two elements, or for integers their difference.

    NaNs are equal to each other and infinitely far from all else. A wide float zero has no sign, and a value
    below 2^-126 may have been flushed, even one that the reference rounds up to 2^-126.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return np.inf
    if actual.dtype.kind in "iu":
        return float(np.abs(actual.astype(np.int64) - expected).max(initial=0))
    bits = f"i{actual.dtype.itemsize}"
    differ = actual.view(bits) != expected.view(bits)
    actual, expected = actual[differ], expected[differ]

    def rank(values: np.ndarray) -> np.ndarray:
        signed = values.view(bits).astype(np.int64)
        magnitude = signed & np.iinfo(bits).max
        negative_zero = 0 if values.dtype in (BF16, F16, F32) else -1
        return np.where(signed < 0, negative_zero - magnitude, magnitude)

    with np.errstate(invalid="ignore"):
        a, e = actual.astype(np.float64), expected.astype(np.float64)
    distance = np.abs(rank(actual) - rank(expected)).astype(np.float64)
    distance[(a == 0) & (e != 0) & (np.abs(e) <= 2.0**-126)] = 0
    distance[np.isnan(a) != np.isnan(e)] = np.inf
    distance[np.isnan(a) & np.isnan(e)] = 0
    return float(distance.max(initial=0))


def worst_ratio(error: np.ndarray, allowed: np.ndarray | float) -> float:
    """Return the largest error as a share of what is allowed. A NaN error is infinitely bad."""
    return float(np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf).max(initial=0))


def lean(actual: np.ndarray, expected: np.ndarray, noise: float = 0) -> float:
    """Measure by what share of the floats the errors to one side outnumber the rest, in value or size.

    The last bits of an f32 do not count, since the chip's adder is not IEEE's, nor do errors up to `noise`.
    Without `noise`, neither do results that should be zero.
    """
    if expected.dtype.kind in "iub":
        return 0.0
    a, e = to_float64(actual), to_float64(expected)
    counted = np.isfinite(a) & np.isfinite(e) & ((e != 0) | (noise > 0))
    a, e = a[counted], e[counted]
    sides = np.where(np.abs(a - e) > 2.0**-20 * np.abs(e) + noise, np.sign(a - e), 0)
    # In magnitude a steady error of the arithmetic looks the same, so an f32 is too fine to tell.
    inward = 0 if expected.dtype == F32 else abs((sides * np.sign(e)).sum())
    return float(max(abs(sides.sum()), inward) / max(e.size, 256))
