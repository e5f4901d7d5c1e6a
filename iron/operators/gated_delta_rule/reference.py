from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from iron.formats.minifloat import to_float64
from iron.operators.common.accuracy import Verdict, worst_ratio

_TINY = 2.0**-100


class Recurrence(NamedTuple):
    """The exact results, and for each head the sizes that their errors are measured against."""

    y: np.ndarray
    state: np.ndarray
    y_size: np.ndarray
    state_size: np.ndarray


def gated_delta_rule(arrays: Sequence[np.ndarray], key_heads: Sequence[int], count: int) -> Recurrence:
    """Run it in float64, a token at a time.

    Errors are a share of the terms that were added, even if those cancel. `terms` carries their squares
    through the recurrence, as the covariance of the state's rows if each term were an independent error.
    """
    q, k, v, g, beta, state = map(to_float64, arrays)
    q, k, (heads, depth, _) = q[:, key_heads, None], k[:, key_heads, None], state.shape
    y, y_squares, terms = np.zeros(v.shape), np.zeros((heads, 1, 1)), np.zeros((heads, depth, depth))
    with np.errstate(all="ignore"):
        for t in range(count):
            decay, rate, column = np.exp(g[t, :, None, None]), beta[t, :, None, None], k[t].swapaxes(1, 2)
            terms = decay**2 * terms + np.minimum(decay, abs(1 - decay)) ** 2 * _squares(state) * np.eye(
                depth
            )
            state = decay * state
            delta = rate * (v[t, :, None] - k[t] @ state)
            terms -= rate * column * (k[t] @ terms)
            terms -= rate * (terms @ column) * k[t]
            terms += column * k[t] * (_squares(delta) + rate**2 * k[t] ** 2 @ _squares(state))
            state = state + column * delta
            y[t] = (q[t] @ state)[:, 0]
            y_terms = q[t] @ terms @ q[t].swapaxes(1, 2) + q[t] ** 2 @ _squares(state)
            y_squares += np.maximum(_squares(y[t, :, None]), y_terms)
        state_size = np.maximum(_norms(state), np.sqrt(terms.trace(axis1=1, axis2=2)))
    return Recurrence(y, state, np.sqrt(y_squares[:, 0, 0]), state_size)


def verdict(y: np.ndarray, state: np.ndarray, exact: Recurrence) -> Verdict:
    """Hold each head's y and state to 1% in the 2-norm. A result that should be finite must be."""
    worst = 0.0
    pairs = (y.swapaxes(0, 1), exact.y.swapaxes(0, 1), exact.y_size), (state, exact.state, exact.state_size)
    for given, wanted, size in pairs:
        values, is_finite = to_float64(given), np.isfinite(size)
        if np.isfinite(values[~np.isfinite(wanted)]).any():
            return Verdict(np.inf, 1, "of the bound")
        error = _norms(values[is_finite] - wanted[is_finite])
        worst = max(worst, worst_ratio(error, 0.01 * size[is_finite] + _TINY))
    return Verdict(worst, 1, "of the bound")


def _norms(heads: np.ndarray) -> np.ndarray:
    norms: np.ndarray = np.sqrt((heads**2).sum((1, 2)))
    return norms


def _squares(rows: np.ndarray) -> np.ndarray:
    sums: np.ndarray = (rows**2).sum(-1, keepdims=True)
    return sums
