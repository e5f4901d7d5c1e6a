"""The public way for a user's own kernel to join the rows unit, where it takes no core from the matmuls."""

from pathlib import Path
from typing import Any

from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import one_of
from iron.formats.dtypes import DTYPES, NAMES, WIDE
from iron.operators.common.arrays import operand
from iron.operators.rows.task import RowsOperator, alike, declare, streamed
from iron.operators.rows.unit import RowRoutine
from iron.operators.rows.work import RowWork
from iron.program import Array, Plan


def elementwise(
    plan: Plan, op: RowsOperator, kernel: Path, *inputs: Any, dtype: str = "bf16", **defines: int
) -> Array:
    """Declare that the C++ file `kernel` maps one or two inputs of one shape to a result of `dtype`.

    The inputs may be bf16, f16 or f32. A further keyword, such as `terms=3`, is defined as IRON_TERMS.
    """
    if len(inputs) not in (1, 2) or not all(type(value) is int for value in defines.values()):
        raise IronTypeError("an elementwise kernel takes one or two inputs, and ints as its further keywords")
    if not Path(kernel).is_file():
        raise IronValueError(f"the kernel {str(kernel)!r} is not a file")
    first = operand(inputs[0], "the input", WIDE)
    arrays = [first, *(alike(each, "the second input", first, "the first") for each in inputs[1:])]
    y = plan.output(first.shape, DTYPES[one_of(dtype, "dtype", ("bf16", "f16", "f32"))])
    formats = {name: NAMES[each.dtype] for name, each in zip("ab", arrays, strict=False)}
    routine = RowRoutine(
        "own", (*formats.items(), ("y", dtype), *sorted(defines.items())), Path(kernel).absolute()
    )
    sources, streams = streamed(plan, *arrays)
    declare(plan, op, RowWork.over(first.shape, streams, main=routine, y_itemsize=y.itemsize), sources, (y,))
    return y
