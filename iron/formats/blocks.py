"""The bit layouts of GGUF's blocks. Each function takes blocks as records, and gives a row for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from iron.formats.dtypes import F16, F32, I8, U8


class Factors(NamedTuple):
    """A group's scale is `scale * sub_scales`, and its offset `offset * sub_offsets`."""

    scale: np.ndarray  # one a block: f16, but f32 for MXFP4
    sub_scales: np.ndarray | None = None  # int8, one a group; None where a block is one group
    offset: np.ndarray | None = None  # f16, one a block, with the sign that makes it an addend
    sub_offsets: np.ndarray | None = None


class DecodedBlocks(NamedTuple):
    """Decoded blocks hold their codes, one a byte, and the same fields as Factors."""

    codes: np.ndarray
    scale: np.ndarray
    sub_scales: np.ndarray | None = None
    offset: np.ndarray | None = None
    sub_offsets: np.ndarray | None = None


class Plane(NamedTuple):
    """A plane packs fields in runs of bytes. Value i of a run is field i // run of byte i % run."""

    bits: int
    run: int

    def unpack(self, data: np.ndarray) -> np.ndarray:
        if self == (1, 1):
            return np.unpackbits(data, axis=1, bitorder="little")
        count, size = data.shape
        runs = data.reshape(count, size // self.run, 1, self.run)
        fields = runs >> np.arange(0, 8, self.bits, dtype=U8)[:, None]
        fields &= (1 << self.bits) - 1
        return fields.reshape(count, size * 8 // self.bits)


@dataclass(frozen=True)
class Block:
    """The low bits of the codes are the record's field `q`, and any high ones its field `h`."""

    values: int
    record: np.dtype
    low: Plane
    high: Plane | None
    factors: Callable[[np.ndarray], Factors]

    @property
    def nbytes(self) -> int:
        return self.record.itemsize

    @property
    def has_power(self) -> bool:
        """Tell whether the scale is a power of two, whose exponent is the record's byte `e`."""
        return self.factors is _power

    def decode(self, records: np.ndarray) -> DecodedBlocks:
        if self.low.bits == 8:
            return DecodedBlocks(records["q"].view(I8), *self.factors(records))
        codes = self.low.unpack(records["q"])
        if self.high:
            codes |= self.high.unpack(records["h"]) * np.uint8(1 << self.low.bits)
        return DecodedBlocks(codes, *self.factors(records))


def _block(values: int, factors: Callable[[np.ndarray], Factors], **parts: Any) -> Block:
    """Describe a block by its `parts`, in the order of the file. Each is an f16, a Plane or a size."""
    sizes = {name: values * p.bits // 8 if isinstance(p, Plane) else p for name, p in parts.items()}
    record = np.dtype([(name, F16, 1) if size is F16 else (name, U8, size) for name, size in sizes.items()])
    return Block(values, record, parts["q"], parts.get("h"), factors)


def _scale(b: np.ndarray) -> Factors:
    return Factors(b["d"])


def _scale_and_offset(b: np.ndarray) -> Factors:
    return Factors(b["d"], offset=b["e"])


def _power(b: np.ndarray) -> Factors:
    # llama.cpp doubles the e2m1 values to make them integers, and halves the scale. It has no NaN scale.
    return Factors(np.ldexp(1.0, b["e"].astype(np.int32) - 128).astype(F32))


def _nibble_pairs(b: np.ndarray) -> Factors:
    return Factors(b["d"], (b["s"] & 15).view(I8), -b["e"], (b["s"] >> 4).view(I8))


def _six_bit_pairs(b: np.ndarray) -> Factors:
    """Unpack eight scales and eight minima from 12 bytes."""
    scales, minima, rest = b["s"][:, :4], b["s"][:, 4:8], b["s"][:, 8:]
    scales = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    minima = np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4])
    return Factors(b["d"], scales.view(I8), -b["e"], minima.view(I8))


def _six_bit_scales(low: Plane, high: Plane) -> Callable[[np.ndarray], Factors]:
    return lambda b: Factors(b["d"], (low.unpack(b["a"]) | high.unpack(b["b"]) << 4).view(I8) - np.int8(32))


def _byte_scales(b: np.ndarray) -> Factors:
    return Factors(b["d"], b["s"].view(I8))


q4_0 = _block(32, _scale, d=F16, q=Plane(4, 16))
q4_1 = _block(32, _scale_and_offset, d=F16, e=F16, q=Plane(4, 16))
q5_0 = _block(32, _scale, d=F16, h=Plane(1, 1), q=Plane(4, 16))
q5_1 = _block(32, _scale_and_offset, d=F16, e=F16, h=Plane(1, 1), q=Plane(4, 16))
q8_0 = _block(32, _scale, d=F16, q=Plane(8, 32))
q2_k = _block(256, _nibble_pairs, s=16, q=Plane(2, 32), d=F16, e=F16)
q3_k = _block(256, _six_bit_scales(Plane(4, 8), Plane(2, 4)), h=Plane(1, 32), q=Plane(2, 32), a=8, b=4, d=F16)
q4_k = _block(256, _six_bit_pairs, d=F16, e=F16, s=12, q=Plane(4, 32))
q5_k = _block(256, _six_bit_pairs, d=F16, e=F16, s=12, h=Plane(1, 32), q=Plane(4, 32))
q6_k = _block(256, _byte_scales, q=Plane(4, 64), h=Plane(2, 32), s=16, d=F16)
iq4_xs = _block(256, _six_bit_scales(Plane(4, 1), Plane(2, 1)), d=F16, b=2, a=4, q=Plane(4, 16))
mxfp4 = _block(32, _power, e=1, q=Plane(4, 16))
