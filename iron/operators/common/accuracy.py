"""Comparing a result with its reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iron.formats.dtypes import BF16, F16, F32
from iron.formats.minifloat import to_float64


class Deviation(float):
    """An error that knows where it is: at `index`, the result is `actual` where `expected` is right."""

    index: tuple[int, ...]
    actual: float
    expected: float


def largest(errors: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest of the errors, of which there is one for each result. A NaN is infinitely bad."""
    if not errors.size:
        return 0.0
    index = np.unravel_index(np.argmax(errors), errors.shape)  # This finds a NaN first.
    worst = Deviation(np.nan_to_num(errors[index], nan=np.inf, posinf=np.inf))
    worst.index = tuple(map(int, index))
    worst.actual, worst.expected = float(actual[index]), float(expected[index])
    return worst


@dataclass(frozen=True)
class Verdict:
    """The worst error, and the most that the operator's promise allows."""

    worst: float
    allowed: float
    unit: str

    @property
    def ok(self) -> bool:
        return self.worst <= self.allowed

    @property
    def index(self) -> tuple[int, ...] | None:
        """Say where in the result the worst error is, if that is known."""
        return self.worst.index if isinstance(self.worst, Deviation) else None

    def __str__(self) -> str:
        worst = self.worst
        text = f"{worst:.3g} {self.unit} (allowed: {self.allowed:.3g})"
        if self.ok or not isinstance(worst, Deviation):
            return text
        return f"{text}, at {list(worst.index)}: {worst.actual:.7g} where {worst.expected:.7g} is right"


def ulps(actual: np.ndarray, expected: np.ndarray, excused: np.ndarray | None = None) -> float:
    """Count the most representable values between any two elements, or for integers their difference.

    NaNs are equal to each other and infinitely far from all else. A wide float zero has no sign, and a value
    below 2^-126 may have been flushed, even one that the reference rounds up to 2^-126.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return np.inf
    bits = f"i{actual.dtype.itemsize}"
    differ = actual.view(bits) != expected.view(bits)
    if excused is not None:
        differ &= ~excused
    if not differ.any():
        return 0.0
    distances = np.zeros(actual.shape)
    distances[differ] = _distances(actual[differ], expected[differ])
    return largest(distances, actual, expected)


def _distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if actual.dtype.kind in "iu":
        return np.abs(actual.astype(np.int64) - expected)
    bits = f"i{actual.dtype.itemsize}"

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
    return distance


def worst_ratio(error: np.ndarray, allowed: np.ndarray | float) -> float:
    """Return the largest error as a share of what is allowed. A NaN error is infinitely bad."""
    return float(np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf).max(initial=0))


def located(verdict: Verdict, results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> Verdict:
    """Give a verdict that names no place the one where a result is furthest from its reference."""
    with np.errstate(all="ignore"):
        pairs = [(a.astype(np.float64), e.astype(np.float64)) for a, e in zip(results, expected, strict=True)]
        agree = [(a == e) | (np.isnan(a) & np.isnan(e)) for a, e in pairs]
        furthest = max(
            largest(np.where(same, 0, np.abs(a - e)), a, e) for (a, e), same in zip(pairs, agree, strict=True)
        )
    if not furthest:
        return verdict
    worst = Deviation(verdict.worst)
    vars(worst).update(vars(furthest))
    return replace(verdict, worst=worst)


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
