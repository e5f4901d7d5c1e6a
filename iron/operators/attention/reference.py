from collections.abc import Iterator
from typing import Any

import numpy as np

from iron.formats.minifloat import to_float64
from iron.operators.common.accuracy import Verdict, worst_ratio

_TINY = 2.0**-100
_SCORES = 1 << 22  # held at a time


def attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, window: int | None, v_scale: float = 1
) -> np.ndarray:
    """Compute it in float64. q is the last of the positions."""
    y = np.empty(q.shape)
    for at, weights, values, _ in _weighed(q, k, v, scale, window):
        with np.errstate(all="ignore"):
            y[at] = weights @ values * v_scale
    return y


def verdict(
    y: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    scale: float,
    window: int | None,
    v_scale: float = 1,
) -> Verdict:
    """Hold y to the promise of docs/attention.md: for each result, and for all in the 2-norm."""
    exact, mean, terms, drift = np.empty((4, *q.shape))
    with np.errstate(all="ignore"):
        for at, weights, values, reach in _weighed(q, k, v, scale, window):
            largest = np.abs(values).max(0)
            exact[at], terms[at] = weights @ values, np.sqrt(weights**2 @ values**2)
            mean[at] = weights @ np.abs(values) + _TINY * largest
            # Scores are f32 sums. However wrong they are, no result leaves the range of the values.
            drift[at] = np.fmin(np.expm1(2.0**-14 * reach) * mean[at], 2 * largest)
        given = to_float64(y) / v_scale
        error, floor = np.abs(given - exact), _TINY * max(1, 1 / v_scale)
    real = ~(np.isnan(exact) & np.isnan(given))
    each = worst_ratio(error[real], 2.0**-5 * mean[real] + drift[real] + floor)
    error, exact, terms, drift = (np.linalg.norm(part[real]) for part in (error, exact, terms, drift))
    whole = worst_ratio(np.array(error), 0.01 * max(exact, terms) + drift / 64 + floor * np.sqrt(y.size + 1))
    return Verdict(max(each, whole), 1, "of the bound")


def _weighed(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, window: int | None
) -> Iterator[tuple[Any, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield where some queries are, their softmax, its values, and each one's largest scale * |q| . |k|."""
    tokens, heads, _ = q.shape
    positions, kv_heads, _ = k.shape
    group, window = heads // kv_heads, window or positions
    step = max(_SCORES // max(group * positions, 1), 1)
    for head in range(kv_heads if heads else 0):
        all_keys, all_values = to_float64(k[:, head]), to_float64(v[:, head])
        for token in range(0, tokens, step):
            at = np.s_[token : token + step, head * group : (head + 1) * group]
            own = positions - tokens + np.arange(token, min(token + step, tokens))[:, None, None]
            seen = np.arange(max(own.min() + 1 - window, 0), own.max() + 1)
            visible = (seen <= own) & (seen > own - window)
            queries, keys = to_float64(q[at]), all_keys[seen].T
            with np.errstate(all="ignore"):
                scores = np.where(visible, scale * queries @ keys, -np.inf)
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                weights /= weights.sum(-1, keepdims=True)
                reach = np.where(visible, scale * np.abs(queries) @ np.abs(keys), 0).max(-1, keepdims=True)
            yield at, weights, all_values[seen], reach
