from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.formats.bfp import BFP_BYTES, BFP_VALUES
from iron.operators.common.kernels import source
from iron.operators.common.streaming import tiled
from iron.operators.quantize_bfp.design import GRANULE


@tiled(granule=lambda: GRANULE)
def design(tile: int) -> Stream:
    kernel = Kernel("dequant_bfp_bf16", source("dequant_bfp_bf16", tile=tile))
    return Stream(kernel, inputs=(tile // BFP_VALUES * BFP_BYTES,), outputs=(2 * tile,))
