import numpy as np

from iron.program import Array


def design(x: Array) -> Array:
    """It is a formula, of three trips through x: for the largest value, for the sum, and for the result."""
    weights = np.exp(x - x.max(-1, keepdims=True))
    result: Array = weights / weights.sum(-1, keepdims=True)
    return result
