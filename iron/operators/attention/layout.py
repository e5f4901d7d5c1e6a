"""How the attention unit's work fits a core. aie_kernels/include/iron/attention.h has the other half."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from iron.dataflow.device import GLOBALS_BYTES, LIMITS, MAX_COUNT
from iron.dataflow.expression import Int
from iron.errors import DesignError
from iron.formats.packing import ceil_div, round_up

STACK = 3 << 10
JOB_BYTES = 128
_ROOM = LIMITS["core"].memory - STACK - GLOBALS_BYTES - JOB_BYTES
_ITEMSIZES = {"e4m3": 1, "bf16": 2, "f16": 2, "f32": 4}


class Job(NamedTuple):
    """A command. The first eight words are loop counts."""

    query_objects: int = 0
    spans: Int = 0
    tail: Int = 0  # objects after the last whole span
    junk: Int = 0
    parts: Int = 0
    part_objects: int = 0
    reports: int = 0
    pieces: int = 1
    keys: Int = 0
    distance: Int = 0
    window: int = 0
    oldest: int = 0
    queries: Int = 0
    queries_a_token: int = 0


@dataclass(frozen=True)
class Heads:
    """The size of a head, and the formats of the queries and of the cache."""

    size: int
    query: str
    cache: str

    @property
    def depth(self) -> int:
        return round_up(self.size, 32)

    @property
    def query_bytes(self) -> int:
        return self.depth * _ITEMSIZES[self.query]

    @property
    def query_pitch(self) -> int:
        return self.size * _ITEMSIZES[self.query]

    @property
    def cache_itemsize(self) -> int:
        return _ITEMSIZES[self.cache]


@dataclass(frozen=True)
class Layout:
    """The sizes that the kernels are built for, under their names there."""

    of: Heads
    block: int
    slab: int
    share: int
    heads: int
    group: int
    piece: int
    sharers: int
    span: int = 1
    fifos: int = 2  # one for keys and one for values, or one for both
    buffers: int = 1  # of each

    @property
    def position_bytes(self) -> int:
        return self.slab * self.of.depth * self.of.cache_itemsize

    @property
    def object_bytes(self) -> int:
        return self.block * self.position_bytes

    @property
    def result_bytes(self) -> int:
        return 2 * self.piece * self.of.depth

    @property
    def part_bytes(self) -> int:
        """Of a partial result in DRAM: the sharers' results, and then their reports."""
        return round_up(2 * self.sharers * self.result_bytes, self.object_bytes)

    @property
    def work_bytes(self) -> int:
        of, rows = self.of, self.heads * round_up(self.group, 4)
        wide = self.group % 32 == 0
        vectors = rows // (32 if wide else 4)
        queries = (2 if of.query == "bf16" else 4) * rows * of.depth + (0 if wide else 64 * vectors)
        is_staged = of.cache != "bf16" or of.size != of.depth
        staged = 2 * self.share * self.heads * of.depth if is_staged else 64
        return JOB_BYTES + queries + 4 * rows * (of.depth + self.span * self.share) + 320 * vectors + staged

    @property
    def fits(self) -> bool:
        fifos = self.fifos * self.buffers * self.object_bytes + 2 * self.result_bytes
        return self.work_bytes + fifos <= _ROOM

    @property
    def defines(self) -> dict[str, int | str]:
        sizes = ("block", "slab", "share", "heads", "group", "piece", "sharers", "span", "work_bytes")
        return {name: getattr(self, name) for name in sizes} | vars(self.of)


def most_group(size: int) -> int:
    """The queries of a token that may share a key. If there are more, they are taken as a block."""
    return 16 if size <= 128 else 8


def block_layout(of: Heads, cores: int, tile: int | None) -> Layout:
    """As many queries as fit, so that each key is fetched for many. Keys arrive while values are in use."""
    sizes = ((64, 64), (64, 32), (32, 64), (32, 48), (32, 32), (32, 16), (32, 8), (16, 16), (8, 16))
    blocks = ((rows, round_up(ceil_div(tile, of.depth), 8) if tile else block) for rows, block in sizes)
    return _first((Layout(of, n, 1, n, 1, rows, max(rows // 16, 2), cores) for rows, n in blocks), tile)


def token_layout(
    of: Heads, kv_heads: int, group: int, columns: int, channels: int, fifos: int, tile: int | None
) -> Layout:
    """For a team of `columns` columns. Whole rows of the cache are best, since DRAM is then read in order."""
    layout = _first(_token_layouts(of, kv_heads, group, columns, channels, fifos, tile), tile)
    if fifos == 2:
        return layout
    spans = (replace(layout, span=span) for span in range(MAX_COUNT // layout.block, 0, -1))
    return next(each for each in spans if each.fits)


def _first(layouts: Iterator[Layout], tile: int | None) -> Layout:
    for layout in layouts:
        if layout.fits:
            return layout
    raise DesignError(
        f"a tile_size of {tile} does not fit a core beside the queries; lower it, or leave it out"
    )


def _token_layouts(
    of: Heads, kv_heads: int, group: int, columns: int, channels: int, fifos: int, tile: int | None
) -> Iterator[Layout]:
    # With few shim channels each must stream without a pause, which takes two objects in the core.
    slabs = [n for n in range(kv_heads, 0, -1) if kv_heads % n == 0]
    for buffers, slab in product((1,) if fifos > columns else (2, 1), slabs):
        # The cores of a column share out the heads. Two columns share them too, or else the positions.
        ways = columns if ceil_div(slab, channels) < columns * ceil_div(slab, channels * columns) else 1
        sharers = columns * channels // ways
        heads = ceil_div(slab, sharers)
        for share in (round_up(ceil_div(tile, ways * slab * of.depth), 8),) if tile else (32, 16, 8):
            layout = Layout(
                of, ways * share, slab, share, heads, group, heads * group, sharers, 1, fifos, buffers
            )
            # On one fifo, leave room for a long span.
            roomy = fifos == 2 or slab == 1 or replace(layout, span=128 // share).fits
            if roomy and layout.object_bytes * buffers <= 16 << 10:
                yield layout
