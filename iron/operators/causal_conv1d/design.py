import math
from collections.abc import Sequence

import numpy as np

from iron.formats.dtypes import BF16, F32
from iron.program import Array


def design(x: Array, taps: Sequence[Array], bias: Array | None, activation: str | None) -> Array:
    """It is a formula, on as many shifted slices of x as there are taps, and is rounded once."""
    tokens = len(x) + 1 - len(taps)
    y = x[:tokens].astype(F32) * taps[0]
    for shift, tap in enumerate(taps[1:], 1):
        y = y + x[shift : shift + tokens].astype(F32) * tap
    if bias is not None:
        y = y + bias
    if activation == "silu":
        y = y / (1 + np.exp2(-math.log2(math.e) * y))
    result: Array = y.astype(BF16)
    return result
