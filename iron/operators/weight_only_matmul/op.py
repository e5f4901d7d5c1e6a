import numpy as np

from iron.errors import IronValueError
from iron.formats import QuantizedWeight
from iron.formats.dtypes import BF16, NAMES
from iron.operators.common.base import Case
from iron.operators.common.lazy import cached_property
from iron.operators.common.run import Run
from iron.operators.common.weights import kernel_group
from iron.operators.convert_fp8.op import ConvertFP8
from iron.operators.matmul.base import PackedMatmul
from iron.operators.matmul.layout import Layout
from iron.operators.matmul.packed import PackedWeight
from iron.operators.weight_only_matmul import reference
from iron.operators.weight_only_matmul.design import design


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
    )
    _design = staticmethod(design)

    @cached_property
    def _to_bf16(self) -> ConvertFP8:
        # On the NPU this would be a second image, and cost two switches a layer.
        return ConvertFP8(BF16, backend="cpu", target=self.target)

    @staticmethod
    def accepts(weight: QuantizedWeight) -> bool:
        return not weight.spec.block

    def _layout(self, weight: QuantizedWeight) -> Layout:
        if not self.accepts(weight):
            raise IronValueError(f"WeightOnlyMatmul has no records for {weight.scheme}; use DequantWeight")
        return Layout(weight.scheme, kernel_group(weight), weight.zeros is not None, False, self._depth)

    def _multiply(self, run: Run, x: np.ndarray, packed: PackedWeight, out: np.ndarray, gemm: bool) -> None:
        spec = design(packed.layout, NAMES[x.dtype], gemm)
        x = np.ascontiguousarray(x) if x.dtype == BF16 else self._to_bf16(x)
        if gemm:
            self._gemm(run, spec, x, None, packed, out)
        else:
            for row in range(len(x)):
                self._gemv(run, spec, x[row], packed, out[row])

    def _linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        return reference.linear(x, weight, bias, x.dtype)

    def _moved(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return reference.moved(x, weight)

    def _bound(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return reference.bound(x, weight, bias)
