"""The core that interprets formulas: its instructions, its command, and its loop nest.

It sits beside a core of the rows unit, and shares that one's two inputs, since an image has few channels to
spare. Both see every object. The one whose step it is not *follows*: it takes each object and drops it.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from iron.dataflow import Buffer, Call, Int, Kernel, Loop, ObjectFifo, Rtp, Tile
from iron.dataflow.model import Acquire, Release, Statement
from iron.dataflow.patterns.wiring import Wiring, apply, commanded
from iron.operators.common.kernels import source

TILE = 1024  # values
VECTOR = 128  # bytes in 32 values of f32
RESULT_OBJECT = 1024  # bytes, which are a tile of bools
MOST_HELD = 8
MOST_INSTRUCTIONS = 54
WORK = 50176  # what the stack, the fifos, the command and 1 KB of globals leave of a core's 64 KB
_STACK = 2048

# A command begins with the words of the rows core. The last four of those say what that core follows.
ROWS_CORE_WORDS = 128
_COMMAND_WORDS = 512


class Followed(NamedTuple):
    """Counts the objects that go to the other core: some of b, and then some of a and b for each tile."""

    held_objects: int = 0
    tiles: int = 0
    a_objects: int = 0
    b_objects: int = 0


FOLLOWED_WORDS = len(Followed._fields)

# The rest of the classes mirror aie_kernels/generic/rows/interpreter.cc, word for word.

Storage = IntEnum("Storage", "SINGLE BRAIN HALF TRUTH", start=0)
STORAGES = {
    "float32": Storage.SINGLE,
    "bfloat16": Storage.BRAIN,
    "float16": Storage.HALF,
    "bool": Storage.TRUTH,
}


class Opcode(IntEnum):
    FILL = 0
    WIDEN = 1
    NARROW = 2
    ADD = 3
    MULTIPLY_ADD = 4
    CLOSE_MULTIPLY_ADD = 5
    RECIPROCAL = 6
    RSQRT = 7
    EXP2 = 8
    LOG2 = 9
    DECAY = 10
    TANH = 11
    SIGN_BITS = 12
    EXTREME = 13
    LESS = 14
    SELECT = 15
    COLUMNS = 16
    SPREAD = 17
    SUM = 18
    PEAK = 19


class Bytecode(NamedTuple):
    """One instruction. `out` and the operands are places in the work area, but `c` may be a number."""

    opcode: Opcode
    out: int
    a: int = 0
    b: int = 0
    c: Int = 0
    position: int = 0


class Transit(NamedTuple):
    """Says where objects go in the work area, or come from, and how many of their values count."""

    storage: int = 0
    place: int = 0
    values: int = 0
    done: int = 0


class FormulaCommand(NamedTuple):
    """One trip through the inputs. `first` runs once, on the tables, and `each_tile` on every tile."""

    inputs: Followed
    out_objects: int
    values: int
    rows: int
    constants_end: int
    out: Transit
    streams: Sequence[Transit]
    held: Sequence[Transit]
    first: Sequence[Bytecode]
    each_tile: Sequence[Bytecode]

    def words(self) -> list[Int]:
        ports = [self.out, *_padded(self.streams, 2), *_padded(self.held, MOST_HELD)]
        words: list[Int] = [0] * (ROWS_CORE_WORDS - FOLLOWED_WORDS)
        words += [*self.inputs, *Followed(), 1, *self.inputs, self.out_objects]
        words += [self.values, self.rows, self.constants_end, len(self.first), len(self.each_tile), 0]
        for fields in (*ports, *self.first, *self.each_tile):
            words += [int(word) if isinstance(word, IntEnum) else word for word in fields]
        return words


def _padded(ports: Sequence[Transit], count: int) -> list[Transit]:
    return [*ports, *[Transit()] * (count - len(ports))]


def following(command: Buffer, first_word: int, a: ObjectFifo, b: ObjectFifo) -> tuple[Statement, ...]:
    """Drop the other core's objects in the order in which it takes them, or each would wait for ever."""
    held_objects, tiles, a_objects, b_objects = (Rtp(command, first_word + i) for i in range(FOLLOWED_WORDS))
    drop_a, drop_b = (Acquire(a), Release(a)), (Acquire(b), Release(b))
    return Loop(held_objects, drop_b), Loop(tiles, (Loop(a_objects, drop_a), Loop(b_objects, drop_b)))


def add_interpreter(wiring: Wiring, tile: Tile, a: ObjectFifo, b: ObjectFifo, results: ObjectFifo) -> None:
    command = wiring.buffer("command", tile, 4 * _COMMAND_WORDS)
    work = wiring.buffer("work", tile, WORK)
    take, begin, run, give = (
        Kernel(f"formula_{name}", source("rows/interpreter")) for name in ("take", "begin", "tile", "give")
    )
    first_count = ROWS_CORE_WORDS + FOLLOWED_WORDS
    runs, held_objects, tiles, a_objects, b_objects, out_objects = (
        Rtp(command, first_count + i) for i in range(6)
    )
    each_tile = (
        Loop(a_objects, apply(take, a, command, work, 0)),
        Loop(b_objects, apply(take, b, command, work, 1)),
        Call(run, (command, work)),
        Loop(out_objects, apply(give, command, work, results)),
    )
    body = (
        Loop(held_objects, apply(take, b, command, work, 2)),
        Loop(runs, (Call(begin, (command, work)),)),
        Loop(tiles, each_tile),
    )
    followed = following(command, ROWS_CORE_WORDS, a, b) if len(a.consumers) > 1 else ()
    wiring.workers.append(commanded(tile, a, command, (*followed, *body), _STACK))
