"""Writing a weight's records, and reading them back.

Writing is on the way to a model's first token. It goes a few strips at a time, so that it stays in the cache,
and GGUF's common types are only moved, a word at a time, and never unpacked.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from iron.backends.host import get_num_threads
from iron.formats import BlockWeight, QuantizedWeight
from iron.formats.blocks import Plane
from iron.formats.dtypes import BF16, F16, F32, I8, U8
from iron.formats.minifloat import decode, decode_e8m0, round_to, to_float64, unpack_nibbles
from iron.formats.packing import ceil_div
from iron.operators.common.arrays import padded
from iron.operators.common.weights import Columns
from iron.operators.matmul.accuracy import Terms
from iron.operators.matmul.layout import (
    BIAS_BYTES,
    CHANNELS,
    DENSE,
    DEPTH,
    SLICE,
    SLICES,
    STRIP,
    Layout,
    RecordFields,
    by_channel,
)

_PIECE_BYTES = 1 << 19
_MOST_THREADS = 4  # more would queue for the interpreter
_PLANE = SLICE * CHANNELS // 2  # the bytes of a slice's nibbles
_BYTES = 0x0101010101010101

AnyWeight = QuantizedWeight | np.ndarray  # An array is a dense matrix.
Rows = slice | np.ndarray


class WeightParts(NamedTuple):
    """Holds rows of a weight, in the kernel's order of columns and with its groups."""

    codes: np.ndarray  # one a byte, or the bf16 values of dense weights
    scales: np.ndarray  # float64
    zeros: np.ndarray | None
    offsets: np.ndarray | None
    shared: np.ndarray | None = None  # of two levels: the part of each scale that is its block's


def write(data: np.ndarray, weight: AnyWeight, columns: Columns, layout: Layout, slices: int) -> None:
    """Fill `data`, which is bytes [strips, bytes of a strip], with all but the bias."""
    strips = len(data)
    count, step = ceil_div(slices, SLICES), max(_PIECE_BYTES // data.shape[1], 1)

    def write_piece(first: int) -> None:
        piece = data[first : first + step]
        rows: Rows = slice(first * STRIP, (first + step) * STRIP)
        if layout.in_pieces:  # The last row stands in for the padding.
            rows = np.minimum(first * STRIP + layout.channels(len(piece)), weight.shape[0] - 1)
        whole, tail = _split(piece, layout, slices)
        records = np.empty((len(piece), count, *whole.shape[2:]), U8) if tail.size else whole
        if isinstance(weight, np.ndarray):
            _write_dense(records, weight[rows])
        elif isinstance(weight, BlockWeight):
            _write_blocks(layout.fields(records), layout, weight, rows, count * DEPTH)
        else:
            _write_arrays(layout.fields(records), layout, weight, rows, columns)
        if tail.size:
            whole[...] = records[:, :-1]
            tail[...] = records[:, -1, :, : tail.shape[-1]]

    firsts = range(0, strips, step)
    threads = min(get_num_threads(), len(firsts) // 2, _MOST_THREADS)
    if not weight.shape[1]:
        data.fill(0)
    elif threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write_piece, firsts))
    else:
        for first in firsts:
            write_piece(first)


def write_bias(data: np.ndarray, bias: np.ndarray, layout: Layout) -> None:
    ordered = padded(bias, len(data) * STRIP)[layout.channels(len(data))]
    data[:, -BIAS_BYTES:].view(F32)[...] = ordered.reshape(len(data), STRIP)


def copy_halves(
    to: np.ndarray, half: int, source: np.ndarray, source_half: int, layout: Layout, slices: int
) -> None:
    """Copy one half of each of some strips, without the bias."""
    for target, part in zip(_split(to, layout, slices), _split(source, layout, slices), strict=True):
        target[..., half, :] = part[..., source_half, :]


