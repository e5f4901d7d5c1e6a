from functools import partial

from iron.formats.dtypes import DTYPES, NAMES
from iron.operators.convert_fp8.design import factor_record
from iron.operators.rows.unit import CONSTANTS, routine
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Array, Plan
from iron.program.parameters import Computed, derive


def design(
    plan: Plan,
    x: Array,
    streams: tuple[RowStream, ...],
    axes: int,
    wanted: str,
    factor: float | Computed,
    infinity_to_nan: bool,
) -> RowWork:
    """Values that stay as they are need no routine: the core's own copies move them."""
    given, itemsize = NAMES[x.dtype], DTYPES[wanted].itemsize
    is_copy = given == wanted and factor == 1 and not infinity_to_nan
    main = None if is_copy else routine("convert", x=given, y=wanted)
    words = tuple(
        plan.parameter(derive(partial(_word, i, infinity_to_nan), factor)) for i in range(CONSTANTS)
    )
    return RowWork.over(x.shape, streams, axes, main=main, y_itemsize=itemsize, constants=words)


def _word(index: int, infinity_to_nan: bool, factor: float) -> int:
    return int(factor_record(factor, infinity_to_nan)[0, index])
