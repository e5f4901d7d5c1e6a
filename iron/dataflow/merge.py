"""Merges several images into one, each on cores and DMA channels of its own."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from iron.dataflow.device import COLUMNS, CORES_PER_COLUMN, LIMITS, Device, Tile
from iron.dataflow.image_checks import check_image
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Design,
    Image,
    Instruction,
    Kernel,
    KernelSource,
    Link,
    Loop,
    ObjectFifo,
    Release,
    Rtp,
    RuntimeSequence,
    Statement,
    Worker,
)
from iron.dataflow.patterns.script import numbered
from iron.dataflow.query import calls, ends
from iron.errors import DesignError


class Merged:
    """Several images as one. It raises DesignError if they do not fit, and leaves a lone image as it is."""

    def __init__(self, images: Sequence[Image]) -> None:
        self.image = images[0]
        self._moved: dict[Image, _MovedImage] = {}
        if len(images) > 1:
            free, symbols = _FreeTiles(self.image.device.target), dict[str, object]()
            # The largest keeps its shape, and the others fill the gaps.
            for image in sorted(images, key=lambda image: -len(image.workers)):
                self._moved[image] = _MovedImage(image, f"u{len(self._moved)}", free, symbols)
            parts = self._moved.values()
            self.image = Image(
                "+".join(image.name for image in images),
                Device(free.target, 1 + max(tile.column for tile, _ in free.used)),
                tuple(fifo for part in parts for fifo in part.fifos.values()),
                tuple(link for part in parts for link in part.links),
                tuple(buffer for part in parts for buffer in part.buffers.values()),
                tuple(worker for part in parts for worker in part.workers),
            )
        check_image(self.image)

    def move(self, design: Design) -> Design:
        """Turn a design on one of the images into one on the whole, with its descriptors numbered anew."""
        if design.image is self.image:
            return design
        steps = tuple(numbered(map(self._moved[design.image].step, design.sequence.steps)))
        return Design(self.image, RuntimeSequence(design.sequence.arguments, steps))


_ChannelCounts = Counter[tuple[str, str]]  # by kind of tile, and "in" or "out"


class _FreeTiles:
    """Hands out the cores and DMA channels that no image has taken yet."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.used: Counter[tuple[Tile, str]] = Counter()
        self._columns = range(COLUMNS[target])

    def home(self, cores: int, needs: _ChannelCounts, taken: Iterable[int]) -> int:
        """Choose the best column for one column of an image."""
        return max(
            self._columns,
            key=lambda c: (len(self._cores(c)) >= cores, self._has(c, needs), c not in taken, -c),
        )

    def take_core(self, near: int) -> Tile:
        for column in self._nearest(near):
            for tile in self._cores(column):
                self.used[tile, "core"] += 1
                return tile
        raise DesignError(f"the images need more than the cores of {self.target}")

    def take_channels(self, near: int, needs: _ChannelCounts) -> int:
        for column in self._nearest(near):
            if self._has(column, needs):
                self.used.update({(_tile(kind, column), way): n for (kind, way), n in needs.items()})
                return column
        raise DesignError(f"the images need more than the DMA channels of {self.target}")

    def _nearest(self, near: int) -> list[int]:
        return sorted(self._columns, key=lambda column: abs(column - near))

    def _cores(self, column: int) -> list[Tile]:
        tiles = (Tile.core(column, index) for index in range(CORES_PER_COLUMN))
        return [tile for tile in tiles if not self.used[tile, "core"]]

    def _has(self, column: int, needs: _ChannelCounts) -> bool:
        return all(
            self.used[_tile(k, column), way] + n <= LIMITS[k].channels for (k, way), n in needs.items()
        )


def _tile(kind: str, column: int) -> Tile:
    return Tile.shim(column) if kind == "shim" else Tile.memory(column)


class _ShimStream(NamedTuple):
    column: int
    fifos: tuple[ObjectFifo, ...]
    channels: _ChannelCounts


def _streams(image: Image) -> list[_ShimStream]:
    """List each shim fifo with the fifos that move with it."""
    linked = {f.name: (*k.inputs, *k.outputs) for k in image.links for f in (*k.inputs, *k.outputs)}
    streams = []
    for fifo in image.fifos:
        for shim in (tile for tile in ends(fifo) if tile.kind == "shim"):
            fifos = linked.get(fifo.name, (fifo,))
            ways = ((t.kind, "out" if t == f.producer else "in") for f in fifos for t in ends(f))
            channels = Counter((kind, way) for kind, way in ways if kind != "core")
            streams.append(_ShimStream(shim.column, fifos, channels))
    return streams


