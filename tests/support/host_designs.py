"""Small designs on the kernels in tests/backends/kernels, for tests of the host back ends."""

from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from iron.backends import get_backend
from iron.backends.base import Dispatch
from iron.backends.buffers import Resident, Role, Store, View
from iron.backends.host import SimBackend
from iron.dataflow import Kernel, KernelSource, check
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid
from iron.dataflow.query import transfers

KERNELS = Path(__file__).parents[1] / "backends" / "kernels"
WORDS = 16  # of an object of patterns.cc
OBJECT = 4 * WORDS
ONE_CORE = Grid("npu2", 1, 1)
_prepared = WeakKeyDictionary()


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
    buffers = [array.reshape(-1).view(np.uint8) for array in (*inputs, *results)]
    run_design(get_backend(on["backend"]), design, buffers)
    return results


def run_design(backend, design, buffers):
    """Runs a design as a dispatch, with a buffer for each argument. Beyond a short one lies padding."""
    check(design)
    if isinstance(backend, SimBackend):  # With no layout of its own, so that it sees these very buffers.
        return backend.simulate(design, buffers)
    runs, key = _prepared.setdefault(backend, WeakKeyDictionary()), tuple(map(type, buffers))
    if key not in runs.setdefault(design, {}):
        stores = [_store(design, i, buffer) for i, buffer in enumerate(buffers)]
        runs[design][key] = backend.prepare(stores, [Dispatch(design, tuple(map(View.of, stores)))])
    runs[design][key](buffers, ())


def _store(design, argument, buffer):
    nbytes = design.sequence.arguments[argument]
    if isinstance(buffer, Resident):
        return Store(Role.CONSTANT, nbytes)
    own = [transfer for transfer in transfers(design.sequence) if transfer.argument == argument]
    is_overwritten = all(t.is_output for t in own) and sum(t.nbytes for t in own) >= nbytes
    return Store(Role.OUTPUT if is_overwritten else Role.INPUT, nbytes)
