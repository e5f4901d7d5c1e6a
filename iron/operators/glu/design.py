from iron.formats.dtypes import NAMES
from iron.operators.rows.unit import routine
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Array


def design(gate: Array, up: Array | None, streams: tuple[RowStream, ...], activation: str) -> RowWork:
    dtypes = {"a": NAMES[gate.dtype]} if up is None else {"a": NAMES[gate.dtype], "b": NAMES[up.dtype]}
    main = routine("glu", activation=activation.removeprefix("gelu_"), **dtypes)
    return RowWork.over(gate.shape, streams, main=main)
