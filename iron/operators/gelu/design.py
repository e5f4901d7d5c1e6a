from iron.operators.glu.design import design as gated
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Array


def design(x: Array, streams: tuple[RowStream, ...], approximate: bool) -> RowWork:
    """It is GLU's routine, with nothing to multiply by."""
    return gated(x, None, streams, "gelu" if approximate else "gelu_erf")
