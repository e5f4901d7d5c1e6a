"""Passing arrays between NumPy and torch without copying, and without importing torch."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from iron.errors import IronTypeError, MissingDependencyError

# Neither library converts these itself, so they cross as integers. Both use the same names for them.
_CARRIERS = {
    "bfloat16": "int16",
    "float8_e4m3fn": "uint8",
    "float8_e4m3fnuz": "uint8",
    "float8_e5m2": "uint8",
    "float8_e5m2fnuz": "uint8",
    "float8_e8m0fnu": "uint8",
}
_CARRIER_OF = {np.dtype(getattr(ml_dtypes, name)): (name, carrier) for name, carrier in _CARRIERS.items()}

_LARGE = 1 << 16
_ALIASES = {
    "bf16": "bfloat16",
    "f16": "float16",  # NumPy would read this as a 16-byte float
    "fp16": "float16",
    "f32": "float32",
    "fp32": "float32",
    "f64": "float64",
    "fp8": "float8_e4m3fn",
    "e4m3": "float8_e4m3fn",
    "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
    "float4_e2m1fn_x2": "uint8",  # two codes a byte, which is how we hold them
}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_numpy(value: object, name: str) -> np.ndarray:
    """Return `value` as a NumPy array in native byte order. `name` is what an error calls it."""
    if type(value) is np.ndarray:
        array = value
    elif is_torch(value):
        return _from_torch(value, name)
    else:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise IronTypeError(f"{name} must be an array of numbers: {error}") from error
    dtype = array.dtype
    if dtype.kind in "OSUTMm":
        given = f"an array of {dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise IronTypeError(f"{name} must be an array of numbers, but got {given}")
    if dtype.isnative:
        return array
    return array.byteswap().view(dtype.newbyteorder("="))


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return the bytes in C order, as a view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate like np.empty, but a large array starts on a cache line, so that no vector straddles two."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LARGE:
        return np.empty(shape, dtype)
    raw = np.empty(nbytes + 63, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


def maker(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
    """Return a quick form of `empty`, for a shape that is made often."""
    return functools.partial(np.empty if math.prod(shape) * dtype.itemsize < _LARGE else empty, shape, dtype)


def to_torch(array: np.ndarray) -> Any:
    """Wrap the same memory in a tensor. It is copied only if read-only or reversed, which torch refuses."""
    torch = sys.modules.get("torch")
    if torch is None:
        raise MissingDependencyError("to_torch needs torch to have been imported")
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype in _CARRIER_OF:
        name, carrier = _CARRIER_OF[array.dtype]
        return torch.from_numpy(array.view(carrier)).view(getattr(torch, name))
    return torch.from_numpy(array)


def as_dtype(value: Any) -> np.dtype:
    """The NumPy dtype for a NumPy dtype, a torch dtype, or a name such as "bfloat16", "bf16" or "e4m3"."""
    if isinstance(value, np.dtype):
        return value if value.isnative else value.newbyteorder("=")
    try:
        return _look_up_dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise IronTypeError(
            f"expected a NumPy or torch dtype, or a name such as bf16, f16, f32, e4m3, e5m2, "
            f"fp8 (which is e4m3), int8 or int32, but got {value!r}"
        ) from None


@functools.lru_cache(maxsize=128)
def _look_up_dtype(value: Any) -> np.dtype:
    if value is None:
        raise TypeError  # NumPy would take it for float64
    if isinstance(value, str) or type(value).__module__ == "torch":
        name = str(value).lower().removeprefix("torch.")
        value = _ALIASES.get(name, name)
    return np.dtype(value).newbyteorder("=")


@functools.cache
def _crossing(torch_dtype: Any) -> tuple[Any, np.dtype] | None:
    """Find the torch dtype to cross as and the NumPy dtype to arrive as, or None if torch needs no help."""
    name = str(torch_dtype).removeprefix("torch.")
    carrier = _CARRIERS.get(name) or _ALIASES.get(name)
    return None if carrier is None else (getattr(sys.modules["torch"], carrier), as_dtype(name))


def _from_torch(tensor: Any, name: str) -> np.ndarray:
    if not tensor.is_cpu:
        raise IronTypeError(f"{name} must be on the CPU, but is on {tensor.device}; move it with .cpu()")
    if tensor.layout is not sys.modules["torch"].strided:
        raise IronTypeError(f"{name} must be a dense tensor, but is {tensor.layout}; use .to_dense()")
    if tensor.requires_grad:
        tensor = tensor.detach()
    crossing = _crossing(tensor.dtype)
    try:
        if crossing is None:
            return tensor.numpy()
        return tensor.view(crossing[0]).numpy().view(crossing[1])
    except (TypeError, RuntimeError) as error:
        raise IronTypeError(f"{name}, a tensor of {tensor.dtype}, has no NumPy form: {error}") from error
