"""Holds a program to one rule: what its function closes over is fixed by its first calls.

A new shape traces the function again, and would find any new values. Its results would then disagree with
those of the older plans, so that is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from iron.backends.buffers import Resident
from iron.errors import IronValueError
from iron.tensors import as_bytes


class _Witness(NamedTuple):
    """An earlier call, and the buffers and numbers that the function closed over in it."""

    call: Any
    constants: Sequence[Any]


class FirstConstants:
    def __init__(self) -> None:
        # Shapes may take different branches. Those are told apart by how many constants they use.
        self._witnesses: dict[int, _Witness] = {}

    def hold_to(self, constants: Sequence[Any], call: Any, find: Callable[[Any], Sequence[Any]]) -> None:
        """Take the constants of a new trace, or raise. `find` traces an earlier call again, for its own.

        Constants may well depend on the shapes. Only if an earlier call now finds others have they changed.
        """
        witnesses = list(self._witnesses.values())
        if not any(_are_same(constants, each.constants) for each in witnesses):
            for each in witnesses:
                if each.constants and not _are_same(find(each.call), each.constants):
                    raise IronValueError(
                        "something that this program closes over has changed since its first call, whose "
                        "values it keeps. Call its .clear() to take the new ones, or pass them as an argument"
                    )
        self._witnesses.setdefault(len(constants), _Witness(call, constants))


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(_is_same, these, those))


def _is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Resident) and isinstance(b, Resident):
        if a.data.shape != b.data.shape:  # Zeros that follow the shape are common, and need no second trace.
            return not as_bytes(a.data).any() and not as_bytes(b.data).any()
        return np.array_equal(as_bytes(a.data), as_bytes(b.data))
    return np.isscalar(a) and repr(a) == repr(b)
