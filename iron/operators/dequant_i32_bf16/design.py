from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.formats.dtypes import DTYPES
from iron.operators.common.kernels import source
from iron.operators.common.streaming import tiled


@tiled(granule=lambda group, *_: 32 * group)
def design(tile: int, group: int, scales: str, columns: bool) -> Stream:
    """A core has two inputs, so column scales share a record with the others. Only a group of 1 has them."""
    defines = source("dequant_i32_bf16", tile=tile, group=group, scales=scales, columns=columns)
    side = tile // group * DTYPES[scales].itemsize
    if columns:
        side += 4 * tile
    return Stream(Kernel("dequant_i32_bf16", defines), inputs=(4 * tile, side), outputs=(2 * tile,))
