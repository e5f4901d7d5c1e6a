from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from iron.formats.dtypes import WIDE
from iron.operators.block_float_matmul import design, reference
from iron.operators.common.arrays import operand
from iron.operators.common.base import Case
from iron.operators.common.trials import Trial
from iron.operators.dynamic_int8_matmul.op import DynamicInt8Matmul
from iron.operators.forms.records import as_bf16
from iron.operators.matmul.accuracy import Terms
from iron.operators.matmul.layout import SLICE, WeightInfo
from iron.operators.matmul.packed import PackedWeight
from iron.operators.weight_only_matmul.reference import linear
from iron.program import Array, Plan


class BlockFloatMatmul(DynamicInt8Matmul):
    """`op(x, op.repack(weight, bias))`: like DynamicInt8Matmul(32), but on npu2 in the chip's block floats.

    From 9 rows on, x and the weights are rounded to bfp16, in which what is not finite in x saturates. Fewer
    rows, npu1 and `cpu` take int8 in groups, as does a chip on which these kernels fail. The two operators
    share their packed weights.
    """

    name = "block_float_matmul"
    cases = (
        Case("q4_0 GEMM", variant={"scheme": "q4_0", "rows": 128}),
        Case("q4_k GEMM", variant={"scheme": "q4_k", "rows": 128, "bias": True}),
        Case("int8 GEMM, f32", variant={"scheme": "int8", "group_size": -1, "rows": 40, "dtype": "f32"}),
    )
    flag_names: ClassVar[dict[str, str]] = {}

    def __init__(self, out_dtype: str | None = None, **options: Any) -> None:
        super().__init__(SLICE, out_dtype, **options)

    @property
    def _kind(self) -> str:
        return super()._kind.replace(type(self).__name__, DynamicInt8Matmul.__name__)

    def _declare(self, plan: Plan, x: Array, weights: WeightInfo, slabs: Sequence[Array], y: Array) -> None:
        x = as_bf16(plan, self, x)
        if design.takes_blocks(self.target, x, y):
            design.declare(plan, self, self._grids, x, weights, slabs, y)
        else:
            super()._declare(plan, x, weights, slabs, y)

    def trials(self, x: Any, packed: PackedWeight) -> list[Trial]:
        """Keep those that take the kernels of this call, which for many rows on npu2 depend on K."""
        trials = super().trials(x, packed)
        if self.target != "npu2" or self.variant(operand(x, "x", WIDE), packed)["rows"] == 1:
            return trials
        is_whole = packed.shape[1] % SLICE == 0
        return [trial for trial in trials if (trial.inputs[1].shape[1] % SLICE == 0) == is_whole]

    def _linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        return linear(x, weight, bias, self._result_dtype(x))

    def _bound(self, x: np.ndarray, sizes: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return reference.bound(x, sizes, bias)

    def _moved(self, x: np.ndarray, weight: np.ndarray, terms: Terms) -> np.ndarray:
        return reference.moved(x, weight, terms)
