"""Questions about an image that the printer, the checks and the back ends share."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from iron.dataflow.device import Tile
from iron.dataflow.model import Call, Image, KernelSource, Loop, ObjectFifo, Rtp, Statement


def statements(body: tuple[Statement, ...]) -> Iterator[Statement]:
    """Every statement in the order it is written, each loop before its body."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)


def calls(image: Image) -> Iterator[Call]:
    return (s for worker in image.workers for s in statements(worker.body) if isinstance(s, Call))


def rtps(body: tuple[Statement, ...]) -> tuple[Rtp, ...]:
    """The run-time parameters that a body reads, in order of first use."""
    counts = (s.count for s in statements(body) if isinstance(s, Loop))
    return tuple(dict.fromkeys(count for count in counts if isinstance(count, Rtp)))


def ends(fifo: ObjectFifo) -> tuple[Tile, ...]:
    return (fifo.producer, *fifo.consumers)


class Channel(NamedTuple):
    """A DMA channel of a shim."""

    column: int
    from_host: bool
    number: int


def shim_channels(image: Image) -> dict[str, Channel]:
    """By fifo. The printer pins these, so that the encoder need not ask aiecc."""
    used: Counter[tuple[int, bool]] = Counter()
    channels = {}
    for fifo in image.fifos:
        for tile in (tile for tile in ends(fifo) if tile.kind == "shim"):
            way = tile.column, tile == fifo.producer
            channels[fifo.name] = Channel(*way, used[way])
            used[way] += 1
    return channels


class Route(NamedTuple):
    """A core's objects are the part from `offset` of the objects of the fifo `shim`: one of `parts`.

    Or else each of those holds a `batch` of them.
    """

    shim: ObjectFifo
    offset: int = 0
    part: int = 0
    parts: int = 1
    batch: int = 1


def routes(image: Image) -> dict[str, Route]:
    """For each fifo."""
    found = {fifo.name: Route(fifo) for fifo in image.fifos}
    for link in image.links:
        inward = link.inputs[0].producer.kind == "shim"
        (whole,), parts = (link.inputs, link.outputs) if inward else (link.outputs, link.inputs)
        batch = whole.nbytes // sum(part.nbytes for part in parts)
        for i, part in enumerate(parts):
            found[part.name] = Route(whole, sum(other.nbytes for other in parts[:i]), i, len(parts), batch)
    return found


def kernel_sources(image: Image) -> tuple[KernelSource, ...]:
    """The object files that an image links, in order of first use."""
    return tuple(dict.fromkeys(call.kernel.source for call in calls(image)))


def object_name(source: KernelSource) -> str:
    """The name of a source's object file. It is the same wherever the package is installed."""
    defines = "\0".join(f"{name}={value}" for name, value in sorted(source.defines, key=lambda d: d[0]))
    stem = re.sub(r"\W", "_", source.path.stem, flags=re.ASCII)
    return f"{stem}_{hashlib.sha256(defines.encode()).hexdigest()[:12]}.o"
