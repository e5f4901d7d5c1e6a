from iron.formats.dtypes import DTYPES, NAMES
from iron.operators.rows.unit import RowRoutine, routine
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Array


def adding(a: Array, b: Array, wanted: str) -> RowRoutine:
    return routine("add", a=NAMES[a.dtype], b=NAMES[b.dtype], y=wanted)


def design(a: Array, b: Array, streams: tuple[RowStream, ...], wanted: str) -> RowWork:
    return RowWork.over(a.shape, streams, add=adding(a, b, wanted), y_itemsize=DTYPES[wanted].itemsize)
