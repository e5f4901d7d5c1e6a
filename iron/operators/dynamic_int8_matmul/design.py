from functools import cache

from iron.dataflow import Kernel
from iron.dataflow.patterns.matmul import Matmul
from iron.operators.common.kernels import source
from iron.operators.gemm_i8.design import design as per_channel_design
from iron.operators.matmul.design import assemble
from iron.operators.matmul.layout import CHANNELS, PER_CHANNEL, Layout


@cache
def design(layout: Layout, output: str, gemm: bool) -> Matmul:
    """With one scale a channel this is GemmI8 with an epilogue. Groups are scaled into f32 sums."""
    if layout.group == PER_CHANNEL:
        return per_channel_design(layout, output, gemm)
    defines = source(
        "dynamic_int8_matmul",
        gemm=gemm,
        depth=layout.depth,
        group=layout.group,
        codes=layout.scheme,
        zeros=layout.zeros,
    )
    if not gemm:
        return assemble("grouped_int8", layout, output, Kernel("grouped_int8_gemv", defines))
    step, expand = Kernel("grouped_int8_gemm", defines), Kernel("grouped_int8_expand", defines)
    tile_bytes = layout.depth // layout.group * layout.codes_at + CHANNELS * layout.depth
    return assemble("grouped_int8", layout, output, step, expand, tile_bytes)
