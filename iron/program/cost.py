"""What a call costs on the NPU: its counts are exact, and its time is modelled."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from iron.dataflow import Design, ObjectFifo, Tile, Transfer
from iron.dataflow.query import bind, known
from iron.program.compile import for_npu
from iron.program.cycles import core_cycles
from iron.program.dispatch import designs, prefetches
from iron.program.plan import Plan
from iron.program.steps import CoreStep, HostStep
from iron.program.timing import COMPUTE_FACTOR, NPUS, gap_seconds, moving_seconds, shim_bytes


@dataclass(frozen=True)
class StepCost:
    """`dispatch` counts from 1, and is None for a step of the host, whose time is not modelled."""

    operator: str
    unit: str
    dispatch: int | None
    dram_bytes: int = 0
    seconds: float = 0
    limit: str = ""


class _CostedCall(NamedTuple):
    plan: Plan  # It is lowered for the NPU.
    values: Sequence[int]
    designs: list[Design]


class _TimedStep(NamedTuple):
    step: CoreStep
    design: Design  # Its parameters are bound.
    cycles: dict[Tile, float]


def cost_of(plan: Plan, values: Sequence[int]) -> "Cost":
    """Cost one call of an optimized plan, with these values of its parameters."""
    plan = for_npu(plan)
    return Cost([_CostedCall(plan, values, designs(plan, values))], plan.target)


class Cost:
    """Nothing runs to count. For `seconds` and `steps`, `sim` first times each kind of kernel on a sample."""

    def __init__(self, calls: Sequence[_CostedCall], target: str) -> None:
        self.target = target
        self._calls = calls
        self._steps: list[StepCost] | None = None
        dispatched = [design for call in calls for design in call.designs]
        images = [design.image for design in dispatched]
        self.calls = len(calls)
        self.dispatches = len(dispatched)
        # When calls repeat, the switch from the last image back to the first counts too.
        self.image_switches = len([i for i, image in enumerate(images) if image is not images[i - 1]])
        self.host_steps = len([s for call in calls for s in call.plan.steps if isinstance(s, HostStep)])
        self.dram_bytes = sum(shim_bytes(design).total() for design in dispatched)

    def __add__(self, other: "Cost") -> "Cost":
        """Cost one call and then the other."""
        return Cost([*self._calls, *other._calls], self.target)

    @property
    def steps(self) -> list[StepCost]:
        if self._steps is None:
            self._steps = list(self._model_steps(COMPUTE_FACTOR))
        return self._steps

    @property
    def seconds(self) -> float:
        return self._dispatch_seconds + self._switch_seconds + sum(step.seconds for step in self.steps)

    def seconds_at(self, compute_factor: float) -> float:
        """Model the time if cores take so many times their bound, where `seconds` takes 2."""
        steps = self._model_steps(compute_factor)
        return self._dispatch_seconds + self._switch_seconds + sum(step.seconds for step in steps)

    @property
    def core_cycles(self) -> list[Counter[Tile]]:
        """For each dispatch, give the bound on each core's cycles, which `sim` would count in a run."""
        totals: list[Counter[Tile]] = []
        for steps in self._timed():
            if not isinstance(steps, HostStep):
                totals.append(Counter())
                for step in steps:
                    totals[-1].update({tile: round(cycles) for tile, cycles in step.cycles.items()})
        return totals

    @property
    def _dispatch_seconds(self) -> float:
        return self.dispatches * NPUS[self.target].dispatch_seconds

    @property
    def _switch_seconds(self) -> float:
        return self.image_switches * NPUS[self.target].switch_seconds

    def __repr__(self) -> str:
        counts = ("dispatches", "image_switches", "host_steps", "dram_bytes")
        return f"Cost({', '.join(f'{name}={getattr(self, name)}' for name in counts)})"

    def __str__(self) -> str:
        """Make a table, in which steps that are alike share a row."""
        alike: dict[Hashable, list[StepCost]] = defaultdict(list)
        for step in self.steps:
            alike[step.operator, step.unit, step.dram_bytes, step.limit].append(step)
        rows = [
            ("Operator", "Runs on", "Count", "DRAM bytes", "Modelled µs", "Limit"),
            *map(_row, alike.values()),
            ("Dispatches", "", str(self.dispatches), "", _microseconds(self._dispatch_seconds), ""),
            ("Image switches", "", str(self.image_switches), "", _microseconds(self._switch_seconds), ""),
            ("Total", "", "", f"{self.dram_bytes:,}", _microseconds(self.seconds), ""),
        ]
        notes = (
            f"Dispatches: {self.dispatches}. Image switches: {self.image_switches}. "
            f"Host steps: {self.host_steps}.",
            f"Modelled for {self.target}, without the host's time.",
        )
        return "\n".join([*_table(rows, sides="<<>>><"), *notes])

    def _timed(self) -> list[HostStep | list[_TimedStep]]:
        """List each host step, and the steps of each dispatch. Layers share their designs, and this work."""
        found: list[HostStep | list[_TimedStep]] = []
        for call in self._calls:
            seen: dict[Design, _TimedStep] = {}
            for indices in call.plan.ranges:
                steps = [call.plan.steps[i] for i in indices]
                if isinstance(steps[0], HostStep):
                    found.append(steps[0])
                else:
                    found.append([_timed(s, call.values, seen) for s in steps if isinstance(s, CoreStep)])
        return found

    def _model_steps(self, compute_factor: float) -> Iterator[StepCost]:
        number = 0
        for steps in self._timed():
            if isinstance(steps, HostStep):
                yield StepCost(steps.label, "the host", None)
            else:
                number += 1
                yield from _model_dispatch(steps, number, self.target, compute_factor)


