from typing import Any

import numpy as np

from iron.formats.checks import one_of
from iron.formats.dtypes import I8, I32, U8
from iron.formats.packing import ceil_div
from iron.operators.common.arrays import operand
from iron.operators.common.base import Case, Operator
from iron.operators.common.streaming import stream
from iron.operators.unpack_int.design import design
from iron.operators.unpack_int.reference import unpack_int
from iron.program import Array, Plan


class UnpackInt(Operator):
    """`op(packed)`: int32 or uint8 words to one byte a field, lowest field first. Exact.

    The result is uint8, or with `signed` int8, read as two's complement.
    """

    name = "unpack_int"
    cases = (Case("uint4"), Case("int4", {"signed": True}), Case("uint8", {"bits": 8}))

    def __init__(self, bits: int = 4, signed: bool = False, **placement: Any) -> None:
        super().__init__(**placement)
        self.bits = one_of(bits, "bits", (4, 8))
        self.signed = one_of(signed, "signed", (False, True))

    def _plan(self, plan: Plan, packed: Any) -> Array:
        packed = operand(packed, "packed", (I32, U8, np.dtype(np.uint32)))
        fields = packed.shape[-1] * packed.itemsize * 8 // self.bits
        out = plan.output((*packed.shape[:-1], fields), I8 if self.signed else U8)
        tiling = design(self.tile_size, self.bits, self.signed)
        stream(plan, self, tiling, out.size, packed, out)
        return out

    def _reference(self, packed: np.ndarray) -> np.ndarray:
        return unpack_int(packed, self.bits, self.signed)

    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[np.ndarray]:
        words = (shape[0], ceil_div(shape[1] * self.bits, 32))
        return (np.random.default_rng(seed).integers(-(2**31), 2**31, words, np.int32),)
