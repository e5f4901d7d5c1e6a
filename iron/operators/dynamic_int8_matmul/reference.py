import numpy as np

from iron.formats.dtypes import BF16
from iron.formats.minifloat import round_to, to_float64
from iron.operators.matmul.accuracy import Terms
from iron.operators.matmul.layout import SLICE
from iron.operators.quantize_i8.reference import quantize_i8
from iron.operators.weight_only_matmul.reference import linear


def dynamic_int8_linear(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    group_size: int | None = None,
    dtype: np.dtype | None = None,
) -> np.ndarray:
    codes, steps = _quantized(x, group_size)
    with np.errstate(invalid="ignore"):
        return linear(codes * steps, weight, bias, x.dtype if dtype is None else dtype)


def bound(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, group_size: int | None = None) -> np.ndarray:
    """Each x moves by up to 0.51 of its step. Group sums round to f32, and the result to bf16.

    In groups, so do a sum, the weight's scale, and its product with x's.
    """
    if group_size:
        _, steps = _quantized(x, group_size)
        rounding = 2.0**-6 + 2.0**-12
    else:
        steps = np.abs(x).max(axis=-1, keepdims=True, initial=0) / 127
        rounding = 2.0**-8 + 2.0**-13
    rounding += x.shape[-1] * 2.0**-26
    quantization = 0.51 * np.broadcast_to(steps, x.shape) @ np.abs(weight).T
    return quantization + rounding * (np.abs(x) @ np.abs(weight).T + quantization + np.abs(bias))


def moved(x: np.ndarray, weight: np.ndarray, group_size: int | None = None) -> np.ndarray:
    """Work out what quantizing x does to each element. A value next to a tie may take either code."""
    codes, step = _quantized(x, group_size)
    near_tie = 0.5 - np.abs(x / step - codes) <= 2.0**-14 * np.abs(x / step)
    return np.abs((codes * step - x) @ weight.T) + (near_tie * step) @ np.abs(weight).T


def shortened(x: np.ndarray, weight: np.ndarray, terms: Terms) -> np.ndarray:
    """Work out what rounding each group's sum and scales to bf16 does, in the worse of two ways.

    A kernel either rounds the weight's scale and offset, or applies their wide parts after the sums.
    """
    codes, steps = _quantized(x, SLICE)
    group = terms.levels.shape[-1]
    span = min(group, SLICE)
    early, late = np.zeros((2, *x.shape[:-1], len(weight)))
    for first in range(0, x.shape[-1], span):
        part, step = to_float64(codes[..., first : first + span]), steps[..., first, None]
        index, at = divmod(first, group)
        sums = _short(part @ terms.levels[:, index, at : at + part.shape[-1]].T)
        scales = terms.scales[:, index, 0]
        wide = 1 if terms.deferred is None else terms.deferred[:, index, 0]
        early += sums * _short(_short(scales) * step)
        late += sums * _short(_short(np.where(wide == 0, 0, scales / wide)) * step) * wide
        if terms.offsets is not None:
            x_sums = _short(_short(part.sum(axis=-1, keepdims=True)) * step)
            offsets = terms.offsets[:, index, 0]
            early += x_sums * _short(offsets)
            late += x_sums * offsets
    exact = (codes * steps) @ weight.T
    return np.maximum(np.abs(early - exact), np.abs(late - exact))


def _quantized(x: np.ndarray, group_size: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Give the codes, and the step of each."""
    codes, scales = quantize_i8(x, group_size)
    if group_size:
        scales = scales.repeat(group_size, axis=-1)[..., : x.shape[-1]]
    return codes, to_float64(scales)


def _short(values: np.ndarray) -> np.ndarray:
    return to_float64(round_to(values, BF16))
