from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def each_input(x: np.ndarray, count: int) -> np.ndarray:
    """Give each chosen expert's rows, [count, T, K]. An x of [T, K] is the same for all."""
    return np.broadcast_to(x, (count, *x.shape[-2:]))


def experts(
    x: np.ndarray, weights: Any, chosen: Sequence[int], linear: Callable[[np.ndarray, Any], np.ndarray]
) -> np.ndarray:
    """`linear(rows, weight)` is the reference of the matmul that one expert is."""
    return np.stack(
        [linear(rows, weights[e]) for rows, e in zip(each_input(x, len(chosen)), chosen, strict=True)]
    )
