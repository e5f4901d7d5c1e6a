from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.bfp import BFP_BYTES, BFP_VALUES
from iron.formats.dtypes import BF16, U8
from iron.formats.packing import ceil_div
from iron.operators.common.arrays import operand
from iron.operators.common.base import Operator
from iron.operators.common.streaming import stream
from iron.operators.dequant_bfp_bf16.design import design
from iron.operators.dequant_bfp_bf16.reference import dequant_bfp
from iron.program import Array, Plan


class DequantBFP(Operator):
    """`op(blocks)`: npu2's block floats, uint8 `[..., 9 * n]`, to bf16 `[..., 8 * n]`. Exact.

    It undoes QuantizeBFP. Results below 2^-126 flush to zero.
    """

    name = "dequant_bfp_bf16"

    def _plan(self, plan: Plan, blocks: Any) -> Array:
        blocks = operand(blocks, "blocks", (U8,))
        count, rest = divmod(blocks.shape[-1], BFP_BYTES)
        if rest:
            raise IronValueError(
                f"blocks must have rows of a multiple of 9 bytes, but has shape {blocks.shape}"
            )
        y = plan.output((*blocks.shape[:-1], count * BFP_VALUES), BF16)
        stream(plan, self, design(self.tile_size), y.size, blocks, y)
        return y

    def _reference(self, blocks: np.ndarray) -> np.ndarray:
        return dequant_bfp(blocks)

    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[np.ndarray]:
        rng, (rows, k) = np.random.default_rng(seed), shape
        blocks = rng.integers(0, 256, (rows, ceil_div(k, BFP_VALUES) * BFP_BYTES), U8)
        exponents = blocks[:, ::BFP_BYTES]
        exponents[...] = rng.integers(20, 240, exponents.shape)
        return (blocks,)
