"""A dataflow design, one node per MLIR operation. All sizes, offsets and strides are in bytes.

The printer, the checks and the host executor read these same objects.
"""

from dataclasses import dataclass
from pathlib import Path

from iron.dataflow.device import Device, Tile


@dataclass(frozen=True)
class KernelSource:
    """A C++ file and the -D values that specialise it: one object file."""

    path: Path
    defines: tuple[tuple[str, int | str], ...] = ()


@dataclass(frozen=True)
class Kernel:
    """An extern "C" function. It takes a pointer for each fifo or buffer, and an int32 for each int."""

    name: str
    source: KernelSource


@dataclass(frozen=True)
class ObjectFifo:
    """A queue of `nbytes` objects from one tile. Every consumer sees every object."""

    name: str
    producer: Tile
    consumers: tuple[Tile, ...]
    nbytes: int
    depth: int = 2


@dataclass(frozen=True)
class Link:
    """A memory tile splits each object of one fifo over several, in order, or joins several into one."""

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
    """A run-time parameter: int32 number `index` of a buffer that the runtime sequence writes."""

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
    """A fifo among the arguments stands for the object that the core holds."""

    kernel: Kernel
    arguments: tuple[ObjectFifo | Buffer | int, ...]


@dataclass(frozen=True)
class Loop:
    """An `Rtp` count is read each time the loop is reached, and may be zero."""

    count: int | Rtp
    body: tuple["Statement", ...]


Statement = Acquire | Release | Call | Loop


@dataclass(frozen=True)
class Worker:
    """A core that repeats `body` for ever. One pass is a round."""

    tile: Tile
    body: tuple[Statement, ...]
    stack_size: int = 4096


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
class WriteRtp:
    rtp: Rtp
    value: int


@dataclass(frozen=True)
class Transfer:
    """Queue a shim DMA between host buffer number `argument` and `fifo`, on buffer descriptor `bd`.

    It moves `length` bytes from `offset`, and does so `repeat` times over (a stride-0 outer dimension).
    With `token`, a later `Wait` can await it.
    """

    fifo: ObjectFifo
    argument: int
    offset: int
    length: int
    bd: int
    repeat: int = 1
    token: bool = False


@dataclass(frozen=True)
class Wait:
    """Wait for the oldest token of `fifo` that has not been awaited."""

    fifo: ObjectFifo


Step = WriteRtp | Transfer | Wait


@dataclass(frozen=True)
class RuntimeSequence:
    """One dispatch: the sizes of its host buffers, and the steps that become its instruction stream."""

    arguments: tuple[int, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Design:
    """Compared by identity: the patterns memoise designs, and back ends keep what they prepared for each."""

    image: Image
    sequence: RuntimeSequence
