import numpy as np

from iron.formats.bfp import dequantize_bfp
from iron.formats.dtypes import BF16
from iron.formats.minifloat import round_to


def dequant_bfp(blocks: np.ndarray) -> np.ndarray:
    values = dequantize_bfp(blocks)
    return round_to(np.where(np.abs(values) < 2.0**-126, 0, values), BF16)
