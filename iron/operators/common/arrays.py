"""Checking, padding and laying out the arrays that cross to a kernel."""

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from iron.errors import IronTypeError, IronValueError
from iron.formats.packing import ceil_div as ceil_div
from iron.limits import MAX_ELEMENTS, check_limit
from iron.tensors import as_numpy

_T = TypeVar("_T")

BF16, F16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
I8, U8, I32 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int32)
WIDE = (BF16, F16, F32)

DTYPES = {"bf16": BF16, "f16": F16, "f32": F32, "e4m3": E4M3, "e5m2": E5M2}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

_LARGE = 1 << 16


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def one_of(value: _T, name: str, allowed: Collection[_T]) -> _T:
    """The member of `allowed` that `value` is. 4.0 is not 4, and 1 is not True."""
    plain = value.item() if isinstance(value, np.generic) else value
    for option in allowed:
        if (
            isinstance(plain, type(option))
            and isinstance(plain, bool) == isinstance(option, bool)
            and plain == option
        ):
            return option
    raise IronValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, but got {value!r}")


def plain(value: Any) -> Any:
    """Whatever stands for an array, as one. Numbers and weights stay as they are."""
    is_array = hasattr(value, "__array__") or isinstance(value, Sequence)
    return as_numpy(value, "an input") if is_array else value


def operand(value: Any, name: str, dtypes: Sequence[np.dtype], min_ndim: int = 1) -> np.ndarray:
    """`value` as an array of one of these dtypes, with any strides."""
    array = as_numpy(value, name)
    if array.dtype not in dtypes:
        raise IronTypeError(f"{name} must be {' or '.join(map(str, dtypes))}, but got {array.dtype}")
    if array.ndim < min_ndim:
        raise IronValueError(
            f"{name} must have at least {min_ndim} dimension(s), but has shape {array.shape}"
        )
    if array.size > MAX_ELEMENTS:
        check_limit(f"the size of {name}", array.size, MAX_ELEMENTS)
    return array


def expect_shape(array: np.ndarray, name: str, shape: tuple[int, ...], why: str) -> None:
    if array.shape != shape:
        raise IronValueError(f"{name} must have shape {shape} for {why}, but has shape {array.shape}")


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like np.empty, but a large array starts on a cache line, so that no vector straddles two."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LARGE:
        return np.empty(shape, dtype)
    raw = np.empty(nbytes + 63, U8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes in C order; a view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(U8)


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
