"""One point of a sweep, and what running it gives."""

import math
import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any

from iron.errors import IronError
from iron.formats.checks import integer
from iron.operators import Case, Operator
from iron.operators.common.accuracy import Verdict, ulps
from iron.operators.common.arrays import as_tuple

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
    latency_us: float | None = None  # It is the median of whole calls, the host's part included.
    gb_per_s: float | None = None  # It is the bytes of the inputs and outputs, over the latency.
    modelled_us: float | None = None  # It is for the NPU `target`, whatever the back end.
    error: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Point:
    """One case of an operator, at one size, on one grid. Making it builds nothing and opens no device."""

    operator: type[Operator]
    case: Case
    size: int | str
    shape: tuple[int, int]
    columns: int
    channels: int
    backend: str
    target: str
    # An operator that is left its own grid runs on the images that users, and `iron compile --all`, build.
    is_own_grid: bool = field(default=False, kw_only=True)

    def __repr__(self) -> str:
        return f"{self.operator.name}-{self.case.label}-{self.size}-{self.columns}col-{self.channels}ch"

    @property
    def __name__(self) -> str:
        """pytest names the test after this."""
        return repr(self)

    def example(self) -> tuple[Operator, tuple[Any, ...]]:
        """Make the operator on this point's grid, and its inputs."""
        grid = {} if self.is_own_grid else {"num_aie_columns": self.columns, "num_channels": self.channels}
        op = self.operator(**self.case.options, backend=self.backend, target=self.target, **grid)
        return op, op.example(self.shape, **self.case.variant)

    def run(self, repeats: int = REPEATS) -> Result:
        """Check one call, and time up to `repeats` more. What goes wrong is in the result, and not raised."""
        result = self.measure(max(integer(repeats, "repeats"), 1))
        if result.latency_us is None:
            return result
        op, inputs = self.example()
        try:
            return replace(result, modelled_us=_rounded(op.cost(*inputs).seconds * 1e6))
        except IronError:  # A measurement stands without the model.
            return result

    def measure(self, repeats: int) -> Result:
        """Do as `run` does, but leave out the modelled time, for which `sim` must build the kernels."""
        try:
            op, inputs = self.example()
            first = op(*inputs)  # This call also builds, loads and certifies.
            seconds: list[float] = []
            while len(seconds) < repeats and sum(seconds) < _TIMING_SECONDS:
                start = time.perf_counter()
                last = op(*inputs)
                seconds.append(time.perf_counter() - start)
            verdict = op.check(first, *inputs)
        except (IronError, MemoryError) as error:
            return self.failed(str(error) or "out of memory")
        latency = statistics.median(seconds)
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
        )

    def failed(self, error: str | None) -> Result:
        """Make this point's row, with no figures."""
        where = self.size, self.columns, self.channels, shape_text(self.shape), self.backend, self.target
        return Result(self.operator.name, self.case.label, *where, error=error)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _fault(verdict: Verdict, first: Any, last: Any) -> str | None:
    if not verdict.ok:
        return f"differs from its reference by {verdict}"
    pairs = zip(as_tuple(first), as_tuple(last), strict=True)
    return "a later call gave another result" if any(ulps(*pair) for pair in pairs) else None


def _rounded(figure: float) -> float:
    return float(f"{figure:.5g}")
