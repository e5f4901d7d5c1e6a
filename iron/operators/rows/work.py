"""What one step asks of the rows unit, and how that fits a core's work area."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from iron.formats.packing import ceil_div, round_up
from iron.operators.common.lazy import cached_property
from iron.operators.rows.job import JOB_WORDS, OBJECT, RECORD, RECORD_VALUES, RECORDS_OBJECT, Places
from iron.operators.rows.routine import Routine
from iron.operators.rows.unit import BETWEEN, HOLD, MAIN, SCAN, SUM, WORK, Slot

GROUP = 32
_MOST_RECORDS = 1016  # of a line in one transfer
_LEAST_ROWS = 32  # of the tables: wide lines fill whole tiles at least so often


class Stream(NamedTuple):
    """An input: the bytes of a value, and from each line to the next."""

    itemsize: int
    pitch: int


class Held(NamedTuple):
    """What the core keeps: a weight with a value a column, or two tables with `per_line` a line."""

    routine: Routine
    itemsize: int
    limbs: int
    per_line: int = 0

    @property
    def inputs(self) -> int:
        return 2 if self.per_line else 1

    @property
    def object_values(self) -> int:
        return OBJECT // self.itemsize


class Part(NamedTuple):
    """One main pass: columns of each line, the values that are read for them, and what it writes."""

    first: int
    columns: int
    run: int
    y: bool
    records: bool


@dataclass(frozen=True)
class Work:
    """`lines` of `line` values go through the core. To the routines they are rows of `width` values.

    The inputs are one or two streams, a and b, and then what is held. The outputs are named "y", "sum",
    "records" or "scales", or None for one that nobody reads.
    """

    lines: int
    line: int
    width: int
    streams: tuple[Stream, ...]
    outputs: tuple[str | None, ...] = ("y",)
    held: Held | None = None
    add: Routine | None = None  # a + b, on which the rest then works
    trim: Routine | None = None  # zeroes each row after as many values as the first constant says
    scan: Routine | None = None
    between: Routine | None = None
    main: Routine | None = None  # makes y; without it, y is what would be worked on
    quantize: Routine | None = None  # makes records of y
    y_itemsize: int = 2
    constants: tuple[int, ...] = ()
    unbroken: int = 1  # no tile may end inside so many values
    least_tile: int = 1

    @classmethod
    def over(cls, shape: tuple[int, ...], streams: tuple[Stream, ...], axes: int = 1, **rest: Any) -> "Work":
        """Rows are the last axis, and lines the last `axes`."""
        return cls(math.prod(shape[:-axes]), math.prod(shape[-axes:]), shape[-1], streams, **rest)

    @property
    def has_main_pass(self) -> bool:
        return "y" in self.outputs or "records" in self.outputs or self.has_group_scales

    @property
    def has_group_scales(self) -> bool:
        return "scales" in self.outputs and not self.scan

    @cached_property
    def slots(self) -> frozenset[Slot]:
        slots = [(SUM, self.add if self.scan else None), (SCAN, self.scan), (BETWEEN, self.between)]
        slots += [(SCAN, self.trim if self.scan else None), (MAIN, self.trim)]
        slots += [(HOLD, self.held and self.held.routine), (MAIN, self.add), (MAIN, self.main)]
        slots += [(MAIN, self.quantize if "records" in self.outputs else None)]
        return frozenset((stage, routine) for stage, routine in slots if routine)

    @cached_property
    def called(self) -> frozenset[Slot]:
        """Rows of whole groups have `trim` too, though they need none, so that one image serves all."""
        is_idle = self.trim and self.constants[0] == self.width
        return frozenset(slot for slot in self.slots if not (is_idle and slot[1] == self.trim))

    @cached_property
    def tile(self) -> int:
        """The fewest values that fill whole objects of every stream."""
        sizes = [2, self.y_itemsize, *(stream.itemsize for stream in self.streams)]
        return round_up(self.least_tile, math.lcm(OBJECT // min(sizes), self.unbroken))

    def flattened(self) -> "Work":
        """Where lines mean nothing and lie end to end, each tile is a line, so that any core can have it."""
        packed = all(stream.pitch == self.line * stream.itemsize for stream in self.streams)
        if self.scan or self.held or "records" in self.outputs or not (packed or self.lines == 1):
            return self
        streams = tuple(Stream(itemsize, self.tile * itemsize) for itemsize, _ in self.streams)
        lines = ceil_div(self.lines * self.line, self.tile)
        return replace(self, lines=lines, line=self.tile, width=self.tile, streams=streams)

    @cached_property
    def _tiles_end(self) -> list[int]:
        """The offsets of a, b, the sum, y and the records, and of what follows them."""
        a, b = (*(stream.itemsize for stream in self.streams), 0)[:2]
        sizes: list[float] = [a, b, 4 * bool(self.add or b)]
        sizes += [self.y_itemsize * bool(self.main), RECORD / RECORD_VALUES * ("records" in self.outputs)]
        return [4 * JOB_WORDS + int(self.tile * sum(sizes[:i])) for i in range(len(sizes) + 1)]

    @cached_property
    def held_values(self) -> int:
        """How many of each held input have room: whole objects."""
        if not (held := self.held):
            return 0
        room = WORK - self._tiles_end[-1] - (8 * _LEAST_ROWS if self.scan else 0)
        most = max(room, 0) // (2 * held.limbs * held.inputs) // 1024 * 1024
        return most if held.per_line else min(most, round_up(self.width, 1024))

    @cached_property
    def places(self) -> Places:
        a, b, total, y, records, held = self._tiles_end
        x = total if self.add else a
        y = y if self.main else x
        lo = 2 * self.held_values * self.held.inputs if self.held else 0
        first = held + lo * (self.held.limbs if self.held else 0)
        second = first + (WORK - first) // 256 * 128
        return Places(a, b, total, x, y, y if self.quantize else x, records, held, lo, first, second)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """A record's line is read to whole records. y has no room for that, and gets a pass of its own."""
        block, records = self.line, "records" in self.outputs
        if self.held and not self.held.per_line and self.width > self.held_values:
            block = self.held_values // self.tile * self.tile
        if records and self.lines > 1:
            block = min(block, _MOST_RECORDS * RECORD_VALUES)
        y, parts = "y" in self.outputs, []
        for first in range(0, self.line, max(block, 1)) if block else ():
            columns = min(block, self.line - first)
            run = round_up(columns, RECORD_VALUES) if records and self.lines > 1 else columns
            if y and run != columns:
                parts.append(Part(first, columns, columns, True, False))
            parts.append(Part(first, columns, run, y and run == columns, records))
        return tuple(parts)

    @cached_property
    def period(self) -> int:
        """The fewest lines that fill whole tiles in every pass, and whole words of what is held."""
        runs = (self.line, *(part.run for part in self.parts))
        least = 2 if self.held and self.held.per_line * self.held.itemsize % 4 else 1
        return math.lcm(self.tile // math.gcd(self.tile, *runs), least) if self.lines > 1 else 1

    @cached_property
    def most_lines(self) -> int:
        """Of one job. It is 0 if the work does not fit a core."""
        at, most = self.places, round_up(self.lines, self.period)
        if at.first > WORK or not self.parts:
            return 0
        sent = (WORK - at.first) // RECORDS_OBJECT * RECORDS_OBJECT  # scales leave in whole objects
        if self.scan:
            table = min(at.second - at.first, sent if "scales" in self.outputs else WORK)
            most = min(most, table // 4 // (self.line // self.width))
        elif self.has_group_scales:
            most = min(most, sent // 4 * GROUP // self.line)
        elif self.held:
            most = min(most, self.held_values // self.held.per_line)
        return most // self.period * self.period
