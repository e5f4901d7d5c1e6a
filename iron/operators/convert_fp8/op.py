import math
from typing import Any, ClassVar

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import dtype_name
from iron.formats.dtypes import DTYPES, F32, NAMES
from iron.formats.minifloat import to_float64
from iron.operators.common.accuracy import Verdict, ulps
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case, Operator
from iron.operators.common.streaming import stream
from iron.operators.convert_fp8.design import design, factor_record
from iron.operators.convert_fp8.reference import convert_fp8, divides
from iron.program import Array, Plan
from iron.program.parameters import derive
from iron.tensors import as_numpy

_ALL = tuple(DTYPES.values())
_TIE = 2.0**-16
_TINY = 2.0**-100  # below this, the smaller limbs of a product flush


class ConvertFP8(Operator):
    """`op(x, scale=1.0)`: f32, f16, bf16, e4m3 or e5m2 to `dtype`, which is any of those.

    Going from a wide type to fp8 divides by the scale, and the rest multiply. fp8 saturates; NaN stays NaN.
    Exact for power-of-two scales, else within 1 ulp (f32: 2), for values and scales above 2^-100.
    """

    name = "convert_fp8"
    tries_extremes = True
    floats_vary = True
    cases: ClassVar[tuple[Case, ...]] = (
        Case("bf16 to e4m3", {"dtype": "e4m3"}),
        Case("e4m3 to bf16", {"dtype": "bf16"}, {"source": "e4m3"}),
        Case("f32 to e5m2", {"dtype": "e5m2"}, {"source": "f32"}),
        Case("e5m2 to f16", {"dtype": "f16"}, {"source": "e5m2"}),
        Case("f16 to f32", {"dtype": "f32"}, {"source": "f16"}),
    )

    def __init__(self, dtype: Any, **placement: Any) -> None:
        super().__init__(**placement)
        self.dtype = dtype_name(dtype)

    def _prepare(self, x: Any, scale: Any = 1.0) -> tuple[Any, Any]:
        x, factor = self._with_factor(x, scale)
        return x, derive(factor_record, factor)

    def _with_factor(self, x: Any, scale: Any) -> tuple[Any, Any]:
        x = operand(x, "x", _ALL, min_ndim=0)
        return x, derive(_inverse if divides(x.dtype, DTYPES[self.dtype]) else _scale, scale)

    def _plan(self, plan: Plan, x: Array, factor: Any) -> Array:
        factor = plan.constant(factor)
        out = plan.output(x.shape, DTYPES[self.dtype])
        tiling = design(self.tile_size, NAMES[x.dtype], self.dtype)
        factors = plan.scratch((tiling.tiles(x.size), factor.size), factor.dtype)
        plan.copy(factors, factor)
        stream(plan, self, tiling, x.size, x, factors, out)
        return out

    def _reference(self, x: np.ndarray, scale: Any = 1.0) -> np.ndarray:
        return convert_fp8(x, _scale(scale), DTYPES[self.dtype])

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray, scale: Any = 1.0) -> Verdict:
        (y,) = results
        expected = self._reference(x, scale)
        exempt = _is_tiny(x) | (_is_tiny(expected) & (np.abs(to_float64(y)) <= 2 * _TINY))
        verdict = Verdict(ulps(y, expected, exempt), self._allowed_ulps(x, scale), "ulp")
        x, y = x[~exempt], y[~exempt]
        if verdict.ok and verdict.worst and y.dtype != F32:
            # One ulp of fp8 is up to 25%, and only a value next to a tie may round the other way.
            below, above = (
                to_float64(convert_fp8(x, _scale(scale) * (1 + nudge), y.dtype)) for nudge in (-_TIE, _TIE)
            )
            if np.any((to_float64(y) != below) & (to_float64(y) != above) & ~np.isnan(below)):
                return Verdict(verdict.worst, 0, "ulp, and not at a tie")
        return verdict

    def _allowed_ulps(self, x: np.ndarray, scale: Any = 1.0) -> int:
        mantissa, _ = math.frexp(_scale(scale))
        if abs(mantissa) == 0.5:  # the scale is a power of two
            return 0
        return 2 if self.dtype == "f32" else 1

    def variant(self, x: np.ndarray, scale: Any = 1.0) -> dict[str, Any]:
        return {"source": NAMES[x.dtype]}

    def example(
        self, shape: tuple[int, int], seed: int = 0, source: str = "bf16"
    ) -> tuple[np.ndarray, float]:
        return sample(shape, source, seed), 0.0213


def _is_tiny(values: np.ndarray) -> np.ndarray:
    size = np.abs(to_float64(values))
    return (size > 0) & (size < _TINY)


def _inverse(scale: Any) -> float:
    divisor = _scale(scale)
    if not 2.0**-126 <= abs(divisor) <= 2.0**126:
        raise IronValueError(f"to divide by scale, its size must be from 2^-126 to 2^126, but got {scale}")
    return 1 / divisor


def _scale(scale: Any) -> float:
    """Check the scale, and round it to f32."""
    if type(scale) is not float:
        array = as_numpy(scale, "scale")
        if array.size != 1 or array.dtype.kind in "bc":
            raise IronValueError(
                f"scale must be one real number, but got {array.dtype} of shape {array.shape}"
            )
        scale = float(array.reshape(()))
    if not abs(scale) <= 3.4028234663852886e38:
        raise IronValueError(f"scale must be a finite f32, but got {scale}")
    return float(F32.type(scale))
