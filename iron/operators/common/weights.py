"""Bringing any QuantizedWeight into the regular groups that kernels take."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from iron.errors import IronTypeError
from iron.formats import SCHEME_TABLE, SCHEMES, QuantizedWeight
from iron.formats.dtypes import U8
from iron.formats.minifloat import pack_nibbles, unpack_nibbles
from iron.formats.packing import round_up
from iron.operators.common.arrays import padded

CODES = {name: SCHEME_TABLE[name].element or name for name in SCHEMES}  # These are the kernels' names.


def code_bits(scheme: str) -> int:
    return SCHEME_TABLE[scheme].bits


def expect_weight(weight: Any) -> QuantizedWeight:
    if not isinstance(weight, QuantizedWeight):
        raise IronTypeError(
            f"weight must be a QuantizedWeight, but got {type(weight).__name__}; "
            "QuantizedWeight.quantize makes one from a dense matrix"
        )
    return weight


def is_per_channel(weight: QuantizedWeight) -> bool:
    # A narrow int4 or MX layer may have one group by chance. It keeps the kernel of its wider neighbours.
    by_chance = (weight.spec.bits == 4 or weight.spec.group_size) and weight.group_size in (32, 64)
    return weight.groups <= 1 and not by_chance


def kernel_group(weight: QuantizedWeight) -> int:
    """Choose the group size that a kernel is built for: 32, 64 or 128. Larger groups repeat their scales."""
    return 128 if is_per_channel(weight) else max(32, math.gcd(weight.group_size, 128))


@dataclass(frozen=True)
class Columns:
    """Which column of a weight, and which of its groups, each of the kernel's columns and groups is."""

    width: int
    groups: np.ndarray
    order: np.ndarray | None  # None keeps the original order, and -1 stands for padding.

    @classmethod
    def plan(cls, weight: QuantizedWeight, multiple: int) -> "Columns":
        """Act-order columns are sorted by group, and odd-sized groups are padded to whole kernel groups."""
        k, count, group = weight.shape[1], weight.groups, kernel_group(weight)
        if weight.g_idx is None and (count <= 1 or weight.group_size % group == 0):
            width = round_up(k, multiple)
            return cls(width, np.minimum(np.arange(0, width, group) // weight.group_size, count - 1), None)
        group_of = np.arange(k) // weight.group_size if weight.g_idx is None else weight.g_idx
        sizes = np.bincount(group_of, minlength=count)
        spans = -(-sizes // group)
        groups = np.repeat(np.arange(count), spans)
        width = round_up(len(groups) * group, multiple)
        skipped = np.repeat((np.cumsum(spans) - spans) * group - (np.cumsum(sizes) - sizes), sizes)
        order = np.full(width, -1)
        order[np.arange(k) + skipped] = np.argsort(group_of, kind="stable")
        return cls(width, np.pad(groups, (0, width // group - len(groups)), mode="edge"), order)

    def codes(self, weight: QuantizedWeight, rows: slice = slice(None)) -> np.ndarray:
        """Return the bytes of these rows. The padding holds any finite code, or one that the row has."""
        codes, bits = weight.codes[rows].view(U8), code_bits(weight.scheme)
        if self.order is None:
            return padded(codes, self.width * bits // 8)
        if bits == 8:
            return codes.take(self.order, axis=1)
        return pack_nibbles(unpack_nibbles(codes).take(self.order, axis=1))

    def per_group(self, values: np.ndarray) -> np.ndarray:
        """Spread scales or zero points over the kernel's groups."""
        count = values.shape[1]
        is_same = self.order is None and len(self.groups) == count and count - 1 in self.groups[-1:]
        return values if is_same else values.take(self.groups, axis=1)
