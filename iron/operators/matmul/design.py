"""The steps of one product. A GEMV takes a few rows, and a GEMM more."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from iron.dataflow import Design
from iron.dataflow.device import MAX_STRIDE
from iron.dataflow.patterns.matmul import BAND_ROWS, MOST_CORE_ROWS, Product, matmul_design, used_grid
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import I32, NAMES
from iron.formats.packing import ceil_div, round_up
from iron.limits import MAX_ELEMENTS, check_limit
from iron.operators.forms.records import MOST_ROWS
from iron.operators.matmul.layout import SLICE, SLICES, STRIP, WeightInfo
from iron.operators.matmul.unit import Activations, MatmulFormat, MatmulUnit, host_spec, spec
from iron.program import Array, Plan, Task, Unit

_SAMPLE_VALUES = 1 << 16  # of x


def gemv_rows(activations: Activations) -> int:
    """Count the most rows that a GEMV takes. Where it has no kernel for a band, a GEMM is faster from 3."""
    return BAND_ROWS if activations in ("bf16", "slice") else 2


def output(plan: Plan, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, Array]:
    """Return the result, and the rows [M, N or more] that the steps write.

    Cores write whole strips. So the rows of a result lie whole strips apart, where the next step reads them.
    """
    rows, n = prod(shape[:-1]), shape[-1]
    if rows <= 1 or n % STRIP == 0:
        y = plan.output(shape, dtype)
        return y, y.reshape(rows, n)
    check_limit("the size of the result", rows * n, MAX_ELEMENTS)
    wider = plan.scratch((*shape[:-1], round_up(n, STRIP)), dtype)
    return wider[..., :n], wider.reshape(rows, -1)


def declare(
    plan: Plan,
    grids: Sequence[Grid],
    x: Array,
    activations: Activations,
    convert: Callable[[Array], Array],
    weights: WeightInfo,
    slabs: Sequence[Array],
    y: Array,
) -> None:
    """Add the steps of y [M, N] = x [M, K] @ weights.T. `convert` gives rows of x as kernels take them."""
    if y.size == 0:
        return
    rows, x = len(x), padded_columns(plan, x, activations, weights)
    for first in range(0, rows, MOST_ROWS):
        block = slice(first, min(first + MOST_ROWS, rows))
        converted, x_strides = strided(plan, convert(x[block]), activations, weights)
        first_strip = 0
        for slab in slabs:
            task = matmul_task(grids, x_strides, activations, weights, slab, y[block], first_strip)
            plan.step(task, inputs=(converted, slab), outputs=(y[block],))
            first_strip += slab.shape[0]


def padded_columns(plan: Plan, x: Array, activations: Activations, weights: WeightInfo) -> Array:
    k = x.shape[1]
    if weights.layout.is_dense:
        return plan.padded(x, max(round_up(k, 2), 2))  # A DMA moves whole words.
    if k == 0 or (activations in ("bf16", "plain") and k % SLICE):
        return plan.padded(x, weights.slices * SLICE)
    return x


def strided(
    plan: Plan, x: Array, activations: Activations, weights: WeightInfo
) -> tuple[Array, tuple[int, int]]:
    """Give the converted x as a step reads it, with the bytes between its rows and between its records."""
    x_bytes = MatmulFormat.of(weights.layout, activations).x_bytes
    if activations in ("row", "slice"):
        return x, (x_bytes, x.shape[1] * x_bytes)
    x, pitch = plan.pitched(x)
    return x, (pitch, x_bytes)


def matmul_task(
    grids: Sequence[Grid],
    x_strides: tuple[int, int],
    activations: Activations,
    weights: WeightInfo,
    slab: Array,
    y: Array,
    first_strip: int = 0,
) -> "MatmulTask":
    layout, own = weights.layout, MatmulFormat.of(weights.layout, activations)
    rows, n = y.shape
    is_plain = layout.order == "rows"
    gemm = rows > gemv_rows(activations) or is_plain
    if is_plain:  # the slab is the matrix itself
        strips, strip_bytes, w_pitch = ceil_div(slab.shape[0], STRIP), STRIP * slab.shape[1], slab.shape[1]
    else:
        strips, strip_bytes, w_pitch = slab.shape[0], slab.shape[1], 0
    records = weights.slices // SLICES
    if weights.slices % SLICES or weights.has_bias:  # a short last record holds what is left
        records += 1
    y_pitch = round_up(n, STRIP) * y.dtype.itemsize
    has_channel_scales = layout.scales == "channel"
    product = Product(
        slices=weights.slices,
        rows=rows,
        records=records,
        strips=strips,
        x_strides=x_strides,
        strip_bytes=strip_bytes,
        y_offset=first_strip * STRIP * y.dtype.itemsize,
        y_pitch=y_pitch,
        w_pitch=w_pitch,
        y_pieces=2 if layout.in_pieces else 1,
        pairs=ceil_div(weights.shape[1], 2),
        has_bias=weights.has_bias,
        has_row_scales=activations == "row",
        has_channel_scales=has_channel_scales,
        has_integer_sums=has_channel_scales and activations != "slice",
    )
    result = "int32" if y.dtype == I32 else NAMES[y.dtype]
    unit = MatmulUnit(grids[0].target, gemm, "bf16" if layout.in_pieces else result, frozenset([own]))
    used = dict.fromkeys(used_grid(grid, gemm and y_pitch <= MAX_STRIDE) for grid in grids)
    return MatmulTask(unit, tuple(used), own, product)


@dataclass(frozen=True)
class MatmulTask(Task):
    unit: MatmulUnit
    grids: tuple[Grid, ...]
    format: MatmulFormat
    product: Product
    later: tuple[Product, ...] = ()  # These are like `product`, but elsewhere in the same arguments.
    in_int8: "MatmulTask | None" = None  # It stands in for a task in block floats.

    @property
    def slowdown(self) -> float:
        return 8 if self.unit.takes_blocks else min(2 * self.product.rows, 4)

    def design(self, unit: Unit, grid: Grid) -> Design:
        assert isinstance(unit, MatmulUnit)
        matmul = spec(unit)
        routine = matmul.routines[unit.ordered.index(self.format)]
        return matmul_design(matmul, grid, routine, self.product, *self.later)

    def portable(self) -> "MatmulTask | None":
        return self.in_int8

    def most_cycles(self, nbytes: int) -> float:
        own = self.product
        multiply_adds = own.rows * own.passes * own.strips * STRIP * 2 * own.pairs
        return nbytes + multiply_adds / (32 if self.unit.gemm else 8)

    def sample(self, values: Sequence[int]) -> "MatmulTask":
        """Take one strip, with all its records. The longer it is, the less its start and its end count."""
        own = self.product
        rows = min(own.rows, round_up(_SAMPLE_VALUES // (2 * own.pairs + 1) + 1, 2 * BAND_ROWS))
        pitch, records_apart = own.x_strides
        if records_apart > pitch:  # Quantized rows lie record by record.
            records_apart = rows * pitch
        y_pitch = min(own.y_pitch, STRIP * 4)
        small = replace(
            own, rows=rows, strips=1, x_strides=(pitch, records_apart), y_offset=0, y_pitch=y_pitch
        )
        gates_offset = None if own.gates_offset is None else 0
        return replace(
            self, product=replace(small, x_offset=0, w_offset=0, gates_offset=gates_offset), later=()
        )

    def host_design(self) -> Design:
        rows = self.product.rows
        matmul = host_spec(self.unit, rows)
        # A second group of rows expands every record once more.
        grid = used_grid(self.grids[0], matmul.is_gemm and rows > MOST_CORE_ROWS)
        return matmul_design(matmul, grid, matmul.routines[0], self.product, *self.later)
