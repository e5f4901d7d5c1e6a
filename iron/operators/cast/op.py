from typing import Any

import numpy as np

from iron.formats.checks import one_of
from iron.formats.dtypes import DTYPES
from iron.operators.cast.design import design
from iron.operators.common.accuracy import Verdict
from iron.operators.common.base import Case
from iron.operators.convert_fp8.op import ConvertFP8
from iron.operators.rows.task import RowsOperator, declare, line_axes, streamed
from iron.program import Array, Plan


class Cast(RowsOperator, ConvertFP8):
    """`op(x, scale=1.0)`: what `ConvertFP8` gives, from the core of the other row operators.

    It is for writing keys and values to a cache, with `out=`, and takes a slice of a fused qkv as it lies.
    With `infinity_to_nan`, an infinite value becomes NaN in fp8, so that an overflow cannot hide in a cache.
    """

    name = "cast"
    cases = (
        Case("bf16 to e4m3", {"dtype": "e4m3"}),
        Case("a copy", {"dtype": "bf16"}, {"scaled": False}),
        Case("f32 to bf16", {"dtype": "bf16"}, {"source": "f32"}),
    )

    infinity_to_nan = False  # Pickles from before this option lack it.

    def __init__(self, dtype: Any, infinity_to_nan: bool = False, **placement: Any) -> None:
        super().__init__(dtype, **placement)
        self.infinity_to_nan = bool(one_of(infinity_to_nan, "infinity_to_nan", (False, True)))

    @property
    def _makes_nan(self) -> bool:
        return self.infinity_to_nan and DTYPES[self.dtype].itemsize == 1

    def _prepare(self, x: Any, scale: Any = 1.0) -> tuple[Any, Any]:
        return self._with_factor(x, scale)

    def _plan(self, plan: Plan, x: Array, factor: Any) -> Array:
        y = plan.output(x.shape, DTYPES[self.dtype])
        if x.ndim == 0:
            x = x.reshape(1)
        axes = line_axes(x)
        sources, streams = streamed(plan, x, axes=axes)
        work = design(plan, x, streams, axes, self.dtype, factor, self._makes_nan)
        declare(plan, self, work, sources, (y,))
        return y

    def _reference(self, x: np.ndarray, scale: Any = 1.0) -> np.ndarray:
        return super()._reference(self._as_converted(x), scale)

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray, scale: Any = 1.0) -> Verdict:
        return super()._check(results, self._as_converted(x), scale)

    def _as_converted(self, x: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(x), x.dtype.type("nan"), x) if self._makes_nan else x

    def variant(self, x: np.ndarray, scale: Any = 1.0) -> dict[str, Any]:
        return super().variant(x) | {"scaled": self._with_factor(x, scale)[1] != 1}

    def example(
        self, shape: tuple[int, int], seed: int = 0, source: str = "bf16", scaled: bool = True
    ) -> tuple[np.ndarray, float]:
        x, scale = super().example(shape, seed, source)
        return x, scale if scaled else 1.0
