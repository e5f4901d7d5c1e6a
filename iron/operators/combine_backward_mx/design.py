from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.formats.packing import round_up
from iron.operators.common.kernels import source
from iron.operators.common.streaming import tiled


@tiled(granule=lambda: 32 * 32)
def design(tile: int) -> Stream:
    """Routing travels as data. A core has two outputs, so codes and scales share a record."""
    kernel, blocks = Kernel("combine_backward_mx", source("combine_backward_mx", tile=tile)), tile // 32
    return Stream(kernel, inputs=(2 * tile, 64 + 6 * blocks), outputs=(2 * tile, tile + round_up(blocks, 64)))
