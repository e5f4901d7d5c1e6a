"""Steps that the NPU cannot run become their plain version, or else run on cpu, as steps of the host."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from iron.backends import get_backend
from iron.backends.base import Run
from iron.backends.buffers import Role, Store, View
from iron.backends.npu.concessions import Concession, Concessions, Rung, image_id
from iron.dataflow.patterns.wiring import Grid
from iron.program.dispatch import keep_steps_apart
from iron.program.lower import lower, portable
from iron.program.place import place
from iron.program.plan import Plan
from iron.program.steps import AnyTask, CoreStep, HostStep, Placement, Unit

_INT64 = np.dtype(np.int64)


def place_despite_faults(plan: Plan, concessions: Concessions, preferred: Placement | None = None) -> Plan:
    """Place each step in an image, or on cpu if the concessions leave no other way."""
    plan = avoid_unbuildable(plan, concessions)
    plan = place(plan, preferred, concessions)
    return avoid_untrusted(plan, concessions)


def avoid_unbuildable(plan: Plan, concessions: Concessions) -> Plan:
    """Before placing, replace each task whose unit cannot be built, or has a kernel that is not trusted."""
    if not concessions.of(Rung.CROWDED, Rung.DISTRUST):
        return plan

    @cache
    def unbuildable(unit: Unit, grids: tuple[Grid, ...]) -> Concession | None:
        return concessions.against_unit(unit.images(grids))

    objection = cache(partial(_objection, concessions))

    def plainest(task: AnyTask) -> AnyTask:
        while (concession := objection(task.unit, task.grids)) and (plain := task.plain()):
            concessions.applied[concession] = None
            task = plain
        return task

    plan = portable_if_needed(plan, concessions)
    plan = plan.with_steps(
        [replace(s, task=plainest(s.task)) if isinstance(s, CoreStep) else s for s in plan.steps]
    )
    companions = map(plainest, plan.companions)
    plan.companions = [task for task in companions if not unbuildable(task.unit, task.grids)]
    return _move_to_cpu(plan, concessions, lambda step: unbuildable(step.task.unit, step.task.grids))


def portable_if_needed(plan: Plan, concessions: Concessions) -> Plan:
    """Do without what only this chip has, if any of its kernels has failed."""
    special = (step.task for step in plan.core_steps if step.task.portable())
    return portable(plan) if any_has_failed(special, concessions) else plan


def any_has_failed(tasks: Iterable[AnyTask], concessions: Concessions) -> bool:
    """Tell whether one of these tasks must be given up, and note the concession that says so."""
    if not concessions.of(Rung.CROWDED, Rung.DISTRUST):
        return False
    for unit, grids in dict.fromkeys((task.unit, task.grids) for task in tasks):
        if concession := _objection(concessions, unit, grids):
            concessions.applied[concession] = None
            return True
    return False


def _objection(concessions: Concessions, unit: Unit, grids: tuple[Grid, ...]) -> Concession | None:
    return concessions.against_unit(unit.images(grids)) or concessions.against_kernels(unit.images(grids))


def avoid_untrusted(plan: Plan, concessions: Concessions) -> Plan:
    """After placing, so that the images stay those which are built and tried already, or in a bundle."""
    if not concessions.of(Rung.DISTRUST, Rung.MISSING):
        return plan
    missing = cache(lambda image: concessions.find(Rung.MISSING, image_id(image)))
    untrusted = cache(lambda unit, grid: concessions.against_kernels([unit.image(grid)]))

    def objection(step: CoreStep) -> Any:
        assert step.placement is not None
        return missing(step.placement.image) or untrusted(step.task.unit, step.grid)

    return _move_to_cpu(plan, concessions, objection)


def _move_to_cpu(
    plan: Plan, concessions: Concessions, objection: Callable[[CoreStep], Concession | None]
) -> Plan:
    plan = plan.with_steps(plan.steps)
    values = None
    for index, step in enumerate(plan.steps):
        if isinstance(step, CoreStep) and (concession := objection(step)):
            concessions.moved.setdefault(step.label or type(step.task).__name__, concession)
            values = values or values_view(plan)
            plan.steps[index] = HostStep(CpuStep(step, plan), (values, *step.inputs), step.outputs)
    return plan


def values_view(plan: Plan) -> View:
    """Add an input that holds each call's parameters, since a step of the host is given only arrays."""
    count = len(plan.values)
    store = Store(Role.INPUT, count * _INT64.itemsize)
    # A float argument reaches a step only through the ints that are derived from it.
    plan.computed[store] = lambda values: np.array([v if type(v) is int else 0 for v in values], _INT64)
    return View(store, 0, (count,), (_INT64.itemsize,), _INT64)


class CpuStep:
    """One step of the cores as a function of the parameters, its inputs and its outputs, which `cpu` runs."""

    def __init__(self, step: CoreStep, plan: Plan) -> None:
        self.__name__ = step.label
        inputs = tuple(_alone(view, Role.INPUT) for view in step.inputs)
        outputs = tuple(_alone(view, Role.OUTPUT) for view in step.outputs)
        self._plan = Plan(plan.values).with_steps([CoreStep(step.task, inputs, outputs, None)])
        self._stores = [view.store for view in (*inputs, *outputs)]
        self._run: Run | None = None

    def __call__(self, parameters: np.ndarray, *arrays: np.ndarray) -> None:
        if self._run is None:  # Only running needs the host's compiler.
            lowered = keep_steps_apart(lower(self._plan))
            self._commands = lowered.computed
            self._run = get_backend("cpu").prepare([*self._stores, *self._commands], lowered.dispatches)
        values: Sequence[int] = parameters.tolist()
        self._run([*arrays, *(compute(values) for compute in self._commands.values())], values)


def _alone(view: View, role: Role) -> View:
    return replace(view, store=Store(role, view.store.nbytes), offset=0)
