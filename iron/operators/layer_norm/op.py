from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.dtypes import BF16, F32, WIDE
from iron.formats.minifloat import round_to, to_float64
from iron.operators.add.reference import add, sum_bound
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.layer_norm.design import design
from iron.operators.layer_norm.reference import bound, is_in_range, layer_norm
from iron.operators.rows.accuracy import checked_eps, share_of
from iron.operators.rows.task import RowsOperator, alike
from iron.program import Array, Plan


class LayerNorm(RowsOperator):
    """`op(x, weight, bias=None)`: (x - mean) / sqrt(variance + eps) * weight + bias by rows, as bf16.

    `op(x, weight, bias, residual=r)` normalizes x + r, and returns that sum too, in f32. It is within 1 ulp,
    plus 2^-12 of the term before the bias, plus what an error in the mean of 2^-19 of the largest |x| makes.
    """

    name = "layer_norm"
    cases = (
        Case("bf16"),
        Case("with a residual", variant={"weight": "f32", "residual": "f32"}),
        Case("f16, with no bias", variant={"dtype": "f16", "weight": "f16", "bias": False}),
    )

    def __init__(self, eps: float = 1e-5, **placement: Any) -> None:
        super().__init__(**placement)
        self.eps = checked_eps(eps)

    def _plan(
        self, plan: Plan, x: Array, weight: Array, bias: Array | None = None, residual: Array | None = None
    ) -> Any:
        x = operand(x, "x", WIDE)
        for name, value in {"weight": weight, "bias": weight if bias is None else bias}.items():
            if operand(value, name, WIDE).shape != x.shape[-1:]:
                raise IronValueError(
                    f"{name} must have shape {x.shape[-1:]} for x of shape {x.shape}, but has {value.shape}"
                )
        if residual is not None:
            x = x.astype(F32) + alike(residual, "residual", x, "x")
        y = design(x, weight, bias, self.eps) if x.size else plan.output(x.shape, BF16)
        return y if residual is None else (y, x)

    def _reference(self, x: np.ndarray, weight: np.ndarray, bias: Any = None, residual: Any = None) -> Any:
        if residual is None:
            return round_to(layer_norm(x, weight, bias, self.eps), BF16)
        total = round_to(add(x, residual), F32)
        return self._reference(total, weight, bias), total

    def _check(
        self,
        results: tuple[np.ndarray, ...],
        x: np.ndarray,
        weight: np.ndarray,
        bias: Any = None,
        residual: Any = None,
    ) -> Verdict:
        worst = 0.0
        if residual is not None:
            worst = share_of(sum_bound(x, residual), results[1], add(x, residual))
            x = results[1]  # The norm is of the sum as it was rounded.
        inputs = x, weight, bias, self.eps
        exact = layer_norm(*inputs)
        y = np.where(is_in_range(x, self.eps)[..., None], to_float64(results[0]), exact)
        return Verdict(max(worst, share_of(bound(*inputs), y, exact)), 1, "of the bound")

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        dtype: str = "bf16",
        weight: str = "bf16",
        bias: bool = True,
        residual: str = "none",
    ) -> tuple[Any, ...]:
        offsets = sample(shape[-1:], weight, seed + 2) if bias else None
        inputs = sample(shape, dtype, seed), sample(shape[-1:], weight, seed + 1), offsets
        return inputs if residual == "none" else (*inputs, sample(shape, residual, seed + 3))
