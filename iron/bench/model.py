"""From `sim`'s counts to a modelled time on the NPU. docs/performance.md says what it leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass

from iron.backends.host import RunCounts
from iron.program.timing import NPUS as NPUS
from iron.program.timing import NpuTiming as Npu
from iron.program.timing import moving_seconds


@dataclass(frozen=True)
class Estimate:
    seconds: float
    parts: dict[str, float]  # the seconds that compute, stream, DRAM and dispatch would each take alone
    limit: str


def estimate(runs: Sequence[RunCounts], npu: Npu, compute_factor: float = 1) -> Estimate:
    """Within a dispatch the cores, the streams and DRAM overlap fully. Dispatches do not overlap."""
    parts = {"compute": 0.0, "stream": 0.0, "DRAM": 0.0, "dispatch": len(runs) * npu.dispatch_seconds}
    seconds = parts["dispatch"]
    for run in runs:
        overlapped = {
            "compute": compute_factor * max(core.cycles for core in run.cores.values()) / npu.clock_hz,
            **moving_seconds(run.design, npu),
        }
        seconds += max(overlapped.values())
        for part, time in overlapped.items():
            parts[part] += time
    return Estimate(seconds, parts, max(parts, key=parts.__getitem__))


def image_switches(runs: Sequence[RunCounts]) -> int:
    """In each repeat of these dispatches, so the step from the last back to the first counts too."""
    return sum(run.design.image is not runs[i - 1].design.image for i, run in enumerate(runs))
