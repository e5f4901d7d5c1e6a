"""A step on the rows unit: how an operator declares one, and how it becomes commands and transfers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

from iron.dataflow import COLUMNS, Design, ObjectFifo
from iron.dataflow.device import MAX_COUNT, MAX_STRIDE
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid
from iron.errors import DesignError, IronValueError
from iron.formats.dtypes import NAMES, WIDE
from iron.formats.packing import ceil_div, round_up
from iron.limits import MAX_HEAD
from iron.operators.common.arrays import operand
from iron.operators.common.base import Operator
from iron.operators.rows.interpreter import Followed
from iron.operators.rows.unit import (
    OBJECT,
    RECORD,
    RECORD_VALUES,
    RECORDS_OBJECT,
    RoutineCall,
    RowFifos,
    RowJob,
    RowPass,
    RowsUnit,
    Stage,
    routine,
    wired,
)
from iron.operators.rows.work import GROUP, ColumnBlock, Held, RowStream, RowWork
from iron.program import Array, Plan, Task, Unit

_CORE_VALUES = 1 << 14  # fewer are not worth a further core
_SAMPLE_VALUES = 1 << 17  # so many show the cost model what a tile costs
_SCAN_BYTES = 1 << 19  # what is read twice should stay in a CPU's cache meanwhile


class RowsOperator(Operator):
    """The base of the row operators. A core takes both of its column's inputs, so each column has one."""

    default_channels: ClassVar[int] = 1
    max_channels: ClassVar[int] = 1

    @property
    def grids(self) -> tuple[Grid, ...]:
        return super().grids if self.num_aie_columns else all_grids(self.target)


def declare(
    plan: Plan, op: Any, work: RowWork, inputs: tuple[Array, ...], outputs: tuple[Array, ...]
) -> None:
    """Add the step to the plan. `op` may also be a matmul, whose tiling is then not meant for this unit."""
    if work.lines == 0 or work.line == 0:
        return
    if isinstance(op, RowsOperator):
        work, grids = replace(work, least_tile=op.tile_size or 1), op.grids
    else:
        grids = all_grids(op.target)
    if not work.flattened().most_lines:
        raise DesignError(f"a tile of {work.tile:,} values does not fit a core; choose a smaller tile_size")
    plan.step(RowsTask(RowsUnit(work.calls), grids, work), inputs=inputs, outputs=outputs)


def all_grids(target: str) -> tuple[Grid, ...]:
    return tuple(Grid(target, n, 1) for n in (8, 4, 3, 2, 1) if n <= COLUMNS[target])


def line_axes(*arrays: Array) -> int:
    """Count the axes of a line: 2 if heads lie side by side in wider rows, as in a fused qkv, and else 1."""
    heads = (x.where for x in arrays if x.ndim > 2 and x.shape[-1] <= MAX_HEAD)
    return 2 if any(x.strides[-3] != x.shape[-2] * x.strides[-2] for x in heads) else 1


def in_groups(plan: Plan, x: Array) -> Array:
    """Pad each row with zeros to whole groups, and to one group at least."""
    width = round_up(x.shape[-1], GROUP) or GROUP
    return x if width == x.shape[-1] else plan.padded(x, width)


def streamed(
    plan: Plan, *arrays: Array, axes: int = 1, as_they_lie: bool = True
) -> tuple[tuple[Array, ...], tuple[RowStream, ...]]:
    """Give the step's inputs and their streams, as lines of the last `axes` axes.

    The host packs an array only if the DMA cannot stride over its lines.
    """
    sources, streams = [], []
    for x in arrays:
        source, pitch = x, math.prod(x.shape[-axes:]) * x.dtype.itemsize
        if as_they_lie and x.size and can_stride(pitch):
            in_place, own_pitch = plan.pitched(x, axes)
            if 0 < own_pitch <= MAX_STRIDE:
                source, pitch = in_place, own_pitch
        sources.append(source)
        streams.append(RowStream(x.dtype.itemsize, pitch))
    return tuple(sources), tuple(streams)


def can_stride(line_bytes: int) -> bool:
    """A strided line must be a few equal runs of words."""
    words, rest = divmod(line_bytes, 4)
    return not rest and any(words % run == 0 for run in range(ceil_div(words, MAX_COUNT), MAX_COUNT + 1))


def held(values: Array, per_line: int = 0) -> Held:
    name = NAMES[values.dtype]
    limbs = 1 if name == "bf16" else 2
    return Held(routine("hold", x=name), values.dtype.itemsize, limbs, per_line)


def alike(value: Any, name: str, other: Array, other_name: str) -> Array:
    """Check a second operand, which must have the shape of the first."""
    array = operand(value, name, WIDE)
    if array.shape != other.shape:
        raise IronValueError(
            f"{name} must have the shape of {other_name}, {other.shape}, but has {array.shape}"
        )
    return array


