from functools import partial
from math import prod
from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats import QuantizedWeight
from iron.formats.dtypes import F32, I8, I32
from iron.formats.packing import ceil_div
from iron.limits import MAX_ELEMENTS, MAX_K_INT8, check_limit
from iron.operators.common.arrays import operand
from iron.operators.common.base import Case
from iron.operators.common.trials import Trial
from iron.operators.gemm_i8.reference import gemm_i8
from iron.operators.matmul.base import MatmulOperator
from iron.operators.matmul.design import declare, gemv_rows, output
from iron.operators.matmul.layout import DEPTH, SLICE, Layout, WeightInfo
from iron.operators.matmul.packed import PackedWeight, pack, unpack
from iron.operators.matmul.trials import EVEN, FEW_ROWS, MANY_ROWS, RAGGED
from iron.program import Array, Plan

_PLAIN, _PACKED = Layout("rows", 8, DEPTH, "none"), Layout("tiles", 8, DEPTH, "none")
_K = "K, whose sums must fit an int32,"


class GemmI8(MatmulOperator):
    """`op(a, b)`: int8 `[..., K]` times int8 `[N, K]`, to int32 `[..., N]`. Exact.

    For a b that is used again, `op(a, op.repack(b))` is faster.
    """

    name = "gemm_i8"
    cases = (Case("default"), Case("packed GEMV", variant={"rows": 1, "packed": True}))

    def repack(self, b: Any) -> PackedWeight:
        b = operand(b, "b", (I8,))
        if b.ndim != 2:
            raise IronValueError(f"b must have shape [N, K], but has {b.shape}")
        n, k = b.shape
        check_limit(_K, k, MAX_K_INT8)
        ones = np.ones((n, min(k, 1)), F32)
        return pack(self._kind, QuantizedWeight((n, k), "int8", b, ones), None, _PACKED)

    def _prepare(self, a: Any, b: Any) -> tuple[Any, ...]:
        return (a, self._own(b).info, *b.slabs) if isinstance(b, PackedWeight) else (a, None, b)

    def _plan(self, plan: Plan, a: Array, weights: WeightInfo | None, *slabs: Array) -> Array:
        a = operand(a, "a", (I8,))
        shape = weights.shape if weights else operand(slabs[0], "b", (I8,)).shape
        if len(shape) != 2 or a.shape[-1] != shape[1]:
            raise IronValueError(
                f"a and b must have shapes [M, K] and [N, K], but have {a.shape} and {shape}"
            )
        n, k = shape
        rows = prod(a.shape[:-1])
        check_limit(_K, k, MAX_K_INT8)
        check_limit("the size of the result", rows * n, MAX_ELEMENTS)
        y, written = output(plan, (*a.shape[:-1], n), I32)
        if weights is None:
            weights = WeightInfo(_PLAIN, (n, k), ceil_div(k, SLICE) or 1)
            slabs = (plan.padded(slabs[0], weights.slices * SLICE),)
        declare(plan, self._grids, a.reshape(rows, k), "plain", lambda x: x, weights, slabs, written)
        return y

    def _reference(self, a: np.ndarray, b: np.ndarray | PackedWeight) -> np.ndarray:
        return gemm_i8(a, unpack(b)[0] if isinstance(b, PackedWeight) else b)

    def _shape(self, a: np.ndarray, b: np.ndarray | PackedWeight) -> tuple[int, int]:
        return max(b.shape[0], 1), max(b.shape[1], 1)

    def elements(self, a: Any, b: Any) -> int:
        return operand(a, "a", (I8,)).size * (b.shape[0] if isinstance(b, PackedWeight) else len(b))

    def variant(self, a: np.ndarray, b: np.ndarray | PackedWeight) -> dict[str, Any]:
        if not isinstance(b, PackedWeight):
            return {}
        return {"packed": True, "rows": 1 if 0 < prod(a.shape[:-1]) <= gemv_rows("plain") else MANY_ROWS}

    def trials(self, a: Any, b: Any) -> list[Trial]:
        variant = self.variant(operand(a, "a", (I8,)), b)
        many, few = (2, 1) if variant.get("rows") == 1 else (MANY_ROWS, FEW_ROWS)
        trials = []
        for shape, rows in ((RAGGED, many), (EVEN, few)):
            x, plain = self.example(shape, rows, rows)
            given = self.repack(plain) if variant else plain
            trials.append(Trial(f"{rows} rows", (x, given), partial(gemm_i8, x, plain), exact=True))
        return trials

    def example(
        self, shape: tuple[int, int], seed: int = 0, rows: int = 128, packed: bool = False
    ) -> tuple[np.ndarray, Any]:
        rng = np.random.default_rng(seed)
        a, b = rng.integers(-128, 128, (rows, shape[1]), np.int8), rng.integers(-128, 128, shape, np.int8)
        return a, self.repack(b) if packed else b
