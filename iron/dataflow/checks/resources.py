"""Does each tile have the memory, DMA channels, buffer descriptors and locks that the image needs?"""

from collections import defaultdict
from typing import NamedTuple

from iron.dataflow.checks.hardware import GLOBALS_BYTES, LIMITS
from iron.dataflow.device import Tile
from iron.dataflow.model import Image, ObjectFifo
from iron.dataflow.query import ends
from iron.errors import DesignError

_FEWER_FIFOS = {
    "core": "pack two streams into one fifo",
    "memory": "lower num_channels and raise num_aie_columns, or pack two streams into one fifo",
    "shim": "raise num_aie_columns, or pack two streams into one fifo",
}
_SHALLOWER = "lower num_channels or the fifos' depth"


class _End(NamedTuple):
    """A fifo's end on one tile: one DMA channel."""

    fifo: ObjectFifo
    depth: int
    outward: bool
    pieces: int  # a linked object moves in one piece for each core
    shared: bool  # does it live in the buffers of another fifo of its link?

    @property
    def descriptors(self) -> int:
        return self.depth * self.pieces


def check_resources(image: Image) -> None:
    fixed: dict[Tile, dict[str, int]] = defaultdict(dict)
    for buffer in image.buffers:
        fixed[buffer.tile][f"buffer {buffer.name}"] = buffer.nbytes
    for worker in image.workers:
        fixed[worker.tile] |= {"stack": worker.stack_size, "globals": GLOBALS_BYTES}
    # Cores first: their limits have the plainest remedy.
    for tile, tile_ends in sorted(_ends(image).items(), key=lambda item: (item[0].kind, item[0])):
        _check_channels(tile, tile_ends)
        if tile.kind != "shim":  # its descriptors belong to the runtime sequence
            _check_memory(tile, tile_ends, fixed[tile])
            _check_descriptors(tile, tile_ends)


def _ends(image: Image) -> dict[Tile, list[_End]]:
    pieces: dict[str, int] = {}
    for link in image.links:
        (whole,), parts = sorted((link.inputs, link.outputs), key=len)
        pieces[whole.name] = len(parts)
    found = defaultdict(list)
    for fifo in image.fifos:
        for tile in ends(fifo):
            linked = tile.kind == "memory"
            count = pieces.get(fifo.name, 1) if linked else 1
            shared = linked and fifo.name not in pieces
            found[tile].append(_End(fifo, fifo.depth_at(tile), tile == fifo.producer, count, shared))
    return found


def _require(tile: Tile, used: int, what: str, limit: int, remedy: str) -> None:
    if used > limit:
        raise DesignError(f"{tile} needs {used:,} {what}, but the limit is {limit:,}; {remedy}")


def _check_channels(tile: Tile, tile_ends: list[_End]) -> None:
    limits, remedy = LIMITS[tile.kind], _FEWER_FIFOS[tile.kind]
    for outward, direction in enumerate(("input", "output")):
        names = [end.fifo.name for end in tile_ends if end.outward == outward]
        _require(tile, len(names), f"DMA {direction} channels ({', '.join(names)})", limits.channels, remedy)
    locks = sum(2 * end.pieces for end in tile_ends if not end.shared)
    _require(tile, locks, "locks", limits.locks, remedy)


def _check_memory(tile: Tile, tile_ends: list[_End], fixed: dict[str, int]) -> None:
    parts = {f"fifo {e.fifo.name}": e.depth * e.fifo.nbytes for e in tile_ends if not e.shared} | fixed
    detail = ", ".join(f"{name} {nbytes:,}" for name, nbytes in parts.items())
    remedy = "lower tile_size" if tile.kind == "core" else "lower tile_size or num_channels"
    _require(tile, sum(parts.values()), f"bytes of memory ({detail})", LIMITS[tile.kind].memory, remedy)


def _check_descriptors(tile: Tile, tile_ends: list[_End]) -> None:
    limits = LIMITS[tile.kind]
    longest = max(end.fifo.nbytes for end in tile_ends if end.pieces == 1)
    _require(tile, longest, "bytes in one buffer descriptor", limits.descriptor_bytes, "lower tile_size")
    _require(
        tile, sum(e.descriptors for e in tile_ends), "buffer descriptors", limits.descriptors, _SHALLOWER
    )
    if tile.kind == "memory":
        # Half of them serve the even channels and half the odd. Channels go to fifos in order.
        directions = [[end for end in tile_ends if end.outward == outward] for outward in (False, True)]
        for first, parity in enumerate(("even", "odd")):
            used = sum(end.descriptors for channels in directions for end in channels[first::2])
            what = f"buffer descriptors for its {parity} channels"
            _require(tile, used, what, limits.descriptors // 2, _SHALLOWER)
