"""Cores that keep their scales, so that one may serve a run of any number of vectors of 32 values.

They keep column scales too, so a wide array is done in panels. A panel's rows are one stream of objects,
which the grid's columns share out. The side fifo brings a command, the column scales, and then the scales of
one chunk of runs after another. A chunk is a whole number of objects.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from iron.dataflow import Design, Image, Kernel, Loop, ObjectFifo, Rtp, Tile
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid, Wiring, apply, commanded, wired_once
from iron.formats.dtypes import DTYPES
from iron.formats.packing import by_periods, ceil_div, round_up
from iron.operators.common.kernels import source
from iron.program import Task, Unit

PANEL = 4096  # the most column scales that a core keeps
_COMMAND_BYTES = 128
_CORES = 2  # the most in a column
_ACC, _SCALES, _COLUMNS, _OUT = range(4)


class Panel(NamedTuple):
    """A panel is `width` values of each row. Each `run` of them has a scale, from number `scales` on."""

    start: int
    width: int
    run: int
    scales: int = 0


class _RunsFifos(NamedTuple):
    side: ObjectFifo
    acc: ObjectFifo
    out: ObjectFifo


@dataclass(frozen=True)
class RunsUnit(Unit):
    tile_size: int | None
    scales: str
    columns: bool
    scalar: bool

    @property
    def tile(self) -> int:
        return round_up(self.tile_size or (2048 if self.columns else 4096), 32 * 32)

    @property
    def chunk(self) -> int:
        """A chunk is the runs that one side object has scales for."""
        return _CORES * self.tile // 32

    def image(self, grid: Grid) -> Image:
        return _wired(self, grid)[0]


@dataclass(frozen=True)
class RunsTask(Task):
    """Its arguments are acc `[rows, pitch]`, the scales, the column scales, and the result."""

    unit: RunsUnit
    grids: tuple[Grid, ...]
    rows: int
    pitch: int
    panels: tuple[Panel, ...]
    column_itemsize: int

    def design(self, unit: RunsUnit, grid: Grid) -> Design:
        return _design(self, grid)


@wired_once
def _wired(unit: RunsUnit, grid: Grid) -> tuple[Image, list[_RunsFifos]]:
    side_bytes = unit.chunk * DTYPES[unit.scales].itemsize
    parts = 4 if unit.scales == "f32" else 2  # halfwords that a core keeps of each scale
    options: dict[str, int | str] = {"scales": unit.scales, "columns": unit.columns, "scalar": unit.scalar}
    code = source("dequant_i32_runs", tile=unit.tile, side=side_bytes, panel=PANEL, **options)
    keep_scales, keep_columns, work = (
        Kernel(f"dequant_i32_{name}", code) for name in ("scales", "columns", "runs")
    )
    wiring, wired = Wiring(grid), []
    for column in range(grid.columns):
        tiles = tuple(Tile.core(column, i) for i in range(grid.channels))
        acc, out = wiring.split("acc", column, 4 * unit.tile), wiring.join("out", column, 2 * unit.tile)
        side = ObjectFifo(f"side_{column}", Tile.shim(column), tiles, side_bytes)
        wiring.fifos.append(side)
        for i, tile in enumerate(tiles):
            command = wiring.buffer("command", tile, _COMMAND_BYTES)
            scales = wiring.buffer("scales", tile, 2 * parts * unit.chunk)
            columns = wiring.buffer("columns", tile, 6 * PANEL if unit.columns else 64)
            step = apply(work, acc.cores[i], command, i, scales, columns, out.cores[i])
            body = []
            if unit.columns:
                body.append(Loop(Rtp(command, 0), apply(keep_columns, side, command, columns)))
            for word in (1, 3, 5):  # the rest of a chunk, whole chunks, and the start of one
                chunk = *apply(keep_scales, side, scales), Loop(Rtp(command, word + 1), step)
                body.append(Loop(Rtp(command, word), chunk))
            wiring.workers.append(commanded(tile, side, command, tuple(body)))
        wired.append(_RunsFifos(side, acc.shim, out.shim))
    return wiring.image("dequant_i32_runs"), wired


@lru_cache(maxsize=1024)
def _design(task: RunsTask, grid: Grid) -> Design:
    image, wired = _wired(task.unit, grid)
    script, turn = Script(), 0
    size = grid.channels * task.unit.tile  # values in an object at the shim
    beyond = task.rows * task.pitch
    for panel in task.panels:
        total = task.rows * panel.width
        objects = ceil_div(total, size)
        parts = min(objects, grid.columns)
        for first, last in pairwise(objects * i // parts for i in range(parts + 1)):
            if turn % grid.columns == 0:
                script.wait()
            column = wired[turn % grid.columns]
            turn += 1
            spans = [(first * size, (last - first) * size, 1)]
            if panel.width < task.pitch:
                spans = list(_rows(panel, task.pitch, first * size, min(last * size, total)))
                if (padding := last * size - total) > 0:  # it goes past the end of the arrays
                    spans.append((beyond, padding, 1))
                    beyond += padding
            _send_scales(script, column.side, task, panel, grid.channels, range(first, last))
            for fifo, argument, itemsize in ((column.out, _OUT, 2), (column.acc, _ACC, 4)):
                for start, length, rows in spans:
                    dims = [(rows, itemsize * task.pitch)]
                    script.send(fifo, argument, itemsize * start, itemsize * length, dims)
    return Design(image, script.sequence(4))


def _rows(panel: Panel, pitch: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the offset, length and rows of each rectangle of this part of the panel's stream."""
    for first, length, rows in by_periods(start, stop, panel.width):
        if rows:
            yield first // panel.width * pitch + panel.start + first % panel.width, length, rows


def _send_scales(
    script: Script, side: ObjectFifo, task: RunsTask, panel: Panel, cores: int, objects: range
) -> None:
    unit, vectors = task.unit, task.unit.tile // 32
    run, row = ceil_div(panel.run, 32), ceil_div(panel.width, 32)
    period = run * _CORES // cores  # the objects of a chunk
    chunks = by_periods(objects.start, objects.stop, period)
    column_objects = ceil_div(panel.width * task.column_itemsize, side.nbytes)

    def place(tiles: int) -> tuple[int, int, int]:
        return tiles * vectors // run % unit.chunk, tiles * vectors % run, tiles * vectors % row

    words = [column_objects, *(word for _, length, count in chunks for word in (count, length))]
    words += [run, row, int(task.column_itemsize == 4), 0, *place(cores)]
    script.command(side, words + [word for i in range(cores) for word in place(objects.start * cores + i)])
    if column_objects:
        script.send(side, _COLUMNS, panel.start * task.column_itemsize, column_objects * side.nbytes)
    first = panel.scales * DTYPES[unit.scales].itemsize + objects.start // period * side.nbytes
    script.send(side, _SCALES, first, sum(count for _, _, count in chunks) * side.nbytes)
