"""Views of views: NumPy's rules for slicing and reshaping, on sizes that may be run-time parameters."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from iron.backends.buffers import Store, View
from iron.dataflow.expression import Expression, Int, same
from iron.errors import IronIndexError, IronTypeError, IronValueError

# This asks that each of some Ints is at most the next. If not, the error is made from their values.
Require = Callable[[Sequence[Int], Callable[..., Exception]], None]


def contiguous(store: Store, offset: Int, shape: Sequence[Int], dtype: np.dtype) -> View:
    """Lay out `shape` in C order. Only the first axis may have a size that is not known."""
    strides = [dtype.itemsize] if shape else []
    for count in reversed(shape[1:]):
        strides.insert(0, strides[0] * count.__index__())
    return View(store, offset, tuple(shape), tuple(strides), dtype)


def sliced(view: View, index: Any, require: Require) -> View:
    axes = enumerate(zip(view.shape, view.strides, strict=True))
    offset = view.offset
    shape: list[Int] = []
    strides: list[int] = []
    for item in _spelled_out(index, view):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        axis, (size, stride) = next(axes)
        if isinstance(item, slice):
            if item.step is not None and not same(_position(item.step, 0), 1):
                raise IronValueError(f"a slice of an Array must have step 1, but has {item.step}")
            start = 0 if item.start is None else _position(item.start, size)
            stop = size if item.stop is None else _position(item.stop, size)
            shape.append(stop - start)
            strides.append(stride)
        else:
            start = _position(item, size)
            stop = start + 1
        require((0, start, stop, size), _out_of_range(axis, isinstance(item, slice)))
        offset = offset + start * stride
    return replace(view, offset=offset, shape=tuple(shape), strides=tuple(strides))


def _spelled_out(index: Any, view: View) -> list[Any]:
    """Give every axis an item of its own, in place of `...` or at the end."""
    items = list(index) if isinstance(index, tuple) else [index]
    indexed = [item for item in items if item is not None and item is not ...]
    ellipses = [i for i, item in enumerate(items) if item is ...]
    if len(indexed) > view.ndim or len(ellipses) > 1:
        raise IronIndexError(f"{index!r} does not fit an Array of shape {view.shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (view.ndim - len(indexed))
    return items


def _position(value: Any, size: Int) -> Int:
    if isinstance(value, Expression):
        return value  # A negative one is out of range, and does not count from the end.
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise IronTypeError(f"an Array takes ints and slices as indices, but got {type(value).__name__}")
    return int(value) + size if int(value) < 0 else int(value)


def _out_of_range(axis: int, is_slice: bool) -> Callable[..., Exception]:
    def error(_: int, start: int, stop: int, size: int) -> Exception:
        what = f"the slice {start}:{stop}" if is_slice else f"the index {start}"
        return IronIndexError(f"{what} is out of range for axis {axis} of an Array, which has size {size}")

    return error


def reshaped(view: View, shape: Sequence[Any]) -> View | None:
    """Return a view of this shape, or None if that needs a copy."""
    shape = _resolved(view, shape)
    if view.is_contiguous:
        return contiguous(view.store, view.offset, shape, view.dtype)
    # Runs of axes that are contiguous with each other may be cut anew, but not across.
    runs: list[tuple[Int, int]] = []
    for count, stride in zip(view.shape, view.strides, strict=True):
        if runs and same(runs[-1][1], count * stride):
            runs[-1] = runs[-1][0] * count, stride
        elif not same(count, 1):
            runs.append((count, stride))
    strides: list[int] = []
    taken: Int = 1
    for count in shape[::-1]:
        strides.append(0 if same(count, 1) or not runs else runs[-1][1] * taken.__index__())
        taken = taken * count
        if runs and same(taken, runs[-1][0]):
            runs.pop()
            taken = 1
    return None if runs else replace(view, shape=tuple(shape), strides=tuple(strides[::-1]))


def _resolved(view: View, given: Sequence[Any]) -> list[Int]:
    if not all(isinstance(n, Expression) or (isinstance(n, Integral) and int(n) >= -1) for n in given):
        raise IronValueError(f"a shape must be of sizes, and at most one -1, but got {tuple(given)}")
    shape: list[Any] = [n if isinstance(n, Expression) else int(n) for n in given]
    free = [i for i, n in enumerate(shape) if same(n, -1)]
    rest = math.prod(n for n in shape if not same(n, -1))
    if len(free) == 1 and not same(rest, 0):
        shape[free[0]] = view.size // rest
    if any(same(n, -1) for n in shape) or not same(math.prod(shape), view.size):
        raise IronValueError(f"an Array of shape {view.shape} cannot be reshaped to {tuple(given)}")
    return shape


def retyped(view: View, dtype: np.dtype) -> View:
    if dtype.itemsize == view.itemsize:
        return replace(view, dtype=dtype)
    is_dense = view.ndim and (same(view.shape[-1], 1) or view.strides[-1] == view.itemsize)
    if not is_dense or not same(view.shape[-1] * view.itemsize % dtype.itemsize, 0):
        raise IronValueError(f"the last axis of {view.shape} of {view.dtype} cannot be viewed as {dtype}")
    shape = (*view.shape[:-1], view.shape[-1] * view.itemsize // dtype.itemsize)
    return replace(view, shape=shape, strides=(*view.strides[:-1], dtype.itemsize), dtype=dtype)


def broadcast(view: View, shape: Sequence[Int]) -> View:
    extra = len(shape) - view.ndim
    axes = list(zip((1,) * extra + view.shape, (0,) * extra + view.strides, shape, strict=False))
    if extra < 0 or not all(same(own, 1) or same(own, wanted) for own, _, wanted in axes):
        raise IronValueError(f"an Array of shape {view.shape} cannot be broadcast to {tuple(shape)}")
    return replace(view, shape=tuple(shape), strides=tuple(0 if same(n, 1) else s for n, s, _ in axes))


def is_whole(view: View) -> bool:
    """Say whether the view is all of its store, in order."""
    return view.is_contiguous and same(view.offset, 0) and same(view.nbytes, view.store.nbytes)


def stores_of(views: Iterable[View]) -> set[Store]:
    return {view.store for view in views}


def may_overlap(a: View, b: View) -> bool:
    if a.store is not b.store:
        return False
    gaps = a.offset - (b.offset + b.span), b.offset - (a.offset + a.span)
    return not any(isinstance(gap, int) and gap >= 0 for gap in gaps)


def identity(view: View) -> Hashable:
    """Return a key that is equal for views of the same values in the same rows."""
    layout = (view.size, view.shape[-1:]) if view.is_contiguous else (view.shape, view.strides)
    # The key is text, since Expressions cannot be compared.
    return view.store, view.dtype, repr((view.offset, layout))
