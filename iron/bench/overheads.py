"""What the library costs besides its kernels."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from iron.bench.targets import FIRST_CALL, IMPORT, SMALL_CALL, STEP
from iron.bench.timing import race
from iron.errors import IronError
from iron.operators import DequantI32, DynamicInt8Matmul, Operator, UnpackInt, WeightOnlyMatmul
from iron.operators.common.sample_weights import sample_weight
from iron.program import Program

_SMALL = (32, 128)
_TIMED = "import time\n{setup}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
_FIRST_CALL = "from iron.operators import {0}\nop = {0}(backend='cpu')\ninputs = op.example({1})"


@dataclass(frozen=True)
class Overhead:
    name: str
    seconds: float
    target: float | None = None

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.seconds < self.target


def overheads(shape: tuple[int, int], rounds: int) -> Iterator[Overhead]:
    for kind in (DequantI32, WeightOnlyMatmul, DynamicInt8Matmul):
        yield Overhead(
            f"Cached call, {kind.__name__}, {_SMALL[0]}x{_SMALL[1]}", _small(kind, rounds), SMALL_CALL
        )
    yield Overhead("A step of a program", _step(rounds), STEP)
    for module, target in (("iron", IMPORT), ("iron.operators", None)):
        yield Overhead(f"import {module}", min(_in_new_process(f"import {module}") for _ in range(3)), target)
    for kind in (DequantI32, DynamicInt8Matmul):
        with tempfile.TemporaryDirectory() as cache:
            setup = _FIRST_CALL.format(kind.__name__, _SMALL)
            seconds = _in_new_process("op(*inputs)", setup, IRON_CACHE_DIR=cache)
        yield Overhead(f"First call on an empty cache, {kind.__name__}", seconds, FIRST_CALL)
    weight = sample_weight(shape, 0, "int4", 128)
    for matmul in (WeightOnlyMatmul(backend="cpu"), DynamicInt8Matmul(backend="cpu")):
        name = f"{type(matmul).__name__}.repack, int4, {shape[0]}x{shape[1]}"
        yield Overhead(name, race({name: partial(matmul.repack, weight)}, rounds)[name])


def _small(kind: type[Operator], rounds: int) -> float:
    op = kind(backend="cpu")
    return race({kind.name: partial(op, *op.example(_SMALL))}, rounds)[kind.name]


def _step(rounds: int, steps: int = 200) -> float:
    """With 16 cores in each, whose kernels have next to nothing to do."""
    op = UnpackInt(8, backend="cpu", target="npu2", tile_size=128)
    program = Program(lambda x: reduce(lambda y, _: op(y), range(steps), x))
    return race({"step": partial(program, np.zeros(128 * op.grid.cores, np.uint8))}, rounds)["step"] / steps


def _in_new_process(statement: str, setup: str = "", **environment: str) -> float:
    script = _TIMED.format(setup=setup, statement=statement)
    command = [sys.executable, "-P", "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise IronError(f"`{statement}` failed in a new process:\n{done.stderr.strip()}")
    return float(done.stdout)
