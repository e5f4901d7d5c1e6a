from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.dtypes import BF16, F16, F32, NAMES, WIDE
from iron.formats.minifloat import round_to, to_float64
from iron.formats.packing import ceil_div, round_up
from iron.limits import MAX_K, check_limit
from iron.operators.add.reference import add, sum_bound
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.common.trials import Trial, with_extremes
from iron.operators.forms.records import declare_with_records
from iron.operators.rms_norm import fusion  # noqa: F401 - Importing it adds its rule.
from iron.operators.rms_norm.design import design, lanes_for
from iron.operators.rms_norm.reference import bound, rms_norm
from iron.operators.rows.accuracy import checked_eps, share_of
from iron.operators.rows.task import RowsOperator, alike, declare
from iron.program import Array, Plan


class RMSNorm(RowsOperator):
    """`op(x, weight)`: x / sqrt(mean(x^2) + eps) * weight along the last axis, as bf16, within 2 ulp.

    `op(x, weight, residual=r)` normalizes x + r, and returns that sum too, in f32.
    """

    name = "rms_norm"
    cases = (
        Case("bf16"),
        Case("with a residual", variant={"weight": "f32", "residual": "f32"}),
        Case("heads of 80", variant={"head": 80}),
        Case("f16", variant={"dtype": "f16", "weight": "f16"}),
    )

    def __init__(self, eps: float = 1e-6, **placement: Any) -> None:
        super().__init__(**placement)
        self.eps = checked_eps(eps)

    def _plan(self, plan: Plan, x: Array, weight: Array, residual: Array | None = None) -> Any:
        x, weight = operand(x, "x", WIDE), operand(weight, "weight", WIDE)
        values = x.shape[-1]
        check_limit("the last axis of x", values, MAX_K)
        if weight.shape != (values,):
            raise IronValueError(
                f"weight must have shape ({values},) for x of shape {x.shape}, but has {weight.shape}"
            )
        if residual is None:
            y = plan.output(x.shape, BF16)
            self._declare(plan, (x,), weight, (y,))
            return y
        residual = alike(residual, "residual", x, "x")
        y, total = plan.outputs((x.shape, BF16), (x.shape, F32))
        self._declare(plan, (x, residual), weight, (y, total))
        return y, total

    def _declare(
        self, plan: Plan, terms: tuple[Array, ...], weight: Array, results: tuple[Array, ...]
    ) -> None:
        if terms[0].size == 0:
            return
        values = weight.size
        width = round_up(values, lanes_for(terms[0].shape))
        terms = tuple(plan.padded(term, width) for term in terms)
        work, inputs = design(plan, terms, plan.padded(weight, width), values, self.eps)
        outputs = tuple(plan.cropped(result, width) for result in results)
        if width == values:
            declare_with_records(plan, self, work, inputs, outputs)
        else:
            declare(plan, self, work, inputs, outputs)

    def _reference(self, x: np.ndarray, weight: np.ndarray, residual: np.ndarray | None = None) -> Any:
        if residual is None:
            return round_to(rms_norm(x, weight, self.eps), BF16)
        total = round_to(add(x, residual), F32)
        return self._reference(total, weight), total

    def _check(
        self, results: tuple[np.ndarray, ...], x: np.ndarray, weight: np.ndarray, residual: Any = None
    ) -> Verdict:
        worst = 0.0
        if residual is not None:
            worst = share_of(sum_bound(x, residual), results[1], add(x, residual))
            x = results[1]  # the norm is of the sum as it was rounded
        worst = max(worst, share_of(bound(x, weight, self.eps), results[0], rms_norm(x, weight, self.eps)))
        return Verdict(worst, 1, "of the bound")

    def variant(self, x: np.ndarray, weight: np.ndarray, residual: Any = None) -> dict[str, Any]:
        return {
            "dtype": NAMES[x.dtype],
            "weight": NAMES[weight.dtype],
            "residual": "none" if residual is None else NAMES[residual.dtype],
            "head": x.shape[-1] if lanes_for(x.shape) == 16 else 0,
        }

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        (plain,) = super().trials(*inputs, **keywords)
        x, *rest = with_extremes(plain.inputs).inputs
        if x.dtype != F16:  # near the very top, the second pass has a branch of its own
            x[0] = round_to(to_float64(plain.inputs[0][0]) * 2.0**120, x.dtype)
        return [plain, Trial("extreme values", (x, *rest))]

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        dtype: str = "bf16",
        weight: str = "bf16",
        residual: str = "none",
        head: int = 0,
    ) -> tuple[np.ndarray, ...]:
        full = (shape[0], ceil_div(shape[1], head), head) if head else shape
        inputs = sample(full, dtype, seed), sample(full[-1:], weight, seed + 1)
        return inputs if residual == "none" else (*inputs, sample(full, residual, seed + 2))
