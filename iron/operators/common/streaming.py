"""Running the elementwise pattern on arrays of any length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import numpy as np

from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.run import Run
from iron.tensors import as_bytes

# Tiles a core in one dispatch. Each length is an instruction stream to build, so there are few.
BUCKETS = (1, 4, 16, 64, 256)
_CHEAP = 16  # padding this many rounds costs less than another dispatch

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


def cut(rounds: int, buckets: Sequence[int] = BUCKETS) -> Iterator[tuple[int, int]]:
    """The first round and the bucket of each dispatch. There is always one."""
    first = 0
    while True:
        left = rounds - first
        bucket = next((b for b in buckets if b >= left), buckets[-1])
        if bucket > _CHEAP and 2 * left < bucket:
            bucket = buckets[buckets.index(bucket) - 1]
        yield first, bucket
        first += bucket
        if first >= rounds:
            return


def launch(run: Run, grid: Grid, design: Tiled, elements: int, *arrays: np.ndarray) -> None:
    """Stream the inputs and then the outputs, all contiguous, through the kernel."""
    stream, cores = design.stream, grid.cores
    rounds = ceil_div(elements, design.tile * cores)
    if run.every_design:
        for bucket in BUCKETS:
            run.launch(stream_design(stream, grid, bucket), arrays)
        return
    for first, bucket in cut(rounds):
        parts: Sequence[np.ndarray] = arrays
        if first or bucket < rounds:
            parts = [
                as_bytes(array)[first * cores * size : (first + bucket) * cores * size]
                for array, size in zip(arrays, stream.inputs + stream.outputs, strict=True)
            ]
        run.launch(stream_design(stream, grid, bucket), parts)
