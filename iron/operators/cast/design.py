from iron.formats.dtypes import DTYPES, NAMES
from iron.operators.convert_fp8.design import factor_record
from iron.operators.rows.unit import CONSTANTS, routine
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Array


def design(x: Array, streams: tuple[RowStream, ...], axes: int, wanted: str, factor: float) -> RowWork:
    """Values that stay as they are need no routine: the core's own copies move them."""
    given, itemsize = NAMES[x.dtype], DTYPES[wanted].itemsize
    is_copy = given == wanted and factor == 1
    main = None if is_copy else routine("convert", x=given, y=wanted)
    words = tuple(factor_record(factor)[0, :CONSTANTS].tolist())
    return RowWork.over(x.shape, streams, axes, main=main, y_itemsize=itemsize, constants=words)