@dataclass(frozen=True)
class RowsTask(Task):
    unit: RowsUnit
    grids: tuple[Grid, ...]
    work: RowWork

    def design(self, unit: Unit, grid: Grid) -> Design:
        assert isinstance(unit, RowsUnit)
        return _design(self.work, unit, grid)

    def sample(self, values: Sequence[int]) -> "RowsTask":
        """Keep the lines as they are, since a tile's cost depends on where its rows end."""
        lines = min(self.work.lines, round_up(ceil_div(_SAMPLE_VALUES, self.work.line), self.work.period))
        return replace(self, work=replace(self.work, lines=lines))

    def most_cycles(self, nbytes: int) -> float:
        """The library's own routines take under a cycle for each byte."""
        is_users = any(call.routine.path for call in self.work.calls)
        return super().most_cycles(nbytes) if is_users else nbytes

    def without(self, unused: frozenset[int]) -> "RowsTask":
        outputs = tuple(None if i in unused else kind for i, kind in enumerate(self.work.outputs))
        work = replace(self.work, outputs=outputs)
        return RowsTask(RowsUnit(work.calls), self.grids, work)


@lru_cache(maxsize=1024)
def _design(given: RowWork, unit: RowsUnit, grid: Grid) -> Design:
    """Jobs go out in waves of one for each core, and each wave awaits the one before."""
    image, cores = wired(unit, grid)
    work, values = given.flattened().kept(), given.lines * given.line
    cores = cores[: max(values // _CORE_VALUES, 1)]
    lines = _lines_of_a_job(work, len(cores))
    firsts = range(0, work.lines, lines)
    blocks = work.blocks if work.has_main_pass else (None,)
    script = Script()
    for wave in range(0, len(firsts), len(cores)):
        for block in blocks:
            for core, first in enumerate(firsts[wave : wave + len(cores)]):
                count = min(lines, work.lines - first)
                _JobWriter(script, work, values, cores[core], core, first, count).write(unit, block)
            script.wait()
        script.end_wave()
    return Design(image, script.sequence(work.input_count + len(work.outputs)))


def _lines_of_a_job(work: RowWork, cores: int) -> int:
    """Share the lines evenly among the jobs of the fewest waves."""
    most = work.most_lines
    if work.scan and not work.keeps_rows:
        line_bytes = work.line * sum(stream.itemsize for stream in work.streams)
        most = min(most, round_up(ceil_div(_SCAN_BYTES, line_bytes), work.period))
    waves = ceil_div(work.lines, most * cores)
    return round_up(ceil_div(work.lines, waves * cores), work.period)


@dataclass
class _JobWriter:
    """Queues `count` lines from `first` on one core. Only the last job reads and writes past its lines."""

    script: Script
    work: RowWork
    values: int  # of the whole step
    fifos: RowFifos
    core: int
    first: int
    count: int

    def write(self, unit: RowsUnit, block: ColumnBlock | None) -> None:
        """Queue the command and the transfers of one block. The scan goes with the first, or with none."""
        work = self.work
        whole = ColumnBlock(0, work.line, work.line, writes_y="sum" in work.outputs, writes_records=False)
        scans = work.scan is not None and block in (None, work.blocks[0])
        scan = self._pass(whole, 4, work.places.sum) if scans else RowPass()
        main = self._pass(block, work.y_itemsize, work.places.y) if block else RowPass()
        held_offset, held_bytes = self._held_span(block)
        rows = self.count * (work.line // work.width)
        scale_bytes = 0
        if "scales" in work.outputs:
            scale_bytes = 4 * (main.left // GROUP if work.has_group_scales else rows)
        constants = work.constants
        if work.held and work.held.per_line:  # the second table follows the whole objects of the first
            constants += (2 * held_bytes // work.held.itemsize,)

        scale_objects = ceil_div(scale_bytes, RECORDS_OBJECT)
        job = RowJob(scan, main, work.places, work.tile, rows if scans else 0, scale_objects, 1, constants)
        if work.keeps_rows:
            job = self._in_rounds(job)
        times = [self._times(call, main, held_bytes) for call in unit.ordered]
        held_objects = (work.input_count - len(work.streams)) * held_bytes // OBJECT
        each, tiles = main if block else scan, scan.tiles if work.keeps_rows else scan.tiles + main.tiles
        followed = Followed(held_objects, tiles, each.a_objects, each.b_objects)
        self.script.command(self.fifos.a, unit.command(job, times, followed))
        if held_bytes:
            for argument in range(len(work.streams), work.input_count):
                self.script.send(self.fifos.b, argument, held_offset, held_bytes)
        if scans:
            self._move_values(whole, scan, "sum", 4)
        if work.interleaves:
            pitch = work.line * (4 + work.y_itemsize)
            self.script.receive(self.fifos.out, self._output("sum"), self.first * pitch, self.count * pitch)
        elif block:
            self._move_values(block, main, "y", work.y_itemsize)
        if block and block.writes_records:
            self._receive_records(block, main)
        if scale_bytes:
            self._receive_scales(scale_bytes)

    def _in_rounds(self, job: RowJob) -> RowJob:
        """Give each tile a round of its own, whose main pass takes no input."""
        work = self.work
        scan, main = job.scan._replace(tiles=1), job.main._replace(tiles=1, a_objects=0, b_objects=0)
        if "scales" not in work.outputs:  # The tables need hold only the rows of one tile.
            scan = scan._replace(tile_rows=0, tile_rest=0)
        return job._replace(scan=scan, main=main, rows=work.tile_rows, rounds=job.scan.tiles)

    def _times(self, call: RoutineCall, main: RowPass, held_bytes: int) -> int:
        """Count how often the core makes this call each time that it comes to it."""
        work = self.work
        if call not in work.made_calls:
            return 0
        if call.stage == Stage.HOLD and work.held:
            return work.held.inputs * held_bytes // OBJECT
        if call.routine == work.quantize and not main.record_objects:
            return 0
        return 1

    def _output(self, kind: str) -> int:
        return self.work.input_count + self.work.outputs.index(kind)

    def _is_one_run(self, block: ColumnBlock) -> bool:
        """Tell whether each transfer of the pass is one run. If not, it must be whole periods of lines."""
        return self.count == 1 or (self.work.is_packed(block.run) and block.run == self.work.line)

    def _pass(self, block: ColumnBlock, out_itemsize: int, out: int) -> RowPass:
        work, tile = self.work, self.work.tile
        left, width = self.count * block.run, block.run
        if block.run == work.line:
            left, width = min(left, self.values - self.first * work.line), work.width
        lines = self.count if self._is_one_run(block) else round_up(self.count, work.period)
        return RowPass(
            tiles=ceil_div(lines * block.run, tile),
            a_objects=tile * work.streams[0].itemsize // OBJECT,
            b_objects=tile * work.b_itemsize // OBJECT,
            out_objects=tile * out_itemsize // OBJECT if block.writes_y else 0,
            record_objects=tile // RECORD_VALUES * RECORD // RECORDS_OBJECT if block.writes_records else 0,
            left=left,
            width=width,
            tile_rows=tile // width,
            tile_rest=tile % width,
            out=out,
        )

    def _held_span(self, block: ColumnBlock | None) -> tuple[int, int]:
        """Give the offset and the length, in bytes, of what is sent of each held input."""
        held = self.work.held
        if not held or not block:
            return 0, 0
        if held.per_line:
            first, count = self.first * held.per_line, self.count * held.per_line
        else:
            first, count = block.first, min(block.columns, self.work.width)
        return first * held.itemsize, round_up(count * held.itemsize, OBJECT)

    def _move_values(self, block: ColumnBlock, trip: RowPass, output: str, out_itemsize: int) -> None:
        work, values = self.work, trip.tiles * self.work.tile

        def move(fifo: ObjectFifo, argument: int, stream: RowStream) -> None:
            offset = self.first * stream.pitch + block.first * stream.itemsize
            if self._is_one_run(block):
                self.script.send(fifo, argument, offset, values * stream.itemsize)
            else:
                lines = [(values // block.run, stream.pitch)]
                self.script.send(fifo, argument, offset, block.run * stream.itemsize, lines)

        if output == "sum" or not work.keeps_rows:
            for argument, stream in enumerate(work.streams):
                move(self.fifos.b if argument else self.fifos.a, argument, stream)
        if block.writes_y and not work.interleaves:
            move(self.fifos.out, self._output(output), RowStream(out_itemsize, work.line * out_itemsize))

    def _receive_records(self, block: ColumnBlock, trip: RowPass) -> None:
        """The matmuls want the first records of all lines, and then the second."""
        work, argument = self.work, self._output("records")
        offset = (block.first // RECORD_VALUES * work.lines + self.first) * RECORD
        nbytes = trip.tiles * trip.record_objects * RECORDS_OBJECT
        if work.lines == 1:
            self.script.receive(self.fifos.records, argument, offset, nbytes)
            return
        per_line = block.run // RECORD_VALUES
        dims = [(per_line, work.lines * RECORD), (self.count, RECORD)]
        self.script.receive(self.fifos.records, argument, offset, RECORD, dims)
        end = ceil_div(work.line, RECORD_VALUES) * work.lines * RECORD
        self._drop("records", end, nbytes - per_line * self.count * RECORD)

    def _receive_scales(self, nbytes: int) -> None:
        work = self.work
        covered = GROUP if work.has_group_scales else work.width  # values that share a scale
        offset = 4 * self.first * (work.line // covered)
        self.script.receive(self.fifos.records, self._output("scales"), offset, nbytes)
        self._drop("scales", 4 * self.values // covered, round_up(nbytes, RECORDS_OBJECT) - nbytes)

    def _drop(self, output: str, end: int, nbytes: int) -> None:
        """The rest of the last objects goes past the output's end, where each core has a place of its own."""
        if nbytes:
            offset = end + self.core * RECORDS_OBJECT
            self.script.receive(self.fifos.records, self._output(output), offset, nbytes)
