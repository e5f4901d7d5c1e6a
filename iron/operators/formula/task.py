"""A formula's step on the rows unit: how its values are shared out, and its commands and transfers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import zip_longest

from iron.dataflow import Design, ObjectFifo
from iron.dataflow.device import QUEUE_DEPTH, WORD
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid
from iron.formats.packing import ceil_div, round_up
from iron.operators.formula.assemble import Arrival, FormulaWork, Operand, Trip, Use
from iron.operators.rows.interpreter import (
    RESULT_OBJECT,
    STORAGES,
    TILE,
    Followed,
    FormulaCommand,
    Transit,
)
from iron.operators.rows.unit import OBJECT, RowFifos, RowsUnit, wired
from iron.program import Task, Unit

_CORE_VALUES = 2 * TILE  # Fewer are not worth a further core.
_REREAD_VALUES = 1 << 17  # What is read on several trips should stay in a CPU's cache meanwhile.


@dataclass(frozen=True)
class FormulaTask(Task):
    """Its outputs are the result, and a place for the rest of the last objects, which nobody reads."""

    grids: tuple[Grid, ...]
    work: FormulaWork
    unit = RowsUnit(frozenset(), formulas=True, has_routines=False)

    def design(self, unit: Unit, grid: Grid) -> Design:
        assert isinstance(unit, RowsUnit)
        return _design(self.work, unit, grid)

    def most_cycles(self, nbytes: int) -> float:
        return nbytes + self.work.size * sum(len(trip.each_tile) for trip in self.work.trips)

    def sample(self, values: Sequence[int]) -> "FormulaTask":
        """Take a whole wave of jobs, since the last tile of each is short."""
        size = min(self.work.size, round_up(self.grids[0].columns * _REREAD_VALUES, self.work.granule))
        return replace(self, work=replace(self.work, size=size))


@lru_cache(maxsize=1024)
def _design(work: FormulaWork, unit: RowsUnit, grid: Grid) -> Design:
    """Jobs go out in waves of one for each core. A channel queues few transfers, so a wave has parts."""
    image, cores = wired(unit, grid)
    cores = cores[: max(work.size // _CORE_VALUES, 1)]
    count = values_of_a_job(work, len(cores))
    firsts = range(0, work.size, count)
    script = Script()
    for wave in range(0, len(firsts), len(cores)):
        jobs = [
            _FormulaJob(script, work, cores[core], core, first, min(count, work.size - first)).parts()
            for core, first in enumerate(firsts[wave : wave + len(cores)])
        ]
        for _ in zip_longest(*jobs):
            script.wait()
        script.end_wave()
    return Design(image, script.sequence(len(work.operands) + 2))


def values_of_a_job(work: FormulaWork, cores: int) -> int:
    """Share the values evenly among the jobs of the fewest waves, in whole tiles where that is no loss."""
    most = work.most
    if len(work.trips) > 1:
        most = min(most, round_up(_REREAD_VALUES, work.granule))
    waves = ceil_div(work.size, most * cores)
    share = ceil_div(work.size, waves * cores)
    in_tiles = round_up(share, math.lcm(work.granule, TILE))
    return in_tiles if in_tiles <= min(most, share + TILE) else min(round_up(share, work.granule), most)


_Send = Callable[..., None]


@dataclass
class _FormulaJob:
    """Queues `count` values from `first` on one core."""

    script: Script
    work: FormulaWork
    fifos: RowFifos
    core: int
    first: int
    count: int

    def parts(self) -> Iterator[None]:
        """Queue each trip, and yield wherever all that is queued must be awaited."""
        work = self.work
        for number, trip in enumerate(work.trips):
            held = work.held if number == 0 else ()
            is_last = number == len(work.trips) - 1
            streams = [self._stream(each) for each in trip.streams]
            to_a, to_b = [*streams, [], []][:2]
            to_b = [*map(self._held, held), *to_b]
            self.script.command(
                self.fifos.a, self._command(trip, held, is_last).words(), token=not (to_a or is_last)
            )
            while len(to_b) > QUEUE_DEPTH:
                early = min(QUEUE_DEPTH, len(to_b) - len(streams[1:] and streams[1]))
                _queue(to_b[:early], self.fifos.b, token=True)
                del to_b[:early]
                yield
            # Without an output to await, the inputs themselves say when they have left.
            _queue(to_a, self.fifos.a, token=not is_last)
            _queue(to_b, self.fifos.b, token=not is_last)
            if is_last:
                self._receive()
            yield

    @property
    def _rows(self) -> int:
        return self.count // self.work.width if self.work.width else 0

    def _command(self, trip: Trip, held: tuple[Arrival, ...], is_last: bool) -> FormulaCommand:
        work = self.work
        gives_table = is_last and work.gives_rows
        objects = [TILE * work.operands[each.operand].dtype.itemsize // OBJECT for each in trip.streams]
        held_objects = sum(self._held_span(each)[1] for each in held) // OBJECT
        inputs = Followed(held_objects, 1 if gives_table else ceil_div(self.count, TILE), *objects)
        out_values = self._rows if gives_table else TILE
        return FormulaCommand(
            inputs,
            out_objects=ceil_div(out_values * work.dtype.itemsize, RESULT_OBJECT) if is_last else 0,
            values=self.count,
            rows=self._rows,
            constants_end=work.constants_end,
            out=Transit(STORAGES[work.dtype.name], work.out, out_values),
            streams=[self._transit(each, TILE) for each in trip.streams],
            held=[self._transit(each, self._held_values(work.operands[each.operand])[1]) for each in held],
            first=trip.first,
            each_tile=trip.each_tile,
        )

    def _transit(self, loaded: Arrival, values: int) -> Transit:
        return Transit(STORAGES[self.work.operands[loaded.operand].dtype.name], loaded.place, values)

    def _held_values(self, operand: Operand) -> tuple[int, int]:
        """Return the first value of a held input that this job needs, and how many."""
        if operand.use is Use.VALUES:
            return self.first, self.count
        if operand.use is Use.ROWS:
            return self.first // self.work.width, self._rows
        return 0, operand.size

    def _held_span(self, loaded: Arrival) -> tuple[int, int]:
        operand = self.work.operands[loaded.operand]
        first, count = self._held_values(operand)
        return first * operand.dtype.itemsize, round_up(count * operand.dtype.itemsize, OBJECT)

    def _held(self, loaded: Arrival) -> _Send:
        offset, nbytes = self._held_span(loaded)
        return partial(self.script.send, argument=loaded.operand, offset=offset, length=nbytes)

    def _stream(self, loaded: Arrival) -> list[_Send]:
        """List the transfers of a stream. Junk fills its last tile."""
        operand = self.work.operands[loaded.operand]
        itemsize, send = operand.dtype.itemsize, partial(self.script.send, argument=loaded.operand)
        whole = round_up(self.count, TILE) * itemsize
        if operand.use is Use.COLUMNS:
            values = partial(
                send, offset=0, length=operand.size * itemsize, repeat=self.count // operand.size
            )
        elif operand.run:
            offset, runs = self.first // operand.run * operand.pitch, self.count // operand.run
            values = partial(send, offset=offset, length=operand.run * itemsize, dims=[(runs, operand.pitch)])
        else:
            return [partial(send, offset=self.first * itemsize, length=whole)]
        junk = whole - self.count * itemsize
        return [values, partial(send, offset=0, length=junk)] if junk else [values]

    def _receive(self) -> None:
        work, itemsize = self.work, self.work.dtype.itemsize
        first, count, whole = self.first, self.count, round_up(self.count, TILE) * itemsize
        if work.gives_rows:
            first, count = first // work.width, self._rows
            whole = round_up(count * itemsize, RESULT_OBJECT)
        nbytes, result = round_up(count * itemsize, WORD), len(work.operands)
        self.script.receive(self.fifos.results, result, first * itemsize, nbytes)
        if whole > nbytes:
            self.script.receive(self.fifos.results, result + 1, self.core * 4 * TILE, whole - nbytes)


def _queue(transfers: list[_Send], fifo: ObjectFifo, token: bool) -> None:
    for number, send in enumerate(transfers, 1):
        send(fifo, token=token and number == len(transfers))
