"""Checking, padding and laying out the arrays that cross to a kernel."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import either, one_of, typed
from iron.formats.dtypes import DTYPES, U8
from iron.limits import MAX_ELEMENTS, check_limit
from iron.program import Array
from iron.tensors import as_bytes, as_numpy, is_torch, to_torch
from iron.tensors import empty as empty


def plain(value: Any) -> Any:
    """Turn whatever stands for an array into one. Numbers and weights stay as they are."""
    is_array = hasattr(value, "__array__") or isinstance(value, Sequence)
    return as_numpy(value, "an input") if is_array else value


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def like(inputs: Sequence[Any], result: Any) -> Any:
    """Turn the result into torch tensors, if an input is one."""
    if "torch" not in sys.modules or not any(map(is_torch, inputs)):
        return result
    return tuple(map(to_torch, result)) if isinstance(result, tuple) else to_torch(result)


def check_arguments(
    op: Any, function: Callable[..., Any], inputs: Sequence[Any], named: dict[str, Any]
) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*inputs, **named)
    except TypeError as error:
        raise IronTypeError(
            f"{type(op).__name__} takes ({', '.join(signature.parameters)}): {error}"
        ) from None


def operand(value: Any, name: str, dtypes: Sequence[np.dtype], min_ndim: int = 1) -> Any:
    """Return `value` as a NumPy array of one of these dtypes, with any strides. An Array stays one."""
    array = value if isinstance(value, Array) else typed(value, name, dtypes)
    if array.dtype not in dtypes:
        raise IronTypeError(f"{name} must be {either(dtypes)}, but got {array.dtype}")
    if array.ndim < min_ndim:
        raise IronValueError(
            f"{name} must have at least {min_ndim} dimension(s), but has shape {array.shape}"
        )
    if isinstance(array.size, int) and array.size > MAX_ELEMENTS:
        check_limit(f"the size of {name}", array.size, MAX_ELEMENTS)
    return array


def padded(array: np.ndarray, width: int) -> np.ndarray:
    """Return a contiguous array with zeros after the last axis, up to `width`. It copies only if it must."""
    if array.shape[-1] == width:
        return np.ascontiguousarray(array)
    wider = np.zeros((*array.shape[:-1], width), array.dtype)
    wider[..., : array.shape[-1]] = array
    return wider


def records(count: int, nbytes: int, *fields: tuple[np.ndarray, int]) -> np.ndarray:
    """Make `count` records of `nbytes`. Each takes so many bytes of each field, or zeros once it runs out."""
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
    """Draw normal values, for examples."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return values.astype(DTYPES[one_of(dtype, "dtype", DTYPES)])
