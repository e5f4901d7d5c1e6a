"""The steps of one product, and the unit that they run on.

A GEMV takes one or two rows, and a GEMM more. Each format of weights has a routine of its own for either, and
one unit holds the routines of several formats.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Literal

from iron.dataflow import Design, Image, Kernel, KernelSource
from iron.dataflow.device import MAX_STRIDE
from iron.dataflow.patterns.matmul import (
    GEMM_ROWS,
    GEMV_ROWS,
    Matmul,
    Product,
    Routine,
    matmul_design,
    matmul_image,
    used_grid,
)
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import DTYPES, I32, NAMES
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.kernels import source
from iron.operators.matmul.layout import CHANNELS, DEPTH, SLICE, SLICES, STRIP, Layout, WeightInfo
from iron.operators.rows.forms import MOST_ROWS
from iron.operators.rows.unit import RECORD
from iron.program import Array, Plan, Task, Unit

# A kernel takes plain rows of bf16 or int8, or else codes with a scale for each row or each slice.
Activations = Literal["bf16", "plain", "row", "slice"]
X_BYTES = {"bf16": 2 * DEPTH, "plain": DEPTH, "row": RECORD, "slice": RECORD}  # of one row, for one record

_SMALL_RECORD = 9216  # a record of Q4_0
_SIMILAR = 1.14  # records whose sizes are within this ratio share the larger object
_INT8_WORK_BYTES = 14464  # the `Work` of int8_gemm.cc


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
    rows, n = y.shape
    if y.size == 0:
        return
    is_unquantized = activations in ("bf16", "plain")
    if x.shape[1] == 0 or (is_unquantized and x.shape[1] % SLICE):
        x = plan.padded(x, weights.slices * SLICE)
    if rows > 1 and n % STRIP:
        y = plan.cropped(y, round_up(n, STRIP))
    for first in range(0, rows, MOST_ROWS):
        block = slice(first, min(first + MOST_ROWS, rows))
        converted, first_strip = convert(x[block]), 0
        for slab in slabs:
            _declare_slab(plan, grids, converted, activations, weights, slab, y[block], first_strip)
            first_strip += slab.shape[0]


def _declare_slab(
    plan: Plan,
    grids: Sequence[Grid],
    x: Array,
    activations: Activations,
    weights: WeightInfo,
    slab: Array,
    y: Array,
    first_strip: int,
) -> None:
    layout, x_bytes = weights.layout, X_BYTES[activations]
    rows, n = y.shape
    is_plain = layout.order == "rows"
    gemm = rows > GEMV_ROWS or is_plain
    if activations in ("row", "slice"):
        x_strides = x_bytes, rows * x_bytes
    else:
        x, pitch = plan.pitched(x)
        x_strides = pitch, x_bytes
    if is_plain:  # the slab is the matrix itself
        strips, strip_bytes, w_pitch = ceil_div(slab.shape[0], STRIP), STRIP * slab.shape[1], slab.shape[1]
    else:
        strips, strip_bytes, w_pitch = slab.shape[0], slab.shape[1], 0
    records = weights.slices // SLICES
    if weights.slices % SLICES or weights.has_bias:  # a short last record holds what is left
        records += 1
    y_pitch = round_up(n, STRIP) * y.dtype.itemsize
    has_channel_scales = layout.scales == "channel"
    has_integer_sums = has_channel_scales and activations != "slice"
    product = Product(
        routine=routine(layout, activations, gemm),
        slices=weights.slices,
        flags=(weights.has_bias, activations == "row", has_channel_scales, has_integer_sums),
        rows=rows,
        records=records,
        strips=strips,
        x_strides=x_strides,
        strip_bytes=strip_bytes,
        y_offset=first_strip * STRIP * y.dtype.itemsize,
        y_pitch=y_pitch,
        w_pitch=w_pitch,
    )
    output = "int32" if y.dtype == I32 else NAMES[y.dtype]
    most = most_routines(grids[0].target, activations, gemm)
    unit = MatmulUnit(gemm, x_bytes, output, frozenset([product.routine]), most)
    used = dict.fromkeys(used_grid(grid, gemm and y_pitch <= MAX_STRIDE) for grid in grids)
    plan.step(MatmulTask(unit, tuple(used), product), inputs=(x, slab), outputs=(y,))


@cache
def routine(layout: Layout, activations: Activations, gemm: bool) -> Routine:
    defines: dict[str, int | str] = {
        name: getattr(layout, name) for name in ("bits", "group", "scales", "midpoint", "zeros", "offsets")
    }
    if activations == "bf16":
        family, tag = "weight_only", layout.tag
        defines["codes"] = layout.element or "int8"
    else:
        family, tag = "int8", f"{layout.tag}_{activations}"
        defines |= {"activations": activations, "row_major": layout.order == "rows"}
    stem = f"{family}_{'gemm' if gemm else 'gemv'}"
    untagged = source(stem, **defines)
    tagged = KernelSource(untagged.path, (*untagged.defines, ("IRON_TAG", tag)))
    expand = Kernel(f"{family}_expand_{tag}", tagged) if gemm else None
    return Routine(Kernel(f"{stem}_{tag}", tagged), layout.record_bytes, expand)


def most_routines(target: str, activations: Activations, gemm: bool) -> int:
    """Count the formats that fit a core's 16 KiB of program, by the estimates of docs/matmuls.md."""
    if not gemm:
        return 4
    return 3 if target == "npu2" and activations == "slice" else 2


