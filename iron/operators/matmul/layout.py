"""The records that a matmul's cores consume. aie_kernels/include/iron/matmul.h is the other side of this."""

from dataclasses import dataclass

import numpy as np

from iron.formats.dtypes import BF16, F32, U8
from iron.formats.packing import ceil_div
from iron.formats.weight import MX_ELEMENTS
from iron.operators.common.lazy import cached_property
from iron.operators.common.weights import code_bits

CHANNELS = 32  # that a core computes at once
GEMM_ROWS = 128
BLOCK_ROWS = 32  # in one activation or output object
PER_CHANNEL = -1


@dataclass(frozen=True)
class Layout:
    """A record holds `depth` values of K for 32 channels, as a run of groups.

    A group is its scales as bf16 limbs, 64 bytes of zero points if there are any, and its codes. With
    `int8_tiles` the codes are 8x8 tiles for the int8 multiplier, and else pairs along K, channel by channel.
    `PER_CHANNEL` records have only codes: their scales come in the trailer, beside the bias.
    """

    scheme: str
    group: int
    zeros: bool
    int8_tiles: bool
    depth: int

    @cached_property
    def limbs(self) -> int:
        return 0 if self.group == PER_CHANNEL else 1 if self.scheme in MX_ELEMENTS else 2

    @cached_property
    def span(self) -> int:
        """Values of K in a group."""
        return self.depth if self.group == PER_CHANNEL else self.group

    @cached_property
    def codes_at(self) -> int:
        return 64 * (self.limbs + self.zeros)

    @cached_property
    def record_bytes(self) -> int:
        return self.depth // self.span * (self.codes_at + self.span * CHANNELS * code_bits(self.scheme) // 8)

    def reorder(self, units: np.ndarray) -> np.ndarray:
        """Codes to the kernel's order, or back: in int4 pairs, the middle two nibbles change places."""
        if self.scheme != "int4" or self.int8_tiles:
            return units
        swap = (units ^ units >> 4) & 0x00F0
        return units ^ swap ^ swap << 4

    def fields(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of records [..., chunks, bytes], each with the axes (..., channel axes, chunk, group, rest).

        They are the limbs, the two copies of the zero points, and the codes in units that stay together.
        """
        *outer, chunks, _ = records.shape
        groups = self.depth // self.span
        parts = records.reshape(*outer, chunks, groups, self.record_bytes // groups)
        bits, head = code_bits(self.scheme), parts.shape[:-1]
        limbs = parts[..., : 64 * self.limbs].view(BF16).reshape(*head, self.limbs, 4, 8)
        zeros, codes = parts[..., 64 * self.limbs : self.codes_at], parts[..., self.codes_at :]
        if self.int8_tiles:
            zeros = zeros.reshape(*head, 4, 2 * self.zeros, 8).swapaxes(-3, -2)
            codes = codes.view(f"u{bits}").reshape(*head, self.span // 8, 4, 8)
        else:
            zeros = np.moveaxis(zeros.reshape(*head, 4, 8, 2 * self.zeros), -1, -3)
            unit = 1 if self.scheme == "mxfp4" else 2
            codes = codes.view(f"u{unit}").reshape(*head, self.span * bits // 8 // unit, 4, 8)
        limbs, zeros, codes = (np.moveaxis(v, (-2, -1), (-5, -4)) for v in (limbs, zeros, codes))
        return limbs, zeros, codes


def trailer_fields(trailers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views of the f32 channel scales and bias in trailer records [..., bytes]."""
    return trailers[..., :128].view(F32), trailers[..., 128:256].view(F32)


def gemm_activations(x: np.ndarray, row_scales: np.ndarray | None, depth: int) -> np.ndarray:
    """The activation stream for up to 128 contiguous rows: a header, then each chunk of K as 8x8 tiles."""
    rows, width = x.shape
    object_bytes = BLOCK_ROWS * depth * x.itemsize
    stream = np.zeros(object_bytes + GEMM_ROWS * width * x.itemsize, U8)
    stream[:4].view(np.int32)[0] = rows
    if row_scales is not None:
        stream[64 : 64 + 16 * rows].view(F32).reshape(rows, 4)[:] = row_scales
    eight = f"V{8 * x.itemsize}"
    tiles = stream[object_bytes:].view(eight).reshape(width // depth, GEMM_ROWS // 8, depth // 8, 8)
    _copy_bands(tiles.transpose(1, 3, 0, 2), x.view(eight).reshape(rows, width // depth, depth // 8))
    return stream


def gemm_results(stream: np.ndarray, cores: int, out: np.ndarray) -> None:
    """Fill up to 128 rows of `out` from the output stream of columns that have `cores` cores."""
    rows, n = out.shape
    eight, bands = f"V{8 * out.itemsize}", ceil_div(rows, 8)
    tiles = stream.view(eight).reshape(-1, GEMM_ROWS // BLOCK_ROWS, cores, BLOCK_ROWS // 8, 4, 8)
    blocks = ceil_div(rows, BLOCK_ROWS)
    live = tiles[:, :blocks, :, :bands].transpose(1, 3, 5, 0, 2, 4)
    if live.size * 8 == out.size and out.flags.c_contiguous:
        out.view(eight).reshape(live.shape)[...] = live
    else:
        out[...] = live.copy().reshape(-1, len(tiles) * cores * 4).view(out.dtype)[:rows, :n]


def _copy_bands(bands: np.ndarray, rows: np.ndarray) -> None:
    whole, rest = divmod(len(rows), 8)
    bands[:whole] = rows[: 8 * whole].reshape(whole, 8, *rows.shape[1:])
    if rest:
        bands[whole, :rest] = rows[8 * whole :]
