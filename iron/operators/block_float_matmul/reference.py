import numpy as np

from iron.formats.bfp import BFP_VALUES, dequantize_bfp, quantize_bfp
from iron.formats.dtypes import BF16
from iron.formats.minifloat import round_to, to_float64
from iron.formats.packing import round_up
from iron.operators.common.arrays import padded
from iron.operators.dynamic_int8_matmul import reference as in_int8
from iron.operators.matmul.accuracy import Terms
from iron.operators.matmul.layout import DEPTH, SLICE


def bound(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Each x moves by up to 1/127 of the largest of its 32, and each weight of the largest of its 8.

    That covers int8 too. x, the weight's scale and the result are also rounded to bf16, and the sums to f32.
    """
    sizes, moves = np.abs(x), _largest(x, SLICE) / 127
    quantization = moves @ np.abs(weight).T + (sizes + moves) @ (_largest(weight, BFP_VALUES) / 127).T
    rounding = 2.0**-6 + 2.0**-8 + x.shape[-1] * 2.0**-26
    return quantization + rounding * (sizes @ np.abs(weight).T + quantization + np.abs(bias))


def moved(x: np.ndarray, weight: np.ndarray, terms: Terms) -> np.ndarray:
    """Work out what rounding does to each element, in the worse of block floats and int8."""
    narrow = _short(x)
    as_int8 = in_int8.moved(narrow, weight, SLICE) + in_int8.shortened(narrow, weight, terms)
    as_blocks = np.abs(_in_blocks(narrow) @ _expanded(terms)[:, : x.shape[-1]].T - narrow @ weight.T)
    return np.abs((narrow - x) @ weight.T) + np.fmax(as_int8, as_blocks)


def _expanded(terms: Terms) -> np.ndarray:
    """Give the weights as a core multiplies them. A scale for a whole channel waits for the sums."""
    if terms.levels.shape[-1] == DEPTH:
        return _in_blocks(Terms(terms.levels, np.ones(()), None).values()) * terms.scales[:, 0]
    offsets = None if terms.offsets is None else _short(terms.offsets)
    return _in_blocks(Terms(terms.levels, _short(terms.scales), offsets).values())


def _in_blocks(values: np.ndarray) -> np.ndarray:
    k = values.shape[-1]
    return dequantize_bfp(quantize_bfp(padded(values, round_up(k, BFP_VALUES))))[..., :k]


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Give each value the largest magnitude of its run of so many."""
    whole = padded(np.abs(values), round_up(values.shape[-1], count))
    runs = whole.reshape(*whole.shape[:-1], whole.shape[-1] // count, count)
    return runs.max(axis=-1).repeat(count, axis=-1)[..., : values.shape[-1]]


def _short(values: np.ndarray) -> np.ndarray:
    return to_float64(round_to(values, BF16))
