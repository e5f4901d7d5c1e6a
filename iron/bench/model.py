"""From `sim`'s counts to a modelled time on the NPU. docs/performance.md says what it leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass

from iron.backends.host import RunCounts
from iron.bench.counts import shim_bytes


@dataclass(frozen=True)
class Npu:
    clock_hz: float
    stream_bytes_per_cycle: int  # of one DMA channel
    dram_bytes_per_second: float  # reads and writes together
    dispatch_seconds: float
    switch_seconds: float  # from one image to another
    assumed: tuple[str, ...] = ()  # the fields that nobody has published, and that are taken from npu2


NPUS = {
    "npu1": Npu(
        1.03e9, 4, 50e9, 107e-6, 2.67e-3, ("dram_bytes_per_second", "dispatch_seconds", "switch_seconds")
    ),
    "npu2": Npu(1.8e9, 8, 50e9, 107e-6, 2.67e-3),
}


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
            # No channel further in carries more than the one at the shim that feeds or drains it.
            "stream": max(shim_bytes(run.design).values()) / npu.stream_bytes_per_cycle / npu.clock_hz,
            "DRAM": (run.dram_read + run.dram_written) / npu.dram_bytes_per_second,
        }
        seconds += max(overlapped.values())
        for part, time in overlapped.items():
            parts[part] += time
    return Estimate(seconds, parts, max(parts, key=parts.__getitem__))


def image_switches(runs: Sequence[RunCounts]) -> int:
    """In each repeat of these dispatches, so the step from the last back to the first counts too."""
    return sum(run.design.image is not runs[i - 1].design.image for i, run in enumerate(runs))
