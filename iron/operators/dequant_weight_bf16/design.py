from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.formats.dtypes import DTYPES
from iron.formats.packing import round_up
from iron.operators.common.kernels import source
from iron.operators.common.streaming import tiled
from iron.operators.common.weights import CODES, code_bits


@tiled(granule=lambda group, *_: 32 * group)
def design(tile: int, group: int, scheme: str, scales: str, zeros: bool) -> Stream:
    """Codes stream straight from the weight. Scales and zero points share the second input."""
    defines = source(
        "dequant_weight_bf16", tile=tile, group=group, codes=CODES[scheme], scales=scales, zeros=zeros
    )
    side = tile // group * ((1 if scales == "e8m0" else DTYPES[scales].itemsize) + zeros)
    inputs = (tile * code_bits(scheme) // 8, round_up(side, 64))
    return Stream(Kernel("dequant_weight_bf16", defines), inputs, outputs=(2 * tile,))
