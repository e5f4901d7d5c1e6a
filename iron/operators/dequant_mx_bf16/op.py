from typing import Any

import numpy as np

from iron.formats.checks import check_shape, one_of
from iron.formats.dtypes import BF16, E8M0, U8
from iron.formats.packing import ceil_div
from iron.operators.common.arrays import operand
from iron.operators.common.base import Case, Operator
from iron.operators.common.mx import BLOCK_BYTES, CODE_DTYPES
from iron.operators.common.streaming import stream
from iron.operators.common.trials import Trial
from iron.operators.dequant_mx_bf16.design import design
from iron.operators.dequant_mx_bf16.reference import dequant_mx
from iron.program import Array, Plan


class DequantMX(Operator):
    """`op(codes, scales)`: MX blocks to bf16 `[..., K]`. Exact. Scale 0 means 2^-127, and 255 NaN.

    Codes are `[..., K]`, or for "e2m1" `[..., K / 2]`; or block by block, like gpt-oss's `[..., K / 32, 16]`.
    """

    name = "dequant_mx_bf16"
    cases = tuple(Case(element, {"element": element}) for element in CODE_DTYPES)

    def __init__(self, element: str = "e4m3", **placement: Any) -> None:
        super().__init__(**placement)
        self.element = one_of(element, "element", CODE_DTYPES)

    def _operands(self, codes: Any, scales: Any) -> tuple[Any, Any]:
        codes = operand(codes, "codes", tuple(dict.fromkeys((CODE_DTYPES[self.element], U8)))).view(U8)
        scales = operand(scales, "scales", (U8, E8M0)).view(U8)
        block_bytes = BLOCK_BYTES[self.element]
        if codes.shape == (*scales.shape, block_bytes):
            codes = codes.reshape(*scales.shape[:-1], scales.shape[-1] * block_bytes)
        blocks = (*codes.shape[:-1], ceil_div(codes.shape[-1], block_bytes))
        check_shape("scales", scales.shape, blocks, f"{self.element} codes of shape {list(codes.shape)}")
        return codes, scales

    def _plan(self, plan: Plan, codes: Any, scales: Any) -> Array:
        codes, scales = self._operands(codes, scales)
        blocks, block_bytes = scales.shape[-1], BLOCK_BYTES[self.element]
        out = plan.output((*codes.shape[:-1], codes.shape[-1] * 32 // block_bytes), BF16)
        arrays = plan.padded(codes, blocks * block_bytes), scales, plan.cropped(out, 32 * blocks)
        stream(plan, self, design(self.tile_size, self.element), 32 * scales.size, *arrays)
        return out

    def _reference(self, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return dequant_mx(*self._operands(codes, scales), self.element)

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        (plain,) = super().trials(*inputs, **keywords)
        codes, scales = plain.inputs
        return [plain, Trial("every scale", (codes, np.arange(scales.size).astype(U8).reshape(scales.shape)))]

    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        rows, k = shape
        codes = rng.integers(0, 256, (rows, ceil_div(k * BLOCK_BYTES[self.element], 32)), U8)
        return codes.view(CODE_DTYPES[self.element]), rng.integers(100, 150, (rows, ceil_div(k, 32)), U8)
