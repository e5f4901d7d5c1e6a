from functools import lru_cache

import numpy as np

from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.formats.dtypes import DTYPES
from iron.operators.common.kernels import source
from iron.operators.common.streaming import tiled


@tiled(granule=lambda *_: 64)
def design(tile: int, given: str, wanted: str) -> Stream:
    """The factor travels as data, once a tile, so a new one compiles nothing."""
    kernel = Kernel("convert_fp8", source("convert_fp8", tile=tile, input=given, output=wanted))
    return Stream(
        kernel, inputs=(tile * DTYPES[given].itemsize, 64), outputs=(tile * DTYPES[wanted].itemsize,)
    )


@lru_cache(maxsize=64)
def factor_record(factor: float, infinity_to_nan: bool = False) -> np.ndarray:
    """Make the words that convert.h reads: three limbs of the factor, its sign, and its infinity."""
    record = np.zeros((1, 32), np.uint16)
    rest = np.float32(abs(factor))
    for limb in range(3):
        top = rest.view(np.uint32) & np.uint32(0xFFFF0000)
        record[0, limb] = top >> 16
        rest -= top.view(np.float32)
    record[0, 3] = 0x8000 if factor < 0 else 0
    record[0, 4] = 0x7FC0 if infinity_to_nan or not factor else 0x7F80
    return record
