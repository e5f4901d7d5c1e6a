"""The first-run trials of a matmul. What they expect comes from the weight as it was before `repack`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from iron.formats import BlockWeight
from iron.formats.dtypes import BF16, DTYPES, E4M3, U8
from iron.operators.common.arrays import sample
from iron.operators.common.sample_weights import sample_weight
from iron.operators.common.trials import Trial
from iron.operators.matmul.design import gemv_rows
from iron.operators.matmul.records import AnyWeight
from iron.operators.matmul.unit import Activations

# A GEMM has bands of 8 rows, and two groups of cores. These give full and partial bands, and a shared row.
MANY_ROWS, FEW_ROWS = 40, 9
# A strip for each column, and then one more for the first alone; a short last record, and then none.
EVEN, RAGGED = (512, 512), (576, 320)
SHORT = (64, 296)  # the rows unit and dense weights have code for a K that ends inside a slice


def matmul_trials(
    variant: dict[str, Any],
    activations: Activations,
    repack: Callable[..., Any],
    linear: Callable[..., np.ndarray],
) -> list[Trial]:
    """Make the trials of an operator that packs weights with `repack`, and whose reference is `linear`.

    The first has a bias. The others have none, so that they also show one that was left behind.
    """

    def trial(label: str, x: np.ndarray, weight: AnyWeight, bias: np.ndarray | None = None) -> Trial:
        x = x.astype(DTYPES[variant["dtype"]])
        return Trial(label, (x, repack(weight, bias)), lambda: linear(x, _values(weight), bias))

    def sampled(shape: tuple[int, int]) -> AnyWeight:
        names = "scheme", "group_size", "scales", "zeros", "symmetric"
        return sample_any_weight(shape, 0, *(variant[name] for name in names))

    rng = np.random.default_rng(0)
    many, few = (gemv_rows(activations), 1) if variant["rows"] == 1 else (MANY_ROWS, FEW_ROWS)
    ragged, weight = sampled(RAGGED), sampled(EVEN)
    bias: np.ndarray = rng.integers(-(2**14), 2**14, (ragged.shape[0],)) * 2.0**-10
    # GGUF's scales have too many bits, and with a scale for each slice of x the sums are rounded.
    is_exact = not isinstance(ragged, BlockWeight) and activations != "slice"
    steps = _whole_steps(rng, many, ragged.shape[1])
    first = trial("exact sums" if is_exact else "a bias", steps, _short(rng, ragged), bias)
    # With no negative x, whatever is rounded down on the way lowers the result.
    k = weight.shape[1]
    x = np.abs(sample((few, k), variant["dtype"], 0))
    # Here all cancels but what is rounded down, however fine that is beside the sums.
    half = (x[:, : k // 2].astype(BF16).view(np.uint16) & 0xFFFE).view(
        BF16
    )  # Block floats hold -128, not 128.
    noise = 2.0**-21 * float(np.abs(_values(weight)).mean()) * k**0.5
    cancelling = trial("sums that cancel", np.hstack([half, -half]), _first_half_twice(weight))
    trials = [
        replace(first, exact=is_exact),
        trial("sums that are rounded", x, weight),
        replace(cancelling, noise=noise, most=64 * noise),
    ]
    if isinstance(ragged, np.ndarray) or (activations != "bf16" and not isinstance(ragged, BlockWeight)):
        trials.append(trial("a short last slice", sample((many, SHORT[1]), "bf16", 1), sampled(SHORT)))
    return trials


def sample_any_weight(shape: tuple[int, int], seed: int, scheme: str, *options: Any) -> AnyWeight:
    """Draw a weight as `sample_weight` does, or for the scheme "bf16" a dense one."""
    if scheme == "bf16":
        return (sample(shape, "f32", seed) / 32).astype(BF16)
    return sample_weight(shape, seed, scheme, *options)


def _values(weight: AnyWeight) -> np.ndarray:
    return weight.astype(np.float64) if isinstance(weight, np.ndarray) else weight.dequantize("float64")


def _whole_steps(rng: np.random.Generator, rows: int, k: int) -> np.ndarray:
    """Make rows that int8 holds exactly, each with its own scale. A group's sum stays below 2^17 steps."""
    steps = rng.integers(-3, 4, (rows, k))
    steps[:, 0::64], steps[:, 45::64] = 127, -127
    return steps * 2.0 ** rng.integers(-4, -1, (rows, 1))


def _first_half_twice(weight: AnyWeight) -> AnyWeight:
    def twice(part: np.ndarray) -> np.ndarray:
        return part if part.shape[1] == 1 else np.tile(part[:, : part.shape[1] // 2], 2)

    if isinstance(weight, np.ndarray):
        return twice(weight)
    if isinstance(weight, BlockWeight):
        return BlockWeight(weight.scheme, twice(weight.blocks))
    zeros = None if weight.zeros is None else twice(weight.zeros)
    return replace(weight, codes=twice(weight.codes), scales=twice(weight.scales), zeros=zeros)


def _short(rng: np.random.Generator, weight: AnyWeight) -> AnyWeight:
    """Make weights that bf16 holds exactly, within a few powers of two of each other."""
    if isinstance(weight, BlockWeight):
        return weight
    if isinstance(weight, np.ndarray):
        return (rng.integers(-127, 128, weight.shape) / 1024).astype(BF16)
    powers = rng.integers(-8, -5, weight.scales.shape)
    scales = (127 + powers if weight.spec.mx else 2.0**powers).astype(weight.scales.dtype)
    codes = weight.codes
    if codes.dtype == E4M3:
        codes = (codes.view(U8) & 0x9F | 0x20).view(E4M3)  # from 1/8 to 2
    return replace(weight, codes=codes, scales=scales)
