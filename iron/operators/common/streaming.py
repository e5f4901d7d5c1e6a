"""Running the elementwise pattern on arrays of any length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from iron.dataflow import Design, Image
from iron.dataflow.patterns.stream import Stream, stream_image, tiles_design
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import U8
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.run import Run
from iron.program import Array, Plan, Task, Unit
from iron.program.plan import Operand
from iron.tensors import as_bytes

if TYPE_CHECKING:
    from iron.operators.common.base import Operator

_STEP_BYTES = 1 << 30  # of one array in one step, as an instruction holds an offset in one word
_DEFAULT_TILE = 4096
_OBJECT_BYTES = 26 * 1024  # all of a core's objects; it holds two of each, and a stack


@dataclass(frozen=True)
class Tiled:
    stream: Stream
    tile: int

    def tiles(self, elements: int) -> int:
        return ceil_div(elements, self.tile)


def tiled(granule: Callable[..., int]) -> Callable[[Callable[..., Stream]], Callable[..., Tiled]]:
    """Turns `build(tile, *options)` into `build(tile_size or None, *options)`, which settles the tile.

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


def stream(plan: Plan, op: "Operator", design: Tiled, elements: int, *arrays: Operand) -> None:
    """Declare that the inputs and then the outputs go through the kernel, tile by tile."""
    inputs, unit = len(design.stream.inputs), StreamUnit(design.stream)
    whole = [*map(plan.dense, arrays[:inputs]), *map(plan.constant, arrays[inputs:])]
    for tiles, spans in _pieces(design, elements):
        parts = [
            a.reshape(-1).view(U8)[span.start : min(span.stop, a.nbytes)]
            for a, span in zip(whole, spans, strict=False)
        ]
        plan.step(StreamTask(unit, op.grids, tiles), (parts or whole)[:inputs], (parts or whole)[inputs:])


def records(plan: Plan, count: int, nbytes: int, *fields: tuple[Operand, int]) -> Array:
    """`count` records of `nbytes`. Each takes so many bytes of each field, for as long as that lasts."""
    table, start = plan.scratch((count, nbytes), U8), 0
    for field, size in fields:
        data = plan.dense(field).reshape(-1).view(U8)
        whole, rest = divmod(data.size, size)
        plan.copy(table[:whole, start : start + size], data[: whole * size].reshape(whole, size))
        if rest:
            plan.copy(table[whole, start : start + rest], data[whole * size :])
        start += size
    return table


def launch(run: Run, grid: Grid, design: Tiled, elements: int, *arrays: np.ndarray) -> None:
    """As `stream`, for an operator that has `_run`. The arrays are contiguous."""
    for tiles, spans in _pieces(design, elements):
        parts = [as_bytes(array)[span] for array, span in zip(arrays, spans, strict=False)]
        run.launch(tiles_design(design.stream, grid, tiles), parts or arrays)


def _pieces(design: Tiled, elements: int) -> Iterator[tuple[int, list[slice]]]:
    """The tiles of each step, and unless it is the only one, its bytes of each array."""
    sizes, total = design.stream.inputs + design.stream.outputs, design.tiles(elements)
    most = _STEP_BYTES // max(sizes) // 12 * 12  # whole objects, whether a column has 1, 2, 3 or 4 cores
    for first in range(0, total, most):
        spans = [slice(first * size, (first + most) * size) for size in sizes]
        yield min(most, total - first), spans if total > most else []
