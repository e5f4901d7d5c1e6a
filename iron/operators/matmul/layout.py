"""The records that a matmul's cores consume. aie_kernels/include/iron/record.h is the other side of this."""

from dataclasses import astuple, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from iron.formats import QuantizedWeight
from iron.formats.dtypes import BF16, F16, F32, I8, U8
from iron.formats.packing import ceil_div
from iron.limits import MAX_K_INT8
from iron.operators.common.lazy import cached_property
from iron.operators.common.weights import is_per_channel, kernel_group

CHANNELS = 32  # that a core computes at once
STRIP = 2 * CHANNELS
SLICE, SLICES = 32, 8  # values of K in a slice, and slices in a record
DEPTH = SLICE * SLICES
DENSE_SLICE = 8
BIAS_BYTES = STRIP * 4


class ScaleStorage(NamedTuple):
    """Says how a group's scale is stored, and likewise its offset."""

    dtype: np.dtype  # of its parts
    bits: int


SCALES = {
    "none": ScaleStorage(U8, 0),
    "bf16": ScaleStorage(BF16, 16),
    "f16": ScaleStorage(F16, 16),
    "limbs": ScaleStorage(BF16, 32),  # two that sum to it
    "e8m0": ScaleStorage(U8, 8),
    "channel": ScaleStorage(F32, 32),  # the same in every record, and applied after the last
    "sub8": ScaleStorage(I8, 8),  # times an f16 that the record's groups share
    "sub6": ScaleStorage(U8, 6),  # the same, in GGUF's 12 bytes for eight scales and eight minima
}

Order = Literal["tiles", "pairs", "rows"]


class RecordFields(NamedTuple):
    """Views of records. All but the codes have the axes (strip, half, channel, record, block, value)."""

    shared: np.ndarray  # the f16 scale, and offset, of a block with two levels
    scales: np.ndarray
    offsets: np.ndarray
    zeros: np.ndarray
    codes: np.ndarray  # (strip, record, half, block, slice, byte)


