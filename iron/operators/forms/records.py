"""Activations as records of int8, or as bf16."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iron.dataflow.device import MAX_COUNT, WORD
from iron.formats.dtypes import BF16, F32, I8, NAMES, U8
from iron.formats.minifloat import round_to, to_float64
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.accuracy import ulps
from iron.operators.quantize_i8.design import design as quantizing
from iron.operators.quantize_i8.reference import check_codes
from iron.operators.rows.task import declare, in_groups, streamed
from iron.operators.rows.unit import RECORD, RECORD_VALUES, routine
from iron.operators.rows.work import GROUP, RowWork
from iron.program import Array, Plan

MOST_ROWS = 8192  # so that a transfer's stride reaches from one of a row's records to the next
_MOST_OVERLAPPED = GROUP * MAX_COUNT  # values of a row that a strided transfer can surely cut into runs


@dataclass(frozen=True)
class Quantized:
    """This form holds x [..., K] as `QuantizeI8(group_size)` gives it, in records.

    They are uint8 [ceil(K / 256), rows, 288]. A record is 256 codes and then eight f32 scales, one for each
    32 codes. What lies past K is junk, but for zero codes up to a multiple of 32.
    """

    group_size: int | None = None

    def check(self, q: np.ndarray, x: np.ndarray) -> bool:
        rows, width = q.swapaxes(0, 1), x.shape[-1]
        codes = rows[..., :RECORD_VALUES].reshape(len(rows), -1).view(I8)
        scales = np.ascontiguousarray(rows[..., RECORD_VALUES:]).reshape(len(rows), -1).view(F32)
        scales = scales[:, : ceil_div(width, GROUP) if self.group_size else 1]
        right = check_codes(codes[:, :width], scales, x.reshape(len(rows), width), self.group_size).ok
        return right and not codes[:, width : round_up(width, GROUP)].any()


def quantized(plan: Plan, op: Any, x: Array, form: Quantized, any_width: bool = True) -> Array:
    """Give the records of x. The step that made x may have made them, and else one step does, for all.

    Without `any_width` the caller's rows are always whole groups, and the image needs no code for others.
    """
    if (q := plan.form(x, form)) is None:
        q = _records(plan, x)
        work, sources = quantizing_work(plan, x, form.group_size, any_width)
        declare(plan, op, work, sources, (q,))
        plan.offer(x, form, q)
    return q


def quantizing_work(
    plan: Plan, x: Array, group_size: int | None, any_width: bool
) -> tuple[RowWork, tuple[Array, ...]]:
    """A row that is not whole groups is read with what follows it, which the core then zeroes."""
    values, width = x.shape[-1], round_up(x.shape[-1], GROUP)
    can_overlap = values * x.itemsize % WORD == 0 and width <= _MOST_OVERLAPPED
    is_one_row = x.size == values
    core_can_trim = any_width and values > 0 and (is_one_row or can_overlap)
    rows = x if core_can_trim else in_groups(plan, x)
    sources, streams = streamed(plan, rows)
    work = quantizing(rows, streams, group_size, records=True)
    if any_width:
        trim, width = routine("trim", x=NAMES[x.dtype]), width or GROUP
        work = replace(work, line=width, width=width, trim=trim, constants=(rows.shape[-1],))
    return work, sources


def declare_with_records(
    plan: Plan, op: Any, work: RowWork, inputs: tuple[Array, ...], outputs: tuple[Array, ...]
) -> None:
    """Declare work whose first output is bf16 activations, and offer those quantized in groups of 32 too."""
    y, quantize = outputs[0], routine("groups", x="bf16", records=1)
    fused = replace(work, outputs=(*work.outputs, "records"), quantize=quantize)
    is_matrix = y.size and work.line == y.shape[-1] and work.line % GROUP == 0 and work.lines <= MOST_ROWS
    if is_matrix and fused.most_lines:
        q = _records(plan, y)
        declare(plan, op, fused, inputs, (*outputs, q))
        plan.offer(y, Quantized(GROUP), q)
    else:
        declare(plan, op, work, inputs, outputs)


@dataclass(frozen=True)
class Narrowed:
    """This form holds x rounded to bf16."""

    def check(self, q: np.ndarray, x: np.ndarray) -> bool:
        return ulps(q, round_to(to_float64(x), BF16)) == 0


def as_bf16(plan: Plan, op: Any, x: Array) -> Array:
    if x.dtype == BF16:
        return x
    if (y := plan.form(x, Narrowed())) is None:
        y = plan.scratch(x.shape, BF16)
        sources, streams = streamed(plan, x)
        narrow = routine("add", a=NAMES[x.dtype], y="bf16")
        declare(plan, op, RowWork.over(x.shape, streams, add=narrow), sources, (y,))
        plan.offer(x, Narrowed(), y)
    return y


def _records(plan: Plan, x: Array) -> Array:
    return plan.scratch((ceil_div(x.shape[-1], RECORD_VALUES) or 1, math.prod(x.shape[:-1]), RECORD), U8)
