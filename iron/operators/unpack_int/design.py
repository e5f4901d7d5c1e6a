from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.operators.common.kernels import source
from iron.operators.common.streaming import tiled


@tiled(granule=lambda *_: 128)
def design(tile: int, bits: int, signed: bool) -> Stream:
    kernel = Kernel("unpack_int", source("unpack_int", tile=tile, bits=bits, signed=signed and bits == 4))
    return Stream(kernel, inputs=(tile * bits // 8,), outputs=(tile,))
