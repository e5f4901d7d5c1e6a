import numpy as np

from iron.formats.minifloat import to_float64


def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    half, c, s = cos.shape[1], to_float64(cos)[:, None], to_float64(sin)[:, None]
    a, b, rest = np.split(to_float64(x), [half, 2 * half], axis=-1)
    with np.errstate(invalid="ignore"):
        return np.concatenate([a * c - b * s, b * c + a * s, rest], axis=-1)


def pair_lengths(y: np.ndarray, half: int) -> np.ndarray:
    """Give each value the length of its pair. One that does not turn is alone."""
    a, b, rest = np.split(y, [half, 2 * half], axis=-1)
    return np.concatenate([np.hypot(a, b), np.hypot(a, b), np.abs(rest)], axis=-1)
