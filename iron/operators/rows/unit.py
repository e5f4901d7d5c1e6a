"""A core of the rows unit: the routines that it may hold, the command that it obeys, and its loop nest.

A routine is a kernel of aie_kernels/generic/rows. The core copies one tile of values after another into its
work area, calls the routines that the command names, and copies the results out.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from iron.backends.host import size
from iron.dataflow import COLUMNS, Call, Device, Image, Int, Kernel, KernelSource, Loop, ObjectFifo, Rtp, Tile
from iron.dataflow.model import Statement
from iron.dataflow.patterns.wiring import Grid, Wiring, apply, commanded, wired_once
from iron.errors import DesignError
from iron.operators.common.kernels import source
from iron.operators.common.lazy import cached_property
from iron.operators.rows.interpreter import (
    FOLLOWED_WORDS,
    RESULT_OBJECT,
    ROWS_CORE_WORDS,
    Followed,
    add_interpreter,
    following,
)
from iron.program import Unit

OBJECT = 2048  # bytes in an object of values
RECORD, RECORD_VALUES = 288, 256  # bytes and values in a record of quantized activations
RECORDS_OBJECT = 4 * RECORD
STACK = 2560
WORK = 46848  # what the stack, the fifos, the command and 1 KB of globals leave of a core's 64 KB
JOB_WORDS = 64
CONSTANTS = 5

# These are the kernels, in the order in which those of one stage run. The numbers are the operations of each
# on AIE2, the longer of the two, with bf16, f32 and f16 inputs. tests/bench/test_size.py holds them true.
OPERATIONS = {
    "hold": (20, 36, 54),
    "add": (34, 38, 80),
    "trim": (33, 38, 33),
    "squares": (239, 285, 257),
    "peaks": (85, 88, 107),
    "roots": (58, 58, 58),
    "normalize": (96, 122, 102),
    "glu": (168, 221, 277),
    "rope": (125, 174, 224),
    "convert": (51, 79, 86),
    "own": (0, 0, 0),  # A user's kernel is compiled to count them.
    "groups": (214, 273, 273),
    "blocks": (76, 76, 76),  # It is for AIE2P alone.
    "codes": (131, 152, 95),
}
_UNALIGNED = 141  # RoPE takes so many more for runs that begin anywhere.
_OWN_OPERATIONS, _OWN_FUNCTIONS = 144, 6  # of the kernels that take the command and copy the objects


@dataclass(frozen=True)
class RowRoutine:
    """One kernel, specialised for its dtypes by the -D values in `options`. A user's own has a `path`."""

    kind: str
    options: tuple[tuple[str, int | str], ...]
    path: Path | None = None

    @property
    def name(self) -> str:
        if self.path:  # It must be a name in C++, and the same wherever the file is installed.
            digest = hashlib.sha256(repr((self.path.read_bytes(), self.options)).encode())
            return f"rows_own_{digest.hexdigest()[:12]}"
        return "_".join(["rows", self.kind, *(str(value) for _, value in self.options)])

    @property
    def operations(self) -> int:
        if self.path:
            return sum(size.operations(self.kernel.source, "npu1").values())
        with_bf16, with_f32, with_f16 = OPERATIONS[self.kind]
        inputs = {value for name, value in self.options if name != "y"}
        count = with_bf16
        if "f16" in inputs:
            count = with_f16
        elif "f32" in inputs:
            count = with_f32
        return count + _UNALIGNED if ("lanes", 1) in self.options else count

    @property
    def kernel(self) -> Kernel:
        plain = source(self.path or f"rows/{self.kind}", **dict(self.options))
        return Kernel(self.name, KernelSource(plain.path, (*plain.defines, ("IRON_NAME", self.name))))


def routine(kind: str, **options: int | str) -> RowRoutine:
    return RowRoutine(kind, tuple(options.items()))


def lanes_for(*lengths: int) -> int:
    """Count the values that a core can load at once from runs of these lengths, and stay aligned.

    An aligned load has at least 8, so 1 stands for runs that may begin anywhere.
    """
    lanes = math.gcd(32, *lengths)
    return lanes if lanes >= 8 else 1


class Stage(IntEnum):
    """Says when in a job a routine runs."""

    HOLD = 0  # on each object that the core keeps
    SUM = 1  # on each tile of the scan, before the scan's output is sent
    SCAN = 2  # on each tile of the scan, after that
    BETWEEN = 3  # once, after the scan
    MAIN = 4  # on each tile of the main pass


class RoutineCall(NamedTuple):
    """A place in the loop nest where a routine may be called."""

    stage: Stage
    routine: RowRoutine


# The next four classes mirror those of aie_kernels/include/iron/rows.h, word for word.


