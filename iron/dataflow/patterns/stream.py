"""The elementwise pattern: every core takes a tile of each input and gives a tile of each output."""

from dataclasses import dataclass
from functools import lru_cache

from iron.dataflow.device import Tile
from iron.dataflow.model import Design, Image, Kernel, Worker
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid, Port, Wiring, apply, share_evenly, wired_once

ColumnPorts = tuple[tuple[Port, ...], ...]


@dataclass(frozen=True)
class Stream:
    """Each core calls `kernel(*inputs, *outputs)` on objects of these sizes, for as long as they come."""

    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def wire_columns(wiring: Wiring, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> ColumnPorts:
    """Wire each column's input ports and then its output ports."""
    return tuple(
        (
            *(wiring.split(f"in{i}", column, nbytes) for i, nbytes in enumerate(inputs)),
            *(wiring.join(f"out{i}", column, nbytes) for i, nbytes in enumerate(outputs)),
        )
        for column in range(wiring.grid.columns)
    )


@wired_once
def _image(stream: Stream, grid: Grid) -> tuple[Image, ColumnPorts]:
    wiring = Wiring(grid)
    columns = wire_columns(wiring, stream.inputs, stream.outputs)
    for column, ports in enumerate(columns):
        for i in range(grid.channels):
            body = apply(stream.kernel, *(port.cores[i] for port in ports))
            wiring.workers.append(Worker(Tile.core(column, i), body))
    return wiring.image(stream.kernel.name), columns


def stream_image(stream: Stream, grid: Grid) -> Image:
    return _image(stream, grid)[0]


@lru_cache(maxsize=1024)
def tiles_design(stream: Stream, grid: Grid, tiles: int) -> Design:
    """Columns take even slices of the tiles, or none. Only the last object of all may have padding."""
    image, columns = _image(stream, grid)
    script, first = Script(), 0
    counts = share_evenly(-(-tiles // grid.channels), grid.columns)
    for ports, count in zip(columns, counts, strict=True):
        if count:
            for argument, (fifo, _) in reversed(list(enumerate(ports))):  # the outputs first
                script.send(fifo, argument, first * fifo.nbytes, count * fifo.nbytes)
        first += count
    return Design(image, script.sequence(len(columns[0])))


def stream_design(stream: Stream, grid: Grid, rounds: int) -> Design:
    """Every core handles `rounds` tiles."""
    return tiles_design(stream, grid, rounds * grid.cores)
