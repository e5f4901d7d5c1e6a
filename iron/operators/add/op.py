from typing import Any

import numpy as np

from iron.formats.checks import dtype_name
from iron.formats.dtypes import DTYPES, NAMES, WIDE
from iron.formats.minifloat import round_to
from iron.operators.add.design import design
from iron.operators.add.reference import add, sum_bound
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.rows.accuracy import share_of, ulp
from iron.operators.rows.task import RowsOperator, alike, declare, streamed
from iron.program import Array, Plan


class Add(RowsOperator):
    """`op(a, b)`: the sum of two arrays of one shape, each bf16, f16 or f32, as bf16 or f32.

    It is formed in f32, to 2^-22 of the larger term, and then rounded to `dtype`.
    """

    name = "add"
    cases = (Case("bf16"), Case("f16 and f32 to f32", {"dtype": "f32"}, {"first": "f16", "second": "f32"}))

    def __init__(self, dtype: Any = "bf16", **placement: Any) -> None:
        super().__init__(**placement)
        self.dtype = dtype_name(dtype, ("bf16", "f32"))

    def _plan(self, plan: Plan, a: Array, b: Array) -> Array:
        a = operand(a, "a", WIDE)
        b = alike(b, "b", a, "a")
        y = plan.output(a.shape, DTYPES[self.dtype])
        sources, streams = streamed(plan, a, b)
        declare(plan, self, design(a, b, streams, self.dtype), sources, (y,))
        return y

    def _reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return round_to(add(a, b), DTYPES[self.dtype])

    def _check(self, results: tuple[np.ndarray, ...], a: np.ndarray, b: np.ndarray) -> Verdict:
        exact = add(a, b)
        allowed = sum_bound(a, b)
        if self.dtype == "bf16":
            allowed = allowed + ulp(exact) / 2
        return Verdict(share_of(allowed, results[0], exact), 1, "of the bound")

    def variant(self, a: np.ndarray, b: np.ndarray) -> dict[str, Any]:
        return {"first": NAMES[a.dtype], "second": NAMES[b.dtype]}

    def example(
        self, shape: tuple[int, int], seed: int = 0, first: str = "bf16", second: str = "bf16"
    ) -> tuple[np.ndarray, np.ndarray]:
        return sample(shape, first, seed), sample(shape, second, seed + 1)
