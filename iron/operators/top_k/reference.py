import numpy as np

from iron.formats.dtypes import I32
from iron.formats.minifloat import to_float64


def top_k(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The sort is stable, so of equals the lowest index comes first. NaN comes before all else."""
    values = to_float64(x)
    indices = np.lexsort((-values, ~np.isnan(values)))[..., :k]
    return np.take_along_axis(x, indices, -1), indices.astype(I32)
