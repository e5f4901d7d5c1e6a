"""The counts of a large call, without simulating it.

A design says how often each kernel is called, and a small run of its image on `sim` says what a call costs.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from iron.backends.host import CoreCounts, KernelCounts, RunCounts, profile
from iron.dataflow import Design
from iron.dataflow.model import Acquire, Call, Loop, ObjectFifo, Rtp, Statement, Transfer, WriteRtp
from iron.dataflow.sequences import known
from iron.errors import IronValueError
from iron.operators import Operator

_SAMPLE_SHAPE = (1024, 256)


def sample_counts(op: Operator, variant: Mapping[str, Any]) -> RunCounts:
    """A small dispatch of `op`, which is on `sim`."""
    with profile() as runs:
        op(*op.example(_SAMPLE_SHAPE, **variant))
    return runs[0]


def extrapolate(sample: RunCounts, design: Design) -> RunCounts:
    """What `sim` would count for `design`, if each call costs what one did on the sample's first core."""
    if design.image is not sample.design.image:
        raise IronValueError(f"expected a design on the sample's image, but got another {design.image.name}")
    # Later columns may have had only padding, and a kernel may take another branch for zeros.
    costs = sample.cores[min(sample.cores)].kernels
    rtps = {step.rtp: known(step.value) for step in design.sequence.steps if isinstance(step, WriteRtp)}
    one_round = {worker.tile: _events(worker.body, rtps) for worker in design.image.workers}
    moved = shim_bytes(design)
    read = sum(size for fifo, size in moved.items() if fifo.producer.kind == "shim")
    written = sum(moved.values()) - read
    # All cores run equally many rounds, and all that they produce goes to DRAM.
    produced = sum(
        count * event.nbytes
        for tile, events in one_round.items()
        for event, count in events.items()
        if isinstance(event, ObjectFifo) and event.producer == tile
    )
    rounds, cores = written // produced, {}
    for tile, events in one_round.items():
        kernels = {name: _scaled(cost, rounds * events[name]) for name, cost in costs.items()}
        sizes = {f: rounds * count * f.nbytes for f, count in events.items() if isinstance(f, ObjectFifo)}
        bytes_in = {fifo.name: size for fifo, size in sizes.items() if fifo.producer != tile}
        bytes_out = {fifo.name: size for fifo, size in sizes.items() if fifo.producer == tile}
        cores[tile] = CoreCounts(kernels, bytes_in, bytes_out)
    return RunCounts(design, read, written, cores)


def shim_bytes(design: Design) -> Counter[ObjectFifo]:
    """The bytes that each DMA channel at the shim moves."""
    moved: Counter[ObjectFifo] = Counter()
    for step in design.sequence.steps:
        if isinstance(step, Transfer):
            moved[step.fifo] += known(step.nbytes)
    return moved


def slot_cycles(kernels: Iterable[KernelCounts]) -> dict[str, float]:
    """How long each slot is busy. Two slots share the loads."""
    total: Counter[str] = Counter()
    for kernel in kernels:
        total.update(kernel.slots)
    return {slot: issued / 2 if slot == "loads" else issued for slot, issued in total.items()}


def busiest(slots: Mapping[str, float]) -> list[str]:
    """Several, if they tie."""
    return [slot for slot, cycles in slots.items() if cycles == max(slots.values())]


def _events(body: Sequence[Statement], rtps: Mapping[Rtp, int]) -> Counter[str | ObjectFifo]:
    """How often one pass calls each kernel, by name, and acquires each fifo."""
    events: Counter[str | ObjectFifo] = Counter()
    for statement in body:
        if isinstance(statement, Call):
            events[statement.kernel.name] += 1
        elif isinstance(statement, Acquire):
            events[statement.fifo] += 1
        elif isinstance(statement, Loop):
            trips = rtps[statement.count] if isinstance(statement.count, Rtp) else statement.count
            events.update({event: trips * count for event, count in _events(statement.body, rtps).items()})
    return events


def _scaled(cost: KernelCounts, calls: int) -> KernelCounts:
    def scale(count: int) -> int:
        return count * calls // cost.calls if calls else 0

    return KernelCounts(calls, {slot: scale(count) for slot, count in cost.slots.items()}, scale(cost.cycles))
