"""RoPE's frequencies, under each kind of scaling, and its rows of cosines and sines."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from iron.checkpoints.files import brief
from iron.checkpoints.settings import Settings


@dataclass(frozen=True)
class Rope:
    """Value i of a head turns with value i + len(frequencies); any values beyond those stay as they are."""

    frequencies: tuple[float, ...]  # radians a position
    scale: float = 1.0  # multiplies cos and sin
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for all positions of a long sequence
    long_after: int | None = None  # the most tokens that are not a long sequence
    growth: float = 0  # Ministral's queries grow by this times ln(1 + position // growth_period).
    growth_period: int = 1

    def is_long(self, length: int) -> bool:
        """Keys that were turned while this was false must be computed again once it is true, and back."""
        return self.long_after is not None and length > self.long_after

    def rows(self, positions: ArrayLike, length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return cos and sin, f32 [T, R/2], in a sequence of `length` tokens, or one that ends here."""
        at = np.asarray(positions, np.float64)
        length = int(at.max(initial=-1)) + 1 if length is None else length
        angles = np.outer(at, self.long_frequencies if self.is_long(length) else self.frequencies)
        scale: float | np.ndarray = self.scale
        if self.growth:
            scale = scale * (1 + self.growth * np.log1p(at // self.growth_period))[:, None]
        cos, sin = scale * np.cos(angles), scale * np.sin(angles)
        return cos.astype(np.float32), sin.astype(np.float32)


def positive(settings: Settings, key: str, default: float | None = None) -> float:
    value = settings.number(key, default)
    return value if value > 0 else settings.refuse(f"{key} must be above 0, but is {value:g}")


def frequencies(base: float, size: int) -> np.ndarray:
    return base ** (-np.arange(0, size, 2) / size)


def divided(plain: np.ndarray, factors: object, name: str, settings: Settings) -> np.ndarray:
    """Return each frequency over a factor of its own."""
    if not isinstance(factors, list) or len(factors) != len(plain):
        settings.refuse(f"{name} must be a list of {len(plain)} numbers, but is {brief(factors)}")
    return plain / [positive(Settings({name: factor}, settings.file), name) for factor in factors]


def llama3(plain: np.ndarray, factor: float, original: float, low: float, high: float) -> np.ndarray:
    """Slow what turns under `low` times in the original context, and keep what turns over `high` times."""
    turns = original * plain / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else np.where(turns > low, 1, 0)
    return plain * (kept + (1 - kept) / factor)


def yarn(
    base: float, size: int, factor: float, original: float, fast: float, slow: float, truncate: bool
) -> np.ndarray:
    """Blend as `llama3` does, but linearly in the frequency's index."""
    first, last = (size * math.log(original / (2 * math.pi * turns), base) / 2 for turns in (fast, slow))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    slowed = np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
    return frequencies(base, size) * (1 - slowed + slowed / factor)


def yarn_scale(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def longrope_scale(factor: float, original: float) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
