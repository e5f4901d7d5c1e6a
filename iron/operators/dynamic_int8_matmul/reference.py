import numpy as np

from iron.operators.quantize_i8.reference import quantize_i8
from iron.operators.weight_only_matmul.reference import linear


def dynamic_int8_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    codes, scales = quantize_i8(x)
    with np.errstate(invalid="ignore"):
        return linear(codes * scales.astype(np.float64), weight, bias, x.dtype)


def bound(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Each x moves by up to 0.51 of its row's step. Group sums round to f32, and the result to bf16."""
    step = np.abs(x).max(axis=-1, keepdims=True, initial=0) / 127
    quantization = 0.51 * step * np.abs(weight).sum(axis=1)
    rounding = 2.0**-8 + 2.0**-13 + x.shape[-1] * 2.0**-26
    return quantization + rounding * (np.abs(x) @ np.abs(weight).T + quantization + np.abs(bias))


def moved(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """What quantizing x does to each element. A value next to a tie may take either code."""
    codes, scales = quantize_i8(x)
    step = scales.astype(np.float64)
    near_tie = 0.5 - np.abs(x / step - codes) <= 2.0**-14 * np.abs(x / step)
    return np.abs((codes * step - x) @ weight.T) + (near_tie * step) @ np.abs(weight).T
