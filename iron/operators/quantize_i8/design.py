from iron.formats.dtypes import NAMES
from iron.operators.rows.unit import routine
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Array


def design(x: Array, streams: tuple[RowStream, ...], group_size: int | None, records: bool) -> RowWork:
    """A row's scale takes a scan, so a row need not fit the core. `records` are what the matmuls take."""
    convert = routine("groups" if group_size else "codes", x=NAMES[x.dtype], records=int(records))
    scan = None if group_size else routine("peaks", x=NAMES[x.dtype])
    if records:
        return RowWork.over(x.shape, streams, outputs=("records",), scan=scan, quantize=convert)
    return RowWork.over(x.shape, streams, outputs=("y", "scales"), scan=scan, main=convert, y_itemsize=1)
