"""Running the elementwise pattern on arrays of any length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from iron.dataflow import Design, Image
from iron.dataflow.patterns.stream import Stream, stream_image, tiles_design
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import U8
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.base import Operator
from iron.program import Array, Plan, Task, Unit
from iron.program.plan import Operand

_STEP_BYTES = 1 << 30  # One step moves so much of an array, as an instruction holds an offset in one word.
_DEFAULT_TILE = 4096
_OBJECT_BYTES = 26 * 1024  # This is for all of a core's objects. It holds two of each, and a stack.


@dataclass(frozen=True)
class Tiled:
    stream: Stream
    tile: int

    def tiles(self, elements: int) -> int:
        return ceil_div(elements, self.tile)


def tiled(granule: Callable[..., int]) -> Callable[[Callable[..., Stream]], Callable[..., Tiled]]:
    """Turn `build(tile, *options)` into `build(tile_size or None, *options)`, which settles the tile.

    `granule(*options)` is the smallest tile whose objects are all whole multiples of 64 bytes.
    """

    def decorate(build: Callable[..., Stream]) -> Callable[..., Tiled]:
        @cache
        @wraps(build)
        def settle(tile_size: int | None, *options: Any) -> Tiled:
            step = granule(*options)
            tile = round_up(tile_size or _DEFAULT_TILE, step)
            stream = build(tile, *options)
            while tile_size is None and tile > step and sum(stream.inputs + stream.outputs) > _OBJECT_BYTES:
                tile //= 2
                stream = build(tile, *options)
            return Tiled(stream, tile)

        return settle

    return decorate


@dataclass(frozen=True)
class StreamUnit(Unit):
    stream: Stream

    def image(self, grid: Grid) -> Image:
        return stream_image(self.stream, grid)


@dataclass(frozen=True)
class StreamTask(Task):
    unit: StreamUnit
    grids: tuple[Grid, ...]
    tiles: int

    def design(self, unit: StreamUnit, grid: Grid) -> Design:
        return tiles_design(unit.stream, grid, self.tiles)


def stream(plan: Plan, op: Operator, design: Tiled, elements: int, *arrays: Operand) -> None:
    """Declare that the inputs and then the outputs go through the kernel, tile by tile."""
    inputs = len(design.stream.inputs)
    whole = [*map(plan.dense, arrays[:inputs]), *map(plan.constant, arrays[inputs:])]
    sizes = design.stream.inputs + design.stream.outputs
    total = design.tiles(elements)
    most = _STEP_BYTES // max(sizes) // 12 * 12  # These are whole objects for 1, 2, 3 or 4 cores a column.
    for first in range(0, total, most):
        parts = whole
        if total > most:
            parts = [_bytes_of(a, first * size, most * size) for a, size in zip(whole, sizes, strict=True)]
        task = StreamTask(StreamUnit(design.stream), op.grids, min(most, total - first))
        plan.step(task, parts[:inputs], parts[inputs:])


def _bytes_of(array: Array, start: int, most: int) -> Array:
    return array.reshape(-1).view(U8)[start : min(start + most, array.nbytes)]


def records(plan: Plan, count: int, nbytes: int, *fields: tuple[Operand, int]) -> Array:
    """Make `count` records of `nbytes`. Each takes so many bytes of each field, for as long as that lasts."""
    table = plan.scratch((count, nbytes), U8)
    start = 0
    for field, size in fields:
        data = plan.dense(field).reshape(-1).view(U8)
        whole, rest = divmod(data.size, size)
        plan.copy(table[:whole, start : start + size], data[: whole * size].reshape(whole, size))
        if rest:
            plan.copy(table[whole, start : start + rest], data[whole * size :])
        start += size
    return table
