import math
from typing import Any

import ml_dtypes
import numpy as np

from iron.errors import IronValueError
from iron.formats.dtypes import F32, I32, WIDE
from iron.formats.minifloat import round_to
from iron.limits import check_limit
from iron.operators.combine.design import design, gather, slots_of
from iron.operators.combine.reference import combine
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.rows.accuracy import share_of
from iron.operators.rows.task import RowsOperator
from iron.program import Array, Plan

_MOST_CHOICES = 128


class Combine(RowsOperator):
    """`op(rows, weights, src_row=None)`: each token's sum of its experts' rows, times their weights.

    `rows` is [..., slots, hidden] and `weights` [..., tokens, top_k]. The result is [..., tokens, hidden], in
    the dtype of `rows`. Slot `top_k * token + choice` has that choice's row, unless `src_row` [..., slots]
    gives that number for each slot, or -1 for an unused one. Before it is rounded, a result is within 2^-13
    of the sum of its terms' sizes.
    """

    name = "combine"
    cases = (
        Case("4 experts"),
        Case("8 experts, f32, routed", variant={"top_k": 8, "dtype": "f32", "routed": True}),
    )

    def _plan(self, plan: Plan, rows: Array, weights: Array, src_row: Array | None = None) -> Array:
        rows, weights = operand(rows, "rows", WIDE, 2), operand(weights, "weights", WIDE, 2)
        *leading, tokens, top_k = weights.shape
        slots, hidden = rows.shape[-2:]
        if list(rows.shape[:-2]) != leading or not top_k or (src_row is None and slots != tokens * top_k):
            raise IronValueError(
                "expected rows [..., tokens * top_k, hidden] and weights [..., tokens, top_k], or any number "
                f"of rows with src_row, but got {list(rows.shape)} and {list(weights.shape)}"
            )
        check_limit("top_k", top_k, _MOST_CHOICES)
        groups, shape = math.prod(leading), (*leading, tokens, hidden)
        if src_row is not None:
            if operand(src_row, "src_row", (I32, np.dtype(np.int64))).shape != rows.shape[:-1]:
                raise IronValueError(
                    f"src_row must have shape {list(rows.shape[:-1])}, but has {list(src_row.shape)}"
                )
            shapes = (groups, slots, hidden), (groups, tokens * top_k), (groups, slots)
            given = [
                plan.dense(x).reshape(to) for x, to in zip((rows, weights, src_row), shapes, strict=True)
            ]
            rows, weights = (
                plan.scratch((*shapes[1], hidden), rows.dtype),
                plan.scratch(shapes[1], weights.dtype),
            )
            plan.host(gather, given, (rows, weights))
        if not math.prod(shape):
            return plan.output(shape, rows.dtype)
        return design(rows.reshape(-1, top_k, hidden), weights.reshape(-1, top_k)).reshape(shape)

    def _reference(self, rows: np.ndarray, weights: np.ndarray, src_row: Any = None) -> np.ndarray:
        return round_to(_exact(rows, weights, src_row), rows.dtype)

    def _check(
        self, results: tuple[np.ndarray, ...], rows: np.ndarray, weights: np.ndarray, src_row: Any = None
    ) -> Verdict:
        exact, sizes = _exact(rows, weights, src_row), _exact(np.abs(rows), np.abs(weights), src_row)
        limits = ml_dtypes.finfo(rows.dtype)
        rounding = float(limits.eps) / 2 * np.abs(exact) + max(float(limits.smallest_subnormal) / 2, 2.0**-96)
        return Verdict(share_of(rounding + 2.0**-13 * sizes, results[0], exact), 1, "of the bound")

    def example(
        self, shape: tuple[int, int], seed: int = 0, top_k: int = 4, dtype: str = "bf16", routed: bool = False
    ) -> tuple[np.ndarray, ...]:
        """The result has this shape. If it is `routed`, one choice is dropped, and some slots are unused."""
        rng, (tokens, hidden) = np.random.default_rng(seed), shape
        slots = tokens * top_k + (3 if routed else 0)
        inputs = sample((slots, hidden), dtype, seed), rng.random((tokens, top_k), F32)
        return (*inputs, np.maximum(rng.permutation(slots) - 4, -1).astype(I32)) if routed else inputs


def _exact(rows: np.ndarray, weights: np.ndarray, src_row: np.ndarray | None) -> np.ndarray:
    *leading, tokens, top_k = weights.shape
    groups, (slots, hidden) = math.prod(leading), rows.shape[-2:]
    routing = np.tile(np.arange(slots), (groups, 1)) if src_row is None else src_row.reshape(groups, slots)
    slots_of(routing, tokens * top_k)  # This refuses bad routing.
    y = combine(rows.reshape(groups, slots, hidden), weights.reshape(groups, tokens, top_k), routing)
    return y.reshape(*leading, tokens, hidden)
