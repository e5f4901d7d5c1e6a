"""How far from the exact product a matmul's result may be.

The promised bounds hold for the worst inputs, and at K = 4096 reach a third of a typical result. So `check`
also works out what rounding can do to the inputs at hand, and holds each element to the smaller of the two.
"""

from typing import NamedTuple

import numpy as np

from iron.formats.dtypes import F16
from iron.formats.minifloat import round_to, to_float64
from iron.operators.common.accuracy import Verdict, largest


class Terms(NamedTuple):
    """In float64 and the kernel's order of columns, a weight is `levels * scales + offsets`."""

    levels: np.ndarray  # [N, groups, values of a group], around zero
    scales: np.ndarray  # [N, groups, 1]
    offsets: np.ndarray | None  # likewise
    deferred: np.ndarray | None = None  # likewise: a factor of the scales that is applied to whole sums

    def values(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            scaled = self.levels * self.scales
            return _flat(scaled if self.offsets is None else scaled + self.offsets)

    def sizes(self) -> np.ndarray:
        """Give |w|, or where there are offsets the sum of the sizes of its two terms."""
        offsets = None if self.offsets is None else np.abs(self.offsets)
        return Terms(np.abs(self.levels), np.abs(self.scales), offsets).values()


def _flat(groups: np.ndarray) -> np.ndarray:
    return groups.reshape(len(groups), groups.shape[1] * groups.shape[2])


def check_product(
    y: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    sizes: np.ndarray,
    bias: np.ndarray,
    promised: np.ndarray,
    moved: np.ndarray,
) -> Verdict:
    """Judge y. The operands are float64, and `sizes` are those of the weights' terms.

    `moved` is what the operator's own rounding of x and the weight does to y.
    """
    exact = x @ weight.T + bias
    sums = (2.0**-16 + x.shape[-1] ** 0.5 * 2.0**-23) * (np.abs(x) @ sizes.T + np.abs(bias))
    stray = 2.0**-7 * np.sqrt(x**2 @ (sizes**2).T)  # a few operands that round the other way
    expected = (moved + sums + stray) * (1 + 2.0**-8) + 2.0**-8 * np.abs(exact)
    floor = 2.0**-24 if y.dtype == F16 else 2.0**-100  # f16 subnormals; flushed products
    bound = np.fmin(promised, expected) + floor
    may_overflow = ~np.isfinite(round_to(np.abs(exact) + bound, y.dtype)) & ~np.isfinite(y)
    error = np.where(may_overflow, 0, np.abs(to_float64(y) - exact) / bound)
    return Verdict(largest(error, y, exact), 1, "of the bound")
