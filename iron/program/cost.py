"""What a call costs on the NPU: its counts are exact, and its time is modelled."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from iron.backends import get_backend
from iron.backends.host import profile
from iron.dataflow import Design, ObjectFifo, Transfer
from iron.dataflow.query import bind, known
from iron.dataflow.rounds import activity
from iron.program.certify import plan_on, run_once
from iron.program.compile import for_npu
from iron.program.dispatch import designs, prefetches
from iron.program.plan import Plan
from iron.program.steps import CoreStep, HostStep, Placement
from iron.program.timing import COMPUTE_FACTOR, NPUS, gap_seconds, moving_seconds, shim_bytes

# For each placement and kind of operator call, this has the cycles of one call of each kernel.
_kernel_cycles: WeakKeyDictionary[Placement, dict[Hashable, dict[str, float]]] = WeakKeyDictionary()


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
            self._steps = list(self._model_steps())
        return self._steps

    @property
    def seconds(self) -> float:
        npu = NPUS[self.target]
        fixed = self.dispatches * npu.dispatch_seconds + self.image_switches * npu.switch_seconds
        return fixed + sum(step.seconds for step in self.steps)

    def __repr__(self) -> str:
        counts = ("dispatches", "image_switches", "host_steps", "dram_bytes")
        return f"Cost({', '.join(f'{name}={getattr(self, name)}' for name in counts)})"

    def __str__(self) -> str:
        """Make a table, in which steps that are alike share a row."""
        alike: dict[Hashable, list[StepCost]] = defaultdict(list)
        for step in self.steps:
            alike[step.operator, step.unit, step.dram_bytes, step.limit].append(step)
        total_time = _microseconds(self.seconds)
        rows = [
            ("Operator", "Runs on", "Steps", "DRAM bytes", "Modelled µs", "Limit"),
            *map(_row, alike.values()),
            ("Total", "", str(len(self.steps)), f"{self.dram_bytes:,}", total_time, ""),
        ]
        notes = (
            f"Dispatches: {self.dispatches}. Image switches: {self.image_switches}. "
            f"Host steps: {self.host_steps}.",
            f"Modelled for {self.target}. The total has the dispatches and switches, but no host time.",
        )
        return "\n".join([*_table(rows, sides="<<>>><"), *notes])

    def _model_steps(self) -> Iterator[StepCost]:
        number = 0
        for call in self._calls:
            for indices in call.plan.ranges:
                steps = [call.plan.steps[i] for i in indices]
                if isinstance(steps[0], HostStep):
                    yield StepCost(steps[0].label, "the host", None)
                else:
                    number += 1
                    on_cores = [step for step in steps if isinstance(step, CoreStep)]
                    yield from _model_dispatch(on_cores, call.values, number, self.target)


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
    steps: list[CoreStep], values: Sequence[int], number: int, target: str
) -> Iterator[StepCost]:
    """Within a step the cores, the channels and DRAM overlap fully. Steps overlap only by prefetching."""
    npu = NPUS[target]
    lowered = [step.lowered for step in steps if step.lowered]
    bound = [bind(each.design, values) for each in lowered]
    prefetched = defaultdict(list)
    for prefetch in prefetches(lowered):
        prefetched[prefetch.step].append(prefetch)
    idle: list[float] = []  # This is how long DRAM is idle in each step and the gap before it.
    for index, (step, design) in enumerate(zip(steps, bound, strict=True)):
        gap = gap_seconds(design, npu) if index else 0.0
        early: Counter[ObjectFifo] = Counter()
        for prefetch in prefetched[index]:
            transfer = design.sequence.steps[prefetch.operation]
            assert isinstance(transfer, Transfer)
            seconds = (sum(idle[prefetch.earlier_step + 1 :]) + gap) / len(prefetched[index])
            room = transfer.fifo.depth * transfer.fifo.nbytes
            early[transfer.fifo] = min(known(transfer.nbytes), room, int(seconds * npu.dram_bytes_per_second))
        parts = moving_seconds(design, npu, early)
        parts["compute"] = COMPUTE_FACTOR * _busiest_core(step, design) / npu.clock_hz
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


def _busiest_core(step: CoreStep, design: Design) -> float:
    """Bound the cycles of a step of any size by its issue slots, without simulating it.

    The design says how often each kernel is called, and a small call on the same image what each costs.
    """
    origin, placement = step.origin, step.placement
    if not (origin and placement):
        return 0
    calls_by_core = [
        {name: count for name, count in events.items() if isinstance(name, str) and count}
        for events in activity(design).values()
    ]
    called = {name for calls in calls_by_core for name in calls}
    by_kind = _kernel_cycles.setdefault(placement, {})
    kind = origin.kind()
    if kind not in by_kind:
        by_kind[kind] = _measure(origin.sample(), placement)
    if not called <= by_kind[kind].keys():  # The sample skips a branch, which a trial will reach.
        for trial in origin.trials():
            by_kind[kind] = _measure(trial.call, placement) | by_kind[kind]
        by_kind[kind] = dict.fromkeys(called, 0.0) | by_kind[kind]
    cycles = by_kind[kind]
    return max(sum(cycles[name] * count for name, count in calls.items()) for calls in calls_by_core)


def _measure(call: Callable[[], Any], placement: Placement) -> dict[str, float]:
    """Run a call on `sim`, and return the mean cycles of each kernel on the core that calls it most.

    Other cores may have had only padding.
    """
    with profile() as runs:
        if plan := plan_on(placement, call):
            run_once(plan, get_backend("sim", placement.image.device.target))
    cores = [core for run in runs if run.design.image is placement.image for core in run.cores.values()]
    tallies = [(k.calls, k.cycles, name) for core in cores for name, k in core.kernels.items() if k.calls]
    return {name: cycles / calls for calls, cycles, name in sorted(tallies)}
