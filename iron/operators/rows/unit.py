"""The cores of the rows unit, and the one loop nest that they all run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from iron.dataflow import Call, Image, Kernel, Loop, ObjectFifo, Rtp, Tile
from iron.dataflow.model import Statement
from iron.dataflow.patterns.wiring import Grid, Wiring, apply, commanded
from iron.operators.common.kernels import source
from iron.operators.rows import job
from iron.operators.rows.job import JOB_WORDS, OBJECT, RECORDS_OBJECT, Pass
from iron.operators.rows.routine import OPERATIONS, Routine
from iron.program import Unit

STACK = 2560
WORK = 46848  # what the stack, the fifos, the command and 1 KB of globals leave of a core's 64 KB
_PROGRAM = 16 << 10
_COMMAND_WORDS = 2 * JOB_WORDS

# When a routine runs: on each object that is kept; on each tile of the scan, before and after its output is
# sent; once after the scan; or on each tile of the main pass.
STAGES = HOLD, SUM, SCAN, BETWEEN, MAIN = range(5)
Slot = tuple[int, Routine]


class Ports(NamedTuple):
    a: ObjectFifo  # also the commands
    b: ObjectFifo  # also what is kept
    out: ObjectFifo
    records: ObjectFifo  # or scales


@dataclass(frozen=True)
class RowsUnit(Unit):
    """After the job, a command has a word for each slot: how often its routine is called."""

    slots: frozenset[Slot]
    share = 1 / 32  # it gets the channels that the others leave

    @property
    def ordered(self) -> list[Slot]:
        return sorted(
            self.slots, key=lambda slot: (slot[0], list(OPERATIONS).index(slot[1].kind), slot[1].name)
        )

    @property
    def quantizes(self) -> bool:
        """Only then does it take a second output channel."""
        return any(routine.kind in ("groups", "codes") for _, routine in self.slots)

    @property
    def program_bytes(self) -> int:
        """An estimate, at 8 bytes an operation. The loop nest and the copies have 255, and each call 6."""
        routines = {routine for _, routine in self.slots}
        return 8 * (255 + 6 * len(self.slots) + sum(routine.operations for routine in routines))

    def share_among(self, units: Sequence[Unit]) -> float:
        """In prefill it has about a seventh of the matmuls' work."""
        return max((unit.share / 6.5 for unit in units if unit.takes_blocks), default=self.share)

    def image(self, grid: Grid) -> Image:
        return wired(self, grid)[0]

    def joined(self, other: Unit) -> "RowsUnit | None":
        if not isinstance(other, RowsUnit):
            return None
        both = RowsUnit(self.slots | other.slots)
        return both if both.program_bytes <= _PROGRAM else None


@cache
def wired(unit: RowsUnit, grid: Grid) -> tuple[Image, tuple[Ports, ...]]:
    wiring = Wiring(grid)
    cores = tuple(_add_core(wiring, unit, column) for column in range(grid.columns))
    return wiring.image("rows"), cores


def _add_core(wiring: Wiring, unit: RowsUnit, column: int) -> Ports:
    tile, shim = Tile.core(column, 0), Tile.shim(column)

    def fifo(name: str, producer: Tile, consumer: Tile, nbytes: int = OBJECT) -> ObjectFifo:
        wiring.fifos.append(ObjectFifo(f"{name}_{column}", producer, (consumer,), nbytes, bursts=True))
        return wiring.fifos[-1]

    a, b, out = fifo("a", shim, tile), fifo("b", shim, tile), fifo("out", tile, shim)
    records = fifo("records", tile, shim, RECORDS_OBJECT) if unit.quantizes else out
    command, work = wiring.buffer("command", tile, 4 * _COMMAND_WORDS), wiring.buffer("work", tile, WORK)
    begin, next_tile, take, give, give_records = (
        Kernel(f"rows_{name}", source("rows/move"))
        for name in ("begin", "next", "take", "give", "give_records")
    )

    def routines(stage: int, *objects: ObjectFifo) -> list[Statement]:
        return [
            Loop(Rtp(command, JOB_WORDS + i), apply(routine.kernel, *objects, work))
            for i, (when, routine) in enumerate(unit.ordered)
            if when == stage
        ]

    def quantized(objects: Rtp, cursor: int) -> list[Statement]:
        return [Loop(objects, apply(give_records, work, records, cursor))] if unit.quantizes else []

    def one_pass(number: int, before: list[Statement], after: list[Statement]) -> Loop:
        tiles, a_objects, b_objects, out_objects, record_objects = (
            Rtp(command, number * len(Pass._fields) + i) for i in range(5)
        )
        body = (
            Call(next_tile, (work, number)),
            Loop(a_objects, apply(take, a, work, job.A)),
            Loop(b_objects, apply(take, b, work, job.B)),
            *before,
            Loop(out_objects, apply(give, work, out)),
            *after,
        )
        return Loop(tiles, (*body, *quantized(record_objects, job.RECORDS)) if number else body)

    body = (
        Call(begin, (command, work)),
        *routines(HOLD, b),
        *([one_pass(0, routines(SUM), routines(SCAN))] if routines(SUM) or routines(SCAN) else []),
        *routines(BETWEEN),
        one_pass(1, routines(MAIN), []),
        *quantized(Rtp(command, job.SCALE_OBJECTS_WORD), job.SCALES),
    )
    wiring.workers.append(commanded(tile, a, command, body, STACK))
    return Ports(a, b, out, records)
