"""A schedule as `cpu` runs it: where in the buffers each core finds its objects, so that few are copied."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from iron.backends import schedule
from iron.backends.host import tables
from iron.backends.host.program import CoreProgram, load_programs
from iron.backends.host.tables import WorkCode, span
from iron.backends.schedule import Cores, Step, Store, View
from iron.dataflow import Design, Image, Transfer
from iron.dataflow.expression import Slots, same
from iron.dataflow.query import Route, is_fixed, routes, written_arguments
from iron.errors import DesignError

_programs: WeakKeyDictionary[Image, list[tuple[CoreProgram, list[Route]]]] = WeakKeyDictionary()
_fixed_cores: WeakKeyDictionary[Design, Any] = WeakKeyDictionary()  # of designs without parameters


def is_native(step: Step) -> bool:
    return isinstance(step, Cores) or step.function in (schedule.copy, schedule.take)


def programs(image: Image) -> list[tuple[CoreProgram, list[Route]]]:
    if image not in _programs:
        ways = routes(image)
        _programs[image] = [(p, [ways[fifo.name] for fifo in p.ports]) for p in load_programs(image, "cpu")]
    return _programs[image]


class Planner:
    """`numbers` gives each store's place in the list of buffers, which ends with the table of `slots`."""

    def __init__(self, numbers: Mapping[Store, int]) -> None:
        self.slots = Slots()
        self._numbers = numbers
        self._cores: dict[Design, Any] = {}

    def plan(self, steps: Sequence[Step]) -> tables.Plan:
        written = {view.store for step in steps for view in step.outputs}
        arguments = [*((store in written,) for store in self._numbers), (False,)]
        return tables.Plan(span(tables.Argument, arguments), span(tables.Work, list(map(self._work, steps))))

    def _work(self, step: Step) -> tables.Work:
        if isinstance(step, Cores):
            if len(step.views) > tables.MAX_PLACES:
                raise DesignError(f"a step has {len(step.views)} arguments; cpu takes {tables.MAX_PLACES}")
            return tables.Work(WorkCode.CORES, self._places(step.views), self._cores_of(step.design))
        (source, *indices), (to,) = step.inputs, step.outputs
        axes = list(zip(to.shape, to.strides, source.strides, strict=True))[: -1 if indices else None]
        axes, run = [axis for axis in axes if not same(axis[0], 1)], to.itemsize
        while not indices and axes and same(axes[-1][1], run) and same(axes[-1][2], run):
            run = run * axes.pop()[0]
        return tables.Work(
            WorkCode.TAKE if indices else WorkCode.COPY,
            self._places((to, source, *indices)),
            axes=span(tables.Axis, [(self.slots.add(count), *strides) for count, *strides in axes]),
            nbytes=self.slots.add(run),
        )

    def _cores_of(self, design: Design) -> Any:
        if design not in self._cores:
            self._cores[design] = _fixed_cores[design] if design in _fixed_cores else self._plan_cores(design)
            if all(map(is_fixed, design.sequence.steps)):
                _fixed_cores[design] = self._cores[design]
        return self._cores[design]

    def _places(self, views: Sequence[View]) -> Any:
        value = self.slots.add
        return span(tables.Place, [(self._numbers[v.store], value(v.offset), value(v.span)) for v in views])

    def _plan_cores(self, design: Design) -> Any:
        """Cores run in any order, each from start to end, so none may read what another writes."""
        written = written_arguments(design.sequence)
        moves: dict[str, list[Any]] = defaultdict(list)
        for step in design.sequence.steps:
            if isinstance(step, Transfer):
                if not step.is_output and step.argument in written:
                    raise DesignError(
                        f"cpu cannot both read and write host buffer {step.argument} in one step"
                    )
                moves[step.fifo.name].append(self._transfer(step))
        spans = {name: span(tables.Transfer, rows) for name, rows in moves.items()}
        plans, idle = [], span(tables.Transfer, [])
        for program, ways in programs(design.image):
            if any(way.shim.name in spans for way in ways):
                ports = [
                    (
                        spans.get(way.shim.name, idle),
                        way.offset,
                        way.shim.nbytes // way.batch,
                        fifo != way.shim,
                    )
                    for fifo, way in zip(program.ports, ways, strict=True)
                ]
                plans.append(
                    tables.CorePlan(program.table, span(tables.PortPlan, ports), program.tile.column)
                )
        return span(tables.CorePlan, plans)

    def _transfer(self, transfer: Transfer) -> tuple[Any, ...]:
        value = self.slots.add
        used = [(count, stride) for count, stride in transfer.dims if not same(count, 1)]
        dims = (*(*used, (1, 0), (1, 0))[:2], (transfer.repeat, transfer.stride))
        counts, strides = tuple(value(count) for count, _ in dims), tuple(stride for _, stride in dims)
        return transfer.argument, value(transfer.offset), value(transfer.length), counts, strides
