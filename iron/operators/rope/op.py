from typing import Any

import numpy as np

from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import one_of
from iron.formats.dtypes import BF16, DTYPES, NAMES, WIDE
from iron.formats.minifloat import round_to
from iron.formats.packing import ceil_div
from iron.limits import MAX_HEAD, check_limit
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.rope.design import ONE_TILE, design
from iron.operators.rope.reference import pair_lengths, rope
from iron.operators.rows.accuracy import TINY, share_of
from iron.operators.rows.task import RowsOperator, alike, declare, streamed
from iron.operators.rows.unit import lanes_for
from iron.program import Array, Plan


class RoPE(RowsOperator):
    """`op(x [T, H, D], cos [T, R / 2], sin [T, R / 2])`: turns the two halves of each head's first R values.

    The result is bf16, within 2^-7 of each pair's length.
    """

    name = "rope"
    cases = (
        Case("heads of 64"),
        Case("96 of 128, bf16 angles", variant={"head": 128, "turned": 96, "angles": "bf16"}),
        Case("heads of 80, f16", variant={"head": 80, "turned": 80, "dtype": "f16"}),
        Case("24 of 32", variant={"head": 32, "turned": 24}),
    )

    def _plan(self, plan: Plan, x: Array, cos: Array, sin: Array) -> Array:
        x, cos = operand(x, "x", WIDE), operand(cos, "cos", WIDE)
        sin = alike(sin, "sin", cos, "cos")
        if (
            x.ndim != 3
            or cos.ndim != 2
            or cos.shape[0] != x.shape[0]
            or not 0 < 2 * cos.shape[1] <= x.shape[2]
        ):
            raise IronValueError(
                "expected x [T, H, D], and cos and sin [T, R / 2] with R from 2 to D, "
                f"but got {x.shape} and {cos.shape}"
            )
        if sin.dtype != cos.dtype:
            raise IronTypeError(f"cos and sin must have one dtype, but are {cos.dtype} and {sin.dtype}")
        check_limit("the head size", x.shape[2], MAX_HEAD)
        y = plan.output(x.shape, BF16)
        tokens, heads, head = x.shape
        lanes = lanes_for(head, cos.shape[1])

        def turn(x: Array, y: Array, unbroken: int) -> bool:
            """Declare the step if it fits a core, and tell whether it did."""
            sources, streams = streamed(plan, x, axes=2)
            work = design(x, streams, cos, lanes, unbroken)
            if not work.most_lines:
                return False
            declare(plan, self, work, (*sources, cos, sin), (y,))
            return True

        if not x.size or (head % 2 == 0 and turn(x, y, head)):
            return y
        # A tile of whole heads that is also whole objects is too large, as for heads of 100.
        if tokens == 1 and head % 2 == 0:
            most = ONE_TILE // head
            for first in range(0, heads, most):
                some = slice(first, min(first + most, heads))
                turn(x[:, some], y[:, some], ONE_TILE)
        else:
            width = 1 << (head - 1).bit_length()
            turn(plan.padded(x, width), plan.cropped(y, width), width)
        return y

    def _reference(self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        return round_to(rope(x, cos, sin), BF16)

    def _check(
        self, results: tuple[np.ndarray, ...], x: np.ndarray, cos: np.ndarray, sin: np.ndarray
    ) -> Verdict:
        exact = rope(x, cos, sin)
        allowed = 2.0**-7 * pair_lengths(exact, cos.shape[1]) + 4 * TINY
        return Verdict(share_of(allowed, results[0], exact), 1, "of the bound")

    def variant(self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> dict[str, Any]:
        return {
            "dtype": NAMES[x.dtype],
            "angles": NAMES[cos.dtype],
            "head": x.shape[2],
            "turned": 2 * cos.shape[1],
        }

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        dtype: str = "bf16",
        angles: str = "f32",
        head: int = 64,
        turned: int = 64,
    ) -> tuple[np.ndarray, ...]:
        x = sample((shape[0], ceil_div(shape[1], head), head), dtype, seed)
        turns = np.random.default_rng(seed + 1).uniform(0, 2 * np.pi, (shape[0], turned // 2))
        angle_dtype = DTYPES[one_of(angles, "angles", DTYPES)]
        return x, round_to(np.cos(turns), angle_dtype), round_to(np.sin(turns), angle_dtype)
