"""The host's part: each slot's row of `dout`, and each tile's side record."""

from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.dtypes import F32
from iron.formats.packing import by_periods, ceil_div
from iron.operators.combine_backward_mx.design import CombineUnit
from iron.operators.common.arrays import records

_AT_ONCE = 1 << 20  # values, which bounds NumPy's temporary arrays


def check_routing(src_row: np.ndarray, weights: Any) -> None:
    choices = weights.shape[1] * weights.shape[2]
    if src_row.min(initial=-1) < -1 or src_row.max(initial=-1) >= choices:
        group, slot = np.argwhere((src_row < -1) | (src_row >= choices))[0]
        raise IronValueError(
            f"src_row must be -1 or below tokens * top_k = {choices}, "
            f"but slot {slot} of group {group} is {src_row[group, slot]}"
        )


def gather(
    dout: np.ndarray,
    src_row: np.ndarray,
    weights: np.ndarray,
    width: int,
    unit: CombineUnit,
    start: int,
    rows: np.ndarray,
    side: np.ndarray,
) -> None:
    """Fill the flat `rows`, and `side`, for the values of the result from `start` on."""
    tiles, blocks = ceil_div(_AT_ONCE, unit.tile), unit.tile // 32
    table = side.reshape(-1, unit.side_bytes)
    for tile in range(0, len(table), tiles):
        first, own = start + tile * unit.tile, table[tile : tile + tiles]
        values = rows[tile * unit.tile :][: tiles * unit.tile]
        factors, counts = (np.zeros(values.size // 32, dtype) for dtype in (F32, np.int16))
        for at, length, count in by_periods(first, first + values.size, width):
            if count:
                span = slice((at - first) // 32, (at - first + count * length) // 32)
                parts = (each[span].reshape(count, -1) for each in (values.reshape(-1, 32), factors, counts))
                _rectangle(dout, src_row, weights, *divmod(at, width), *parts)
        own[...] = records(len(own), unit.side_bytes, (factors, 4 * blocks), (counts, 2 * blocks))


def _rectangle(
    dout: np.ndarray,
    src_row: np.ndarray,
    weights: np.ndarray,
    top: int,
    left: int,
    values: np.ndarray,
    factors: np.ndarray,
    counts: np.ndarray,
) -> None:
    group, slot = np.divmod(np.arange(top, top + len(values)), src_row.shape[1])
    source = src_row[group, slot].astype(np.int64)
    used, live = source >= 0, dout[..., left : left + values.shape[1]].view(np.uint16)
    token, choice = np.divmod(source[used], max(weights.shape[2], 1))
    bits, hidden = values.view(np.uint16), live.shape[2]
    bits[used, :hidden] = live[group[used], token]
    bits[~used] = bits[:, hidden:] = 0
    factors[used] = weights[group[used], token, choice][:, None]
    counts[used] = np.clip(hidden - np.arange(0, values.shape[1], 32), 0, 32)
