"""A weight as the stream that a matmul's cores consume."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iron.backends import Resident
from iron.formats import QuantizedWeight
from iron.formats.dtypes import BF16, F32, I8, U8
from iron.formats.minifloat import decode, decode_e8m0, to_float64, unpack_nibbles
from iron.formats.packing import ceil_div
from iron.operators.common.arrays import empty
from iron.operators.common.weights import CODES, Columns, code_bits
from iron.operators.matmul.layout import CHANNELS, PER_CHANNEL, Layout, trailer_fields

_SLAB_WEIGHTS = 1 << 28  # in one dispatch: a GEMM of this size is modelled at well under the driver's 2 s
_STEP_WEIGHTS = 1 << 21  # repacked at once, so that the temporaries stay small


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """What `repack` returns. It belongs to one kind of operator and one target, and stays on the device.

    Each slab is one dispatch, as bytes [column rounds, records, cores of a column, record].
    """

    operator: str
    target: str
    shape: tuple[int, int]
    layout: Layout
    cores: int
    chunks: int
    order: np.ndarray | None  # the column of x for each of the kernel's, or -1; None if they are in order
    has_bias: bool
    slabs: tuple[Resident, ...]

    @property
    def scheme(self) -> str:
        return self.layout.scheme

    @property
    def has_trailer(self) -> bool:
        return self.has_bias or self.layout.group == PER_CHANNEL

    @property
    def nbytes(self) -> int:
        return sum(slab.data.nbytes for slab in self.slabs) + (0 if self.order is None else self.order.nbytes)

    def __repr__(self) -> str:
        return (
            f"PackedWeight({self.scheme}, shape={self.shape}, bias={self.has_bias}, "
            f"for {self.operator} on {self.target}, nbytes={self.nbytes})"
        )

    def tiles(self) -> list[np.ndarray]:
        """For each 32 channels, its records."""
        return _tiles([slab.data for slab in self.slabs])[: ceil_div(self.shape[0], CHANNELS)]


def pack(
    operator: str, target: str, weight: QuantizedWeight, bias: np.ndarray | None, layout: Layout, cores: int
) -> PackedWeight:
    n, k = weight.shape
    columns = Columns.plan(weight, layout.depth)
    chunks, per_channel = max(columns.width // layout.depth, 1), layout.group == PER_CHANNEL
    slabs = _blank_slabs(n, layout, cores, chunks, bias is not None or per_channel)
    step, first = max(_STEP_WEIGHTS // (cores * CHANNELS * chunks * layout.depth), 1), 0
    for part in (slab[i : i + step] for slab in slabs for i in range(0, len(slab), step)):
        records = part.swapaxes(1, 2)
        rows = slice(first, first + len(part) * cores * CHANNELS)
        first = rows.stop
        if k:
            limbs, zeros, codes = layout.fields(records[:, :, :chunks])
            _fill(codes, layout.reorder(columns.codes(weight, rows).view(codes.dtype)))
            if weight.zeros is not None:
                _fill(zeros, np.repeat(columns.per_group(weight.zeros[rows]).view(U8), 2, axis=1))
            if per_channel:
                _fill(trailer_fields(records[:, :, -1])[0], weight.scales[rows].astype(F32))
            else:
                _fill(limbs, _limbs(columns.per_group(weight.scales[rows])))
        if bias is not None:
            _fill(trailer_fields(records[:, :, -1])[1], bias[rows])
    residents = tuple(map(Resident, slabs))
    return PackedWeight(
        operator, target, (n, k), layout, cores, chunks, columns.order, bias is not None, residents
    )


def can_stack(parts: Sequence[PackedWeight]) -> bool:
    def kind(p: PackedWeight) -> tuple[object, ...]:
        order = None if p.order is None else p.order.tobytes()
        return p.operator, p.target, p.shape[1], p.layout, p.cores, p.chunks, order

    return len({kind(p) for p in parts}) == 1 and all(p.shape[0] % CHANNELS == 0 for p in parts[:-1])


def stack(parts: Sequence[PackedWeight]) -> PackedWeight:
    p = parts[0]
    n, has_bias = sum(each.shape[0] for each in parts), any(each.has_bias for each in parts)
    slabs = _blank_slabs(n, p.layout, p.cores, p.chunks, has_bias or p.has_trailer)
    for target, tile in zip(_tiles(slabs), (tile for each in parts for tile in each.tiles()), strict=False):
        target[: len(tile)] = tile
    residents = tuple(map(Resident, slabs))
    return PackedWeight(
        p.operator, p.target, (n, p.shape[1]), p.layout, p.cores, p.chunks, p.order, has_bias, residents
    )


def unpack(packed: PackedWeight) -> tuple[np.ndarray, np.ndarray | None]:
    """The float64 weight [N, K] and bias, for the references. An f32 group scale has kept 17 of its bits."""
    layout, (n, k) = packed.layout, packed.shape
    records = np.concatenate([slab.data for slab in packed.slabs]).swapaxes(1, 2)
    rows, groups = len(records) * packed.cores * CHANNELS, packed.chunks * layout.depth // layout.span
    limbs, zeros, codes = (np.ascontiguousarray(v) for v in layout.fields(records[:, :, : packed.chunks]))
    codes = layout.reorder(codes).view(U8)
    codes = unpack_nibbles(codes) if code_bits(layout.scheme) == 4 else codes
    element = CODES[layout.scheme]
    values = to_float64(codes.view(I8)) if element.startswith("int") else decode(codes, element)
    values = values.reshape(rows, groups, layout.span)
    if layout.zeros:
        values -= zeros.view(I8).reshape(rows, groups, 2)[..., :1]
    channel_scales, bias = (to_float64(v).reshape(rows) for v in trailer_fields(records[:, :, -1]))
    with np.errstate(invalid="ignore"):
        if layout.group == PER_CHANNEL:
            values *= channel_scales[:, None, None]
        else:
            values *= to_float64(limbs).reshape(rows, groups, layout.limbs).sum(axis=-1, keepdims=True)
    values = values.reshape(rows, groups * layout.span)[:n]
    columns = slice(k) if packed.order is None else np.argsort(packed.order)[len(packed.order) - k :]
    return values[:, columns], bias[:n] if packed.has_bias else None


def _blank_slabs(n: int, layout: Layout, cores: int, chunks: int, trailer: bool) -> list[np.ndarray]:
    rounds = ceil_div(n, cores * CHANNELS)
    most = max(_SLAB_WEIGHTS // (cores * CHANNELS * chunks * layout.depth) // 8 * 8, 1)
    slabs = [
        empty((min(most, rounds - first), chunks + trailer, cores, layout.record_bytes), U8)
        for first in range(0, max(rounds, 1), most)
    ]
    for slab in slabs:
        slab.fill(0)
    return slabs


def _tiles(slabs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [records[:, core] for slab in slabs for records in slab for core in range(slab.shape[2])]


def _fill(field: np.ndarray, rows: np.ndarray) -> None:
    """Copy a row for each channel into a field, whose first axes are [round, core, channel...]."""
    channels = field.shape[0] * field.shape[1] * CHANNELS
    if len(rows) < channels:
        rows = np.concatenate([rows, np.zeros((channels - len(rows), *rows.shape[1:]), rows.dtype)])
    field[...] = rows.reshape(field.shape)


def _limbs(scales: np.ndarray) -> np.ndarray:
    """[N, G, limbs] of bf16 that sum to each scale: exactly for f16, bf16 and e8m0."""
    if scales.dtype == U8:
        return decode_e8m0(scales).astype(BF16)[..., None]
    wide = scales.astype(F32)
    limbs = np.zeros((*scales.shape, 2), BF16)
    finite = np.isfinite(wide)
    limbs[..., 0] = np.where(finite, np.clip(wide, -(2.0**128 - 2.0**120), 2.0**128 - 2.0**120), wide)
    with np.errstate(invalid="ignore"):
        limbs[..., 1] = np.where(finite, wide - limbs[..., 0].astype(F32), 0)
    return limbs
