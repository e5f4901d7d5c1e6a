"""A command of the rows unit. These are the structs of aie_kernels/include/iron/rows.h, word for word."""

from typing import NamedTuple

OBJECT = 2048
RECORD, RECORD_VALUES = 288, 256
RECORDS_OBJECT = 4 * RECORD
JOB_WORDS = 64
CONSTANTS = 5
A, B, _, RECORDS, _, SCALES = range(6)  # the cursors


class Pass(NamedTuple):
    """One trip through the inputs, in tiles. The objects are those of each tile."""

    tiles: int = 0
    a_objects: int = 0
    b_objects: int = 0
    out_objects: int = 0
    record_objects: int = 0
    left: int = 0
    width: int = 0
    tile_rows: int = 0
    tile_rest: int = 0
    out: int = 0


class Places(NamedTuple):
    """Offsets in the work area."""

    a: int
    b: int
    sum: int
    x: int
    y: int
    z: int
    records: int
    held: int
    lo: int
    first: int
    second: int


class Job(NamedTuple):
    scan: Pass
    main: Pass
    at: Places
    tile: int
    rows: int
    scale_objects: int
    constants: tuple[int, ...]

    def words(self) -> tuple[int, ...]:
        constants = (*self.constants, *[0] * (CONSTANTS - len(self.constants)))
        cursors = (*[0] * SCALES, self.at.first)
        words = (
            *self.scan,
            *self.main,
            *self.at,
            self.tile,
            self.rows,
            self.scale_objects,
            *constants,
            *cursors,
        )
        return (*words, *[0] * (JOB_WORDS - len(words)))


SCALE_OBJECTS_WORD = 2 * len(Pass._fields) + len(Places._fields) + 2
