import numpy as np

from iron.formats import QuantizedWeight
from iron.operators.common.base import Case
from iron.operators.matmul.accuracy import Terms
from iron.operators.matmul.base import PackedMatmul
from iron.operators.matmul.design import Activations
from iron.operators.matmul.layout import Layout, WeightInfo
from iron.operators.rows.forms import as_bf16
from iron.operators.weight_only_matmul import reference
from iron.program import Array, Plan


class WeightOnlyMatmul(PackedMatmul):
    """`op(x, op.repack(weight, bias))`: bf16, f16 or f32 `[..., K]` times any QuantizedWeight, to `[..., N]`.

    x is rounded to bf16, sums are f32, and the result has x's dtype. Each element is within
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
    )

    @property
    def _activations(self) -> Activations:
        return "bf16"

    def _layout(self, weight: QuantizedWeight) -> Layout:
        return Layout.of(weight, "pairs")

    def _convert(self, plan: Plan, weights: WeightInfo, x: Array) -> Array:
        return as_bf16(plan, self, x)

    def _linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        return reference.linear(x, weight, bias, x.dtype)

    def _bound(self, x: np.ndarray, sizes: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return reference.bound(x, sizes, bias)

    def _moved(self, x: np.ndarray, weight: np.ndarray, terms: Terms) -> np.ndarray:
        return reference.moved(x, weight)
