"""How a matmul of quantized weights describes itself to the tests, the benchmark and the command line."""

from abc import ABC, abstractmethod
from math import prod
from typing import Any

import numpy as np

from iron.dataflow.patterns.matmul import GEMV_ROWS
from iron.formats import QuantizedWeight
from iron.formats.dtypes import NAMES, WIDE
from iron.operators.common.arrays import operand, sample
from iron.operators.common.sample_weights import sample_weight
from iron.operators.matmul.layout import SLICE
from iron.operators.matmul.packed import PackedWeight

_SCALE_DTYPES = {"bf16": "bf16", "limbs": "f32"}


class PackedExamples(ABC):
    @abstractmethod
    def repack(self, weight: QuantizedWeight, bias: Any = None) -> PackedWeight: ...

    def _shape(self, x: np.ndarray, packed: PackedWeight) -> tuple[int, int]:
        return max(packed.shape[0], 1), packed.slices * SLICE

    def elements(self, x: Any, packed: PackedWeight) -> int:
        return operand(x, "x", WIDE).size * packed.shape[0]

    def variant(self, x: np.ndarray, packed: PackedWeight) -> dict[str, Any]:
        layout, is_gemv = packed.layout, 0 < prod(x.shape[:-1]) <= GEMV_ROWS
        weights = {
            "scheme": packed.scheme,
            "group_size": -1 if layout.scales == "channel" else layout.group,
            "zeros": layout.zeros,
            "symmetric": not layout.zeros,
            "scales": _SCALE_DTYPES.get(layout.scales, "f16"),
        }
        return weights | {"bias": packed.has_bias, "dtype": NAMES[x.dtype], "rows": 1 if is_gemv else 40}

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        scheme: str = "int4",
        group_size: int = 128,
        zeros: bool = False,
        bias: bool = False,
        dtype: str = "bf16",
        rows: int = 1,
        scales: str = "f16",
        symmetric: bool = False,
    ) -> tuple[np.ndarray, PackedWeight]:
        """`zeros` gives int8 zero points, and `symmetric` takes int4's away."""
        weight = sample_weight(shape, seed, scheme, group_size, scales, zeros, symmetric)
        packed = self.repack(weight, sample(shape[:1], "f32", seed + 1) if bias else None)
        return sample((rows, weight.shape[1]), dtype, seed + 2), packed
