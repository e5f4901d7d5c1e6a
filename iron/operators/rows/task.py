"""A step on the rows unit: its lines are shared out in jobs, each a command and a few transfers."""

from dataclasses import dataclass, replace
from functools import lru_cache

from iron.dataflow import Design
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid
from iron.formats.packing import ceil_div, round_up
from iron.operators.rows.job import OBJECT, RECORD, RECORD_VALUES, RECORDS_OBJECT, Job, Pass
from iron.operators.rows.unit import HOLD, MAIN, Ports, RowsUnit, wired
from iron.operators.rows.work import GROUP, Part, Work
from iron.program import Task, Unit

_CORE_VALUES = 1 << 14  # fewer are not worth a further core
_SCAN_BYTES = 1 << 19  # what is read twice should stay in a CPU's cache meanwhile


@dataclass(frozen=True)
class RowsTask(Task):
    unit: RowsUnit
    grids: tuple[Grid, ...]
    work: Work

    def design(self, unit: Unit, grid: Grid) -> Design:
        assert isinstance(unit, RowsUnit)
        return _design(self.work, unit, grid)

    def without(self, unused: frozenset[int]) -> "RowsTask":
        outputs = tuple(None if i in unused else kind for i, kind in enumerate(self.work.outputs))
        work = replace(self.work, outputs=outputs)
        return RowsTask(RowsUnit(work.slots), self.grids, work)


