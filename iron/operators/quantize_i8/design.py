from functools import cache

from iron.dataflow import Kernel
from iron.dataflow.patterns.rows import TwoPass
from iron.formats.dtypes import DTYPES
from iron.operators.common.kernels import source


@cache
def design(tile: int, dtype: str) -> TwoPass:
    """The first pass finds the row's scale, and the second applies it."""
    defines = source("quantize_i8", tile=tile, input=dtype)
    begin, scan, summarize, convert = (
        Kernel(f"quantize_i8_{step}", defines) for step in ("begin", "scan", "summarize", "convert")
    )
    return TwoPass(
        "quantize_i8",
        begin,
        scan,
        summarize,
        convert,
        x_bytes=tile * DTYPES[dtype].itemsize,
        y_bytes=tile,
        state_bytes=320,
    )