class RowCursor(IntEnum):
    """Names the places in the work area up to which objects have been copied."""

    A = 0
    B = 1
    OUT = 2
    RECORDS = 3
    HELD = 4
    SCALES = 5


class RowPass(NamedTuple):
    """One trip through the inputs, in tiles. The objects are counted for each tile."""

    tiles: int = 0
    a_objects: int = 0
    b_objects: int = 0
    out_objects: int = 0
    record_objects: int = 0
    left: int = 0  # real values, which may end inside the last tile
    width: int = 0  # values in a row
    tile_rows: int = 0  # whole rows in a tile
    tile_rest: int = 0  # and the values that it has besides
    out: int = 0  # the place that is sent


class Places(NamedTuple):
    """Gives the offset of each thing in the work area."""

    a: int
    b: int
    sum: int  # a + b
    x: int  # what is worked on
    y: int  # the result
    z: int  # what is quantized
    spare: int  # room for a copy of x, or x itself if it will be read again
    records: int
    held: int
    lo: int  # bytes from the first limbs of what is held to the second
    first: int  # two tables, with a word for each row
    second: int


class RowJob(NamedTuple):
    """The first half of a command, which tells a core all about some lines."""

    scan: RowPass
    main: RowPass
    at: Places
    tile: int
    rows: int
    scale_objects: int
    rounds: int  # of both passes
    constants: tuple[Int, ...]

    def words(self) -> list[Int]:
        cursors = [0] * len(RowCursor)
        cursors[RowCursor.SCALES] = self.at.first
        words: list[Int] = [*self.scan, *self.main, *self.at, self.tile, self.rows, self.scale_objects]
        words += [self.rounds, *_filled(self.constants, CONSTANTS)]
        return _filled([*words, *cursors], JOB_WORDS)


_SCALE_OBJECTS_WORD = 2 * len(RowPass._fields) + len(Places._fields) + 2
_ROUNDS_WORD = _SCALE_OBJECTS_WORD + 1
_SCAN_PASS, _MAIN_PASS = range(2)


def _filled(words: Sequence[Int], count: int) -> list[Int]:
    return [*words, *[0] * (count - len(words))]


@dataclass(frozen=True)
class RowsUnit(Unit):
    """Cores that hold some routines. The second half of a command says how often each call is made.

    With `formulas`, each has an interpreter beside it.
    """

    calls: frozenset[RoutineCall]
    formulas: bool = False
    has_routines: bool = True  # A unit for formulas alone needs no such core.
    share = 1 / 32  # it gets the channels that the others leave

    @property
    def ordered(self) -> list[RoutineCall]:
        kinds = list(OPERATIONS)
        return sorted(self.calls, key=lambda c: (c.stage, kinds.index(c.routine.kind), c.routine.name))

    @property
    def quantizes(self) -> bool:
        """Only a unit that quantizes takes a second output channel."""
        return any(call.routine.kind in ("groups", "codes") for call in self.calls)

    @cached_property
    def program_bytes(self) -> int:
        """Estimate the program of a core with the routines. The interpreter's is always the same."""
        routines = {call.routine for call in self.calls}
        nest = size.nest_operations(self.image(Grid("npu1", 1, 1)).workers[0])
        operations = nest + _OWN_OPERATIONS + sum(routine.operations for routine in routines)
        return size.estimated_bytes(operations, _OWN_FUNCTIONS + len(routines))

    def command(self, job: RowJob, times: Sequence[int], followed: Followed) -> list[Int]:
        """Make a command. `times` has a count for each of the `ordered` calls."""
        words = [*job.words(), *times]
        return [*_filled(words, ROWS_CORE_WORDS), *followed] if self.formulas else words

    def share_among(self, units: Sequence[Unit]) -> float:
        """In prefill it has about a seventh of the matmuls' work, or a tenth with only the light routines."""
        is_heavy = any(call.routine.kind in ("glu", "groups", "codes", "own") for call in self.calls)
        part = 6.5 if is_heavy or self.formulas else 10
        return max((unit.share / part for unit in units if unit.takes_blocks), default=self.share)

    def image(self, grid: Grid) -> Image:
        return wired(self, grid).image

    def joined(self, other: Unit) -> "RowsUnit | None":
        if not isinstance(other, RowsUnit):
            return None
        both = RowsUnit(
            self.calls | other.calls, self.formulas or other.formulas, self.has_routines or other.has_routines
        )
        return both if both in (self, other) or both.program_bytes <= size.PROGRAM_BYTES else None


class RowFifos(NamedTuple):
    """The fifos between DRAM and one core."""

    a: ObjectFifo  # also the commands
    b: ObjectFifo  # also what is held
    out: ObjectFifo
    records: ObjectFifo  # or scales
    results: ObjectFifo  # of the interpreter


class WiredRows(NamedTuple):
    image: Image
    cores: tuple[RowFifos, ...]


