"""Where the time of programs goes, measured on `cpu`."""

import time
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Self

from iron.backends.base import Run
from iron.backends.buffers import HostBuffer, Role
from iron.errors import IronValueError
from iron.program.plan import Plan
from iron.program.steps import HostStep, Step

profiling: ContextVar["Profile | None"] = ContextVar("profiling", default=None)


class StepKind(NamedTuple):
    """What steps have in common when they share a row of the profile."""

    operator: str
    task: str
    constant_bytes: int


@dataclass(frozen=True)
class StepTime:
    """All the steps of one kind. For a step of the host, `task` is "host" and `operator` its function."""

    operator: str
    task: str
    constant_bytes: int  # Each is given so many, which tells a model's matrices apart.
    count: int
    seconds: float


class Profile:
    """Within `with Profile() as profile:`, it times each step of all that this thread runs."""

    def __init__(self) -> None:
        self.seconds = 0.0  # This is the time of the whole block, Python included.
        self._counts: Counter[StepKind] = Counter()
        self._nanoseconds: Counter[StepKind] = Counter()
        self._runs: list[tuple[Sequence[StepKind], Sequence[int]]] = []

    def __enter__(self) -> Self:
        self._token = profiling.set(self)
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._start
        profiling.reset(self._token)
        for kinds, times in self._runs:  # Adding up waits until now, so that it is not timed.
            for kind, nanoseconds in zip(kinds, times, strict=True):
                self._counts[kind] += 1
                self._nanoseconds[kind] += nanoseconds
        self._runs.clear()

    @property
    def steps(self) -> list[StepTime]:
        """List the kinds of step, slowest first."""
        return [StepTime(*kind, self._counts[kind], ns / 1e9) for kind, ns in self._nanoseconds.most_common()]

    def time_steps(
        self, run: Run, kinds: Sequence[StepKind], buffers: Sequence[HostBuffer], values: Sequence[int]
    ) -> None:
        """Run a prepared plan for its executable, and note the time of each step."""
        timed = getattr(run, "timed", None)
        if timed is None:
            raise IronValueError("only cpu times each step; for the NPU, `.cost(...)` models them")
        self._runs.append((kinds, timed(buffers, values)))

    def __str__(self) -> str:
        lines = [f"{'Operator':<20}{'Task':<16}{'Constant bytes':>15}{'Steps':>8}{'ms':>11}"]
        lines += [
            f"{s.operator:<20}{s.task:<16}{s.constant_bytes:>15,}{s.count:>8}{1e3 * s.seconds:>11.3f}"
            for s in self.steps
        ]
        return "\n".join([*lines, f"{'Total, with Python':<59}{1e3 * self.seconds:>11.3f}"])


def step_kinds(plan: Plan) -> list[StepKind]:
    return [_kind(step) for step in plan.steps]


def _kind(step: Step) -> StepKind:
    if isinstance(step, HostStep):
        return StepKind(step.label, "host", 0)
    sizes = [view.nbytes for view in step.inputs if view.store.role is Role.CONSTANT]
    nbytes = sum(size for size in sizes if isinstance(size, int))
    return StepKind(step.label, type(step.task).__name__.lstrip("_"), nbytes)
