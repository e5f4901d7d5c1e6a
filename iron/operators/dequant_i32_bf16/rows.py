"""The design for one scale a row, as after an int8 GEMM. The DMAs repeat the scales, and not the host."""

import math
from dataclasses import dataclass
from functools import cache

from iron.dataflow import Design, Image, Kernel, Loop, ObjectFifo, Rtp, Tile
from iron.dataflow.checks.hardware import MAX_REPEAT
from iron.dataflow.patterns.commands import commanded
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import ALIGNMENT, Grid, Wiring, apply
from iron.formats.dtypes import DTYPES
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.kernels import source
from iron.program import Task, Unit

VECTOR = 32
_TILE = 1024  # so that 32 rows of any number of vectors are whole tiles
_STATE_BYTES = 576


@dataclass(frozen=True)
class ScaledRowsUnit(Unit):
    """A core takes both of its column's inputs: the sums, and the scales."""

    scales: str
    column_scales: str | None

    def image(self, grid: Grid) -> Image:
        return _wired(self, grid)[0]


@dataclass(frozen=True)
class ScaledRowsTask(Task):
    """Its arguments are the sums, the scales, any column scales, and the result."""

    unit: ScaledRowsUnit
    grids: tuple[Grid, ...]
    rows: int
    width: int
    has_one_scale: bool

    def design(self, unit: ScaledRowsUnit, grid: Grid) -> Design:
        (image, cores), script = _wired(unit, grid), Script()
        period = max(_TILE // math.gcd(_TILE, self.width), 2)  # whole tiles, and whole words of scales
        each = min(round_up(ceil_div(self.rows, len(cores)), period), MAX_REPEAT)
        for job, first in enumerate(range(0, self.rows, each)):
            if job % len(cores) == 0:
                script.wait()
            self._queue(script, *cores[job % len(cores)], first, min(each, self.rows - first))
        return Design(image, script.sequence(3 + bool(unit.column_scales)))

    def _queue(
        self, script: Script, acc: ObjectFifo, side: ObjectFifo, out: ObjectFifo, first: int, rows: int
    ) -> None:
        tiles, start, columns = (
            ceil_div(rows * self.width, _TILE),
            first * self.width,
            self.unit.column_scales,
        )
        script.command(acc, (tiles, self.width // VECTOR, int(not self.has_one_scale)))
        script.send(acc, 0, 4 * start, tiles * acc.nbytes)
        script.send(
            side, 1, 0 if self.has_one_scale else first * DTYPES[self.unit.scales].itemsize, side.nbytes
        )
        if columns:
            row_bytes = self.width * DTYPES[columns].itemsize
            script.send(side, 2, 0, row_bytes, repeat=rows)
            if rest := tiles * side.nbytes - rows * row_bytes:
                script.send(side, 2, 0, rest)
        script.receive(out, 2 + bool(columns), 2 * start, tiles * out.nbytes)


@cache
def _wired(unit: ScaledRowsUnit, grid: Grid) -> tuple[Image, list[tuple[ObjectFifo, ObjectFifo, ObjectFifo]]]:
    wiring, cores, columns = Wiring(grid), [], unit.column_scales
    kernels = source(
        "dequant_i32_rows",
        tile=_TILE,
        scales=unit.scales,
        columns=bool(columns),
        column_scales=columns or "f32",
    )
    begin, step = Kernel("dequant_i32_rows_begin", kernels), Kernel("dequant_i32_rows", kernels)
    for column in range(grid.columns):
        tile = Tile.core(column, 0)
        acc = wiring.split("acc", column, 4 * _TILE).shim
        side = wiring.split(
            "side", column, _TILE * DTYPES[columns].itemsize if columns else 4 * MAX_REPEAT
        ).shim
        out = wiring.join("out", column, 2 * _TILE).shim
        command, state = wiring.buffer("command", tile, ALIGNMENT), wiring.buffer("state", tile, _STATE_BYTES)
        tiles = Loop(Rtp(command, 0), apply(step, acc, *[side] * bool(columns), out, state))
        wiring.workers.append(commanded(tile, acc, command, (*apply(begin, command, side, state), tiles)))
        cores.append((acc, side, out))
    return wiring.image("dequant_i32_rows"), cores
