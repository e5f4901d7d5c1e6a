"""The `out=` of a call."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from iron.errors import IronTypeError, IronValueError
from iron.program import Array
from iron.program.plan import Spec
from iron.program.views import may_overlap
from iron.tensors import as_numpy, empty, is_torch


def listed(out: Any) -> list[Any]:
    return list(out) if isinstance(out, tuple | list) else [out]


def check_out(out: Any, specs: Sequence[Spec]) -> list[Any]:
    """Return a NumPy array or an Array for each result, if `out` suits them."""
    given = out if len(specs) > 1 else (out,)
    if not isinstance(given, tuple | list) or len(given) != len(specs):
        what = f"{len(out)} of them" if isinstance(out, tuple | list) else type(out).__name__
        raise IronTypeError(f"out must be a tuple of {len(specs)} arrays, but got {what}")
    targets = [_checked(each, *spec) for each, spec in zip(given, specs, strict=True)]
    for a, b in combinations(targets, 2):
        shared = may_overlap(a.where, b.where) if isinstance(a, Array) else np.shares_memory(a, b)
        if shared:
            raise IronValueError("the arrays of out must be separate, but two of them share memory")
    return targets


class NumpyOut:
    """Contiguous NumPy `arrays` for the results: the caller's own, where those can be written in place."""

    def __init__(self, out: Any, specs: Sequence[Spec], inputs: Sequence[Any]) -> None:
        self._targets = check_out(out, specs)
        self.arrays: list[np.ndarray] = []
        for target, spec in zip(self._targets, specs, strict=True):
            overlaps = any(
                isinstance(each, np.ndarray) and np.may_share_memory(each, target) for each in inputs
            )
            is_direct = target.flags.c_contiguous and target.dtype.isnative and not overlaps
            self.arrays.append(target if is_direct else empty(*spec))

    def deliver(self, results: Sequence[Any]) -> None:
        """Copy the results that were not written in place."""
        for target, result in zip(self._targets, results, strict=True):
            if result is not target:
                target[...] = result


def _checked(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    if is_torch(out):
        out = as_numpy(out, "out")
    if not isinstance(out, np.ndarray | Array):
        raise IronTypeError(f"out must be an array or a tensor, but got {type(out).__name__}")
    if (out.dtype if out.dtype.isnative else out.dtype.newbyteorder()) != dtype:
        raise IronTypeError(f"out must be {dtype}, but got {out.dtype}")
    if out.shape != shape:
        raise IronValueError(f"out must have shape {shape}, but has shape {out.shape}")
    if isinstance(out, Array):
        return out
    if not out.flags.c_contiguous and _overlaps_itself(out):
        raise IronValueError(f"out must have memory for each element, but has strides {out.strides}")
    if not out.flags.writeable:
        raise IronValueError("out must be writable, but is read-only")
    return np.asarray(out)


def _overlaps_itself(array: np.ndarray) -> bool:
    span = array.itemsize
    for stride, size in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if stride < span:
            return True
        span += stride * (size - 1)
    return False
