"""How much each core does in a design, without running it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from iron.dataflow.checks import flow_of
from iron.dataflow.checks.rounds import timelines
from iron.dataflow.device import Tile
from iron.dataflow.model import Acquire, Call, Design, Loop, ObjectFifo, Rtp, Statement

Events = Counter[str | ObjectFifo]


def activity(design: Design) -> dict[Tile, Events]:
    """How often each core calls each kernel, by name, and acquires each fifo."""
    bodies = {worker.tile: worker.body for worker in design.image.workers}
    found: dict[Tile, Events] = {}
    for core, line in timelines(design.sequence, flow_of(design.image)).items():
        found[core.tile] = Events()
        for values, rounds, _ in line.stretches:
            _count(bodies[core.tile], dict(zip(core.rtps, values, strict=True)), rounds, found[core.tile])
    return found


def _count(body: Sequence[Statement], rtps: Mapping[Rtp, int], times: int, events: Events) -> None:
    for statement in body if times else ():
        if isinstance(statement, Call):
            events[statement.kernel.name] += times
        elif isinstance(statement, Acquire):
            events[statement.fifo] += times
        elif isinstance(statement, Loop):
            trips = rtps[statement.count] if isinstance(statement.count, Rtp) else statement.count
            _count(statement.body, rtps, times * trips, events)
