import numpy as np

from iron.formats.dtypes import BF16, F32
from iron.formats.minifloat import round_to, to_float64
from iron.formats.packing import ceil_div
from iron.operators.common.accuracy import Verdict, ulps, worst_ratio
from iron.operators.rows.accuracy import TINY, ulp

_LARGEST_BF16 = 255 * 2.0**120


def quantize_i8(x: np.ndarray, group_size: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    scales = _row_scales(x) if group_size is None else _group_scales(x, group_size)
    return np.rint(in_steps(x, scales, group_size)).astype(np.int8), scales


def in_steps(x: np.ndarray, scales: np.ndarray, group_size: int | None) -> np.ndarray:
    """Give what the codes would be if they were not rounded."""
    if group_size is not None:
        scales = scales.repeat(group_size, axis=-1)[..., : x.shape[-1]]
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(scales), to_float64(x) / scales, 0)


def check_codes(codes: np.ndarray, scales: np.ndarray, x: np.ndarray, group_size: int | None) -> Verdict:
    if ulps(scales, quantize_i8(x, group_size)[1]) > 1:
        return Verdict(np.inf, 0.51, "steps")
    error = np.abs(codes - in_steps(x, scales, group_size))
    if group_size:  # there, what is below 2^-126 in a value may be lost
        error -= in_steps(np.full(x.shape, TINY), scales, group_size)
    return Verdict(worst_ratio(error, 1), 0.51, "steps")


def _row_scales(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        amax = np.abs(to_float64(x)).max(axis=-1, keepdims=True, initial=0)
        return np.maximum(amax / 127, TINY).astype(F32)


def _group_scales(x: np.ndarray, group_size: int) -> np.ndarray:
    """amax is first rounded up to bf16, which changes nothing where x is bf16."""
    groups = ceil_div(x.shape[-1], group_size)
    sizes = np.zeros((*x.shape[:-1], groups * group_size))
    sizes[..., : x.shape[-1]] = np.abs(to_float64(x))
    with np.errstate(invalid="ignore"):
        amax = sizes.reshape(*x.shape[:-1], groups, group_size).max(axis=-1)
        ceiling = np.minimum(np.ceil(amax / ulp(amax)) * ulp(amax), _LARGEST_BF16)
        scales = np.maximum(np.where(np.isfinite(amax), ceiling, amax) / 127, TINY)
        return round_to(scales, BF16).astype(F32)
