"""The table of weight schemes. Code asks a scheme's row what it needs to know, and compares no names."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import numpy as np

from iron.errors import IronValueError
from iron.formats import blocks
from iron.formats.checks import either
from iron.formats.dtypes import I8, U8
from iron.formats.minifloat import ELEMENTS, decode
from iron.formats.mx import BLOCK

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Scheme:
    """A weight's value is `(level(code) - zero) * scale + offset`, with the last three set for each group."""

    name: str
    bits: int  # of a code
    group_size: int | None = None  # None if each weight chooses its own
    signed: bool = False  # integer codes are two's complement
    element: str | None = None  # the float format of the codes
    table: tuple[int, ...] | None = None  # the level of each code
    zeros: bool = False  # a weight may give each group a zero point
    zero_point: int = 0  # that of every group, unless the weight gives its own
    offsets: bool = False
    mx: bool = False  # scales are stored as e8m0 bytes
    block: blocks.Block | None = None  # GGUF's layout, which keeps codes and scales together
    gguf_type: int | None = None

    @property
    def kind(self) -> Literal["integer", "float", "table"]:
        if self.element:
            return "float"
        return "table" if self.table else "integer"

    @property
    def code_dtype(self) -> np.dtype:
        """A weight's `codes` have this dtype."""
        if self.element and self.bits == 8:
            return ELEMENTS[self.element].dtype
        return I8 if self.signed else U8

    def levels(self, codes: np.ndarray) -> np.ndarray:
        """Return what codes, one a byte, stand for before any zero point, as a fresh float64 array."""
        if self.element:
            return decode(codes, self.element)
        return np.array(self.table, np.float64)[codes] if self.table else codes.astype(np.float64)


_ROWS = (
    Scheme("int4", 4, zeros=True, zero_point=8),
    Scheme("int8", 8, signed=True, zeros=True),
    Scheme("fp8", 8, element="e4m3"),
    Scheme("mxfp8", 8, BLOCK, element="e4m3", mx=True),
    Scheme("mxfp4", 4, BLOCK, element="e2m1", mx=True),
    Scheme("q4_0", 4, 32, zero_point=8, block=blocks.q4_0, gguf_type=2),
    Scheme("q4_1", 4, 32, offsets=True, block=blocks.q4_1, gguf_type=3),
    Scheme("q5_0", 5, 32, zero_point=16, block=blocks.q5_0, gguf_type=6),
    Scheme("q5_1", 5, 32, offsets=True, block=blocks.q5_1, gguf_type=7),
    Scheme("q8_0", 8, 32, signed=True, block=blocks.q8_0, gguf_type=8),
    Scheme("q2_k", 2, 16, offsets=True, block=blocks.q2_k, gguf_type=10),
    Scheme("q3_k", 3, 16, zero_point=4, block=blocks.q3_k, gguf_type=11),
    Scheme("q4_k", 4, 32, offsets=True, block=blocks.q4_k, gguf_type=12),
    Scheme("q5_k", 5, 32, offsets=True, block=blocks.q5_k, gguf_type=13),
    Scheme("q6_k", 6, 16, zero_point=32, block=blocks.q6_k, gguf_type=14),
    Scheme("iq4_nl", 4, 32, table=_IQ4, block=blocks.q4_0, gguf_type=20),
    Scheme("iq4_xs", 4, 32, table=_IQ4, block=blocks.iq4_xs, gguf_type=23),
    Scheme("mxfp4_gguf", 4, 32, table=_TWICE_E2M1, block=blocks.mxfp4, gguf_type=39),
)
SCHEME_TABLE: Mapping[str, Scheme] = MappingProxyType({row.name: row for row in _ROWS})
SCHEMES = tuple(row.name for row in _ROWS if not row.block)  # those that `QuantizedWeight.quantize` makes
BLOCK_SCHEMES = tuple(row.name for row in _ROWS if row.block)


def get_scheme(name: object, among: tuple[str, ...] = tuple(SCHEME_TABLE)) -> Scheme:
    if isinstance(name, str) and name in among:
        return SCHEME_TABLE[name]
    hint = ", a GGUF type that we read (as a BlockWeight) but do not make" if name in BLOCK_SCHEMES else ""
    raise IronValueError(f"scheme must be {either(among)}, but got {name!r}{hint}")
