"""The part of a matmul's design that does not depend on how its weights are multiplied."""

from iron.dataflow import Kernel
from iron.dataflow.patterns.matmul import Matmul
from iron.formats.dtypes import DTYPES
from iron.operators.common.kernels import source
from iron.operators.matmul.layout import BLOCK_ROWS, CHANNELS, GEMM_ROWS, PER_CHANNEL, Layout


def assemble(
    name: str, layout: Layout, output: str, step: Kernel, expand: Kernel | None = None, tile_bytes: int = 0
) -> Matmul:
    """A GEMM if it has `expand`, else a GEMV. `output` is "bf16", "f16", "f32" or "int32"."""
    gemm = expand is not None
    row_scales = layout.int8_tiles and output != "int32"
    sums = "int32" if layout.group == PER_CHANNEL else "f32"
    ends = source("matmul_ends", gemm=gemm, row_scales=row_scales, sums=sums, output=output)
    rows, block_rows = (GEMM_ROWS, BLOCK_ROWS) if gemm else (1, 1)
    return Matmul(
        name=f"{name}_{'gemm' if gemm else 'gemv'}",
        begin=Kernel("matmul_begin", ends),
        step=step,
        trailer=Kernel("matmul_trailer", ends),
        finish=Kernel("matmul_finish", ends),
        x_bytes=block_rows * layout.depth * (1 if layout.int8_tiles else 2),
        w_bytes=layout.record_bytes,
        y_bytes=block_rows * CHANNELS * (4 if output == "int32" else DTYPES[output].itemsize),
        sums_bytes=rows * CHANNELS * 4,
        side_bytes=320 + row_scales * (16 * rows if gemm else 64),
        header=gemm or row_scales,
        row_blocks=rows // block_rows,
        expand=expand,
        tile_bytes=tile_bytes,
    )
