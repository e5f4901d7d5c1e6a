"""A dataflow design, one node per MLIR operation. All sizes, offsets and strides are in bytes.

The printer, the checks and the host executor read these same objects.
"""

from dataclasses import dataclass, field
from pathlib import Path

from iron.dataflow.device import Device, Tile
from iron.dataflow.expression import Int


@dataclass(frozen=True)
class KernelSource:
    """A C++ file and the -D values that specialise it, which together make one object file."""

    path: Path
    defines: tuple[tuple[str, int | str], ...] = ()


@dataclass(frozen=True)
class Kernel:
    """An extern "C" function. It takes a pointer for each fifo or buffer, and an int32 for each int."""

    name: str
    source: KernelSource


@dataclass(frozen=True)
class ObjectFifo:
    """A queue of `nbytes` objects from one tile. Every consumer sees every object.

    `core_depth` lets the cores hold fewer objects than the memory tile does. `bursts` tells `cpu` that
    the core only copies each object, and computes between the copies.
    """

    name: str
    producer: Tile
    consumers: tuple[Tile, ...]
    nbytes: int
    depth: int = 2
    core_depth: int | None = None
    bursts: bool = False

    def depth_at(self, tile: Tile) -> int:
        return self.core_depth if self.core_depth is not None and tile.kind == "core" else self.depth


@dataclass(frozen=True)
class Link:
    """A memory tile splits each object of one fifo over several, in order, or joins several into one.

    With one fifo on each side, an input object may be a batch of output objects, since a tile has more memory
    than descriptors. None of a batch goes on before all of it has come.
    """

    inputs: tuple[ObjectFifo, ...]
    outputs: tuple[ObjectFifo, ...]


@dataclass(frozen=True)
class Buffer:
    """Memory of one core. It starts as junk and persists between kernel calls."""

    name: str
    tile: Tile
    nbytes: int


@dataclass(frozen=True)
class Rtp:
    """A run-time parameter: int32 number `index` of the buffer that holds a core's command."""

    buffer: Buffer
    index: int


@dataclass(frozen=True)
class Acquire:
    """Wait for one object: a full one at the consumer's end, an empty one at the producer's."""

    fifo: ObjectFifo


@dataclass(frozen=True)
class Release:
    fifo: ObjectFifo


@dataclass(frozen=True)
class Call:
    """Call a kernel. A fifo among the arguments stands for the object that the core holds."""

    kernel: Kernel
    arguments: tuple[ObjectFifo | Buffer | int, ...]


@dataclass(frozen=True)
class Loop:
    """Repeat the body. An `Rtp` count is read each time the loop is reached, and may be zero."""

    count: int | Rtp
    body: tuple["Statement", ...]


Statement = Acquire | Release | Call | Loop


@dataclass(frozen=True)
class Worker:
    """A core that repeats `body` for ever. One pass is a round.

    With `command`, a round begins by copying the start of an input object into that buffer.
    """

    tile: Tile
    body: tuple[Statement, ...]
    stack_size: int = 4096
    command: Buffer | None = None


@dataclass(frozen=True, eq=False)
class Image:
    """All that goes into an xclbin. It knows no shape."""

    name: str
    device: Device
    fifos: tuple[ObjectFifo, ...]
    links: tuple[Link, ...]
    buffers: tuple[Buffer, ...]
    workers: tuple[Worker, ...]


@dataclass(frozen=True)
class Transfer:
    """Queue a shim DMA between host buffer number `argument` and `fifo`, on buffer descriptor `bd`.

    It moves runs of `length` bytes from `offset`, through up to two `dims` of (count, stride), innermost
    first, and does all that `repeat` times, `stride` apart. The fifo sees one stream of bytes, which need not
    break where its objects do. With `token`, a later `Wait` can await it.

    `command` says what the host has put there, if it is one: words for all cores, or for each part.
    """

    fifo: ObjectFifo
    argument: int
    offset: Int
    length: Int
    bd: int
    repeat: Int = 1
    token: bool = False
    dims: tuple[tuple[Int, int], ...] = ()
    stride: int = 0
    command: tuple[tuple[Int, ...], ...] = ()

    def placed(self, argument: int, offset: Int, bd: int) -> "Transfer":
        """Return the same transfer from another place. Linking makes thousands, so this avoids `replace`."""
        shape = self.repeat, self.token, self.dims, self.stride
        return Transfer(self.fifo, argument, offset, self.length, bd, *shape, self.command)

    @property
    def is_output(self) -> bool:
        return self.fifo.producer.kind != "shim"

    @property
    def nbytes(self) -> Int:
        nbytes = self.length * self.repeat
        for count, _ in self.dims:
            nbytes = nbytes * count
        return nbytes

    @property
    def end(self) -> Int:
        """This is the offset after the last byte that it touches."""
        end = self.offset + self.length
        for count, stride in (*self.dims, (self.repeat, self.stride)):
            end = end + (count - 1) * stride
        return end


@dataclass(frozen=True)
class Wait:
    """Wait for the oldest token of `fifo` that has not been awaited.

    With `ends_wave`, the cores keep nothing from before it, so a new dispatch may take over after it.
    """

    fifo: ObjectFifo
    ends_wave: bool = field(default=False, compare=False)


Instruction = Transfer | Wait


@dataclass(frozen=True)
class RuntimeSequence:
    """The sizes of the host buffers, and the instructions that move data to and from them."""

    arguments: tuple[Int, ...]
    steps: tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Design:
    """An image, and one runtime sequence for it.

    Designs compare by identity: the patterns memoise them, and back ends keep what they prepared for each.
    """

    image: Image
    sequence: RuntimeSequence
