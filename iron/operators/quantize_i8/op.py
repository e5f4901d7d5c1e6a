from typing import Any

import numpy as np

from iron.dataflow.patterns.rows import two_pass_design
from iron.formats.dtypes import F32, I8, NAMES, WIDE
from iron.formats.minifloat import to_float64
from iron.formats.packing import ceil_div, round_up
from iron.limits import MAX_K, check_limit
from iron.operators.common.accuracy import Verdict, ulps, worst_ratio
from iron.operators.common.arrays import empty, operand, padded, sample
from iron.operators.common.base import Case, Operator
from iron.operators.common.run import Cropped, Run
from iron.operators.common.streaming import BUCKETS, cut
from iron.operators.common.trials import Trial, with_extremes
from iron.operators.quantize_i8.design import design
from iron.operators.quantize_i8.reference import quantize_i8

_DISPATCH_ELEMENTS = 1 << 24


class QuantizeI8(Operator):
    """`op(x)`: bf16, f16 or f32 to `(int8 codes, f32 scales [..., 1])`, within 0.51 of a step.

    A row's scale is amax / 127, and at least 2^-126. With Inf or NaN, that is its scale and its codes are 0.
    """

    name = "quantize_i8"
    cases = tuple(Case(dtype, variant={"dtype": dtype}) for dtype in ("bf16", "f16", "f32"))
    default_channels = 1  # a second core would have the host interleave rows, and one already outruns DRAM

    def _run(self, run: Run, x: Any) -> tuple[np.ndarray, np.ndarray]:
        x = operand(x, "x", WIDE)
        check_limit("the last axis of x", x.shape[-1], MAX_K)
        codes, scales = run.outputs((x.shape, I8), ((*x.shape[:-1], 1), F32))
        tile, channels, cores = round_up(self.tile_size or 256, 64), self.grid.channels, self.grid.cores
        spec, rows, tiles = design(tile, NAMES[x.dtype]), scales.size, ceil_div(x.shape[-1], tile) or 1
        whole = Cropped(codes, tiles * tile)
        source, target = (
            padded(x, tiles * tile).reshape(rows, tiles, tile),
            whole.buffer.reshape(rows, tiles, tile),
        )
        given, written = source, target
        if channels > 1:
            given = np.zeros((round_up(rows, channels), tiles, tile), x.dtype)
            given[:rows] = source
            given = given.reshape(-1, channels, tiles, tile).swapaxes(1, 2).copy().reshape(given.shape)
            written = empty(given.shape, I8)
        summary = np.empty((len(given), 16), F32)

        buckets = [b for b in BUCKETS if b == 1 or b * cores * tiles * tile <= _DISPATCH_ELEMENTS]
        for first, bucket in (
            [(0, b) for b in buckets] if run.every_design else cut(ceil_div(rows, cores), buckets)
        ):
            part = slice(first * cores, (first + bucket) * cores)
            run.launch(
                two_pass_design(spec, self.grid, bucket, tiles), (given[part], written[part], summary[part])
            )

        if channels > 1:
            target[:] = (
                written.reshape(-1, tiles, channels, tile).swapaxes(1, 2).reshape(written.shape)[:rows]
            )
        scales.reshape(-1)[:] = summary[:rows, 0]
        return whole.crop(), scales

    def _reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return quantize_i8(x)

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray) -> Verdict:
        codes, scales = results
        if ulps(scales, quantize_i8(x)[1]) > 1:
            return Verdict(np.inf, 0.51, "steps")
        with np.errstate(invalid="ignore"):
            steps = np.where(np.isfinite(scales), to_float64(x) / scales, 0)
        return Verdict(worst_ratio(np.abs(codes - steps), 1), 0.51, "steps")

    def _shape(self, x: np.ndarray) -> tuple[int, int]:
        return 1, max(x.shape[-1], 1)

    def variant(self, x: np.ndarray) -> dict[str, Any]:
        return {"dtype": NAMES[x.dtype]}

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        (plain,) = super().trials(*inputs, **keywords)
        return [plain, with_extremes(plain.inputs)]

    def example(self, shape: tuple[int, int], seed: int = 0, dtype: str = "bf16") -> tuple[np.ndarray]:
        return (sample(shape, dtype, seed),)
