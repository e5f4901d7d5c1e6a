from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import integer
from iron.formats.dtypes import I32, NAMES, U8, WIDE
from iron.formats.packing import ceil_div
from iron.limits import check_limit
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case, Operator
from iron.operators.common.trials import Trial, with_extremes
from iron.operators.top_k.design import MOST_K, TopKTask, TopKUnit
from iron.operators.top_k.reference import top_k
from iron.program import Array, Plan

_MOST_WIDTH = 1 << 30


class TopK(Operator):
    """`op(x)` -> `(values, indices)`: the k largest along the last axis, largest first. It is exact.

    The values keep x's dtype, and the indices are int32. Of equals the lowest index comes first. The two
    zeros are equal, and NaN is larger than infinity, as in torch.
    """

    name = "top_k"
    default_channels = max_channels = 1
    cases = (
        Case("8 of bf16", {"k": 8}),
        Case("40 of f32", {"k": 40}, {"dtype": "f32"}),
        Case("1 of f16", {"k": 1}, {"dtype": "f16"}),
    )

    def __init__(self, k: int, **placement: Any) -> None:
        super().__init__(**placement)
        self.k = integer(k, "k")
        if not 1 <= self.k <= MOST_K:
            raise IronValueError(f"k must be from 1 to {MOST_K}, but got {k}")

    def _plan(self, plan: Plan, x: Array) -> tuple[Array, Array]:
        width = operand(x, "x", WIDE).shape[-1]
        if width < self.k:
            raise IronValueError(f"k is {self.k}, but the rows of x have only {width} values")
        check_limit("the last axis of x", width, _MOST_WIDTH)
        shape = (*x.shape[:-1], self.k)
        values, indices = plan.outputs((shape, x.dtype), (shape, I32))
        if x.size:
            # What lies between the rows is streamed too, so they are packed first if that is much.
            rows, pitch = plan.pitched(x)
            if not width * x.itemsize <= pitch <= 2 * width * x.itemsize + 256:
                rows, pitch = plan.dense(x), width * x.itemsize
            unit = TopKUnit(NAMES[x.dtype], self.tile_size)
            task = TopKTask(unit, self.grids, self.k, x.size // width, width, pitch // x.itemsize)
            plan.step(task, (rows,), (values, indices, plan.scratch((0,), U8)))
        return values, indices

    def _reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return top_k(x, self.k)

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray) -> Verdict:
        pairs = zip(results, top_k(x, self.k), strict=True)
        wrong = sum(np.count_nonzero(a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}")) for a, b in pairs)
        return Verdict(int(wrong), 0, "results")

    def variant(self, x: np.ndarray) -> dict[str, Any]:
        """All widths have one image, but a value of a short row costs more."""
        return {"dtype": NAMES[x.dtype], "width": min(1 << (x.shape[-1] - 1).bit_length(), 1 << 17)}

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        """Rows of an odd width begin at every lane."""
        dtype = self._variant(inputs, keywords)["dtype"]
        plain = self.example((4 * self.grid.cores + 1, self.k + 1000 | 1), dtype=dtype)
        return [Trial("random values", plain), with_extremes(plain)]

    def example(
        self, shape: tuple[int, int], seed: int = 0, dtype: str = "bf16", width: int | None = None
    ) -> tuple[np.ndarray]:
        """With `width`, as many values are cut into rows of that length. A row has at least k."""
        rows, columns = shape
        if width:
            rows, columns = ceil_div(rows * columns, width), width
        return (sample((rows if columns else 0, max(columns, self.k)), dtype, seed),)

    def elements(self, x: Any) -> int:
        return int(x.size if isinstance(x, Array) else np.prod(np.shape(x)))
