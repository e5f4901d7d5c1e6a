import numpy as np

from iron.errors import IronValueError
from iron.formats.dtypes import F32
from iron.program import Array


def design(rows: Array, weights: Array) -> Array:
    """It is a formula, on rows [tokens, top_k, hidden] and weights [tokens, top_k], and is rounded once."""
    total = rows[:, 0].astype(F32) * weights[:, :1]
    for choice in range(1, weights.shape[1]):
        total = total + rows[:, choice].astype(F32) * weights[:, choice : choice + 1]
    result: Array = total.astype(rows.dtype)
    return result


def slots_of(src_row: np.ndarray, choices: int) -> np.ndarray:
    """Invert the routing, [groups, slots], to each choice's slot, [groups, choices], or -1 if it has none."""
    if src_row.min(initial=-1) < -1 or src_row.max(initial=-1) >= choices:
        raise IronValueError(
            f"src_row must be -1 or below tokens * top_k = {choices}, "
            f"but is from {src_row.min()} to {src_row.max()}"
        )
    group, slot = np.nonzero(src_row >= 0)
    slots = np.full((len(src_row), choices), -1)
    slots[group, src_row[group, slot]] = slot
    if np.count_nonzero(slots >= 0) < len(slot):
        raise IronValueError("src_row must give a choice at most one slot, but has the same one twice")
    return slots


def gather(
    rows: np.ndarray, weights: np.ndarray, src_row: np.ndarray, to_rows: np.ndarray, to_weights: np.ndarray
) -> None:
    """The host's part: put each group's rows in the order of its choices. One without a slot gets zeros."""
    for group, slots in enumerate(slots_of(src_row, to_rows.shape[1])):
        is_dropped = slots < 0
        if not is_dropped.all():
            np.take(rows[group], slots, 0, to_rows[group], mode="clip")
        to_weights[group] = weights[group]
        to_rows[group, is_dropped] = to_weights[group, is_dropped] = 0
