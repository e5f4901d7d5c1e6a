"""Declaring the steps of one product."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from iron.dataflow.device import MAX_STRIDE
from iron.dataflow.patterns.matmul import GEMV_ROWS, Product, used_grid
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import I32, NAMES
from iron.formats.packing import ceil_div, round_up
from iron.operators.matmul.design import X_BYTES, Activations, MatmulTask, MatmulUnit, most_routines, routine
from iron.operators.matmul.layout import SLICE, SLICES, STRIP, Layout
from iron.operators.rows.forms import MOST_ROWS
from iron.program import Array, Plan


class Weights(NamedTuple):
    """All that a plan needs to know of them, but their bytes."""

    layout: Layout
    shape: tuple[int, int]
    slices: int
    has_bias: bool = False
    any_width: bool = True  # GGUF's blocks are whole slices


def declare(
    plan: Plan,
    grids: Sequence[Grid],
    x: Array,
    activations: Activations,
    convert: Callable[[Array], Array],
    weights: Weights,
    slabs: Sequence[Array],
    y: Array,
) -> None:
    """`convert` gives some rows of x [M, K] as the kernels take them. y is [M, N]."""
    rows, n = y.shape
    if not rows * n:
        return
    if x.shape[1] == 0 or (x.shape[1] % SLICE and activations in ("bf16", "plain")):
        x = plan.padded(x, weights.slices * SLICE)
    if rows > 1 and n % STRIP:
        y = plan.cropped(y, round_up(n, STRIP))
    for first in range(0, rows, MOST_ROWS):
        block = slice(first, min(first + MOST_ROWS, rows))
        source, done = convert(x[block]), 0
        for slab in slabs:
            done += _step(plan, grids, source, activations, weights, slab, y[block], done)


def _step(
    plan: Plan,
    grids: Sequence[Grid],
    x: Array,
    activations: Activations,
    weights: Weights,
    slab: Array,
    y: Array,
    first_strip: int,
) -> int:
    """Gives the number of its strips."""
    layout, (rows, n), x_bytes = weights.layout, y.shape, X_BYTES[activations]
    is_plain = layout.order == "rows"
    gemm = rows > GEMV_ROWS or is_plain
    if activations in ("row", "slice"):
        x_strides = x_bytes, rows * x_bytes
    else:
        x, pitch = plan.pitched(x)
        x_strides = pitch, x_bytes
    y_pitch = round_up(n, STRIP) * y.dtype.itemsize
    has_channel_scales = layout.scales == "channel"
    has_integer_sums = has_channel_scales and activations != "slice"
    whole, rest = divmod(weights.slices, SLICES)
    product = Product(
        routine=routine(layout, activations, gemm),
        slices=weights.slices,
        flags=(weights.has_bias, activations == "row", has_channel_scales, has_integer_sums),
        rows=rows,
        records=whole + bool(rest or weights.has_bias),
        strips=ceil_div(slab.shape[0], STRIP) if is_plain else slab.shape[0],
        x_strides=x_strides,
        strip_bytes=slab.shape[1] * (STRIP if is_plain else 1),
        y_offset=first_strip * STRIP * y.dtype.itemsize,
        y_pitch=y_pitch,
        w_pitch=slab.shape[1] * is_plain,
    )
    output = "int32" if y.dtype == I32 else NAMES[y.dtype]
    most = most_routines(grids[0].target, activations, gemm)
    unit = MatmulUnit(gemm, x_bytes, output, frozenset([product.routine]), most)
    used = dict.fromkeys(used_grid(grid, gemm and y_pitch <= MAX_STRIDE) for grid in grids)
    plan.step(MatmulTask(unit, tuple(used), product), inputs=(x, slab), outputs=(y,))
    return product.strips
