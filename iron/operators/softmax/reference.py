import numpy as np

from iron.formats.minifloat import to_float64


def softmax(x: np.ndarray) -> np.ndarray:
    values = to_float64(x)
    with np.errstate(all="ignore"):
        weights = np.exp(values - values.max(-1, keepdims=True, initial=-np.inf))
        return weights / weights.sum(-1, keepdims=True)
