"""A weight as the stream that a matmul's cores consume."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iron.backends import Resident
from iron.formats import SCHEME_TABLE, BlockWeight, QuantizedWeight
from iron.formats.dtypes import BF16, F16, F32, U8
from iron.formats.migrations import unpack_version_1
from iron.formats.minifloat import pack_nibbles, to_float64
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.arrays import empty
from iron.operators.common.weights import Columns
from iron.operators.matmul import records
from iron.operators.matmul.accuracy import Terms
from iron.operators.matmul.layout import BIAS_BYTES, CHANNELS, DEPTH, SLICE, STRIP, Layout, WeightInfo
from iron.operators.matmul.records import AnyWeight, WeightParts

_SLAB_BYTES = 1 << 30  # a buffer of weights ends below 4 GiB, and holds whole slabs


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """This is what `repack` returns. It belongs to one kind of operator, and stays on the device.

    Each slab is one step's weights, as bytes [strips, bytes of a strip].
    """

    operator: str
    scheme: str
    shape: tuple[int, int]
    layout: Layout
    slices: int
    order: np.ndarray | None  # the column of x for each of the kernel's, or -1; None if they are in order
    has_bias: bool
    slabs: tuple[Resident, ...]

    @property
    def nbytes(self) -> int:
        return sum(slab.data.nbytes for slab in self.slabs) + (0 if self.order is None else self.order.nbytes)

    def __repr__(self) -> str:
        return (
            f"PackedWeight({self.scheme}, shape={self.shape}, bias={self.has_bias}, "
            f"for {self.operator}, nbytes={self.nbytes})"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(_migrated(state)) if "slices" not in state else state)

    @property
    def info(self) -> WeightInfo:
        any_width = self.layout.is_dense or not SCHEME_TABLE[self.scheme].block
        return WeightInfo(self.layout, self.shape, self.slices, self.has_bias, any_width)

    def blank(self, rows: int) -> "PackedWeight":
        """Make a weight like this one, of so many rows of zeros. It has a cost, but takes no memory."""
        data = np.zeros((ceil_div(rows, STRIP), self.slabs[0].data.shape[1]), U8)
        return replace(self, shape=(rows, self.shape[1]), slabs=_slabs(data))

    def strips(self) -> np.ndarray:
        return self.slabs[0].data if len(self.slabs) == 1 else np.concatenate([s.data for s in self.slabs])


def pack(
    operator: str, weight: AnyWeight, bias: np.ndarray | None, layout: Layout, *below: AnyWeight
) -> PackedWeight:
    """Pack a weight. The rows of any weights `below` follow, each from a new strip."""
    if isinstance(weight, BlockWeight | np.ndarray):
        columns = Columns(round_up(weight.shape[1], DEPTH), np.arange(0), None)
    else:
        columns = Columns.plan(weight, DEPTH)
    width = max(round_up(_used_columns(weight.shape[1], columns.order), SLICE), SLICE)
    slices = width // layout.slice_values
    order = None if columns.order is None else columns.order[:width].astype(np.int32)
    shape = sum(part.shape[0] for part in (weight, *below)), weight.shape[1]
    data = rest = empty((ceil_div(shape[0], STRIP), layout.strip_bytes(slices, bias is not None)), U8)
    for part in (weight, *below):
        own, rest = np.split(rest, [ceil_div(part.shape[0], STRIP)])
        records.write(own, part, columns, layout, slices)
    if bias is not None:
        records.write_bias(data, bias, layout)
    scheme = "bf16" if isinstance(weight, np.ndarray) else weight.scheme
    return PackedWeight(operator, scheme, shape, layout, slices, order, bias is not None, _slabs(data))


def can_stack(parts: Sequence[PackedWeight]) -> bool:
    def kind(p: PackedWeight) -> tuple[object, ...]:
        order = None if p.order is None else p.order.tobytes()
        return p.operator, p.scheme, p.shape[1], p.layout.group, p.slices, order

    return len({kind(p) for p in parts}) == 1 and all(
        p.shape[0] % stacked_rows(p.layout) == 0 for p in parts[:-1]
    )


def stacked_rows(layout: Layout) -> int:
    """Give the number of rows that `stack` can move as one."""
    return STRIP if layout.in_pieces else CHANNELS


def stack(parts: Sequence[PackedWeight]) -> PackedWeight:
    first, n = parts[0], sum(p.shape[0] for p in parts)
    layout, slices, has_bias = first.layout, first.slices, any(p.has_bias for p in parts)
    bias = np.concatenate([_bias(p) for p in parts]) if has_bias else None
    if any(p.layout != layout for p in parts):  # in the type of their scales, or in having zero points
        weight = QuantizedWeight.concatenate(
            [_as_weight(p.scheme, _contents(p), p.layout.group) for p in parts]
        )
        wider = replace(Layout.of(weight, layout.order), in_pieces=layout.in_pieces)
        whole = pack(first.operator, _cut(weight, slices * SLICE), bias, wider)
        return replace(whole, shape=(n, first.shape[1]), order=first.order)

    data = empty((ceil_div(n, STRIP), layout.strip_bytes(slices, has_bias)), U8)
    data[-1:] = 0
    done = 0  # halves of strips
    for part in parts:
        count = round_up(part.shape[0], stacked_rows(layout)) // CHANNELS
        for half in range(2):
            at, source = done + half, part.strips()[: (count + 1 - half) // 2]
            records.copy_halves(data[at // 2 :][: len(source)], at % 2, source, half, layout, slices)
        done += count
    if bias is not None:
        records.write_bias(data, bias, layout)
    return replace(first, shape=(n, first.shape[1]), has_bias=has_bias, slabs=_slabs(data))


def unpack(packed: PackedWeight) -> tuple[np.ndarray, np.ndarray | None]:
    """Give the float64 weight [N, K] and bias. An f32 group scale has kept 17 of its bits."""
    values, k = terms(packed).values(), packed.shape[1]
    columns = slice(k) if packed.order is None else np.argsort(packed.order)[len(packed.order) - k :]
    return values[:, columns], unpack_bias(packed)


def unpack_bias(packed: PackedWeight) -> np.ndarray | None:
    return to_float64(_bias(packed)) if packed.has_bias else None


def terms(packed: PackedWeight) -> Terms:
    return records.terms(_contents(packed), packed.layout)


def _slabs(data: np.ndarray) -> tuple[Resident, ...]:
    most = max(_SLAB_BYTES // data.shape[1], 1)
    return tuple(Resident(data[first : first + most]) for first in range(0, max(len(data), 1), most))


def _rows(packed: PackedWeight) -> records.Rows:
    """Find the weight's rows among the channels of its strips."""
    n = packed.shape[0]
    return packed.layout.channels(ceil_div(n, STRIP))[:n] if packed.layout.in_pieces else slice(n)


