import numpy as np

from iron.operators.glu.reference import glu


def gelu(x: np.ndarray, approximate: bool) -> np.ndarray:
    return glu(x, np.ones((), np.float32), "gelu" if approximate else "gelu_erf")
