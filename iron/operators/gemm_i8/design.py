from functools import cache

from iron.dataflow import Kernel
from iron.dataflow.patterns.matmul import Matmul
from iron.operators.common.kernels import source
from iron.operators.matmul.design import assemble
from iron.operators.matmul.layout import Layout


@cache
def design(layout: Layout, output: str, gemm: bool) -> Matmul:
    """Sums stay int32 across K. An `output` other than "int32" applies row and channel scales to them."""
    defines = source("gemm_i8", gemm=gemm, depth=layout.depth)
    if not gemm:
        return assemble("int8", layout, output, Kernel("int8_gemv", defines))
    step, expand = Kernel("int8_gemm", defines), Kernel("int8_expand", defines)
    return assemble("int8", layout, output, step, expand, tile_bytes=layout.record_bytes)
