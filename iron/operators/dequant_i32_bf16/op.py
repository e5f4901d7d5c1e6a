from itertools import pairwise
from typing import Any

import numpy as np

from iron.dataflow.device import MAX_STRIDE
from iron.errors import IronValueError
from iron.formats.checks import check_shape, integer, one_of
from iron.formats.dtypes import BF16, DTYPES, F32, I32, NAMES
from iron.formats.minifloat import round_to
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.arrays import operand
from iron.operators.common.base import Case, Operator
from iron.operators.common.streaming import records, stream
from iron.operators.common.trials import Trial
from iron.operators.dequant_i32_bf16.design import design
from iron.operators.dequant_i32_bf16.reference import dequant_i32
from iron.operators.dequant_i32_bf16.runs import PANEL, Panel, RunsTask, RunsUnit
from iron.program import Array, Plan
from iron.tensors import as_numpy

_STEP_VALUES = 1 << 28  # as an instruction holds an offset in one word
_TRIAL_VALUES = 1 << 21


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
        Case("row scales", {"group_size": -1}),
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
        if column_scales is not None:
            column_scales = operand(column_scales, "column_scales", (BF16, F32))
            check_shape("column_scales", column_scales.shape, (k,), f"acc of shape {list(acc.shape)}")
        out = plan.output(acc.shape, BF16)
        if acc.size:
            if self._has_runs(scales.ndim == 0, column_scales is not None):
                self._plan_runs(plan, acc, scales, column_scales, out)
            else:
                self._plan_stream(plan, acc, scales, column_scales, out)
        return out

    def _has_runs(self, scalar: bool, columns: bool) -> bool:
        """Tell whether the cores keep the scales. If not, one is streamed for each 1, 32, 64 or 128."""
        size = self.group_size
        return scalar or size < 0 or (size % 32 == 0 and (columns or size not in (32, 64, 128)))

    def _plan_stream(self, plan: Plan, acc: Array, scales: Array, columns: Array | None, out: Array) -> None:
        size, side = self.group_size, scales
        group = 1 if size % 32 else size
        if group != size:
            side = plan.scratch((*scales.shape, size), scales.dtype)
            plan.copy(side, scales[..., None])
        tiling = design(self.tile_size, group, NAMES[scales.dtype], columns is not None)
        if columns is not None:
            if columns.dtype == BF16:  # a bf16 is the upper half of an f32
                halves = plan.scratch((columns.size, 2), BF16)
                plan.fill_with_zeros(halves[:, 0])
                plan.copy(halves[:, 1], columns)
                columns = halves.view(F32).reshape(-1)
            spread = plan.scratch(acc.shape, F32)
            plan.copy(spread, columns)
            fields = (side, tiling.tile * side.itemsize), (spread, 4 * tiling.tile)
            side = records(plan, tiling.tiles(acc.size), tiling.stream.inputs[1], *fields)
        stream(plan, self, tiling, acc.size, acc, side, out)

    def _plan_runs(self, plan: Plan, acc: Array, scales: Array, columns: Array | None, out: Array) -> None:
        unit = RunsUnit(self.tile_size, NAMES[scales.dtype], columns is not None, not scales.ndim)
        k = acc.shape[-1] if unit.scalar and not unit.columns else round_up(acc.shape[-1], 32)
        group = k if unit.scalar or self.group_size < 0 else self.group_size
        pitch = k
        if not unit.columns:  # then it makes no difference where the rows end
            pitch = 1 if unit.scalar else group
        acc = plan.dense(plan.padded(acc, k)).reshape(-1, pitch)
        out = plan.cropped(out, k).reshape(-1, pitch)
        scales = scales if unit.scalar else plan.dense(scales).reshape(acc.shape[0], -1)
        spans = _spans(pitch, group) if unit.columns else [(0, pitch)]
        # An even number of rows a step, so that bf16 scales start on a word; one, if no stride spans a row.
        band = 1 if len(spans) > 1 and 4 * pitch > MAX_STRIDE else max(_STEP_VALUES // pitch // 2 * 2, 1)
        for top in range(0, acc.shape[0], band):
            rows = slice(top, min(top + band, acc.shape[0]))
            count, own = rows.stop - top, scales if unit.scalar else scales[rows]
            panels = [Panel(a, b - a, count * pitch if unit.scalar else min(group, b - a)) for a, b in spans]
            if len(panels) > 1 and group < pitch:
                own, panels = _by_panel(plan, own, panels, group)
            itemsize = 0 if columns is None else columns.itemsize
            task = RunsTask(unit, self.grids, count, pitch, tuple(panels), itemsize)
            plan.step(task, (acc[rows], own, own if columns is None else columns), (out[rows],))

    def _reference(self, acc: np.ndarray, scales: Any, column_scales: np.ndarray | None = None) -> np.ndarray:
        return dequant_i32(acc, _scales(scales), column_scales)

    def _allowed_ulps(self, acc: np.ndarray, scales: Any, column_scales: np.ndarray | None = None) -> int:
        is_small = acc.min(initial=0) > -(2**16) and acc.max(initial=0) < 2**16
        return 0 if is_small and _scales(scales).dtype == BF16 and column_scales is None else 1

    def variant(self, acc: Any, scales: Any, column_scales: Any = None) -> dict[str, Any]:
        scales = _scales(scales)
        variant = {"scales": NAMES[scales.dtype], "column_scales": column_scales is not None}
        return variant if scales.ndim else variant | {"scalar": True}

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        trials, variant = super().trials(*inputs, **keywords), self._variant(inputs, keywords)
        if not self._has_runs(variant.get("scalar", False), variant["column_scales"]):
            return trials
        # Runs straddle tiles, and each core goes through more than two chunks of their scales.
        group = 96 if self.group_size < 0 or "scalar" in variant else self.group_size
        runs = min(self.grid.columns * 5 * max(self.tile_size or 0, 4096) // 32 + 1, _TRIAL_VALUES // group)
        acc, scales, *columns = self.example(
            (runs // 3 + 1, 3 * group) if self.group_size > 0 else (runs, group), **variant
        )
        return [*trials, Trial("short rows", (acc, scales, *(each.astype(BF16) for each in columns)))]

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        scales: str = "bf16",
        column_scales: bool = False,
        scalar: bool = False,
    ) -> tuple[np.ndarray, ...]:
        rng, size = np.random.default_rng(seed), self.group_size
        rows, k = shape[0], round_up(shape[1], 1 if scalar else abs(size))
        acc = rng.integers(1 - 2**16, 2**16, (rows, k), np.int32)
        dtype = DTYPES[one_of(scales, "scales", ("bf16", "f32"))]
        groups = () if scalar else (rows, k // size if size > 0 else 1)
        inputs = acc, rng.uniform(0.001, 0.1, groups).astype(dtype)
        return (*inputs, rng.uniform(0.5, 2, k).astype(F32)) if column_scales else inputs


def _spans(k: int, group: int) -> list[tuple[int, int]]:
    """Give the columns of each panel, which are whole groups or a part of one."""
    whole = max(PANEL // group, 1) * group
    starts = [start for first in range(0, k, whole) for start in range(first, min(first + whole, k), PANEL)]
    return list(pairwise([*starts, k]))


def _by_panel(plan: Plan, scales: Array, panels: list[Panel], group: int) -> tuple[Array, list[Panel]]:
    """The host puts each panel's scales together, from the start of a word."""
    parts = [scales[:, each.start // group : ceil_div(each.start + each.width, group)] for each in panels]
    pitch = round_up(parts[0].size, 2)
    table = plan.scratch((len(parts) * pitch,), scales.dtype)
    for i, part in enumerate(parts):
        plan.copy(table[i * pitch : i * pitch + part.size].reshape(part.shape), part)
    return table, [each._replace(scales=i * pitch) for i, each in enumerate(panels)]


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
