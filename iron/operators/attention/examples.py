"""Inputs for attention's examples and trials."""

import math
from typing import Any

import numpy as np

from iron.formats.dtypes import F32
from iron.operators.common.arrays import sample
from iron.operators.common.trials import Trial


def random(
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


def typical(variant: dict[str, Any], scale: float) -> tuple[Any, ...]:
    """Cores have all their rows, and mostly whole blocks. A token has more keys than a core holds scores."""
    return *random(512 if "tokens" in variant else 1085, **variant), _k_scale(variant, scale)


def trials(variant: dict[str, Any], scale: float) -> list[Trial]:
    """Blocks of queries get a head for each column. In the second trial the softmax must rescale its sums."""
    if "tokens" in variant:
        variant = variant | {"tokens": 19, "heads": 16, "kv_heads": 8}
    q, k, v = random(150 if "tokens" in variant else 1085, **variant)
    rising = (k.astype(F32) * np.linspace(1, 12, len(k), dtype=F32)[:, None, None]).astype(k.dtype)
    poisoned = q.copy()
    poisoned[-1, 1:2, 0] = np.nan
    return [
        Trial("random values", (q, k, v, _k_scale(variant, scale), 0.3)),
        Trial("rising scores, and a NaN", (poisoned, rising, v, _k_scale(variant, scale))),
    ]


def _k_scale(variant: dict[str, Any], scale: float) -> float:
    """Gives scores of about 1, whatever the operator's own scale."""
    return min(max(1 / math.sqrt(variant["head_size"]) / scale, 2.0**-30), 2.0**30)
