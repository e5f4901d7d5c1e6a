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


class AttentionJob(NamedTuple):
    """The start of a command: the `Job` of attention.h. The core's loops count by the first eight words."""

    query_objects: int = 0
    spans: Int = 0
    tail: Int = 0  # objects after the last whole span
    junk: Int = 0  # objects to throw away after those
    parts: Int = 0  # partial results to merge
    part_objects: int = 0
    reports: int = 0  # 1 if the result is partial, and so must be followed by its weights' totals
    pieces: int = 1  # objects of results
    keys: Int = 0
    distance: Int = 0
    window: int = 0
    oldest: int = 0
    queries: Int = 0
    queries_a_token: int = 0


@dataclass(frozen=True)
class HeadFormat:
    """Holds the size of a head, and the dtypes of the queries and of the cache."""

    size: int
    query: str
    cache: str

    @property
    def depth(self) -> int:
        """In a core, a head is padded to whole vectors."""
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
class AttentionLayout:
    """Holds the sizes that the kernels are built for, under their names there."""

    head: HeadFormat
    block: int  # positions in an object of keys or of values
    slab: int  # heads of the cache in an object
    share: int  # of the block's positions, those that one core works on
    heads: int  # and of the slab's heads
    group: int  # queries of a core for each of its heads
    piece: int  # queries in one core's object of results
    sharers: int  # cores that work on the same positions
    span: int = 1  # objects of keys that are scored before their values come
    fifos: int = 2  # one for keys and one for values, or one for both
    buffers: int = 1  # objects of each fifo in a core

    @property
    def position_bytes(self) -> int:
        return self.slab * self.head.depth * self.head.cache_itemsize

    @property
    def object_bytes(self) -> int:
        return self.block * self.position_bytes

    @property
    def result_bytes(self) -> int:
        return 2 * self.piece * self.head.depth

    @property
    def part_bytes(self) -> int:
        """In DRAM a partial result is the sharers' results, and then their reports."""
        return round_up(2 * self.sharers * self.result_bytes, self.object_bytes)

    @property
    def work_bytes(self) -> int:
        """Add up the members of the `Work` of attention.h."""
        head, rows = self.head, self.heads * round_up(self.group, 4)
        is_wide = self.group % 32 == 0
        vectors = rows // (32 if is_wide else 4)
        limbs = 1 if head.query == "bf16" else 2
        queries = 2 * limbs * rows * head.depth + (0 if is_wide else 64 * vectors)
        sums = 4 * rows * head.depth
        tops_totals_and_tokens = 320 * vectors
        cells = 4 * rows * self.span * self.share
        is_staged = head.cache != "bf16" or head.size != head.depth
        staged = 2 * self.share * self.heads * head.depth if is_staged else 64
        return JOB_BYTES + queries + sums + tops_totals_and_tokens + cells + staged

    @property
    def fits(self) -> bool:
        fifos = self.fifos * self.buffers * self.object_bytes + 2 * self.result_bytes
        return self.work_bytes + fifos <= _ROOM

    @property
    def defines(self) -> dict[str, int | str]:
        sizes = ("block", "slab", "share", "heads", "group", "piece", "sharers", "span", "work_bytes")
        return {name: getattr(self, name) for name in sizes} | vars(self.head)


def most_group(size: int) -> int:
    """Count the queries of a token that may share a key. If there are more, they are taken as a block."""
    return 16 if size <= 128 else 8


def block_layout(head: HeadFormat, cores: int, tile: int | None) -> AttentionLayout:
    """Hold as many queries as fit, so that each key is fetched for many."""

    def layout(queries: int, block: int) -> AttentionLayout:
        if tile:
            block = round_up(ceil_div(tile, head.depth), 8)
        piece = max(queries // 16, 2)
        return AttentionLayout(
            head, block, slab=1, share=block, heads=1, group=queries, piece=piece, sharers=cores
        )

    sizes = ((64, 64), (64, 32), (32, 64), (32, 48), (32, 32), (32, 16), (32, 8), (16, 16), (8, 16))
    return _first_that_fits((layout(queries, block) for queries, block in sizes), tile)


def token_layout(
    head: HeadFormat, kv_heads: int, group: int, columns: int, channels: int, fifos: int, tile: int | None
) -> AttentionLayout:
    """Lay out a team of `columns` columns. Whole rows of the cache are best, as DRAM is read in order."""
    layout = _first_that_fits(_token_layouts(head, kv_heads, group, columns, channels, fifos, tile), tile)
    if fifos == 2:
        return layout
    longest_first = (replace(layout, span=span) for span in range(MAX_COUNT // layout.block, 0, -1))
    return _first_that_fits(longest_first, tile)


def _first_that_fits(layouts: Iterator[AttentionLayout], tile: int | None) -> AttentionLayout:
    for layout in layouts:
        if layout.fits:
            return layout
    raise DesignError(
        f"a tile_size of {tile} does not fit a core beside the queries; lower it, or leave it out"
    )


def _token_layouts(
    head: HeadFormat, kv_heads: int, group: int, columns: int, channels: int, fifos: int, tile: int | None
) -> Iterator[AttentionLayout]:
    """Yield layouts, the best first."""
    # With few shim channels each must stream without a pause, which takes two objects in the core.
    buffer_counts = (1,) if fifos > columns else (2, 1)
    slabs = [n for n in range(kv_heads, 0, -1) if kv_heads % n == 0]
    for buffers, slab in product(buffer_counts, slabs):
        # The cores of a column share out the heads. Two columns do too, unless that would leave cores idle:
        # then they are two ways, which share out the positions.
        leaves_idle = ceil_div(slab, channels) < columns * ceil_div(slab, channels * columns)
        ways = columns if leaves_idle else 1
        sharers = columns * channels // ways
        heads = ceil_div(slab, sharers)
        shares = (round_up(ceil_div(tile, ways * slab * head.depth), 8),) if tile else (32, 16, 8)
        for share in shares:
            layout = AttentionLayout(
                head=head,
                block=ways * share,
                slab=slab,
                share=share,
                heads=heads,
                group=group,
                piece=heads * group,
                sharers=sharers,
                fifos=fifos,
                buffers=buffers,
            )
            # On one fifo, leave room for a long span.
            is_roomy = fifos == 2 or slab == 1 or replace(layout, span=128 // share).fits
            if is_roomy and layout.object_bytes * buffers <= 16 << 10:
                yield layout
