from typing import Any

import numpy as np

from iron.formats import BLOCK_SCHEMES, BlockWeight, QuantizedWeight
from iron.formats.dtypes import BF16, F32, I32, NAMES
from iron.operators.common.arrays import records
from iron.operators.common.base import Case, Operator
from iron.operators.common.sample_weights import sample_weight
from iron.operators.common.streaming import Tiled, stream
from iron.operators.common.weights import Columns, expect_weight, kernel_group
from iron.operators.dequant_weight_bf16.design import block_design, block_inputs, design
from iron.operators.dequant_weight_bf16.reference import dequant_weight
from iron.program import Array, Plan


class DequantWeight(Operator):
    """`op(weight)`: any QuantizedWeight to bf16 `[N, K]`.

    Exact; within 1 ulp with f32 scales, with offsets, and with GGUF's two levels of scales.
    """

    name = "dequant_weight_bf16"
    cases = (
        Case("int4"),
        Case("int4, groups of 32", variant={"group_size": 32}),
        Case("int8", variant={"scheme": "int8", "group_size": -1, "scales": "f32"}),
        Case("int8, zero points", variant={"scheme": "int8", "scales": "bf16", "zeros": True}),
        Case("fp8", variant={"scheme": "fp8", "scales": "f32"}),
        Case("mxfp8", variant={"scheme": "mxfp8"}),
        Case("mxfp4", variant={"scheme": "mxfp4"}),
        *(Case(scheme, variant={"scheme": scheme}) for scheme in BLOCK_SCHEMES),
    )

    def _prepare(self, weight: Any) -> tuple[Any, ...]:
        weight = expect_weight(weight)
        n, k = weight.shape
        if isinstance(weight, BlockWeight):
            tiling = block_design(self.tile_size, weight.scheme)
            return tiling, (n, k), k, *block_inputs(weight, tiling), None
        group, has_zeros = kernel_group(weight), weight.zeros is not None
        tiling = design(
            self.tile_size, group, weight.scheme, NAMES.get(weight.scales.dtype, "e8m0"), has_zeros
        )
        columns = Columns.plan(weight, group)
        parts = [columns.per_group(part) for part in (weight.scales, weight.zeros) if part is not None]
        fields = [(part, tiling.tile // group * part.itemsize) for part in parts]
        side = records(tiling.tiles(n * columns.width), tiling.stream.inputs[1], *fields)
        places = None if columns.order is None else np.argsort(columns.order)[columns.width - k :].astype(I32)
        return tiling, (n, k), columns.width, columns.codes(weight), side, places

    def _plan(
        self,
        plan: Plan,
        tiling: Tiled,
        shape: tuple[int, int],
        width: int,
        codes: Array,
        side: Array,
        places: Any,
    ) -> Array:
        out = plan.output(shape, BF16)
        rows = plan.cropped(out, width) if places is None else plan.scratch((shape[0], width), BF16)
        stream(plan, self, tiling, rows.size, codes, side, rows)
        return out if places is None else plan.take(rows, places, out)

    def _reference(self, weight: QuantizedWeight) -> np.ndarray:
        return dequant_weight(weight)

    def _allowed_ulps(self, weight: QuantizedWeight) -> int:
        if isinstance(weight, BlockWeight):
            has_two_levels = weight.block.values > weight.group_size
            return 1 if weight.spec.offsets or has_two_levels else 0
        return 1 if weight.scales.dtype == F32 else 0

    def variant(self, weight: QuantizedWeight) -> dict[str, Any]:
        if isinstance(weight, BlockWeight):
            return {"scheme": weight.scheme}
        scales, zeros = NAMES.get(weight.scales.dtype, "f16"), weight.zeros is not None
        return {"scheme": weight.scheme, "group_size": kernel_group(weight), "scales": scales, "zeros": zeros}

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        scheme: str = "int4",
        group_size: int = 128,
        scales: str = "f16",
        zeros: bool = False,
    ) -> tuple[QuantizedWeight]:
        return (sample_weight(shape, seed, scheme, group_size, scales, zeros),)
