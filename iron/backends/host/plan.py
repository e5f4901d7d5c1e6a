"""Where in the host buffers each core of a design finds its objects, so that `cpu` need copy nothing."""

from collections import defaultdict
from typing import NamedTuple

from iron.backends.host import tables
from iron.backends.host.arguments import argument_table, written_arguments
from iron.backends.host.program import CoreProgram
from iron.backends.host.tables import span
from iron.dataflow import Design, Image, ObjectFifo, Rtp, Tile, Transfer, WriteRtp
from iron.errors import DesignError


class Route(NamedTuple):
    """A core's objects are the part from `offset` of the objects of the fifo `shim`."""

    shim: str
    offset: int


def route(image: Image, fifo: ObjectFifo) -> Route:
    for link in image.links:
        for parts, others in ((link.inputs, link.outputs), (link.outputs, link.inputs)):
            if fifo in parts:
                return Route(others[0].name, sum(part.nbytes for part in parts[: parts.index(fifo)]))
    return Route(fifo.name, 0)


def make_plan(design: Design, cores: list[tuple[CoreProgram, list[Route]]]) -> tables.Plan:
    """Cores run in any order, so none may read what another writes."""
    written = written_arguments(design)
    transfers: dict[str, list[Transfer]] = defaultdict(list)
    rtps: dict[Tile, dict[Rtp, int]] = defaultdict(dict)
    for step in design.sequence.steps:
        if isinstance(step, Transfer):
            if step.fifo.producer.kind == "shim" and step.argument in written:
                raise DesignError(
                    f"cpu cannot both read and write host buffer {step.argument} in one dispatch"
                )
            transfers[step.fifo.name].append(step)
        elif isinstance(step, WriteRtp):
            rtps[step.rtp.buffer.tile][step.rtp] = step.value

    def runs(shim: str, offset: int) -> list[tuple[int, ...]]:
        return [
            (t.argument, t.offset + offset, t.fifo.nbytes, t.length // t.fifo.nbytes, t.repeat)
            for t in transfers[shim]
        ]

    plans = []
    for program, routes in cores:
        ports = span(tables.span_of(tables.Run), [span(tables.Run, runs(*way)) for way in routes])
        values = [
            (program.variable(rtp.buffer), rtp.index, value) for rtp, value in rtps[program.tile].items()
        ]
        plans.append(
            tables.CorePlan(program.table, ports, span(tables.RtpValue, values), program.tile.column)
        )
    return tables.Plan(argument_table(design), span(tables.CorePlan, plans))
