"""Declaring steps on the rows unit."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from iron.dataflow import COLUMNS
from iron.dataflow.device import MAX_COUNT, MAX_STRIDE
from iron.dataflow.patterns.wiring import Grid
from iron.errors import DesignError, IronValueError
from iron.formats.dtypes import NAMES, WIDE
from iron.formats.packing import ceil_div
from iron.limits import MAX_HEAD
from iron.operators.common.arrays import operand
from iron.operators.common.base import Operator
from iron.operators.rows.routine import routine
from iron.operators.rows.task import RowsTask
from iron.operators.rows.unit import RowsUnit
from iron.operators.rows.work import Held, Stream, Work
from iron.program import Array, Plan


class RowsOperator(Operator):
    """A core takes both of its column's inputs, so there is one in each."""

    default_channels: ClassVar[int] = 1
    max_channels: ClassVar[int] = 1


def declare(plan: Plan, op: Any, work: Work, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
    """`op` may also be a matmul, whose tiling is then not meant for this unit."""
    if not work.lines * work.line:
        return
    grids = tuple(Grid(op.target, n, 1) for n in (8, 4, 2, 1) if n <= COLUMNS[op.target])
    if isinstance(op, RowsOperator):
        work, grids = replace(work, least_tile=op.tile_size or 1), op.grids
    if not work.flattened().most_lines:
        raise DesignError(f"a tile of {work.tile:,} values does not fit a core; choose a smaller tile_size")
    plan.step(RowsTask(RowsUnit(work.slots), grids, work), inputs=inputs, outputs=outputs)


def line_axes(*arrays: Array) -> int:
    """2 if the rows of one lie side by side in wider lines, as the heads of q do in a fused qkv. Else 1."""
    heads = (x.where for x in arrays if x.ndim > 2 and x.shape[-1] <= MAX_HEAD)
    return 1 + any(x.strides[-3] != x.shape[-2] * x.strides[-2] for x in heads)


def streamed(
    plan: Plan, *arrays: Array, axes: int = 1, as_they_lie: bool = True
) -> tuple[tuple[Array, ...], tuple[Stream, ...]]:
    """As lines of their last `axes` axes. The host packs those only if the DMA cannot stride over them."""
    sources, streams = [], []
    for x in arrays:
        nbytes = math.prod(x.shape[-axes:]) * x.dtype.itemsize
        source, pitch = plan.pitched(x, axes) if as_they_lie and x.size and _strides(nbytes) else (x, nbytes)
        sources.append(source if 0 < pitch <= MAX_STRIDE else x)
        streams.append(Stream(x.dtype.itemsize, pitch if 0 < pitch <= MAX_STRIDE else nbytes))
    return tuple(sources), tuple(streams)


def _strides(nbytes: int) -> bool:
    """A strided line must be a few equal runs of words."""
    words, rest = divmod(nbytes, 4)
    return not rest and any(words % run == 0 for run in range(ceil_div(words, MAX_COUNT), MAX_COUNT + 1))


def held(values: Array, per_line: int = 0) -> Held:
    name = NAMES[values.dtype]
    return Held(routine("hold", x=name), values.dtype.itemsize, 1 if name == "bf16" else 2, per_line)


def alike(value: Any, name: str, other: Array, other_name: str) -> Array:
    """A second operand, which must have the shape of the first."""
    array = operand(value, name, WIDE)
    if array.shape != other.shape:
        raise IronValueError(
            f"{name} must have the shape of {other_name}, {other.shape}, but has {array.shape}"
        )
    return array
