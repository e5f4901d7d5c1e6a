"""The elementwise pattern: every core takes a tile of each input and gives a tile of each output."""

from dataclasses import dataclass
from functools import cache, lru_cache

from iron.dataflow.device import Tile
from iron.dataflow.model import (
    Design,
    Image,
    Kernel,
    RuntimeSequence,
    Step,
    Transfer,
    Wait,
    Worker,
)
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid, Port, Wiring, apply

Columns = tuple[tuple[Port, ...], ...]


@dataclass(frozen=True)
class Stream:
    """`kernel(*inputs, *outputs)` on objects of these sizes. Cores loop for ever, so any length will do."""

    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def wire_columns(wiring: Wiring, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Columns:
    """For each column, its input ports and then its output ports."""
    return tuple(
        (
            *(wiring.split(f"in{i}", column, nbytes) for i, nbytes in enumerate(inputs)),
            *(wiring.join(f"out{i}", column, nbytes) for i, nbytes in enumerate(outputs)),
        )
        for column in range(wiring.grid.columns)
    )


def stream_columns(columns: Columns, objects: tuple[int, ...], arguments: tuple[int, ...]) -> RuntimeSequence:
    """Port i of each column moves `objects[i]` objects: its own slice of host buffer `arguments[i]`."""
    drains: list[Step] = []
    fills: list[Step] = []
    waits: list[Step] = []
    sizes: dict[int, int] = {}
    for column, ports in enumerate(columns):
        for bd, (port, count, argument) in enumerate(zip(ports, objects, arguments, strict=True)):
            length = count * port.shim.nbytes
            sizes[argument] = length * len(columns)
            is_output = port.shim.producer.kind != "shim"
            transfer = Transfer(port.shim, argument, column * length, length, bd, token=is_output)
            (drains if is_output else fills).append(transfer)
            if is_output:
                waits.append(Wait(port.shim))
    return RuntimeSequence(tuple(sizes[i] for i in sorted(sizes)), (*drains, *fills, *waits))


@cache
def _image(stream: Stream, grid: Grid) -> tuple[Image, Columns]:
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
    each, rest = divmod(-(-tiles // grid.channels), grid.columns)
    for column, ports in enumerate(columns):
        if count := each + (column < rest):
            for argument, (fifo, _) in reversed(list(enumerate(ports))):  # the outputs first
                script.send(fifo, argument, first * fifo.nbytes, count * fifo.nbytes)
        first += count
    return Design(image, script.sequence(len(columns[0])))


def stream_design(stream: Stream, grid: Grid, rounds: int) -> Design:
    """Every core handles `rounds` tiles."""
    return tiles_design(stream, grid, rounds * grid.cores)
