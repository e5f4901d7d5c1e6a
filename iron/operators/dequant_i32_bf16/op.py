import math
from dataclasses import replace
from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import check_shape, integer, one_of
from iron.formats.dtypes import BF16, DTYPES, F32, I32, NAMES
from iron.formats.minifloat import round_to
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.arrays import operand
from iron.operators.common.base import Case, Operator
from iron.operators.common.streaming import records, stream
from iron.operators.dequant_i32_bf16.design import design
from iron.operators.dequant_i32_bf16.reference import dequant_i32
from iron.operators.dequant_i32_bf16.rows import VECTOR, ScaledRowsTask, ScaledRowsUnit
from iron.program import Array, Plan
from iron.tensors import as_numpy


class DequantI32(Operator):
    """`op(acc, scales, column_scales=None)`: int32 `[..., K]` times its scales, to bf16.

    Scales are bf16 or f32: `[..., K / group_size]`, `[..., 1]` for `group_size=-1`, or one in all.
    `column_scales` `[K]` multiply too. Exact for bf16 scales alone and |acc| < 2^16, else within 1 ulp.
    """

    name = "dequant_i32_bf16"
    cases = (
        Case("bf16 scales"),
        Case("f32 scales", {"group_size": 128}, {"scales": "f32"}),
        Case("row and column scales", {"group_size": -1}, {"scales": "f32", "column_scales": True}),
        Case("small groups", {"group_size": 8}),
    )

    def __init__(self, group_size: int = 32, **placement: Any) -> None:
        super().__init__(**placement)
        self.group_size = integer(group_size, "group_size")
        if self.group_size < 1 and self.group_size != -1:
            raise IronValueError(
                f"group_size must be positive, or -1 for one scale a row, but got {group_size}"
            )

    def _prepare(self, acc: Any, scales: Any, column_scales: Any = None) -> tuple[Any, ...]:
        return acc, _scales(scales), column_scales

    def _plan(self, plan: Plan, acc: Any, scales: Array, column_scales: Any) -> Array:
        acc = operand(acc, "acc", (I32,))
        k, size = acc.shape[-1], self.group_size
        if scales.ndim:
            if size > 0 and k % size:
                raise IronValueError(
                    f"group_size {size} must divide the last axis, but acc has shape {acc.shape}"
                )
            why = f"acc of shape {list(acc.shape)} and group_size {size}"
            check_shape("scales", scales.shape, (*acc.shape[:-1], k // size if size > 0 else 1), why)
        has_columns = column_scales is not None
        if has_columns:
            column_scales = operand(column_scales, "column_scales", (BF16, F32))
            check_shape("column_scales", column_scales.shape, (k,), f"acc of shape {list(acc.shape)}")

        if size < 0:
            return self._plan_rows(plan, acc, scales, column_scales)

        # The kernel takes a scale for each 1, 32, 64 or 128 values, and larger groups repeat theirs.
        group = 1 if size % 32 else 32 if has_columns else math.gcd(size, 128)
        out = plan.output(acc.shape, BF16)
        side, repeats = scales, ceil_div(acc.size, group) // max(scales.size, 1)
        if repeats != 1:
            plan.copy(side := plan.scratch((*scales.shape, repeats), scales.dtype), scales[..., None])
        tiling = design(self.tile_size, group, NAMES[scales.dtype], has_columns)
        if has_columns:
            halves = plan.scratch((k, 2), BF16) if column_scales.dtype == BF16 else None
            if halves is not None:  # a bf16 is the upper half of an f32
                plan.fill_with_zeros(halves[:, 0])
                plan.copy(halves[:, 1], column_scales)
                column_scales = halves.view(F32).reshape(k)
            plan.copy(columns := plan.scratch(acc.shape, F32), column_scales)
            fields = (side, tiling.tile // group * side.itemsize), (columns, 4 * tiling.tile)
            side = records(plan, tiling.tiles(acc.size), tiling.stream.inputs[1], *fields)
        stream(plan, self, tiling, acc.size, acc, side, out)
        return out

    def _plan_rows(self, plan: Plan, acc: Array, scales: Array, column_scales: Array | None) -> Array:
        out, width = plan.output(acc.shape, BF16), round_up(acc.shape[-1], VECTOR)
        if acc.size:
            columns = () if column_scales is None else (plan.padded(column_scales, width),)
            unit = ScaledRowsUnit(NAMES[scales.dtype], NAMES[columns[0].dtype] if columns else None)
            grids = tuple(dict.fromkeys(replace(grid, channels=1) for grid in self.grids))
            task = ScaledRowsTask(unit, grids, acc.size // acc.shape[-1], width, scales.ndim == 0)
            plan.step(task, (plan.padded(acc, width), scales, *columns), (plan.cropped(out, width),))
        return out

    def _reference(self, acc: np.ndarray, scales: Any, column_scales: np.ndarray | None = None) -> np.ndarray:
        return dequant_i32(acc, _scales(scales), column_scales)

    def _allowed_ulps(self, acc: np.ndarray, scales: Any, column_scales: np.ndarray | None = None) -> int:
        is_small = acc.min(initial=0) > -(2**16) and acc.max(initial=0) < 2**16
        return 0 if is_small and _scales(scales).dtype == BF16 and column_scales is None else 1

    def variant(self, acc: Any, scales: Any, column_scales: Any = None) -> dict[str, Any]:
        variant = {"scales": NAMES[_scales(scales).dtype], "column_scales": column_scales is not None}
        if self.group_size < 0 and column_scales is not None and column_scales.dtype == BF16:
            variant["narrow_columns"] = True
        return variant

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        scales: str = "bf16",
        column_scales: bool = False,
        narrow_columns: bool = False,
    ) -> tuple[np.ndarray, ...]:
        rng, size = np.random.default_rng(seed), self.group_size
        rows, k = shape[0], round_up(shape[1], abs(size))
        acc = rng.integers(1 - 2**16, 2**16, (rows, k), np.int32)
        dtype = DTYPES[one_of(scales, "scales", ("bf16", "f32"))]
        inputs = acc, rng.uniform(0.001, 0.1, (rows, k // size if size > 0 else 1)).astype(dtype)
        return (
            (*inputs, rng.uniform(0.5, 2, k).astype(BF16 if narrow_columns else F32))
            if column_scales
            else inputs
        )


def _scales(scales: Any) -> Any:
    """A plain number is rounded to f32. Checkpoints store one scale for a tensor with shape [1]."""
    array = scales if isinstance(scales, Array) else as_numpy(scales, "scales")
    if (
        isinstance(array, np.ndarray)
        and array.ndim == 0
        and (array.dtype == np.float64 or array.dtype.kind in "iu")
    ):
        return round_to(array, F32)
    return operand(array.reshape(()) if array.shape == (1,) else array, "scales", (BF16, F32), min_ndim=0)
