from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import one_of
from iron.formats.dtypes import BF16, WIDE
from iron.formats.minifloat import round_to
from iron.limits import check_limit
from iron.operators.causal_conv1d.design import design
from iron.operators.causal_conv1d.reference import causal_conv1d
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.rows.accuracy import share_of, ulp
from iron.operators.rows.task import RowsOperator
from iron.program import Array, Plan

_MOST_TAPS = 64


class CausalConv1d(RowsOperator):
    """`op(x [L - 1 + T, C], taps [C, L], bias=None)`: each channel convolved with its own taps.

    The result is bf16 [T, C]. The first L - 1 rows of x are those before the tokens, or zeros at the start.
    The last tap is for a token's own row. `activation` is None or "silu". Within 1 ulp, plus 2^-12 of the sum
    of the terms' sizes.
    """

    name = "causal_conv1d"
    cases = (
        Case("4 taps, SiLU", {"activation": "silu"}),
        Case("3 taps, f32, a bias", variant={"taps": 3, "dtype": "f32", "bias": True}),
    )

    def __init__(self, activation: str | None = None, **placement: Any) -> None:
        super().__init__(**placement)
        self.activation = None if activation is None else one_of(activation, "activation", ("silu",))

    def _plan(self, plan: Plan, x: Array, taps: Array, bias: Array | None = None) -> Array:
        x, taps = operand(x, "x", WIDE), operand(taps, "taps", WIDE)
        if x.ndim != 2 or taps.ndim != 2 or len(taps) != x.shape[1] or not 1 <= taps.shape[1] <= len(x) + 1:
            raise IronValueError(
                f"expected x [L - 1 + T, C] and taps [C, L], but got {list(x.shape)} and {list(taps.shape)}"
            )
        channels, length = taps.shape
        check_limit("the number of taps", length, _MOST_TAPS)
        if bias is not None and operand(bias, "bias", WIDE).shape != (channels,):
            raise IronValueError(f"bias must have shape [{channels}], but has {list(bias.shape)}")
        if len(x) < length or not channels:
            return plan.output((len(x) + 1 - length, channels), BF16)
        # The host packs each tap's values side by side: once, if they are constants.
        return design(x, [plan.dense(taps[:, i]) for i in range(length)], bias, self.activation)

    def _reference(self, x: np.ndarray, taps: np.ndarray, bias: Any = None) -> np.ndarray:
        return round_to(causal_conv1d(x, taps, bias, self.activation), BF16)

    def _check(
        self, results: tuple[np.ndarray, ...], x: np.ndarray, taps: np.ndarray, bias: Any = None
    ) -> Verdict:
        exact = causal_conv1d(x, taps, bias, self.activation)
        sizes = causal_conv1d(np.abs(x), np.abs(taps), None if bias is None else np.abs(bias))
        return Verdict(
            share_of(ulp(exact) + 2.0**-12 * sizes + 2.0**-96, results[0], exact), 1, "of the bound"
        )

    def example(
        self, shape: tuple[int, int], seed: int = 0, taps: int = 4, dtype: str = "bf16", bias: bool = False
    ) -> tuple[np.ndarray, ...]:
        """The result has this shape."""
        tokens, channels = shape
        inputs = sample((taps - 1 + tokens, channels), dtype, seed), sample((channels, taps), dtype, seed + 1)
        return (*inputs, sample((channels,), dtype, seed + 2)) if bias else inputs
