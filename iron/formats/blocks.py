"""The bit layouts of GGUF's blocks. Each decoder takes blocks as records, one a row of its results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from iron.formats.dtypes import F16, F32, I8, U8


class Fields(NamedTuple):
    """What blocks hold. A group's scale is `scale * sub_scales`, and its offset `offset * sub_offsets`."""

    codes: np.ndarray  # one a byte
    scale: np.ndarray  # one a block: f16, but f32 for MXFP4
    sub_scales: np.ndarray | None = None  # int8, one a group; None where a block is one group
    offset: np.ndarray | None = None  # f16, one a block, with the sign that makes it an addend
    sub_offsets: np.ndarray | None = None


@dataclass(frozen=True)
class Block:
    values: int
    record: np.dtype
    decode: Callable[[np.ndarray], Fields]

    @property
    def nbytes(self) -> int:
        return self.record.itemsize


def _block(values: int, **parts: Any) -> Callable[[Callable[[np.ndarray], Fields]], Block]:
    """`parts` come in the order of the file: an f16, or a number of bytes."""
    record = np.dtype([(name, F16, 1) if size is F16 else (name, U8, size) for name, size in parts.items()])
    return lambda decode: Block(values, record, decode)


def _bits(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Fields in runs of bytes: value i of a run is field i // run, from the lowest, of byte i % run."""
    count, size = data.shape
    runs = data.reshape(count, size // run, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=U8)[:, None]
    fields &= (1 << bits) - 1
    return fields.reshape(count, size * 8 // bits)


def _fifth_bits(data: np.ndarray) -> np.ndarray:
    return np.unpackbits(data, axis=1, bitorder="little") * np.uint8(16)


def _k_fields(b: np.ndarray, codes: np.ndarray) -> Fields:
    """Q4_K and Q5_K keep eight scales and eight minima of 6 bits in 12 bytes."""
    scales, minima, rest = np.split(b["s"], 3, axis=1)
    scales = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    minima = np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4])
    return Fields(codes, b["d"], scales.view(I8), -b["e"], minima.view(I8))


def _six_bit_scales(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low | high << 4).view(I8) - np.int8(32)


@_block(32, d=F16, q=16)
def q4_0(b: np.ndarray) -> Fields:
    return Fields(_bits(b["q"], 4, 16), b["d"])


@_block(32, d=F16, e=F16, q=16)
def q4_1(b: np.ndarray) -> Fields:
    return Fields(_bits(b["q"], 4, 16), b["d"], offset=b["e"])


@_block(32, d=F16, h=4, q=16)
def q5_0(b: np.ndarray) -> Fields:
    return Fields(_bits(b["q"], 4, 16) | _fifth_bits(b["h"]), b["d"])


@_block(32, d=F16, e=F16, h=4, q=16)
def q5_1(b: np.ndarray) -> Fields:
    return Fields(_bits(b["q"], 4, 16) | _fifth_bits(b["h"]), b["d"], offset=b["e"])


@_block(32, d=F16, q=32)
def q8_0(b: np.ndarray) -> Fields:
    return Fields(b["q"].view(I8), b["d"])


@_block(256, s=16, q=64, d=F16, e=F16)
def q2_k(b: np.ndarray) -> Fields:
    return Fields(_bits(b["q"], 2, 32), b["d"], (b["s"] & 15).view(I8), -b["e"], (b["s"] >> 4).view(I8))


@_block(256, h=32, q=64, low=8, high=4, d=F16)
def q3_k(b: np.ndarray) -> Fields:
    codes = _bits(b["q"], 2, 32) | _bits(b["h"], 1, 32) * np.uint8(4)
    return Fields(codes, b["d"], _six_bit_scales(_bits(b["low"], 4, 8), _bits(b["high"], 2, 4)))


@_block(256, d=F16, e=F16, s=12, q=128)
def q4_k(b: np.ndarray) -> Fields:
    return _k_fields(b, _bits(b["q"], 4, 32))


@_block(256, d=F16, e=F16, s=12, h=32, q=128)
def q5_k(b: np.ndarray) -> Fields:
    return _k_fields(b, _bits(b["q"], 4, 32) | _bits(b["h"], 1, 32) * np.uint8(16))


@_block(256, q=128, h=64, s=16, d=F16)
def q6_k(b: np.ndarray) -> Fields:
    return Fields(_bits(b["q"], 4, 64) | _bits(b["h"], 2, 32) * np.uint8(16), b["d"], b["s"].view(I8))


@_block(256, d=F16, high=2, low=4, q=128)
def iq4_xs(b: np.ndarray) -> Fields:
    return Fields(
        _bits(b["q"], 4, 16), b["d"], _six_bit_scales(_bits(b["low"], 4, 1), _bits(b["high"], 2, 1))
    )


@_block(32, e=1, q=16)
def mxfp4(b: np.ndarray) -> Fields:
    # llama.cpp doubles the e2m1 values to make them integers, and halves the scale. It has no NaN scale.
    return Fields(_bits(b["q"], 4, 16), np.ldexp(1.0, b["e"].astype(np.int32) - 128).astype(F32))
