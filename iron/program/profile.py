"""Where the time of programs goes, measured on `cpu`."""

import time
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from iron.backends.base import Executable
from iron.backends.buffers import HostBuffer
from iron.backends.schedule import Host, Role
from iron.errors import IronValueError
from iron.program.linking import Linked, Placed

Kind = tuple[str, str, int]  # the first three fields of a StepTime

profiling: ContextVar["Profile | None"] = ContextVar("profiling", default=None)


@dataclass(frozen=True)
class StepTime:
    """All the steps of one kind. For a step of the host, `task` is "host" and `operator` its function."""

    operator: str
    task: str
    constant_bytes: int  # that each is given, which tells a model's matrices apart
    count: int
    seconds: float


class Profile:
    """Within `with Profile() as profile:`, it times each step of all that this thread runs."""

    def __init__(self) -> None:
        self.seconds = 0.0  # of the whole block, Python included
        self._counts, self._nanoseconds = Counter[Kind](), Counter[Kind]()
        self._runs: list[tuple[Sequence[Kind], Sequence[int]]] = []

    def __enter__(self) -> Self:
        self._token, self._start = profiling.set(self), time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._start
        profiling.reset(self._token)
        for kinds, times in self._runs:  # only now, so that adding up is not timed
            for kind, nanoseconds in zip(kinds, times, strict=True):
                self._counts[kind] += 1
                self._nanoseconds[kind] += nanoseconds
        self._runs.clear()

    @property
    def steps(self) -> list[StepTime]:
        """The slowest kind first."""
        return [StepTime(*kind, self._counts[kind], ns / 1e9) for kind, ns in self._nanoseconds.most_common()]

    def run(
        self, execute: Executable, kinds: Sequence[Kind], buffers: Sequence[HostBuffer], values: Sequence[int]
    ) -> None:
        """For the runner of a program."""
        if (timed := getattr(execute, "timed", None)) is None:
            raise IronValueError("only cpu times each step; for the NPU, `.cost(...)` models them")
        self._runs.append((kinds, timed(buffers, values)))

    def __str__(self) -> str:
        lines = [f"{'Operator':<20}{'Task':<16}{'Constant bytes':>15}{'Steps':>8}{'ms':>11}"]
        lines += [
            f"{s.operator:<20}{s.task:<16}{s.constant_bytes:>15,}{s.count:>8}{1e3 * s.seconds:>11.3f}"
            for s in self.steps
        ]
        return "\n".join([*lines, f"{'Total, with Python':<59}{1e3 * self.seconds:>11.3f}"])


def kinds(linked: Linked) -> list[Kind]:
    return [*map(_kind, linked.placed)]


def _kind(placed: Placed) -> Kind:
    step, work, _ = placed
    if isinstance(step, Host):
        return getattr(step.function, "__name__", "function"), "host", 0
    assert work is not None
    sizes = (view.nbytes for view in work.inputs if view.store.role is Role.CONSTANT)
    nbytes = sum(size for size in sizes if isinstance(size, int))
    return work.origin.label if work.origin else "", type(work.task).__name__.lstrip("_"), nbytes
