"""The times of the NPU, modelled from published measurements. docs/performance.md has their sources."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from iron.dataflow import Design, ObjectFifo
from iron.dataflow.query import known, transfers

# Cores are taken to need so many times the bound that their issue slots give. Real ones need up to 2.9.
COMPUTE_FACTOR, SLOW_COMPUTE_FACTOR = 2, 2.9
HOST_SECONDS = 0.75e-3  # of a 1B model's token, measured over a device that answers at once


@dataclass(frozen=True)
class NpuTiming:
    clock_hz: float
    stream_bytes_per_cycle: int  # of one DMA channel
    dram_bytes_per_second: float  # reads and writes together
    dispatch_seconds: float
    switch_seconds: float  # from one image to another
    assumed: tuple[str, ...] = ()  # the fields that nobody has published, and that are taken from npu2
    step_seconds: tuple[float, float] = (4e-6, 13e-6)  # within a dispatch, on one column and on eight
    dram_shares: tuple[float, float, float] = (1, 1, 1)  # that 1, 4 and 8 channels get


NPUS = {
    "npu1": NpuTiming(1.03e9, 4, 15.4e9, 260e-6, 2.67e-3, ("switch_seconds", "step_seconds")),
    "npu2": NpuTiming(1.8e9, 8, 55e9, 110e-6, 2.67e-3, dram_shares=(13.8 / 55, 50 / 55, 1)),
}


def shim_bytes(design: Design) -> Counter[ObjectFifo]:
    """Count the bytes that each DMA channel at the shim moves."""
    moved: Counter[ObjectFifo] = Counter()
    for transfer in transfers(design.sequence):
        moved[transfer.fifo] += known(transfer.nbytes)
    return moved


def moving_seconds(
    design: Design, npu: NpuTiming, early: Counter[ObjectFifo] | None = None
) -> dict[str, float]:
    """Model what the busiest channel and DRAM would each take alone. `early` bytes were prefetched."""
    moved = shim_bytes(design)
    # No channel further in carries more than the one at the shim that feeds or drains it.
    most, total = max(moved.values(), default=1), sum(moved.values())
    share = float(np.interp(total / most, (1, 4, 8), npu.dram_shares))
    return {
        "stream": most / npu.stream_bytes_per_cycle / npu.clock_hz,
        "DRAM": (total - sum((early or {}).values())) / (share * npu.dram_bytes_per_second),
    }


def gap_seconds(design: Design, npu: NpuTiming) -> float:
    """Model the time from the last output of one step to the first of the next."""
    fifos = shim_bytes(design)
    columns = {(f.producer if f.producer.kind == "shim" else f.consumers[0]).column for f in fifos}
    return float(np.interp(len(columns), (1, 8), npu.step_seconds))
