import math

import numpy as np

from iron.formats.minifloat import to_float64


def glu(gate: np.ndarray, up: np.ndarray, activation: str) -> np.ndarray:
    g = to_float64(gate)
    with np.errstate(all="ignore"):
        if activation == "gelu_erf":
            return g * np.vectorize(math.erfc, otypes=[float])(-g / np.sqrt(2)) / 2 * to_float64(up)
        # (1 + tanh(t)) / 2 is the sigmoid of 2t.
        logit = g if activation == "silu" else np.sqrt(8 / np.pi) * (g + 0.044715 * g**3)
        return g / (1 + np.exp(-logit)) * to_float64(up)
