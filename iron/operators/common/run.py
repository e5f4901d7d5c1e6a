"""One call of an operator: where its outputs live, and what becomes of its dispatches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iron.backends import HostBuffer
from iron.dataflow import Design
from iron.errors import IronTypeError, IronValueError
from iron.limits import MAX_ELEMENTS, check_limit
from iron.operators.common.arrays import empty, plain
from iron.tensors import as_numpy, is_torch

Launch = Callable[[Design, Sequence[HostBuffer]], None]
Spec = tuple[tuple[int, ...], np.dtype]


class Run:
    """`launch` runs a design or only notes it. With `every_design`, an operator also launches the designs
    that other lengths of the same inputs would need, so `launch` must not run them.
    """

    __slots__ = ("_copies", "_inputs", "_out", "every_design", "launch")

    def __init__(
        self, launch: Launch, out: Any = None, inputs: Sequence[Any] = (), every_design: bool = False
    ) -> None:
        self.launch = launch
        self.every_design = every_design
        self._out = out
        self._inputs = inputs
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []

    def outputs(self, *specs: Spec) -> list[np.ndarray]:
        """Contiguous arrays for all the results: the caller's own, where those can be written in place."""
        if self._out is None:
            return [_fresh(shape, dtype) for shape, dtype in specs]
        given = self._out if len(specs) > 1 else (self._out,)
        if not isinstance(given, tuple | list) or len(given) != len(specs):
            raise IronTypeError(f"out must be a tuple of {len(specs)} arrays, but got {_describe(self._out)}")
        targets = [_checked(out, *spec) for out, spec in zip(given, specs, strict=True)]
        if any(np.shares_memory(a, b) for i, a in enumerate(targets) for b in targets[:i]):
            raise IronValueError("the arrays of out must be separate, but two of them share memory")
        sources = [i if isinstance(i, np.ndarray) else plain(i) for i in self._inputs]
        results = []
        for target, spec in zip(targets, specs, strict=True):
            overlaps = any(isinstance(s, np.ndarray) and np.may_share_memory(s, target) for s in sources)
            if target.flags.c_contiguous and target.dtype.isnative and not overlaps:
                results.append(target)
            else:
                results.append(empty(*spec))
                self._copies.append((target, results[-1]))
        return results

    def output(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return _fresh(shape, dtype) if self._out is None else self.outputs((shape, dtype))[0]

    def deliver(self) -> None:
        """Copy the results that could not be written in place."""
        for target, result in self._copies:
            target[...] = result


class Cropped:
    """An output whose rows a kernel writes `width` long, padding included."""

    def __init__(self, output: np.ndarray, width: int) -> None:
        self._output = output
        self.buffer = (
            output if output.shape[-1] == width else empty((*output.shape[:-1], width), output.dtype)
        )

    def crop(self) -> np.ndarray:
        if self.buffer is not self._output:
            self._output[...] = self.buffer[..., : self._output.shape[-1]]
        return self._output


def _fresh(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    check_limit("the size of the result", math.prod(shape), MAX_ELEMENTS)
    return empty(shape, dtype)


def _describe(value: Any) -> str:
    return f"{len(value)} of them" if isinstance(value, tuple | list) else type(value).__name__


def _checked(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if is_torch(out):
        out = as_numpy(out, "out")
    if not isinstance(out, np.ndarray):
        raise IronTypeError(f"out must be an array or a tensor, but got {type(out).__name__}")
    if (out.dtype if out.dtype.isnative else out.dtype.newbyteorder()) != dtype:
        raise IronTypeError(f"out must be {dtype}, but got {out.dtype}")
    if out.shape != shape:
        raise IronValueError(f"out must have shape {shape}, but has shape {out.shape}")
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
