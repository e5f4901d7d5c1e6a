import math

from iron.formats.dtypes import NAMES
from iron.formats.packing import round_up
from iron.operators.add.design import adding
from iron.operators.rows.routine import lanes_for, routine
from iron.operators.rows.steps import held, line_axes, streamed
from iron.operators.rows.work import Work
from iron.program import Array, Plan

_NONE = -1000  # the kernel's exponent of zero
_MOST_RAGGED = 2048  # beside such a weight, the tables have room for all the rows up to a tile's end


def taken_width(x: Array) -> int:
    """Rows lie end to end in the tiles. Where there are several, long or odd ones are padded."""
    values = x.shape[-1]
    return (
        values if x.size == values or (values <= _MOST_RAGGED and values % 2 == 0) else round_up(values, 32)
    )


def design(
    plan: Plan, terms: tuple[Array, ...], weight: Array, values: int, eps: float
) -> tuple[Work, tuple[Array, ...]]:
    """A scan finds each row's root mean square, over `values`. The terms are then read, and added, again."""
    x, kept = terms[0], held(weight)
    add = adding(x, terms[1], "f32") if terms[1:] else None
    options: dict[str, int | str] = {"x": "f32" if add else NAMES[x.dtype], "lanes": lanes_for(values)}
    for axes, as_they_lie in ((line_axes(*terms), True), (1, False)):
        sources, streams = streamed(plan, *terms, axes=axes, as_they_lie=as_they_lie)
        work = Work.over(
            x.shape,
            streams,
            axes,
            outputs=("y", "sum") if add else ("y",),
            held=kept,
            add=add,
            scan=routine("squares", **options),
            between=routine("roots"),
            main=routine("normalize", **options, limbs=kept.limbs),
            constants=(*_wide(1 / values), *_wide(eps)),
        )
        if work.most_lines:
            break
    return work, (*sources, weight)


def _wide(value: float) -> tuple[int, int]:
    """A mantissa of 24 bits, and an exponent."""
    fraction, exponent = math.frexp(value)
    return (int(fraction * 2**24), exponent - 1) if value else (0, _NONE)
