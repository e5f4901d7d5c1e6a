"""Checking, padding and laying out the arrays that cross to a kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import one_of, typed
from iron.formats.dtypes import DTYPES, U8
from iron.limits import MAX_ELEMENTS, check_limit
from iron.tensors import as_bytes, as_numpy
from iron.tensors import empty as empty


def plain(value: Any) -> Any:
    """Whatever stands for an array, as one. Numbers and weights stay as they are."""
    is_array = hasattr(value, "__array__") or isinstance(value, Sequence)
    return as_numpy(value, "an input") if is_array else value


def operand(value: Any, name: str, dtypes: Sequence[np.dtype], min_ndim: int = 1) -> np.ndarray:
    """`value` as an array of one of these dtypes, with any strides."""
    array = typed(value, name, dtypes)
    if array.ndim < min_ndim:
        raise IronValueError(
            f"{name} must have at least {min_ndim} dimension(s), but has shape {array.shape}"
        )
    if array.size > MAX_ELEMENTS:
        check_limit(f"the size of {name}", array.size, MAX_ELEMENTS)
    return array


def padded(array: np.ndarray, width: int) -> np.ndarray:
    """A contiguous array with zeros after the last axis, up to `width`. It copies only if it must."""
    if array.shape[-1] == width:
        return np.ascontiguousarray(array)
    wider = np.zeros((*array.shape[:-1], width), array.dtype)
    wider[..., : array.shape[-1]] = array
    return wider


def records(count: int, nbytes: int, *fields: tuple[np.ndarray, int]) -> np.ndarray:
    """`count` records of `nbytes`. Each takes so many bytes of each field, or zeros once it runs out."""
    table = np.zeros((count, nbytes), U8)
    start = 0
    for array, size in fields:
        data = as_bytes(array)
        whole, rest = divmod(data.size, size)
        table[:whole, start : start + size] = data[: whole * size].reshape(whole, size)
        if rest:
            table[whole, start : start + rest] = data[whole * size :]
        start += size
    return table


def sample(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    """Normal values for examples."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return values.astype(DTYPES[one_of(dtype, "dtype", DTYPES)])