class _MovedImage:
    """One image, moved to free tiles and with a prefix on its names."""

    def __init__(self, image: Image, prefix: str, free: _FreeTiles, symbols: dict[str, object]) -> None:
        self._cores: dict[Tile, Tile] = {}
        columns = self._place(image, free)

        def move(fifo: ObjectFifo) -> ObjectFifo:
            first, *rest = (self._cores.get(t) or _tile(t.kind, columns[fifo.name]) for t in ends(fifo))
            return replace(fifo, name=f"{prefix}_{fifo.name}", producer=first, consumers=tuple(rest))

        self.fifos = {fifo.name: move(fifo) for fifo in image.fifos}
        self.buffers = {
            b.name: Buffer(f"{prefix}_{b.name}", self._cores[b.tile], b.nbytes) for b in image.buffers
        }
        self.links = [
            Link(*(tuple(self.fifos[fifo.name] for fifo in side) for side in (link.inputs, link.outputs)))
            for link in image.links
        ]
        self._kernels = _renamed(image, prefix, symbols)
        self.workers = [
            Worker(
                self._cores[worker.tile],
                tuple(map(self._statement, worker.body)),
                worker.stack_size,
                worker.command and self.buffers[worker.command.name],
            )
            for worker in image.workers
        ]

    def step(self, step: Instruction) -> Instruction:
        fields: dict[str, Any] = vars(step) | {"fifo": self.fifos[step.fifo.name]}
        return type(step)(**fields)  # `replace` is slow.

    def _place(self, image: Image, free: _FreeTiles) -> dict[str, int]:
        streams, homes, columns = _streams(image), dict[int, int](), dict[str, int]()
        for column in range(image.device.columns):
            cores = sorted(worker.tile for worker in image.workers if worker.tile.column == column)
            own = [stream for stream in streams if stream.column == column]
            channels = sum((stream.channels for stream in own), _ChannelCounts())
            homes[column] = free.home(len(cores), channels, homes.values())
            self._cores |= {tile: free.take_core(homes[column]) for tile in cores}
            for _, fifos, needs in own:
                columns |= dict.fromkeys((f.name for f in fifos), free.take_channels(homes[column], needs))
        return columns

    def _rtp(self, rtp: Rtp) -> Rtp:
        return Rtp(self.buffers[rtp.buffer.name], rtp.index)

    def _statement(self, statement: Statement) -> Statement:
        match statement:
            case Acquire(fifo) | Release(fifo):
                return type(statement)(self.fifos[fifo.name])
            case Call(kernel, arguments):
                return Call(self._kernels[kernel.name], tuple(map(self._argument, arguments)))
            case Loop(count, body):
                times = self._rtp(count) if isinstance(count, Rtp) else count
                return Loop(times, tuple(map(self._statement, body)))

    def _argument(self, argument: ObjectFifo | Buffer | int) -> ObjectFifo | Buffer | int:
        if isinstance(argument, ObjectFifo):
            return self.fifos[argument.name]
        return self.buffers[argument.name] if isinstance(argument, Buffer) else argument


def _renamed(image: Image, prefix: str, symbols: dict[str, object]) -> dict[str, Kernel]:
    """Rename each kernel whose name another image has for another function, by a -D for its source."""
    uses = {call.kernel: [getattr(a, "nbytes", None) for a in call.arguments] for call in calls(image)}
    taken = {k.source for k, sizes in uses.items() if symbols.setdefault(k.name, (k, sizes)) != (k, sizes)}
    kernels = {}
    for kernel in uses:
        kernels[kernel.name] = kernel
        if kernel.source in taken:
            names = tuple((k.name, f"{prefix}_{k.name}") for k in uses if k.source == kernel.source)
            source = replace(kernel.source, defines=kernel.source.defines + names)
            kernels[kernel.name] = Kernel(f"{prefix}_{kernel.name}", source)
    return kernels


def before_merging(source: KernelSource) -> KernelSource:
    """Return the source as its own unit has it, without the defines that rename its kernels."""
    own = tuple(
        (name, value) for name, value in source.defines if not re.fullmatch(rf"u\d+_{name}", str(value))
    )
    return replace(source, defines=own)
