"""Checks on arguments: options, dtypes, shapes and sizes."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from iron.errors import IronTypeError, IronValueError
from iron.formats.dtypes import DTYPES, NAMES, WIDE
from iron.limits import MAX_ELEMENTS, MAX_K, check_limit
from iron.tensors import as_dtype, as_numpy

_T = TypeVar("_T")

SCALE_DTYPES = WIDE
WORD_DTYPES = (np.dtype(np.int32), np.dtype(np.uint32))


def either(options: Sequence[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise IronTypeError(f"{name} must be an integer, but got {value!r}")
    return int(value)


def one_of(value: _T, name: str, allowed: Collection[_T]) -> _T:
    """Return the member of `allowed` that `value` is. 4.0 is not 4, and 1 is not True."""
    plain = value.item() if isinstance(value, np.generic) else value
    for option in allowed:
        if (
            isinstance(plain, type(option))
            and isinstance(plain, bool) == isinstance(option, bool)
            and plain == option
        ):
            return option
    raise IronValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, but got {value!r}")


def dtype_name(value: object, allowed: Collection[str] = DTYPES) -> str:
    """Return the short name of a float dtype, however it is spelled, if it is one of `allowed`."""
    with suppress(IronTypeError):
        if (name := NAMES.get(as_dtype(value), "")) in allowed:
            return name
    names = [*allowed, "fp8 (which is e4m3)"] if "e4m3" in allowed else allowed
    raise IronValueError(f"dtype must be one of {', '.join(names)}, but got {value!r}")


def typed(value: object, name: str, dtypes: Sequence[Any]) -> np.ndarray:
    array = as_numpy(value, name)
    if array.dtype not in dtypes:
        raise IronTypeError(f"{name} must be {either([np.dtype(d) for d in dtypes])}, but got {array.dtype}")
    return array


def matrix(value: object, name: str, dtypes: Sequence[Any]) -> np.ndarray:
    array = typed(value, name, dtypes)
    if array.ndim != 2:
        raise IronValueError(f"{name} must have two axes, but got shape {list(array.shape)}")
    return array


def check_shape(name: str, given: Sequence[int], expected: Sequence[int], reason: str) -> None:
    if tuple(given) != tuple(expected):
        raise IronValueError(f"{name} must have shape {list(expected)} for {reason}, but got {list(given)}")


def check_size(n: int, k: int) -> None:
    if n < 0 or k < 0:
        raise IronValueError(f"a weight's shape must not be negative, but got {[n, k]}")
    check_limit("a weight's K", k, MAX_K)
    check_limit("a weight's number of elements", n * max(k, 1), MAX_ELEMENTS)


def resolve_group_size(group_size: object, k: int) -> int:
    """Return a positive group size; -1 means one group a row."""
    size = integer(group_size, "group_size")
    if size == -1:
        return max(k, 1)
    if size < 1:
        raise IronValueError(f"group_size must be positive, or -1 for one group a row, but got {size}")
    check_limit("group_size", size, MAX_K)
    return size
