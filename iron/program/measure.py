"""Each step's time on a real NPU, beside the time that the model gives it."""

from collections.abc import Sequence
from dataclasses import dataclass

from iron.backends.buffers import HostBuffer
from iron.backends.npu.run import timing_dispatches
from iron.program.cost import cost_of
from iron.program.dispatch import join_steps
from iron.program.link import arrange
from iron.program.lower import lower
from iron.program.plan import Plan, with_derived
from iron.program.retry import NpuExecutable
from iron.program.run import Executable
from iron.program.timing import NPUS
from iron.program.verify import RepeatedCall

_REPEATS = 3  # The first run also makes buffers, so the fastest counts.


@dataclass(frozen=True)
class MeasuredStep:
    """A step as a dispatch of its own. Both times include the dispatch, and the measured one any switch."""

    operator: str
    unit: str
    dram_bytes: int
    measured_seconds: float
    modelled_seconds: float


def measure(
    executable: NpuExecutable, plan: Plan, buffers: list[HostBuffer], values: Sequence[int]
) -> list[MeasuredStep]:
    linked = executable.climb(plan, lambda linked: linked, values)
    if not linked.is_on_npu:
        return []
    apart = join_steps(lower(arrange(plan, linked.backend.concessions)), every_step=True)
    stepwise, call = Executable(apart, linked.backend), RepeatedCall(plan, buffers, values)
    runs = []
    for _ in range(_REPEATS):
        with timing_dispatches() as seconds:
            call.outcome(stepwise)
        runs.append(seconds)
    fixed = NPUS[plan.target].dispatch_seconds
    modelled = [step for step in cost_of(apart, with_derived(plan.derived, values)).steps if step.dispatch]
    return [
        MeasuredStep(step.operator, step.unit, step.dram_bytes, min(times), fixed + step.seconds)
        for step, *times in zip(modelled, *runs, strict=True)
    ]