def _timed(step: CoreStep, values: Sequence[int], seen: dict[Design, _TimedStep]) -> _TimedStep:
    assert step.lowered is not None
    design = step.lowered.design
    if design not in seen:
        bound = bind(design, values)
        seen[design] = _TimedStep(step, bound, core_cycles(step, bound, values))
    return seen[design]._replace(step=step)


def _row(steps: list[StepCost]) -> tuple[str, ...]:
    first = steps[0]
    if first.dispatch is None:
        return first.operator, first.unit, str(len(steps)), "", "", ""
    nbytes = len(steps) * first.dram_bytes
    time = _microseconds(sum(step.seconds for step in steps))
    return first.operator, first.unit, str(len(steps)), f"{nbytes:,}", time, first.limit


def _microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:,.1f}"


def _table(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True))
        yield "  ".join(cells).rstrip()


def _model_dispatch(
    steps: list[_TimedStep], number: int, target: str, compute_factor: float
) -> Iterator[StepCost]:
    """Within a step the cores, the channels and DRAM overlap fully. Steps overlap only by prefetching."""
    npu = NPUS[target]
    lowered = [each.step.lowered for each in steps if each.step.lowered]
    prefetched = defaultdict(list)
    for prefetch in prefetches(lowered):
        prefetched[prefetch.step].append(prefetch)
    idle: list[float] = []  # This is how long DRAM is idle in each step and the gap before it.
    for index, (step, design, cycles) in enumerate(steps):
        gap = gap_seconds(design, npu) if index else 0.0
        early: Counter[ObjectFifo] = Counter()
        for prefetch in prefetched[index]:
            transfer = design.sequence.steps[prefetch.operation]
            assert isinstance(transfer, Transfer)
            seconds = (sum(idle[prefetch.earlier_step + 1 :]) + gap) / len(prefetched[index])
            room = transfer.fifo.depth * transfer.fifo.nbytes
            early[transfer.fifo] = min(known(transfer.nbytes), room, int(seconds * npu.dram_bytes_per_second))
        parts = moving_seconds(design, npu, early)
        parts["compute"] = compute_factor * max(cycles.values()) / npu.clock_hz
        limit = max(parts, key=parts.__getitem__)
        nbytes = shim_bytes(design).total()
        idle.append(max(gap + parts[limit] - nbytes / npu.dram_bytes_per_second, 0))
        yield StepCost(step.label, _describe_unit(step), number, nbytes, gap + parts[limit], limit)


def _describe_unit(step: CoreStep) -> str:
    assert step.placement is not None
    unit, grid = step.placement.unit_for(step.task) or step.placement.units[0]
    image = unit.image(grid)
    cores = "1 core" if len(image.workers) == 1 else f"{len(image.workers)} cores"
    return f"{image.name}, {cores}"
