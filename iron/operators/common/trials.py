"""The calls that an image must get right on an NPU before it is trusted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from iron.formats.dtypes import F16, U8
from iron.formats.minifloat import round_to, to_float64
from iron.operators.common.accuracy import Verdict, lean, ulps

# Rounding to nearest leans by about 0, and a core left rounding down by 0.5 or more.
_MOST_LEAN = 0.25


class Judge(Protocol):
    """What a trial needs of its operator."""

    def check(self, result: Any, *inputs: Any) -> Verdict: ...

    def reference(self, *inputs: Any) -> Any: ...


@dataclass(frozen=True)
class Trial:
    """A call whose result must pass `op.check`, and lean to neither side of what is `expected`.

    That is the operator's reference, unless it is given. With `exact`, the two must be equal.
    """

    label: str
    inputs: tuple[Any, ...]
    expected: Callable[[], Any] | None = None
    exact: bool = False
    noise: float = 0  # Errors this small have no side.
    most: float | None = None  # This limits the errors, where these inputs allow less than the promise.

    def fault(self, op: Judge, result: Any) -> str | None:
        """Say how the result is wrong, or return None if it is right."""
        verdict = op.check(result, *self.inputs)
        if not verdict.ok:
            return f"by {verdict}"
        expected = self.expected() if self.expected else op.reference(*self.inputs)
        pairs = zip(result, expected, strict=True) if isinstance(result, tuple) else [(result, expected)]
        for actual, wanted in pairs:
            if self.exact and (distance := ulps(actual, wanted)):
                return f"by {distance:.3g} ulp, where it must be exact"
            if self.most is not None and not (np.abs(to_float64(actual) - wanted) <= self.most).all():
                return f"by more than {self.most:.3g}, as in a wrong rounding mode"
            if (share := lean(actual, wanted, self.noise)) > _MOST_LEAN:
                return f"to one side in {share:.0%} of the results, as in a wrong rounding mode"
        return None


def with_extremes(inputs: tuple[Any, ...]) -> Trial:
    """Rows of the first input become huge, tiny, zero, or not finite, for which kernels have branches."""
    x, *rest = inputs
    if x.itemsize == 1:
        return Trial("every code", (np.arange(x.size).astype(U8).view(x.dtype).reshape(x.shape), *rest))
    rows = to_float64(x).reshape(-1, x.shape[-1]).copy()
    reach = 2.0**12 if x.dtype == F16 else 2.0**80
    rows[0::6] *= reach
    rows[1::6] /= reach
    rows[2::6] = 0
    rows[3::6, 5::96] = -np.inf
    rows[4::6, 7::96] = np.nan
    return Trial("extreme values", (round_to(rows, x.dtype).reshape(x.shape), *rest))