@lru_cache(maxsize=1024)
def _design(given: Work, unit: RowsUnit, grid: Grid) -> Design:
    (image, cores), work, values = wired(unit, grid), given.flattened(), given.lines * given.line
    cores = cores[: max(values // _CORE_VALUES, 1)]
    most = work.most_lines
    if work.scan:
        line_bytes = work.line * sum(stream.itemsize for stream in work.streams)
        most = min(most, round_up(ceil_div(_SCAN_BYTES, line_bytes), work.period))
    waves = ceil_div(work.lines, most * len(cores))
    lines = round_up(ceil_div(work.lines, waves * len(cores)), work.period)
    script, firsts = Script(), range(0, work.lines, lines)
    for wave in range(0, len(firsts), len(cores)):
        for part in work.parts if work.has_main_pass else (None,):
            for core, first in enumerate(firsts[wave : wave + len(cores)]):
                count = min(lines, work.lines - first)
                _Job(script, work, values, cores[core], core, first, count).queue(unit, part)
            script.wait()
    return Design(image, script.sequence(_inputs(work) + len(work.outputs)))


def _inputs(work: Work) -> int:
    return len(work.streams) + (work.held.inputs if work.held else 0)


@dataclass
class _Job:
    """`count` lines from `first`, on one core. Only the last job reads and writes past its lines."""

    script: Script
    work: Work
    values: int  # of the whole step
    ports: Ports
    core: int
    first: int
    count: int

    def queue(self, unit: RowsUnit, part: Part | None) -> None:
        work = self.work
        whole = Part(0, work.line, work.line, "sum" in work.outputs, False)
        scans = bool(work.scan) and part in (None, work.parts[0])
        scan = self._pass(whole, 4, work.places.sum) if scans else Pass()
        main = self._pass(part, work.y_itemsize, work.places.y) if part else Pass()
        rows, held = self.count * (work.line // work.width), self._held(part) if part else []
        scales = 4 * (main.left // GROUP if work.has_group_scales else rows) * ("scales" in work.outputs)
        scale_objects = ceil_div(scales, RECORDS_OBJECT)
        job = Job(scan, main, work.places, work.tile, rows * scans, scale_objects, work.constants)
        if work.held and work.held.per_line:  # the second table follows the whole objects of the first
            job = job._replace(constants=(*work.constants, 2 * held[0][1] // work.held.itemsize))
        calls = [
            0 if slot not in work.called
            else sum(length for _, length in held) // OBJECT if slot[0] == HOLD
            else int(slot != (MAIN, work.quantize) or main.record_objects > 0)
            for slot in unit.ordered
        ]  # fmt: skip
        self.script.command(self.ports.a, (*job.words(), *calls))
        for i, (offset, length) in enumerate(held):
            self.script.send(self.ports.b, len(work.streams) + i, offset, length)
        if scans:
            self._move(whole, scan, "sum", 4)
        if part:
            self._move(part, main, "y", work.y_itemsize)
        if part and part.records:
            self._records(part, main)
        if scales:
            per_line = work.line // (GROUP if work.has_group_scales else work.width)
            self.script.receive(self.ports.records, self._output("scales"), 4 * self.first * per_line, scales)
            end = 4 * self.values // (GROUP if work.has_group_scales else work.width)
            self._drop("scales", end, scale_objects * RECORDS_OBJECT - scales)

    def _output(self, kind: str) -> int:
        return _inputs(self.work) + self.work.outputs.index(kind)

    def _is_plain(self, part: Part) -> bool:
        """Whether every transfer of the pass is one run. Else it must be whole periods of lines."""
        packed = all(stream.pitch == part.run * stream.itemsize for stream in self.work.streams)
        return self.count == 1 or (packed and part.run == self.work.line)

    def _pass(self, part: Part, itemsize: int, out: int) -> Pass:
        work, tile = self.work, self.work.tile
        left = self.count * part.run
        if part.run == work.line:
            left = min(left, self.values - self.first * work.line)
        lines = self.count if self._is_plain(part) else round_up(self.count, work.period)
        width = work.width if part.run == work.line else part.run
        a, b = (*(stream.itemsize for stream in work.streams), 0)[:2]
        a, b, y = (tile * size // OBJECT for size in (a, b, part.y * itemsize))
        records = part.records * tile // RECORD_VALUES * RECORD // RECORDS_OBJECT
        return Pass(
            ceil_div(lines * part.run, tile), a, b, y, records, left, width, *divmod(tile, width), out
        )

    def _held(self, part: Part) -> list[tuple[int, int]]:
        """The offset and length of what is sent of each held input."""
        if not (held := self.work.held):
            return []
        first, count = part.first, min(part.columns, self.work.width)
        if held.per_line:
            first, count = self.first * held.per_line, self.count * held.per_line
        return [(first * held.itemsize, round_up(count * held.itemsize, OBJECT))] * held.inputs

    def _move(self, part: Part, trip: Pass, output: str, itemsize: int) -> None:
        work, values = self.work, trip.tiles * self.work.tile
        moves = [
            (fifo, i, *stream) for i, (fifo, stream) in enumerate(zip(self.ports, work.streams, strict=False))
        ]
        if part.y:
            moves.append((self.ports.out, self._output(output), itemsize, work.line * itemsize))
        for fifo, argument, size, pitch in moves:
            offset = self.first * pitch + part.first * size
            if self._is_plain(part):
                self.script.send(fifo, argument, offset, values * size)
            else:
                self.script.send(fifo, argument, offset, part.run * size, [(values // part.run, pitch)])

    def _records(self, part: Part, trip: Pass) -> None:
        """The matmuls want the first records of all lines, and then the second."""
        work, argument = self.work, self._output("records")
        offset = (part.first // RECORD_VALUES * work.lines + self.first) * RECORD
        nbytes, chunks = trip.tiles * trip.record_objects * RECORDS_OBJECT, part.run // RECORD_VALUES
        if work.lines == 1:
            self.script.receive(self.ports.records, argument, offset, nbytes)
            return
        dims = [(chunks, work.lines * RECORD), (self.count, RECORD)]
        self.script.receive(self.ports.records, argument, offset, RECORD, dims)
        end = ceil_div(work.line, RECORD_VALUES) * work.lines * RECORD
        self._drop("records", end, nbytes - chunks * self.count * RECORD)

    def _drop(self, output: str, end: int, nbytes: int) -> None:
        """The rest of the last objects goes past the output's end, where each core has a place of its own."""
        if nbytes:
            self.script.receive(
                self.ports.records, self._output(output), end + self.core * RECORDS_OBJECT, nbytes
            )
