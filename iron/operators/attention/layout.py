"""How the attention unit's work fits a core. aie_kernels/include/iron/attention.h has the other half."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntFlag
from itertools import product
from typing import NamedTuple

from iron.dataflow.device import GLOBALS_BYTES, LIMITS, MAX_COUNT
from iron.dataflow.expression import Int
from iron.errors import DesignError
from iron.formats.packing import ceil_div, round_up

STACK = 3 << 10
JOB_BYTES = 128
MOST_TOKENS = 8  # of a pass, in which the cores share out the cache. More are a block
_TOKEN_COUNTS = (MOST_TOKENS, 4, 2, 1)  # that a core may have room for
_ROOM = LIMITS["core"].memory - STACK - GLOBALS_BYTES - JOB_BYTES
_ITEMSIZES = {"e4m3": 1, "bf16": 2, "f16": 2, "f32": 4}


class AttentionJob(NamedTuple):
    """A command: the start of the `Job` of attention.h. The core's loops count by the first ten words."""

    extra_objects: int = 0
    query_objects: int = 0
    lead: Int = 0  # objects before the first whole span
    spans: Int = 0
    tail: Int = 0  # objects after the last whole span
    junk: Int = 0  # objects to throw away after those
    parts: int = 0  # partial results to merge
    part_objects: int = 0
    pieces: int = 0  # objects of results
    reports: int = 0  # objects of tops and totals, which follow a partial result
    extras: int = 0
    shared_extras: int = 0
    start: Int = 0
    stride: int = 0
    keys: Int = 0
    first_key: Int = 0
    end_key: Int = 0
    queries: int = 0
    queries_a_token: int = 0
    factor: int = 0
    key_scale: Int = 0
    value_scale: Int = 0
    cap: int = 0


class Extra(IntFlag):
    """The operands that a call need not have, in the order in which a core takes them."""

    BOUNDS = 1
    KEY_SCALES = 2
    VALUE_SCALES = 4
    SINKS = 8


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
    share: int  # of those, the ones that one core works on
    group: int  # queries that a core has room for, for each of its heads
    run: int  # of those, the ones in an object of results
    sharers: int  # cores that work on the same positions
    by_head: bool = False  # each of those has heads of its own, and a run is a token's queries
    slab: int = 1  # heads of the cache in an object
    heads: int = 1  # of those, the ones that one core works on
    span: int = 1  # objects of keys that are scored before their values come
    fifos: int = 2  # one for keys and one for values, or one for both
    buffers: int = 1  # objects of each fifo in a core

    @property
    def ways(self) -> int:
        """Count the parts into which a team's columns split the positions of an object."""
        return self.block // self.share

    @property
    def piece(self) -> int:
        """Count the queries in one core's object of results."""
        return self.heads * self.run

    @property
    def is_wide(self) -> bool:
        return not self.by_head and self.group % 32 == 0

    @property
    def vectors(self) -> int:
        return self.heads * ceil_div(self.group, 32 if self.is_wide else 4)

    @property
    def grain(self) -> int:
        """More positions at once share the work on each query, and keep more sums under way."""
        sizes = () if self.is_wide else (32, 16)
        return next((n for n in sizes if self.share % n == 0 and 2 * n * self.head.depth <= 8 << 10), 8)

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
    def result_buffers(self) -> int:
        """A pass has so few results that a second buffer is not worth its room."""
        return 1 if self.by_head else 2

    @property
    def reports(self) -> int:
        return ceil_div(64 * self.vectors, self.result_bytes)

    def part_bytes(self, tokens: int) -> int:
        """In DRAM a partial result is the sharers' results for each token, and then their reports."""
        return round_up((tokens + self.reports) * self.sharers * self.result_bytes, self.object_bytes)

    @property
    def work_bytes(self) -> int:
        """Add up the members of the `Work` of attention.h."""
        head, own_rows = self.head, round_up(self.group, 4)
        rows = self.heads * own_rows
        words = round_up(8 * own_rows + 4 * rows + 32 * self.heads, 64)
        limbs = 1 if head.query == "bf16" else 2
        queries = 2 * limbs * rows * head.depth + (64 * self.vectors if self.by_head else 0)
        sums = 4 * rows * head.depth
        tops_and_totals = 256 * self.vectors
        cells = 4 * rows * self.span * self.share
        is_staged = head.cache != "bf16" or head.size != head.depth
        staged = 2 * self.share * self.heads * head.depth if is_staged else 0
        turned = 0 if self.is_wide else 2 * self.grain * head.depth
        return JOB_BYTES + words + queries + sums + tops_and_totals + cells + max(staged + turned, 64)

    @property
    def fits(self) -> bool:
        fifos = self.fifos * self.buffers * self.object_bytes + self.result_buffers * self.result_bytes
        return self.work_bytes + fifos <= _ROOM

    @property
    def defines(self) -> dict[str, int | str]:
        names = [
            "block",
            "share",
            "group",
            "run",
            "sharers",
            "by_head",
            "slab",
            "heads",
            "span",
            "grain",
            "work_bytes",
        ]
        return {name: getattr(self, name) for name in names} | vars(self.head)


