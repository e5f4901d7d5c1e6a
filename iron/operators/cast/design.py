from iron.formats.dtypes import DTYPES, NAMES
from iron.operators.convert_fp8.design import factor_record
from iron.operators.rows.job import CONSTANTS
from iron.operators.rows.routine import routine
from iron.operators.rows.work import Stream, Work
from iron.program import Array


def design(x: Array, streams: tuple[Stream, ...], axes: int, wanted: str, factor: float) -> Work:
    """Values that stay as they are need no routine: the core's own copies move them."""
    given, itemsize = NAMES[x.dtype], DTYPES[wanted].itemsize
    main = None if (given, factor) == (wanted, 1) else routine("convert", x=given, y=wanted)
    words = tuple(factor_record(factor)[0, :CONSTANTS].tolist())
    return Work.over(x.shape, streams, axes, main=main, y_itemsize=itemsize, constants=words)
