"""A core in each column takes whole rows. It has one channel each way, so it fits beside other units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from iron.dataflow import Call, Design, Image, Kernel, Loop, ObjectFifo, Rtp, Tile
from iron.dataflow.device import WORD
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid, Wiring, apply, commanded, wired_once
from iron.formats.dtypes import DTYPES
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.kernels import source
from iron.program import Task, Unit

MOST_K = 1024
_RESULTS = 2 * MOST_K  # that a core holds, of all the rows of a job
_RESULT_BYTES = 256  # in an object
_JOB_BYTES = 64
_WORK_BYTES = _JOB_BYTES + 3 * WORD * (16 + MOST_K) + 2 * WORD * _RESULTS
_JOB_VALUES = 1 << 22  # A job takes no further rows once it has so many values.
_SAMPLE_VALUES = 1 << 18
_X, _VALUES, _INDICES, _SPARE = range(4)


@dataclass(frozen=True)
class TopKUnit(Unit):
    dtype: str
    tile_size: int | None

    share = 1 / 32

    @property
    def tile(self) -> int:
        return round_up(self.tile_size or 1024, 32)

    def image(self, grid: Grid) -> Image:
        return _wired(self, grid)[0]


@dataclass(frozen=True)
class TopKTask(Task):
    """Its outputs are the values, the indices, and a place for the rest of their last objects."""

    unit: TopKUnit
    grids: tuple[Grid, ...]
    k: int
    rows: int
    width: int
    pitch: int  # values from each row to the next

    @property
    def slowdown(self) -> float:
        """In a row that rises throughout, every value moves the whole list."""
        return 128 + 10 * self.k

    def design(self, unit: TopKUnit, grid: Grid) -> Design:
        return _design(self, grid)

    def sample(self, values: Sequence[int]) -> "TopKTask":
        """A wide row moves the list less often for each value, so the sample keeps the width."""
        return replace(self, rows=min(self.rows, ceil_div(_SAMPLE_VALUES, self.pitch)))


@wired_once
def _wired(unit: TopKUnit, grid: Grid) -> tuple[Image, list[tuple[ObjectFifo, ObjectFifo]]]:
    sizes = {"most": MOST_K, "results": _RESULTS, "result_bytes": _RESULT_BYTES, "work_bytes": _WORK_BYTES}
    code = source("top_k", input=unit.dtype, tile=unit.tile, **sizes)
    begin, scan, give = (Kernel(f"top_k_{name}", code) for name in ("begin", "scan", "give"))
    wiring, columns = Wiring(grid), []
    for column in range(grid.columns):
        tile = Tile.core(column, 0)
        x = wiring.split("x", column, unit.tile * DTYPES[unit.dtype].itemsize).shim
        results = wiring.join("results", column, _RESULT_BYTES).shim
        command, work = wiring.buffer("command", tile, _JOB_BYTES), wiring.buffer("work", tile, _WORK_BYTES)
        body = (
            Call(begin, (command, work)),
            Loop(Rtp(command, 0), apply(scan, x, work)),
            Loop(Rtp(command, 1), apply(give, work, results, 0)),
            Loop(Rtp(command, 2), apply(give, work, results, 1)),
        )
        wiring.workers.append(commanded(tile, x, command, body))
        columns.append((x, results))
    return wiring.image("top_k"), columns


@lru_cache(maxsize=256)
def _design(task: TopKTask, grid: Grid) -> Design:
    """A job has an even number of rows, so that the next begins on a whole word."""
    image, columns = _wired(task.unit, grid)
    itemsize, script = DTYPES[task.unit.dtype].itemsize, Script()
    wanted = min(ceil_div(task.rows, grid.columns), ceil_div(_JOB_VALUES, task.pitch))
    most_rows = min(round_up(wanted, 2), _RESULTS // task.k // 2 * 2)
    for number, first in enumerate(range(0, task.rows, most_rows)):
        column, rows = number % grid.columns, min(most_rows, task.rows - first)
        if column == 0:
            script.end_wave()
        x, results = columns[column]
        objects = ceil_div((rows - 1) * task.pitch + task.width, task.unit.tile)
        outputs = ((_VALUES, task.k * itemsize), (_INDICES, task.k * WORD))
        counts = [ceil_div(rows * row_bytes, _RESULT_BYTES) for _, row_bytes in outputs]
        script.command(x, (objects, *counts, task.k, rows, task.width, task.pitch))
        script.send(x, _X, first * task.pitch * itemsize, objects * x.nbytes)
        for argument, row_bytes in outputs:
            nbytes = round_up(rows * row_bytes, WORD)
            script.receive(results, argument, first * row_bytes, nbytes)
            if rest := -nbytes % _RESULT_BYTES:
                script.receive(results, _SPARE, column * _RESULT_BYTES, rest)
    return Design(image, script.sequence(_SPARE + 1))
