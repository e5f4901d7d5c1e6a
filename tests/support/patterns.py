"""Designs of the three patterns, on kernels that need not exist."""

from pathlib import Path

from iron.dataflow import Kernel, KernelSource
from iron.dataflow.patterns.matmul import Matmul, matmul_design
from iron.dataflow.patterns.rows import TwoPass, two_pass_design
from iron.dataflow.patterns.stream import Stream, stream_design

SOURCE = KernelSource(Path("generic/example.cc"), (("TILE", 1024),))


def kernels(*names):
    return [Kernel(name, SOURCE) for name in names]


def stream(grid, rounds=5, inputs=(4096, 64), outputs=(2048, 64)):
    return stream_design(Stream(Kernel("step", SOURCE), inputs, outputs), grid, rounds)


def two_pass(grid, rounds=3, tiles=4):
    spec = TwoPass("two_pass", *kernels("begin", "scan", "summarize", "convert"), 2048, 1024, 128)
    return two_pass_design(spec, grid, rounds, tiles)


def gemv(grid, rounds=2, chunks=7, trailer=True):
    spec = Matmul("gemv", *kernels("begin", "step", "trailer", "finish"), 256, 2176, 64, 128, 256, False)
    return matmul_design(spec, grid, rounds, chunks, trailer)


def gemm(grid, rounds=2, chunks=7, trailer=True):
    *steps, expand = kernels("begin", "step", "trailer", "finish", "expand")
    spec = Matmul("gemm", *steps, 8192, 2176, 2048, 16384, 1024, True, 4, expand, 8192)
    return matmul_design(spec, grid, rounds, chunks, trailer)
