"""The steps of a product in block floats. Each has a portable twin in int8, on the same arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iron.dataflow.patterns.wiring import Grid
from iron.formats.packing import round_up
from iron.operators.forms.blocks import MOST_PITCH, ROW_GRANULE, in_blocks
from iron.operators.forms.records import MOST_ROWS
from iron.operators.matmul.design import gemv_rows, matmul_task
from iron.operators.matmul.layout import SLICE, WeightInfo
from iron.operators.rows.unit import RECORD
from iron.program import Array, Plan


def takes_blocks(target: str, x: Array, y: Array) -> bool:
    """Tell whether the product of bf16 x [M, K] can be in block floats."""
    rows, k = x.shape
    if target != "npu2" or rows <= gemv_rows("slice") or not y.size or not k or k % SLICE:
        return False
    return max(x.where.strides[0], k * x.itemsize, y.where.strides[0]) <= MOST_PITCH


def declare(
    plan: Plan,
    op: Any,
    grids: Sequence[Grid],
    x: Array,
    weights: WeightInfo,
    slabs: Sequence[Array],
    y: Array,
) -> None:
    for first in range(0, len(x), MOST_ROWS):
        block = slice(first, min(first + MOST_ROWS, len(x)))
        blocks, rows, first_strip = in_blocks(plan, op, x[block], weights.any_width), block.stop - first, 0
        whole = round_up(rows, ROW_GRANULE)  # The rows past the end are junk, and are dropped.
        for slab in slabs:
            int8 = matmul_task(grids, (RECORD, rows * RECORD), "slice", weights, slab, y[block], first_strip)
            own = int8.format._replace(activations="block")
            task = replace(
                int8,
                unit=replace(int8.unit, formats=frozenset([own])),
                format=own,
                product=replace(int8.product, rows=whole, x_strides=(RECORD, whole * RECORD)),
                in_int8=int8,
            )
            plan.step(task, inputs=(blocks, slab), outputs=(y[block],))
            first_strip += slab.shape[0]
