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


def route(image: Image, fifo: ObjectFifo, inward: bool) -> Route:
    if (fifo.producer if inward else fifo.consumers[0]).kind == "shim" and (
        inward or len(fifo.consumers) == 1
    ):
        return Route(fifo.name, 0)
    for link in image.links:
        parts, wholes = (link.outputs, link.inputs) if inward else (link.inputs, link.outputs)
        if fifo in parts and len(wholes) == 1:
            shim, offset = route(image, wholes[0], inward)
            return Route(shim, offset + sum(part.nbytes for part in parts[: parts.index(fifo)]))
    raise DesignError(f"cpu needs each fifo of a core to lead to one shim, and {fifo.name} does not")


def make_plan(design: Design, cores: list[tuple[CoreProgram, list[Route]]]) -> tables.Plan:
    """Cores run in any order, so nothing that one reads may change in the course of the sequence."""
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
            buffer = step.rtp.buffer
            if rtps[buffer.tile].setdefault(step.rtp, step.value) != step.value:
                raise DesignError(f"cpu cannot change an RTP of {buffer.name} in the course of a dispatch")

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
        plans.append(tables.CorePlan(program.table, ports, span(tables.RtpValue, values)))
    return tables.Plan(argument_table(design), span(tables.CorePlan, plans))
