from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.formats.bfp import BFP_BYTES, BFP_VALUES
from iron.operators.common.kernels import source
from iron.operators.common.streaming import tiled

GRANULE = 512  # So many values are a whole number of 64 bytes as blocks.


@tiled(granule=lambda: GRANULE)
def design(tile: int) -> Stream:
    kernel = Kernel("quantize_bfp", source("quantize_bfp", tile=tile))
    return Stream(kernel, inputs=(2 * tile,), outputs=(tile // BFP_VALUES * BFP_BYTES,))
