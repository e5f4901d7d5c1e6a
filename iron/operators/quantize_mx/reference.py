import numpy as np

from iron.formats import mx
from iron.operators.common.mx import CODE_DTYPES


def quantize_mx(x: np.ndarray, element: str, scale_rule: str) -> tuple[np.ndarray, np.ndarray]:
    codes, scales = mx.quantize_mx(x, element, scale_rule)
    return codes.view(CODE_DTYPES[element]), scales
