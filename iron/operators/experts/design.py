"""The chosen experts as one step of the matmul's cores: a product each, with no pause between them."""

from collections.abc import Sequence
from dataclasses import replace

from iron.dataflow.expression import Int
from iron.dataflow.patterns.wiring import Grid
from iron.operators.matmul.design import matmul_task, strided
from iron.operators.matmul.layout import WeightInfo
from iron.operators.matmul.unit import Activations
from iron.program import Array, Plan


def declare(
    plan: Plan,
    grids: Sequence[Grid],
    x: Array,
    activations: Activations,
    is_shared: bool,
    weights: WeightInfo,
    stack: Array,
    chosen: Sequence[Int],
    y: Array,
) -> None:
    """x is as kernels take it. y has T rows for each expert, and so has x unless it `is_shared`."""
    rows = len(y) // len(chosen)
    x, x_strides = strided(plan, x, activations, weights)
    task = matmul_task(grids, x_strides, activations, weights, stack[0], y[:rows])
    first, *later = (
        replace(
            task.product,
            x_offset=0 if is_shared else at * rows * x_strides[0],
            w_offset=expert * stack[0].nbytes,
            y_offset=at * rows * task.product.y_pitch,
        )
        for at, expert in enumerate(chosen)
    )
    plan.step(replace(task, product=first, later=tuple(later)), inputs=(x, stack), outputs=(y,))
