from typing import Any

import numpy as np

from iron.errors import IronTypeError
from iron.formats.dtypes import BF16, NAMES, WIDE
from iron.formats.minifloat import round_to
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.forms.records import declare_with_records
from iron.operators.gelu.design import design
from iron.operators.gelu.reference import gelu
from iron.operators.rows.accuracy import share_of, ulp
from iron.operators.rows.task import RowsOperator, streamed
from iron.program import Array, Plan


class GELU(RowsOperator):
    """`op(x)`: x * (1 + erf(x / sqrt(2))) / 2, or with `approximate` its tanh form, as bf16.

    Within 1 ulp, or 2^-13.
    """

    name = "gelu"
    tries_extremes = True
    cases = (Case("erf"), Case("tanh, f32", {"approximate": True}, {"dtype": "f32"}))

    def __init__(self, approximate: bool = False, **placement: Any) -> None:
        super().__init__(**placement)
        if not isinstance(approximate, bool):
            raise IronTypeError(
                f"approximate must be True, for the tanh form, or False, but got {approximate!r}"
            )
        self.approximate = approximate

    def _plan(self, plan: Plan, x: Array) -> Array:
        y = plan.output(operand(x, "x", WIDE).shape, BF16)
        sources, streams = streamed(plan, x)
        declare_with_records(plan, self, design(x, streams, self.approximate), sources, (y,))
        return y

    def _reference(self, x: np.ndarray) -> np.ndarray:
        return round_to(gelu(x, self.approximate), BF16)

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray) -> Verdict:
        exact = gelu(x, self.approximate)
        return Verdict(share_of(np.maximum(ulp(exact), 2.0**-13), results[0], exact), 1, "of the bound")

    def variant(self, x: np.ndarray) -> dict[str, Any]:
        return {"dtype": NAMES[x.dtype]}

    def example(self, shape: tuple[int, int], seed: int = 0, dtype: str = "bf16") -> tuple[np.ndarray]:
        return (sample(shape, dtype, seed),)