def most_group(size: int) -> int:
    """Count the queries of a token that a core takes with one key."""
    return 16 if size <= 128 else 8 if size <= 256 else 4


def block_layout(head: HeadFormat, cores: int, tile: int | None) -> AttentionLayout:
    """Hold as many queries as fit, so that each key is fetched for many."""

    def layout(queries: int, block: int) -> AttentionLayout:
        if tile:
            block = round_up(ceil_div(tile, head.depth), 8)
        return AttentionLayout(
            head, block, share=block, group=queries, run=max(queries // 16, 2), sharers=cores
        )

    wide = ((64, 64), (64, 32), (32, 64), (32, 48), (32, 32), (32, 16), (32, 8))
    narrow = ((16, 16), (8, 16), (8, 8), (4, 8))
    return _those_that_fit((layout(queries, block) for queries, block in wide + narrow), tile)[0]


def lone_layout(head: HeadFormat, group: int, tile: int | None) -> AttentionLayout:
    """Lay out a pass for a team of one core. It has the objects of a block, and so gives a block's bits."""
    block = block_layout(head, 1, tile).block
    layouts = (
        AttentionLayout(head, block, share=block, group=tokens * group, run=group, sharers=1, by_head=True)
        for tokens in _TOKEN_COUNTS
    )
    return _those_that_fit(layouts, tile)[0]


def team_layout(
    head: HeadFormat, kv_heads: int, group: int, columns: int, channels: int, fifos: int, tile: int | None
) -> AttentionLayout:
    """Lay out a pass for a team of `columns` columns. Room for more tokens must not slow one down much."""
    layouts = _those_that_fit(_team_layouts(head, kv_heads, group, columns, channels, fifos, tile), tile)
    if fifos == 1:  # Each span of each slab then takes two transfers, so both must be large.
        layouts = [each for each in layouts if replace(each, span=ceil_div(128, each.share)).fits] or layouts
    least = min(map(_token_cycles, layouts))
    layouts = [each for each in layouts if _token_cycles(each) <= 1.15 * least]
    # Whole rows of the cache are best for DRAM, and a second way needs merging.
    if fifos == 2:
        return max(layouts, key=lambda x: (x.group, -x.ways, -_token_cycles(x), x.slab))
    best = max(layouts, key=lambda x: (x.slab, x.group, x.share))
    longest_first = (replace(best, span=span) for span in range(MAX_COUNT // best.block, 0, -1))
    return _those_that_fit(longest_first, tile)[0]


def _token_cycles(layout: AttentionLayout) -> float:
    """Estimate what one token costs a team on npu2, for each position of each head of the cache."""
    depth, quads = layout.head.depth, layout.heads * ceil_div(layout.run, 4) / layout.ways
    scoring = quads * depth * (14 + 17 * 8 / layout.grain) / 32
    weighing = quads * (depth + 40) / 4
    moving = layout.position_bytes / 8  # the keys, and as long again for the values
    if layout.buffers == 2:
        cycles = max(scoring + weighing, moving * 2 / layout.fifos)
    elif layout.fifos == 2:  # Values come while keys are scored, and keys while values are weighed.
        cycles = max(scoring, moving) + max(weighing, moving)
    else:
        cycles = scoring + weighing + 2 * moving
    return cycles / layout.slab


def _those_that_fit(layouts: Iterator[AttentionLayout], tile: int | None) -> list[AttentionLayout]:
    if fitting := [layout for layout in layouts if layout.fits]:
        return fitting
    raise DesignError(
        f"a tile_size of {tile} does not fit a core beside the queries; lower it, or leave it out"
    )


def _team_layouts(
    head: HeadFormat, kv_heads: int, group: int, columns: int, channels: int, fifos: int, tile: int | None
) -> Iterator[AttentionLayout]:
    """The cores of a column share out the heads. Two columns do too, or else they share out the positions."""
    # With few shim channels each must stream without a pause, which takes two objects in the core.
    buffer_counts = (1,) if fifos > columns else (2, 1)
    slabs = [n for n in range(1, kv_heads + 1) if kv_heads % n == 0]
    for buffers, slab, ways, tokens in product(buffer_counts, slabs, {1, columns}, _TOKEN_COUNTS):
        sharers = columns * channels // ways
        shares = (round_up(ceil_div(tile, ways * slab * head.depth), 8),) if tile else (32, 16, 8)
        for share in shares:
            layout = AttentionLayout(
                head=head,
                block=ways * share,
                share=share,
                group=tokens * group,
                run=group,
                sharers=sharers,
                by_head=True,
                slab=slab,
                heads=ceil_div(slab, sharers),
                fifos=fifos,
                buffers=buffers,
            )
            if layout.object_bytes * buffers <= 16 << 10:
                yield layout
