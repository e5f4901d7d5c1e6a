from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.formats.dtypes import DTYPES
from iron.operators.common.kernels import source
from iron.operators.common.mx import BLOCK_BYTES, GRANULE
from iron.operators.common.streaming import tiled


@tiled(granule=lambda *_: GRANULE)
def design(tile: int, dtype: str, element: str, rule: str) -> Stream:
    kernel = Kernel("quantize_mx", source("quantize_mx", tile=tile, input=dtype, element=element, rule=rule))
    blocks = tile // 32
    return Stream(
        kernel, inputs=(tile * DTYPES[dtype].itemsize,), outputs=(blocks * BLOCK_BYTES[element], blocks)
    )
