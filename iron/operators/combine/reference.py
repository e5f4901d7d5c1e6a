import numpy as np

from iron.formats.minifloat import to_float64


def combine(rows: np.ndarray, weights: np.ndarray, src_row: np.ndarray) -> np.ndarray:
    """Sum in float64. rows is [groups, slots, hidden], weights [groups, tokens, top_k]."""
    groups, tokens, top_k = weights.shape
    y = np.zeros((groups, tokens, rows.shape[2]))
    group, slot = np.nonzero(src_row >= 0)
    token, choice = np.divmod(src_row[group, slot], top_k)
    with np.errstate(all="ignore"):
        terms = to_float64(rows[group, slot]) * to_float64(weights[group, token, choice])[:, None]
        np.add.at(y, (group, token), terms)
    return y
