import ml_dtypes
import numpy as np

from iron.formats.minifloat import round_to, to_float64
from iron.operators.quantize_mx.reference import quantize_mx


def combine_backward(
    dout: np.ndarray, src_row: np.ndarray, weights: np.ndarray, width: int
) -> tuple[np.ndarray, ...]:
    """Take dout [groups, tokens, hidden], src_row [groups, slots] and weights [groups, tokens, top_k]."""
    exact = np.zeros((*src_row.shape, width))
    for group, slot in np.argwhere(src_row >= 0):
        token, choice = divmod(int(src_row[group, slot]), weights.shape[2])
        weight = float(weights[group, token, choice])
        with np.errstate(invalid="ignore"):
            exact[group, slot, : dout.shape[2]] = to_float64(dout[group, token]) * weight
    out = round_to(exact.reshape(src_row.size, width), ml_dtypes.bfloat16)
    return out, *quantize_mx(out, "e4m3", "amax")
