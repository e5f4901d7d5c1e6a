from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from iron.formats.minifloat import to_float64
from iron.operators.common.accuracy import Verdict, worst_ratio

_TINY = 2.0**-100
_SCORES = 1 << 22  # held at a time


class Scoring(NamedTuple):
    """All that a call has besides q, k and v. Each scale is a number, or one for each head of k and v."""

    scale: Any
    v_scale: Any = 1.0
    window: int | None = None
    causal: bool = True
    lengths: np.ndarray | None = None
    sinks: np.ndarray | None = None
    softcap: float | None = None


class Leeway(NamedTuple):
    """Further error that each result may have: at most, and as its share of the 2-norm."""

    most: np.ndarray
    usual: np.ndarray


def attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, scoring: Scoring) -> np.ndarray:
    """Compute it in float64. q is the last of the positions."""
    y = np.empty(q.shape)
    with np.errstate(all="ignore"):
        for at, weights, values, _ in weighed(q, k, v, scoring):
            y[at] = weights @ values
        return y * _for_each_head(scoring.v_scale, q)


def verdict(
    y: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, scoring: Scoring, leeway: Leeway | None = None
) -> Verdict:
    """Hold y to the promise of docs/attention.md: for each result, and for all in the 2-norm."""
    exact, mean, terms, drift = np.empty((4, *q.shape))
    lost = _TINY if scoring.sinks is None else 2.0**-60  # a sink takes at most 2^99 times a key's weight
    with np.errstate(all="ignore"):
        for at, weights, values, reach in weighed(q, k, v, scoring):
            largest = np.abs(values).max(0, initial=0)
            exact[at], terms[at] = weights @ values, np.sqrt(weights**2 @ values**2)
            mean[at] = weights @ np.abs(values) + lost * largest
            # Scores are f32 sums. However wrong they are, no result leaves the range of the values.
            slip = 2.0**-14 * reach + 2.0**-11 * (scoring.softcap or 0)
            drift[at] = np.fmin(np.expm1(slip) * mean[at], 2 * largest)
        given = to_float64(y) / _for_each_head(scoring.v_scale, q)
        error, floor = np.abs(given - exact), _TINY * max(1, 1 / np.min(scoring.v_scale))
    real = ~(np.isnan(exact) & np.isnan(given))
    most, usual = (drift + leeway.most, drift / 64 + leeway.usual) if leeway else (drift, drift / 64)
    each = worst_ratio(error[real], 2.0**-5 * mean[real] + most[real] + floor)
    error, exact, terms, usual = (np.linalg.norm(part[real]) for part in (error, exact, terms, usual))
    whole = worst_ratio(np.array(error), 0.01 * max(exact, terms) + usual + floor * np.sqrt(y.size + 1))
    return Verdict(max(each, whole), 1, "of the bound")


def _for_each_head(scale: Any, x: np.ndarray) -> np.ndarray:
    """Repeat a scale to [heads of x, 1]."""
    scales = np.asarray(scale, np.float64).reshape(-1, 1)
    return scales.repeat(x.shape[1] // len(scales), 0)


def _visible(own: np.ndarray, positions: int, scoring: Scoring) -> np.ndarray:
    """Say which positions the queries at `own` see, as [queries, positions]."""
    keys = np.arange(positions)
    behind = own[:, None] - keys
    visible = behind >= 0 if scoring.causal else np.ones(behind.shape, bool)
    if scoring.window:
        visible &= np.abs(behind) < scoring.window
    if scoring.lengths is not None:
        sequence = np.searchsorted(np.cumsum(scoring.lengths), keys, side="right")
        visible &= (sequence[own, None] == sequence) & (sequence < len(scoring.lengths))
    return visible


def weighed(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scoring: Scoring
) -> Iterator[tuple[Any, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield where some queries are, their softmax, its values, and each one's largest scale * |q| . |k|."""
    tokens, heads, _ = q.shape
    positions, kv_heads, _ = k.shape
    group = heads // kv_heads
    step = max(_SCORES // max(group * positions, 1), 1)
    sinks = np.full(heads, -np.inf) if scoring.sinks is None else to_float64(scoring.sinks)
    for token in range(0, tokens if heads else 0, step):
        own = positions - tokens + np.arange(token, min(token + step, tokens))
        visible = _visible(own, positions, scoring)
        seen = visible.any(0)
        visible = visible[:, None, seen]
        for head, scale in enumerate(_for_each_head(scoring.scale, k)):
            at = np.s_[token : token + step, head * group : (head + 1) * group]
            queries, keys, sink = to_float64(q[at]), to_float64(k[seen, head]).T, sinks[at[1], None]
            scores = scale * queries @ keys
            if cap := scoring.softcap:
                scores = np.where(np.isfinite(scores), cap * np.tanh(scores / cap), np.nan)
            scores = np.where(visible, scores, -np.inf)
            top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
            weights = np.exp(scores - top)
            weights /= weights.sum(-1, keepdims=True) + np.exp(sink - top)
            weights = np.where(visible.any(-1, keepdims=True), weights, 0)
            reach = np.where(visible, scale * np.abs(queries) @ np.abs(keys), 0)
            yield at, weights, to_float64(v[seen, head]), reach.max(-1, keepdims=True, initial=0)
