from typing import Any, ClassVar

import numpy as np

from iron.errors import IronValueError
from iron.formats import QuantizedWeight
from iron.formats.checks import integer
from iron.operators.common.base import Case
from iron.operators.common.weights import expect_weight
from iron.operators.dynamic_int8_matmul import reference
from iron.operators.forms.records import Quantized, quantized
from iron.operators.matmul.accuracy import Terms
from iron.operators.matmul.base import PackedMatmul
from iron.operators.matmul.layout import SLICE, Layout, WeightInfo
from iron.operators.matmul.unit import Activations
from iron.program import Array, Plan

_GROUPED: dict[str, Any] = {"group_size": SLICE}


class DynamicInt8Matmul(PackedMatmul):
    """`op(x, op.repack(weight, bias))`: like WeightOnlyMatmul, but x is first quantized to int8.

    A row of x has one scale, or with `group_size=32` one for each 32 values, which loses far less. It takes
    all weights but fp8 and MX. Each x moves by up to 0.51 of its step, amax / 127.
    """

    name = "dynamic_int8_matmul"
    cases: ClassVar[tuple[Case, ...]] = (
        Case("int8 GEMM", variant={"scheme": "int8", "group_size": -1, "rows": 128, "bias": True}),
        Case("int8 GEMV", variant={"scheme": "int8", "group_size": -1}),
        Case("int4 GEMM", variant={"rows": 128}),
        Case("int4 GEMV"),
        Case("int4 GEMM, groups of 32, f32", variant={"group_size": 32, "rows": 128, "dtype": "f32"}),
        Case("int8 GEMV, zero points, f16", variant={"scheme": "int8", "zeros": True, "dtype": "f16"}),
        Case("q4_0 GEMV, x in groups", _GROUPED, {"scheme": "q4_0"}),
        Case("q4_0 GEMM, x in groups", _GROUPED, {"scheme": "q4_0", "rows": 128}),
        Case("q4_k GEMM, x in groups", _GROUPED, {"scheme": "q4_k", "rows": 128}),
        Case("q6_k GEMV, x in groups", _GROUPED, {"scheme": "q6_k"}),
        Case("q6_k GEMV of 8 rows, to f32", _GROUPED | {"out_dtype": "f32"}, {"scheme": "q6_k", "rows": 8}),
    )
    flag_names: ClassVar[dict[str, str]] = {"group_size": "activation_group_size"}
    group_size: int | None = None  # also for operators that release 0.1 pickled

    def __init__(self, group_size: int | None = None, out_dtype: str | None = None, **options: Any) -> None:
        super().__init__(out_dtype, **options)
        if group_size is not None and integer(group_size, "group_size") != SLICE:
            raise IronValueError(
                f"group_size must be {SLICE}, or None for one scale a row, but got {group_size}"
            )
        self.group_size = None if group_size is None else SLICE

    @staticmethod
    def accepts(weight: QuantizedWeight) -> bool:
        return expect_weight(weight).spec.kind != "float"

    @property
    def _activations(self) -> Activations:
        return "slice" if self.group_size else "row"

    @property
    def _kind(self) -> str:
        return super()._kind + (f"(group_size={SLICE})" if self.group_size else "")

    def _layout(self, weight: QuantizedWeight) -> Layout:
        if not self.accepts(weight):
            raise IronValueError(
                f"DynamicInt8Matmul takes integer weights, but got {weight.scheme}; use WeightOnlyMatmul"
            )
        return Layout.of(weight, "tiles", rounded=self.group_size is not None)

    def _convert(self, plan: Plan, weights: WeightInfo, x: Array) -> Array:
        return quantized(plan, self, x, Quantized(self.group_size), weights.any_width)

    def _linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        return reference.dynamic_int8_linear(x, weight, bias, self.group_size, self._result_dtype(x))

    def _bound(self, x: np.ndarray, sizes: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return reference.bound(x, sizes, bias, self.group_size)

    def _moved(self, x: np.ndarray, weight: np.ndarray, terms: Terms) -> np.ndarray:
        moved = reference.moved(x, weight, self.group_size)
        if self.group_size:
            moved += reference.shortened(x, weight, terms)
        return moved
