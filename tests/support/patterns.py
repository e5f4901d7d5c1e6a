"""Designs of the patterns, on kernels that need not exist."""

from pathlib import Path

from iron.dataflow import Kernel, KernelSource
from iron.dataflow.patterns.matmul import Matmul, Product, Routine, matmul_design, used_grid
from iron.dataflow.patterns.stream import Stream, stream_design

SOURCE = KernelSource(Path("generic/example.cc"), (("TILE", 1024),))


def kernels(*names):
    return [Kernel(name, SOURCE) for name in names]


def stream(grid, rounds=5, inputs=(4096, 64), outputs=(2048, 64)):
    return stream_design(Stream(Kernel("step", SOURCE), inputs, outputs), grid, rounds)


def matmul(grid, rounds, rows, w_bytes, work_bytes):
    """Two formats, of which the larger is the one in use. The first column has a strip more than the rest."""
    small, large, *expands = kernels("small", "large", "expand_small", "expand_large")
    expands = expands if work_bytes else [None, None]
    routines = Routine(small, 2048, expands[0]), Routine(large, 3072, expands[1])
    ends = kernels("begin", "stage", "gather", "finish")
    spec = Matmul("matmul", routines, *ends, 256, w_bytes, 64, work_bytes, 8 if work_bytes else 1)
    strips = (rounds - 1) * grid.columns + 1
    product = Product(32, rows, 4, strips, (1024, 256), 4 * 3072, 0, 128 * strips)
    return matmul_design(spec, used_grid(grid, spec.is_gemm), routines[1], product)


def gemv(grid, rounds=2):
    return matmul(grid, rounds, 2, 2048, 0)


def gemm(grid, rounds=2):
    return matmul(grid, rounds, 33, 3072, 8192)
