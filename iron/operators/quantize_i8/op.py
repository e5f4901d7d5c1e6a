from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import integer
from iron.formats.dtypes import F32, I8, NAMES, WIDE
from iron.formats.packing import ceil_div
from iron.limits import MAX_K, check_limit
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.quantize_i8.design import design
from iron.operators.quantize_i8.reference import check_codes, quantize_i8
from iron.operators.rows.task import RowsOperator, declare, in_groups, streamed
from iron.operators.rows.work import GROUP
from iron.program import Array, Plan


class QuantizeI8(RowsOperator):
    """`op(x)`: bf16, f16 or f32 to `(int8 codes, f32 scales)`, within 0.51 of a step.

    There is a scale for each row, or with `group_size=32` one that bf16 holds for each 32 values. It is
    amax / 127, and at least 2^-126. With Inf or NaN, that is the scale and the codes are 0.
    """

    name = "quantize_i8"
    tries_extremes = True
    group_size: int | None = None  # pickles of the first release have none
    cases = (
        *(Case(dtype, variant={"dtype": dtype}) for dtype in ("bf16", "f16", "f32")),
        *(
            Case(f"{dtype}, groups of 32", {"group_size": 32}, {"dtype": dtype})
            for dtype in ("bf16", "f16", "f32")
        ),
    )

    def __init__(self, group_size: int | None = None, **placement: Any) -> None:
        if placement.get("num_channels") == 2:  # accepted, but one core outruns its column's DRAM
            placement["num_channels"] = 1
        super().__init__(**placement)
        if group_size is not None and integer(group_size, "group_size") != GROUP:
            raise IronValueError(
                f"group_size must be {GROUP}, or None for a scale a row, but got {group_size}"
            )
        self.group_size = None if group_size is None else GROUP

    def _plan(self, plan: Plan, x: Array) -> tuple[Array, Array]:
        x = operand(x, "x", WIDE)
        check_limit("the last axis of x", x.shape[-1], MAX_K)
        groups = ceil_div(x.shape[-1], GROUP) if self.group_size else 1
        codes, scales = plan.outputs((x.shape, I8), ((*x.shape[:-1], groups), F32))
        if scales.size:
            whole = in_groups(plan, x)
            for as_they_lie in (True, False):  # the scales of a few very long rows may not fit a core
                sources, streams = streamed(plan, whole, as_they_lie=as_they_lie)
                work = design(whole, streams, self.group_size, records=False)
                if work.flattened().most_lines:
                    break
            declare(plan, self, work, sources, (plan.cropped(codes, work.line), scales))
        return codes, scales

    def _reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return quantize_i8(x, self.group_size)

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray) -> Verdict:
        codes, scales = results
        return check_codes(codes, scales, x, self.group_size)

    def variant(self, x: np.ndarray) -> dict[str, Any]:
        return {"dtype": NAMES[x.dtype]}

    def example(self, shape: tuple[int, int], seed: int = 0, dtype: str = "bf16") -> tuple[np.ndarray]:
        return (sample(shape, dtype, seed),)
