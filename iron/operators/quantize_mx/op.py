from typing import Any

import numpy as np

from iron.formats.checks import one_of
from iron.formats.dtypes import NAMES, U8, WIDE
from iron.formats.mx import SCALE_RULES
from iron.formats.packing import ceil_div
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case, Operator
from iron.operators.common.mx import BLOCK_BYTES, CODE_DTYPES
from iron.operators.common.streaming import stream
from iron.operators.quantize_mx.design import design
from iron.operators.quantize_mx.reference import quantize_mx
from iron.program import Array, Plan


class QuantizeMX(Operator):
    """`op(x)`: bf16, f16 or f32 to MX `(codes, scales)`, in blocks of 32 along the last axis. Exact.

    Elements are "e4m3", "e5m2" or "e2m1" (uint8, two a byte). Scales are e8m0 codes in uint8, by the rule
    "floor", "rceil", "ceil", "even" or "amax". The last block may be short.
    """

    name = "quantize_mx"
    tries_extremes = True
    cases = (
        Case("e4m3"),
        Case("e5m2 from f16, rceil", {"element": "e5m2", "scale_rule": "rceil"}, {"dtype": "f16"}),
        Case("e2m1 from f32, even", {"element": "e2m1", "scale_rule": "even"}, {"dtype": "f32"}),
        Case("e4m3, amax", {"scale_rule": "amax"}),
    )

    def __init__(self, element: str = "e4m3", scale_rule: str = "floor", **placement: Any) -> None:
        super().__init__(**placement)
        self.element = one_of(element, "element", CODE_DTYPES)
        self.scale_rule = one_of(scale_rule, "scale_rule", SCALE_RULES)

    def _plan(self, plan: Plan, x: Any) -> tuple[Array, Array]:
        x = operand(x, "x", WIDE)
        *rows, k = x.shape
        blocks, block_bytes = ceil_div(k, 32), BLOCK_BYTES[self.element]
        codes, scales = plan.outputs(
            ((*rows, ceil_div(k * block_bytes, 32)), CODE_DTYPES[self.element]), ((*rows, blocks), U8)
        )
        whole = plan.cropped(codes, blocks * block_bytes)
        tiling = design(self.tile_size, NAMES[x.dtype], self.element, self.scale_rule)
        stream(plan, self, tiling, 32 * scales.size, plan.padded(x, 32 * blocks), whole, scales)
        return codes, scales

    def _reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return quantize_mx(x, self.element, self.scale_rule)

    def elements(self, x: Any) -> int:
        return int(operand(x, "x", WIDE).size)

    def variant(self, x: np.ndarray) -> dict[str, Any]:
        return {"dtype": NAMES[x.dtype]}

    def example(self, shape: tuple[int, int], seed: int = 0, dtype: str = "bf16") -> tuple[np.ndarray]:
        return (sample(shape, dtype, seed),)
