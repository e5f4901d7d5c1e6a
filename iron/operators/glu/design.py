from iron.formats.dtypes import NAMES
from iron.operators.rows.routine import routine
from iron.operators.rows.work import Stream, Work
from iron.program import Array


def design(gate: Array, up: Array, streams: tuple[Stream, ...], activation: str) -> Work:
    main = routine("glu", activation=activation, a=NAMES[gate.dtype], b=NAMES[up.dtype])
    return Work.over(gate.shape, streams, main=main)
