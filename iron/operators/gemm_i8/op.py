from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats import QuantizedWeight
from iron.formats.dtypes import F32, I8, I32
from iron.limits import MAX_ELEMENTS, MAX_K_INT8, check_limit
from iron.operators.common.arrays import operand
from iron.operators.common.run import Run
from iron.operators.common.trials import Trial
from iron.operators.gemm_i8.design import design
from iron.operators.gemm_i8.reference import gemm_i8
from iron.operators.matmul.base import MatmulOperator
from iron.operators.matmul.layout import PER_CHANNEL, Layout
from iron.operators.matmul.packed import pack
from iron.operators.matmul.trials import FEW_ROWS, MANY_ROWS


class GemmI8(MatmulOperator):
    """`op(a, b)`: int8 `[..., K]` times int8 `[N, K]`, to int32 `[..., N]`. Exact.

    b is laid out anew in each call. DynamicInt8Matmul does that once.
    """

    name = "gemm_i8"

    def _run(self, run: Run, a: Any, b: Any) -> np.ndarray:
        a, b = operand(a, "a", (I8,)), operand(b, "b", (I8,))
        if b.ndim != 2 or a.shape[-1] != b.shape[1]:
            raise IronValueError(
                f"a and b must have shapes [M, K] and [N, K], but have {a.shape} and {b.shape}"
            )
        (n, k), rows = b.shape, int(np.prod(a.shape[:-1]))
        check_limit("K, whose sums must fit an int32,", k, MAX_K_INT8)
        check_limit("the size of the result", rows * n, MAX_ELEMENTS)
        out = run.output((*a.shape[:-1], n), I32)
        layout = Layout("int8", PER_CHANNEL, False, True, self._depth)
        weight = QuantizedWeight((n, k), "int8", b, np.ones((n, min(k, 1)), F32))
        packed = pack(type(self).__name__, self.target, weight, None, layout, self.grid.channels)
        self._gemm(run, design(layout, "int32", True), a.reshape(rows, k), None, packed, out.reshape(rows, n))
        return out

    def _reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return gemm_i8(a, b)

    def _shape(self, a: np.ndarray, b: np.ndarray) -> tuple[int, int]:
        return max(b.shape[0], 1), max(b.shape[1], 1)

    def elements(self, a: Any, b: Any) -> int:
        return operand(a, "a", (I8,)).size * len(b)

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        shape = self._covering_shape
        return [Trial(f"{rows} rows", self.example(shape, rows, rows)) for rows in (MANY_ROWS, FEW_ROWS)]

    def example(
        self, shape: tuple[int, int], seed: int = 0, rows: int = 128
    ) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        return rng.integers(-128, 128, (rows, shape[1]), np.int8), rng.integers(-128, 128, shape, np.int8)
