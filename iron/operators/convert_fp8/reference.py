import numpy as np

from iron.formats.dtypes import NAMES
from iron.formats.minifloat import encode, round_to, to_float64


def divides(given: np.dtype, wanted: np.dtype) -> bool:
    """A scale says what one fp8 unit is worth, so only going from a wide type to fp8 divides by it."""
    return given.itemsize > 1 and wanted.itemsize == 1


def convert_fp8(x: np.ndarray, scale: float, wanted: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        exact = to_float64(x) / scale if divides(x.dtype, wanted) else to_float64(x) * scale
    result = encode(exact, NAMES[wanted]).view(wanted) if wanted.itemsize == 1 else round_to(exact, wanted)
    return np.asarray(result).reshape(x.shape)
