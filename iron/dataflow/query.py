"""Questions about an image that the printer, the checks and the back ends share."""

import hashlib
import re
from collections.abc import Iterator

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


def kernel_sources(image: Image) -> tuple[KernelSource, ...]:
    """The object files that an image links, in order of first use."""
    return tuple(dict.fromkeys(call.kernel.source for call in calls(image)))


def object_name(source: KernelSource) -> str:
    """The name of a source's object file. It is the same wherever the package is installed."""
    defines = "\0".join(f"{name}={value}" for name, value in sorted(source.defines, key=lambda d: d[0]))
    stem = re.sub(r"\W", "_", source.path.stem, flags=re.ASCII)
    return f"{stem}_{hashlib.sha256(defines.encode()).hexdigest()[:12]}.o"
