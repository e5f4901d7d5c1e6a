import math

from iron.formats.dtypes import NAMES
from iron.operators.add.design import adding
from iron.operators.rows.task import held, line_axes, streamed
from iron.operators.rows.unit import routine
from iron.operators.rows.work import RowWork
from iron.program import Array, Plan

_NONE = -1000  # the kernel's exponent of zero


def lanes_for(shape: tuple[int, ...]) -> int:
    """Heads of 80 values and their like get kernels that take 16 at a time. Other ragged rows are padded."""
    return 16 if len(shape) > 2 and shape[-1] % 32 == 16 and shape[-1] < 256 else 32


def design(
    plan: Plan, terms: tuple[Array, ...], weight: Array, values: int, eps: float
) -> tuple[RowWork, tuple[Array, ...]]:
    """A scan finds each row's root mean square, over `values`. The terms are then read, and added, again."""
    x, kept = terms[0], held(weight)
    add = adding(x, terms[1], "f32") if len(terms) > 1 else None
    options: dict[str, int | str] = {"x": "f32" if add else NAMES[x.dtype], "lanes": lanes_for(x.shape)}
    # Lines of several heads may not fit a core. The host then packs the heads, and each is a line.
    for axes, as_they_lie in ((line_axes(*terms), True), (1, False)):
        sources, streams = streamed(plan, *terms, axes=axes, as_they_lie=as_they_lie)
        work = RowWork.over(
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
    """Split a number into a mantissa of 24 bits and an exponent."""
    fraction, exponent = math.frexp(value)
    return (int(fraction * 2**24), exponent - 1) if value else (0, _NONE)
