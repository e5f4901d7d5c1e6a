"""Small designs on the kernels in tests/backends/kernels, for tests of the host back ends."""

from pathlib import Path

import numpy as np

from iron.backends import get_backend
from iron.dataflow import Kernel, KernelSource
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid

KERNELS = Path(__file__).parents[1] / "backends" / "kernels"
WORDS = 16  # of an object of patterns.cc
OBJECT = 4 * WORDS
ONE_CORE = Grid("npu2", 1, 1)


def kernel(name, file="patterns.cc"):
    return Kernel(name, KernelSource(KERNELS / file))


def unary_design(name, rounds=1, grid=ONE_CORE):
    return stream_design(Stream(kernel(name), (OBJECT,), (OBJECT,)), grid, rounds)


def words(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 2**32, shape, dtype=np.uint32)


def run_kernel(on, file, name, inputs, outputs):
    """Calls a kernel on each row of the inputs. `outputs` gives the length and dtype of each one's rows."""
    results = [np.empty((len(inputs[0]), length), dtype) for length, dtype in outputs]
    sizes = (tuple(array[0].nbytes for array in arrays) for arrays in (inputs, results))
    design = stream_design(Stream(kernel(name, file), *sizes), Grid(on["target"], 1, 1), len(inputs[0]))
    get_backend(on["backend"]).run(
        design, [array.reshape(-1).view(np.uint8) for array in (*inputs, *results)]
    )
    return results
