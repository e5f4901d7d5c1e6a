from typing import Any

import numpy as np

from iron.formats.dtypes import DTYPES
from iron.operators.cast.design import design
from iron.operators.common.base import Case
from iron.operators.convert_fp8.op import ConvertFP8
from iron.operators.rows.task import RowsOperator, declare, line_axes, streamed
from iron.program import Array, Plan


class Cast(RowsOperator, ConvertFP8):
    """`op(x, scale=1.0)`: what `ConvertFP8` gives, from the core of the other row operators.

    It is for writing keys and values to a cache, with `out=`, and takes a slice of a fused qkv as it lies.
    """

    name = "cast"
    cases = (
        Case("bf16 to e4m3", {"dtype": "e4m3"}),
        Case("a copy", {"dtype": "bf16"}, {"scaled": False}),
        Case("f32 to bf16", {"dtype": "bf16"}, {"source": "f32"}),
    )

    def _prepare(self, x: Any, scale: Any = 1.0) -> tuple[Any, Any]:
        return self._with_factor(x, scale)

    def _plan(self, plan: Plan, x: Array, factor: Any) -> Array:
        y = plan.output(x.shape, DTYPES[self.dtype])
        if x.ndim == 0:
            x = x.reshape(1)
        axes = line_axes(x)
        sources, streams = streamed(plan, x, axes=axes)
        declare(plan, self, design(plan, x, streams, axes, self.dtype, factor), sources, (y,))
        return y

    def variant(self, x: np.ndarray, scale: Any = 1.0) -> dict[str, Any]:
        return super().variant(x) | {"scaled": self._with_factor(x, scale)[1] != 1}

    def example(
        self, shape: tuple[int, int], seed: int = 0, source: str = "bf16", scaled: bool = True
    ) -> tuple[np.ndarray, float]:
        x, scale = super().example(shape, seed, source)
        return x, scale if scaled else 1.0
