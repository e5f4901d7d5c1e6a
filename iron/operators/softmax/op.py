import ml_dtypes
import numpy as np

from iron.formats.dtypes import WIDE
from iron.formats.minifloat import round_to
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.rows.accuracy import share_of
from iron.operators.rows.task import RowsOperator
from iron.operators.softmax.design import design
from iron.operators.softmax.reference import softmax
from iron.program import Array, Plan


class Softmax(RowsOperator):
    """`op(x)`: exp(x) over its sum along the last axis, which may be a whole vocabulary, in x's dtype.

    -inf is a mask, and gives exactly 0. A row with nothing else, or with +inf or NaN, is NaN. Before it is
    rounded, each p is within (2^-11 + 2^-14 * |log p|) of itself, or 2^-100.
    """

    name = "softmax"
    cases = (Case("bf16"), Case("f32", variant={"dtype": "f32"}), Case("f16", variant={"dtype": "f16"}))

    def _plan(self, plan: Plan, x: Array) -> Array:
        return design(x) if operand(x, "x", WIDE).size else plan.output(x.shape, x.dtype)

    def _reference(self, x: np.ndarray) -> np.ndarray:
        return round_to(softmax(x), x.dtype)

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray) -> Verdict:
        exact, limits = softmax(x), ml_dtypes.finfo(x.dtype)
        share = float(limits.eps) / 2 + 2.0**-11 - 2.0**-14 * np.log(np.maximum(exact, 2.0**-100))
        allowed = share * exact + max(float(limits.smallest_subnormal) / 2, 2.0**-100)
        return Verdict(share_of(allowed, results[0], exact), 1, "of the bound")

    def example(self, shape: tuple[int, int], seed: int = 0, dtype: str = "bf16") -> tuple[np.ndarray]:
        return (sample(shape, dtype, seed),)
