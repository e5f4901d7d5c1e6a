from typing import Any

import numpy as np

from iron.formats.bfp import BFP_BYTES, BFP_VALUES
from iron.formats.dtypes import BF16, U8
from iron.formats.packing import ceil_div
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Operator
from iron.operators.common.streaming import stream
from iron.operators.quantize_bfp.design import design
from iron.operators.quantize_bfp.reference import quantize_bfp
from iron.program import Array, Plan


class QuantizeBFP(Operator):
    """`op(x)`: bf16 `[..., K]` to npu2's block floats, uint8 `[..., 9 * ceil(K / 8)]`. Exact.

    A block of bfp16ebs8 is an exponent E and 8 signed mantissas m, each worth m * 2^(E - 133). Zeros fill the
    last block. The format has no infinity and no NaN, so those saturate.
    """

    name = "quantize_bfp"
    tries_extremes = True

    def _plan(self, plan: Plan, x: Any) -> Array:
        x = operand(x, "x", (BF16,))
        blocks = ceil_div(x.shape[-1], BFP_VALUES)
        y = plan.output((*x.shape[:-1], blocks * BFP_BYTES), U8)
        whole = plan.padded(x, blocks * BFP_VALUES)
        stream(plan, self, design(self.tile_size), whole.size, whole, y)
        return y

    def _reference(self, x: np.ndarray) -> np.ndarray:
        return quantize_bfp(x)

    def elements(self, x: Any) -> int:
        return int(operand(x, "x", (BF16,)).size)

    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[np.ndarray]:
        return (sample(shape, "bf16", seed),)
