"""What `sim` counts. Padding is counted too, since the chip moves and computes it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from iron.dataflow import Design, Tile


@dataclass(frozen=True)
class KernelCounts:
    """All the calls of one kernel on one core."""

    calls: int
    slots: Mapping[str, int]  # The keys are "A", "B", "S", "M", "V", and "loads" for all loads together.
    cycles: int  # This lower bound is the sum, over the calls, of the busiest slot.


@dataclass(frozen=True)
class CoreCounts:
    kernels: Mapping[str, KernelCounts]
    bytes_in: Mapping[str, int]  # Both are by fifo.
    bytes_out: Mapping[str, int]

    @property
    def cycles(self) -> int:
        return sum(kernel.cycles for kernel in self.kernels.values())


@dataclass(frozen=True)
class RunCounts:
    """All that one dispatch did."""

    design: Design
    dram_read: int
    dram_written: int
    cores: Mapping[Tile, CoreCounts]


open_profiles: ContextVar[tuple[list[RunCounts], ...]] = ContextVar("open_profiles", default=())


@contextmanager
def profile() -> Iterator[list[RunCounts]]:
    """Yield a list that gains the counts of each `sim` dispatch that this thread makes within the block."""
    runs: list[RunCounts] = []
    token = open_profiles.set((*open_profiles.get(), runs))
    try:
        yield runs
    finally:
        open_profiles.reset(token)
