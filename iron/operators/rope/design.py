from iron.formats.dtypes import NAMES
from iron.operators.rows.task import held
from iron.operators.rows.unit import routine
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Array

ONE_TILE = 4096  # values that fit a core at once, whatever their dtype


def design(x: Array, streams: tuple[RowStream, ...], cos: Array, lanes: int, unbroken: int) -> RowWork:
    """A core keeps the angles of a job's tokens."""
    tokens, heads, head = x.shape
    half = cos.shape[1]
    angles, lines = held(cos, half), (tokens, heads * head)
    main = routine("rope", x=NAMES[x.dtype], limbs=angles.limbs, lanes=lanes)
    return RowWork.over(lines, streams, held=angles, main=main, constants=(head, half), unbroken=unbroken)
