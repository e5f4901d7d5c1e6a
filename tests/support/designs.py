"""Small designs to break in one place each."""

from dataclasses import replace

from support.patterns import SOURCE

from iron.dataflow import (
    Buffer,
    Design,
    Device,
    Image,
    Kernel,
    Link,
    ObjectFifo,
    Rtp,
    RuntimeSequence,
    Tile,
    Transfer,
    Wait,
    Worker,
)
from iron.dataflow.patterns.wiring import apply, commanded

SHIM, MEMORY, CORE = Tile.shim(0), Tile.memory(0), Tile.core(0, 0)
COPY = Kernel("copy", SOURCE)
X, Y = ObjectFifo("x", SHIM, (CORE,), 64), ObjectFifo("y", CORE, (SHIM,), 64)
RTP = Rtp(Buffer("rtp", CORE, 64), 0)


def fill(objects=1, bd=1, fifo=X, **changes):
    return replace(Transfer(fifo, 0, 0, objects * fifo.nbytes, bd), **changes)


def drain(objects=1, bd=0, fifo=Y, **changes):
    return replace(Transfer(fifo, 1, 0, objects * fifo.nbytes, bd, token=True), **changes)


def one_core(
    steps=None, body=None, fifos=(X, Y), buffers=(), arguments=(1 << 20, 1 << 20), stack=1024, **image
):
    """By default, one object passes through a core."""
    if steps is None:
        steps = round_trip(fifos)
    worker = Worker(CORE, apply(COPY, *fifos) if body is None else tuple(body), stack)
    whole = Image("test", Device("npu2", 1), tuple(fifos), (), tuple(buffers), (worker,))
    return Design(replace(whole, **image), RuntimeSequence(arguments, tuple(steps)))


def with_command(body, steps=None):
    """The core first takes a command from X, whose first word is RTP."""
    return one_core(steps, buffers=[RTP.buffer], workers=(commanded(CORE, X, RTP.buffer, tuple(body), 1024),))


def round_trip(fifos):
    inputs = [fifo for fifo in fifos if fifo.producer.kind == "shim"]
    outputs = [fifo for fifo in fifos if fifo.consumers and fifo.consumers[0].kind == "shim"]
    return (
        *(drain(1, bd, fifo) for bd, fifo in enumerate(outputs)),
        *(fill(1, bd, fifo) for bd, fifo in enumerate(inputs, 8)),
        *map(Wait, outputs),
    )


def linked(cores=2, inputs=(64,), outputs=(64,), depth=2, columns=1):
    """Every stream is split or joined on the first memory tile."""
    tiles = [Tile.core(i // 4, i % 4) for i in range(cores)]
    fifos, links, ports = [], [], []
    for number, nbytes in enumerate((*inputs, *outputs)):
        inward = number < len(inputs)

        def fifo(name, outer, inner, size, inward=inward):
            return ObjectFifo(name, outer if inward else inner, (inner if inward else outer,), size, depth)

        whole = fifo(f"f{number}", SHIM, MEMORY, cores * nbytes)
        parts = tuple(fifo(f"f{number}_{i}", MEMORY, tile, nbytes) for i, tile in enumerate(tiles))
        fifos += [whole, *parts]
        links.append(Link((whole,), parts) if inward else Link(parts, (whole,)))
        ports.append(parts)
    workers = tuple(Worker(tile, apply(COPY, *own), 1024) for tile, *own in zip(tiles, *ports, strict=True))
    image = Image("test", Device("npu2", columns), tuple(fifos), tuple(links), (), workers)
    return Design(image, RuntimeSequence((1 << 20, 1 << 20), round_trip(fifos)))


def crowded(nbytes):
    """Ten cores keep 20 objects in the first memory tile: five take a split, and five give to a join."""
    design = linked(5, (nbytes,), (nbytes,), columns=3)
    split, join = design.image.links
    tiles = [Tile.core(i // 4, i % 4) for i in range(5, 10)]
    start = ObjectFifo("start", Tile.shim(1), tuple(tiles), 64)
    parts = tuple(replace(part, producer=tile) for part, tile in zip(join.inputs, tiles, strict=True))
    workers = (
        *(Worker(part.consumers[0], apply(Kernel("take", SOURCE), part), 1024) for part in split.outputs),
        *(Worker(part.producer, apply(COPY, start, part), 1024) for part in parts),
    )
    (into,), (out,) = split.inputs, join.outputs
    fifos = (into, *split.outputs, out, *parts, start)
    design = with_image(design, fifos=fifos, links=(split, Link(parts, (out,))), workers=workers)
    steps = (drain(fifo=out), fill(fifo=start), fill(fifo=into, token=True), Wait(into), Wait(out))
    return with_steps(design, steps)


def with_image(design, **changes):
    return Design(replace(design.image, **changes), design.sequence)


def with_steps(design, steps):
    return Design(design.image, replace(design.sequence, steps=tuple(steps)))
