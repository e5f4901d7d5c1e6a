import math
from typing import Any

import numpy as np

from iron.dataflow import Expression, Int
from iron.dataflow.patterns.wiring import Grid
from iron.errors import IronValueError
from iron.formats.checks import integer, one_of
from iron.formats.dtypes import BF16, F32, U8
from iron.formats.minifloat import round_to
from iron.formats.packing import ceil_div, round_up
from iron.limits import check_limit
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case, Operator
from iron.operators.common.trials import Trial
from iron.operators.gated_delta_rule.design import DEPTH_STEP, LANES, MOST_DEPTH, DeltaTask, DeltaUnit
from iron.operators.gated_delta_rule.reference import Recurrence, gated_delta_rule, verdict
from iron.program import Array, Plan

_MOST_SHARING_TOKENS = 64  # More are worth all the cores, and two switches of images.


class GatedDeltaRule(Operator):
    """`op(q, k, v, g, beta, state, count=None)` -> `(y, state)`: the linear attention of Qwen3.5.

    q and k are bf16 [T, Hk, Dk], v is bf16 [T, Hv, Dv], g and beta are f32 [T, Hv], and the state S is f32
    [Hv, Dk, Dv]. For each token and head, S <- exp(g) S, then S <- S + k (beta (v - S^T k))^T, and y = S^T q.
    Tokens from `count` on leave S as it is, and give zeros. Head h of v uses head h // (Hv / Hk) of q and k,
    or with `pairing="tiled"` head h % Hk. Each head's y and S are within 1% in the 2-norm.
    """

    name = "gated_delta_rule"
    ints_vary = True
    default_channels = max_channels = 4
    cases = (
        Case("heads of 128"),
        Case("one token, tiled", {"pairing": "tiled"}, {"tokens": 1}),
        Case("keys of 160, values of 40", variant={"depth": 160, "width": 40}),
    )

    def __init__(self, pairing: str = "grouped", **placement: Any) -> None:
        super().__init__(**placement)
        self.pairing = one_of(pairing, "pairing", ("grouped", "tiled"))

    def _prepare(
        self, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, count: Any = None
    ) -> tuple[Any, ...]:
        named = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state}
        arrays = [operand(x, name, (BF16,) if name in "qkv" else (F32,)) for name, x in named.items()]
        is_ready = count is None or isinstance(count, Expression)
        return *arrays, count if is_ready else integer(count, "count")

    def _plan(
        self, plan: Plan, q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, count: Int | None
    ) -> tuple[Array, Array]:
        _validate(q, k, v, g, beta, state)
        (tokens, heads, width), depth = v.shape, q.shape[2]
        count = tokens if count is None else count
        plan.require(0, count, "count must not be negative, but is {high}")
        plan.require(count, tokens, "count is {low}, but there are only {high} tokens")
        y, new_state = plan.outputs((v.shape, BF16), (state.shape, F32))
        if not y.size:
            plan.copy(new_state, state)
            return y, new_state

        grids = self._grids(tokens, width)
        unit = DeltaUnit(round_up(depth, DEPTH_STEP), self.tile_size)
        wide = round_up(width, LANES * grids[0].channels)
        heads_of = plan.padded(q, unit.depth), plan.padded(k, unit.depth), plan.padded(v, wide)
        streams = [plan.pitched(x, axes=x.ndim - 1) for x in (*heads_of, g, beta)]
        inputs, pitches = zip(*streams, strict=True)
        old, new = state, new_state
        if (unit.depth, wide) != (depth, width):  # The host pads odd sizes with zeros, which change nothing.
            old, new = (plan.scratch((heads, unit.depth, wide), F32) for _ in range(2))
            plan.fill_with_zeros(old)
            plan.copy(old[:, :depth, :width], state)
        task = DeltaTask(unit, grids, tokens, count, self._key_heads(q, v), wide, pitches)
        plan.step(task, (*inputs, old), (plan.cropped(y, wide), new, plan.scratch((0,), U8)))
        plan.copy(new_state, new[:, :depth, :width])
        return y, new_state

    def _grids(self, tokens: int, width: int) -> tuple[Grid, ...]:
        """A column has as many cores as share out a head's values evenly.

        Beside other units it has at most two, since its memory tile has few channels left to join them.
        """
        counts = (
            [self.num_channels]
            if self.num_channels
            else [n for n in (4, 3, 2, 1) if ceil_div(width, LANES) % n == 0]
        )
        alone = Grid(self.target, self.grid.columns, counts[0])
        if tokens > _MOST_SHARING_TOKENS:
            return (alone,)
        few = next((n for n in counts if n <= 2 and counts[0] % n == 0), counts[0])
        return tuple(dict.fromkeys([alone, *(Grid(self.target, grid.columns, few) for grid in self.grids)]))

    def _key_heads(self, q: Any, v: Any) -> tuple[int, ...]:
        keys, heads = q.shape[1], v.shape[1]
        return tuple(h % keys if self.pairing == "tiled" else h * keys // heads for h in range(heads))

    def _exact(self, *inputs: Any, **keywords: Any) -> Recurrence:
        *arrays, count = self._prepare(*inputs, **keywords)
        q, _, v, *_ = arrays
        return gated_delta_rule(arrays, self._key_heads(q, v), len(q) if count is None else count)

    def _reference(self, *inputs: Any, **keywords: Any) -> tuple[np.ndarray, np.ndarray]:
        exact = self._exact(*inputs, **keywords)
        return round_to(exact.y, BF16), round_to(exact.state, F32)

    def _check(self, results: tuple[np.ndarray, ...], *inputs: Any, **keywords: Any) -> Verdict:
        y, state = results
        return verdict(y, state, self._exact(*inputs, **keywords))

    def variant(self, *inputs: Any, **keywords: Any) -> dict[str, Any]:
        q, _, v, *_ = self._prepare(*inputs, **keywords)
        return {"depth": q.shape[2], "width": v.shape[2]}

    def trial_inputs(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        return random_inputs(3, 1, 2, **self._variant(inputs, keywords))

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        """Every column gets a head: for two rounds, of which the last ends in padding, and for one token."""
        variant, heads = self._variant(inputs, keywords), 2 * self.grid.columns
        return [
            Trial("many tokens", (*random_inputs(35, heads // 2, heads // 2, **variant), 34)),
            Trial("one token", random_inputs(1, heads // 2, heads, **variant)),
        ]

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        tokens: int | None = None,
        depth: int = 128,
        width: int = 128,
    ) -> tuple[np.ndarray, ...]:
        """v has a token for each row of `shape`, unless `tokens` is given, and heads for its columns."""
        rows, columns = shape
        heads = max(ceil_div(columns, width), 1)
        count = (tokens or rows) if rows and columns else 0
        return random_inputs(count, heads // math.gcd(heads, 2), heads, depth, width, seed)

    def elements(self, *inputs: Any, **keywords: Any) -> int:
        """Count the values of v."""
        return int(self._prepare(*inputs, **keywords)[2].size)


def random_inputs(
    tokens: int, key_heads: int, heads: int, depth: int, width: int, seed: int = 0
) -> tuple[np.ndarray, ...]:
    """Keys have a length of 1, and decays range from very slow to very fast."""
    rng = np.random.default_rng(seed)
    q, k = rng.standard_normal((2, tokens, key_heads, depth), F32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    g, beta = -np.exp(rng.uniform(-9, 1.5, (tokens, heads))), rng.random((tokens, heads), F32)
    v, state = (
        sample((tokens, heads, width), "bf16", seed + 1),
        sample((heads, depth, width), "f32", seed + 2),
    )
    return q.astype(BF16), k.astype(BF16), v, g.astype(F32), beta, state / np.float32(4)


def _validate(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> None:
    fits = q.ndim == v.ndim == 3 and k.shape == q.shape and v.shape[0] == q.shape[0]
    if not (
        fits and g.shape == beta.shape == v.shape[:2] and state.shape == (v.shape[1], q.shape[2], v.shape[2])
    ):
        raise IronValueError(
            "expected q and k [T, Hk, Dk], v [T, Hv, Dv], g and beta [T, Hv], and the state [Hv, Dk, Dv], "
            "but got " + ", ".join(str(list(x.shape)) for x in (q, k, v, g, beta, state))
        )
    if not q.shape[1] or v.shape[1] % q.shape[1]:
        raise IronValueError(f"v's {v.shape[1]} heads must be a multiple of the {q.shape[1]} of q and k")
    if not q.shape[2]:
        raise IronValueError("a head of q and k must have at least one value")
    check_limit("the size of a head of q and k", q.shape[2], MOST_DEPTH)
