from itertools import pairwise
from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import integer
from iron.formats.dtypes import BF16, E4M3, F32, I32, U8
from iron.formats.packing import ceil_div, round_up
from iron.limits import MAX_ELEMENTS, MAX_K, check_limit
from iron.operators.combine_backward_mx.design import ROUNDS, CombineTask, CombineUnit
from iron.operators.combine_backward_mx.reference import combine_backward
from iron.operators.combine_backward_mx.routing import check_routing, gather
from iron.operators.common.accuracy import Verdict, ulps
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Operator
from iron.operators.common.trials import Trial, with_extremes
from iron.operators.quantize_mx.reference import quantize_mx
from iron.program import Array, Plan

_PIECE = 1 << 22  # values in a step. The last has up to twice as many


class CombineBackwardMX(Operator):
    """`op(dout, src_row, weights)` -> `(out, codes, scales)`: the backward pass of combining experts.

    `dout` is bf16 `[groups, tokens, hidden]` and `weights` f32 `[groups, tokens, top_k]`. Each slot of
    `src_row` `[groups, slots]` holds `top_k * token + choice`, or -1 if unused. A slot's row of `out` is its
    token's gradient times its weight, within 1 ulp, padded with zeros to a multiple of `pad_to`. `codes` and
    `scales` are exactly that `out` as MXFP8, by the "amax" rule. The groups axis may be left out.
    """

    name = "combine_backward_mx"

    def __init__(self, pad_to: int = 256, **placement: Any) -> None:
        super().__init__(**placement)
        self.pad_to = integer(pad_to, "pad_to")
        if self.pad_to < 1 or self.pad_to % 32:
            raise IronValueError(f"pad_to must be a positive multiple of 32, but got {pad_to}")
        check_limit("pad_to", self.pad_to, MAX_K)

    def _prepare(self, dout: Any, src_row: Any, weights: Any) -> tuple[Any, ...]:
        dout, src_row, weights = _operands(dout, src_row, weights)
        check_limit("the last axis of dout", dout.shape[2], MAX_K)
        check_limit(
            "the size of the result", src_row.size * round_up(dout.shape[2], self.pad_to), MAX_ELEMENTS
        )
        if isinstance(src_row, np.ndarray):
            check_routing(src_row, weights)
        return dout, src_row, weights

    def _plan(self, plan: Plan, dout: Array, src_row: Array, weights: Array) -> tuple[Array, ...]:
        slots, width = src_row.size, round_up(dout.shape[2], self.pad_to)
        out, codes, scales = plan.outputs(
            ((slots, width), BF16), ((slots, width), E4M3), ((slots, width // 32), U8)
        )
        unit = CombineUnit(self.tile_size)
        flat_out, flat_codes, flat_scales = (each.reshape(-1) for each in (out, codes.view(U8), scales))
        length = round_up(_PIECE, self.max_channels * unit.tile)  # whole objects
        starts = range(0, max(out.size - length, 0) + 1, length)
        pieces = list(pairwise([*starts, out.size]))
        # What a piece reads waits where the next one's results will go, so only the last needs scratch.
        staged = [
            (flat_out[b : b + length], flat_codes[b : b + length // unit.tile * unit.side_bytes])
            for _, b in pieces[:-1]
        ]
        rest = out.size - starts[-1]
        staged.append(
            (plan.scratch((rest,), BF16), plan.scratch((ceil_div(rest, unit.tile) * unit.side_bytes,), U8))
        )

        def route(dout: np.ndarray, src_row: np.ndarray, weights: np.ndarray, *staged: np.ndarray) -> None:
            check_routing(src_row, weights)
            for start, rows, side in zip(starts, staged[0::2], staged[1::2], strict=True):
                gather(dout, src_row, weights, width, unit, start, rows, side)

        plan.host(route, (dout, src_row, weights), [each for pair in staged for each in pair])
        for (a, b), inputs in zip(pieces, staged, strict=True):
            task = CombineTask(unit, self.grids, ceil_div(b - a, unit.tile))
            plan.step(task, inputs, (flat_out[a:b], flat_codes[a:b], flat_scales[a // 32 : b // 32]))
        return out, codes, scales

    def _reference(self, dout: Any, src_row: Any, weights: Any) -> tuple[np.ndarray, ...]:
        return combine_backward(*_operands(dout, src_row, weights), round_up(dout.shape[-1], self.pad_to))

    def _check(self, results: tuple[np.ndarray, ...], *inputs: Any, **keywords: Any) -> Verdict:
        out, *quantized = results
        exact = not any(map(ulps, quantized, quantize_mx(out, "e4m3", "amax")))
        return Verdict(ulps(out, self._reference(*inputs, **keywords)[0]) if exact else np.inf, 1, "ulp")

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        (plain,) = super().trials(*inputs, **keywords)
        # Each core fills an object with scales, and starts another.
        slots = ceil_div(
            (ROUNDS + 1) * self.grid.cores * CombineUnit(self.tile_size).tile, round_up(1000, self.pad_to)
        )
        return [plain, with_extremes(plain.inputs), Trial("many padded rows", self.example((slots, 1000)))]

    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng(seed)
        slots, hidden = shape
        tokens = slots // 4 + 1
        src_row = rng.integers(-1, 4 * tokens, (1, slots), np.int32)
        return sample((1, tokens, hidden), "bf16", seed), src_row, rng.random((1, tokens, 4), np.float32)


def _operands(dout: Any, src_row: Any, weights: Any) -> tuple[Any, Any, Any]:
    dout, weights = operand(dout, "dout", (BF16,)), operand(weights, "weights", (F32, BF16))
    src_row = operand(src_row, "src_row", (I32, np.dtype(np.int64)))
    if (
        dout.ndim not in (2, 3)
        or weights.shape[:-1] != dout.shape[:-1]
        or src_row.shape[:-1] != dout.shape[:-2]
    ):
        raise IronValueError(
            "dout, src_row and weights must have shapes [groups, tokens, hidden], [groups, slots] and "
            f"[groups, tokens, top_k], but have {dout.shape}, {src_row.shape} and {weights.shape}"
        )
    return (dout, src_row, weights) if dout.ndim == 3 else (dout[None], src_row[None], weights[None])
