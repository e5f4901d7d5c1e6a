from iron.formats.dtypes import NAMES
from iron.operators.rows.routine import routine
from iron.operators.rows.steps import held
from iron.operators.rows.work import Stream, Work
from iron.program import Array

ONE_TILE = 4096  # values that fit a core at once, whatever their dtype


def design(x: Array, streams: tuple[Stream, ...], cos: Array, lanes: int, unbroken: int) -> Work:
    """A core keeps the angles of a job's tokens."""
    (tokens, heads, head), half = x.shape, cos.shape[1]
    angles, lines = held(cos, half), (tokens, heads * head)
    main = routine("rope", x=NAMES[x.dtype], limbs=angles.limbs, lanes=lanes)
    return Work.over(lines, streams, held=angles, main=main, constants=(head, half), unbroken=unbroken)
