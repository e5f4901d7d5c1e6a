"""What the library costs besides its kernels."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import numpy as np

from iron.bench.timing import best_time
from iron.errors import IronError
from iron.operators import DequantI32, DynamicInt8Matmul, UnpackInt, WeightOnlyMatmul
from iron.operators.common.sample_weights import sample_weight
from iron.program import Program

_SMALL = (32, 128)
_STEPS = 200
_TIMED = "import time\n{setup}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
_FIRST_CALL = "from iron.operators import {0}\nop = {0}(backend='cpu')\ninputs = op.example({1})"


def overheads(shape: tuple[int, int], rounds: int) -> dict[str, float]:
    """Measure the seconds of small calls, of starting up, and of packing a weight of this shape."""
    seconds = {}
    for kind in (DequantI32, WeightOnlyMatmul, DynamicInt8Matmul):
        op = kind(backend="cpu")
        name = f"Cached call, {kind.__name__}, {_SMALL[0]}x{_SMALL[1]}"
        seconds[name] = best_time(partial(op, *op.example(_SMALL)), rounds)
    seconds["A step of a program"] = _step_seconds(rounds)
    for statement in ("import iron", "import iron.operators"):
        seconds[statement] = min(_in_new_process(statement) for _ in range(3))
    for kind in (DequantI32, DynamicInt8Matmul):
        with tempfile.TemporaryDirectory() as cache:
            setup = _FIRST_CALL.format(kind.__name__, _SMALL)
            name = f"First call on an empty cache, {kind.__name__}"
            seconds[name] = _in_new_process("op(*inputs)", setup, IRON_CACHE_DIR=cache)
    weight = sample_weight(shape, 0, "int4", 128)
    for matmul in (WeightOnlyMatmul(backend="cpu"), DynamicInt8Matmul(backend="cpu")):
        name = f"{type(matmul).__name__}.repack, int4, {shape[0]}x{shape[1]}"
        seconds[name] = best_time(partial(matmul.repack, weight), rounds)
    return seconds


def _step_seconds(rounds: int) -> float:
    """Each step runs on 16 cores, whose kernels have next to nothing to do."""
    op = UnpackInt(8, backend="cpu", target="npu2", tile_size=128)

    def chain(x: Any) -> Any:
        for _ in range(_STEPS):
            x = op(x)
        return x

    return best_time(partial(Program(chain), np.zeros(128 * op.grid.cores, np.uint8)), rounds) / _STEPS


def _in_new_process(statement: str, setup: str = "", **environment: str) -> float:
    script = _TIMED.format(setup=setup, statement=statement)
    command = [sys.executable, "-P", "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise IronError(f"`{statement}` failed in a new process:\n{done.stderr.strip()}")
    return float(done.stdout)
