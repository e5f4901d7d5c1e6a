"""Routing travels as data. A core has two outputs, so its scales follow its codes, an object at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, zip_longest

from iron.dataflow import Design, Image, Kernel, Loop, Rtp, Tile
from iron.dataflow.patterns.script import Dims, Script
from iron.dataflow.patterns.stream import ColumnPorts, wire_columns
from iron.dataflow.patterns.wiring import Grid, Wiring, apply, commanded, wired_once
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.kernels import source
from iron.program import Task, Unit

ROUNDS = 32  # tiles whose scales fill an object
# A command begins with 0 to 31 as int16, and then has three loop counts.
_LANES = tuple(lane | ((lane + 1) << 16) for lane in range(0, 32, 2))
_WHOLE_ROUNDS, _HAS_REST, _REST = 16, 17, 18
_ROWS, _SIDE, _OUT, _CODES, _SCALES = range(5)


@dataclass(frozen=True)
class CombineUnit(Unit):
    tile_size: int | None

    @property
    def tile(self) -> int:
        return round_up(self.tile_size or 4096, 32 * 32)

    @property
    def side_bytes(self) -> int:
        return 6 * self.tile // 32

    def image(self, grid: Grid) -> Image:
        return _wired(self, grid)[0]


@dataclass(frozen=True)
class CombineTask(Task):
    unit: CombineUnit
    grids: tuple[Grid, ...]
    tiles: int

    def design(self, unit: CombineUnit, grid: Grid) -> Design:
        return _design(unit, grid, self.tiles)


@wired_once
def _wired(unit: CombineUnit, grid: Grid) -> tuple[Image, ColumnPorts]:
    wiring, code = Wiring(grid), source("combine_backward_mx", tile=unit.tile)
    work, emit = Kernel("combine_backward_mx", code), Kernel("combine_backward_mx_scales", code)
    columns = wire_columns(wiring, (2 * unit.tile, unit.side_bytes), (2 * unit.tile, unit.tile))
    for column, ports in enumerate(columns):
        for i in range(grid.channels):
            tile = Tile.core(column, i)
            rows, side, out, codes = (port.cores[i] for port in ports)
            command, scales = wiring.buffer("command", tile, 128), wiring.buffer("scales", tile, unit.tile)
            step, end = apply(work, rows, side, command, out, codes, scales), apply(emit, scales, codes)
            whole = Loop(Rtp(command, _WHOLE_ROUNDS), (Loop(ROUNDS, step), *end))
            rest = Loop(Rtp(command, _HAS_REST), (Loop(Rtp(command, _REST), step), *end))
            wiring.workers.append(commanded(tile, side, command, (whole, rest)))
    return wiring.image("combine_backward_mx"), columns


@lru_cache(maxsize=1024)
def _design(unit: CombineUnit, grid: Grid, tiles: int) -> Design:
    image, columns = _wired(unit, grid)
    script, queues = Script(), []
    objects = ceil_div(tiles, grid.channels)
    parts = min(objects, grid.columns)
    for column, (first, last) in enumerate(pairwise(objects * i // parts for i in range(parts + 1))):
        rows, side, out, _ = (port.shim for port in columns[column])
        whole, rest = divmod(last - first, ROUNDS)
        script.command(side, (*_LANES, whole, int(rest > 0), rest, 0))
        for fifo, argument in ((out, _OUT), (side, _SIDE), (rows, _ROWS)):
            script.send(fifo, argument, first * fifo.nbytes, (last - first) * fifo.nbytes)
        beyond = grid.channels * (objects * unit.tile // 32 + column * unit.tile)
        queues.append(_quantized(unit.tile, grid.channels, first, last, beyond))
    for turn in zip_longest(*queues):
        script.wait(keep=3)
        for (*_, codes), transfer in zip(columns, turn, strict=False):
            if transfer:
                script.receive(codes.shim, *transfer)
    return Design(image, script.sequence(5))


def _quantized(
    tile: int, cores: int, first: int, last: int, beyond: int
) -> Iterator[tuple[int, int, int, Dims]]:
    """Yield the transfers of a column's codes and scales. What is spare goes `beyond` the scales."""
    blocks = tile // 32
    for start in range(first, last, ROUNDS):
        count, offset = min(last - start, ROUNDS), start * cores * blocks
        yield _CODES, start * cores * tile, count * cores * tile, ()
        if count == ROUNDS:
            yield _SCALES, offset, blocks, [(ROUNDS, cores * blocks), (cores, blocks)]
            continue
        for core in range(cores):
            yield _SCALES, offset + core * blocks, blocks, [(count, cores * blocks)]
            yield _SCALES, beyond + core * tile, (ROUNDS - count) * blocks, ()