def read(data: np.ndarray, layout: Layout, slices: int) -> WeightParts:
    """Read some strips back, with K rounded up to whole records."""
    whole, tail = _split(data, layout, slices)
    count, rows = ceil_div(slices, SLICES), len(data) * STRIP
    records = np.zeros((len(data), count, 2, layout.record_bytes // 2), U8)
    records[:, : whole.shape[1]] = whole
    records[:, whole.shape[1] :, :, : tail.shape[-1]] = tail[:, None]
    if layout.is_dense:
        values = np.ascontiguousarray(_dense_pairs(records)).view(BF16).reshape(rows, count * layout.depth)
        return WeightParts(values, np.ones((rows, 1)), None, None)
    fields = layout.fields(records)
    shared, scales, offsets, zeros = fields[:4]
    if layout.scales == "sub6":
        firsts, seconds, rest = np.split(scales, 3, axis=-1)
        scales = np.concatenate([firsts & 63, (rest & 15) | (firsts >> 6 << 4)], axis=-1)
        offsets = np.concatenate([seconds & 63, (rest >> 4) | (seconds >> 6 << 4)], axis=-1)
    shape = rows, count * DEPTH // layout.group

    def factor(values: np.ndarray, index: int) -> np.ndarray:
        if layout.scales == "none":
            return np.ones(shape)
        wide = decode_e8m0(values) if layout.scales == "e8m0" else to_float64(values)
        with np.errstate(invalid="ignore"):
            if layout.has_two_levels:
                wide = wide * to_float64(shared[..., index, None])
            return wide.reshape(*shape, 2).sum(axis=-1) if layout.scales == "limbs" else wide.reshape(shape)

    codes = _units(_from_planes(fields.codes, layout.bits), layout.unit)
    return WeightParts(
        np.ascontiguousarray(codes).view(U8).reshape(rows, count * DEPTH),
        factor(scales, 0),
        zeros.reshape(shape) if layout.zeros else None,
        factor(offsets, 1) if layout.offsets else None,
        factor(np.ones(scales.shape), 0) if layout.has_two_levels else None,
    )


def terms(contents: WeightParts, layout: Layout) -> Terms:
    codes, scales, zeros, offsets, shared = contents
    if layout.is_dense:
        return Terms(to_float64(codes)[:, None], scales[..., None], None)
    levels = decode(codes, layout.element) if layout.element else codes.view(I8).astype(np.float64)
    levels = levels.reshape(*scales.shape, layout.group)
    levels -= layout.midpoint if zeros is None else zeros[..., None]
    with np.errstate(invalid="ignore"):
        centred = None if offsets is None else (offsets + layout.midpoint * scales)[..., None]
    deferred = scales if layout.scales == "channel" else shared
    return Terms(levels, scales[..., None], centred, None if deferred is None else deferred[..., None])


def _split(data: np.ndarray, layout: Layout, slices: int) -> tuple[np.ndarray, np.ndarray]:
    """View the whole records [strips, count, 2, bytes], and a short last one [strips, 2, bytes]."""
    count, rest = divmod(slices, SLICES)
    end, half = count * layout.record_bytes, layout.half_bytes(rest)
    whole = data[:, :end].reshape(len(data), count, 2, layout.record_bytes // 2)
    return whole, data[:, end : end + 2 * half].reshape(len(data), 2, half)


def _dense_pairs(records: np.ndarray) -> np.ndarray:
    """View dense records as words of two values: (strip, half, channel, record, pair)."""
    return by_channel(records.view("u4").reshape(*records.shape[:3], DENSE.depth // 2, CHANNELS))


def _write_dense(records: np.ndarray, rows: np.ndarray) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = round_to(rows, BF16) if rows.dtype == np.float64 else rows.astype(BF16, copy=False)
    _fill(_dense_pairs(records), padded(narrow, records.shape[1] * DENSE.depth).view("u4"))


def _write_arrays(
    fields: RecordFields, layout: Layout, weight: QuantizedWeight, rows: Rows, columns: Columns
) -> None:
    codes = weight.codes[rows].view(U8)
    codes = unpack_nibbles(codes, weight.shape[1]) if layout.bits == 4 else codes
    codes = padded(codes, columns.width) if columns.order is None else codes.take(columns.order, axis=1)
    _write_codes(fields.codes, layout, codes)
    scales = weight.scales[rows]
    if layout.scales == "channel":
        _fill(fields.scales, scales.astype(F32).repeat(columns.width // DEPTH, axis=1))
    elif layout.scales != "none":
        _fill(fields.scales, _stored(columns.per_group(scales), layout))
    if layout.zeros and weight.zeros is not None:
        _fill(fields.zeros, columns.per_group(weight.zeros[rows]).view(I8))


def _write_blocks(fields: RecordFields, layout: Layout, weight: BlockWeight, rows: Rows, width: int) -> None:
    block = weight.block
    blocks = padded(weight.blocks[rows], width // block.values * block.nbytes).view(block.record)
    n = len(blocks)
    if layout.scales == "sub6":
        _fill(fields.shared[..., :1], blocks["d"])
        _fill(fields.shared[..., 1:], -blocks["e"])
        _fill(fields.scales, blocks["s"])
    else:
        factors = block.factors(blocks.reshape(-1))
        pairs = (fields.scales, *factors[:2]), (fields.offsets, *factors[2:])
        for index, (field, of_block, of_group) in enumerate(pairs):
            if of_block is not None and of_group is not None:
                _fill(fields.shared[..., index : index + 1], of_block.reshape(n, -1))
                _fill(field, of_group.reshape(n, -1, of_group.shape[1]))
            elif of_block is not None:
                _fill(field, _stored(of_block.reshape(n, -1), layout))

    table = weight.spec.table
    if table is not None or block.low.bits < 4:
        codes = block.decode(blocks.reshape(-1)).codes.reshape(n, width)
        _write_codes(fields.codes, layout, codes if table is None else np.array(table, I8).take(codes))
    elif block.high is None:
        _move_low_bits(fields.codes, layout, block.low, blocks["q"])
    else:
        _move_low_bits(fields.codes[..., :_PLANE], layout, block.low, blocks["q"])
        _move_high_bits(fields.codes[..., _PLANE:], layout, block.high, blocks["h"])


def _move_low_bits(plane: np.ndarray, layout: Layout, low: Plane, data: np.ndarray) -> None:
    """A file's plane differs from ours only in which values share a byte."""
    if low.bits == 8 or low.run < SLICE:
        _fill(_units(plane, layout.unit), data.view(layout.unit))
    else:
        # A run of the file holds some slices in its low nibbles, and as many in its high ones.
        runs = plane.reshape(*plane.shape[:4], -1, 2, low.run // SLICE, _PLANE)
        _fill(_units(runs.swapaxes(-2, -3), layout.unit), data.view(layout.unit))
        words = runs.view("u8")
        _exchange(words[..., 0, :, :], words[..., 1, :, :], 4, 0x0F)


def _move_high_bits(plane: np.ndarray, layout: Layout, high: Plane, data: np.ndarray) -> None:
    if high == Plane(2, SLICE):  # the file has four slices in each byte, and we the four quarters of one
        _fill(_units(plane, layout.unit), data.view(layout.unit))
        words = plane.view("u8").reshape(*plane.shape[:4], -1, 2, 2, plane.shape[-1] // 8)
        _exchange(words[..., 0, :, :], words[..., 1, :, :], 4, 0x0F)
        _exchange(words[..., 0, :], words[..., 1, :], 2, 0x33)
    else:
        wide = np.empty((*plane.shape[:-1], _PLANE), U8)
        bits = high.unpack(data.reshape(len(data), -1))
        _write_nibbles(wide, layout, bits)
        parts = np.split(wide.view("u8"), 4 // high.bits, axis=-1)
        plane.view("u8")[...] = sum(part << np.uint64(i * high.bits) for i, part in enumerate(parts))


def _exchange(a: np.ndarray, b: np.ndarray, shift: int, mask: int) -> None:
    """Swap the bits of each byte of `b` under `mask` with those of `a` that lie `shift` above."""
    changes = a >> np.uint64(shift)
    changes ^= b
    changes &= np.uint64(mask * _BYTES)
    b ^= changes
    changes <<= np.uint64(shift)
    a ^= changes


def _write_codes(field: np.ndarray, layout: Layout, codes: np.ndarray) -> None:
    """Write contiguous rows that have one code a byte."""
    if layout.bits == 8:
        _fill(_units(field, layout.unit), codes.view(layout.unit))
    else:
        _write_nibbles(field, layout, codes)


def _write_nibbles(plane: np.ndarray, layout: Layout, nibbles: np.ndarray) -> None:
    """Every value is joined with the one 16 on, which is quick, and half of the results are left out."""
    words = nibbles.reshape(-1).view("u8")
    pairs = np.empty_like(words)
    np.left_shift(words[2:], np.uint64(4), out=pairs[:-2])
    pairs[:-2] |= words[:-2]
    halves = pairs.view(layout.unit).reshape(len(nibbles), -1, 2, SLICE // 2 // layout.unit.itemsize)
    _fill(_units(plane, layout.unit), halves[:, :, 0])


def _from_planes(field: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return field
    low, high = field[..., :_PLANE], field[..., _PLANE:]
    codes = np.concatenate([low & 15, low >> 4], axis=-1)
    if extra := bits - 4:
        mask = (1 << extra) - 1
        codes |= np.concatenate([(high >> at) & mask for at in range(0, 8, extra)], axis=-1) << 4
    return codes


def _units(plane: np.ndarray, unit: np.dtype) -> np.ndarray:
    """View a plane of codes with its bytes as units and its channels as an outer axis."""
    count = plane.shape[-1] // unit.itemsize // CHANNELS
    return by_channel(plane.view(unit).reshape(*plane.shape[:-1], count, CHANNELS))


def _fill(field: np.ndarray, rows: np.ndarray) -> None:
    """Copy a row for each channel into a field, whose first axes are (strip, half, channel)."""
    missing = len(field) * STRIP - len(rows)
    if missing:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    bits = f"u{field.itemsize}"  # NumPy copies its own integers fastest
    field.view(bits)[...] = rows.view(bits).reshape(field.shape)


@cache
def _rounded_f16() -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(F16).astype(BF16).view(np.uint16)


def _stored(scales: np.ndarray, layout: Layout) -> np.ndarray:
    if layout.scales == "limbs":
        return _limbs(scales)
    if layout.scales != "bf16" or scales.dtype == BF16:
        return scales
    if scales.dtype == F16:
        return _rounded_f16().take(scales.view(np.uint16))
    return _limbs(scales)[..., 0]


def _limbs(wide: np.ndarray) -> np.ndarray:
    """Split each f32 into two bf16, on a new last axis, whose sum has 17 of its bits."""
    limbs = np.zeros((*wide.shape, 2), BF16)
    finite = np.isfinite(wide)
    limbs[..., 0] = np.where(finite, np.clip(wide, -(2.0**128 - 2.0**120), 2.0**128 - 2.0**120), wide)
    with np.errstate(invalid="ignore"):
        limbs[..., 1] = np.where(finite, wide - limbs[..., 0].astype(F32), 0)
    return limbs