def _bias(packed: PackedWeight) -> np.ndarray:
    if not packed.has_bias:
        return np.zeros(packed.shape[0], F32)
    strips = [slab.data[:, -BIAS_BYTES:] for slab in packed.slabs]
    return np.concatenate(strips).view(F32).reshape(-1)[_rows(packed)]


def _contents(packed: PackedWeight) -> WeightParts:
    contents = records.read(packed.strips(), packed.layout, packed.slices)
    parts: list[Any] = [None if part is None else part[_rows(packed)] for part in contents]
    return WeightParts(*parts)


def _as_weight(scheme: str, contents: WeightParts, group: int) -> QuantizedWeight:
    """Make a weight of the parts, with the narrowest scales that lose nothing."""
    spec, (codes, wide, zeros, *_) = SCHEME_TABLE[scheme], contents
    with np.errstate(all="ignore"):
        if spec.mx:
            scales = np.where(np.isnan(wide), 255, np.log2(np.maximum(wide, 2.0**-127)) + 127).astype(U8)
        else:
            exact = (
                t for t in (BF16, F16) if np.array_equal(to_float64(wide.astype(t)), wide, equal_nan=True)
            )
            scales = wide.astype(next(exact, F32))
    stored = pack_nibbles(codes) if spec.bits == 4 else codes.view(spec.code_dtype)
    zeros = None if zeros is None else zeros.view(spec.code_dtype)
    return QuantizedWeight(codes.shape, scheme, stored, scales, zeros, group)


def _cut(weight: QuantizedWeight, k: int) -> QuantizedWeight:
    groups = slice(ceil_div(k, weight.group_size))
    codes, zeros = weight.codes[:, : ceil_div(k * weight.spec.bits, 8)], weight.zeros
    zeros = None if zeros is None else zeros[:, groups]
    return replace(weight, shape=(len(codes), k), codes=codes, scales=weight.scales[:, groups], zeros=zeros)


def _migrated(state: dict[str, Any]) -> PackedWeight:
    """Pack a weight of version 1 anew."""
    old = unpack_version_1(state)
    order = state["order"]
    padded = _as_weight(old.scheme, WeightParts(old.codes, old.scales, old.zeros, None), old.group)
    weight = _cut(padded, _used_columns(state["shape"][1], order))
    packed = pack(state["operator"], weight, old.bias, Layout.of(weight, old.order))
    return replace(
        packed,
        shape=state["shape"],
        order=None if order is None else order[: packed.slices * SLICE].astype(np.int32),
    )


def _used_columns(k: int, order: np.ndarray | None) -> int:
    return k if order is None else int(np.flatnonzero(order >= 0)[-1]) + 1
