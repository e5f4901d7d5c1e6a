import numpy as np

from iron.operators.common.accuracy import Verdict, ulps, worst_ratio
from iron.operators.quantize_i8.reference import in_steps, quantize_i8
from iron.operators.rows.accuracy import TINY


def check_codes(codes: np.ndarray, scales: np.ndarray, x: np.ndarray, group_size: int | None) -> Verdict:
    if ulps(scales, quantize_i8(x, group_size)[1]) > 1:
        return Verdict(np.inf, 0.51, "steps")
    error = np.abs(codes - in_steps(x, scales, group_size))
    if group_size:  # there, what is below 2^-126 in a value may be lost
        error -= in_steps(np.full(x.shape, TINY), scales, group_size)
    return Verdict(worst_ratio(error, 1), 0.51, "steps")