@wired_once
def wired(unit: RowsUnit, grid: Grid) -> WiredRows:
    wiring = Wiring(grid)
    cores = tuple(_add_column(wiring, unit, column) for column in range(grid.columns))
    columns = 1 + max(fifos.results.consumers[0].column for fifos in cores)
    if columns > COLUMNS[grid.target]:
        raise DesignError(f"the rows unit needs more than the DMA channels of {grid.target}")
    name = "rows"
    if unit.formulas:
        name = "rows_and_formulas" if unit.has_routines else "formulas"
    return WiredRows(replace(wiring.image(name), device=Device(grid.target, columns)), cores)


def _add_column(wiring: Wiring, unit: RowsUnit, column: int) -> RowFifos:
    has_both = unit.formulas and unit.has_routines
    shim, tiles = Tile.shim(column), tuple(Tile.core(column, i) for i in range(2 if has_both else 1))

    def fifo(name: str, producer: Tile, *consumers: Tile, nbytes: int = OBJECT) -> ObjectFifo:
        wiring.fifos.append(ObjectFifo(f"{name}_{column}", producer, consumers, nbytes, bursts=unit.formulas))
        return wiring.fifos[-1]

    a, b = fifo("a", shim, *tiles), fifo("b", shim, *tiles)
    if not unit.has_routines:
        results = fifo("results", tiles[0], shim, nbytes=RESULT_OBJECT)
        add_interpreter(wiring, tiles[0], a, b, results)
        return RowFifos(a, b, results, results, results)
    out = fifo("out", tiles[0], shim)
    records = fifo("records", tiles[0], shim, nbytes=RECORDS_OBJECT) if unit.quantizes else out
    fifos = RowFifos(a, b, out, records, out)
    _add_core(wiring, unit, tiles[0], fifos)
    if has_both:
        # A shim has two outputs. A third stream leaves by a column beyond the unit's own.
        way_out = Tile.shim(wiring.grid.columns + column // 2) if unit.quantizes else shim
        fifos = fifos._replace(results=fifo("results", tiles[1], way_out, nbytes=RESULT_OBJECT))
        add_interpreter(wiring, tiles[1], a, b, fifos.results)
    return fifos


def _add_core(wiring: Wiring, unit: RowsUnit, tile: Tile, fifos: RowFifos) -> None:
    a, b, out, records, _ = fifos
    command = wiring.buffer("command", tile, 4 * ROWS_CORE_WORDS)
    work = wiring.buffer("work", tile, WORK)

    def own(name: str) -> Kernel:
        return Kernel(f"rows_{name}", source("rows/move"))

    def routines(stage: Stage, *objects: ObjectFifo) -> list[Statement]:
        return [
            Loop(Rtp(command, JOB_WORDS + i), apply(call.routine.kernel, *objects, work))
            for i, call in enumerate(unit.ordered)
            if call.stage == stage
        ]

    def give_records(objects: Rtp, cursor: RowCursor) -> list[Statement]:
        if not unit.quantizes:
            return []
        return [Loop(objects, apply(own("give_records"), work, records, int(cursor)))]

    def count(number: int, field: str) -> Rtp:
        return Rtp(command, number * len(RowPass._fields) + RowPass._fields.index(field))

    def one_pass(number: int, before_output: list[Statement], after_output: list[Statement]) -> Loop:
        body = (
            Call(own("next"), (work, number)),
            Loop(count(number, "a_objects"), apply(own("take"), a, work, int(RowCursor.A))),
            Loop(count(number, "b_objects"), apply(own("take"), b, work, int(RowCursor.B))),
            *before_output,
            Loop(count(number, "out_objects"), apply(own("give"), work, out)),
            *after_output,
        )
        return Loop(count(number, "tiles"), body)

    passes: list[Statement] = []
    if routines(Stage.SUM) or routines(Stage.SCAN):
        passes.append(one_pass(_SCAN_PASS, routines(Stage.SUM), routines(Stage.SCAN)))
    passes += routines(Stage.BETWEEN)
    quantized = give_records(count(_MAIN_PASS, "record_objects"), RowCursor.RECORDS)
    passes.append(one_pass(_MAIN_PASS, routines(Stage.MAIN), quantized))
    body: list[Statement] = [Call(own("begin"), (command, work)), *routines(Stage.HOLD, b)]
    body.append(Loop(Rtp(command, _ROUNDS_WORD), tuple(passes)))
    body += give_records(Rtp(command, _SCALE_OBJECTS_WORD), RowCursor.SCALES)
    if unit.formulas:
        body += following(command, ROWS_CORE_WORDS - FOLLOWED_WORDS, a, b)
    wiring.workers.append(commanded(tile, a, command, tuple(body), STACK))
