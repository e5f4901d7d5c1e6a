"""The counts of a large call, without simulating it.

A design says how often each kernel is called, and a small run of its image on `sim` says what a call costs.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from iron.backends.host import CoreCounts, KernelCounts, RunCounts, profile
from iron.dataflow import Design
from iron.dataflow.model import ObjectFifo
from iron.dataflow.rounds import activity
from iron.errors import IronValueError
from iron.operators import Operator
from iron.program.timing import shim_bytes

_SAMPLE_VALUES = 1 << 18


def sample_counts(op: Operator, variant: Mapping[str, Any], columns: int = 256) -> RunCounts:
    """A small dispatch of `op`, which is on `sim`. What a call costs can depend on the length of the rows."""
    with profile() as runs:
        op(*op.example((max(_SAMPLE_VALUES // columns // 64, 1) * 64, columns), **variant))
    return runs[0]


def extrapolate(sample: RunCounts, design: Design) -> RunCounts:
    """What `sim` would count for `design`, if each call costs what one did on the first core to make any."""
    if design.image is not sample.design.image:
        raise IronValueError(f"expected a design on the sample's image, but got another {design.image.name}")
    # Other cores may have had only padding, and a kernel may take another branch for zeros.
    costs: dict[str, KernelCounts] = {}
    for _, core in sorted(sample.cores.items(), key=lambda item: item[0]):
        costs = {name: cost for name, cost in core.kernels.items() if cost.calls} | costs
    moved, cores = shim_bytes(design), {}
    for tile, events in activity(design).items():
        own = sample.cores[tile]
        kernels = {name: _scaled(costs.get(name, cost), events[name]) for name, cost in own.kernels.items()}
        sizes = {f.name: count * f.nbytes for f, count in events.items() if isinstance(f, ObjectFifo)}
        bytes_in, bytes_out = (
            {name: sizes.get(name, 0) for name in way} for way in (own.bytes_in, own.bytes_out)
        )
        cores[tile] = CoreCounts(kernels, bytes_in, bytes_out)
    read = sum(size for fifo, size in moved.items() if fifo.producer.kind == "shim")
    return RunCounts(design, read, sum(moved.values()) - read, cores)


def slot_cycles(kernels: Iterable[KernelCounts]) -> dict[str, float]:
    """How long each slot is busy. Two slots share the loads."""
    total: Counter[str] = Counter()
    for kernel in kernels:
        total.update(kernel.slots)
    return {slot: issued / 2 if slot == "loads" else issued for slot, issued in total.items()}


def busiest(slots: Mapping[str, float]) -> list[str]:
    """Several, if they tie."""
    return [slot for slot, cycles in slots.items() if cycles == max(slots.values())]


def _scaled(cost: KernelCounts, calls: int) -> KernelCounts:
    def scale(count: int) -> int:
        return count * calls // cost.calls if cost.calls else 0

    return KernelCounts(calls, {slot: scale(count) for slot, count in cost.slots.items()}, scale(cost.cycles))
