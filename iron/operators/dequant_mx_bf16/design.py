from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.operators.common.kernels import source
from iron.operators.common.mx import BLOCK_BYTES, GRANULE
from iron.operators.common.streaming import tiled


@tiled(granule=lambda *_: GRANULE)
def design(tile: int, element: str) -> Stream:
    kernel = Kernel("dequant_mx_bf16", source("dequant_mx_bf16", tile=tile, element=element))
    blocks = tile // 32
    return Stream(kernel, inputs=(blocks * BLOCK_BYTES[element], blocks), outputs=(2 * tile,))
