from functools import cache

from iron.dataflow import Kernel
from iron.dataflow.patterns.matmul import Matmul
from iron.operators.common.kernels import source
from iron.operators.common.weights import CODES
from iron.operators.matmul.design import assemble
from iron.operators.matmul.layout import CHANNELS, Layout


@cache
def design(layout: Layout, output: str, gemm: bool) -> Matmul:
    defines = source(
        "weight_only_matmul",
        gemm=gemm,
        depth=layout.depth,
        group=layout.group,
        codes=CODES[layout.scheme],
        limbs=layout.limbs,
        zeros=layout.zeros,
    )
    if not gemm:
        return assemble("weight_only", layout, output, Kernel("weight_only_gemv", defines))
    step, expand = Kernel("weight_only_gemm", defines), Kernel("weight_only_expand", defines)
    return assemble("weight_only", layout, output, step, expand, tile_bytes=2 * CHANNELS * layout.depth)
