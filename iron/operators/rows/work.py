"""What one step asks of the rows unit, and how that fits a core's work area.

A *row* is what a routine treats as one, such as the values that a norm divides by one root. A *line* is what
the DMA reads as one run: a row, or all the heads of a token. A *tile* is what the core works on at a time,
and runs on from line to line. A *job* is the lines that one command covers.

Work with a *scan* must see a whole row before it gives any of it. If whole rows fit a tile, the core *keeps*
them for the main pass. Otherwise they are read twice.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from iron.dataflow import Int
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.lazy import cached_property
from iron.operators.rows.unit import (
    JOB_WORDS,
    OBJECT,
    RECORD,
    RECORD_VALUES,
    RECORDS_OBJECT,
    WORK,
    Places,
    RoutineCall,
    RowRoutine,
    Stage,
)

GROUP = 32
_MOST_RECORDS = 1016  # of a line in one transfer
_LEAST_ROWS = 32  # of the tables: wide lines fill whole tiles at least so often
_HELD_GRANULE = 1024  # values that are whole objects in any dtype


class RowStream(NamedTuple):
    """An input that streams through the core."""

    itemsize: int
    pitch: int  # bytes from each line to the next


class Held(NamedTuple):
    """What the core keeps: a weight with a value a column, or two tables with `per_line` values a line."""

    routine: RowRoutine
    itemsize: int
    limbs: int
    per_line: int = 0

    @property
    def inputs(self) -> int:
        return 2 if self.per_line else 1


class ColumnBlock(NamedTuple):
    """The columns of each line that one pass covers, and what that pass writes."""

    first: int
    columns: int
    run: int  # values that are read for them, which may reach past the line
    writes_y: bool
    writes_records: bool


class _TileAreas(NamedTuple):
    """Says where the work area has one tile of each kind of value, and where those end."""

    a: int
    b: int
    sum: int
    y: int
    records: int
    spare: int | None
    end: int


@dataclass(frozen=True)
class RowWork:
    """`lines` of `line` values go through the core. To the routines they are rows of `width` values.

    The inputs are one or two streams, a and b, and then what is held. The outputs are named "y", "sum",
    "records" or "scales", or None for one that nobody reads.

    If it `interleaves`, each row of y follows that of the sum, in the sum's array.
    """

    lines: int
    line: int
    width: int
    streams: tuple[RowStream, ...]
    outputs: tuple[str | None, ...] = ("y",)
    held: Held | None = None
    add: RowRoutine | None = None  # forms a + b, on which the rest then works
    trim: RowRoutine | None = None  # zeroes each row after as many values as the first constant says
    scan: RowRoutine | None = None  # sees each whole row before the main pass does
    between: RowRoutine | None = None  # runs once on the scan's results
    main: RowRoutine | None = None  # makes y; without it, y is what would be worked on
    quantize: RowRoutine | None = None  # makes records of y
    y_itemsize: int = 2
    constants: tuple[Int, ...] = ()
    unbroken: int = 1  # no tile may end inside so many values
    least_tile: int = 1
    keeps_rows: bool = False
    interleaves: bool = False

    @classmethod
    def over(
        cls, shape: tuple[int, ...], streams: tuple[RowStream, ...], axes: int = 1, **rest: Any
    ) -> "RowWork":
        """Take the last axis as a row, and the last `axes` axes as a line."""
        return cls(math.prod(shape[:-axes]), math.prod(shape[-axes:]), shape[-1], streams, **rest)

    @property
    def input_count(self) -> int:
        return len(self.streams) + (self.held.inputs if self.held else 0)

    @property
    def b_itemsize(self) -> int:
        return self.streams[1].itemsize if len(self.streams) > 1 else 0

    @property
    def has_main_pass(self) -> bool:
        return "y" in self.outputs or "records" in self.outputs or self.has_group_scales

    @property
    def has_group_scales(self) -> bool:
        return "scales" in self.outputs and not self.scan

    def is_packed(self, run: int) -> bool:
        """Tell whether runs of so many values lie end to end in every stream."""
        return all(stream.pitch == run * stream.itemsize for stream in self.streams)

    @cached_property
    def calls(self) -> frozenset[RoutineCall]:
        """List the calls that the unit must be able to make."""
        stages = {Stage.BETWEEN: [self.between], Stage.MAIN: [self.add, self.trim, self.main]}
        if self.held:
            stages[Stage.HOLD] = [self.held.routine]
        if self.scan:
            stages[Stage.SUM] = [self.add]
            stages[Stage.SCAN] = [self.trim, self.scan]
        if "records" in self.outputs:
            stages[Stage.MAIN].append(self.quantize)
        return frozenset(RoutineCall(stage, each) for stage in stages for each in stages[stage] if each)

    @cached_property
    def made_calls(self) -> frozenset[RoutineCall]:
        """Leave out `trim` for rows of whole groups, which have it only so that one image serves all."""
        calls = self.calls
        if self.trim and self.constants[0] == self.width:
            calls = frozenset(call for call in calls if call.routine != self.trim)
        if self.keeps_rows:  # The scan has done these to the tile.
            calls -= {RoutineCall(Stage.MAIN, each) for each in (self.add, self.trim) if each}
        return calls

    @cached_property
    def tile(self) -> int:
        """A tile is the fewest values that fill whole objects of every stream."""
        sizes = [2, self.y_itemsize, *(stream.itemsize for stream in self.streams)]
        return round_up(self.least_tile, math.lcm(OBJECT // min(sizes), self.unbroken))

    @property
    def tile_rows(self) -> int:
        """Count the rows of a tile that keeps them."""
        return min(self.tile // self.width, self.lines * self.line // self.width)

    def flattened(self) -> "RowWork":
        """Where lines mean nothing and lie end to end, make each tile a line, so any core can have it."""
        lines_matter = self.scan or self.held or "records" in self.outputs
        if lines_matter or not (self.is_packed(self.line) or self.lines == 1):
            return self
        streams = tuple(RowStream(stream.itemsize, self.tile * stream.itemsize) for stream in self.streams)
        lines = ceil_div(self.lines * self.line, self.tile)
        return replace(self, lines=lines, line=self.tile, width=self.tile, streams=streams)

    def kept(self) -> "RowWork":
        """Make each tile whole rows, which are then read only once, if there is room for that."""
        if not (self.scan and self.has_main_pass):
            return self
        if self.lines == 1:
            kept = replace(self, keeps_rows=True, least_tile=max(self.least_tile, self.line))
        elif "sum" in self.outputs and "y" in self.outputs and not self.interleaves:
            return self  # They share a channel, and no transfer can take turns between two arrays.
        else:
            kept = replace(self, keeps_rows=True, unbroken=self.width)
        is_one_pass = [block.run for block in kept.blocks] == [self.line]
        return kept if is_one_pass and kept.most_lines else self

    @cached_property
    def _areas(self) -> _TileAreas:
        a = 4 * JOB_WORDS
        b = a + self.tile * self.streams[0].itemsize
        total = b + self.tile * self.b_itemsize
        has_sums = self.add or self.b_itemsize or (self.main and self.main.kind == "glu")
        y = total + (4 * self.tile if has_sums else 0)
        if self.keeps_rows and self.add:  # All else lies where the terms of the sum did.
            if self.b_itemsize == 4:
                return _TileAreas(a, b, total, y=a, records=b, spare=b, end=y)
            return _TileAreas(a, b, total, y=a, records=b, spare=y, end=y + 4 * self.tile)
        records = y + (self.tile * self.y_itemsize if self.main else 0)
        end = records + (self.tile // RECORD_VALUES * RECORD if "records" in self.outputs else 0)
        if self.keeps_rows and self.between:  # A norm's scan may change what it sums.
            return _TileAreas(a, b, total, y, records, end, end + self.tile * self.streams[0].itemsize)
        return _TileAreas(a, b, total, y, records, None, end)

    @cached_property
    def held_values(self) -> int:
        """Count the values of each held input that have room, in whole objects."""
        if not (held := self.held):
            return 0
        tables = 8 * _LEAST_ROWS if self.scan else 0
        room = max(WORK - self._areas.end - tables, 0)
        most = room // (2 * held.limbs * held.inputs) // _HELD_GRANULE * _HELD_GRANULE
        return most if held.per_line else min(most, round_up(self.width, _HELD_GRANULE))

    @cached_property
    def places(self) -> Places:
        areas = self._areas
        x = areas.sum if self.add else areas.a
        y = areas.y if self.main else x
        z = y if self.quantize else x
        limb_bytes = 2 * self.held_values * self.held.inputs if self.held else 0
        spare = x if areas.spare is None else areas.spare
        first = areas.end + (limb_bytes * self.held.limbs if self.held else 0)
        second = first + (WORK - first) // 256 * 128  # the tables halve what is left
        return Places(
            areas.a, areas.b, areas.sum, x, y, z, spare, areas.records, areas.end, limb_bytes, first, second
        )

    @cached_property
    def blocks(self) -> tuple[ColumnBlock, ...]:
        """Give the columns of each main pass. There is none if the core cannot hold a tile of the weight.

        For records, a line is read on to the end of its last record. y has no room for those further values,
        so it then gets a pass of its own.
        """
        writes_y, writes_records = "y" in self.outputs, "records" in self.outputs
        in_whole_records = writes_records and self.lines > 1
        most = self.line
        if self.held and not self.held.per_line and self.width > self.held_values:
            most = self.held_values // self.tile * self.tile
        if in_whole_records:
            most = min(most, _MOST_RECORDS * RECORD_VALUES)
        if not most:
            return ()
        blocks = []
        for first in range(0, self.line, most):
            columns = min(most, self.line - first)
            run = round_up(columns, RECORD_VALUES) if in_whole_records else columns
            if writes_y and run != columns:
                blocks.append(ColumnBlock(first, columns, columns, writes_y=True, writes_records=False))
            blocks.append(ColumnBlock(first, columns, run, writes_y and run == columns, writes_records))
        return tuple(blocks)

    @cached_property
    def period(self) -> int:
        """A period is the fewest lines that fill whole tiles in every pass, and whole words of a table."""
        if self.lines <= 1:
            return 1
        runs = (self.line, *(block.run for block in self.blocks))
        least = 2 if self.held and self.held.per_line * self.held.itemsize % 4 else 1
        return math.lcm(self.tile // math.gcd(self.tile, *runs), least)

    @cached_property
    def most_lines(self) -> int:
        """Count the lines that one job can have. It is 0 if the work does not fit a core."""
        at, most = self.places, round_up(self.lines, self.period)
        if at.first > WORK or not self.blocks:
            return 0
        scale_bytes = (WORK - at.first) // RECORDS_OBJECT * RECORDS_OBJECT  # scales leave in whole objects
        if self.keeps_rows and "scales" not in self.outputs:  # Each tile fills the tables anew.
            most = most if 4 * self.tile_rows <= at.second - at.first else 0
        elif self.scan:
            table_bytes = at.second - at.first
            if "scales" in self.outputs:
                table_bytes = min(table_bytes, scale_bytes)
            most = min(most, table_bytes // 4 // (self.line // self.width))
        elif self.has_group_scales:
            most = min(most, scale_bytes // 4 * GROUP // self.line)
        elif self.held:
            most = min(most, self.held_values // self.held.per_line)
        return most // self.period * self.period