@dataclass(frozen=True)
class Layout:
    """A weight is a run of strips of 64 channels, and a strip is a record for each 256 values of K.

    A record is two halves of 32 channels, and a half is a run of blocks: some groups' scales, offsets and
    zero points, and then their codes, 32 values of K at a time. Every field has the channels innermost.
    The codes of a channel stay together for 8 bytes in the order "tiles", and for 2 in "pairs". Under 8 bits,
    value k shares a byte with value k + 16, and any higher bits follow in a plane of their own.

    The last record's halves stop where K does, and the bias follows them. "rows" is a plain int8 matrix.
    Dense weights are codes of 16 bits with no scales, and their slices have 8 values.

    With `in_pieces`, a core gives its 32 results as two objects of 16 f32 each, and the two cores take turns.
    A strip's second and third 16 channels have then changed places, so that the results land in order.
    """

    order: Order
    bits: int
    group: int
    scales: str
    element: str | None = None  # the format of float codes
    midpoint: int = 0  # the zero point of every group, if they have none of their own
    zeros: bool = False
    offsets: bool = False
    in_pieces: bool = False

    @classmethod
    def of(cls, weight: QuantizedWeight, order: Order, rounded: bool = False) -> "Layout":
        """Choose a weight's layout. With `rounded`, a scale that the kernel would round is stored as bf16."""
        spec = weight.spec
        bits = 8 if spec.table else max(spec.bits, 4)
        midpoint = 1 << (spec.bits - 1) if spec.kind == "integer" and not spec.signed else 0
        if spec.block:
            assert spec.group_size
            group, zeros = spec.group_size, False
            scales = "bf16" if spec.block.has_power else "f16"
            if spec.block.values == DEPTH:
                scales = "sub6" if spec.offsets and group == SLICE else "sub8"
        else:
            group = kernel_group(weight)
            zeros = weight.zeros is not None and bool((weight.zeros != midpoint).any())
            scales = {BF16: "bf16", F16: "f16", F32: "limbs", U8: "e8m0"}[weight.scales.dtype]
            stays_int32 = spec.signed and not zeros and weight.shape[1] <= MAX_K_INT8
            if order == "tiles" and stays_int32 and is_per_channel(weight):
                group, scales = DEPTH, "channel"
        if rounded and scales in ("f16", "limbs") and not spec.offsets:
            scales = "bf16"
        return cls(order, bits, group, scales, spec.element, midpoint, zeros, spec.offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), astuple(self)  # without what is cached

    @cached_property
    def tag(self) -> str:
        """The tag names this format in the names of its kernels."""
        if self.is_dense:
            return "bf16"
        parts = [self.element or f"int{self.bits}", f"g{self.group}", self.scales]
        if self.zeros:
            parts.append("zeros")
        if self.offsets:
            parts.append("offsets")
        if self.order == "rows":
            parts.append("rows")
        if self.midpoint not in (0, 1 << (self.bits - 1)):
            parts.append(f"m{self.midpoint}")
        return "_".join(parts)

    @property
    def is_dense(self) -> bool:
        return self.bits == 16

    @property
    def slice_values(self) -> int:
        return DENSE_SLICE if self.is_dense else SLICE

    @property
    def depth(self) -> int:
        """Count the values of K in a record."""
        return SLICES * self.slice_values

    def channels(self, strips: int) -> np.ndarray:
        """List the rows of a weight in the order in which so many strips hold them. It is its own inverse."""
        quarters = np.arange(strips * STRIP).reshape(strips, 2, 2, STRIP // 4)
        return (quarters.swapaxes(1, 2) if self.in_pieces else quarters).reshape(-1)

    @cached_property
    def has_two_levels(self) -> bool:
        return self.scales in ("sub8", "sub6")

    @cached_property
    def unit(self) -> np.dtype:
        return np.dtype("u2" if self.order == "pairs" else "u8")

    @cached_property
    def block_slices(self) -> int:
        """Fields of a byte a group take two groups to fill a vector."""
        if self.has_two_levels:
            return SLICES
        return self.group // SLICE * (2 if self.zeros or self.scales == "e8m0" else 1)

    @cached_property
    def _field_bytes(self) -> tuple[int, int, int, int]:
        """Give the bytes in a block of the first four `RecordFields`."""
        groups = self.block_slices * SLICE // self.group
        scales = groups * SCALES[self.scales].bits * CHANNELS // 8
        offsets = scales if self.offsets else 0
        zeros = groups * CHANNELS if self.zeros else 0
        shared = 0
        if self.has_two_levels:
            shared = F16.itemsize * CHANNELS * (2 if self.offsets else 1)
        if self.scales == "sub6":  # scales and offsets are mixed in one field
            return shared, scales + offsets, 0, 0
        return shared, scales, offsets, zeros

    def half_bytes(self, slices: int) -> int:
        blocks = ceil_div(slices, self.block_slices)
        return blocks * sum(self._field_bytes) + slices * self.slice_values * CHANNELS * self.bits // 8

    @cached_property
    def record_bytes(self) -> int:
        return 2 * self.half_bytes(SLICES)

    def strip_bytes(self, slices: int, has_bias: bool) -> int:
        whole, rest = divmod(slices, SLICES)
        bias = BIAS_BYTES if has_bias else 0
        return whole * self.record_bytes + 2 * self.half_bytes(rest) + bias

    def fields(self, records: np.ndarray) -> RecordFields:
        """View the fields of whole records, which are bytes [strips, records, 2, bytes of a half]."""
        outer = (*records.shape[:2], 2, SLICES // self.block_slices)
        blocks = records.reshape(*outer, self.half_bytes(self.block_slices))
        scale = SCALES[self.scales].dtype
        dtypes: tuple[np.dtype, ...] = F16, scale, scale, I8
        views, start = [], 0
        for nbytes, dtype in zip(self._field_bytes, dtypes, strict=True):
            count = nbytes // dtype.itemsize // CHANNELS
            views.append(blocks[..., start : start + nbytes].view(dtype).reshape(*outer, count, CHANNELS))
            start += nbytes
        codes = blocks[..., start:].reshape(*outer, self.block_slices, SLICE * CHANNELS * self.bits // 8)
        shared, scales, offsets, zeros = map(by_channel, views)
        return RecordFields(shared, scales, offsets, zeros, codes)


DENSE = Layout("pairs", 16, SLICE, "none")


class WeightInfo(NamedTuple):
    """Holds all that a plan needs to know of a packed weight, but its bytes."""

    layout: Layout
    shape: tuple[int, int]
    slices: int
    has_bias: bool = False
    any_width: bool = True  # false for GGUF, whose rows are whole slices


def by_channel(field: np.ndarray) -> np.ndarray:
    """Turn (strip, record, half, block, ..., channel) into (strip, half, channel, record, block, ...)."""
    return field.transpose(0, 2, -1, 1, *range(3, field.ndim - 1))
