"""The second stage: passes that make a plan's steps fewer, and keep the host's away from the cores'.

A pass is a function that takes a plan and returns one.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from iron.backends.buffers import BYTE, Resident, Role, Store, View
from iron.dataflow import Expression
from iron.program.plan import Plan
from iron.program.steps import CoreStep, HostStep, Step
from iron.program.views import stores_of

Pass = Callable[[Plan], Plan]

_added_passes: list[Pass] = []


def optimize(plan: Plan) -> Plan:
    for added in _added_passes:
        plan = added(plan)
    plan = remove_dead_steps(plan)
    plan = fold_constants(plan)
    plan = hoist_host_steps(plan)
    plan = sink_host_steps(plan)
    return plan


def add_pass(function: Pass) -> Pass:
    """Run this pass on every plan from now on, after those added earlier and before the built-in ones."""
    _added_passes.append(function)
    return function


def remove_dead_steps(plan: Plan) -> Plan:
    """Drop the steps that nobody reads, and let tasks drop the outputs that nobody reads."""
    needed: set[Store] = set()
    kept: list[Step] = []
    for step in reversed(plan.steps):
        unused = frozenset(
            index
            for index, view in enumerate(step.outputs)
            if view.store.role is Role.SCRATCH and view.store not in needed
        )
        if len(unused) == len(step.outputs):
            continue
        if unused and isinstance(step, CoreStep):
            step = _without_outputs(step, unused)
        needed |= stores_of(step.inputs)
        kept.append(step)
    return plan.with_steps(kept[::-1])


def _without_outputs(step: CoreStep, unused: frozenset[int]) -> CoreStep:
    outputs = list(step.outputs)
    for index in unused:
        outputs[index] = View.of(Store(Role.SCRATCH, 0))
    return replace(step, task=step.task.without(unused), outputs=tuple(outputs))


def fold_constants(plan: Plan) -> Plan:
    """Run now the host steps that read only constants. The scratch that they write becomes a constant."""
    varying = _varying_stores(plan)
    made: dict[Store, np.ndarray] = {}

    def memory_of(store: Store) -> np.ndarray:
        if store.buffer:
            return store.buffer.data
        if store not in made:
            made[store] = np.zeros(store.nbytes, BYTE)
        return made[store]

    kept: list[Step] = []
    for step in plan.steps:
        if isinstance(step, HostStep) and _is_constant(step, varying):
            step.function(*(view.over(memory_of(view.store)) for view in step.views))
        else:
            kept.append(step)
    for store, data in made.items():
        store.role = Role.CONSTANT
        store.buffer = Resident(data)
    return plan.with_steps(kept)


def _varying_stores(plan: Plan) -> set[Store]:
    """Find the stores that are written after being read, or by a step that is not constant."""
    varying: set[Store] = set()
    read: set[Store] = set()
    for step in plan.steps:
        varying |= read & stores_of(step.outputs)
        read |= stores_of(step.inputs)
    while True:
        written = stores_of(v for step in plan.steps if not _is_constant(step, varying) for v in step.outputs)
        if written <= varying:
            return varying
        varying |= written


def _is_constant(step: Step, varying: set[Store]) -> bool:
    return isinstance(step, HostStep) and all(
        view.store.role in (Role.CONSTANT, Role.SCRATCH)
        and view.store not in varying
        and not isinstance(view.offset + view.size, Expression)
        for view in step.views
    )


def hoist_host_steps(plan: Plan) -> Plan:
    """Move host steps to the front where they can go, since one between two others splits a dispatch.

    A step that writes an Array stays, because a later one may yet refuse its input.
    """

    def spares_arrays(step: Step) -> bool:
        written = stores_of(step.outputs).difference(plan.output_stores)
        return all(store.role is not Role.STATE for store in written)

    free, rest = _split_off_host_steps(plan.steps, spares_arrays)
    return plan.with_steps([*free, *rest])


def sink_host_steps(plan: Plan) -> Plan:
    """Move host steps to the back where they can go."""
    free, rest = _split_off_host_steps(reversed(plan.steps), lambda step: True)
    return plan.with_steps([*reversed(rest), *reversed(free)])


def _split_off_host_steps(
    steps: Iterable[Step], may_move: Callable[[Step], bool]
) -> tuple[list[Step], list[Step]]:
    """Separate the host steps that can pass all the other steps before them from those others."""
    free: list[Step] = []
    rest: list[Step] = []
    written: set[Store] = set()
    touched: set[Store] = set()
    for step in steps:
        is_blocked = written & stores_of(step.inputs) or touched & stores_of(step.outputs)
        if isinstance(step, HostStep) and not is_blocked and may_move(step):
            free.append(step)
        else:
            rest.append(step)
            written |= stores_of(step.outputs)
            touched |= stores_of(step.views)
    return free, rest
