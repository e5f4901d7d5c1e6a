import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from iron.dataflow.expression import same
from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import integer
from iron.formats.dtypes import BF16, E4M3, F32, NAMES, WIDE
from iron.formats.minifloat import round_to
from iron.formats.packing import ceil_div
from iron.operators.attention.design import NO_WINDOW, AttentionProblem, attend
from iron.operators.attention.layout import HeadFormat, most_group
from iron.operators.attention.reference import attention, verdict
from iron.operators.attention.unit import AttentionUnit, grids
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case, Operator
from iron.operators.common.trials import Trial
from iron.program import Array, Plan
from iron.tensors import as_numpy

MAX_HEAD_SIZE = 256


class Attention(Operator):
    """`op(q [T, H, D], k [S, G, D], v [S, G, D], k_scale=1, v_scale=1)`: causal attention, as bf16 [T, H, D].

    q is the last T of the S positions, and each run of H / G of its heads shares a head of k and v, which are
    bf16 or e4m3. A query sees the last `window` positions, its own included. `scale` is 1 / sqrt(D) if not
    given. Within 1% in the 2-norm, and each result within 2^-5 of its weighted mean of |v|.
    """

    name = "attention"
    any_length = True
    default_channels = max_channels = 4
    cases = (
        Case("40 tokens", variant={"tokens": 40}),
        Case("one token"),
        Case("one token, f32 and e4m3, a window", {"window": 100}, {"dtype": "f32", "cache": "e4m3"}),
        Case("one token, heads of 40", variant={"head_size": 40}),
        Case(
            "40 tokens, f16, heads of 250, a window",
            {"window": 9},
            {"tokens": 40, "dtype": "f16", "head_size": 250},
        ),
    )

    def __init__(self, scale: float | None = None, window: int | None = None, **placement: Any) -> None:
        super().__init__(**placement)
        self.scale = None if scale is None else _factor(scale, "scale")
        self.window = None if window is None else integer(window, "window")
        if self.window is not None and self.window < 1:
            raise IronValueError(f"window must be at least 1, or None for no window, but got {window}")

    def _prepare(self, q: Any, k: Any, v: Any, k_scale: Any = 1.0, v_scale: Any = 1.0) -> tuple[Any, ...]:
        arrays = operand(q, "q", WIDE), operand(k, "k", (BF16, E4M3)), operand(v, "v", (BF16, E4M3))
        return *arrays, _factor(k_scale, "k_scale"), _factor(v_scale, "v_scale")

    def _plan(self, plan: Plan, q: Array, k: Array, v: Array, k_scale: float, v_scale: float) -> Array:
        _validate(q, k, v)
        tokens, heads, size = q.shape
        positions, kv_heads, _ = k.shape
        plan.require(
            tokens, positions, "q has {low} tokens, but k and v have only {high} positions, q's included"
        )
        for low, high in ((positions, v.shape[0]), (v.shape[0], positions)):
            plan.require(low, high, "k and v must have as many positions, but have {low} and {high}")
        y = plan.output(q.shape, BF16)
        if y.size:
            unit = AttentionUnit(HeadFormat(size, NAMES[q.dtype], NAMES[k.dtype]), tile_size=self.tile_size)
            if _is_token(q, k):
                unit = replace(unit, kv_heads=kv_heads, group=heads // kv_heads)
            problem = AttentionProblem(
                tokens=tokens,
                heads=heads,
                kv_heads=kv_heads,
                positions=positions,
                most_positions=plan.most_rows(k),
                window=min(self.window or NO_WINDOW, NO_WINDOW),
                scale=self._scale(size) * k_scale,
                value_scale=v_scale,
            )
            sizes = grids(unit, self.target, self.num_aie_columns, self.num_channels)
            attend(plan, unit, sizes, problem, q, k, v, y)
        return y

    def _scale(self, size: int) -> float:
        return self.scale or 1 / math.sqrt(size)

    def _problem(self, q: Any, k: Any, v: Any, k_scale: Any = 1.0, v_scale: Any = 1.0) -> tuple[Any, ...]:
        q, k, v, k_scale, v_scale = self._prepare(q, k, v, k_scale, v_scale)
        return q, k, v, self._scale(q.shape[-1]) * k_scale, self.window, v_scale

    def _reference(self, *inputs: Any, **keywords: Any) -> np.ndarray:
        return round_to(attention(*self._problem(*inputs, **keywords)), BF16)

    def _check(self, results: tuple[np.ndarray, ...], *inputs: Any, **keywords: Any) -> Verdict:
        return verdict(results[0], *self._problem(*inputs, **keywords))

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        tokens: int = 1,
        heads: int = 8,
        kv_heads: int = 2,
        head_size: int = 64,
        dtype: str = "bf16",
        cache: str = "bf16",
    ) -> tuple[Any, ...]:
        """k has as many values as `shape`, or else as many positions as q has tokens."""
        positions = 0
        if all(shape):
            positions = max(ceil_div(math.prod(shape), max(kv_heads * head_size, 1)), tokens)
        tokens = min(tokens, positions)
        return random_inputs(positions, seed, tokens, heads, kv_heads, head_size, dtype, cache)

    def variant(self, q: Any, k: Any, v: Any, k_scale: Any = 1.0, v_scale: Any = 1.0) -> dict[str, Any]:
        layout = {"heads": q.shape[1], "kv_heads": k.shape[1]} if _is_token(q, k) else {"tokens": 64}
        return layout | {"head_size": q.shape[2], "dtype": NAMES[q.dtype], "cache": NAMES[k.dtype]}

    def trial_inputs(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        """Cores get all their rows, and mostly whole blocks. A token gets more keys than fit a span."""
        variant = self._variant(inputs, keywords)
        positions = 512 if "tokens" in variant else 1085
        return *random_inputs(positions, **variant), self._unit_k_scale(variant["head_size"])

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        """Blocks get a head for each column. In the second trial the softmax must rescale its sums."""
        variant, positions = self._variant(inputs, keywords), 1085
        if "tokens" in variant:
            variant, positions = variant | {"tokens": 19, "heads": 16, "kv_heads": 8}, 150
        q, k, v = random_inputs(positions, **variant)
        k_scale = self._unit_k_scale(variant["head_size"])
        rising = (k.astype(F32) * np.linspace(1, 12, len(k), dtype=F32)[:, None, None]).astype(k.dtype)
        poisoned = q.copy()
        poisoned[-1, 1:2, 0] = np.nan
        return [
            Trial("random values", (q, k, v, k_scale, 0.3)),
            Trial("rising scores, and a NaN", (poisoned, rising, v, k_scale)),
        ]

    def _unit_k_scale(self, size: int) -> float:
        """Choose a `k_scale` that gives scores of about 1, whatever the operator's own scale."""
        return min(max(1 / math.sqrt(size) / self._scale(size), 2.0**-30), 2.0**30)

    def elements(self, q: Any, k: Any, v: Any, k_scale: Any = 1.0, v_scale: Any = 1.0) -> int:
        """Count the values of k."""
        return math.prod(k.shape)


def random_inputs(
    positions: int,
    seed: int = 0,
    tokens: int = 1,
    heads: int = 8,
    kv_heads: int = 2,
    head_size: int = 64,
    dtype: str = "bf16",
    cache: str = "bf16",
) -> tuple[np.ndarray, ...]:
    k, v = (sample((positions, kv_heads, head_size), cache, 3 * seed + i) for i in (1, 2))
    return sample((tokens, heads, head_size), dtype, 3 * seed), k, v


def _is_token(q: Any, k: Any) -> bool:
    return bool(q.shape[0] == 1 and q.shape[1] <= most_group(q.shape[2]) * k.shape[1])


def _factor(value: Any, name: str) -> float:
    if isinstance(value, Array | bool) or not (isinstance(value, Real) or hasattr(value, "__array__")):
        raise IronTypeError(f"{name} must be a number, but got {type(value).__name__}")
    if not isinstance(value, Real):
        if (array := as_numpy(value, name)).size != 1 or array.dtype.kind not in "iufV":
            raise IronValueError(
                f"{name} must be one number, but got {array.dtype} of shape {list(array.shape)}"
            )
        value = array.item()
    if not 2.0**-30 <= value <= 2.0**30:
        raise IronValueError(f"{name} must be from 2^-30 to 2^30, but got {value}")
    return float(value)


def _validate(q: Array, k: Array, v: Array) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 3:
            raise IronValueError(
                f"{name} must be [positions, heads, head size], but has shape {list(x.shape)}"
            )
    if not all(isinstance(size, int) for size in (*q.shape, *k.shape[1:], *v.shape[1:])):
        raise IronTypeError("only the number of positions of k and v may depend on a program's int argument")
    if k.dtype != v.dtype:
        raise IronTypeError(f"k and v must have one dtype, but are {k.dtype} and {v.dtype}")
    heads, size, kv_heads = q.shape[1], q.shape[2], k.shape[1]
    if k.shape[1:] != v.shape[1:] or not same(k.shape[2], size):
        raise IronValueError(
            f"k and v must have the same heads, of q's size, but q, k and v have shapes {list(q.shape)}, "
            f"{list(k.shape)} and {list(v.shape)}"
        )
    if size % 2 or not 2 <= size <= MAX_HEAD_SIZE:
        raise IronValueError(f"the head size must be even, and from 2 to {MAX_HEAD_SIZE}, but is {size}")
    if kv_heads == 0 or heads % kv_heads:
        raise IronValueError(f"q's {heads} heads must be a multiple of the {kv_heads} of k and v")
