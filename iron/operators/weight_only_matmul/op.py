from typing import Any

import numpy as np

from iron.formats import QuantizedWeight
from iron.formats.checks import check_size, matrix
from iron.formats.dtypes import WIDE
from iron.operators.common.base import Case
from iron.operators.forms.records import as_bf16
from iron.operators.matmul.accuracy import Terms
from iron.operators.matmul.base import PackedMatmul
from iron.operators.matmul.layout import DENSE, Layout, WeightInfo
from iron.operators.matmul.records import AnyWeight
from iron.operators.matmul.unit import Activations
from iron.operators.weight_only_matmul import reference
from iron.program import Array, Plan


class WeightOnlyMatmul(PackedMatmul):
    """`op(x, op.repack(weight, bias))`: bf16, f16 or f32 `[..., K]` times a weight `[N, K]`, to `[..., N]`.

    The weight is any QuantizedWeight, or a dense matrix, which is held as bf16. x is rounded to bf16, and
    sums are f32. The result has x's dtype, or `out_dtype`. Each element is within
    (2^-7 + 2^-10 + K * 2^-23) * (sum |x * w| + |bias|) of the exact one.
    """

    name = "weight_only_matmul"
    cases = (
        Case("int4 GEMV"),
        Case("int4 GEMM", variant={"rows": 128}),
        Case("int4 GEMV, groups of 32", variant={"group_size": 32, "bias": True}),
        Case("int8 GEMV, f16", variant={"scheme": "int8", "group_size": -1, "dtype": "f16"}),
        Case("int8 GEMM, zero points", variant={"scheme": "int8", "zeros": True, "rows": 128, "bias": True}),
        Case("fp8 GEMM, f32", variant={"scheme": "fp8", "dtype": "f32", "rows": 128}),
        Case("mxfp8 GEMV", variant={"scheme": "mxfp8"}),
        Case("mxfp4 GEMV", variant={"scheme": "mxfp4"}),
        Case("q4_k GEMV", variant={"scheme": "q4_k"}),
        Case("dense GEMV", variant={"scheme": "bf16"}),
        Case("dense GEMM", variant={"scheme": "bf16", "rows": 128, "bias": True}),
    )

    @property
    def _activations(self) -> Activations:
        return "bf16"

    @staticmethod
    def accepts(weight: Any) -> bool:
        _checked(weight)
        return True

    def _weight(self, weight: Any) -> AnyWeight:
        return _checked(weight)

    def _layout(self, weight: AnyWeight) -> Layout:
        return DENSE if isinstance(weight, np.ndarray) else Layout.of(weight, "pairs")

    def _convert(self, plan: Plan, weights: WeightInfo, x: Array) -> Array:
        return as_bf16(plan, self, x)

    def _linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        return reference.linear(x, weight, bias, self._result_dtype(x))

    def _bound(self, x: np.ndarray, sizes: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return reference.bound(x, sizes, bias)

    def _moved(self, x: np.ndarray, weight: np.ndarray, terms: Terms) -> np.ndarray:
        return reference.moved(x, weight)


def _checked(weight: Any) -> AnyWeight:
    if isinstance(weight, QuantizedWeight):
        return weight
    dense = matrix(weight, "a weight that is no QuantizedWeight", (*WIDE, np.dtype(np.float64)))
    check_size(*dense.shape)
    return dense
