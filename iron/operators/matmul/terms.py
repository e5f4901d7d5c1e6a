"""A packed weight's values, as the terms that the kernels multiply. The references and checks use them."""

from typing import NamedTuple

import numpy as np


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
        """|w|, but with offsets the sum of the sizes of its two terms."""
        offsets = None if self.offsets is None else np.abs(self.offsets)
        return Terms(np.abs(self.levels), np.abs(self.scales), offsets).values()


def _flat(groups: np.ndarray) -> np.ndarray:
    return groups.reshape(len(groups), groups.shape[1] * groups.shape[2])
