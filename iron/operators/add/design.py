from iron.formats.dtypes import DTYPES, NAMES
from iron.operators.rows.routine import Routine, routine
from iron.operators.rows.work import Stream, Work
from iron.program import Array


def adding(a: Array, b: Array, wanted: str) -> Routine:
    return routine("add", a=NAMES[a.dtype], b=NAMES[b.dtype], y=wanted)


def design(a: Array, b: Array, streams: tuple[Stream, ...], wanted: str) -> Work:
    return Work.over(a.shape, streams, add=adding(a, b, wanted), y_itemsize=DTYPES[wanted].itemsize)
