import numpy as np

from iron.formats.minifloat import to_float64


def causal_conv1d(
    x: np.ndarray, taps: np.ndarray, bias: np.ndarray | None, activation: str | None = None
) -> np.ndarray:
    """Compute it in float64. The last tap is for a token's own row."""
    tokens = len(x) + 1 - taps.shape[1]
    rows, y = to_float64(x), np.zeros((tokens, x.shape[1]))
    with np.errstate(all="ignore"):
        for shift, tap in enumerate(to_float64(taps).T):
            y += rows[shift : shift + tokens] * tap
        if bias is not None:
            y += to_float64(bias)
        return y / (1 + np.exp(-y)) if activation == "silu" else y
