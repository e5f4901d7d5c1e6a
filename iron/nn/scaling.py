"""What packing a weight may round or rearrange, kept so that the weight can be saved as it came."""

from typing import NamedTuple

import numpy as np

from iron.formats import SCHEME_TABLE, QuantizedWeight
from iron.formats.dtypes import BF16
from iron.formats.minifloat import decode_e8m0, encode, pack_nibbles, round_to, to_float64
from iron.formats.packing import ceil_div, row_chunks


class Scaling(NamedTuple):
    """All of a QuantizedWeight but its codes."""

    scheme: str
    scales: np.ndarray
    zeros: np.ndarray | None
    group_size: int
    g_idx: np.ndarray | None

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Scaling | None":
        if weight.spec.block:
            return None
        plain = weight.zeros is None or (weight.zeros == weight.spec.zero_point).all()
        return cls(
            weight.scheme, weight.scales, None if plain else weight.zeros, weight.group_size, weight.g_idx
        )

    def weight(self, values: np.ndarray) -> QuantizedWeight:
        """Rebuild the weight that unpacks to these float64 values. Under a scale of 0, any code would do."""
        spec, (n, k) = SCHEME_TABLE[self.scheme], values.shape
        group = np.arange(k) // self.group_size if self.g_idx is None else self.g_idx
        codes = np.empty((n, ceil_div(k * spec.bits, 8)), np.uint8)
        for rows in row_chunks(n, k):
            scales = decode_e8m0(self.scales[rows]) if spec.mx else to_float64(self.scales[rows])
            levels = _levels(values[rows], scales, group, whole=not spec.element)
            if spec.element:
                fields = encode(levels, spec.element)
            else:
                zeros = spec.zero_point if self.zeros is None else self.zeros[rows][:, group]
                fields = (np.rint(levels) + zeros).astype(np.int16).astype(np.uint8)
            codes[rows] = pack_nibbles(fields) if spec.bits == 4 else fields
        codes = codes.view(spec.code_dtype)
        return QuantizedWeight(
            (n, k), self.scheme, codes, self.scales, self.zeros, self.group_size, self.g_idx
        )


def _levels(values: np.ndarray, scales: np.ndarray, group: np.ndarray, whole: bool) -> np.ndarray:
    """A packed scale may be rounded to bf16, which would move an integer level above 128 to its neighbour."""
    with np.errstate(all="ignore"):
        levels = np.nan_to_num(values / scales[:, group], posinf=0, neginf=0)
        rounded_scales = to_float64(round_to(scales, BF16))
        rounded = np.nan_to_num(values / rounded_scales[:, group], posinf=0, neginf=0)
    were_rounded = whole and rounded.any() and np.array_equal(rounded, np.rint(rounded))
    return rounded if were_rounded else levels
