from iron.formats.dtypes import NAMES
from iron.operators.rows.unit import routine
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Array


def design(gate: Array, up: Array, streams: tuple[RowStream, ...], activation: str) -> RowWork:
    main = routine("glu", activation=activation, a=NAMES[gate.dtype], b=NAMES[up.dtype])
    return RowWork.over(gate.shape, streams, main=main)
