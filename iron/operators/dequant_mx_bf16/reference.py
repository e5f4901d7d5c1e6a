import ml_dtypes
import numpy as np

from iron.formats.minifloat import round_to
from iron.formats.mx import dequantize_mx


def dequant_mx(codes: np.ndarray, scales: np.ndarray, element: str) -> np.ndarray:
    return round_to(dequantize_mx(codes, scales, element), ml_dtypes.bfloat16)
