"""The matmuls' unit and step: which kernels a format needs, and how formats share an image."""

from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Literal

from iron.dataflow import Design, Image, Kernel, KernelSource
from iron.dataflow.patterns.matmul import (
    GEMM_ROWS,
    Matmul,
    Product,
    Routine,
    matmul_design,
    matmul_image,
    used_grid,
)
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import DTYPES
from iron.operators.common.kernels import source
from iron.operators.matmul.layout import CHANNELS, DEPTH, Layout
from iron.program import Task, Unit

# What a kernel takes: plain rows of bf16 or int8, or codes with a scale for each row or each slice.
Activations = Literal["bf16", "plain", "row", "slice"]
QUANTIZED_BYTES = 288
X_BYTES = {"bf16": 2 * DEPTH, "plain": DEPTH, "row": QUANTIZED_BYTES, "slice": QUANTIZED_BYTES}

_SMALL_RECORD, _SIMILAR = 9216, 1.14  # a record of Q4_0; sizes within this ratio share the larger object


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
    """As many as fit a core's 16 KiB of program, by the estimates of docs/matmuls.md."""
    return 4 if not gemm else 3 if (target, activations) == ("npu2", "slice") else 2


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
    ends = source("matmul_ends", gemm=unit.gemm, output=unit.output, object=w_bytes * (w_bytes < max(sizes)))
    is_wide = unit.x_bytes == X_BYTES["bf16"]
    return Matmul(
        name=f"{'weight_only' if is_wide else 'int8'}_{'gemm' if unit.gemm else 'gemv'}",
        routines=routines,
        begin=Kernel("matmul_begin", ends),
        stage=Kernel("matmul_stage", ends),
        finish=Kernel("matmul_finish", ends),
        x_bytes=unit.x_bytes,
        w_bytes=w_bytes,
        y_bytes=CHANNELS * (4 if unit.output == "int32" else DTYPES[unit.output].itemsize),
        work_bytes=unit.gemm * (2 * CHANNELS * DEPTH if is_wide else 14464),  # the `Work` of int8_gemm.cc
    )
