import ml_dtypes
import numpy as np

from iron.formats import QuantizedWeight


def dequant_weight(weight: QuantizedWeight) -> np.ndarray:
    return weight.dequantize(ml_dtypes.bfloat16)
