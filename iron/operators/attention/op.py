import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import integer
from iron.formats.dtypes import BF16, E4M3, F32, I32, NAMES, WIDE
from iron.formats.minifloat import round_to
from iron.formats.packing import ceil_div
from iron.operators.attention import operands
from iron.operators.attention.design import NO_WINDOW, AttentionProblem, AttentionTask, attend, float_word
from iron.operators.attention.layout import MOST_TOKENS, HeadFormat, most_group
from iron.operators.attention.reference import Scoring, attention, verdict
from iron.operators.attention.unit import AttentionUnit, grids
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case, Operator
from iron.operators.common.trials import Trial
from iron.program import Array, Plan
from iron.program.parameters import derive
from iron.program.steps import AnyTask


class Attention(Operator):
    """`op(q [T, H, D], k [S, G, D], v [S, G, D], k_scale=1, v_scale=1, lengths=None, sinks=None)`: attention.

    The result is bf16 [T, H, D]. q is the last T of the S positions, and each run of H / G of its heads
    shares a head of k and v, which are bf16 or e4m3. A query sees the positions less than `window` from its
    own, and if `causal` none after it. With `lengths`, the tokens are several sequences, end to end. `scale`
    is 1 / sqrt(D) if not given, and `softcap` turns a score s into softcap * tanh(s / softcap). Within 1% in
    the 2-norm, and each result within 2^-5 of its weighted mean of |v|.
    """

    name = "attention"
    any_length = floats_vary = True
    default_channels = max_channels = 4
    # These are for operators that were pickled before the two options.
    causal = True
    softcap: float | None = None
    cases: ClassVar[tuple[Case, ...]] = (
        Case("40 tokens", variant={"tokens": 40}),
        Case("one token"),
        Case("5 tokens", variant={"tokens": 5}),
        Case("5 tokens, sinks and a soft cap", {"softcap": 3.0}, {"tokens": 5, "sinks": True}),
        Case("3 sequences, not causal", {"causal": False}, {"tokens": 40, "sequences": 3}),
        Case("one token, f32 and e4m3, a window", {"window": 100}, {"dtype": "f32", "cache": "e4m3"}),
        Case("one token, heads of 40", variant={"head_size": 40}),
        Case(
            "40 tokens, f16, heads of 250, a window",
            {"window": 9},
            {"tokens": 40, "dtype": "f16", "head_size": 250},
        ),
    )

    def __init__(
        self,
        scale: float | None = None,
        window: int | None = None,
        causal: bool = True,
        softcap: float | None = None,
        **placement: Any,
    ) -> None:
        super().__init__(**placement)
        self.scale = None if scale is None else operands.factor(scale, "scale")
        self.window = None if window is None else integer(window, "window")
        if self.window is not None and self.window < 1:
            raise IronValueError(f"window must be at least 1, or None for no window, but got {window}")
        if not isinstance(causal, bool | np.bool_):
            raise IronTypeError(f"causal must be True or False, but got {causal!r}")
        self.causal = bool(causal)
        self.softcap = None if softcap is None else operands.factor(softcap, "softcap")
        if self.softcap is not None and not 1 <= self.softcap <= 100:
            raise IronValueError(f"softcap must be from 1 to 100, or None for no cap, but got {softcap}")

    def _prepare(
        self,
        q: Any,
        k: Any,
        v: Any,
        k_scale: Any = 1.0,
        v_scale: Any = 1.0,
        lengths: Any = None,
        sinks: Any = None,
    ) -> tuple[Any, ...]:
        arrays = operand(q, "q", WIDE), operand(k, "k", (BF16, E4M3)), operand(v, "v", (BF16, E4M3))
        scales = operands.cache_scale(k_scale, "k_scale"), operands.cache_scale(v_scale, "v_scale")
        return *arrays, *scales, operands.sequence_lengths(lengths), operands.sink_scores(sinks)

    def _plan(
        self,
        plan: Plan,
        q: Array,
        k: Array,
        v: Array,
        k_scale: Any,
        v_scale: Any,
        lengths: Array | None,
        sinks: Array | None,
    ) -> Array:
        operands.check_shapes(q, k, v)
        tokens, heads, size = q.shape
        positions, kv_heads, _ = k.shape
        if self.causal or self.window:
            message = "q has {low} tokens, but k and v have only {high} positions, q's included"
            plan.require(tokens, positions, message)
        plan.require(min(tokens, 1), positions, "k and v have no positions")
        for low, high in ((positions, v.shape[0]), (v.shape[0], positions)):
            plan.require(low, high, "k and v must have as many positions, but have {low} and {high}")
        for low, high in () if lengths is None else ((tokens, positions), (positions, tokens)):
            plan.require(low, high, "with lengths, q and k must have as many rows, but have {low} and {high}")
        extras = operands.extras_of(plan, q, k, k_scale, v_scale, lengths, sinks)
        y = plan.output(q.shape, BF16)
        if y.size:
            unit = AttentionUnit(
                HeadFormat(size, NAMES[q.dtype], NAMES[k.dtype]),
                tile_size=self.tile_size,
                has_sinks=sinks is not None,
                has_cap=self.softcap is not None,
            )
            if group := _pass_group(q, k, lengths):
                unit = replace(unit, kv_heads=kv_heads if group * kv_heads == heads else 1, group=group)
            numbers = (1.0 if isinstance(scale, Array) else scale for scale in (k_scale, v_scale))
            key_scale, value_scale = (plan.parameter(derive(float_word, number)) for number in numbers)
            problem = AttentionProblem(
                tokens=tokens,
                heads=heads,
                kv_heads=kv_heads,
                positions=positions,
                most_positions=plan.most_rows(k),
                window=min(self.window or NO_WINDOW, NO_WINDOW),
                causal=self.causal,
                scale=self._scale(size),
                softcap=self.softcap,
                key_scale=key_scale,
                value_scale=value_scale,
            )
            encodes = lengths is not None or not self.causal
            sizes = grids(unit, self.target, self.num_aie_columns, self.num_channels, encodes)
            given = q, k, k_scale, v_scale, lengths, sinks
            task = AttentionTask(unit, sizes, problem)
            attend(plan, task, q, k, v, extras, y, lambda block: self._block_task(block, *given))
        return y

    def _block_task(self, task: AttentionTask, *operands: Any) -> AnyTask:
        """Choose the task of a block of tokens, for a subclass that has another."""
        return task

    def _scale(self, size: int) -> float:
        return self.scale or 1 / math.sqrt(size)

    def _problem(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        q, k, v, k_scale, v_scale, lengths, sinks = self._prepare(*inputs, **keywords)
        if lengths is not None:
            operands.check_lengths(lengths, len(q))
        scale = self._scale(q.shape[-1]) * np.asarray(k_scale, np.float64)
        return q, k, v, Scoring(scale, v_scale, self.window, self.causal, lengths, sinks, self.softcap)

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
        sequences: int = 0,
        sinks: bool = False,
    ) -> tuple[Any, ...]:
        """k has as many values as `shape`, or else as many positions as q has tokens.

        With `sequences`, q has as many rows as k, up to `tokens` for each. They are cut at random places.
        """
        positions = 0
        if all(shape):
            positions = max(ceil_div(math.prod(shape), max(kv_heads * head_size, 1)), tokens)
        if sequences:
            positions = tokens = min(positions, sequences * tokens)
        tokens = min(tokens, positions)
        arrays = random_inputs(positions, seed, tokens, heads, kv_heads, head_size, dtype, cache)
        lengths = _random_lengths(tokens, sequences, seed) if sequences else None
        if sinks:
            return *arrays, 1.0, 1.0, lengths, _sinks(heads)
        return (*arrays, 1.0, 1.0, lengths) if sequences else arrays

    def variant(self, *inputs: Any, **keywords: Any) -> dict[str, Any]:
        """The tokens of a pass or of sequences do not choose the image, but what its kernels cost."""
        q, k, _, _, _, lengths, sinks = self._prepare(*inputs, **keywords)
        (tokens, heads, size), kv_heads = q.shape, k.shape[1]
        variant: dict[str, Any] = {"tokens": 64}
        if _pass_group(q, k, lengths):
            variant = {"tokens": tokens or 1, "heads": heads, "kv_heads": kv_heads}
        elif lengths is not None:
            sharing = min(heads // kv_heads, 4) or 1
            variant = {"tokens": min(tokens, 256) or 1, "heads": sharing, "kv_heads": 1, "sequences": 1}
        if sinks is not None:
            variant["sinks"] = True
        return variant | {"head_size": size, "dtype": NAMES[q.dtype], "cache": NAMES[k.dtype]}

    def trial_inputs(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        """Cores get whole objects, and one sequence, so they skip few keys. A pass gets several spans."""
        variant = self._variant(inputs, keywords)
        has_sinks, has_lengths = variant.pop("sinks", False), variant.pop("sequences", 0)
        positions = variant["tokens"] if has_lengths else 1085 if "heads" in variant else 512
        q, k, v = random_inputs(positions, **variant)
        lengths = np.array([positions], I32) if has_lengths else None
        return (
            q,
            k,
            v,
            self._unit_k_scale(q.shape[2]),
            1.0,
            lengths,
            _sinks(q.shape[1]) if has_sinks else None,
        )

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        """Blocks get a head for each column. In the second trial the softmax must rescale its sums."""
        variant, positions, lengths = self._variant(inputs, keywords), 1085, None
        has_sinks = variant.pop("sinks", False)
        if variant.pop("sequences", 0):
            variant, positions = variant | {"tokens": 90, "heads": 8, "kv_heads": 8}, 90
            lengths = np.array([13, 0, 77], I32)
        elif "heads" not in variant:
            variant, positions = variant | {"tokens": 19, "heads": 16, "kv_heads": 8}, 150
        q, k, v = random_inputs(positions, **variant)
        k_scale = self._unit_k_scale(variant["head_size"])
        rising = (k.astype(F32) * np.linspace(1, 12, len(k), dtype=F32)[:, None, None]).astype(k.dtype)
        poisoned = q.copy()
        poisoned[-1, 1:2, 0] = np.nan
        k_scales = np.clip(k_scale * np.linspace(1, 0.5, k.shape[1], dtype=F32), 2.0**-30, None)
        v_scales = np.linspace(0.3, 2, k.shape[1], dtype=F32)
        sinks = _sinks(q.shape[1]) if has_sinks else None
        return [
            Trial("random values and scales", (q, k, v, k_scales, v_scales, lengths, sinks)),
            Trial("rising scores, and a NaN", (poisoned, rising, v, k_scale, 0.3, lengths, sinks)),
        ]

    def _unit_k_scale(self, size: int) -> float:
        """Choose a `k_scale` that gives scores of about 1, whatever the operator's own scale."""
        return min(max(1 / math.sqrt(size) / self._scale(size), 2.0**-30), 2.0**30)

    def elements(self, *inputs: Any, **keywords: Any) -> int:
        """Count the values of k."""
        return math.prod(self._prepare(*inputs, **keywords)[1].shape)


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


def _sinks(heads: int) -> np.ndarray:
    return np.linspace(-2, 8, heads, dtype=F32)


def _random_lengths(tokens: int, sequences: int, seed: int) -> np.ndarray:
    cuts = np.sort(np.random.default_rng(seed).integers(0, tokens + 1, sequences - 1))
    return np.diff(cuts, prepend=0, append=tokens).astype(I32)


def _pass_group(q: Any, k: Any, lengths: Any) -> int:
    """Count the queries of a token that a core takes with one key in a pass. For a block, give 0.

    If more share a key than fit, they go in equal groups, unless those would be too small.
    """
    tokens, heads, size = q.shape
    sharing = heads // k.shape[1]
    if tokens > MOST_TOKENS or lengths is not None or not sharing:
        return 0
    group = max(n for n in range(1, most_group(size) + 1) if sharing % n == 0)
    return group if group >= min(sharing, 4) else 0
