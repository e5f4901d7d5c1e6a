import numpy as np

from iron.errors import IronValueError
from iron.formats import QuantizedWeight
from iron.formats.dtypes import F32, I8, NAMES
from iron.limits import MAX_K_INT8
from iron.operators.common.base import Case
from iron.operators.common.lazy import cached_property
from iron.operators.common.run import Run
from iron.operators.common.weights import expect_weight, is_per_channel, kernel_group
from iron.operators.dynamic_int8_matmul import reference
from iron.operators.dynamic_int8_matmul.design import design
from iron.operators.matmul.base import PackedMatmul
from iron.operators.matmul.layout import PER_CHANNEL, Layout
from iron.operators.matmul.packed import PackedWeight
from iron.operators.quantize_i8.op import QuantizeI8


class DynamicInt8Matmul(PackedMatmul):
    """`op(x, op.repack(weight, bias))`: like WeightOnlyMatmul, but x is first quantized to int8, row by row.

    It takes int8 and int4 weights. Each element is within 0.51 * (amax(x) / 127) * sum |w|, plus
    rounding, of the exact one.
    """

    name = "dynamic_int8_matmul"
    cases = (
        Case("int8 GEMM", variant={"scheme": "int8", "group_size": -1, "rows": 128, "bias": True}),
        Case("int8 GEMV", variant={"scheme": "int8", "group_size": -1}),
        Case("int4 GEMM", variant={"rows": 128}),
        Case("int4 GEMV"),
        Case("int4 GEMM, groups of 32, f32", variant={"group_size": 32, "rows": 128, "dtype": "f32"}),
        Case("int8 GEMV, zero points, f16", variant={"scheme": "int8", "zeros": True, "dtype": "f16"}),
    )
    _design = staticmethod(design)

    @staticmethod
    def accepts(weight: QuantizedWeight) -> bool:
        return expect_weight(weight).scheme in ("int4", "int8")

    @cached_property
    def _quantize(self) -> QuantizeI8:
        # On the NPU this would be a second image, and cost two switches a layer.
        return QuantizeI8(backend="cpu", target=self.target, tile_size=128)

    def _layout(self, weight: QuantizedWeight) -> Layout:
        if not self.accepts(weight):
            raise IronValueError(
                f"DynamicInt8Matmul takes int8 and int4 weights, but got {weight.scheme}; "
                "use WeightOnlyMatmul"
            )
        has_zeros = weight.zeros is not None
        stays_int32 = is_per_channel(weight) and not has_zeros and weight.shape[1] <= MAX_K_INT8
        return Layout(
            weight.scheme, PER_CHANNEL if stays_int32 else kernel_group(weight), has_zeros, True, self._depth
        )

    def _multiply(self, run: Run, x: np.ndarray, packed: PackedWeight, out: np.ndarray, gemm: bool) -> None:
        spec = design(packed.layout, NAMES[x.dtype], gemm)
        codes, scales = self._quantize(x)
        if gemm:
            self._gemm(run, spec, codes, scales, packed, out)
            return
        for row in range(len(x)):
            stream = np.zeros(spec.x_bytes + x.shape[1], I8)  # the header, and the codes
            stream[64:128].view(F32)[:] = scales[row]
            stream[spec.x_bytes :] = codes[row]
            self._gemv(run, spec, stream, packed, out[row])

    def _linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        return reference.dynamic_int8_linear(x, weight, bias)

    def _moved(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return reference.moved(x, weight)

    def _bound(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return reference.bound(x, weight, bias)
