"""Quantizing a dense matrix with no calibration data, a few rows at a time."""

import numpy as np

from iron.errors import IronValueError
from iron.formats.dtypes import BF16
from iron.formats.minifloat import ELEMENTS, encode, pack_nibbles, to_float64
from iron.formats.mx import BLOCK, quantize_mx
from iron.formats.packing import CHUNK_ELEMENTS, ceil_div, row_chunks
from iron.formats.schemes import SCHEME_TABLE

_TINY = float(np.finfo(np.float32).tiny)  # the operators may flush anything smaller
_HUGE = float(np.finfo(np.float32).max)
_FP16_STEPS = (2.0**-18, 2.0**15)  # below this fp16 keeps under 7 bits; above it the search could overflow
_WIDENINGS = np.linspace(1.0, 1.14, 12)


def _finite_rows(dense: np.ndarray, rows: slice) -> np.ndarray:
    """Return some rows as float32, or as float64 if that is what they are."""
    with np.errstate(invalid="ignore"):
        x = dense[rows] if dense.dtype == np.float64 else dense[rows].astype(np.float32, copy=False)
        if not (x.min() >= -_HUGE and x.max() <= _HUGE):
            row, column = np.argwhere(~(np.abs(x) <= _HUGE))[0]
            raise IronValueError(
                f"dense must be finite and within float32's range to be quantized, "
                f"but dense[{rows.start + row}, {column}] is {x[row, column]}"
            )
    return x


def quantize_rows(dense: np.ndarray, scheme: str) -> tuple[np.ndarray, np.ndarray]:
    """Make int8 or fp8 codes, with a float32 scale that takes each row's largest value to the top code."""
    n, k = dense.shape
    spec = SCHEME_TABLE[scheme]
    largest = ELEMENTS[spec.element].largest if spec.element else 127.0
    codes = np.empty((n, k), spec.code_dtype)
    scales = np.empty((n, min(k, 1)), np.float32)
    for rows in row_chunks(n, k):
        x = to_float64(_finite_rows(dense, rows))
        amax = np.abs(x).max(axis=1, keepdims=True)
        scales[rows] = np.where(amax == 0, 1, np.maximum(amax / largest, _TINY))
        x = x / scales[rows]
        codes[rows] = encode(x, spec.element).view(codes.dtype) if spec.element else np.rint(x)
    return codes, scales


def quantize_int8_groups(dense: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Make int8 codes, and a bf16 scale for each group. It is rounded up, so that no value is clipped."""
    n, k = dense.shape
    codes, scales = np.empty((n, k), np.int8), np.empty((n, ceil_div(k, group_size)), BF16)
    for rows in row_chunks(n, k):
        x = _finite_rows(dense, rows).astype(np.float32, copy=False)
        x = np.pad(x, [(0, 0), (0, -k % group_size)]).reshape(len(x), -1, group_size)
        sizes = np.abs(x)
        while sizes.shape[-1] % 2 == 0:  # NumPy reduces a short axis slowly
            sizes = np.maximum(sizes[..., ::2], sizes[..., 1::2])
        step = np.maximum(sizes.max(axis=-1) / np.float32(127), np.float32(_TINY))
        step = ((step.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
        x /= step[..., None]
        codes[rows], scales[rows] = np.rint(x, out=x).reshape(len(x), -1)[:, :k], step
    return codes, scales


def quantize_blocks(dense: np.ndarray, element: str) -> tuple[np.ndarray, np.ndarray]:
    """Make MX codes and scales, both uint8, by the OCP rule."""
    n, k = dense.shape
    codes = np.empty((n, ceil_div(k * ELEMENTS[element].bits, 8)), np.uint8)
    scales = np.empty((n, ceil_div(k, BLOCK)), np.uint8)
    for rows in row_chunks(n, k):
        codes[rows], scales[rows] = quantize_mx(_finite_rows(dense, rows), element, "floor")
    return codes, scales


def quantize_int4(
    dense: np.ndarray, group_size: int, scale_dtype: type = np.float16
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Make asymmetric `(codes, scales, zeros)`. Scales are float32 if any step does not suit float16."""
    n, k = dense.shape
    groups, size = ceil_div(k, group_size), min(group_size, k)
    codes = np.empty((n, ceil_div(k, 2)), np.uint8)
    scales: np.ndarray = np.empty((n, groups), scale_dtype)
    zeros = np.empty((n, groups), np.uint8)
    for rows in row_chunks(n, k, 2 * CHUNK_ELEMENTS):
        x = _finite_rows(dense, rows)
        if k % size:
            x = np.pad(x, [(0, 0), (0, -k % size)], mode="edge")
        # One group a column. NumPy is only fast along a long axis, so short groups are stored across.
        columns = np.asarray(x.reshape(-1, size).T, np.float32, order="C" if size <= 256 else "F")
        step, zero, constant = _finest_grid(columns)
        if scale_dtype is np.float16 and not _FP16_STEPS[0] <= step.min() <= step.max() <= _FP16_STEPS[1]:
            del codes, scales, zeros
            return quantize_int4(dense, group_size, np.float32)
        scale = np.where(constant, step.astype(scale_dtype), _best_step(columns, step, scale_dtype))
        levels = np.clip(np.rint(columns / scale.astype(np.float32)) + zero, 0, 15).astype(np.uint8)
        codes[rows] = pack_nibbles(levels.T.reshape(x.shape)[:, :k])
        scales[rows], zeros[rows] = scale.reshape(-1, groups), zero.reshape(-1, groups)
    return codes, scales, zeros


def _finest_grid(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find each group's smallest step, and zero point, that keep every value within half a step."""
    low, high = columns.min(axis=0).astype(np.float64), columns.max(axis=0).astype(np.float64)
    below, above = np.maximum(-low, 0), np.maximum(high, 0)
    span = np.where(below + above == 0, 1, below + above)
    first = np.clip(np.floor(16 * below / span - 0.5), 0, 14)
    steps = [np.maximum(below / (zero + 0.5), above / (15.5 - zero)) for zero in (first, first + 1)]
    constant = low == high  # one step from the zero point holds such a group best
    step = np.where(constant, span, np.minimum(*steps))
    zero = np.where(constant, 8, np.where(steps[1] < steps[0], first + 1, first))
    return np.maximum(step, _TINY), zero.astype(np.float32), constant


def _best_step(columns: np.ndarray, finest: np.ndarray, dtype: type) -> np.ndarray:
    """Return the step with the least squared error, of a few from `finest` up.

    None clips, so outliers survive.
    """
    start: np.ndarray = finest.astype(dtype)
    with np.errstate(over="ignore"):
        start = np.where(start < finest, np.nextafter(start, dtype(np.inf)), start)
    candidates = np.minimum(np.outer(_WIDENINGS, start), _HUGE).astype(dtype).astype(np.float32)
    errors = np.empty_like(candidates)
    ratio, nearest = np.empty_like(columns), np.empty_like(columns)
    for step, error in zip(candidates, errors, strict=True):
        np.divide(columns, step, out=ratio)
        ratio -= np.rint(ratio, out=nearest)
        np.einsum("ij,ij->j", ratio, ratio, out=error)
    errors *= np.square(candidates / candidates[0])
    return candidates[errors.argmin(axis=0), np.arange(len(finest))].astype(dtype)
