from typing import Any

import numpy as np

from iron.formats import BLOCK_SCHEMES, BlockWeight, QuantizedWeight
from iron.formats.dtypes import BF16, F32, NAMES
from iron.operators.common.arrays import empty, records
from iron.operators.common.base import Case, Operator
from iron.operators.common.run import Cropped, Run
from iron.operators.common.streaming import launch
from iron.operators.common.weights import Columns, expect_weight, kernel_group, sample_weight
from iron.operators.dequant_weight_bf16.blocks import block_design, block_inputs
from iron.operators.dequant_weight_bf16.design import design
from iron.operators.dequant_weight_bf16.reference import dequant_weight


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

    def _run(self, run: Run, weight: Any) -> np.ndarray:
        weight = expect_weight(weight)
        out = run.output(weight.shape, BF16)
        if isinstance(weight, BlockWeight):
            tiling = block_design(self.tile_size, weight.scheme)
            launch(run, self.grid, tiling, out.size, *block_inputs(weight, tiling), out)
            return out
        group, has_zeros = kernel_group(weight), weight.zeros is not None
        tiling = design(
            self.tile_size, group, weight.scheme, NAMES.get(weight.scales.dtype, "e8m0"), has_zeros
        )
        columns = Columns.plan(weight, group)
        parts = [columns.per_group(part) for part in (weight.scales, weight.zeros) if part is not None]
        size = len(out) * columns.width
        fields = [(part, tiling.tile // group * part.itemsize) for part in parts]
        side = records(tiling.tiles(size), tiling.stream.inputs[1], *fields)
        if columns.order is None:
            rows = Cropped(out, columns.width)
            launch(run, self.grid, tiling, size, columns.codes(weight), side, rows.buffer)
            return rows.crop()
        by_group = empty((len(out), columns.width), BF16)
        launch(run, self.grid, tiling, size, columns.codes(weight), side, by_group)
        places = np.argsort(columns.order)[columns.width - weight.shape[1] :]
        return by_group.take(places, axis=1, out=out, mode="clip")

    def _reference(self, weight: QuantizedWeight) -> np.ndarray:
        return dequant_weight(weight)

    def _allowed_ulps(self, weight: QuantizedWeight) -> int:
        if isinstance(weight, BlockWeight):
            return int(weight.spec.offsets or weight.block.values > weight.group_size)
        return int(weight.scales.dtype == F32)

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
