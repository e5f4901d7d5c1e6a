"""What an image must get right before it is trusted with any formula."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from iron.errors import DeviceError
from iron.formats.dtypes import BF16, F16, F32
from iron.formats.minifloat import round_to, to_float64
from iron.program.plan import current_plan
from iron.program.steps import TrialCall

_SHAPE = 160, 203  # Each of 8 cores gets several tiles, and rows begin and end anywhere in a vector.

# Each has the error that it may have, as a share of its result. They take x in f32, y in bf16 and z in f16,
# which hold infinities and NaN too, a mask, and a row of columns.
_FORMULAS: dict[str, tuple[float, Callable[..., Any]]] = {
    "x * y": (2**-14, lambda x, y, **_: x * y),
    "|x| + |y| - -columns**2": (2**-13, lambda x, y, columns, **_: abs(x) + abs(y) - -(columns**2)),
    "1 / x": (2**-14, lambda x, **_: 1 / x),
    "sqrt(x)": (2**-13, lambda x, **_: np.sqrt(x)),
    "exp2(x)": (2**-12, lambda x, **_: np.exp2(x)),
    "log2(x)": (2**-11, lambda x, **_: np.log2(x)),
    "tanh(x)": (2**-10, lambda x, **_: np.tanh(x)),
    "maximum and minimum": (0, lambda x, y, z, **_: np.minimum(np.maximum(x, y), z)),
    "comparisons": (0, lambda x, y, mask, **_: ((x < y) | (y == 1)) & (mask | (y >= 0))),
    "where": (0, lambda x, y, mask, **_: np.where(mask, x, y)),
    "rounding to bf16": (0, lambda x, **_: x.astype(BF16).astype(F32)),
    "rounding to f16": (0, lambda x, **_: x.astype(F16)),
    "a row's mean": (2**-14, lambda x, **_: abs(x) + abs(x).mean(-1, keepdims=True)),
    "a row's extremes": (2**-20, lambda x, **_: x.max(-1) - x.min(-1)),
}


@dataclass(frozen=True)
class FormulaOrigin:
    """Stands for the operator call, in the step of a formula. All formulas have the same trials."""

    label: str
    backend: str
    target: str

    def kind(self) -> Hashable:
        return FormulaOrigin

    def trials_name(self) -> str:
        return "formulas"

    def trials(self) -> list[TrialCall]:
        return interpreter_trials(self.backend, self.target)

    def sample(self) -> Callable[[], Any]:
        return self.trials()[0].call


@cache
def interpreter_trials(backend: str, target: str) -> list[TrialCall]:
    return [TrialCall(partial(_declare_formulas, backend, target), _judge)]


@cache
def _inputs() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    values = 3 * random.standard_normal((3, *_SHAPE))
    values[:, ::5] *= 2.0 ** random.integers(-9, 3, values[:, ::5].shape)
    for row, special in enumerate([np.inf, -np.inf, np.nan, 0, 1]):
        for which, array in enumerate(values):
            array[row + 5 * which :: 40, 7::50] = special
    return {
        "x": values[0].astype(F32),
        "y": round_to(values[1], BF16),
        "z": values[2].astype(F16),
        "mask": random.random(_SHAPE) < 0.5,
        "columns": round_to(random.standard_normal(_SHAPE[1]), BF16),
    }


def _declare_formulas(backend: str, target: str) -> list[Any]:
    plan = current_plan()
    assert plan is not None
    plan.run_on(backend, target, "Formula")
    arrays = {name: plan.constant(value) for name, value in _inputs().items()}
    return [function(**arrays) for _, function in _FORMULAS.values()]


def _judge(results: list[np.ndarray]) -> None:
    wide = {name: each if each.dtype == bool else to_float64(each) for name, each in _inputs().items()}
    for result, (name, (allowed, function)) in zip(results, _FORMULAS.items(), strict=True):
        with np.errstate(all="ignore"):
            expected = function(**wide).astype(np.float64)
        if not np.allclose(result.astype(np.float64), expected, allowed, 2.0**-100, equal_nan=True):
            raise DeviceError(f"the interpreter of formulas differs from its reference, in {name}")