@dataclass(frozen=True)
class MatmulUnit(Unit):
    gemm: bool
    x_bytes: int
    output: str  # "bf16", "f16", "f32" or "int32"
    routines: frozenset[Routine]
    most_routines: int
    share: ClassVar[float] = 8  # nearly all the bytes and the work of a model are a matmul's

    @property
    def takes_blocks(self) -> bool:
        return self.gemm

    def image(self, grid: Grid) -> Image:
        return matmul_image(_spec(self), grid)

    def joined(self, other: Unit) -> Unit | None:
        if not isinstance(other, MatmulUnit) or replace(other, routines=self.routines) != self:
            return None
        routines = self.routines | other.routines
        return replace(self, routines=routines) if len(routines) <= self.most_routines else None


@dataclass(frozen=True)
class MatmulTask(Task):
    unit: MatmulUnit
    grids: tuple[Grid, ...]
    product: Product

    def design(self, unit: Unit, grid: Grid) -> Design:
        assert isinstance(unit, MatmulUnit)
        return matmul_design(_spec(unit), grid, self.product)

    def host_grid(self, largest: Grid) -> Grid:
        """A second group of rows expands every record once more."""
        return used_grid(largest, self.product.rows > GEMM_ROWS)


@cache
def _spec(unit: MatmulUnit) -> Matmul:
    routines = tuple(sorted(unit.routines, key=lambda r: r.step.name))
    sizes = [r.record_bytes for r in routines]
    w_bytes = max(sizes)  # a GEMM has no room to stage records, and DRAM has time to spare
    if not unit.gemm and w_bytes > _SIMILAR * min(sizes):
        w_bytes = max((size for size in sizes if size <= _SIMILAR * _SMALL_RECORD), default=_SMALL_RECORD)
    staged_object = w_bytes if w_bytes < max(sizes) else 0
    ends = source("matmul_ends", gemm=unit.gemm, output=unit.output, object=staged_object)
    is_wide = unit.x_bytes == X_BYTES["bf16"]
    work_bytes = 2 * CHANNELS * DEPTH if is_wide else _INT8_WORK_BYTES
    return Matmul(
        name=f"{'weight_only' if is_wide else 'int8'}_{'gemm' if unit.gemm else 'gemv'}",
        routines=routines,
        begin=Kernel("matmul_begin", ends),
        stage=Kernel("matmul_stage", ends),
        finish=Kernel("matmul_finish", ends),
        x_bytes=unit.x_bytes,
        w_bytes=w_bytes,
        y_bytes=CHANNELS * (4 if unit.output == "int32" else DTYPES[unit.output].itemsize),
        work_bytes=work_bytes if unit.gemm else 0,
    )
