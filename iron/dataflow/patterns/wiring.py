"""The parts from which the patterns build an image: fifos column by column, and cores that take commands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from iron.dataflow.device import Device, Tile
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Image,
    Kernel,
    KernelSource,
    Link,
    ObjectFifo,
    Release,
    Statement,
    Worker,
)
from iron.paths import KERNELS

ALIGNMENT = 64  # of every object, so that its 512-bit loads, and its neighbours', are aligned

_P = ParamSpec("_P")
_T = TypeVar("_T")


def wired_once(wire: Callable[_P, _T]) -> Callable[_P, _T]:
    """Cache a function that makes an image. Unlike `functools.cache`, it gives racing threads one result."""
    made: dict[Any, _T] = {}

    @wraps(wire)
    def cached(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        key = arguments, tuple(keywords.items())
        return made[key] if key in made else made.setdefault(key, wire(*arguments, **keywords))

    return cached


@dataclass(frozen=True)
class Grid:
    """The cores of a design: `channels` in each of `columns` columns."""

    target: str
    columns: int
    channels: int

    @property
    def cores(self) -> int:
        return self.columns * self.channels


class Port(NamedTuple):
    """A stream of one column: its fifo at the shim, and its fifo at each core."""

    shim: ObjectFifo
    cores: tuple[ObjectFifo, ...]


class Wiring:
    """Collects the parts of an image."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.fifos: list[ObjectFifo] = []
        self.links: list[Link] = []
        self.buffers: list[Buffer] = []
        self.workers: list[Worker] = []

    def split(self, name: str, column: int, nbytes: int) -> Port:
        """Wire DRAM to the column's cores, which take objects in turn."""
        return self._port(name, column, nbytes, inward=True)

    def join(self, name: str, column: int, nbytes: int, core_depth: int | None = None) -> Port:
        """Wire the column's cores to DRAM, one object from each in turn."""
        return self._port(name, column, nbytes, inward=False, core_depth=core_depth)

    def broadcast(self, name: str, nbytes: int) -> ObjectFifo:
        """Wire DRAM to every core."""
        cores = [Tile.core(c, i) for c in range(self.grid.columns) for i in range(self.grid.channels)]
        self.fifos.append(ObjectFifo(name, Tile.shim(0), tuple(cores), nbytes))
        return self.fifos[-1]

    def buffer(self, name: str, tile: Tile, nbytes: int) -> Buffer:
        self.buffers.append(Buffer(f"{name}_{tile.column}_{tile.row}", tile, nbytes))
        return self.buffers[-1]

    def image(self, name: str) -> Image:
        device = Device(self.grid.target, self.grid.columns)
        return Image(
            name, device, tuple(self.fifos), tuple(self.links), tuple(self.buffers), tuple(self.workers)
        )

    def _port(self, name: str, column: int, nbytes: int, inward: bool, core_depth: int | None = None) -> Port:
        def fifo(suffix: str, outer: Tile, inner: Tile, size: int) -> ObjectFifo:
            producer, consumer = (outer, inner) if inward else (inner, outer)
            depth = core_depth if inner.kind == "core" else None
            self.fifos.append(
                ObjectFifo(f"{name}_{column}{suffix}", producer, (consumer,), size, core_depth=depth)
            )
            return self.fifos[-1]

        channels, shim, memory = self.grid.channels, Tile.shim(column), Tile.memory(column)
        if channels == 1:
            direct = fifo("", shim, Tile.core(column, 0), nbytes)
            return Port(direct, (direct,))
        whole = fifo("", shim, memory, channels * nbytes)
        parts = tuple(fifo(f"_{i}", memory, Tile.core(column, i), nbytes) for i in range(channels))
        self.links.append(Link((whole,), parts) if inward else Link(parts, (whole,)))
        return Port(whole, parts)


def share_evenly(total: int, columns: int) -> list[int]:
    """Share out items among columns. The first columns take one more, if they do not divide."""
    each, longer = divmod(total, columns)
    return [each + 1] * longer + [each] * (columns - longer)


def apply(kernel: Kernel, *arguments: ObjectFifo | Buffer | int) -> tuple[Statement, ...]:
    """Acquire an object of each fifo among the arguments, call the kernel, and release them."""
    fifos = [argument for argument in arguments if isinstance(argument, ObjectFifo)]
    return (*map(Acquire, fifos), Call(kernel, arguments), *map(Release, fifos))


SOURCE = KERNELS / "generic" / "command.cc"


def commanded(
    tile: Tile, fifo: ObjectFifo, buffer: Buffer, body: tuple[Statement, ...], stack_size: int = 4096
) -> Worker:
    """A round copies the start of an object of `fifo` into `buffer`, whose words the loops of `body` read."""
    name = f"command_{fifo.nbytes}_{buffer.nbytes}"  # in MLIR a function has one signature
    kernel = Kernel(name, KernelSource(SOURCE, (("IRON_BYTES", buffer.nbytes), ("IRON_NAME", name))))
    return Worker(tile, (*apply(kernel, fifo, buffer), *body), stack_size, command=buffer)
