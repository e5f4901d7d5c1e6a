import numpy as np

from iron.formats import bfp
from iron.formats.packing import round_up
from iron.operators.common.arrays import padded


def quantize_bfp(x: np.ndarray) -> np.ndarray:
    return bfp.quantize_bfp(padded(x, round_up(x.shape[-1], bfp.BFP_VALUES)))
