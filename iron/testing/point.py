"""One point of a sweep, and what running it gives."""

import math
import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

from iron.errors import IronError
from iron.formats.checks import integer
from iron.operators import Case, Operator
from iron.operators.common.accuracy import Verdict, ulps

REPEATS = 20
_TIMING_SECONDS = 0.2


@dataclass(frozen=True)
class Result:
    """A row of `iron sweep`. A figure that could not be had is None, as is an infinite `worst`."""

    operator: str
    case: str
    size: int | str
    columns: int
    channels: int
    shape: str
    backend: str
    target: str
    ok: bool = False
    worst: float | None = None
    allowed: float | None = None
    unit: str | None = None
    latency_us: float | None = None  # the median of whole calls, the host's part included
    gb_per_s: float | None = None  # the bytes of the inputs and outputs, over that
    modelled_us: float | None = None  # on the NPU `target`, whatever the back end
    error: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Point:
    """Making one builds nothing and opens no device."""

    operator: type[Operator]
    case: Case
    size: int | str
    shape: tuple[int, int]
    columns: int
    channels: int
    backend: str
    target: str

    def __repr__(self) -> str:
        return f"{self.operator.name}-{self.case.label}-{self.size}-{self.columns}col-{self.channels}ch"

    @property
    def __name__(self) -> str:
        """What pytest calls the test."""
        return repr(self)

    def example(self) -> tuple[Operator, tuple[Any, ...]]:
        """The operator on this point's grid, and its inputs."""
        grid = {"num_aie_columns": self.columns, "num_channels": self.channels}
        op = self.operator(**self.case.options, backend=self.backend, target=self.target, **grid)
        return op, op.example(self.shape, **self.case.variant)

    def run(self, repeats: int = REPEATS) -> Result:
        """Check one call, and time up to `repeats` more. What goes wrong is in the result, and not raised."""
        repeats = max(integer(repeats, "repeats"), 1)
        try:
            op, inputs = self.example()
            first = op(*inputs)  # it also builds, loads and certifies
            seconds: list[float] = []
            while len(seconds) < repeats and sum(seconds) < _TIMING_SECONDS:
                start = time.perf_counter()
                last = op(*inputs)
                seconds.append(time.perf_counter() - start)
            verdict, latency = op.check(first, *inputs), statistics.median(seconds)
        except (IronError, MemoryError) as error:
            return self.failed(str(error) or "out of memory")
        fault = _fault(verdict, first, last)
        return replace(
            self.failed(fault),
            backend=op.backend,
            ok=fault is None,
            worst=float(verdict.worst) if math.isfinite(verdict.worst) else None,
            allowed=float(verdict.allowed),
            unit=verdict.unit,
            latency_us=_rounded(latency * 1e6),
            gb_per_s=_rounded(op.traffic(*inputs) / latency / 1e9),
            modelled_us=_modelled_us(op, inputs),
        )

    def failed(self, error: str | None) -> Result:
        """The row of this point, with no figures."""
        where = self.size, self.columns, self.channels, "{}x{}".format(*self.shape), self.backend, self.target
        return Result(self.operator.name, self.case.label, *where, error=error)


def _modelled_us(op: Operator, inputs: tuple[Any, ...]) -> float | None:
    try:
        return _rounded(op.cost(*inputs).seconds * 1e6)
    except IronError:  # a measurement stands without it
        return None


def _fault(verdict: Verdict, first: Any, last: Any) -> str | None:
    if not verdict.ok:
        return f"differs from its reference by {verdict}"
    pairs = zip(first, last, strict=True) if isinstance(first, tuple) else [(first, last)]
    return "a later call gave another result" if any(ulps(*pair) for pair in pairs) else None


def _rounded(figure: float) -> float:
    return float(f"{figure:.5g}")
