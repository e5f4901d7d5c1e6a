"""The calls that an image must get right on an NPU before it is trusted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from iron.backends.npu import MissingBuildError
from iron.errors import DeviceError
from iron.formats.dtypes import F16, U8
from iron.formats.minifloat import round_to, to_float64
from iron.operators.common.accuracy import lean, ulps
from iron.program.tasks import Probe

if TYPE_CHECKING:
    from iron.operators.common.base import Operator
    from iron.operators.common.examples import Examples

# Rounding to nearest leans by about 0, and a core left rounding down by 0.5 or more.
_MOST_LEAN = 0.25


@dataclass(frozen=True)
class Trial:
    """A call whose result must pass `op.check`, and lean to neither side of what is `expected`.

    That is the operator's reference, unless it is given. With `exact`, the two must be equal.
    """

    label: str
    inputs: tuple[Any, ...]
    expected: Callable[[], Any] | None = None
    exact: bool = False
    noise: float = 0  # errors this small have no side
    most: float | None = None  # a limit on the errors, where these inputs allow a lower one than the promise

    def fault(self, op: "Operator", result: Any) -> str | None:
        if not (verdict := op.check(result, *self.inputs)).ok:
            return f"by {verdict}"
        expected = self.expected() if self.expected else op.reference(*self.inputs)
        pairs = zip(result, expected, strict=True) if isinstance(result, tuple) else [(result, expected)]
        for actual, wanted in pairs:
            if self.exact and (distance := ulps(actual, wanted)):
                return f"by {distance:.3g} ulp, where it must be exact"
            if self.most is not None and not (np.abs(to_float64(actual) - wanted) <= self.most).all():
                return f"by more than {self.most:.3g}, as in a wrong rounding mode"
            if (share := lean(actual, wanted, self.noise)) > _MOST_LEAN:
                return f"to one side in {share:.0%} of the results, as in a wrong rounding mode"
        return None


def run_trials(op: "Operator", trials: list[Trial], call: Callable[..., Any]) -> None:
    """`call(*inputs)` runs the operator on the image in question."""
    for trial in trials:
        _judge(op, trial, call(*trial.inputs))


def probes(op: "Operator", trials: list[Trial]) -> list[Probe]:
    return [Probe(partial(op, *trial.inputs), partial(_judge, op, trial)) for trial in trials]


def _judge(op: "Operator", trial: Trial, result: Any) -> None:
    if fault := trial.fault(op, result):
        raise DeviceError(f"on {trial.label}, {op!r} differs from its reference {fault}")


@contextmanager
def advising(op: "Operator", inputs: Sequence[Any], keywords: dict[str, Any]) -> Iterator[None]:
    """Adds to the error for a missing image the command that builds it."""
    try:
        yield
    except MissingBuildError as error:
        raise MissingBuildError(
            f"{error}\nRun this where the toolchain is, and then `iron cache import DIR` here:\n"
            f"  {op.compile_command(*inputs, **keywords)} --output DIR"
        ) from None


def covering_shape(op: "Examples") -> tuple[int, int]:
    """Every core gets two rows, of two tiles at least."""
    rows, columns = op.trial_shape
    return max(rows, 2 * op.grid.cores), max(columns, 2 * (op.tile_size or 0))


def with_extremes(inputs: tuple[Any, ...]) -> Trial:
    """Rows of the first input become huge, tiny, zero, or not finite, for which kernels have branches."""
    x, *rest = inputs
    if x.itemsize == 1:
        return Trial("every code", (np.arange(x.size).astype(U8).view(x.dtype).reshape(x.shape), *rest))
    rows = to_float64(x).reshape(-1, x.shape[-1]).copy()
    reach = 2.0**12 if x.dtype == F16 else 2.0**80
    rows[0::6] *= reach
    rows[1::6] /= reach
    rows[2::6] = 0
    rows[3::6, 5::96] = -np.inf
    rows[4::6, 7::96] = np.nan
    return Trial("extreme values", (round_to(rows, x.dtype).reshape(x.shape), *rest))
