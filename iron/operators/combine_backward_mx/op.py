from typing import Any

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import integer
from iron.formats.dtypes import BF16, E4M3, F32, I32, U8
from iron.formats.packing import round_up
from iron.limits import MAX_ELEMENTS, MAX_K, check_limit
from iron.operators.combine_backward_mx.design import design
from iron.operators.combine_backward_mx.reference import combine_backward
from iron.operators.common.accuracy import Verdict, ulps
from iron.operators.common.arrays import operand, records, sample
from iron.operators.common.base import Operator
from iron.operators.common.streaming import stream
from iron.operators.common.trials import Trial, with_extremes
from iron.operators.quantize_mx.reference import quantize_mx
from iron.program import Array, Plan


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
            _check_routing(src_row, weights)
        return dout, src_row, weights

    def _plan(self, plan: Plan, dout: Array, src_row: Array, weights: Array) -> tuple[Array, ...]:
        slots, width = src_row.size, round_up(dout.shape[2], self.pad_to)
        out, codes, scales = plan.outputs(
            ((slots, width), BF16), ((slots, width), E4M3), ((slots, width // 32), U8)
        )
        tiling = design(self.tile_size)
        tiles, tile, rows = tiling.tiles(out.size), tiling.tile, plan.scratch(out.shape, BF16)
        side, both = (
            plan.scratch((tiles, sizes[1]), U8) for sizes in (tiling.stream.inputs, tiling.stream.outputs)
        )

        def route(*arrays: np.ndarray) -> None:
            _route(*arrays, tile=tile)

        plan.host(route, (dout, src_row, weights), (rows, side))
        stream(plan, self, tiling, out.size, rows, side, out, both)
        for result, field in ((codes, both[:, :tile]), (scales, both[:, tile : tile + tile // 32])):
            flat, (whole, rest) = result.reshape(-1).view(U8), divmod(result.size, field.shape[1])
            plan.copy(flat[: result.size - rest].reshape(whole, field.shape[1]), field[:whole])
            plan.copy(flat[result.size - rest :], field[whole:, :rest].reshape(-1))
        return out, codes, scales

    def _reference(self, dout: Any, src_row: Any, weights: Any) -> tuple[np.ndarray, ...]:
        return combine_backward(*_operands(dout, src_row, weights), round_up(dout.shape[-1], self.pad_to))

    def _check(self, results: tuple[np.ndarray, ...], *inputs: Any, **keywords: Any) -> Verdict:
        out, *quantized = results
        exact = not any(map(ulps, quantized, quantize_mx(out, "e4m3", "amax")))
        return Verdict(ulps(out, self._reference(*inputs, **keywords)[0]) if exact else np.inf, 1, "ulp")

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        (plain,) = super().trials(*inputs, **keywords)
        return [plain, with_extremes(plain.inputs)]

    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[np.ndarray, ...]:
        rng, (slots, hidden) = np.random.default_rng(seed), shape
        tokens = slots // 4 + 1
        src_row = rng.integers(-1, 4 * tokens, (1, slots), np.int32)
        return sample((1, tokens, hidden), "bf16", seed), src_row, rng.random((1, tokens, 4), np.float32)


def _route(
    dout: np.ndarray,
    src_row: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    side: np.ndarray,
    *,
    tile: int,
) -> None:
    """Each slot's row of `dout`, and for each tile the weights and the live values of its blocks."""
    _check_routing(src_row, weights)
    hidden, (slots, width), blocks = dout.shape[2], rows.shape, tile // 32
    group, slot = np.nonzero(src_row >= 0)
    token, choice = np.divmod(src_row[group, slot].astype(np.int64), max(weights.shape[2], 1))
    used = group * src_row.shape[1] + slot
    factors, counts = (np.zeros((slots, width // 32), dtype) for dtype in (F32, np.int16))
    rows[used, :hidden] = dout[group, token]
    rows[src_row.reshape(-1) < 0] = rows[:, hidden:] = 0
    factors[used] = weights[group, token, choice][:, None]
    counts[used] = np.clip(hidden - np.arange(0, width, 32), 0, 32)
    lanes = np.tile(np.arange(32, dtype=np.int16), len(side))
    side[...] = records(len(side), side.shape[1], (lanes, 64), (factors, 4 * blocks), (counts, 2 * blocks))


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


def _check_routing(src_row: np.ndarray, weights: Any) -> None:
    choices = weights.shape[1] * weights.shape[2]
    outside = np.argwhere((src_row < -1) | (src_row >= choices))
    if len(outside):
        group, slot = outside[0]
        raise IronValueError(
            f"src_row must be -1 or below tokens * top_k = {choices}, "
            f"but slot {slot} of group {group} is {src_row[group, slot]}"
        )
