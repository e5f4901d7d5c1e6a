import math

import numpy as np

from iron.formats.dtypes import NAMES
from iron.formats.packing import round_up
from iron.operators.rows.routine import routine
from iron.operators.rows.steps import held
from iron.operators.rows.work import Stream, Work
from iron.program import Array


def design(x: Array, streams: tuple[Stream, ...], cos: Array) -> Work:
    """A core keeps the angles of a job's tokens. It takes as many values at a time as are aligned."""
    (tokens, heads, head), half = x.shape, cos.shape[1]
    angles, lines = held(cos, half), (tokens, heads * head)
    main = routine("rope", x=NAMES[x.dtype], limbs=angles.limbs, lanes=math.gcd(head, half, 32))
    return Work.over(lines, streams, held=angles, main=main, constants=(head, half), unbroken=head)


def spread_out(head: int, half: int) -> tuple[np.ndarray, np.ndarray]:
    """For a head that the kernel cannot take: each value's place in an aligned one, and the way back."""
    wide = round_up(half, 32)
    places = np.r_[:half, wide : wide + half, 2 * wide : 2 * wide + head - 2 * half]
    sources = np.full(1 << int(2 * wide + head - 2 * half - 1).bit_length(), -1)
    sources[places] = np.arange(head)
    return places.astype(np.int32), sources.astype(np.int32)
