import numpy as np

from iron.formats.dtypes import BF16, F32
from iron.formats.minifloat import round_to, to_float64
from iron.formats.packing import ceil_div
from iron.operators.rows.accuracy import TINY, ulp

_LARGEST_BF16 = 255 * 2.0**120


def quantize_i8(x: np.ndarray, group_size: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    scales = _row_scales(x) if group_size is None else _group_scales(x, group_size)
    return np.rint(in_steps(x, scales, group_size)).astype(np.int8), scales


def in_steps(x: np.ndarray, scales: np.ndarray, group_size: int | None) -> np.ndarray:
    """What the codes would be if they were not rounded."""
    if group_size is not None:
        scales = scales.repeat(group_size, axis=-1)[..., : x.shape[-1]]
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(scales), to_float64(x) / scales, 0)


def _row_scales(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.maximum(np.abs(to_float64(x)).max(axis=-1, keepdims=True, initial=0) / 127, TINY).astype(
            F32
        )


def _group_scales(x: np.ndarray, group_size: int) -> np.ndarray:
    """amax is first rounded up to bf16, which changes nothing where x is bf16."""
    groups = ceil_div(x.shape[-1], group_size)
    sizes = np.zeros((*x.shape[:-1], groups * group_size))
    sizes[..., : x.shape[-1]] = np.abs(to_float64(x))
    with np.errstate(invalid="ignore"):
        amax = sizes.reshape(*x.shape[:-1], groups, group_size).max(axis=-1)
        ceiling = np.minimum(np.ceil(amax / ulp(amax)) * ulp(amax), _LARGEST_BF16)
        return round_to(np.maximum(np.where(np.isfinite(amax), ceiling, amax) / 127, TINY), BF16).astype(F32)
